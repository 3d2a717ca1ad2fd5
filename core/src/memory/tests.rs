//! Both kinds of pool against a plain model, on an allocator that only counts.

use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::prelude::*;

use super::*;
use crate::backend::{AddressSpace, Allocator, Region};
use crate::error::{ErrorKind, Result};
use crate::order::StreamId;
use crate::sync::Mutex;
use crate::units::KIB;

const PAGE: u64 = 4 * KIB;
const BUDGET: u64 = 256 * KIB;

/// The addresses of the pages that have memory behind them.
#[derive(Clone)]
struct Driver {
    pages: Arc<Mutex<BTreeSet<u64>>>,
    memory: u64,
}

impl Driver {
    fn back(&self, start: u64, size: u64) -> Result<()> {
        if self.used() + size > self.memory {
            return Err(Error::new(ErrorKind::OutOfMemory, "the card is full"));
        }
        let mut pages = self.pages.lock();
        assert!((start..start + size).step_by(PAGE as usize).all(|page| pages.insert(page)));
        Ok(())
    }

    fn release(&self, start: u64, size: u64) {
        let mut pages = self.pages.lock();
        assert!((start..start + size).step_by(PAGE as usize).all(|page| pages.remove(&page)));
    }

    fn used(&self) -> u64 {
        self.pages.lock().len() as u64 * PAGE
    }

    fn backs(&self, span: &Span) -> bool {
        let mut pages = span.address() / PAGE..(span.address() + span.size()).div_ceil(PAGE);
        pages.all(|page| self.pages.lock().contains(&(page * PAGE)))
    }
}

struct Owner(Driver, u64, u64);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.release(self.1, self.2);
    }
}

// SAFETY: nothing dereferences these addresses.
unsafe impl Allocator for Driver {
    fn name(&self) -> &str {
        "counting"
    }

    fn granularity(&self) -> u64 {
        PAGE
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        let start = self.pages.lock().last().map_or(0, |page| page + PAGE);
        self.back(start, size)?;
        Ok(Region::on_device(start, size, Owner(self.clone(), start, size)))
    }

    fn page_size(&self) -> Option<u64> {
        Some(PAGE)
    }

    fn reserve(&self, size: u64) -> Result<Box<dyn AddressSpace>> {
        Ok(Box::new((self.clone(), size)))
    }
}

// SAFETY: as above.
unsafe impl AddressSpace for (Driver, u64) {
    fn region(&self) -> Region {
        Region::on_device(0, self.1, ())
    }

    fn map(&mut self, offset: u64, size: u64) -> Result<()> {
        self.0.back(offset, size)
    }

    unsafe fn unmap(&mut self, offset: u64, size: u64) {
        self.0.release(offset, size);
    }
}

fn pool(mapped: bool, memory: u64) -> (AnyBacking, Driver) {
    let driver = Driver { pages: Arc::default(), memory };
    let backing = match mapped {
        true => MappedPool::new(&driver, BUDGET, None).unwrap().into(),
        false => RegionPool::new(Arc::new(driver.clone()), BUDGET, BUDGET).into(),
    };
    (backing, driver)
}

fn allocate(pool: &mut AnyBacking, size: u64) -> Option<Block> {
    if let Some((block, _)) = pool.take(size) {
        return Some(block);
    }
    pool.grow(size, BUDGET, &|_| None).ok()?;
    Some(pool.take(size).expect("a pool that grew has the block").0)
}

proptest! {
    #[test]
    fn blocks_are_backed_disjoint_and_within_the_budget(
        mapped: bool,
        memory in prop_oneof![Just(u64::MAX), Just(BUDGET / 2)],
        steps in prop::collection::vec((0..5u8, 0..9u32, any::<u64>()), 1..300),
    ) {
        let (mut pool, driver) = pool(mapped, memory);
        let mut live: Vec<Block> = Vec::new();
        for (action, scale, pick) in steps {
            match action {
                0..3 => live.extend(allocate(&mut pool, (1 + pick % (1 << scale)) * ALIGNMENT)),
                _ if pick % 16 == 0 => prop_assert!(pool.trim(&|_| None).is_none()),
                _ if live.is_empty() => {}
                _ => pool.give(live.swap_remove(pick as usize % live.len()), Fences::default()),
            }
            prop_assert_eq!(pool.reserved(), driver.used());
            prop_assert!(pool.reserved() <= BUDGET);
            prop_assert!(live.iter().all(|block| driver.backs(&block.span)));
            live.sort_by_key(|block| block.span.address());
            let apart = |a: &Block, b: &Block| a.span.address() + a.span.size() <= b.span.address();
            prop_assert!(live.is_sorted_by(apart));
        }
        live.drain(..).for_each(|block| pool.give(block, Fences::default()));
        let everything = allocate(&mut pool, BUDGET.min(memory));
        prop_assert!(everything.is_some(), "an empty pool serves its whole budget");
        pool.give(everything.unwrap(), Fences::default());
        pool.trim(&|_| None);
        prop_assert_eq!(driver.used(), 0);
    }
}

#[test]
fn scattered_free_pages_serve_one_large_block() {
    let (mut pool, _) = pool(true, u64::MAX);
    let blocks: Vec<_> = (0..BUDGET / PAGE).map(|_| allocate(&mut pool, PAGE).unwrap()).collect();
    blocks.into_iter().step_by(2).for_each(|block| pool.give(block, Fences::default()));
    assert!(allocate(&mut pool, BUDGET / 2).is_some());
    assert!(allocate(&mut pool, ALIGNMENT).is_none());
}

#[test]
fn memory_in_use_by_queued_work_keeps_its_fence_and_is_not_released() {
    let fence = Fence { stream: StreamId(1), tick: 7 };
    for mapped in [false, true] {
        let (mut pool, driver) = pool(mapped, u64::MAX);
        let block = allocate(&mut pool, BUDGET).unwrap();
        let mut uses = Fences::default();
        uses.add(fence);
        pool.give(block, uses);
        assert_eq!(pool.trim(&|uses| uses.iter().next()), Some(fence));
        assert_eq!(driver.used(), BUDGET);
        assert_eq!(pool.take(BUDGET).unwrap().1.iter().collect::<Vec<_>>(), [fence]);
    }
}

#[test]
fn the_region_that_was_unused_longest_is_freed_first() {
    let driver = Driver { pages: Arc::default(), memory: u64::MAX };
    let mut pool = RegionPool::new(Arc::new(driver), BUDGET, PAGE);
    let mut is_cached = |pages: u64| {
        let cached = pool.take(pages * PAGE);
        let is_cached = cached.is_some();
        let (block, uses) = cached.unwrap_or_else(|| {
            assert!(pool.grow(pages * PAGE, BUDGET, &|_| None).is_ok());
            pool.take(pages * PAGE).unwrap()
        });
        pool.give(block, uses);
        is_cached
    };
    assert_eq!(
        [20, 8, 12, 8, 15, 8, 20].map(&mut is_cached),
        [false, false, false, true, false, true, false]
    );
}
