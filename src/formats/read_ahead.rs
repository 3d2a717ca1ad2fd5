//! Fetches what a list of remote entries will need, many ranges at a time.
//!
//! The entries get one new content, in which their bytes lie end to end. It is cut into pieces, and a
//! window of those is in flight from the reader's place on. Any other read goes to the source, so the
//! order of reads changes only the speed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Occupied;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;

use futures_util::future::Shared;
use futures_util::{FutureExt, TryFutureExt};
use tensorferry_core::__private::ForkSafeMutex;

use super::Entry;
use super::content::{Buffered, Content, Cursor, Reach};
use super::remote::MAX_REQUESTS;
use crate::backend::BoxFuture;
use crate::{KIB, MIB, Result};

/// A budget is cut into about so many pieces. Smaller ones cost a store more for each byte.
pub(super) const PIECES: u64 = 16;
/// A piece is a multiple of this, and so whole elements.
const LEAST_PIECE: u64 = 64 * KIB;
pub(super) const LARGEST_PIECE: u64 = 8 * MIB;
/// Lies between runs, so that nobody reads two as one and blames the wrong file.
const GAP: u64 = 1;

/// The same entries, which hold up to `budget` bytes ahead of whoever reads them in order.
pub(super) fn read_ahead(entries: &[Entry], budget: u64) -> Cow<'_, [Entry]> {
    let mut runs: Vec<Run> = Vec::new();
    let mut starts = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        if entry.content.reach() == Reach::Local {
            continue;
        }
        // A cast that widens stays the last step, so the narrow form still crosses the link.
        let entry = entry.before_widening().unwrap_or_else(|| entry.clone());
        let Content::Buffered(source) = &entry.content else { continue };
        let end = runs.last().map_or(0, Run::end);
        let fits = entry.byte_len() > 0 && end.checked_add(GAP + entry.byte_len()).is_some();
        if !fits || !source.is_seekable() || source.reads_ahead() {
            continue;
        }
        match runs.last_mut() {
            // A piece may not end within an element.
            Some(run)
                if Arc::ptr_eq(&run.source, source)
                    && run.range.end == entry.offset
                    && run.len().is_multiple_of(entry.dtype.bits().div_ceil(8)) =>
            {
                run.range.end = entry.range().end;
                starts.push((index, entry.dtype, end));
            }
            _ => {
                runs.push(Run { start: end + GAP, source: source.clone(), range: entry.range() });
                starts.push((index, entry.dtype, end + GAP));
            }
        }
    }
    let Some(reach) = runs.iter().map(|run| run.source.reach()).max() else {
        return entries.into();
    };
    let piece = (budget / PIECES / LEAST_PIECE * LEAST_PIECE).clamp(LEAST_PIECE, LARGEST_PIECE);
    let ahead = Arc::new(ReadAhead { runs, reach, piece, budget, window: Default::default() });
    let mut entries = entries.to_vec();
    for (index, dtype, start) in starts {
        entries[index] = entries[index].moved_to(Content::Buffered(ahead.clone()), start, dtype);
    }
    entries.into()
}

/// Bytes that follow one another in a source.
#[derive(Clone)]
struct Run {
    /// Its place among the others.
    start: u64,
    source: Arc<dyn Buffered>,
    range: Range<u64>,
}

impl Run {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn end(&self) -> u64 {
        self.start + self.len()
    }
}

struct ReadAhead {
    runs: Vec<Run>,
    reach: Reach,
    piece: u64,
    budget: u64,
    /// It is never locked across a wait, so a reader that is not polled holds up no other.
    window: ForkSafeMutex<Window>,
}

#[derive(Default)]
struct Window {
    /// By their starts.
    slots: BTreeMap<u64, Slot>,
    /// No piece before this is asked for again.
    next: u64,
}

struct Slot {
    bytes: Fetch,
    /// The most memory that it takes.
    cost: u64,
    /// It is dropped once so many more bytes have been read of it.
    unread: u64,
}

type Fetch = Shared<BoxFuture<'static, Result<Arc<Vec<u8>>>>>;

impl ReadAhead {
    /// The piece that has this byte, or else the next one.
    fn piece_at(&self, offset: u64) -> Option<Run> {
        let run = self.runs.get(self.runs.partition_point(|run| run.end() <= offset))?;
        let skipped = offset.saturating_sub(run.start) / self.piece * self.piece;
        let first = run.range.start + skipped;
        let range = first..run.range.end.min(first.saturating_add(self.piece));
        Some(Run { start: run.start + skipped, source: run.source.clone(), range })
    }

