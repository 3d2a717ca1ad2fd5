use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use super::Signal;
use super::simulation::Watcher;
use crate::portable::{MaybeSend, MaybeSync, Opaque};

/// A shared handle to one piece of raw memory. The last handle drops the owner, which frees it.
#[derive(Clone)]
pub struct Region(Arc<Memory>);

struct Memory {
    address: u64,
    size: u64,
    on_host: bool,
    watcher: Option<Arc<dyn Watcher>>,
    verdict: OnceLock<Arc<Signal>>,
    owner: Box<dyn Opaque>,
}

/// Marks a backend's own type as one that [`Region::owner`] may find again. Any code that has the
/// region can then do so, so the type must give safe code no way to the bytes of host memory.
pub trait RegionOwner: Any {}

trait Delete: FnOnce() + MaybeSend + MaybeSync {}
impl<F: FnOnce() + MaybeSend + MaybeSync> Delete for F {}

struct Deleter {
    run: Option<Box<dyn Delete>>,
    inner: Region,
}

impl Drop for Deleter {
    fn drop(&mut self) {
        // A panic is the user's, and the panic hook has reported it.
        drop(self.run.take().map(|run| catch_unwind(AssertUnwindSafe(run))));
    }
}

impl Region {
    /// Memory that the host cannot address. Where the API has no addresses, pass 0, and find the
    /// buffer again through [`owner`](Self::owner).
    pub fn on_device(address: u64, size: u64, owner: impl Any + MaybeSend + MaybeSync) -> Self {
        Self(Arc::new(Memory {
            address,
            size,
            on_host: false,
            watcher: None,
            verdict: OnceLock::new(),
            owner: Box::new(owner),
        }))
    }

    /// Memory that the host can address.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, any thread can read and write `size` initialised bytes at
    /// `start`, and sees there what finished device operations wrote.
    pub unsafe fn on_host(
        start: NonNull<u8>,
        size: u64,
        owner: impl Any + MaybeSend + MaybeSync,
    ) -> Self {
        let address = start.as_ptr().expose_provenance() as u64;
        Self(Arc::new(Memory {
            address,
            size,
            on_host: true,
            watcher: None,
            verdict: OnceLock::new(),
            owner: Box::new(owner),
        }))
    }

    /// The same memory, with a function to run once, when the last handle to the result is dropped.
    #[must_use]
    pub fn with_deleter(self, deleter: impl FnOnce() + MaybeSend + MaybeSync + 'static) -> Self {
        let watcher = self.0.watcher.clone();
        self.wrapped(Some(Box::new(deleter)), watcher)
    }

    #[doc(hidden)]
    #[must_use]
    pub fn watched(self, watcher: Arc<dyn Watcher>) -> Self {
        self.wrapped(None, Some(watcher))
    }

    pub(crate) fn verdict(&self) -> Option<&Arc<Signal>> {
        self.0.verdict.get()
    }

    fn wrapped(self, run: Option<Box<dyn Delete>>, watcher: Option<Arc<dyn Watcher>>) -> Self {
        let Memory { address, size, on_host, .. } = *self.0;
        let verdict = self.0.verdict.clone();
        let owner = Box::new(Deleter { run, inner: self });
        Self(Arc::new(Memory { address, size, on_host, watcher, verdict, owner }))
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.0.size
    }

    /// The owner, if it is a `T`.
    pub fn owner<T: RegionOwner>(&self) -> Option<&T> {
        let owner: &dyn Any = &*self.0.owner;
        owner.downcast_ref().or_else(|| owner.downcast_ref::<Deleter>()?.inner.owner())
    }

    /// The whole region as a span.
    pub fn span(&self) -> Span {
        Span { region: self.clone(), offset: 0, size: self.size() }
    }
}

/// Marks device memory from a driver that tells only later whether it had any, as WebGPU does. The
/// pool uses it once `verdict` has succeeded.
pub fn provisional(region: Region, verdict: Arc<Signal>) -> Region {
    region.0.verdict.get_or_init(|| verdict);
    region
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:#x}, {} bytes)", self.0.address, self.0.size)
    }
}

/// A range of bytes in a [`Region`].
#[derive(Clone, Debug)]
pub struct Span {
    region: Region,
    offset: u64,
    size: u64,
}

impl Span {
    /// The region.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Where the span starts in its region.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The region's address plus the offset.
    pub fn address(&self) -> u64 {
        self.region.0.address + self.offset
    }

    /// The first byte, if the host can address it.
    pub fn host_pointer(&self) -> Option<*mut u8> {
        self.region
            .0
            .on_host
            .then(|| std::ptr::with_exposed_provenance_mut(self.address() as usize))
    }

    /// `size` bytes from `offset` within this span.
    ///
    /// # Panics
    ///
    /// If they do not lie within it.
    #[must_use]
    pub fn part(&self, offset: u64, size: u64) -> Self {
        self.clone().into_part(offset, size)
    }

    pub(crate) fn watcher(&self) -> Option<&dyn Watcher> {
        self.region.0.watcher.as_deref()
    }

    /// Whether `next` starts where this ends, in the same region.
    pub(crate) fn is_followed_by(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.region.0, &next.region.0) && self.offset + self.size == next.offset
    }

    pub(crate) fn lengthen(&mut self, by: u64) {
        assert!(by <= self.region.size() - self.offset - self.size, "a span exceeds its region");
        self.size += by;
    }

    pub(crate) fn into_part(self, offset: u64, size: u64) -> Self {
        assert!(offset <= self.size && size <= self.size - offset, "a part exceeds its span");
        Self { region: self.region, offset: self.offset + offset, size }
    }

    /// The bytes of a span that the host can address.
    ///
    /// # Safety
    ///
    /// Nothing writes them while the slice lives.
    ///
    /// # Panics
    ///
    /// If the host cannot address them.
    #[track_caller]
    pub unsafe fn host_bytes(&self) -> &[u8] {
        // SAFETY: `Region::on_host` vouches for the memory, and the caller for the aliasing.
        unsafe { &*self.host_slice(false) }
    }

    /// The bytes of a span that the host can address, to write.
    ///
    /// # Safety
    ///
    /// Nothing else reads or writes them while the slice lives.
    ///
    /// # Panics
    ///
    /// If the host cannot address them.
    #[expect(clippy::mut_from_ref, reason = "a span is a raw pointer with a length")]
    #[track_caller]
    pub unsafe fn host_bytes_mut(&self) -> &mut [u8] {
        // SAFETY: `Region::on_host` vouches for the memory, and the caller for the aliasing.
        unsafe { &mut *self.host_slice(true) }
    }

    #[track_caller]
    fn host_slice(&self, writes: bool) -> *mut [u8] {
        if let Some(watcher) = self.watcher() {
            watcher.host_access(self, writes, Location::caller());
        }
        let start = self.host_pointer().expect("the span is not host memory");
        std::ptr::slice_from_raw_parts_mut(start, self.size as usize)
    }
}
