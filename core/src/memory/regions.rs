//! A pool of separate regions: small blocks share one, and a large block has its own.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::request::{Answer, Request};
use super::{Backing, Block, FreeList, NoRoom, NodeId, Pending};
use crate::backend::{ALIGNMENT, Allocator, Event, Region, Signal};
use crate::error::ErrorKind;
use crate::order::{Disposal, Fence, Fences};
use crate::units::{KIB, power_of_two_below};

const FIRST_REGION: u64 = 256 * KIB;
/// The budget holds at least this many shared regions, so that a lease holds little of it.
const MIN_REGIONS: u64 = 16;
/// A shared region holds at least this many blocks, which bounds the waste at its end.
const MIN_BLOCKS: u64 = 4;
/// A dedicated region serves a request that is up to this fraction smaller.
const SLACK: u64 = 8;

pub(super) struct RegionPool {
    allocator: Arc<dyn Allocator>,
    granularity: u64,
    largest_shared: u64,
    /// The same, whatever the budget.
    shared_limit: u64,
    /// Each with the count of `takes` at which it last served one.
    regions: Slab<(Region, u64)>,
    takes: u64,
    /// The shared regions, then the dedicated ones.
    lists: [FreeList; 2],
    request: Request,
    /// What the latest request was for.
    purpose: Purpose,
    smallest_region: u64,
    /// It frees the regions, which count as reserved until their signals are finished.
    disposal: Option<Arc<Disposal>>,
    freeing: VecDeque<(u64, Arc<Signal>)>,
    reserved: u64,
    taken: u64,
    peak_taken: u64,
}

#[derive(Clone, Copy, Default)]
struct Purpose {
    dedicated: bool,
    /// Whether it follows a refusal, and is for no more than is needed.
    is_last_try: bool,
}

impl RegionPool {
    pub fn new(allocator: Arc<dyn Allocator>, budget: u64, shared_limit: u64) -> Self {
        let granularity = allocator.granularity().max(ALIGNMENT);
        let mut pool = Self {
            allocator,
            granularity,
            largest_shared: 0,
            shared_limit,
            regions: Slab::new(),
            takes: 0,
            lists: Default::default(),
            request: Request::default(),
            purpose: Purpose::default(),
            smallest_region: u64::MAX,
            disposal: None,
            freeing: VecDeque::new(),
            reserved: 0,
            taken: 0,
            peak_taken: 0,
        };
        pool.retune(budget);
        pool
    }

    pub fn freeing_on(self, disposal: Option<Arc<Disposal>>) -> Self {
        Self { disposal, ..self }
    }

    /// The signal of the latest region to be freed. One that is finished is given only once.
    pub fn last_freeing(&mut self) -> Option<Arc<Signal>> {
        let last = self.freeing.back().map(|(_, gone)| gone.clone());
        self.forget_freed();
        last
    }

    fn forget_freed(&mut self) {
        while self.freeing.pop_front_if(|(_, gone)| gone.status().is_ready()).is_some() {}
    }

    fn bytes_being_freed(&self) -> u64 {
        let pending = self.freeing.iter().rev().take_while(|(_, gone)| gone.status().is_pending());
        pending.map(|(size, _)| size).sum()
    }

    fn is_dedicated(&self, size: u64) -> bool {
        size > self.largest_shared / MIN_BLOCKS
    }

    fn serves(&self, region_size: u64, size: u64) -> bool {
        region_size <= (size + size / SLACK).next_multiple_of(self.granularity)
    }

    fn room(&self, limit: u64) -> u64 {
        let room = limit.saturating_sub(self.reserved + self.bytes_being_freed());
        room - room % self.granularity
    }

