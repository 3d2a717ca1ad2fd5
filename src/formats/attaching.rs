//! From entries to tensors that stay in their file.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use futures_lite::future::block_on;

use super::content::{Content, Cursor, PIECE};
use super::progress::Meter;
use super::{Entry, loading, room};
use crate::{Device, ReadAt, Result, Tensor};

/// The threads of one transfer ask for neighbouring ranges in any order. So many pieces are kept for
/// those that come late, since going back means decoding from the start.
const WINDOW: u64 = 8;
/// So many tensors can be decoded in turns without starting anew.
const CURSORS: usize = 4;

/// A remote entry is loaded, since a device's threads cannot wait for it.
pub(super) async fn attach(device: &Device, entries: &[Entry]) -> Result<Vec<Tensor>> {
    let decoder = Arc::default();
    let mut tensors = Vec::with_capacity(entries.len());
    for run in entries.chunk_by(|a, b| a.content.is_remote() == b.content.is_remote()) {
        if run[0].content.is_remote() {
            let total = run.iter().map(Entry::byte_len).sum();
            tensors.extend(loading::load(device, run, &mut Meter::new(total, |_| {})).await?);
            continue;
        }
        for entry in run {
            let source = Attached {
                entry: entry.clone(),
                index: tensors.len(),
                decoder: Arc::clone(&decoder),
            };
            let tensor = device.attach(source, entry.dtype, &entry.shape)?;
            tensor.set_name(&entry.name);
            tensors.push(tensor);
        }
    }
    Ok(tensors)
}

struct Attached {
    entry: Entry,
    index: usize,
    /// A checkpoint's tensors share it, which bounds its memory.
    decoder: Arc<Mutex<Decoder>>,
}

impl ReadAt for Attached {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let read = match &self.entry.content {
            Content::Direct(source) => source.read_at(self.entry.offset + offset, buffer),
            Content::Buffered(_) => {
                let mut decoder = self.decoder.lock().unwrap_or_else(PoisonError::into_inner);
                decoder.read(self, offset, buffer)
            }
        };
        read.map_err(|error| self.entry.blame(error))
    }
}

/// Gives any range of content that is best read from start to end. The oldest of each come first.
#[derive(Default)]
struct Decoder {
    /// Each with its tensor's index, and the number of the piece that it has come to.
    cursors: VecDeque<(usize, u64, Box<dyn Cursor>)>,
    pieces: VecDeque<Piece>,
}

struct Piece {
    index: usize,
    number: u64,
    bytes: Vec<u8>,
    /// It is dropped once so many more bytes have been read of it.
    unread: usize,
}

impl Decoder {
    fn read(&mut self, tensor: &Attached, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let wanted = (tensor.index, offset / PIECE);
            let Some(at) = self.pieces.iter().position(|it| (it.index, it.number) == wanted) else {
                block_on(self.decode(tensor, offset / PIECE))?;
                continue;
            };
            let piece = &mut self.pieces[at];
            let rest = &piece.bytes[(offset % PIECE) as usize..];
            let len = rest.len().min(buffer.len());
            buffer.split_off_mut(..len).expect("it has as many").copy_from_slice(&rest[..len]);
            offset += len as u64;
            piece.unread = piece.unread.saturating_sub(len);
            if piece.unread == 0 {
                self.pieces.remove(at);
            }
        }
        Ok(())
    }

    /// Adds the piece with this number, and those before it that the cursor has yet to pass.
    async fn decode(&mut self, tensor: &Attached, last: u64) -> Result<()> {
        let Attached { entry, index, .. } = tensor;
        let end = entry.range().end;
        let known = self.cursors.iter().position(|(of, _, _)| of == index);
        let (next, mut cursor) = match known.and_then(|at| self.cursors.remove(at)) {
            Some((_, next, cursor)) if next <= last => (next, cursor),
            _ => (0, entry.content.cursor(end)),
        };
        // No byte may be trusted until all are checked, which one piece is on the way.
        if next == 0 && entry.byte_len() > PIECE {
            entry.content.cursor(end).verify().await?;
        }
        for number in next.max((last + 1).saturating_sub(WINDOW))..=last {
            let start = entry.offset + number * PIECE;
            let mut bytes = Vec::new();
            cursor.read(start, room(&mut bytes, PIECE.min(end - start))?).await?;
            cursor.verify().await?;
            self.pieces.retain(|it| (it.index, it.number) != (*index, number));
            self.pieces.drain(..(self.pieces.len() + 1).saturating_sub(WINDOW as usize));
            self.pieces.push_back(Piece { index: *index, number, unread: bytes.len(), bytes });
        }
        if (last + 1) * PIECE < entry.byte_len() {
            self.cursors.drain(..(self.cursors.len() + 1).saturating_sub(CURSORS));
            self.cursors.push_back((*index, last + 1, cursor));
        }
        Ok(())
    }
}