    /// The bytes of `piece`, of which `len` count as read, unless the window has passed it.
    async fn take(&self, piece: &Run, len: u64) -> Option<Result<Arc<Vec<u8>>>> {
        let (mut wanted, mut others) = self.advance(piece)?;
        let bytes = poll_fn(|cx| {
            others.retain_mut(|other| other.poll_unpin(cx).is_pending());
            wanted.poll_unpin(cx)
        });
        let bytes = bytes.await;
        if let Occupied(mut slot) = self.window.lock().slots.entry(piece.start) {
            slot.get_mut().unread = slot.get().unread.saturating_sub(len);
            if slot.get().unread == 0 || bytes.is_err() {
                slot.remove();
            }
        }
        Some(bytes)
    }

    /// Moves the window on to `piece`. It gives that one's fetch, and all that are under way.
    fn advance(&self, piece: &Run) -> Option<(Fetch, Vec<Fetch>)> {
        let window = &mut *self.window.lock();
        if piece.start >= window.next {
            *window = Window { slots: BTreeMap::new(), next: piece.start };
        }
        // The threads of a transfer come in any order. What lies far behind has been skipped, though.
        while window.slots.range(..piece.start).count() > window.slots.len() / 2 {
            window.slots.pop_first();
        }
        self.fill(window);
        let all = window.slots.values().map(|slot| &slot.bytes);
        let under_way = all.filter(|bytes| bytes.peek().is_none()).cloned().collect();
        Some((window.slots.get(&piece.start)?.bytes.clone(), under_way))
    }

    fn fill(&self, window: &mut Window) {
        let mut held: u64 = window.slots.values().map(|slot| slot.cost).sum();
        while let Some(piece) = self.piece_at(window.next) {
            let unread = piece.len();
            let cost = piece.source.cost_of_fetching(unread);
            held += cost;
            if window.slots.len() == MAX_REQUESTS || (held > self.budget && held > cost) {
                break;
            }
            window.next = piece.end();
            let bytes: BoxFuture<_> = Box::pin(piece.source.fetch(piece.range).map_ok(Arc::new));
            window.slots.insert(piece.start, Slot { bytes: bytes.shared(), cost, unread });
        }
    }
}

impl Buffered for ReadAhead {
    fn cursor(self: Arc<Self>, _end: u64) -> Box<dyn Cursor> {
        Box::new(Reading { ahead: self, lent: Arc::default() })
    }

    fn reach(&self) -> Reach {
        self.reach
    }

    fn reads_ahead(&self) -> bool {
        true
    }

    fn is_seekable(&self) -> bool {
        true
    }
}

struct Reading {
    ahead: Arc<ReadAhead>,
    lent: Arc<Vec<u8>>,
}

impl Reading {
    /// What one piece has of `range`, from its start on.
    async fn lend(&mut self, range: Range<u64>) -> Result<&[u8]> {
        let piece = self.ahead.piece_at(range.start).expect("entries lie within the runs");
        let skipped = range.start - piece.start;
        let len = range.end.min(piece.end()) - range.start;
        self.lent = Arc::default();
        let Some(bytes) = self.ahead.take(&piece, len).await else {
            let first = piece.range.start + skipped;
            self.lent = piece.source.fetch(first..first + len).await?.into();
            return Ok(&self.lent);
        };
        self.lent = bytes?;
        Ok(&self.lent[skipped as usize..][..len as usize])
    }
}

impl Cursor for Reading {
    fn read<'a>(&'a mut self, offset: u64, buffer: &'a mut [u8]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let end = offset + buffer.len() as u64;
            let mut filled = 0;
            while filled < buffer.len() {
                let bytes = self.lend(offset + filled as u64..end).await?;
                buffer[filled..][..bytes.len()].copy_from_slice(bytes);
                filled += bytes.len();
            }
            Ok(())
        })
    }

    fn first_of<'a>(
        &'a mut self,
        range: Range<u64>,
        _: &'a mut Vec<u8>,
    ) -> BoxFuture<'a, Result<&'a [u8]>> {
        Box::pin(self.lend(range))
    }
}
