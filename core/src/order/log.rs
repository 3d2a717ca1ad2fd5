//! The operations that are queued and not yet known to be done.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use smallvec::SmallVec;

use web_time::Instant;

use super::timing::Timing;
use super::{Fence, StreamId, Work};
use crate::backend::Event;
use crate::error::{Direction, Error, ErrorKind};
use crate::portable::Kept;
use crate::trace::Recorder;

pub(super) const MAX_STREAMS: usize = 64;

pub(super) struct Queued {
    pub work: Work,
    pub event: Arc<dyn Event>,
    pub direction: Option<Direction>,
    pub inputs: SmallVec<[Work; 3]>,
    pub keep: Option<Kept>,
    pub timing: Option<Box<Timing>>,
}

/// The last retired tick of each stream, readable without a lock.
pub(super) struct Progress([AtomicU64; MAX_STREAMS]);

impl Progress {
    pub fn new() -> Self {
        Self([const { AtomicU64::new(0) }; MAX_STREAMS])
    }

    pub fn reached(&self, fence: Fence) -> bool {
        self.0[fence.stream.0].load(Ordering::Acquire) >= fence.tick
    }
}

#[derive(Default)]
pub(super) struct Timeline {
    pub submitted: u64,
    /// The first failure of queued work since the last sync.
    pub unreported: Option<Error>,
    pub queued: VecDeque<Queued>,
    /// When the last traced operation ended.
    busy_until: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Log {
    pub timelines: Vec<Timeline>,
    /// What retired operations kept alive. Dropping it can run any code, so not under a lock.
    pub spent: Vec<Kept>,
    pub lost: Arc<OnceLock<Error>>,
    pub recorder: Arc<Recorder>,
}

impl Log {
    /// The event behind a fence, unless that is retired.
    pub fn event(&self, fence: Fence) -> Option<Arc<dyn Event>> {
        let queued = &self.timelines[fence.stream.0].queued;
        let index = fence.tick.checked_sub(queued.front()?.work.fence().tick)?;
        queued.get(index as usize).map(|operation| operation.event.clone())
    }

    pub fn fail(&mut self, work: &Work, error: Error) {
        if error.kind() == ErrorKind::DeviceLost {
            self.lost.get_or_init(|| error.clone());
        }
        work.fail(error);
    }

    /// Retires the finished operations of a stream, up to a fence, and settles how each went.
    pub fn retire(&mut self, up_to: Fence, progress: &Progress) {
        let StreamId(stream) = up_to.stream;
        let verified = self.last_verified_tick(up_to);
        while !progress.reached(up_to) {
            let Some(front) = self.timelines[stream].queued.front() else { return };
            let status = if front.work.fence().tick <= verified {
                Poll::Ready(Ok(()))
            } else {
                front.event.status()
            };
            let Poll::Ready(outcome) = status else { return };
            // A failed input fails its reader, so the inputs' verdicts come first.
            while let Some(input) = self.unsettled_input(stream, progress) {
                self.retire(input, progress);
                if !progress.reached(input) {
                    return;
                }
            }
            let Some(done) = self.timelines[stream].queued.pop_front() else { return };
            let outcome = outcome.map_err(|error| in_direction(error, done.direction));
            if let Err(error) = done.inputs.iter().try_for_each(Work::check).and(outcome) {
                self.timelines[stream].unreported.get_or_insert_with(|| error.clone());
                self.fail(&done.work, error);
            }
            if let Some(timing) = done.timing {
                let busy_until = &mut self.timelines[stream].busy_until;
                timing.record(up_to.stream, busy_until, done.work.check().is_err(), &self.recorder);
            }
            self.spent.extend(done.keep);
            done.work.end();
            progress.0[stream].store(done.work.fence().tick, Ordering::Release);
        }
    }

    /// The tick up to which one late event shows that all went well, which spares asking the others.
    fn last_verified_tick(&self, up_to: Fence) -> u64 {
        let queued = &self.timelines[up_to.stream.0].queued;
        let Some(front) = queued.front().filter(|front| front.event.vouches_for_earlier()) else {
            return 0;
        };
        let count = up_to.tick.saturating_sub(front.work.fence().tick).min(queued.len() as u64 - 1)
            as usize;
        // The device is mostly either just behind, or far behind.
        let probes =
            [count, count.saturating_sub(4), count / 2].into_iter().filter(|&index| index > 1);
        let sound = probes.map(|index| &queued[index]).find(|late| {
            late.event.vouches_for_earlier() && matches!(late.event.status(), Poll::Ready(Ok(())))
        });
        sound.map_or(0, |late| late.work.fence().tick)
    }

    fn unsettled_input(&self, stream: usize, progress: &Progress) -> Option<Fence> {
        let inputs = &self.timelines[stream].queued.front()?.inputs;
        inputs.iter().map(Work::fence).find(|&fence| !progress.reached(fence))
    }
}

pub(super) fn in_direction(error: Error, direction: Option<Direction>) -> Error {
    match direction {
        Some(direction) => error.in_copy(direction),
        None => error,
    }
}
