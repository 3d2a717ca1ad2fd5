//! Gives any range of an entry whose content is best read from start to end.

use std::collections::VecDeque;

use futures_lite::future::block_on;

use super::content::{Cursor, PIECE};
use super::{Entry, room};
use crate::Result;

/// The threads of one transfer ask for neighbouring ranges in any order. So many pieces are kept for
/// those that come late, since going back means decoding from the start.
const WINDOW: u64 = 8;
/// So many tensors can be decoded in turns without starting anew.
const CURSORS: usize = 4;

/// Entries that are attached together share one, which bounds its memory. The oldest of each list come first.
#[derive(Default)]
pub(super) struct Decoder {
    /// Each with its entry's id, and the number of the piece that it has come to.
    cursors: VecDeque<(u64, u64, Box<dyn Cursor>)>,
    pieces: VecDeque<Piece>,
}

struct Piece {
    id: u64,
    number: u64,
    bytes: Vec<u8>,
    /// It is dropped once so many more bytes have been read of it.
    unread: usize,
}

impl Decoder {
    pub fn read(&mut self, entry: &Entry, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let wanted = (entry.id, offset / PIECE);
            let Some(at) = self.pieces.iter().position(|it| (it.id, it.number) == wanted) else {
                block_on(self.decode(entry, offset / PIECE))?;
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
    async fn decode(&mut self, entry: &Entry, last: u64) -> Result<()> {
        let id = entry.id;
        let end = entry.range().end;
        let known = self.cursors.iter().position(|&(of, _, _)| of == id);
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
            self.pieces.retain(|it| (it.id, it.number) != (id, number));
            self.pieces.drain(..(self.pieces.len() + 1).saturating_sub(WINDOW as usize));
            self.pieces.push_back(Piece { id, number, unread: bytes.len(), bytes });
        }
        if (last + 1) * PIECE < entry.byte_len() {
            self.cursors.drain(..(self.cursors.len() + 1).saturating_sub(CURSORS));
            self.cursors.push_back((id, last + 1, cursor));
        }
        Ok(())
    }
}
