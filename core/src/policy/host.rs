//! Which host copy leaves first, and when one should make way for another.
//!
//! The host serves only the device's misses. A copy makes way if it has not served since the
//! newcomer last needed one. So a loop over more than the host holds keeps the same copies and reads
//! only the excess again, while copies that nothing needs any more are replaced.

use std::collections::BTreeSet;

use super::Id;

#[derive(Clone, Copy, Default)]
struct Visits {
    latest: u64,
    before: u64,
    is_listed: bool,
}

#[derive(Default)]
pub(crate) struct HostPolicy {
    visits: Vec<Visits>,
    /// The copies that could leave, oldest first.
    listed: BTreeSet<(u64, Id)>,
    clock: u64,
}

impl HostPolicy {
    pub fn add(&mut self, id: Id) {
        if self.visits.len() <= id {
            self.visits.resize(id + 1, Visits::default());
        }
        self.visits[id] = Visits { latest: self.clock, before: self.clock, is_listed: false };
    }

    pub fn set_can_leave(&mut self, id: Id, can_leave: bool) {
        let visits = &mut self.visits[id];
        if std::mem::replace(&mut visits.is_listed, can_leave) != can_leave {
            match can_leave {
                true => self.listed.insert((visits.latest, id)),
                false => self.listed.remove(&(visits.latest, id)),
            };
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
        let is_listed = self.visits[id].is_listed;
        self.set_can_leave(id, false);
        self.visits[id].latest = stamp;
        self.set_can_leave(id, is_listed);
    }

    pub fn len(&self) -> usize {
        self.listed.len()
    }

    /// The copy to give up. A `newcomer` that could do without the host gets only a stale one.
    pub fn victim(&self, newcomer: Option<Id>) -> Option<Id> {
        let &(stamp, id) = self.listed.first()?;
        newcomer.is_none_or(|newcomer| stamp < self.visits[newcomer].before).then_some(id)
    }
}