    fn idle_regions(&self) -> impl Iterator<Item = (usize, NodeId)> + '_ {
        self.lists.iter().enumerate().flat_map(|(kind, list)| {
            let large = list.free_at_least(self.smallest_region);
            large.filter(|&id| list[id].is_whole_region()).map(move |id| (kind, id))
        })
    }

    /// Frees idle regions until at most `target` bytes are reserved: dedicated ones first, and the longest unused.
    fn shrink_to(&mut self, target: u64, pending: Pending<'_>) -> Option<Fence> {
        let mut held_up = None;
        if self.reserved <= target {
            return None;
        }
        self.forget_freed();
        let mut idle: Vec<_> = self.idle_regions().collect();
        // By any other order, such as size, the same requests would miss the cache again and again.
        idle.sort_by_key(|&(kind, id)| {
            (Reverse(kind), self.regions[self.lists[kind][id].region()].1)
        });
        for (kind, id) in idle {
            if let Some(fence) = pending(&self.lists[kind][id].uses) {
                held_up = held_up.or(Some(fence));
                continue;
            }
            let node = self.lists[kind].remove_region(id);
            let (region, _) = self.regions.remove(node.region());
            self.reserved -= region.size();
            self.freeing
                .extend(self.disposal.as_ref().map(|it| (region.size(), it.drop_soon(region))));
            if self.reserved <= target {
                return None;
            }
        }
        held_up
    }

    fn ask_for(&mut self, size: u64, purpose: Purpose) -> Result<(), NoRoom> {
        self.purpose = purpose;
        let region = self.request.make(&*self.allocator, size)?;
        self.add_region(region);
        Ok(())
    }

    /// After a refusal, gives back what is idle and asks for the least.
    fn ask_again(
        &mut self,
        size: u64,
        dedicated: bool,
        pending: Pending<'_>,
    ) -> Result<(), NoRoom> {
        let held_up = self.shrink_to(0, pending);
        let purpose = Purpose { dedicated, is_last_try: true };
        match self.ask_for(size.next_multiple_of(self.granularity), purpose) {
            Err(NoRoom::Refused(error)) => Err(NoRoom::refused(error, held_up)),
            outcome => outcome,
        }
    }

    fn add_region(&mut self, region: Region) {
        let size = region.size();
        let region = self.regions.insert((region, self.takes));
        let list = &mut self.lists[usize::from(self.purpose.dedicated)];
        let node = list.add_region(region, size);
        list.give(node, Fences::default());
        self.reserved += size;
        self.smallest_region = self.smallest_region.min(size);
    }

    /// Whether `take(size)` will succeed, perhaps only now that a fit has been searched for.
    fn has_fit(&mut self, size: u64, dedicated: bool) -> bool {
        let list = &mut self.lists[usize::from(dedicated)];
        let fit = list.promote_fit(size).or_else(|| list.find(size)).map(|id| list[id].size);
        fit.is_some_and(|fit| !dedicated || self.serves(fit, size))
    }

    fn take_as(&mut self, size: u64, dedicated: bool) -> Option<(Block, Fences)> {
        let list = &self.lists[usize::from(dedicated)];
        let node = list.find(size)?;
        if dedicated && !self.serves(list[node].size, size) {
            return None;
        }
        // Splitting a dedicated region would let a small tensor pin a large one.
        let size = if dedicated { list[node].size } else { size };
        let list = &mut self.lists[usize::from(dedicated)];
        let uses = list.take_from(node, size);
        self.takes += 1;
        let (region, last_take) = &mut self.regions[list[node].region()];
        *last_take = self.takes;
        let span = region.span().into_part(list[node].offset, size);
        self.taken += size;
        self.peak_taken = self.peak_taken.max(self.taken);
        Some((Block { span, node, dedicated, is_anchored: false }, uses))
    }

    fn grow_as(
        &mut self,
        size: u64,
        dedicated: bool,
        limit: u64,
        pending: Pending<'_>,
    ) -> Result<(), NoRoom> {
        if self.has_fit(size, dedicated) {
            return Ok(());
        }
        let least = size.next_multiple_of(self.granularity);
        match self.request.answer()? {
            Some(Answer::Granted(region)) => {
                self.add_region(region);
                if self.has_fit(size, dedicated) {
                    return Ok(());
                }
            }
            // A smaller request than the refused one may still be granted.
            Some(Answer::Refused { size: refused, error })
                if error.kind() != ErrorKind::OutOfMemory
                    || (self.purpose.is_last_try && refused <= least) =>
            {
                return Err(NoRoom::refused(error, self.shrink_to(0, pending)));
            }
            Some(Answer::Refused { .. }) if least <= self.room(limit) => {
                return self.ask_again(size, dedicated, pending);
            }
            Some(Answer::Refused { .. }) | None => {}
        }
        if least > self.room(limit) {
            let idle: u64 = self.idle_regions().map(|(kind, id)| self.lists[kind][id].size).sum();
            if least - self.room(limit) > idle {
                return Err(NoRoom::Full);
            }
        }
        let wanted = if dedicated {
            least
        } else {
            let doubled = self.taken.max(size * MIN_BLOCKS).max(FIRST_REGION).next_power_of_two();
            doubled.min(self.largest_shared)
        };
        // Sizes that never recur would otherwise pile up, as far as the budget lets them.
        let hoard_limit = self.peak_taken.max(self.taken + size).saturating_mul(2);
        let target = limit.min(hoard_limit).saturating_sub(wanted);
        let held_up = self.shrink_to(target, pending);
        if least > self.room(limit) {
            return Err(held_up.map_or(NoRoom::Full, NoRoom::Until));
        }
        match self.ask_for(wanted.min(self.room(limit)), Purpose { dedicated, is_last_try: false })
        {
            Err(NoRoom::Refused(error)) if error.kind() == ErrorKind::OutOfMemory => {
                self.ask_again(size, dedicated, pending)
            }
            outcome => outcome,
        }
    }
}

impl Backing for RegionPool {
    fn take(&mut self, size: u64) -> Option<(Block, Fences)> {
        self.take_as(size, self.is_dedicated(size))
    }

    fn take_alone(&mut self, size: u64) -> Option<(Block, Fences)> {
        self.take_as(size, true)
    }

    fn give(&mut self, block: Block, uses: Fences) {
        self.taken -= block.span.size();
        self.lists[usize::from(block.dedicated)].give(block.node, uses);
    }

    fn grow(&mut self, size: u64, limit: u64, pending: Pending<'_>) -> Result<(), NoRoom> {
        self.grow_as(size, self.is_dedicated(size), limit, pending)
    }

    fn grow_alone(&mut self, size: u64, limit: u64, pending: Pending<'_>) -> Result<(), NoRoom> {
        self.grow_as(size, true, limit, pending)
    }

    fn trim(&mut self, pending: Pending<'_>) -> Option<Fence> {
        self.peak_taken = self.taken;
        self.request.withdraw();
        self.shrink_to(0, pending)
    }

    fn reserved(&self) -> u64 {
        self.reserved + self.request.size() + self.bytes_being_freed()
    }

    fn unit(&self) -> u64 {
        self.granularity
    }

    fn retune(&mut self, budget: u64) {
        let share = power_of_two_below(self.shared_limit.min(budget / MIN_REGIONS));
        self.largest_shared = share.max(self.granularity);
    }
}
