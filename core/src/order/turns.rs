//! Requests that change one setting, and run as tasks that may start in any order.

use std::sync::atomic::{AtomicU64, Ordering};

use async_lock::{Mutex, MutexGuard};

/// They run one at a time, and the one that was made last has the last word.
#[derive(Default)]
pub(crate) struct Turns {
    issued: AtomicU64,
    latest_run: Mutex<u64>,
}

/// A request's place in the order in which they were made.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u64);

impl Turns {
    pub fn ticket(&self) -> Ticket {
        Ticket(self.issued.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// `None` if a later request has run already.
    pub async fn take(&self, ticket: Ticket) -> Option<MutexGuard<'_, u64>> {
        let mut latest_run = self.latest_run.lock().await;
        *latest_run = ticket.0.max(*latest_run);
        (*latest_run == ticket.0).then_some(latest_run)
    }
}
