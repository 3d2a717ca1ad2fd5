//! Host memory for tensors, within a budget: pinned while that lasts, and ordinary after it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Backing, Block, NoRoom, RegionPool, rounded};
use crate::backend::{Allocator, Process, Signal, Span, is_ordinary};
use crate::error::{Error, Result};
use crate::order::{Disposal, Fences, HotLock};
use crate::units::{ByteSize, MIB};

const LARGEST_SHARED_REGION: u64 = 16 * MIB;

/// Memory for the few bytes that a kernel reports back, such as a checksum.
const RESULTS_BUDGET: u64 = MIB;

/// A device's way to pin memory.
pub(crate) struct Pinning {
    /// `None` where the platform cannot pin at all.
    pub allocator: Option<Arc<dyn Allocator>>,
    pub ordinary: Arc<dyn Allocator>,
    pub fallbacks: AtomicU64,
    /// Where pinned regions go, if freeing one would block a poll.
    pub disposal: Option<Arc<Disposal>>,
    process: Process,
}

impl Pinning {
    pub fn new(
        allocator: Option<Arc<dyn Allocator>>,
        ordinary: Arc<dyn Allocator>,
        has_threads: bool,
    ) -> Self {
        let is_slow = has_threads && allocator.as_ref().is_some_and(|it| it.frees_slowly());
        let disposal = is_slow.then(|| Arc::new(Disposal::new()));
        Self { allocator, ordinary, fallbacks: 0.into(), disposal, process: Process::current() }
    }

    pub fn fell_back(&self, size: u64, cause: Option<Error>) {
        if self.allocator.is_some() {
            self.fallbacks.fetch_add(1, Ordering::Relaxed);
            let cause =
                cause.map_or("the pinned budget is taken".into(), |error| error.to_string());
            log::debug!("{} of host memory are not pinned: {cause}", ByteSize(size));
        }
    }
}

/// What the pool has taken from the system, live or cached, and may take.
#[derive(Clone, Copy)]
pub(crate) struct HostUsage {
    pub pinned: u64,
    pub ordinary: u64,
    pub peak: u64,
    pub budget: u64,
}

impl HostUsage {
    pub fn reserved(&self) -> u64 {
        self.pinned + self.ordinary
    }
}

pub(crate) struct HostPool {
    pub pinning: Arc<Pinning>,
    pools: HotLock<Pools>,
    results: HotLock<RegionPool>,
    are_results_pinned: bool,
    live: AtomicU64,
}

struct Pools {
    pinned: Option<RegionPool>,
    ordinary: RegionPool,
    pinned_budget: u64,
    budget: u64,
    peak: u64,
}

impl HostPool {
    pub fn new(pinning: Arc<Pinning>, pinned_budget: u64) -> Arc<Self> {
        let pool = |allocator, budget| RegionPool::new(allocator, budget, LARGEST_SHARED_REGION);
        let pinned =
            |allocator, budget| pool(allocator, budget).freeing_on(pinning.disposal.clone());
        let pools = Pools {
            pinned: pinning.allocator.clone().map(|allocator| pinned(allocator, pinned_budget)),
            ordinary: pool(pinning.ordinary.clone(), u64::MAX),
            pinned_budget,
            budget: u64::MAX,
            peak: 0,
        };
        let results = pinning.allocator.clone().filter(|_| pinned_budget > 0);
        let are_results_pinned = results.is_some();
        let results =
            HotLock::new(pinned(results.unwrap_or(pinning.ordinary.clone()), RESULTS_BUDGET));
        Arc::new(Self {
            pools: HotLock::new(pools),
            results,
            are_results_pinned,
            pinning,
            live: AtomicU64::new(0),
        })
    }

    /// Bounds growth from now on. It frees nothing.
    pub fn set_budget(&self, budget: u64) {
        self.pools.lock().set_budget(budget);
    }

    /// Returns what is cached, and sets the budget if the rest fits it.
    pub fn try_set_budget(&self, budget: u64) -> bool {
        let mut pools = self.pools.lock();
        if pools.usage().reserved() > budget {
            pools.trim();
        }
        let fits = pools.usage().reserved() <= budget;
        if fits {
            pools.set_budget(budget);
        }
        fits
    }

