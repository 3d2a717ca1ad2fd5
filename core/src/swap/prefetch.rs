//! Brings in what the forecast has next, in place of what the plan can do without.
//!
//! Each release of pins takes this a step further. It only begins moves, and tasks finish them.

use super::entry::Motion;
use super::forecast::{Outlook, Role};
use super::pins::{Access, Pinned};
use super::placement::Failure;
use super::table::{EntryId, Table};

/// So many uses past the frontier are looked at in one step.
const LOOK_AHEAD: u64 = 256;

impl Table {
    pub fn follow_plan(&mut self) {
        if !self.planning.may_move || self.rankings().is_none() {
            return;
        }
        self.review_plan_if_due();
        let Some(Outlook { cursor, frontier, newest }) = self.outlook() else { return };
        if !self.policy.prefetch {
            return;
        }
        // Past a tensor that has to wait for room, evictions are still begun for those behind it. So
        // the link carries both directions at once.
        let (mut waiting, reserve) = (0, self.reserve());
        for position in frontier + 1..=newest.min(frontier + LOOK_AHEAD) {
            if let Some(id) = self.history.tensor_at(position).filter(|&id| self.is_awaited(id)) {
                let size = self.pool.rounded(self[id].size);
                while self.pool.free_bytes().saturating_add(self.totals.leaving)
                    < waiting + size + reserve
                {
                    if !self.evict_spare(cursor, position) {
                        return;
                    }
                }
                let has_room = waiting == 0 && self.pool.free_bytes() >= size + reserve;
                if !(has_room && self.begin_arrival(id, cursor, position)) {
                    waiting += size;
                }
            }
            if waiting == 0 {
                self.planning.frontier = position;
            }
        }
    }

    fn is_awaited(&self, id: EntryId) -> bool {
        let entry = &self[id];
        entry.rank.role != Role::Unplanned
            && entry.resident.is_none()
            && entry.motion == Motion::Still
            && entry.has_backup()
            && !(entry.sent_away || entry.abandoned)
    }

    fn evict_spare(&mut self, cursor: u64, horizon: u64) -> bool {
        let spare = self.rankings().and_then(|rankings| rankings.device.spare(cursor, horizon));
        let Some((id, reason)) = spare.filter(|&(id, _)| !self.is_spared(id)) else {
            return false;
        };
        self.evictions += 1;
        let departure = self.evict(id, reason);
        self.deferred.departures.extend(departure);
        true
    }

    fn begin_arrival(&mut self, id: EntryId, cursor: u64, position: u64) -> bool {
        loop {
            match self.allocate(id, self.streams.upload) {
                Ok(()) => break,
                // There is enough room, but it lies scattered.
                Err(Failure::Exhausted(_))
                    if self.totals.leaving == 0 && self.evict_spare(cursor, position) => {}
                Err(_) => return false,
            }
        }
        let now = self.stamp();
        let pinned = self.update(id, |entry| {
            entry.pins += 1;
            Pinned::for_use(id, entry, Access::Read, true, now)
        });
        self.prefetches += 1;
        self.deferred.arrivals.push(pinned);
        true
    }
}
