//! What a simulated device needs from the library: to see the host's side of its memory, and to
//! decide when background work runs. This is private to the built-in backends.

use std::panic::Location;
use std::sync::Arc;

use super::{Allocator, Event, Instant, Span};
use crate::portable::{MaybeSend, MaybeSync};

/// Sees what happens to a [watched](super::Region::watched) region without a stream.
pub trait Watcher: MaybeSend + MaybeSync + 'static {
    /// The code at `caller` is about to read or write the span.
    fn host_access(&self, span: &Span, writes: bool, caller: &'static Location<'static>);

    /// The device's pool has given the span to a tensor.
    fn taken(&self, span: &Span);

    /// The pool has it back. Queued work may still use it.
    fn given_back(&self, span: &Span);
}

/// One poll of a swap, an eviction or a prefetch.
pub struct Background(pub(crate) Box<dyn FnOnce() + Send>);

impl Background {
    /// Runs it. No lock of the library's may be held.
    pub fn run(self) {
        self.0();
    }
}

impl std::fmt::Debug for Background {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Background")
    }
}

/// Stands in for a device's threads and its clock, so that a program runs the same way each time.
pub trait Scheduler: Send + Sync + 'static {
    /// Keeps work for a later [`drift`](Self::drift) or [`step`](Self::step).
    fn defer(&self, work: Background);

    /// A completion is about to be polled. Any amount of work may run.
    fn drift(&self);

    /// Somebody waits. Some work runs, if any can.
    fn step(&self);

    /// A transfer waits for `event` within a poll. Only the streams may run.
    fn hurry(&self, event: &Arc<dyn Event>);

    /// Where host memory that is not pinned comes from, so that it can be watched.
    fn ordinary_memory(self: Arc<Self>) -> Arc<dyn Allocator>;

    /// The time, which passes only as work runs.
    fn now(&self) -> Instant;
}

/// The time that a device's decisions go by.
#[derive(Clone, Default)]
pub(crate) struct Clock(pub Option<Arc<dyn Scheduler>>);

impl Clock {
    pub fn now(&self) -> Instant {
        self.0.as_ref().map_or_else(Instant::now, |scheduler| scheduler.now())
    }
}
