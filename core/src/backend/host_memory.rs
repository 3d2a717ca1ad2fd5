//! Ordinary memory from the operating system.

use std::ptr::NonNull;

use super::{Allocator, Region, RegionOwner, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::units::ByteSize;

const PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// Allocates zeroed, ordinary host memory, on huge pages where the system has them.
#[derive(Clone, Copy, Debug)]
pub struct HostAllocator {
    name: &'static str,
}

impl HostAllocator {
    /// An allocator that reports `name`.
    pub const fn new(name: &'static str) -> Self {
        Self { name }
    }
}

// SAFETY: each region is a fresh, page-aligned allocation that its owner frees.
unsafe impl Allocator for HostAllocator {
    fn name(&self) -> &str {
        self.name
    }

    fn granularity(&self) -> u64 {
        PAGE as u64
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        let allocate = || {
            let len = usize::try_from(size).ok()?;
            let has_huge_pages = cfg!(not(target_family = "wasm")) && len >= HUGE_PAGE;
            let alignment = if has_huge_pages { HUGE_PAGE } else { PAGE };
            let mut owner = zeroed(len.checked_add(alignment)?)?;
            let skip = owner.as_ptr().align_offset(alignment);
            let start = NonNull::from(&mut owner[skip..skip + len]).cast();
            advise_huge_pages(start.as_ptr(), len);
            // SAFETY: the bytes are zeroed, and do not move with their owner.
            Some(unsafe { Region::on_host(start, size, Pages { _owner: owner }) })
        };
        allocate().ok_or_else(|| {
            let message = format!("the host has no memory for {}", ByteSize(size));
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }
}

struct Pages {
    #[cfg(not(target_family = "wasm"))]
    _owner: memmap2::MmapMut,
    #[cfg(target_family = "wasm")]
    _owner: Vec<u8>,
}

impl RegionOwner for Pages {}

/// Whether it is as a [`HostAllocator`] made it.
pub(crate) fn is_ordinary(region: &Region) -> bool {
    region.owner::<Pages>().is_some()
}

#[cfg(not(target_family = "wasm"))]
fn zeroed(len: usize) -> Option<memmap2::MmapMut> {
    memmap2::MmapMut::map_anon(len).ok()
}

#[cfg(target_family = "wasm")]
fn zeroed(len: usize) -> Option<Vec<u8>> {
    /// Tensors can fill a module's 4 GiB, and then any other allocation would abort it.
    const HEADROOM: usize = 64 << 20;
    let bytes = bytemuck::allocation::try_zeroed_vec(len).ok()?;
    let mut headroom = Vec::<u8>::new();
    headroom.try_reserve_exact(HEADROOM).ok()?;
    std::hint::black_box(headroom);
    Some(bytes)
}

/// Asks for huge pages under a buffer that is about to be filled, which spares most page faults.
pub(crate) fn advise_huge_pages(start: *mut u8, len: usize) {
    let skip = start.align_offset(HUGE_PAGE);
    let whole_pages = len.saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if whole_pages > 0 {
        #[cfg(target_os = "linux")]
        // SAFETY: this advice changes neither the contents nor the validity of any memory.
        unsafe {
            libc::madvise(start.wrapping_add(skip).cast(), whole_pages, libc::MADV_HUGEPAGE);
        }
    }
}

/// Zeroed pages for a driver to pin, and their owner. That is several times faster than letting the driver
/// allocate, which faults small pages in on one thread.
pub fn pages_to_pin(size: u64) -> Result<(NonNull<u8>, Span)> {
    let pages = HostAllocator::new("pinned").allocate(size)?.span();
    // SAFETY: the pages are new, and nobody else has them.
    let bytes = unsafe { pages.host_bytes_mut() };
    keep_from_children(bytes);
    fault_in(bytes);
    Ok((NonNull::from(bytes).cast(), pages))
}

/// A fork would copy pinned pages at once, at about 1 GB/s, since it cannot share them.
fn keep_from_children(pages: &mut [u8]) {
    #[cfg(target_os = "linux")]
    // SAFETY: this changes nothing here, and a forked child touches no pinned memory that it inherits.
    unsafe {
        libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_DONTFORK);
    }
    let _ = pages;
}

fn fault_in(bytes: &mut [u8]) {
    const LEAST_SHARE: usize = 4 << 20;
    const MAX_THREADS: usize = 16;
    let touch = |share: &mut [u8]| {
        for byte in share.iter_mut().step_by(PAGE) {
            // SAFETY: a reference is valid to write. Volatile, since the byte is zero already.
            unsafe { std::ptr::write_volatile(byte, 0) };
        }
    };
    if bytes.len() <= LEAST_SHARE {
        return touch(bytes);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let share = bytes.len().div_ceil(threads).next_multiple_of(LEAST_SHARE);
    std::thread::scope(|scope| {
        for share in bytes.chunks_mut(share) {
            // A share that gets no thread is faulted in by the driver.
            drop(std::thread::Builder::new().spawn_scoped(scope, move || touch(share)));
        }
    });
}
