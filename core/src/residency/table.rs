//! All buffers, with the sums, the indexes and the policies that follow from them.

use std::ops::Index;

use smallvec::SmallVec;

use super::hold::Report;
use super::members::Members;
use super::{Access, Buffer, Effect, Effects, Gauge, Hold, Key, Pack, Purpose, Topic};
use crate::memory::{Block, Limits};
use crate::order::{Fences, Work};
use crate::policy::{HostPolicy, Id, Move, Policy, Standing, Touch};
use crate::shape::Layout;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub pack: Pack,
    pub prefetch: bool,
    pub spills: bool,
}

/// Why buffers were held, which decides what the policy hears.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    /// It hears nothing.
    Upkeep,
    Use,
    /// The host writes them, which it could do in any tier.
    Upload,
    Hint,
    Prefetch,
}

/// One buffer's share of the sums, or the sums.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    /// The pool's bytes that buffers have or are about to get, and the same without rounding.
    pub used: u64,
    pub requested: u64,
    pub leased: u64,
    /// What evictions that are under way will free.
    pub going: u64,
    /// How many buffers are arriving, are leaving, and could leave but for a hold.
    pub arrivals: u64,
    pub departures: u64,
    pub busy: u64,
}

impl Totals {
    #[inline(always)]
    pub(super) fn of(buffer: &Buffer) -> Self {
        let is_pooled = buffer.is_on_device() && !buffer.is_fixed();
        let used = if is_pooled { buffer.block_size() } else { 0 };
        let is_leased = buffer.is_leased();
        Self {
            used,
            requested: if is_pooled { buffer.size() } else { 0 },
            leased: if is_leased { used } else { 0 },
            going: if buffer.is_going() { used } else { 0 },
            arrivals: buffer.is_arriving().into(),
            departures: buffer.is_leaving().into(),
            busy: (is_pooled && buffer.holds() > 0 && (!is_leased || buffer.is_only_kept())).into(),
        }
    }

    pub(super) fn replace(&mut self, old: &Self, new: &Self) {
        self.used = self.used + new.used - old.used;
        self.requested = self.requested + new.requested - old.requested;
        self.leased = self.leased + new.leased - old.leased;
        self.going = self.going + new.going - old.going;
        self.arrivals = self.arrivals + new.arrivals - old.arrivals;
        self.departures = self.departures + new.departures - old.departures;
        self.busy = self.busy + new.busy - old.busy;
    }
}

/// All that the table derives from one buffer.
#[derive(Clone, Copy, Default)]
struct Summary {
    totals: Totals,
    takes_budget: bool,
    is_clean: bool,
    is_kept: bool,
}

impl Summary {
    #[inline(always)]
    fn of(buffer: &Buffer) -> Self {
        let totals = Totals::of(buffer);
        Self {
            totals,
            takes_budget: totals.used > 0 || buffer.fixed().is_some_and(|fixed| fixed.charge > 0),
            is_clean: totals.used > totals.leased && (buffer.has_backup() || !buffer.is_valid()),
            is_kept: totals.leased > 0 && buffer.is_only_kept(),
        }
    }
}

pub(crate) struct Table {
    pub(super) settings: Settings,
    buffers: Vec<Buffer>,
    /// The places of buffers that are gone. A slab would copy each of them in and out.
    vacant: Vec<Id>,
    serials: u64,
    totals: Totals,
    bytes: u64,
    limits: Limits,
    pub(super) policy: Policy,
    pub(super) host_policy: HostPolicy,
    pub gauge: Gauge,
    /// What takes a part of the budget, by the logarithm of its size.
    by_size: Members<{ u64::BITS as usize }>,
    /// What could leave the device without being saved.
    clean: Members<1>,
    kept: Members<1>,
    effects: Effects,
    /// Whether anyone waits for [`Topic::Anything`], and for [`Topic::Promises`].
    watched: [bool; 2],
    /// A request has the turn, so nobody else takes room.
    pub(super) has_queue: bool,
    /// That request waits for other operations to end, so no further ones begin.
    pub(super) is_draining: bool,
    /// No move is begun unasked until the next use, since one has failed.
    is_halted: bool,
    /// Free bytes that lay too scattered for a prefetch since the last use.
    scattered: u64,
    /// How many pieces of unified memory have yet to be given back.
    pub(super) retiring: u32,
    /// How many operations, such as saves, will let go of tensors without the user.
    pub(super) releasers: u32,
    evictions: u64,
    /// How many computations have steps left to queue.
    promises: u32,
    write_backs: u32,
    pub is_traced: bool,
}

