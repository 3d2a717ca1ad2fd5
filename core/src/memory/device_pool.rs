//! The device's pool: reuses freed blocks in stream order, within a hard budget.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use web_time::Instant;

use super::anchored::Anchored;
use super::{AnyBacking, Backing, Block, MappedPool, NoRoom, NodeId, RegionPool, Unpooled};
use crate::backend::simulation::Clock;
use crate::backend::{Allocator, Signal};
use crate::error::{Error, ErrorKind};
use crate::order::{Fence, Fences, StreamId, Streams};
use crate::units::{ByteSize, MIB};

const LARGEST_SHARED_REGION: u64 = 64 * MIB;
/// How many of the latest freed blocks are searched for one to reuse on the same stream.
const REUSE_PROBES: usize = 8;
/// After a refusal, the driver is asked for more only this often.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

pub(crate) enum Allocation {
    /// The block, and earlier uses of it that the first write must come after.
    Made(Block, Fences),
    /// Only freeing other blocks can help. It holds the driver's error, if the driver refused.
    Full(Option<Error>),
    /// Ask again once the fence is reached.
    Later(Fence),
    /// Ask again once the driver has said whether it had the memory.
    Unconfirmed(Arc<Signal>),
    /// Ask again once other threads have freed the blocks that they have let go of.
    BeingFreed,
}

/// A request for a block.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub size: u64,
    pub place: Place,
}

/// Where a block has to lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Anywhere,
    /// It is a whole region.
    Alone,
    /// At an [anchor](super::anchored).
    At(NodeId),
}

impl Wanted {
    pub fn anywhere(size: u64) -> Self {
        Self { size, place: Place::Anywhere }
    }

    fn is_alone(self) -> bool {
        self.place == Place::Alone
    }

    fn is_met_by(self, block: &Block) -> bool {
        block.span.size() == self.size
            && (self.place == Place::Anywhere || self.is_alone() && block.dedicated)
    }
}

/// What a pool is made of, whatever its budget.
pub(crate) struct PoolSource {
    pub allocator: Arc<dyn Allocator>,
    pub max_allocation: u64,
    /// All of the device's memory, if that is known.
    pub total: Option<u64>,
    pub pooling: bool,
    pub clock: Clock,
}

impl PoolSource {
    fn backing(&self, budget: u64) -> AnyBacking {
        let allocator = self.allocator.clone();
        if !self.pooling {
            Unpooled::new(allocator).into()
        } else if let Some(mapped) = MappedPool::new(&*allocator, budget, self.total) {
            mapped.into()
        } else {
            let largest_shared = LARGEST_SHARED_REGION.min(self.max_allocation);
            RegionPool::new(allocator, budget, largest_shared).into()
        }
    }
}

/// Units are nearly always powers of two, and a division would show in the time of an allocation.
fn round_down(bytes: u64, unit: u64) -> u64 {
    if unit.is_power_of_two() { bytes & !(unit - 1) } else { bytes - bytes % unit }
}

/// The most that the driver may have for this pool, as its last refusal showed.
struct Ceiling {
    bytes: u64,
    ask_again_at: Instant,
}

/// What a pool can give, as far as that does not change with each block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    /// The most that it can ever reserve.
    pub whole: u64,
    /// The same beside what is charged, and that or less where the driver has refused as much.
    pub capacity: u64,
    pub effective: u64,
    /// One of those two: a refusal binds only for a while.
    pub available: u64,
    pub largest_block: u64,
    pub charged: u64,
    pub reserved: u64,
    pub rounding: u64,
}

impl Limits {
    /// What a tensor of `size` bytes takes.
    pub fn rounded(&self, size: u64) -> u64 {
        round_down(size + self.rounding - 1, self.rounding)
    }
}

pub(crate) struct DevicePool {
    backing: AnyBacking,
    /// It is made for the first anchor.
    anchored: Option<Box<Anchored>>,
    source: PoolSource,
    /// Freed blocks that queued work still uses. Merged with their neighbours, they would make an
    /// upload into idle memory wait for an unrelated kernel.
    cooling: VecDeque<(Block, Fences)>,
    /// The idle block that was freed last. A loop often asks for the same size next.
    latest: Option<Block>,
    ceiling: Option<Ceiling>,
    budget: u64,
    /// The part of the budget that memory outside the pool takes.
    pub charged: u64,
    pub live: u64,
    pub peak_reserved: u64,
    /// The limits that the table knows.
    pub reported: Option<Limits>,
}

