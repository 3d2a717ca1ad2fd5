//! One attempt, under the table's lock, to get all of an operation's tensors onto the device.

use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::SmallVec;

use super::entry::{Memory, Motion, Resident};
use super::forecast::Role;
use super::pins::{Access, Pinned, PinnedSet};
use super::saving::Departure;
use super::table::{EntryId, Table};
use crate::backend::Signal;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Allocation, Block, Wanted};
use crate::order::{Fence, Fences, StreamId, Work};

/// Sorted by id, with no id twice.
pub(super) type Needs = [(EntryId, Access)];

/// Why an attempt has to be made again.
pub(super) enum Obstacle {
    /// Another operation or an eviction has to end. It holds the table's epoch.
    Pins(u64),
    Fence(Fence),
    /// The driver has yet to say whether it had the memory.
    Verdict(Arc<Signal>),
    /// The only candidates were just brought in for someone else.
    Spared,
}

/// Why the pool had no block.
pub(super) enum Failure {
    Obstacle(Obstacle),
    /// Nothing else is left to evict.
    Exhausted(Option<Error>),
}

/// An attempt that began from an empty pool, and goes on after a verdict. It would never end if it
/// began again each time, so it is recognised by what it needs, in a table that nobody else changed.
#[derive(PartialEq)]
pub(super) struct Resumption {
    needs: Vec<(EntryId, Access)>,
    epoch: u64,
    reserved: u64,
}

impl Table {
    /// Pins all of `needs`, or none. Tensors that must be saved to make room are added to
    /// `victims`, whatever the outcome.
    pub fn try_pin(
        &mut self,
        needs: &Needs,
        stream: StreamId,
        victims: &mut Vec<Departure>,
    ) -> Result<Result<PinnedSet, Obstacle>> {
        if let Some(obstacle) = self.check_settled(needs)? {
            return Ok(Err(obstacle));
        }
        match self.place_anyhow(needs, stream, victims) {
            // Unified memory that is on its way out may be what stands in the way.
            Err(error) if error.kind() == ErrorKind::FullNow && self.retiring > 0 => {
                Ok(Err(Obstacle::Pins(self.epoch)))
            }
            outcome => outcome,
        }
    }

    /// The same, if each tensor is ready on the device, or is a new output that there is room for.
    pub fn pin_at_once(&mut self, needs: &Needs, stream: StreamId) -> Option<PinnedSet> {
        let is_ready = |&(id, access): &(EntryId, Access)| {
            let entry = &self[id];
            let is_placeable = match entry.blank {
                true => access == Access::Overwrite && entry.size <= self.pool.largest_block(),
                false => {
                    entry.resident.is_some() && (access == Access::Read || !entry.has_backup())
                }
            };
            is_placeable
                && entry.motion == Motion::Still
                && !entry.promised
                && entry.failure.is_none()
                && entry.check_block().is_ok()
        };
        if !needs.iter().all(is_ready) {
            return None;
        }
        for &(id, _) in needs {
            if self[id].resident.is_none() {
                self.allocate(id, stream).ok()?;
            }
        }
        let mut pinned = PinnedSet::with_capacity(needs.len());
        for &(id, access) in needs {
            let now = self.stamp();
            pinned.push(self.update(id, |entry| {
                entry.pins += 1;
                Pinned::for_use(id, entry, access, false, now)
            }));
        }
        Some(pinned)
    }

    /// Whether the tensors' values are sound, and no copy of them is under way.
    fn check_settled(&mut self, needs: &Needs) -> Result<Option<Obstacle>> {
        for &(id, access) in needs {
            let entry = &self[id];
            if matches!(entry.motion, Motion::Arriving | Motion::Rewriting)
                || (entry.motion == Motion::Leaving && access != Access::Read)
            {
                return Ok(Some(Obstacle::Pins(self.epoch)));
            }
            if access != Access::Overwrite || entry.is_lent {
                entry.check()?;
            }
            // An update drops the backup, so the swap-in must be known to have worked.
            let swap_in = entry.last_write().map(Work::fence);
            if access == Access::Update
                && entry.has_backup()
                && let Some(fence) = swap_in.filter(|&fence| !self.streams.query(fence))
            {
                return Ok(Some(Obstacle::Fence(fence)));
            }
            // A swap-in that failed is simply made again.
            if entry.has_backup() && entry.is_evictable() && entry.check_block().is_err() {
                self.vacate(id);
            }
        }
        Ok(None)
    }

