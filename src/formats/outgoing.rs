//! Tensors on their way into a file, a piece at a time.

use std::io::Write;

use futures_lite::future::yield_now;

use super::content::{PIECE, Reach};
use super::progress::Meter;
use super::read_ahead::read_ahead;
use super::{Entry, io_failed, room, unsupported};
use crate::{Completion, DType, Error, MIB, MaybeSend, Result, Shape, Tensor, TensorMut};

/// What is written in one poll. Deflating it takes tens of milliseconds.
const STEP: usize = MIB as usize;

/// A save has no device, whose staging budget would set this.
const READ_AHEAD: u64 = 64 * MIB;

/// Gathers the writes of headers and small tensors.
pub(super) const SINK_BUFFER: usize = 1 << 16;

pub(super) trait Sink: Write + MaybeSend {}
impl<W: Write + MaybeSend> Sink for W {}

pub(super) enum Outgoing<'a> {
    Tensor(String, Tensor),
    Borrowed(String, &'a TensorMut),
    Entry(Entry),
}

impl Outgoing<'_> {
    pub fn name(&self) -> &str {
        match self {
            Self::Tensor(name, _) | Self::Borrowed(name, _) => name,
            Self::Entry(entry) => entry.name(),
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Tensor(_, tensor) => tensor.dtype(),
            Self::Borrowed(_, tensor) => tensor.dtype(),
            Self::Entry(entry) => entry.dtype(),
        }
    }

    pub fn shape(&self) -> &Shape {
        match self {
            Self::Tensor(_, tensor) => tensor.shape(),
            Self::Borrowed(_, tensor) => tensor.shape(),
            Self::Entry(entry) => entry.shape(),
        }
    }

    pub fn size(&self) -> u64 {
        self.shape().byte_len_as(self.dtype())
    }

    fn read_bytes<'a>(&'a self, offset: u64, target: &'a mut [u8]) -> Completion<'a, ()> {
        match self {
            Self::Tensor(_, tensor) => tensor.read_bytes(offset, target),
            Self::Borrowed(_, tensor) => tensor.read_bytes(offset, target),
            Self::Entry(entry) => entry.read_bytes(offset, target),
        }
    }

    /// Says why the format cannot hold it.
    pub fn refuse(&self, cause: impl std::fmt::Display) -> Error {
        self.blame(unsupported(cause))
    }

    pub fn blame(&self, error: Error) -> Error {
        error.context(format_args!("tensor {:?}", self.name()))
    }
}

/// Has the remote entries among these, which will be written in this order, fetched ahead.
pub(super) fn foresee(tensors: &mut [Outgoing<'_>]) {
    let entries = tensors.iter_mut().filter_map(|tensor| match tensor {
        Outgoing::Entry(entry) if entry.content.reach() != Reach::Local => Some(entry),
        _ => None,
    });
    let places: Vec<_> = entries.collect();
    let entries: Vec<_> = places.iter().map(|entry| Entry::clone(entry)).collect();
    let ahead = read_ahead(&entries, READ_AHEAD).into_owned();
    places.into_iter().zip(ahead).for_each(|(place, entry)| *place = entry);
}

/// The one buffer that every tensor passes through.
pub(super) struct Pump<'a> {
    buffer: Vec<u8>,
    meter: Meter<'a>,
}

impl<'a> Pump<'a> {
    pub fn new(meter: Meter<'a>) -> Self {
        Self { buffer: Vec::new(), meter }
    }

    /// It takes the tensor, so that a long save holds no old value that it has written.
    pub async fn copy(&mut self, from: Outgoing<'_>, to: &mut dyn Sink) -> Result<()> {
        let Self { buffer, meter } = self;
        if let Outgoing::Entry(entry) = &from {
            // One cursor goes through all of it, where `read_bytes` would start anew for each piece.
            let mut pieces = entry.content.pieces(entry.range());
            while let Some(piece) = pieces.next(buffer).await.map_err(|e| entry.blame(e))? {
                write(piece, to, meter).await?;
            }
            return Ok(());
        }
        for offset in (0..from.size()).step_by(PIECE as usize) {
            let piece = room(buffer, (from.size() - offset).min(PIECE))?;
            from.read_bytes(offset, piece).await.map_err(|error| from.blame(error))?;
            write(piece, to, meter).await?;
        }
        Ok(())
    }
}

async fn write(piece: &[u8], to: &mut dyn Sink, meter: &mut Meter<'_>) -> Result<()> {
    for step in piece.chunks(STEP) {
        to.write_all(step).map_err(io_failed)?;
        meter.advance(step.len() as u64);
        yield_now().await;
    }
    Ok(())
}
