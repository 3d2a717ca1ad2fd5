//! The record of every tensor's copies, and the order in which they were last used.

use std::ops::Index;
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;
use web_time::Instant;

use super::fixed::Fixed;
use crate::backend::Span;
use crate::error::{Error, Result};
use crate::memory::{Block, DevicePool, HostBlock};
use crate::order::{Fences, Streams, Work};

pub(super) type EntryId = usize;

/// A tensor's block on the device.
pub(super) struct Resident {
    pub memory: Memory,
    /// Every queued read and write of the block.
    pub uses: Fences,
    /// The last write, if the device did it.
    pub written: Option<Work>,
}

pub(super) enum Memory {
    Pooled(Block),
    Fixed(Fixed),
}

impl Resident {
    pub fn span(&self) -> &Span {
        match &self.memory {
            Memory::Pooled(Block { span, .. }) | Memory::Fixed(Fixed { span, .. }) => span,
        }
    }
}

/// Whether a copy is being made. Whoever makes it holds a pin.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Motion {
    #[default]
    Still,
    /// The block does not hold the value yet. Everyone else waits.
    Arriving,
    /// A host copy is being made. Writers wait.
    Leaving,
}

#[derive(Default)]
pub(super) struct Entry {
    pub size: u64,
    pub resident: Option<Resident>,
    /// A whole and current copy.
    pub host: Option<Arc<HostBlock>>,
    /// Never written: it reads as zeros, and there is nothing to save.
    pub blank: bool,
    /// Why the value is gone, once its block is.
    pub failure: Option<Error>,
    pub motion: Motion,
    /// Holds that end by themselves.
    pub pins: u32,
    /// Holds that the user ends.
    pub leases: u32,
    /// Give up the block as soon as the pins are gone.
    pub swapped_out: bool,
    /// Brought in for a request that has yet to use it.
    pub spared_until: Option<Instant>,
    /// A computation has yet to queue a write to it.
    pub promised: bool,
    /// Its `Storage` is dropped.
    pub abandoned: bool,
    older: Option<EntryId>,
    newer: Option<EntryId>,
}

impl Entry {
    pub fn new(size: u64, host: Option<Arc<HostBlock>>) -> Self {
        Self { size, blank: host.is_none(), host, ..Self::default() }
    }

    pub fn fixed(size: u64, resident: Resident) -> Self {
        Self { size, resident: Some(resident), ..Self::default() }
    }

    pub fn is_fixed(&self) -> bool {
        matches!(self.resident, Some(Resident { memory: Memory::Fixed(_), .. }))
    }

    pub fn is_evictable(&self) -> bool {
        self.resident.is_some() && !self.is_held() && !self.is_fixed()
    }

    pub fn block_size(&self) -> u64 {
        self.resident.as_ref().map_or(0, |resident| resident.span().size())
    }

    pub fn is_held(&self) -> bool {
        self.pins > 0 || self.leases > 0
    }

    /// The failure of the last write to the block, as far as it is known.
    pub fn check_block(&self) -> Result<()> {
        self.resident.iter().flat_map(|resident| &resident.written).try_for_each(Work::check)
    }

    /// Why the value cannot be read, as far as that is known.
    pub fn check(&self) -> Result<()> {
        match (&self.host, &self.failure) {
            (Some(_), _) => Ok(()),
            (None, Some(failure)) => Err(failure.clone()),
            (None, None) => self.check_block(),
        }
    }

    /// Lets the block go once the pins have, if a host copy stands in for it and no lease needs it.
    pub fn give_up_block(&mut self) {
        self.swapped_out =
            self.host.is_some() && self.resident.is_some() && self.leases == 0 && !self.is_fixed();
    }

    /// Whether the block holds the only copy of a value.
    pub fn needs_saving(&self) -> bool {
        self.host.is_none() && !self.blank && self.check().is_ok()
    }
}

/// Sums over the entries that are on the device.
#[derive(Default)]
pub(super) struct Totals {
    pub requested: u64,
    pub leased: u64,
    pub leaving: u64,
    pub evictable: u64,
    pub pins: u64,
}