    /// A block whose contents are initialised, but left over from earlier uses. `None` if the budget
    /// has no room for it.
    pub fn try_allocate(self: &Arc<Self>, size: u64) -> Result<Option<Arc<HostBlock>>> {
        let mut pools = self.pools.lock();
        let mut found = pools.take(size, &self.pinning)?;
        if found.is_none() {
            // Each pool's cache may stand in the other's way.
            pools.trim();
            found = pools.take(size, &self.pinning)?;
        }
        pools.peak = pools.peak.max(pools.usage().reserved());
        Ok(found.map(|(block, pinned)| self.pooled(block, size, pinned)))
    }

    /// `size` bytes of a pinned block that is cached for requests of `whole` bytes.
    pub fn take_cached(self: &Arc<Self>, size: u64, whole: u64) -> Option<Arc<HostBlock>> {
        let (block, _) = self.pools.lock().pinned.as_mut()?.take(rounded(whole))?;
        Some(self.pooled(block, size, true))
    }

    fn pooled(self: &Arc<Self>, block: Block, size: u64, pinned: bool) -> Arc<HostBlock> {
        self.live.fetch_add(block.span.size(), Ordering::Relaxed);
        self.block(Memory::Pooled(block), size, pinned)
    }

    /// Memory for a kernel's result, outside the budget, where it cannot stand in an eviction's way.
    pub fn allocate_result(self: &Arc<Self>, size: u64) -> Result<Arc<HostBlock>> {
        let found = take(&mut self.results.lock(), size, RESULTS_BUDGET).ok().flatten();
        match found {
            Some(block) => Ok(self.block(Memory::Result(block), size, self.are_results_pinned)),
            // The measures of a huge tensor are of use only if they are pinned.
            None if size > RESULTS_BUDGET / 2 => self.allocate_in_passing(size),
            None => self.allocate_outside(size),
        }
    }

    /// Memory that one operation needs in passing. With the budget taken it lies outside, so that
    /// a full host leaves tensors readable.
    pub fn allocate_in_passing(self: &Arc<Self>, size: u64) -> Result<Arc<HostBlock>> {
        self.try_allocate(size)?.map_or_else(|| self.allocate_outside(size), Ok)
    }

    fn allocate_outside(self: &Arc<Self>, size: u64) -> Result<Arc<HostBlock>> {
        let granule = self.pinning.ordinary.granularity();
        let span = self.pinning.ordinary.allocate(size.max(1).next_multiple_of(granule))?.span();
        Ok(self.block(Memory::Outside(span), size, false))
    }

    fn block(self: &Arc<Self>, memory: Memory, size: u64, pinned: bool) -> Arc<HostBlock> {
        Arc::new(HostBlock { memory, size, pinned, pool: self.clone() })
    }

    pub fn trim(&self) {
        self.pools.lock().trim();
        self.results.lock().trim(&|_| None);
    }

    /// What to wait for, once, if pinned memory has been on its way back to the system.
    pub fn unpinning(&self) -> Option<Arc<Signal>> {
        self.pools.lock().pinned.as_mut()?.last_freeing()
    }

    pub fn live(&self) -> u64 {
        self.live.load(Ordering::Relaxed)
    }

    /// The most that it may pin.
    pub fn pinned_limit(&self) -> u64 {
        let pools = self.pools.lock();
        pools.budget.min(pools.pinned_budget)
    }

    pub fn usage(&self) -> HostUsage {
        self.pools.lock().usage()
    }
}

impl Pools {
    fn set_budget(&mut self, budget: u64) {
        self.budget = budget;
        self.ordinary.retune(budget);
        self.pinned.iter_mut().for_each(|pinned| pinned.retune(budget.min(self.pinned_budget)));
    }

