//! Requests that need room get it one at a time, in the order in which they came.

use std::sync::Arc;

use super::lock::{Locked, Mover};
use crate::backend::Signal;
use crate::backend::signal::outcome_of;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tier {
    Device,
    Host,
}

/// While it lives, nobody else takes room in its tier. Only a task may wait with one, or for one.
pub(super) struct Turn<'a> {
    mover: &'a Arc<Mover>,
    tier: Tier,
}

impl<'a> Turn<'a> {
    pub async fn take(mover: &'a Arc<Mover>, tier: Tier) -> Self {
        let signal = Arc::new(Signal::default());
        if !Self::join(&mut mover.lock(), tier, &signal) {
            drop(outcome_of(&signal).await);
        }
        Self { mover, tier }
    }

    /// `None` if another has it.
    pub fn try_take(mover: &'a Arc<Mover>, tier: Tier) -> Option<Self> {
        let mut table = mover.lock();
        let is_free = !Self::is_taken(&mut table, tier);
        (is_free && Self::join(&mut table, tier, &Arc::default())).then(|| Self { mover, tier })
    }

    pub fn is_taken(table: &mut Locked<'_>, tier: Tier) -> bool {
        !table.state().queues[tier as usize].is_empty()
    }

    /// Says whether it is the first in the queue.
    fn join(table: &mut Locked<'_>, tier: Tier, signal: &Arc<Signal>) -> bool {
        let is_first = !Self::is_taken(table, tier);
        table.state().queues[tier as usize].push_back(signal.clone());
        if is_first && tier == Tier::Device {
            table.pass_turn(true);
        }
        is_first
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut table = self.mover.lock();
        let queue = &mut table.state().queues[self.tier as usize];
        queue.pop_front();
        let next = queue.front().cloned();
        if self.tier == Tier::Device {
            table.pass_turn(next.is_some());
        }
        drop(table);
        next.inspect(|next| next.finish(Ok(())));
    }
}
