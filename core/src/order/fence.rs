use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use crate::error::{Error, Result};

/// One of a device's streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamId(pub usize);

/// A point in a stream, which counts its operations from 1. Tick 0 is always reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fence {
    pub stream: StreamId,
    pub tick: u64,
}

/// The latest fence on each of some streams. Every block has these, so each is one word: its tick, and then
/// a byte for its stream.
#[derive(Debug, Default)]
pub(crate) struct Fences(SmallVec<[u64; 2]>);

const _: () = assert!(super::log::MAX_STREAMS <= 256);

fn from_word(word: u64) -> Fence {
    Fence { stream: StreamId(usize::from(word as u8)), tick: word >> 8 }
}

impl Clone for Fences {
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

impl Fences {
    pub fn add(&mut self, fence: Fence) {
        let word = fence.tick << 8 | fence.stream.0 as u64;
        match self.0.iter_mut().find(|known| **known as u8 == word as u8) {
            Some(known) => *known = word.max(*known),
            None => self.0.push(word),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|fence| self.add(fence));
    }

    pub fn retain(&mut self, keep: impl Fn(Fence) -> bool) {
        if !self.is_empty() {
            self.0.retain(|word| keep(from_word(*word)));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Fence> + '_ {
        self.0.iter().copied().map(from_word)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// One queued operation, and how it went.
#[derive(Clone, Debug)]
pub(crate) struct Work(Arc<Record>);

#[derive(Debug)]
struct Record {
    fence: Fence,
    failure: OnceLock<Error>,
    was_refused: bool,
    has_ended: AtomicBool,
}

impl Work {
    pub(crate) fn new(fence: Fence, was_refused: bool) -> Self {
        let has_ended = AtomicBool::new(fence.tick == 0);
        Self(Arc::new(Record { fence, failure: OnceLock::new(), was_refused, has_ended }))
    }

    /// Work that had nothing to queue.
    pub(crate) fn none(stream: StreamId) -> Self {
        Self::new(Fence { stream, tick: 0 }, false)
    }

    pub(crate) fn refused(stream: StreamId, error: Error) -> Self {
        let work = Self::new(Fence { stream, tick: 0 }, true);
        work.fail(error);
        work
    }

    /// Whether its fence is known to be reached. This does not ask the device.
    pub fn has_ended(&self) -> bool {
        self.0.has_ended.load(Ordering::Acquire)
    }

    pub fn has_succeeded(&self) -> bool {
        self.has_ended() && self.0.failure.get().is_none()
    }

    pub(crate) fn end(&self) {
        self.0.has_ended.store(true, Ordering::Release);
    }

    /// Whether it failed before it was queued, and so changed nothing.
    pub fn was_refused(&self) -> bool {
        self.0.was_refused
    }

    pub fn fence(&self) -> Fence {
        self.0.fence
    }

    /// The failure known so far. `Ok` is final only once the fence is reached.
    pub fn check(&self) -> Result<()> {
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn fail(&self, error: Error) {
        self.0.failure.get_or_init(|| error);
    }
}