    /// A block, and whether it is pinned.
    fn take(&mut self, size: u64, pinning: &Pinning) -> Result<Option<(Block, bool)>> {
        let limit = self.pinned_budget.min(self.budget.saturating_sub(self.ordinary.reserved()));
        let cause = match self.pinned.as_mut().map_or(Ok(None), |pool| take(pool, size, limit)) {
            Ok(Some(block)) => return Ok(Some((block, true))),
            refused => refused.err(),
        };
        let limit = self.budget.saturating_sub(self.usage().pinned);
        let block = take(&mut self.ordinary, size, limit)?;
        Ok(block.inspect(|_| pinning.fell_back(size, cause)).map(|block| (block, false)))
    }

    fn trim(&mut self) {
        for pool in self.pinned.iter_mut().chain([&mut self.ordinary]) {
            pool.trim(&|_| None);
        }
    }

    fn usage(&self) -> HostUsage {
        HostUsage {
            pinned: self.pinned.as_ref().map_or(0, RegionPool::reserved),
            ordinary: self.ordinary.reserved(),
            peak: self.peak,
            budget: self.budget,
        }
    }
}

fn take(pool: &mut RegionPool, size: u64, limit: u64) -> Result<Option<Block>> {
    let size = rounded(size.max(1));
    if let Some((block, _)) = pool.take(size) {
        return Ok(Some(block));
    }
    match pool.grow(size, limit, &|_| None) {
        Ok(()) => Ok(pool.take(size).map(|(block, _)| block)),
        Err(NoRoom::Refused(error)) => Err(error),
        Err(NoRoom::Full | NoRoom::Until(_) | NoRoom::Unconfirmed(_)) => Ok(None),
    }
}

/// Host memory that returns to its pool on drop. Queued work holds a reference, so it needs no fences.
pub(crate) struct HostBlock {
    memory: Memory,
    pub size: u64,
    pub pinned: bool,
    pool: Arc<HostPool>,
}

enum Memory {
    Pooled(Block),
    Result(Block),
    Outside(Span),
    Freed,
}

impl HostBlock {
    /// The whole block, with its rounding.
    pub fn span(&self) -> &Span {
        match &self.memory {
            Memory::Pooled(Block { span, .. })
            | Memory::Result(Block { span, .. })
            | Memory::Outside(span) => span,
            Memory::Freed => unreachable!("only `drop` frees the block"),
        }
    }

    /// Whether the device that `pinning` belongs to can copy it directly.
    pub fn is_pinned_by(&self, pinning: &Arc<Pinning>) -> bool {
        self.pinned && Arc::ptr_eq(&self.pool.pinning, pinning)
    }

    pub fn is_of(&self, pool: &Arc<HostPool>) -> bool {
        Arc::ptr_eq(&self.pool, pool)
    }

    pub fn allocator_name(&self) -> &str {
        match &self.pool.pinning.allocator {
            Some(allocator) if self.pinned => allocator.name(),
            _ => self.pool.pinning.ordinary.name(),
        }
    }

    /// A forked child has its own copy of ordinary memory. A driver's is missing there, or is the parent's.
    pub fn check_readable(&self) -> Result<()> {
        match self.pinned && !is_ordinary(self.span().region()) {
            true => self.pool.pinning.process.check("the pinned memory of this host tensor"),
            false => Ok(()),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: a block is written only before it is shared, as `bytes_mut` requires.
        unsafe { &self.span().host_bytes()[..self.size as usize] }
    }

    /// # Safety
    ///
    /// Nothing else reads or writes the block while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the block stays in its `Arc` for queued work to hold")]
    pub unsafe fn bytes_mut(&self) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { &mut self.span().host_bytes_mut()[..self.size as usize] }
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.memory, Memory::Freed) {
            inherited if !self.pool.pinning.process.is_current() => {
                std::mem::forget((inherited, self.pool.clone()));
            }
            Memory::Pooled(block) => {
                self.pool.live.fetch_sub(block.span.size(), Ordering::Relaxed);
                let Pools { pinned, ordinary, .. } = &mut *self.pool.pools.lock();
                pinned
                    .as_mut()
                    .filter(|_| self.pinned)
                    .unwrap_or(ordinary)
                    .give(block, Fences::default());
            }
            Memory::Result(block) => self.pool.results.lock().give(block, Fences::default()),
            Memory::Outside(_) | Memory::Freed => {}
        }
    }
}
