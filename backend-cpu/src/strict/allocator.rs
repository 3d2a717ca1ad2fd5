//! Hands out the card's memory, and follows what becomes of it.
//!
//! The library gets regions that are watched, and that the host cannot address if they are the
//! device's. Each stands for a plain one at the same address, which queued work holds instead. So
//! memory that is freed too early is reported, and is still there.

use std::panic::Location;
use std::ptr::NonNull;
use std::sync::Arc;

use tensorferry_core::__private::Watcher;
use tensorferry_core::backend::{
    AddressSpace, Allocator, HostAllocator, MemoryKind, Region, RegionOwner, Span,
};
use tensorferry_core::{ByteSize, Error, ErrorKind, KIB, Result};

use super::accesses::{Access, addresses_of};
use super::memory::Ranges;
use super::world::World;
use super::{Request, Strict, ViolationKind};

const PAGE: u64 = 64 * KIB;
const PLAIN: HostAllocator = HostAllocator::new("strict");

/// The same bytes, for the card's own use.
pub(super) fn plain(span: &Span) -> Span {
    match span.region().owner::<Owner>() {
        Some(owner) => owner.plain.span().part(span.offset(), span.size()),
        None => span.clone(),
    }
}

/// Poisons a plain span when it is dropped.
pub(super) struct Poison(Span);

impl Poison {
    /// # Safety
    ///
    /// Nothing else accesses the span when this is dropped.
    pub unsafe fn new(span: Span) -> Self {
        Self(span)
    }
}

impl Drop for Poison {
    fn drop(&mut self) {
        // SAFETY: the promise of `new`'s caller.
        unsafe { self.0.host_bytes_mut() }.fill(Strict::POISON);
    }
}

struct Owner {
    world: Arc<World>,
    plain: Region,
    /// What it takes of the card, besides its mapped pages.
    charged: u64,
}

impl RegionOwner for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut state = self.world.lock();
        let addresses = addresses_of(&self.plain.span());
        state.check_unused(&addresses);
        let kept: Vec<_> =
            state.heap.at(addresses.start).blocks.iter().flat_map(Ranges::iter).collect();
        for block in kept {
            let message = format!("{} never went back to their pool", state.heap.describe(&block));
            state.violations.report(ViolationKind::Leak, message);
        }
        let mapped = state.heap.remove(addresses.start).and_then(|allocation| allocation.mapped);
        let pages = mapped.iter().flat_map(Ranges::iter).map(|page| page.end - page.start);
        state.heap.in_use -= self.charged + pages.sum::<u64>();
    }
}

#[derive(Clone)]
pub(super) struct StrictAllocator {
    pub world: Arc<World>,
    /// `None` for ordinary host memory.
    pub kind: Option<MemoryKind>,
    pub losses: u64,
}

impl StrictAllocator {
    /// Takes `size` bytes of the card, unless they are the host's. Returns how many it took.
    fn charge(&self, size: u64) -> Result<u64> {
        let mut state = self.world.lock();
        match self.kind {
            None => return Ok(0),
            Some(MemoryKind::Pinned) => {
                return state.admit_at_once(Request::Pin, self.losses).map(|()| 0);
            }
            Some(_) => state.admit_at_once(Request::Allocate, self.losses)?,
        }
        let free = state.heap.capacity.saturating_sub(state.heap.in_use);
        if size > free {
            let message = format!("the card has {} free, not {}", ByteSize(free), ByteSize(size));
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        state.heap.in_use += size;
        Ok(size)
    }

    fn record(&self, plain: Region, charged: u64, mapped: Option<Ranges>) -> Region {
        let span = plain.span();
        let world = self.world.clone();
        self.world.lock().heap.add(self.kind, addresses_of(&span), mapped);
        let owner = Owner { world, plain, charged };
        let region = match span.host_pointer().and_then(NonNull::new) {
            // SAFETY: the owner keeps the plain region, which makes the same promise.
            Some(start) if self.kind != Some(MemoryKind::Device) => unsafe {
                Region::on_host(start, span.size(), owner)
            },
            _ => Region::on_device(span.address(), span.size(), owner),
        };
        region.watched(self.world.clone())
    }
}

// SAFETY: each region stands for one of `HostAllocator`'s, and unified ones are left zeroed.
unsafe impl Allocator for StrictAllocator {
    fn name(&self) -> &str {
        match self.kind {
            None => "host",
            Some(MemoryKind::Pinned) => "strict-pinned",
            Some(MemoryKind::Unified) => "strict-unified",
            _ => "strict",
        }
    }

