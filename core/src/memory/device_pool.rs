//! The device's pool: reuses freed blocks in stream order, within a hard budget.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{AnyBacking, Backing, Block, MappedPool, NoRoom, RegionPool, Unpooled};
use crate::backend::{ALIGNMENT, Allocator};
use crate::error::Error;
use crate::order::{Fence, Fences, StreamId, Streams};
use crate::units::MIB;

const LARGEST_SHARED_REGION: u64 = 64 * MIB;
/// How many of the latest freed blocks are searched for one to reuse on the same stream.
const REUSE_PROBES: usize = 8;

pub(crate) enum Allocation {
    /// The block, and earlier uses of it that the first write must come after.
    Made(Block, Fences),
    /// Only freeing other blocks can help. It holds the driver's error, if the driver refused.
    Full(Option<Error>),
    /// Ask again once the fence is reached.
    Later(Fence),
}

pub(crate) struct DevicePool {
    backing: AnyBacking,
    /// Freed blocks that queued work still uses. Merged with their neighbours, they would make an
    /// upload into idle memory wait for an unrelated kernel.
    cooling: VecDeque<(Block, Fences)>,
    rounding: u64,
    pub budget: u64,
    /// The part of the budget that memory outside the pool takes.
    pub charged: u64,
    pub live: u64,
    pub peak_reserved: u64,
}

impl DevicePool {
    pub fn new(
        allocator: Arc<dyn Allocator>,
        budget: u64,
        max_allocation: u64,
        pooling: bool,
    ) -> Self {
        let (backing, rounding) = if !(pooling && allocator.wants_pooling()) {
            (Unpooled::new(allocator).into(), Unpooled::ROUNDING)
        } else if let Some(mapped) = MappedPool::new(&*allocator, budget) {
            (mapped.into(), ALIGNMENT)
        } else {
            (
                RegionPool::new(allocator, budget, LARGEST_SHARED_REGION.min(max_allocation))
                    .into(),
                ALIGNMENT,
            )
        };
        Self {
            backing,
            cooling: VecDeque::new(),
            rounding,
            budget,
            charged: 0,
            live: 0,
            peak_reserved: 0,
        }
    }

    /// What a tensor of `size` bytes takes.
    pub fn rounded(&self, size: u64) -> u64 {
        size.next_multiple_of(self.rounding)
    }

    pub fn reserved(&self) -> u64 {
        self.backing.reserved()
    }

    /// The most that the pool can ever reserve.
    pub fn full_capacity(&self) -> u64 {
        self.whole_units(self.budget)
    }

    /// The most that it can reserve beside what is charged.
    pub fn capacity(&self) -> u64 {
        self.whole_units(self.budget - self.charged)
    }

    fn whole_units(&self, bytes: u64) -> u64 {
        if bytes == u64::MAX { bytes } else { bytes - bytes % self.backing.unit() }
    }

    /// Sets a part of the budget aside, if the pool has not taken it.
    pub fn try_charge(&mut self, bytes: u64) -> bool {
        let fits = bytes <= self.budget - self.charged - self.reserved();
        self.charged += if fits { bytes } else { 0 };
        self.note_peak();
        fits
    }

    fn note_peak(&mut self) {
        self.peak_reserved = self.peak_reserved.max(self.reserved() + self.charged);
    }

    /// Finds `size` bytes, already rounded, that `stream` will write first.
    pub fn allocate(&mut self, size: u64, stream: StreamId, streams: &Streams) -> Allocation {
        let settled = |(_, uses): &mut (Block, Fences)| uses.iter().all(|f| streams.reached(f));
        while let Some((block, _)) = self.cooling.pop_front_if(settled) {
            self.backing.give(block, Fences::default());
        }
        let cached = self.reuse(size, stream).or_else(|| self.backing.take(size));
        let found = cached.map_or_else(|| self.allocate_slowly(size, streams), Ok);
        self.note_peak();
        match found {
            Ok((block, mut uses)) => {
                uses.retain(|fence| !streams.reached(fence));
                self.live += block.span.size();
                Allocation::Made(block, uses)
            }
            Err(NoRoom::Full) => Allocation::Full(None),
            Err(NoRoom::Refused(error)) => Allocation::Full(Some(error)),
            Err(NoRoom::Until(fence)) => Allocation::Later(fence),
        }
    }

    fn reuse(&mut self, size: u64, stream: StreamId) -> Option<(Block, Fences)> {
        let latest = self.cooling.iter().enumerate().rev().take(REUSE_PROBES);
        let mut fits = latest.filter(|(_, (block, _))| block.span.size() == size);
        let (index, _) = fits.find(|(_, (_, uses))| uses.iter().all(|f| f.stream == stream))?;
        self.cooling.remove(index)
    }

    /// Prefers idle memory, then new memory, and last memory that has to be waited for.
    fn allocate_slowly(&mut self, size: u64, streams: &Streams) -> Result<(Block, Fences), NoRoom> {
        if size > self.capacity() - self.live {
            return Err(NoRoom::Full);
        }
        for (block, uses) in std::mem::take(&mut self.cooling) {
            match streams.first_pending(&uses) {
                Some(_) => self.cooling.push_back((block, uses)),
                None => self.backing.give(block, Fences::default()),
            }
        }
        self.take_or_grow(size, streams).or_else(|no_room| {
            if self.cooling.is_empty() {
                return Err(no_room);
            }
            self.merge_cooling();
            self.take_or_grow(size, streams)
        })
    }

    fn take_or_grow(&mut self, size: u64, streams: &Streams) -> Result<(Block, Fences), NoRoom> {
        if let Some(found) = self.backing.take(size) {
            return Ok(found);
        }
        self.backing.grow(size, self.capacity(), &|uses| streams.first_pending(uses))?;
        self.backing.take(size).ok_or(NoRoom::Full)
    }

    fn merge_cooling(&mut self) {
        self.cooling.drain(..).for_each(|(block, uses)| self.backing.give(block, uses));
    }

    pub fn free(&mut self, block: Block, mut uses: Fences, streams: &Streams) {
        self.live -= block.span.size();
        if matches!(self.backing, AnyBacking::Unpooled(_)) {
            // Nothing else would notice soon that the memory can go back.
            self.backing.trim(&|uses| streams.first_pending(uses));
            uses.retain(|fence| !streams.query(fence));
        }
        uses.retain(|fence| !streams.reached(fence));
        if uses.is_empty() || streams.is_single() || matches!(self.backing, AnyBacking::Unpooled(_))
        {
            self.backing.give(block, uses);
        } else {
            self.cooling.push_back((block, uses));
        }
    }

    /// Returns free memory to the driver, and names the fence that holds up the rest.
    pub fn trim(&mut self, streams: &Streams) -> Option<Fence> {
        self.merge_cooling();
        self.backing.trim(&|uses| streams.first_pending(uses))
    }
}