pub(super) struct Table {
    pub pool: DevicePool,
    pub streams: Arc<Streams>,
    pub largest_resident: u64,
    pub totals: Totals,
    pub evictions: u64,
    /// Counts releases, so that a waiter misses none.
    pub epoch: u64,
    pub waiters: Vec<Waker>,
    pub woken: Vec<Waker>,
    pub garbage: Vec<Arc<HostBlock>>,
    /// Fixed memory whose tensor is gone, with the work that may still use it.
    pub retired: Vec<(Fixed, Fences)>,
    /// How many of those have yet to be dropped.
    pub retiring: u32,
    pub promises: u32,
    entries: Slab<Entry>,
    /// The ends of the list of evictable entries.
    oldest: Option<EntryId>,
    newest: Option<EntryId>,
}

impl Index<EntryId> for Table {
    type Output = Entry;

    fn index(&self, id: EntryId) -> &Entry {
        &self.entries[id]
    }
}

impl Table {
    pub fn new(pool: DevicePool, streams: Arc<Streams>, largest_resident: u64) -> Self {
        Self {
            pool,
            streams,
            largest_resident,
            totals: Totals::default(),
            evictions: 0,
            epoch: 0,
            waiters: Vec::new(),
            woken: Vec::new(),
            garbage: Vec::new(),
            retired: Vec::new(),
            retiring: 0,
            promises: 0,
            entries: Slab::new(),
            oldest: None,
            newest: None,
        }
    }

    /// Adds an entry that has no block of the pool.
    pub fn insert(&mut self, entry: Entry) -> EntryId {
        self.entries.insert(entry)
    }

    /// The evictable entry that was used longest ago.
    pub fn oldest(&self) -> Option<EntryId> {
        self.oldest
    }

    /// The only way to change an entry. It counts as a use, keeps the totals, and frees what the
    /// change leaves unneeded.
    pub fn update<R>(&mut self, id: EntryId, change: impl FnOnce(&mut Entry) -> R) -> R {
        self.uncount(id);
        let entry = &mut self.entries[id];
        let result = change(entry);
        if !entry.is_held() && (entry.abandoned || entry.swapped_out) {
            self.free_block(id);
            if self[id].abandoned && !self[id].promised {
                self.garbage.extend(self.entries.remove(id).host);
                return result;
            }
        }
        self.count(id);
        result
    }

    /// Frees an entry's block, with no regard for what it holds.
    pub fn vacate(&mut self, id: EntryId) {
        self.uncount(id);
        self.free_block(id);
        self.count(id);
    }

    fn free_block(&mut self, id: EntryId) {
        let entry = &mut self.entries[id];
        entry.failure = entry.check().err();
        (entry.swapped_out, entry.spared_until) = (false, None);
        let Some(Resident { memory, uses, .. }) = entry.resident.take() else { return };
        match memory {
            Memory::Pooled(block) => self.pool.free(block, uses, &self.streams),
            Memory::Fixed(fixed) => {
                self.retired.push((fixed, uses));
                self.retiring += 1;
            }
        }
    }

    /// Lets waiting requests try again.
    pub fn announce_release(&mut self) {
        self.epoch += 1;
        self.woken.append(&mut self.waiters);
    }

    fn count(&mut self, id: EntryId) {
        if self.tally(id, |total, share| *total += share) {
            let entry = &mut self.entries[id];
            (entry.older, entry.newer) = (self.newest, None);
            match self.newest.replace(id) {
                Some(older) => self.entries[older].newer = Some(id),
                None => self.oldest = Some(id),
            }
        }
    }

    fn uncount(&mut self, id: EntryId) {
        if self.tally(id, |total, share| *total -= share) {
            let Entry { older, newer, .. } = self.entries[id];
            *older.map_or(&mut self.oldest, |older| &mut self.entries[older].newer) = newer;
            *newer.map_or(&mut self.newest, |newer| &mut self.entries[newer].older) = older;
        }
    }

    /// Applies an entry's shares to the totals, and says whether it is evictable.
    fn tally(&mut self, id: EntryId, apply: impl Fn(&mut u64, u64)) -> bool {
        let (entry, totals) = (&self.entries[id], &mut self.totals);
        apply(&mut totals.pins, entry.pins.into());
        if entry.resident.is_none() || entry.is_fixed() {
            return false;
        }
        let block_if = |condition: bool| if condition { entry.block_size() } else { 0 };
        apply(&mut totals.requested, entry.size);
        apply(&mut totals.leased, block_if(entry.leases > 0));
        apply(&mut totals.leaving, block_if(entry.motion == Motion::Leaving));
        apply(&mut totals.evictable, block_if(!entry.is_held()));
        !entry.is_held()
    }
}