    fn granularity(&self) -> u64 {
        PLAIN.granularity()
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        let charged = self.charge(size)?;
        let plain =
            PLAIN.allocate(size).inspect_err(|_| self.world.lock().heap.in_use -= charged)?;
        if self.kind != Some(MemoryKind::Unified) {
            // SAFETY: nobody else has the region yet.
            drop(unsafe { Poison::new(plain.span()) });
        }
        Ok(self.record(plain, charged, None))
    }

    fn page_size(&self) -> Option<u64> {
        (self.kind == Some(MemoryKind::Device) && self.world.options.maps_pages).then_some(PAGE)
    }

    fn reserve(&self, size: u64) -> Result<Box<dyn AddressSpace>> {
        let refused = |error| Error::new(ErrorKind::OutOfMemory, format!("no addresses: {error}"));
        let len = usize::try_from(size).unwrap_or(usize::MAX);
        let mut mapping =
            memmap2::MmapOptions::new().len(len).no_reserve_swap().map_anon().map_err(refused)?;
        let start = NonNull::from(&mut mapping[..]).cast();
        // SAFETY: the mapping is zeroed, and does not move with its owner.
        let plain = unsafe { Region::on_host(start, size, mapping) };
        let region = self.record(plain, 0, Some(Ranges::default()));
        Ok(Box::new(Addresses { allocator: self.clone(), region }))
    }
}

struct Addresses {
    allocator: StrictAllocator,
    region: Region,
}

// SAFETY: all of the addresses are host memory that the region's owner keeps.
unsafe impl AddressSpace for Addresses {
    fn region(&self) -> Region {
        self.region.clone()
    }

    fn map(&mut self, offset: u64, size: u64) -> Result<()> {
        let page = self.region.span().part(offset, size);
        self.allocator.charge(size)?;
        let mut state = self.allocator.world.lock();
        let addresses = addresses_of(&page);
        if !state.heap.at(page.address()).mapped.get_or_insert_default().insert(&addresses) {
            state.heap.in_use -= size;
            let message = format!("{} are mapped twice", state.heap.describe(&addresses));
            return Err(state.violations.report(ViolationKind::Contract, message));
        }
        drop(state);
        // SAFETY: the page was not mapped, so nobody uses it.
        drop(unsafe { Poison::new(plain(&page)) });
        Ok(())
    }

    unsafe fn unmap(&mut self, offset: u64, size: u64) {
        let addresses = addresses_of(&self.region.span().part(offset, size));
        let mut state = self.allocator.world.lock();
        state.check_unused(&addresses);
        if state.free(&addresses, |allocation| &mut allocation.mapped) {
            state.heap.in_use -= size;
        }
    }
}

impl Watcher for World {
    fn host_access(&self, span: &Span, writes: bool, caller: &'static Location<'static>) {
        // The host cannot be stopped, so this is only reported.
        let who = format_args!("the host at {caller}");
        let access = Access::of(span, writes);
        drop(self.lock().check_access(&who, None, &access));
    }

    fn taken(&self, span: &Span) {
        let mut state = self.lock();
        let addresses = addresses_of(span);
        if !state.heap.at(span.address()).blocks.get_or_insert_default().insert(&addresses) {
            let message = format!("{} are given to two tensors", state.heap.describe(&addresses));
            state.violations.report(ViolationKind::Contract, message);
        }
    }

    fn given_back(&self, span: &Span) {
        let mut state = self.lock();
        let addresses = addresses_of(span);
        if state.free(&addresses, |allocation| &mut allocation.blocks) {
            // SAFETY: the work that still uses the block holds this, and its next owner comes later.
            let poison = Arc::new(unsafe { Poison::new(plain(span)) });
            state.schedule.delay(&addresses, &poison);
            if let Some(unused) = Arc::into_inner(poison) {
                drop(state);
                drop(unused);
            }
        }
    }
}