    fn place_anyhow(
        &mut self,
        needs: &Needs,
        stream: StreamId,
        victims: &mut Vec<Departure>,
    ) -> Result<Result<PinnedSet, Obstacle>> {
        let resumption = |table: &Self| Resumption {
            needs: needs.to_vec(),
            epoch: table.epoch,
            reserved: table.pool.reserved(),
        };
        let mut trimmed = self.resumption.as_ref().is_some_and(|noted| *noted == resumption(self));
        loop {
            let refusal = match self.place(needs, stream, victims)? {
                Ok(pinned) => return Ok(Ok(pinned)),
                Err(Failure::Obstacle(obstacle)) => {
                    if trimmed && matches!(obstacle, Obstacle::Verdict(_)) {
                        self.resumption = Some(resumption(self));
                    }
                    return Ok(Err(obstacle));
                }
                Err(Failure::Exhausted(refusal)) => refusal,
            };
            // What is left may lie scattered, so start over from an empty pool.
            let movable = |&(id, _): &(EntryId, Access)| self[id].is_evictable();
            let own: Vec<_> = needs.iter().copied().filter(movable).collect();
            self.evictions += own.len() as u64;
            victims.extend(own.iter().filter_map(|&(id, _)| self.evict(id, "compaction")));
            if self.totals.pins > 0 {
                return Ok(Err(Obstacle::Pins(self.epoch)));
            }
            if trimmed && own.is_empty() {
                return Err(self.refuse(needs, refusal));
            }
            trimmed = true;
            if let Some(fence) = self.pool.trim(&self.streams) {
                return Ok(Err(Obstacle::Fence(fence)));
            }
        }
    }

    fn place(
        &mut self,
        needs: &Needs,
        stream: StreamId,
        victims: &mut Vec<Departure>,
    ) -> Result<Result<PinnedSet, Failure>> {
        let ids = || needs.iter().map(|&(id, _)| id);
        let mut missing: SmallVec<[_; 4]> =
            ids().filter(|&id| self[id].resident.is_none()).collect();
        if !missing.is_empty() {
            self.check_possible(needs)?;
        }
        if missing.iter().any(|&id| !self[id].blank) {
            self.start_ranking();
        }
        ids().for_each(|id| self.update(id, |entry| entry.pins += 1));
        missing.sort_by_key(|&id| Reverse(self[id].size));
        let mut to_come: u64 = missing.iter().map(|&id| self.pool.rounded(self[id].size)).sum();
        for (placed, &id) in missing.iter().enumerate() {
            if let Err(failure) = self.find_block(id, to_come, needs.len(), stream, victims) {
                missing[..placed].iter().for_each(|&id| self.vacate(id));
                ids().for_each(|id| self.update(id, |entry| entry.pins -= 1));
                return Ok(Err(failure));
            }
            to_come -= self.pool.rounded(self[id].size);
        }
        missing.sort_unstable();
        let pin = |&(id, access): &(EntryId, Access)| {
            let (is_new, now) = (missing.binary_search(&id).is_ok(), self.stamp());
            self.update(id, |entry| Pinned::for_use(id, entry, access, is_new, now))
        };
        Ok(Ok(needs.iter().map(pin).collect()))
    }

    /// Refuses, before anything is evicted for it, what no eviction could make room for.
    pub fn check_possible(&self, needs: &Needs) -> Result<()> {
        let entries = || needs.iter().map(|&(id, _)| &self[id]).filter(|entry| !entry.is_fixed());
        let unleased = entries().filter(|entry| !entry.is_leased());
        let wanted =
            unleased.fold(0u64, |sum, entry| sum.saturating_add(self.pool.rounded(entry.size)));
        let fits = wanted <= self.pool.capacity().saturating_sub(self.totals.leased);
        if fits
            && entries().all(|entry| entry.size <= self.pool.largest_block() || entry.is_leased())
        {
            return Ok(());
        }
        Err(self.refuse(needs, None))
    }

