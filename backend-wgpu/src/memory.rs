//! Buffers as regions.

use std::sync::Arc;

use tensorferry_core::__private::provisional;
use tensorferry_core::backend::{Allocator, Region, RegionOwner, Span};
use tensorferry_core::{ByteSize, Error, ErrorKind, Result};
use wgpu::BufferUsages;

use crate::budget::BLOCK;
use crate::context::Context;

/// The owner of a region, of either kind.
struct Owner {
    buffer: wgpu::Buffer,
    // Before the context, which a mapping must not outlive.
    origin: Origin,
    context: Arc<Context>,
}

enum Origin {
    Device,
    Pinned {
        _mapping: Arc<persistent::Mapping>,
    },
    #[cfg(feature = "wgpu-31")]
    Application,
}

#[cfg(feature = "wgpu-31")]
pub(crate) fn foreign_region(context: Arc<Context>, buffer: wgpu::Buffer) -> Region {
    Region::on_device(0, buffer.size(), Owner { buffer, context, origin: Origin::Application })
}

impl RegionOwner for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Origin::Pinned { .. } = self.origin {
            self.context.allocations.give(self.buffer.size().max(BLOCK));
        }
        if let Origin::Device = self.origin {
            release(&self.buffer);
            self.context.allocations.give(self.buffer.size());
        }
    }
}

/// Frees a buffer once the submitted work has left it. A browser would wait for its garbage collector.
pub(crate) fn release(buffer: &wgpu::Buffer) {
    if cfg!(target_family = "wasm") {
        buffer.destroy();
    }
}

/// The buffer behind a span, unless that is ordinary host memory.
pub(crate) fn buffer_of(span: &Span) -> Option<&wgpu::Buffer> {
    span.region().owner::<Owner>().map(|owner| &owner.buffer)
}

pub(crate) fn device_buffer_of(span: &Span) -> Result<&wgpu::Buffer> {
    buffer_of(span)
        .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "this memory is no wgpu buffer"))
}

pub(crate) fn create_buffer(context: &Context, size: u64, usage: BufferUsages) -> wgpu::Buffer {
    let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
    context.device.create_buffer(&wgpu::BufferDescriptor {
        label: Some("tensorferry"),
        size,
        usage,
        mapped_at_creation,
    })
}

pub(crate) struct DeviceAllocator(pub Arc<Context>);

// SAFETY: each region is a buffer of its own, which keeps its device alive.
unsafe impl Allocator for DeviceAllocator {
    fn name(&self) -> &str {
        "wgpu"
    }

    fn granularity(&self) -> u64 {
        Context::GRANULARITY
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        let for_borrowers = BufferUsages::VERTEX | BufferUsages::INDEX | BufferUsages::UNIFORM;
        let usage =
            BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST | for_borrowers;
        self.0.allocations.take(size, false)?;
        let made = self.0.catching(|| Ok(create_buffer(&self.0, size, usage)));
        let (buffer, verdict) = made.inspect_err(|_| self.0.allocations.give(size))?;
        let owner = Owner { buffer, context: self.0.clone(), origin: Origin::Device };
        Ok(verdict.into_iter().fold(Region::on_device(0, size, owner), provisional))
    }
}

pub(crate) struct PinnedAllocator(Arc<Context>);

impl PinnedAllocator {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        if !persistent::is_possible(&context.device) {
            return Err(Error::new(ErrorKind::Unsupported, "wgpu pins memory only on Vulkan"));
        }
        Ok(Self(context))
    }
}

// SAFETY: each region is a buffer of its own, which keeps its device alive. `map` checks the alignment.
unsafe impl Allocator for PinnedAllocator {
    fn name(&self) -> &str {
        "wgpu-pinned"
    }

    fn granularity(&self) -> u64 {
        Context::GRANULARITY
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        if size > self.0.largest_buffer() {
            let limit = ByteSize(self.0.largest_buffer());
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("a buffer has at most {limit}"),
            ));
        }
        // However small, it is an allocation of its own.
        let counted = size.max(BLOCK);
        self.0.allocations.take(counted, true)?;
        let made = self.0.catching(|| persistent::map(&self.0.device, size));
        let ((buffer, start, _mapping), _) =
            made.inspect_err(|_| self.0.allocations.give(counted))?;
        let owner = Owner { buffer, context: self.0.clone(), origin: Origin::Pinned { _mapping } };
        // SAFETY: the mapping is zeroed and coherent, and the owner keeps it.
        Ok(unsafe { Region::on_host(start, size, owner) })
    }
}

/// wgpu locks a mapped buffer against the device. The layer under it does not.
#[cfg(any(windows, target_os = "linux", target_os = "android"))]
#[path = "persistent.rs"]
pub(crate) mod persistent;

#[cfg(not(any(windows, target_os = "linux", target_os = "android")))]
pub(crate) mod persistent {
    use std::ptr::NonNull;

    use super::{Arc, Error, ErrorKind, Result};

    pub enum Mapping {}

    pub fn is_possible(_: &wgpu::Device) -> bool {
        false
    }

    pub fn open_importing(
        _: &wgpu::Adapter,
        _: &wgpu::DeviceDescriptor<'_>,
    ) -> Option<(wgpu::Device, wgpu::Queue)> {
        None
    }

    pub fn map(_: &wgpu::Device, _: u64) -> Result<(wgpu::Buffer, NonNull<u8>, Arc<Mapping>)> {
        Err(Error::new(ErrorKind::Unsupported, "this target has no Vulkan"))
    }
}
