//! Host memory for tensors: pinned while that lasts, and ordinary after it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::{Backing, Block, NoRoom, RegionPool, rounded};
use crate::backend::{Allocator, HostAllocator, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::order::Fences;
use crate::units::{ByteSize, MIB};

const LARGEST_SHARED_REGION: u64 = 16 * MIB;

/// A device's way to pin memory.
pub(crate) struct Pinning {
    /// `None` where the platform cannot pin at all.
    pub allocator: Option<Arc<dyn Allocator>>,
    pub fallbacks: AtomicU64,
}

impl Pinning {
    pub const ORDINARY: HostAllocator = HostAllocator::new("host");

    pub fn fell_back(&self, size: u64, cause: Option<Error>) {
        if self.allocator.is_some() {
            self.fallbacks.fetch_add(1, Ordering::Relaxed);
            let cause =
                cause.map_or("the pinned budget is taken".into(), |error| error.to_string());
            log::debug!("{} of host memory are not pinned: {cause}", ByteSize(size));
        }
    }
}

pub(crate) struct HostPool {
    pub pinning: Arc<Pinning>,
    pinned: Option<Mutex<RegionPool>>,
    pinned_budget: u64,
    ordinary: Mutex<RegionPool>,
    live: AtomicU64,
}

impl HostPool {
    pub fn new(pinning: Arc<Pinning>, pinned_budget: u64) -> Arc<Self> {
        let pool = |allocator, budget| {
            Mutex::new(RegionPool::new(allocator, budget, LARGEST_SHARED_REGION))
        };
        Arc::new(Self {
            pinned: pinning.allocator.clone().map(|allocator| pool(allocator, pinned_budget)),
            ordinary: pool(Arc::new(Pinning::ORDINARY), u64::MAX),
            pinned_budget,
            pinning,
            live: AtomicU64::new(0),
        })
    }

    /// A block whose contents are initialised, but left over from earlier uses.
    pub fn allocate(self: &Arc<Self>, size: u64) -> Result<Arc<HostBlock>> {
        let take = |pool: &Mutex<RegionPool>, limit| {
            let (mut pool, size) = (pool.lock(), rounded(size.max(1)));
            let found = pool.take(size).map(Ok).unwrap_or_else(|| {
                pool.grow(size, limit, &|_| None)?;
                pool.take(size).ok_or(NoRoom::Full)
            });
            found.map(|(block, _)| block).map_err(|no_room| match no_room {
                NoRoom::Refused(error) => Some(error),
                NoRoom::Full | NoRoom::Until(_) => None,
            })
        };
        let (block, pinned) = match self
            .pinned
            .as_ref()
            .map_or(Err(None), |pool| take(pool, self.pinned_budget))
        {
            Ok(block) => (block, true),
            Err(cause) => {
                self.pinning.fell_back(size, cause);
                let full = || Error::new(ErrorKind::OutOfMemory, "the host's memory is full");
                (take(&self.ordinary, u64::MAX).map_err(|error| error.unwrap_or_else(full))?, false)
            }
        };
        self.live.fetch_add(block.span.size(), Ordering::Relaxed);
        Ok(Arc::new(HostBlock { block: Some(block), size, pinned, pool: self.clone() }))
    }

    pub fn trim(&self) {
        for pool in self.pinned.iter().chain([&self.ordinary]) {
            pool.lock().trim(&|_| None);
        }
    }

    pub fn live(&self) -> u64 {
        self.live.load(Ordering::Relaxed)
    }

    pub fn reserved_pinned(&self) -> u64 {
        self.pinned.as_ref().map_or(0, |pool| pool.lock().reserved())
    }

    pub fn reserved_ordinary(&self) -> u64 {
        self.ordinary.lock().reserved()
    }
}

/// Host memory that returns to its pool on drop. Queued work holds a reference, so it needs no fences.
pub(crate) struct HostBlock {
    block: Option<Block>,
    pub size: u64,
    pub pinned: bool,
    pool: Arc<HostPool>,
}

impl HostBlock {
    /// The whole block, with its rounding.
    pub fn span(&self) -> &Span {
        &self.block.as_ref().expect("only `drop` takes the block").span
    }

    /// Whether the device that `pinning` belongs to can copy it directly.
    pub fn is_pinned_by(&self, pinning: &Arc<Pinning>) -> bool {
        self.pinned && Arc::ptr_eq(&self.pool.pinning, pinning)
    }

    pub fn allocator_name(&self) -> &str {
        match &self.pool.pinning.allocator {
            Some(allocator) if self.pinned => allocator.name(),
            _ => Pinning::ORDINARY.name(),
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
        let Some(block) = self.block.take() else { return };
        self.pool.live.fetch_sub(block.span.size(), Ordering::Relaxed);
        let pool = self.pool.pinned.as_ref().filter(|_| self.pinned).unwrap_or(&self.pool.ordinary);
        pool.lock().give(block, Fences::default());
    }
}
