//! Virtual memory management: reserved addresses with pages mapped behind them.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::sys::{
    CUdevice, CUdevice_attribute, CUmemAccess_flags, CUmemAccessDesc,
    CUmemAllocationGranularity_flags, CUmemAllocationProp, CUmemAllocationType, CUmemLocation,
    CUmemLocationType,
};
use tensorferry_core::__private::Mutex;
use tensorferry_core::Result;
use tensorferry_core::backend::{AddressSpace, Region, RegionOwner, Span};

use super::context::{Card, Context};
use super::driver::call;

fn location(card: Card) -> CUmemLocation {
    let fields = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, card.0];
    // SAFETY: it is a type and an id in every CUDA version. Only the id's field name differs.
    unsafe { std::mem::transmute::<[i32; 2], CUmemLocation>(fields) }
}

fn access_for(card: Card) -> CUmemAccessDesc {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CUmemAccessDesc { location: location(card), flags }
}

fn properties(context: &Context) -> CUmemAllocationProp {
    // SAFETY: zero is valid for every field.
    let defaults = unsafe { std::mem::zeroed() };
    let type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    CUmemAllocationProp { type_, location: location(context.card), ..defaults }
}

/// `None` if the card cannot map memory.
pub(crate) fn page_size(context: &Context) -> Result<Option<u64>> {
    if !context
        .card
        .has(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
    {
        return Ok(None);
    }
    let mut size = 0;
    let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: both pointers outlive the call.
    context.enter(|| unsafe {
        call!(cuMemGetAllocationGranularity(&mut size, &properties(context), least))
    })?;
    Ok(Some(size as u64).filter(|&size| size > 0))
}

struct Reservation {
    context: Arc<Context>,
    address: u64,
    size: u64,
    /// Those that are mapped, by offset.
    pages: Mutex<BTreeMap<u64, Page>>,
}

struct Page {
    size: u64,
    /// The other cards that may access it.
    peers: Vec<CUdevice>,
}

impl Reservation {
    /// # Safety
    ///
    /// The page is mapped, and nothing uses it any more.
    unsafe fn unmap(&self, offset: u64, size: u64) {
        // SAFETY: the caller's promise. The handle is released already, so this frees the memory.
        self.context
            .clean_up(|| unsafe { call!(cuMemUnmap(self.address + offset, size as usize)) });
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the region and the space are gone, and with them every use of these addresses.
        unsafe {
            self.pages.lock().iter().for_each(|(&offset, page)| self.unmap(offset, page.size));
            self.context.clean_up(|| call!(cuMemAddressFree(self.address, self.size as usize)));
        }
    }
}

pub(crate) struct Space(Arc<Reservation>);

impl Space {
    pub fn reserve(context: Arc<Context>, size: u64) -> Result<Self> {
        let mut address = 0;
        // SAFETY: `address` outlives the call.
        context.enter(|| unsafe {
            call!(cuMemAddressReserve(&mut address, size as usize, 0, 0, 0))
        })?;
        Ok(Self(Arc::new(Reservation { context, address, size, pages: Mutex::default() })))
    }

    /// Lets `peer` access the pages under `span`. Doing so for every page would slow all mapping.
    pub fn grant(&self, span: &Span, peer: Card) -> Result<()> {
        let Reservation { context, address, pages, .. } = &*self.0;
        let start = span.address() - address;
        let mut pages = pages.lock();
        let under = pages.range_mut(..start + span.size()).rev();
        for (&offset, page) in under.take_while(|(offset, page)| **offset + page.size > start) {
            if !page.peers.contains(&peer.0) {
                // SAFETY: the page is mapped.
                context.enter(|| unsafe {
                    call!(cuMemSetAccess(
                        address + offset,
                        page.size as usize,
                        &access_for(peer),
                        1
                    ))
                })?;
                page.peers.push(peer.0);
            }
        }
        Ok(())
    }
}

impl RegionOwner for Space {}

// SAFETY: each page is fresh memory that the card may read and write, until it is unmapped.
unsafe impl AddressSpace for Space {
    fn region(&self) -> Region {
        Region::on_device(self.0.address, self.0.size, Self(self.0.clone()))
    }

    fn map(&mut self, offset: u64, size: u64) -> Result<()> {
        let context = &self.0.context;
        let address = self.0.address + offset;
        let len = size as usize;
        let access = access_for(context.card);
        // SAFETY: the driver checks that the page is reserved and unmapped. The mapping keeps the
        // memory alive once the handle is released.
        context.enter(|| unsafe {
            let mut memory = 0;
            call!(cuMemCreate(&mut memory, len, &properties(context), 0))?;
            let mapped = call!(cuMemMap(address, len, 0, memory, 0));
            let released = call!(cuMemRelease(memory));
            mapped?;
            let usable = released.and_then(|()| call!(cuMemSetAccess(address, len, &access, 1)));
            usable.inspect_err(|_| self.0.unmap(offset, size))
        })?;
        self.0.pages.lock().insert(offset, Page { size, peers: Vec::new() });
        Ok(())
    }

    unsafe fn unmap(&mut self, offset: u64, size: u64) {
        self.0.pages.lock().remove(&offset);
        // SAFETY: the same contract.
        unsafe { self.0.unmap(offset, size) };
    }
}
