//! Device memory and pinned host memory, region by region.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE,
};
use tensorferry_core::__private::pages_to_pin;
use tensorferry_core::backend::{AddressSpace, Allocator, Region, RegionOwner};
use tensorferry_core::{Error, ErrorKind, KIB, Result};

use super::context::Context;
use super::driver::{Handle, call};
use super::mapping;

/// Runs a driver call when it is dropped.
pub(crate) struct Release<F: Fn() -> Result<()>>(pub Arc<Context>, pub F);

impl<F: Fn() -> Result<()>> Drop for Release<F> {
    fn drop(&mut self) {
        self.0.clean_up(&self.1);
    }
}

pub(crate) struct DeviceAllocator {
    context: Arc<Context>,
    page_size: Option<u64>,
}

impl DeviceAllocator {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        Ok(Self { page_size: mapping::page_size(&context)?, context })
    }
}

// SAFETY: `cuMemAlloc` aligns to 256 bytes, and each region keeps the context alive.
unsafe impl Allocator for DeviceAllocator {
    fn name(&self) -> &str {
        "cuda"
    }

    fn granularity(&self) -> u64 {
        512
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        let mut address = 0;
        // SAFETY: `address` outlives the call.
        self.context.enter(|| unsafe { call!(cuMemAlloc_v2(&mut address, size as usize)) })?;
        // SAFETY: this runs once, after the region's last use.
        let free = move || unsafe { call!(cuMemFree_v2(address)) };
        Ok(Region::on_device(address, size, Release(self.context.clone(), free)))
    }

    fn page_size(&self) -> Option<u64> {
        self.page_size
    }

    fn reserve(&self, size: u64) -> Result<Box<dyn AddressSpace>> {
        Ok(Box::new(mapping::Space::reserve(self.context.clone(), size)?))
    }
}

/// The owner of a pinned region, by which one is told from ordinary memory.
pub(crate) struct Pinned {
    _release: Box<dyn Send + Sync>,
}

impl RegionOwner for Pinned {}

impl Pinned {
    fn until_dropped(release: impl Send + Sync + 'static) -> Self {
        Self { _release: Box::new(release) }
    }
}

pub(crate) struct PinnedAllocator(pub Arc<Context>);

impl PinnedAllocator {
    const PAGE: u64 = 4 * KIB;

    /// The packing kernels reach pinned memory through such a mapping.
    fn if_mappable(&self, flag: u32) -> u32 {
        if self.0.card.maps_host_memory() { flag } else { 0 }
    }

    fn register(&self, size: u64) -> Result<Region> {
        let (start, pages) = pages_to_pin(size)?;
        let raw = Handle(start.as_ptr().cast::<c_void>());
        let flags = CU_MEMHOSTREGISTER_PORTABLE | self.if_mappable(CU_MEMHOSTREGISTER_DEVICEMAP);
        // SAFETY: the pages stay mapped until after they are unregistered.
        self.0.enter(|| unsafe { call!(cuMemHostRegister_v2(raw.0, size as usize, flags)) })?;
        // SAFETY: this runs once, after the region's last use.
        let unregister = move || unsafe { call!(cuMemHostUnregister({ raw }.0)) };
        let owner = Pinned::until_dropped((Release(self.0.clone(), unregister), pages));
        // SAFETY: the pages are zeroed host memory, and the owner drops them last.
        Ok(unsafe { Region::on_host(start, size, owner) })
    }

    fn allocate_in_driver(&self, size: u64) -> Result<Region> {
        let mut raw = Handle(null_mut());
        let flags = CU_MEMHOSTALLOC_PORTABLE | self.if_mappable(CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: `raw` outlives the call.
        self.0.enter(|| unsafe { call!(cuMemHostAlloc(&mut raw.0, size as usize, flags)) })?;
        let start = NonNull::new(raw.0.cast::<u8>());
        let start =
            start.ok_or_else(|| Error::new(ErrorKind::Backend, "cuMemHostAlloc gave null"))?;
        // SAFETY: the driver gave `size` bytes, which are freed once, after the region's last use.
        unsafe {
            start.write_bytes(0, size as usize);
            let free = move || call!(cuMemFreeHost({ raw }.0));
            Ok(Region::on_host(start, size, Pinned::until_dropped(Release(self.0.clone(), free))))
        }
    }
}

// SAFETY: both ways give whole, fresh pages, and each region keeps the context alive.
unsafe impl Allocator for PinnedAllocator {
    fn name(&self) -> &str {
        "cuda-pinned"
    }

    fn granularity(&self) -> u64 {
        Self::PAGE
    }

    fn frees_slowly(&self) -> bool {
        true
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        match self.register(size) {
            // Some systems cannot register memory, but can allocate it pinned.
            Err(error) if error.kind() == ErrorKind::Backend => self.allocate_in_driver(size),
            outcome => outcome,
        }
    }
}
