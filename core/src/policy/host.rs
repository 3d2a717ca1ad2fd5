//! Which host copy leaves first, and when one should make way for another.
//!
//! The host serves only the device's misses. A copy makes way if it has not served since the
//! newcomer last needed one. So a loop over more than the host holds keeps the same copies and reads
//! only the excess again, while copies that nothing needs any more are replaced.

use std::collections::{BTreeSet, VecDeque};

use super::Id;

/// So many new copies are sorted for one victim.
const SORTED_AT_ONCE: usize = 256;

#[derive(Clone, Copy, Default)]
struct Visits {
    latest: u64,
    before: u64,
    can_leave: bool,
    is_unsorted: bool,
}

#[derive(Default)]
pub(crate) struct HostPolicy {
    visits: Vec<Visits>,
    /// The copies that could leave, oldest first.
    sorted: BTreeSet<(u64, Id)>,
    /// Those that have yet to join them, since a host with room needs no order.
    unsorted: VecDeque<Id>,
    len: usize,
    clock: u64,
}

impl HostPolicy {
    pub fn add(&mut self, id: Id) {
        if self.visits.len() <= id {
            self.visits.resize(id + 1, Visits::default());
        }
        (self.visits[id].latest, self.visits[id].before) = (self.clock, self.clock);
    }

    #[inline]
    pub fn set_can_leave(&mut self, id: Id, can_leave: bool) {
        let visits = &mut self.visits[id];
        if std::mem::replace(&mut visits.can_leave, can_leave) == can_leave {
            return;
        }
        self.len = if can_leave { self.len + 1 } else { self.len - 1 };
        if can_leave && !std::mem::replace(&mut visits.is_unsorted, true) {
            self.unsorted.push_back(id);
        } else if !visits.is_unsorted {
            self.sorted.remove(&(visits.latest, id));
        }
    }

    /// The tensor is swapped in. If it `stays` on the device, its copy will not serve again.
    pub fn note_swap_in(&mut self, id: Id, stays: bool) {
        self.visits[id].before = if stays { 0 } else { self.visits[id].latest };
        match stays {
            true => self.restamp(id, 0),
            false => self.postpone(id),
        }
    }

    /// Makes this copy the last to leave.
    pub fn postpone(&mut self, id: Id) {
        self.clock += 1;
        self.restamp(id, self.clock);
    }

    fn restamp(&mut self, id: Id, stamp: u64) {
        let can_leave = self.visits[id].can_leave;
        self.set_can_leave(id, false);
        self.visits[id].latest = stamp;
        self.set_can_leave(id, can_leave);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The copy to give up. A `newcomer` that could do without the host gets only a stale one.
    pub fn victim(&mut self, newcomer: Option<Id>) -> Option<Id> {
        let enough = self.sorted.len() + SORTED_AT_ONCE;
        while self.sorted.len() < enough
            && let Some(id) = self.unsorted.pop_front()
        {
            let visits = &mut self.visits[id];
            visits.is_unsorted = false;
            if visits.can_leave {
                self.sorted.insert((visits.latest, id));
            }
        }
        let &(stamp, id) = self.sorted.first()?;
        newcomer.is_none_or(|newcomer| stamp < self.visits[newcomer].before).then_some(id)
    }
}
