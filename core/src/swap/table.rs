//! The record of every tensor, with the sums and the rankings that follow from it.

use std::ops::Index;
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;

use super::Policy;
use super::entry::{Backup, Entry, Memory, Motion, Resident};
use super::fixed::Fixed;
use super::forecast::{History, Rank, Ranking, Role, Stamp};
use super::pins::Pinned;
use super::placement::Resumption;
use super::planning::Planning;
use super::saving::Departure;
use crate::memory::DevicePool;
use crate::order::{Fences, Streams};
use crate::shape::Layout;

pub(super) type EntryId = usize;

/// Names an entry for those who do not keep it alive.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub(super) id: EntryId,
    serial: u64,
}

/// What a new block holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    Blank,
    Written,
    Loaded,
}

/// Sums over the entries that are on the device.
#[derive(Default)]
pub(super) struct Totals {
    pub requested: u64,
    pub leased: u64,
    pub arriving: u64,
    pub leaving: u64,
    pub evictable: u64,
    pub pins: u64,
    pub departures: u64,
}

/// What could leave the device, and what could leave the host.
#[derive(Default)]
pub(super) struct Rankings {
    pub device: Ranking,
    pub host: Ranking,
}

/// What has to happen once the table is unlocked, since it can run foreign code.
#[derive(Default)]
pub(super) struct Deferred {
    pub woken: Vec<Waker>,
    pub garbage: Vec<Backup>,
    /// Fixed memory whose tensor is gone, with the work that may still use it.
    pub retired: Vec<(Fixed, Fences)>,
    /// The moves that the plan has begun.
    pub arrivals: Vec<Pinned>,
    pub departures: Vec<Departure>,
}

impl Deferred {
    pub fn is_empty(&self) -> bool {
        self.woken.len()
            + self.garbage.len()
            + self.retired.len()
            + self.arrivals.len()
            + self.departures.len()
            == 0
    }
}

pub(super) struct Table {
    pub pool: DevicePool,
    pub streams: Arc<Streams>,
    pub policy: Policy,
    pub history: History,
    pub planning: Planning,
    pub totals: Totals,
    pub evictions: u64,
    pub prefetches: u64,
    /// Counts releases, so that a waiter misses none.
    pub epoch: u64,
    pub waiters: Vec<Waker>,
    pub deferred: Deferred,
    /// How many pieces of unified memory have yet to be dropped.
    pub retiring: u32,
    pub spills: u32,
    /// How many departures are looking for room on the host.
    pub seekers: u64,
    pub promises: u32,
    /// The pool is being emptied to be rebuilt, so allocations wait.
    pub is_draining: bool,
    pub resumption: Option<Resumption>,
    /// What was on the device when it went to sleep.
    pub sleepers: Vec<Key>,
    entries: Slab<Entry>,
    /// Kept only once memory has been short, so that they cost nothing while everything fits.
    rankings: Option<Rankings>,
    touches: u64,
}

impl Index<EntryId> for Table {
    type Output = Entry;

    fn index(&self, id: EntryId) -> &Entry {
        &self.entries[id]
    }
}

impl Table {
    pub fn new(pool: DevicePool, streams: Arc<Streams>, policy: Policy) -> Self {
        Self {
            pool,
            streams,
            policy,
            history: History::default(),
            planning: Planning::default(),
            totals: Totals::default(),
            evictions: 0,
            prefetches: 0,
            epoch: 0,
            waiters: Vec::new(),
            deferred: Deferred::default(),
            retiring: 0,
            spills: 0,
            seekers: 0,
            promises: 0,
            is_draining: false,
            resumption: None,
            sleepers: Vec::new(),
            entries: Slab::new(),
            rankings: None,
            touches: 0,
        }
    }

    /// Adds a blank entry.
    pub fn insert(&mut self, layout: &Layout) -> Key {
        let now = self.stamp();
        let id = self.entries.insert(Entry::blank(layout.clone(), now));
        self.history.add(id);
        self.key(id)
    }

    /// Gives a blank entry a block of the pool.
    pub fn house(&mut self, id: EntryId, resident: Resident, content: Content) {
        let entry = &mut self.entries[id];
        debug_assert!(entry.blank && entry.resident.is_none() && !entry.is_held());
        (entry.resident, entry.blank) = (Some(resident), content == Content::Blank);
        if content == Content::Loaded {
            self.history.observe_load(id);
        }
        self.history.observe_placement(id, self[id].block_size());
        self.tally(id, |total, share| *total += share);
        self.rerank(id, [None; 2], self.ranks(id));
    }

    pub fn key(&self, id: EntryId) -> Key {
        Key { id, serial: self[id].serial }
    }

    /// The entry, unless its tensor is gone.
    pub fn get(&self, key: Key) -> Option<&Entry> {
        self.entries.get(key.id).filter(|entry| entry.serial == key.serial && !entry.abandoned)
    }

    pub fn is_spared(&self, id: EntryId) -> bool {
        self[id].spared_until.is_some_and(|end| self.streams.clock.now() < end)
    }