    fn find_block(
        &mut self,
        id: EntryId,
        to_come: u64,
        own_pins: usize,
        stream: StreamId,
        victims: &mut Vec<Departure>,
    ) -> Result<(), Failure> {
        let wait_for_pins = |table: &Self| Failure::Obstacle(Obstacle::Pins(table.epoch));
        loop {
            let refusal = match self.allocate(id, stream) {
                Ok(()) => return Ok(()),
                Err(Failure::Exhausted(refusal)) => refusal,
                Err(obstacle) => return Err(obstacle),
            };
            let others_pin = self.totals.pins > own_pins as u64;
            let free = self.pool.free_bytes();
            // With enough free already, it lies scattered, and a whole share more has to go.
            let lacking = if free >= to_come { to_come } else { to_come - free };
            let hopeless =
                free.saturating_add(self.totals.leaving + self.totals.evictable) < to_come;
            if self.totals.leaving >= lacking || (hopeless && others_pin) {
                return Err(wait_for_pins(self));
            }
            // The plan's buffer is for the plan's own tensors, even for one that comes out of turn.
            let is_planned = self[id].rank.role != Role::Unplanned && self.outlook().is_some();
            let victim = self.victim(is_planned);
            match victim.map(|(victim, reason)| (self.in_proportion(victim, to_come), reason)) {
                Some((victim, _))
                    if is_planned
                        && self[victim].rank.role == Role::Kept
                        && self.totals.arriving > 0 =>
                {
                    return Err(wait_for_pins(self));
                }
                Some((victim, _)) if self.is_spared(victim) => {
                    return Err(Failure::Obstacle(Obstacle::Spared));
                }
                Some((victim, reason)) => {
                    self.evictions += 1;
                    self.give_way(victim);
                    victims.extend(self.evict(victim, reason));
                }
                None if self.totals.pins > own_pins as u64 => return Err(wait_for_pins(self)),
                // The driver may have more by now, and otherwise its refusal is the error to give.
                None if refusal.is_none() && self.pool.forget_refusal() => {}
                None => return Err(Failure::Exhausted(refusal)),
            }
        }
    }

    /// The evictable tensor that is missed least, and why.
    pub fn victim(&mut self, is_for_planned: bool) -> Option<(EntryId, &'static str)> {
        self.start_ranking();
        self.review_plan_if_due();
        self.rankings()?.device.victim(self.outlook(), is_for_planned)
    }

    pub fn allocate(&mut self, id: EntryId, stream: StreamId) -> Result<(), Failure> {
        if self.is_draining {
            return Err(Failure::Obstacle(Obstacle::Pins(self.epoch)));
        }
        let wanted =
            Wanted { size: self.pool.rounded(self[id].size), is_alone: self[id].lives_alone };
        match self.pool.allocate(wanted, stream, &self.streams) {
            Allocation::Made(block, uses) => {
                self.update(id, |entry| {
                    entry.requests = 0;
                    entry.resident =
                        Some(Resident { memory: Memory::Pooled(block), uses, written: None })
                });
                self.history.observe_placement(id, wanted.size);
                Ok(())
            }
            Allocation::Full(refusal) => Err(Failure::Exhausted(refusal)),
            Allocation::Later(fence) => Err(Failure::Obstacle(Obstacle::Fence(fence))),
            Allocation::Unconfirmed(request) => {
                self.update(id, |entry| entry.requests += u32::from(request.is_new));
                Err(Failure::Obstacle(Obstacle::Verdict(request.verdict)))
            }
        }
    }

    /// A block for a tensor that has no entry yet, with its earlier uses, if that needs no eviction.
    pub fn take_free_block(&mut self, size: u64, stream: StreamId) -> Option<(Block, Fences)> {
        if self.is_draining || !(1..=self.pool.largest_block()).contains(&size) {
            return None;
        }
        let wanted = Wanted { size: self.pool.rounded(size), is_alone: false };
        match self.pool.allocate(wanted, stream, &self.streams) {
            Allocation::Made(block, uses) => Some((block, uses)),
            Allocation::Full(_) | Allocation::Later(_) | Allocation::Unconfirmed(_) => None,
        }
    }

    /// Gives a tensor that is being loaded a block if that needs no eviction, and says whether it did.
    pub fn place_loaded(&mut self, id: EntryId) -> Result<bool, Obstacle> {
        let fits = self[id].size <= self.pool.largest_block() && !self[id].is_outbid();
        match fits.then(|| self.allocate(id, self.streams.upload)) {
            Some(Ok(())) => Ok(true),
            Some(Err(Failure::Obstacle(verdict @ Obstacle::Verdict(_)))) => Err(verdict),
            _ => {
                self.start_ranking();
                Ok(false)
            }
        }
    }
}
