//! Lets an application's own allocator serve a device.

use std::fmt;
use std::sync::Arc;

use super::{Allocator, Region, run_user_code};
use crate::error::{Error, ErrorKind, Result};
use crate::portable::{MaybeSend, MaybeSync};

/// An allocator that the application already has, for all devices of a platform.
///
/// # Safety
///
/// As for [`Allocator`], on the device with the given ordinal. Neither allocating nor a region's
/// deleter calls back into that device.
pub unsafe trait ApplicationAllocator: MaybeSend + MaybeSync + 'static {
    /// The name that tensors report.
    fn name(&self) -> &str;

    /// Gets at least `size` bytes for one tensor, with a [deleter](Region::with_deleter) that frees
    /// them. When there are none, return [`OutOfMemory`](ErrorKind::OutOfMemory).
    ///
    /// With `retry_on_failure`, a first attempt has failed, and it is worth a wait or a purge of
    /// the application's caches. If that fails too, tensors are evicted, and both are tried again.
    fn allocate(&self, ordinal: usize, size: u64, retry_on_failure: bool) -> Result<Region>;

    /// As [`Allocator::tolerates_early_free`].
    fn tolerates_early_free(&self) -> bool {
        false
    }
}

/// An [`ApplicationAllocator`] as one device's [`Allocator`]. It is asked for each tensor, since it
/// is likely a pool itself. The budget still holds.
pub struct AllocatorAdapter {
    allocator: Arc<dyn ApplicationAllocator>,
    ordinal: usize,
}

impl AllocatorAdapter {
    /// Serves the device with this ordinal.
    pub fn new(allocator: Arc<dyn ApplicationAllocator>, ordinal: usize) -> Self {
        Self { allocator, ordinal }
    }
}

// SAFETY: `ApplicationAllocator` makes the same promises.
unsafe impl Allocator for AllocatorAdapter {
    fn name(&self) -> &str {
        self.allocator.name()
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        let attempt = |is_retry| {
            run_user_code("an allocator", || self.allocator.allocate(self.ordinal, size, is_retry))
        };
        let region = match attempt(false) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => attempt(true),
            outcome => outcome,
        }?;
        if region.size() < size {
            let message =
                format!("{} gave {} bytes for a request of {size}", self.name(), region.size());
            return Err(Error::new(ErrorKind::Backend, message));
        }
        Ok(region)
    }

    fn wants_pooling(&self) -> bool {
        false
    }

    fn tolerates_early_free(&self) -> bool {
        self.allocator.tolerates_early_free()
    }
}

impl fmt::Debug for AllocatorAdapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AllocatorAdapter({:?}, {})", self.name(), self.ordinal)
    }
}