    pub fn iter(&self) -> impl Iterator<Item = (EntryId, &Entry)> {
        self.entries.iter()
    }

    /// A stamp that is later than all before it.
    pub fn stamp(&mut self) -> Stamp {
        self.touches += 1;
        Stamp { position: self.history.newest(), count: self.touches }
    }

    /// Notes that memory is short, if that is new.
    pub fn start_ranking(&mut self) {
        if self.rankings.is_none() {
            self.rankings = Some(Rankings::default());
            for id in self.entries.iter().map(|(id, _)| id).collect::<Vec<_>>() {
                self.rerank(id, [None; 2], self.ranks(id));
            }
        }
    }

    pub fn rankings(&self) -> Option<&Rankings> {
        self.rankings.as_ref()
    }

    /// The only way to change an entry. It keeps the totals and the rankings, and frees what the
    /// change leaves unneeded.
    pub fn update<R>(&mut self, id: EntryId, change: impl FnOnce(&mut Entry) -> R) -> R {
        self.revise(id, |table| {
            let entry = &mut table.entries[id];
            let result = change(entry);

            if !entry.is_held() && (entry.abandoned || entry.swapped_out) {
                table.free_block(id);
                if table[id].abandoned && !table[id].promised {
                    table.remove(id);
                }
            }
            result
        })
    }

    /// Frees an entry's block, with no regard for what it holds.
    pub fn vacate(&mut self, id: EntryId) {
        self.revise(id, |table| table.free_block(id));
    }

    /// Makes a backup of the present value the entry's.
    pub fn store(&mut self, id: EntryId, backup: Backup) {
        let replaced = self.update(id, |entry| entry.store(backup));
        self.deferred.garbage.extend(replaced);
    }

    /// Lets waiting requests try again.
    pub fn announce_release(&mut self) {
        self.epoch += 1;
        if !self.waiters.is_empty() {
            self.deferred.woken.append(&mut self.waiters);
        }
    }

    fn revise<R>(&mut self, id: EntryId, change: impl FnOnce(&mut Self) -> R) -> R {
        let before = self.ranks(id);
        self.tally(id, |total, share| *total -= share);
        let result = change(self);
        self.tally(id, |total, share| *total += share);
        self.rerank(id, before, self.ranks(id));
        result
    }

    fn remove(&mut self, id: EntryId) {
        if self[id].has_backup() {
            self.deferred.garbage.extend(self.entries[id].outdate());
        }
        self.entries.remove(id);
        self.history.remove(id);
    }

    fn free_block(&mut self, id: EntryId) {
        let entry = &mut self.entries[id];
        entry.failure = entry.check().err();
        (entry.swapped_out, entry.spared_until) = (false, None);
        let Some(Resident { memory, uses, .. }) = entry.resident.take() else { return };
        match memory {
            Memory::Pooled(block) => self.pool.free(block, uses, &self.streams),
            Memory::Fixed(fixed) => {
                self.retiring += u32::from(fixed.is_charged());
                self.deferred.retired.push((fixed, uses));
            }
        }
    }

    /// Its rank on the device and on the host, where it could leave them.
    fn ranks(&self, id: EntryId) -> [Option<Rank>; 2] {
        let Some(entry) = self.rankings.as_ref().and_then(|_| self.entries.get(id)) else {
            return [None; 2];
        };
        let (rank, is_resident) = (entry.rank, entry.resident.is_some());
        let is_settled = entry.motion == Motion::Still && !entry.is_spilling && !entry.swapped_out;
        let can_leave_host =
            entry.host.is_some() && is_settled && (is_resident || self.policy.spills);
        // The host can best do without copies of what stays on the device.
        let role = match rank.role {
            Role::Kept if is_resident => Role::Streamed,
            Role::Kept | Role::Streamed => Role::Kept,
            Role::Unplanned => Role::Unplanned,
        };
        [entry.is_evictable().then_some(rank), can_leave_host.then_some(Rank { role, ..rank })]
    }

    fn rerank(&mut self, id: EntryId, from: [Option<Rank>; 2], to: [Option<Rank>; 2]) {
        if let Some(Rankings { device, host }) = &mut self.rankings {
            device.change(id, from[0], to[0]);
            host.change(id, from[1], to[1]);
        }
    }

    /// Applies an entry's shares to the totals.
    fn tally(&mut self, id: EntryId, apply: impl Fn(&mut u64, u64)) {
        let (Some(entry), totals) = (self.entries.get(id), &mut self.totals) else { return };
        apply(&mut totals.pins, entry.pins.into());
        apply(&mut totals.departures, (entry.motion == Motion::Leaving).into());
        if entry.resident.is_none() || entry.is_fixed() {
            return;
        }
        let block_if = |condition: bool| if condition { entry.block_size() } else { 0 };
        apply(&mut totals.requested, entry.size);
        apply(&mut totals.leased, block_if(entry.is_leased()));
        apply(&mut totals.arriving, block_if(entry.motion == Motion::Arriving));
        apply(&mut totals.leaving, block_if(entry.motion == Motion::Leaving));
        apply(&mut totals.evictable, block_if(!entry.is_held()));
    }
}
