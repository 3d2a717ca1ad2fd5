//! Requests that change one setting, and run as tasks that may start in any order.

use std::sync::atomic::{AtomicU64, Ordering};

use async_lock::Mutex;

use crate::error::Result;

/// They run one at a time, and the last one that succeeds has the last word.
#[derive(Default)]
pub(crate) struct Turns {
    issued: AtomicU64,
    latest_success: Mutex<u64>,
}

/// A request's place in the order in which they were made.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u64);

impl Turns {
    pub fn ticket(&self) -> Ticket {
        Ticket(self.issued.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Makes the change, unless a later one has been made already.
    pub async fn run(
        &self,
        ticket: Ticket,
        change: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let mut latest_success = self.latest_success.lock().await;
        if *latest_success < ticket.0 {
            change.await?;
            *latest_success = ticket.0;
        }
        Ok(())
    }
}