impl Index<Key> for Table {
    type Output = Buffer;

    fn index(&self, key: Key) -> &Buffer {
        &self.buffers[key.id]
    }
}

impl Table {
    pub fn new(settings: Settings, limits: Limits) -> Self {
        let mut policy = Policy::new(settings.prefetch);
        policy.set_capacity(limits.effective);
        Self {
            settings,
            buffers: Vec::new(),
            vacant: Vec::new(),
            serials: 0,
            totals: Totals::default(),
            bytes: 0,
            limits,
            policy,
            host_policy: HostPolicy::default(),
            gauge: Gauge::default(),
            by_size: Members::new(),
            clean: Members::new(),
            kept: Members::new(),
            effects: Effects::new(),
            watched: [false; 2],
            has_queue: false,
            is_draining: false,
            is_halted: false,
            scattered: 0,
            retiring: 0,
            releasers: 0,
            evictions: 0,
            promises: 0,
            write_backs: 0,
            is_traced: false,
        }
    }

    /// The buffer, unless its last handle is gone.
    pub fn get(&self, key: Key) -> Option<&Buffer> {
        self.buffers.get(key.id).filter(|buffer| buffer.key() == key && !buffer.is_dropped())
    }

    pub(super) fn by_id(&self, id: Id) -> &Buffer {
        &self.buffers[id]
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The bytes that nothing takes.
    pub fn free(&self) -> u64 {
        self.limits.available.saturating_sub(self.totals.used)
    }

    /// The bytes that can be had without a turn.
    pub fn spare(&self) -> u64 {
        if self.has_queue { 0 } else { self.free() }
    }

    /// Whether a buffer of `size` bytes fits them.
    pub fn can_spare(&self, size: u64) -> bool {
        (1..=self.limits.largest_block).contains(&size) && self.limits.rounded(size) <= self.spare()
    }

    /// The size of all buffers, wherever they are.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether any buffer may ever have to leave the device.
    pub fn is_oversubscribed(&self) -> bool {
        self.excess() > 0
    }

    /// The bytes by which all buffers together exceed the device.
    pub(super) fn excess(&self) -> u64 {
        self.bytes.saturating_sub(self.limits.effective)
    }

    /// What takes a part of the budget, roughly the largest first.
    pub fn residents(&self) -> impl Iterator<Item = &Buffer> {
        self.by_size.iter().map(|id| &self.buffers[id])
    }

    pub(super) fn clean(&self) -> impl Iterator<Item = &Buffer> {
        self.clean.iter().map(|id| &self.buffers[id])
    }

    pub(super) fn kept(&self) -> impl Iterator<Item = &Buffer> {
        self.kept.iter().map(|id| &self.buffers[id])
    }

    /// The evictions for room, and the prefetches that were never used.
    pub fn counts(&self) -> (u64, u64) {
        (self.evictions, self.policy.wasted_prefetches())
    }

    pub fn is_retiring(&self) -> bool {
        self.retiring > 0
    }

    pub fn has_promises(&self) -> bool {
        self.promises > 0
    }

    pub fn is_writing_back(&self) -> bool {
        self.write_backs > 0
    }

    pub fn effects(&mut self) -> &mut Effects {
        &mut self.effects
    }

    /// Adds a buffer that reads as zeros, and takes no memory.
    #[inline(always)]
    pub fn insert(&mut self, layout: &Layout) -> Key {
        self.serials += 1;
        let key = Key { id: self.vacant.pop().unwrap_or(self.buffers.len()), serial: self.serials };
        match self.buffers.get_mut(key.id) {
            Some(place) => *place = Buffer::new(key, layout.clone()),
            None => self.buffers.push(Buffer::new(key, layout.clone())),
        }
        let size = layout.size();
        self.bytes = self.bytes.wrapping_add(size);
        self.policy.add(key.id, self.limits.rounded(size));
        self.host_policy.add(key.id);
        key
    }

    /// [Houses](Buffer::house) a buffer that nothing has touched since it was inserted.
    #[inline(always)]
    pub fn house(
        &mut self,
        key: Key,
        block: Block,
        uses: Fences,
        written: Option<Work>,
        is_written: bool,
    ) {
        let buffer = &mut self.buffers[key.id];
        buffer.house(block, uses, written, is_written);
        let size = buffer.size();
        let after = Summary::of(buffer);
        let standing =
            if is_written { buffer.standing(self.settings.pack) } else { Standing::Clean };
        self.account(key.id, size, &Summary::default(), &after, standing, false);
    }

    /// Makes a transition. It keeps all that is derived from the buffer, frees what the change
    /// leaves unneeded, and wakes those who wait for it.
    pub fn update<R>(
        &mut self,
        key: Key,
        change: impl FnOnce(&mut Buffer, &mut Effects) -> R,
    ) -> R {
        let buffer = &mut self.buffers[key.id];
        assert!(buffer.key() == key, "a buffer that is gone makes no transition");
        let before = Summary::of(buffer);
        let result = change(buffer, &mut self.effects);
        self.settle_any(key.id, &before);
        result
    }

    /// The same, for the end of the last handle. It has its own copy of `settle`, from which the
    /// compiler removes what cannot happen to it.
    pub fn abandon(&mut self, key: Key) {
        let buffer = &mut self.buffers[key.id];
        let before = Summary::of(buffer);
        buffer.abandon();
        self.settle(key.id, &before);
    }

    fn settle_any(&mut self, id: Id, before: &Summary) {
        self.settle(id, before);
    }

    #[inline(always)]
    fn settle(&mut self, id: Id, before: &Summary) {
        let buffer = &mut self.buffers[id];
        let size = buffer.size();
        if buffer.settle(&mut self.effects) {
            self.account(id, size, before, &Summary::default(), Standing::Absent, false);
            self.bytes = self.bytes.wrapping_sub(size);
            self.vacant.push(id);
            self.policy.remove(id);
            return;
        }
        // A departure may be queued behind the very search that needs its old copy's room.
        let can_leave_host = buffer.host_copy().is_some()
            && (buffer.is_still() || buffer.is_leaving())
            && (self.settings.spills || buffer.is_on_device() || buffer.has_cold_backup());
        let (after, standing) = (Summary::of(buffer), buffer.standing(self.settings.pack));
        self.account(id, size, before, &after, standing, can_leave_host);
    }

    #[inline(always)]
    fn account(
        &mut self,
        id: Id,
        size: u64,
        before: &Summary,
        after: &Summary,
        standing: Standing,
        can_leave_host: bool,
    ) {
        self.totals.replace(&before.totals, &after.totals);
        let class = size.max(1).ilog2() as usize;
        self.by_size.change(id, class, before.takes_budget, after.takes_budget);
        self.clean.change(id, 0, before.is_clean, after.is_clean);
        self.kept.change(id, 0, before.is_kept, after.is_kept);
        self.retiring +=
            u32::from(before.takes_budget && before.totals.used == 0 && !after.takes_budget);
        self.policy.set_standing(id, standing);
        if after.is_kept && !before.is_kept {
            self.policy.note_kept(id);
        }
        self.host_policy.set_can_leave(id, can_leave_host);
        self.announce();
    }

    /// Has the next change to `topic` leave an [`Effect::Wake`].
    pub fn watch(&mut self, topic: Topic) {
        match topic {
            Topic::Buffer(id) => self.buffers[id].watch(),
            Topic::Anything => self.watched[0] = true,
            Topic::Promises => self.watched[1] = true,
        }
    }

    /// Wakes those who wait for a change that is not one buffer's.
    #[inline(always)]
    pub fn announce(&mut self) {
        if self.watched == [false; 2] {
            return;
        }
        let topics = [Topic::Anything, Topic::Promises];
        for (topic, is_watched) in topics.into_iter().zip(&mut self.watched) {
            if (topic != Topic::Promises || self.promises == 0) && std::mem::take(is_watched) {
                self.effects.push(Effect::Wake(topic));
            }
        }
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
        self.policy.set_capacity(limits.effective);
        self.announce();
    }

    /// Notes that the turn has passed on, and whether any request has it now.
    pub fn pass_turn(&mut self, has_queue: bool) {
        self.has_queue = has_queue;
        self.stop_draining();
    }

    pub(super) fn stop_draining(&mut self) {
        if std::mem::take(&mut self.is_draining) {
            self.announce();
        }
    }

    /// Whether downloads must let the request with the turn go first. They never wait for a move,
    /// which may be waiting for a save to download its tensors.
    pub fn holds_back_downloads(&self) -> bool {
        self.is_draining && self.totals.arrivals == 0 && self.totals.departures == 0
    }

    /// Sets bytes aside for buffers that are yet to be [housed](Buffer::house). Until the claim ends,
    /// requests wait for it as for a hold.
    pub fn claim(&mut self, bytes: u64) {
        self.totals.used += bytes;
        self.totals.busy += 1;
    }

    pub fn end_claim(&mut self, bytes: u64) {
        self.totals.used -= bytes;
        self.totals.busy -= 1;
        self.announce();
    }

    /// Begins no move unasked until the next use.
    pub fn halt(&mut self) {
        self.is_halted = true;
    }

    pub fn end_retirement(&mut self) {
        self.retiring -= 1;
        self.announce();
    }

    pub fn count_promise(&mut self, is_open: bool) {
        self.promises = if is_open { self.promises + 1 } else { self.promises - 1 };
        self.announce();
    }

    pub fn count_releaser(&mut self, is_running: bool) {
        self.releasers = if is_running { self.releasers + 1 } else { self.releasers - 1 };
        self.announce();
    }

    pub fn note_uploads(&mut self, keys: &[Key]) {
        self.policy.touch(&mut keys.iter().map(|key| (key.id, Touch::Create)).collect::<Vec<_>>());
    }

    pub fn note_load(&mut self, key: Key) {
        self.policy.note_load(key.id);
    }

    pub fn declare_order(&mut self, order: &[Key]) {
        let with_bytes = order.iter().filter(|&&key| self[key].size() > 0);
        self.policy.declare(&with_bytes.map(|key| key.id).collect::<Vec<_>>());
        self.is_halted = false;
        self.look_ahead();
    }

    /// Holds a buffer for an access that has no [obstacle](Buffer::obstacle), and that there is room for.
    pub fn hold(&mut self, key: Key, access: Access) -> Vec<Hold> {
        let mut holds = Vec::with_capacity(1);
        self.add_hold(key, access, &mut holds);
        holds
    }

    pub(super) fn add_hold(&mut self, key: Key, access: Access, holds: &mut Vec<Hold>) {
        let rounded = self.limits.rounded(self[key].size());
        self.update(key, |buffer, _| buffer.hold(access, rounded, holds));
        if holds.last().is_some_and(|hold| hold.fill.is_some()) {
            self.host_policy.note_swap_in(key.id, self.policy.keeps(key.id));
        }
    }

    /// Ends holds, with whatever they have recorded. This is how every operation and move reports back.
    pub fn release(&mut self, holds: &mut Vec<Hold>, occasion: Occasion) {
        if matches!(occasion, Occasion::Use | Occasion::Upload) {
            let heard = |touch| if occasion == Occasion::Use { touch } else { Touch::Create };
            let touches = holds.iter().filter_map(|hold| Some((hold.key.id, heard(hold.touch?))));
            self.policy.touch(&mut touches.collect::<SmallVec<[_; 6]>>());
        }
        if occasion == Occasion::Use {
            self.is_halted = false;
            self.scattered = 0;
        }
        for hold in holds.iter_mut() {
            let key = hold.key;
            let has_failed = matches!(hold.report, Report::Unchanged);
            match (occasion, hold.wanted()) {
                (Occasion::Hint, _) => self.policy.note_hint(key.id),
                (Occasion::Prefetch, wanted) if has_failed => {
                    self.policy.cancel_fetch(key.id);
                    self.scattered = wanted.map_or(0, |it| self.free().saturating_add(it.size));
                    self.is_halted |= wanted.is_none();
                }
                _ if hold.departure.is_none() => {}
                _ if has_failed => self.is_halted = true,
                _ if !self[key].has_backup() => self.host_policy.postpone(key.id),
                _ => {}
            }
            self.write_backs -= u32::from(hold.departure == Some(Purpose::WriteBack));
            self.update(key, |buffer, effects| buffer.release(hold, effects));
        }
        holds.clear();
        self.look_ahead();
    }

    /// Begins the moves that the policy advises.
    pub fn look_ahead(&mut self) {
        if self.is_halted || self.has_queue {
            return;
        }
        let free = self.free().saturating_sub(self.scattered);
        for advice in self.policy.advise(free, self.totals.going) {
            let (Move::Evict(id, _) | Move::WriteBack(id) | Move::Fetch(id)) = advice;
            let buffer = &self.buffers[id];
            let key = buffer.key();
            match advice {
                Move::Evict(_, reason) => self.evict_for_room(key, reason, true),
                Move::WriteBack(_) if buffer.needs_saving() => self.depart(key, Purpose::WriteBack),
                Move::WriteBack(_) => self.update(key, |_, _| ()),
                Move::Fetch(_) => {
                    let holds = self.hold(key, Access::Read);
                    self.effects.push(Effect::Prefetch(holds));
                }
            }
        }
    }

    pub(super) fn evict_for_room(&mut self, key: Key, reason: &'static str, may_repack: bool) {
        self.evictions += 1;
        self.evict(key, reason, may_repack);
    }

    /// Takes a movable buffer that nobody holds off the device: now, or once it is saved.
    pub fn evict(&mut self, key: Key, reason: &'static str, may_repack: bool) {
        let buffer = &self.buffers[key.id];
        let pack = self.settings.pack;
        let repacks = may_repack
            && buffer.wants_repacking(pack)
            && self.gauge.admit_repacking(pack, buffer.size());
        let purpose = match buffer.needs_saving() {
            true => Some(Purpose::Eviction),
            false => repacks.then_some(Purpose::Repacking),
        };
        if self.is_traced {
            let tensor = buffer.describe();
            let bytes = buffer.size();
            self.effects.push(Effect::Trace {
                tensor,
                bytes,
                reason,
                is_copied: purpose.is_some(),
            });
        }
        match purpose {
            Some(purpose) => self.depart(key, purpose),
            None => self.update(key, |buffer, _| buffer.give_up_block()),
        }
    }

    /// Begins to make a backup of a buffer that is ready.
    pub fn depart(&mut self, key: Key, purpose: Purpose) {
        let pack = self.settings.pack;
        self.write_backs += u32::from(purpose == Purpose::WriteBack);
        let hold = self.update(key, |buffer, _| buffer.depart(purpose, pack));
        match self.effects.first_mut() {
            Some(Effect::Save(holds)) => holds.push(hold),
            _ => self.effects.insert(0, Effect::Save(vec![hold])),
        }
    }

    /// Gives each of two buffers the other's block. They have the same value, and nobody holds them.
    pub fn exchange_blocks(&mut self, first: Key, second: Key) {
        let before = [first, second].map(|key| Summary::of(&self[key]));
        let [a, b] = self.buffers.get_disjoint_mut([first.id, second.id]).expect("they differ");
        a.exchange_blocks(b);
        self.settle_any(first.id, &before[0]);
        self.settle_any(second.id, &before[1]);
    }
}