impl DevicePool {
    pub fn new(source: PoolSource, budget: u64) -> Self {
        Self {
            backing: source.backing(budget),
            anchored: None,
            source,
            cooling: VecDeque::new(),
            latest: None,
            ceiling: None,
            budget,
            charged: 0,
            live: 0,
            peak_reserved: 0,
            reported: None,
        }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// Bounds growth from now on. It frees nothing.
    pub fn set_budget(&mut self, budget: u64) {
        (self.budget, self.ceiling) = (budget, None);
        self.backing.retune(budget);
    }

    /// Whether it could make good use of that budget. If not, it should be emptied and rebuilt.
    pub fn suits(&self, budget: u64) -> bool {
        self.backing.suits(budget)
    }

    /// For a pool that has nothing reserved.
    pub fn rebuild(&mut self, budget: u64) {
        debug_assert_eq!(self.reserved(), 0);
        self.backing = self.source.backing(budget);
    }

    /// Whether allocating and freeing may have changed the limits since they were reported.
    pub fn has_outgrown_report(&self) -> bool {
        self.reported.as_ref().is_none_or(|known| {
            self.reserved() != known.reserved
                || self.ceiling.is_some()
                || known.effective != known.capacity
        })
    }

    pub fn report_limits(&mut self) -> Limits {
        *self.reported.insert(self.limits())
    }

    pub fn limits(&self) -> Limits {
        let whole = self.whole_units(self.budget);
        let rounding = self.backing.rounding();
        Limits {
            whole,
            capacity: self.capacity(),
            effective: self.effective_capacity(),
            available: self.limit(),
            largest_block: round_down(whole.min(self.source.max_allocation), rounding),
            charged: self.charged,
            reserved: self.reserved(),
            rounding,
        }
    }

    pub fn reserved(&self) -> u64 {
        self.backing.reserved() + self.reserved_at_anchors()
    }

    fn reserved_at_anchors(&self) -> u64 {
        self.anchored.as_ref().map_or(0, |anchored| anchored.reserved())
    }

    pub fn add_anchor(&mut self, size: u64) -> crate::Result<NodeId> {
        if self.anchored.is_none() {
            self.anchored = Some(Box::new(Anchored::new(&*self.source.allocator)?));
        }
        let budget = self.whole_units(self.budget);
        self.anchored().add_anchor(size, budget)
    }

    pub fn remove_anchor(&mut self, anchor: NodeId) {
        self.anchored().remove_anchor(anchor);
    }

    fn anchored(&mut self) -> &mut Anchored {
        self.anchored.as_mut().expect("an anchor was added")
    }

    /// The most that it can reserve beside what is charged.
    fn capacity(&self) -> u64 {
        self.whole_units(self.budget.saturating_sub(self.charged))
    }

    /// The same, or less where the driver has refused that much.
    fn effective_capacity(&self) -> u64 {
        self.capacity().min(self.ceiling.as_ref().map_or(u64::MAX, |ceiling| ceiling.bytes))
    }

    /// The budget, or less where the driver has refused that much.
    pub fn effective_budget(&self) -> u64 {
        self.ceiling.as_ref().map_or(self.budget, |_| self.effective_capacity() + self.charged)
    }

    /// The bytes that allocations can be expected to get now.
    fn free_bytes(&self) -> u64 {
        self.limit().saturating_sub(self.live)
    }

    /// Lets the next allocation go past what the driver refused.
    pub fn forget_refusal(&mut self) {
        self.ceiling = None;
    }

    fn limit(&self) -> u64 {
        match &self.ceiling {
            Some(ceiling) if self.source.clock.now() < ceiling.ask_again_at => {
                self.effective_capacity()
            }
            _ => self.capacity(),
        }
    }

    fn whole_units(&self, bytes: u64) -> u64 {
        if bytes == u64::MAX { bytes } else { round_down(bytes, self.backing.unit()) }
    }

    /// Sets a part of the budget aside, which the pool has not taken.
    pub fn charge(&mut self, bytes: u64) {
        self.charged += bytes;
        self.note_peak();
    }

    fn note_peak(&mut self) {
        self.peak_reserved = self.peak_reserved.max(self.reserved() + self.charged);
    }

    /// Finds a block that `stream` will write first.
    #[inline(always)]
    pub fn allocate(&mut self, wanted: Wanted, stream: StreamId, streams: &Streams) -> Allocation {
        let rounding = self.backing.rounding();
        let wanted = Wanted { size: round_down(wanted.size + rounding - 1, rounding), ..wanted };
        // After the budget was lowered, even cached memory is not to be had.
        if wanted.size > self.capacity().saturating_sub(self.live) {
            return Allocation::Full(None);
        }
        if let Some(block) = self.latest.take() {
            if wanted.is_met_by(&block) {
                return self.hand_out(block, Fences::default());
            }
            self.backing.give(block, Fences::default());
        }
        self.search(wanted, stream, streams)
    }

    fn search(&mut self, wanted: Wanted, stream: StreamId, streams: &Streams) -> Allocation {
        let settled = |(_, uses): &mut (Block, Fences)| uses.iter().all(|f| streams.reached(f));
        while let Some((block, _)) = self.cooling.pop_front_if(settled) {
            self.backing.give(block, Fences::default());
        }
        let found = match wanted.place {
            Place::At(anchor) if self.anchored().is_taken(anchor) => return Allocation::BeingFreed,
            Place::At(anchor) => self.take_at(anchor, wanted.size, streams),
            _ => match self.reuse(wanted, stream).or_else(|| self.take(wanted)) {
                Some(cached) => Ok(cached),
                None => self.allocate_slowly(wanted, streams),
            },
        };
        self.note_peak();
        match found {
            Ok((block, mut uses)) => {
                uses.retain(|fence| !streams.reached(fence));
                self.hand_out(block, uses)
            }
            Err(NoRoom::Full) => Allocation::Full(None),
            Err(NoRoom::Refused(error)) => Allocation::Full(Some(error)),
            Err(NoRoom::Until(fence)) => Allocation::Later(fence),
            Err(NoRoom::Unconfirmed(verdict)) => Allocation::Unconfirmed(verdict),
        }
    }

    #[inline]
    fn hand_out(&mut self, block: Block, uses: Fences) -> Allocation {
        self.live += block.span.size();
        block.span.watcher().inspect(|watcher| watcher.taken(&block.span));
        Allocation::Made(block, uses)
    }

    fn take(&mut self, wanted: Wanted) -> Option<(Block, Fences)> {
        match wanted.is_alone() {
            true => self.backing.take_alone(wanted.size),
            false => self.backing.take(wanted.size),
        }
    }

    /// Cached memory makes way where the budget or the driver has no more.
    fn take_at(
        &mut self,
        anchor: NodeId,
        size: u64,
        streams: &Streams,
    ) -> Result<(Block, Fences), NoRoom> {
        let try_take = |pool: &mut Self| {
            let unmapped = pool.anchored().unmapped(anchor);
            if unmapped > 0 && pool.reserved() + unmapped > pool.limit() {
                return Err(NoRoom::Full);
            }
            pool.anchored().take(anchor, size).map_err(NoRoom::Refused)
        };
        try_take(self).or_else(|_| {
            let held_up = self.trim(streams);
            try_take(self).map_err(|no_room| held_up.map_or(no_room, NoRoom::Until))
        })
    }

    fn reuse(&mut self, wanted: Wanted, stream: StreamId) -> Option<(Block, Fences)> {
        let latest = self.cooling.iter().enumerate().rev().take(REUSE_PROBES);
        let mut fits = latest.filter(|(_, (block, _))| wanted.is_met_by(block));
        let (index, _) = fits.find(|(_, (_, uses))| uses.iter().all(|f| f.stream == stream))?;
        self.cooling.remove(index)
    }

    /// Prefers idle memory, then new memory, and last the memory that has to be waited for least.
    fn allocate_slowly(
        &mut self,
        wanted: Wanted,
        streams: &Streams,
    ) -> Result<(Block, Fences), NoRoom> {
        if wanted.size > self.free_bytes() {
            return Err(NoRoom::Full);
        }
        for (block, uses) in std::mem::take(&mut self.cooling) {
            match streams.first_pending(&uses) {
                Some(_) => self.cooling.push_back((block, uses)),
                None => self.backing.give(block, Fences::default()),
            }
        }
        let mut first_try = self.take_or_grow(wanted, streams);
        if let Some(anchored) = self.anchored.as_mut().filter(|it| it.has_idle_pages())
            && first_try.is_err()
        {
            let held_up = anchored.trim(&|uses| streams.first_pending(uses));
            first_try = self.take_or_grow(wanted, streams);
            if let Some(fence) = held_up.filter(|_| first_try.is_err()) {
                return Err(NoRoom::Until(fence));
            }
        }
        if first_try.is_ok() || self.cooling.is_empty() {
            return first_try;
        }
        while let Some((block, uses)) = self.cooling.pop_front() {
            self.backing.give(block, uses);
            if let Some(found) = self.take(wanted) {
                return Ok(found);
            }
        }
        match (self.take_or_grow(wanted, streams), first_try) {
            (Err(NoRoom::Full), Err(refused @ NoRoom::Refused(_))) => Err(refused),
            (second_try, _) => second_try,
        }
    }

    fn take_or_grow(
        &mut self,
        wanted: Wanted,
        streams: &Streams,
    ) -> Result<(Block, Fences), NoRoom> {
        if let Some(found) = self.take(wanted) {
            return Ok(found);
        }
        let size = wanted.size;
        let limit = self.whole_units(self.limit().saturating_sub(self.reserved_at_anchors()));
        let pending = |uses: &_| streams.first_pending(uses);
        let grown = match wanted.is_alone() {
            true => self.backing.grow_alone(size, limit, &pending),
            false => self.backing.grow(size, limit, &pending),
        };
        match &grown {
            Err(NoRoom::Refused(error)) if error.kind() == ErrorKind::OutOfMemory => {
                let bytes = self.whole_units(self.reserved() + size - 1).max(self.reserved());
                log::info!("the driver has at most {} for this device: {error}", ByteSize(bytes));
                let ask_again_at = self.source.clock.now() + ASK_AGAIN_AFTER;
                self.ceiling = Some(Ceiling { bytes, ask_again_at });
            }
            Ok(()) if self.reserved() > self.effective_capacity() => self.ceiling = None,
            _ => {}
        }
        grown?;
        self.take(wanted).ok_or(NoRoom::Full)
    }

    #[inline]
    pub fn free(&mut self, block: Block, mut uses: Fences, streams: &Streams) {
        self.live -= block.span.size();
        block.span.watcher().inspect(|watcher| watcher.given_back(&block.span));
        if block.is_anchored {
            return self.anchored().give(&block, &uses);
        } else if !self.backing.caches() {
            // Nothing else would notice soon that the memory can go back.
            self.backing.collect(&|uses| streams.first_pending(uses));
            uses.retain(|fence| !streams.query(fence));
            return self.backing.give(block, uses);
        }
        uses.retain(|fence| !streams.reached(fence));
        if uses.is_empty() {
            self.latest
                .replace(block)
                .into_iter()
                .for_each(|earlier| self.backing.give(earlier, Fences::default()));
        } else if streams.is_single() {
            self.backing.give(block, uses);
        } else {
            self.cooling.push_back((block, uses));
        }
    }

    /// Returns free memory to the driver, and names the fence that holds up the rest.
    pub fn trim(&mut self, streams: &Streams) -> Option<Fence> {
        let latest = self.latest.take().map(|block| (block, Fences::default()));
        self.cooling
            .drain(..)
            .chain(latest)
            .for_each(|(block, uses)| self.backing.give(block, uses));
        let pending = |uses: &_| streams.first_pending(uses);
        let at_anchors = self.anchored.as_mut().and_then(|anchored| anchored.trim(&pending));
        self.backing.trim(&pending).or(at_anchors)
    }
}
