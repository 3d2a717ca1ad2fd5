//! Tensors held still for one operation, and the record of what it did to them.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use web_time::Instant;

use super::entry::{Backup, Entry, Keep, Motion};
use super::forecast::Stamp;
use super::table::{EntryId, Table};
use super::{Storage, Swap};
use crate::backend::{COPY_ALIGNMENT, Span, Stream};
use crate::error::Result;

use crate::order::{Fences, Operation, StreamId, Work};

/// What an operation does with a tensor. A writer must be its only user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Update,
    /// The old value is not needed.
    Overwrite,
    Read,
}

/// What became of a tensor while it was pinned.
enum Outcome {
    Unchanged,
    /// The block now holds the value that the tensor had. It may have got a host copy on the way.
    Filled(Option<Backup>),
    /// The block holds a new value.
    Written,
    Saved {
        backup: Option<Backup>,
        evicted: bool,
        stays_raw: bool,
    },
}

pub(super) struct Pinned {
    id: EntryId,
    pub access: Access,
    /// The motion that this pin began, and ends.
    motion: Motion,
    /// Whether the block was allocated for this pin.
    is_new: bool,
    outcome: Outcome,
    /// Whether the operation needs a value that the tensor has, which is what a forecast is about.
    needs_value: bool,
    /// What the block needs before it holds its tensor's value.
    pub fill: Option<Backup>,
    pub size: u64,
    /// The whole block, with its rounding.
    pub block: Span,
    pub uses: Fences,
    pub written: Option<Work>,
}

/// Not inline, since pins are passed on many times.
pub(super) type PinnedSet = Vec<Pinned>;

impl Pinned {
    /// For an entry whose pin is counted already. `is_new` if it just got its block.
    pub fn for_use(
        id: EntryId,
        entry: &mut Entry,
        access: Access,
        is_new: bool,
        now: Stamp,
    ) -> Self {
        let fill = match entry.blank {
            true => (access != Access::Overwrite).then_some(Backup::Zeros),
            false => is_new.then(|| entry.backup()).flatten(),
        };
        let motion = if fill.is_some() { Motion::Arriving } else { Motion::Still };
        (entry.spared_until, entry.sent_away, entry.rank.touched) = (None, false, now);
        if entry.keep == Keep::Suspended {
            entry.keep = Keep::Yes;
        }
        Self {
            is_new,
            needs_value: access != Access::Overwrite && !entry.blank && !entry.is_fixed(),
            fill: fill.filter(|_| access != Access::Overwrite),
            ..Self::new(id, entry, access, motion)
        }
    }

    pub fn for_saving(id: EntryId, entry: &mut Entry) -> Self {
        entry.pins += 1;
        Self::new(id, entry, Access::Read, Motion::Leaving)
    }

    fn new(id: EntryId, entry: &mut Entry, access: Access, motion: Motion) -> Self {
        if motion != Motion::Still {
            entry.motion = motion;
        }
        let resident = entry.resident.as_ref().expect("a pinned entry has a block");
        Self {
            id,
            access,
            motion,
            is_new: false,
            outcome: Outcome::Unchanged,
            needs_value: false,
            fill: None,
            size: entry.size,
            block: resident.span().clone(),
            uses: resident.uses.clone(),
            written: resident.written.clone().filter(|_| access != Access::Overwrite),
        }
    }

    /// The tensor's bytes, with their padding.
    pub fn padded(&self) -> Span {
        self.block.part(0, self.size.next_multiple_of(COPY_ALIGNMENT))
    }

    pub fn record_write(&mut self, work: Option<Work>) {
        (self.written, self.outcome) = (work, Outcome::Written);
    }

    pub fn record_fill(&mut self, work: Option<Work>, host: Option<Backup>) {
        (self.written, self.outcome) = (work, Outcome::Filled(host));
    }

    pub fn record_save(&mut self, backup: Option<Backup>, evicted: bool, stays_raw: bool) {
        self.outcome = Outcome::Saved { backup, evicted, stays_raw };
    }

