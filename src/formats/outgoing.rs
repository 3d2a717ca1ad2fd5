//! Tensors on their way into a file, a piece at a time.

use std::io::Write;

use futures_lite::future::yield_now;

use super::content::PIECE;
use super::progress::Meter;
use super::{Entry, io_failed, room, unsupported};
use crate::{DType, Error, MIB, MaybeSend, Result, Shape, Tensor};

/// What is written in one poll. Deflating it takes tens of milliseconds.
const STEP: usize = MIB as usize;

pub(super) trait Sink: Write + MaybeSend {}
impl<W: Write + MaybeSend> Sink for W {}

pub(super) enum Outgoing {
    Tensor(String, Tensor),
    Entry(Entry),
}

impl Outgoing {
    pub fn name(&self) -> &str {
        match self {
            Self::Tensor(name, _) => name,
            Self::Entry(entry) => entry.name(),
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Tensor(_, tensor) => tensor.dtype(),
            Self::Entry(entry) => entry.dtype(),
        }
    }

    pub fn shape(&self) -> &Shape {
        match self {
            Self::Tensor(_, tensor) => tensor.shape(),
            Self::Entry(entry) => entry.shape(),
        }
    }

    pub fn size(&self) -> u64 {
        self.shape().byte_len_as(self.dtype())
    }

    /// Says why the format cannot hold it.
    pub fn refuse(&self, cause: impl std::fmt::Display) -> Error {
        self.blame(unsupported(cause))
    }

    pub fn blame(&self, error: Error) -> Error {
        error.context(format_args!("tensor {:?}", self.name()))
    }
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
    pub async fn copy(&mut self, from: Outgoing, to: &mut dyn Sink) -> Result<()> {
        let Self { buffer, meter } = self;
        match &from {
            Outgoing::Tensor(_, tensor) => {
                for offset in (0..tensor.byte_len()).step_by(PIECE as usize) {
                    let piece = room(buffer, (tensor.byte_len() - offset).min(PIECE))?;
                    tensor.read_bytes(offset, piece).await.map_err(|error| from.blame(error))?;
                    write(piece, to, meter).await?;
                }
            }
            Outgoing::Entry(entry) => {
                let mut pieces = entry.content.pieces(entry.range());
                while let Some(piece) = pieces.next(buffer).await.map_err(|e| entry.blame(e))? {
                    write(piece, to, meter).await?;
                }
            }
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
