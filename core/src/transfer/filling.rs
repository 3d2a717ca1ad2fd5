//! Shares the filling of staging slots among a batch's threads.
//!
//! All threads fill the same slot, piece by piece, and whoever finishes it queues its DMA. So DMAs
//! are large, and yet few slots are in use. Those can stay in the CPU's cache, from where the
//! device reads them, so that each byte crosses the memory bus once instead of three times.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::Stall;
use super::batch::Batch;
use super::staging::Slot;
use crate::error::Result;
use crate::order::{Fence, HotLock, Streams};
use crate::units::KIB;

const PIECE: u64 = 256 * KIB;

/// A slot, and the bytes that go through it. The last holder of its `Arc` finds it full.
pub(super) struct Chunk<'a> {
    pub slot: Slot<'a>,
    pub range: Range<u64>,
}

pub(super) struct Filling<'a, 'link> {
    batch: &'a Batch<'link>,
    streams: &'a Streams,
    state: HotLock<State<'link>>,
}

#[derive(Default)]
struct State<'a> {
    /// The chunk that has unclaimed pieces, and where they start.
    open: Option<(Arc<Chunk<'a>>, u64)>,
    unqueued: usize,
    in_flight: VecDeque<Fence>,
}

impl<'a, 'link> Filling<'a, 'link> {
    pub fn new(batch: &'a Batch<'link>, streams: &'a Streams) -> Self {
        Self { batch, streams, state: HotLock::default() }
    }

    /// The next piece for this thread to fill. `None` when the batch is over.
    pub fn next_piece(&self) -> Result<Option<(Arc<Chunk<'link>>, Range<u64>)>> {
        loop {
            let mut state = self.state.lock();
            if let Some((chunk, start)) = state.open.take() {
                let end = chunk.range.end.min(start + PIECE);
                state.open = (end < chunk.range.end).then(|| (chunk.clone(), end));
                return Ok(Some((chunk, start..end)));
            }
            let Some(size) = self.batch.next_upload_size() else { return Ok(None) };
            while state.in_flight.pop_front_if(|fence| self.streams.reached(*fence)).is_some() {}
            let is_full = state.unqueued + state.in_flight.len() > self.batch.window();
            let stall = match state.in_flight.front() {
                Some(&oldest) if is_full => Stall::Fence(oldest),
                _ => match self.batch.slot(size, self.streams.upload)? {
                    None => return Ok(None),
                    Some(Err(stall)) => stall,
                    Some(Ok((slot, range))) => {
                        let start = range.start;
                        state.open = Some((Arc::new(Chunk { slot, range }), start));
                        state.unqueued += 1;
                        continue;
                    }
                },
            };
            drop(state);
            self.batch.sit_out(stall);
        }
    }

    pub fn queued(&self, fence: Fence) {
        let mut state = self.state.lock();
        state.unqueued -= 1;
        state.in_flight.push_back(fence);
    }
}