    fn release(self, table: &mut Table, spared_until: Option<Instant>) {
        let unfilled = self.is_new
            && self.motion == Motion::Arriving
            && matches!(self.outcome, Outcome::Unchanged);
        let mut outdated = SmallVec::<[Backup; 2]>::new();
        table.update(self.id, |entry| {
            if self.motion != Motion::Still {
                entry.motion = Motion::Still;
            }
            entry.spared_until = spared_until;
            let resident = entry.resident.as_mut().expect("a pinned entry has a block");
            resident.uses.merge(&self.uses);
            // Unpinning may free the entry, so an unfilled one stays pinned until it is vacated.
            entry.pins -= u32::from(!unfilled);
            match self.outcome {
                Outcome::Unchanged => {}
                Outcome::Filled(host) => {
                    resident.written = self.written;
                    entry.served += if std::mem::take(&mut entry.blank) { 0 } else { entry.size };
                    outdated.extend(host.and_then(|host| entry.store_unless_failed(host)));
                }
                Outcome::Written => {
                    (resident.written, entry.blank) = (self.written, false);
                    (entry.failure, entry.swapped_out) = (None, false);
                    outdated.extend(entry.outdate());
                }
                Outcome::Saved { backup, evicted, stays_raw } => {
                    entry.stays_raw |= stays_raw && !matches!(backup, Some(Backup::Packed(_)));
                    outdated.extend(backup.and_then(|backup| entry.store_unless_failed(backup)));
                    if evicted {
                        entry.give_up_block();
                    }
                }
            }
        });
        if !outdated.is_empty() {
            table.deferred.garbage.extend(outdated);
        }
        if unfilled {
            table.vacate(self.id);
            table.update(self.id, |entry| entry.pins -= 1);
        }
    }
}

/// An operation's tensors, each with a block that stays in place until this is dropped.
pub(crate) struct Pins {
    pub(super) swap: Arc<Swap>,
    /// An operation's are sorted by id.
    pub(super) items: PinnedSet,
    /// Whether the history is to learn of it.
    pub(super) is_use: bool,
    spared_until: Option<Instant>,
}

impl Pins {
    pub(super) fn new(swap: &Arc<Swap>, items: PinnedSet) -> Self {
        Self { swap: swap.clone(), items, is_use: false, spared_until: None }
    }

    /// The block of one of the tensors. An empty tensor has none.
    pub fn block(&self, storage: &Storage) -> Option<&Span> {
        let index = self.items.binary_search_by_key(&storage.key.id, |item| item.id).ok()?;
        Some(&self.items[index].block)
    }

    /// Queues work that accesses the tensors as was declared, behind what that has to wait for.
    pub fn submit(
        &mut self,
        stream: StreamId,
        mut operation: Operation,
        queue: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Work {
        for item in &self.items {
            operation.inputs.extend(item.written.clone());
            if item.access != Access::Read {
                operation.after.merge(&item.uses);
            }
        }
        let work = self.swap.link.streams.submit(stream, operation, queue);
        for item in &mut self.items {
            item.uses.add(work.fence());
            if item.access != Access::Read && !work.was_refused() {
                item.record_write(Some(work.clone()));
            }
        }
        work
    }

    pub fn is_traced(&self) -> bool {
        self.swap.link.streams.recorder.is_on()
    }

    /// Keeps one of the tensors in place for as long as the user likes.
    pub fn hold(&self, storage: &Storage) -> Held {
        Held::new(&self.swap, storage.key.id)
    }

    /// Learns of reads that others queued since the tensors were pinned. `false` if someone else
    /// has pinned one that is to be written.
    pub fn refresh(&mut self) -> bool {
        let table = self.swap.lock();
        self.items.iter_mut().filter(|item| item.access == Access::Update).all(|item| {
            let entry = &table[item.id];
            entry.resident.iter().for_each(|resident| item.uses.merge(&resident.uses));
            entry.pins == 1
        })
    }

    pub(super) fn release_with_grace(mut self, grace: Duration) {
        self.spared_until = Some(self.swap.link.streams.clock.now() + grace);
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // What was queued before the panic went unrecorded.
            for tail in self.swap.link.streams.tails() {
                self.items.iter_mut().for_each(|item| item.uses.add(tail));
            }
        }
        let mut table = self.swap.lock();
        if self.is_use {
            let used = self.items.iter().filter(|item| item.needs_value);
            let mut uses: SmallVec<[_; 6]> =
                used.map(|item| (item.id, item.access != Access::Read)).collect();
            table.note_uses(&mut uses);
        }
        self.items.drain(..).for_each(|item| item.release(&mut table, self.spared_until));
        table.follow_plan();
        table.announce_release();
    }
}

/// One lease on a tensor that is on the device.
pub(crate) struct Held {
    swap: Arc<Swap>,
    id: EntryId,
}

impl Held {
    fn new(swap: &Arc<Swap>, id: EntryId) -> Self {
        let mut table = swap.lock();
        let now = table.history.newest();
        table.update(id, |entry| {
            if entry.leases == 0 {
                entry.leased_since = now;
            }
            (entry.leases, entry.swapped_out) = (entry.leases + 1, false);
        });
        Self { swap: swap.clone(), id }
    }
}

impl Clone for Held {
    fn clone(&self) -> Self {
        Self::new(&self.swap, self.id)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let id = self.id;
        self.swap.outside_user_code(move |swap| {
            let mut table = swap.lock();
            table.update(id, |entry| entry.leases -= 1);
            table.follow_plan();
            table.announce_release();
        });
    }
}
