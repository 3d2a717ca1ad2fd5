use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use tensorferry_core::Result;
use tensorferry_core::backend::{Event, HAS_THREADS, Signal};

use crate::context::Context;

/// While it waits, wgpu holds locks that other calls need, so it waits in slices.
const WAIT_SLICE: Duration = Duration::from_millis(1);

/// A submission, and the callbacks that belong to it.
pub(crate) struct WgpuEvent {
    pub context: Arc<Context>,
    pub submission: Option<wgpu::SubmissionIndex>,
    pub parts: Vec<Arc<Signal>>,
}

impl WgpuEvent {
    fn unfinished(&self) -> Option<&Arc<Signal>> {
        self.parts.iter().find(|part| part.status().is_pending())
    }
}

impl Event for WgpuEvent {
    fn status(&self) -> Poll<Result<()>> {
        if self.unfinished().is_some() {
            self.context.poll(wgpu::PollType::Poll);
        }
        let outcome =
            self.parts.iter().try_fold(Ok(()), |outcome: Result<()>, part| match part.status() {
                Poll::Ready(next) => Some(outcome.and(next)),
                Poll::Pending => None,
            });
        // A lost device also calls back for work that it never did.
        if outcome.is_some() { self.context.prove_alive() } else { self.context.check_alive() }?;
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    fn block(&self) {
        self.context.flush_launches();
        while self.unfinished().is_some() && self.context.check_alive().is_ok() {
            let submission_index = self.submission.clone();
            let timeout = Some(WAIT_SLICE);
            self.context.poll(wgpu::PollType::Wait { submission_index, timeout });
            std::thread::yield_now();
        }
    }

    fn wake_when_done(&self, waker: &Waker) -> bool {
        // Only a browser calls back unasked.
        if HAS_THREADS {
            return false;
        }
        match self.unfinished() {
            Some(part) => return part.wake_when_done(waker),
            None => waker.wake_by_ref(),
        }
        true
    }
}
