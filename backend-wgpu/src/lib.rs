//! The wgpu backend of tensorferry: Vulkan, Metal, DX12, GL and WebGPU.
//!
//! A wgpu device has one queue, so it has one stream. On Vulkan, pinned memory is a buffer that
//! stays mapped, and copies are one DMA. Elsewhere each chunk passes through a buffer of wgpu's.

#![cfg_attr(target_family = "wasm", allow(clippy::arc_with_non_send_sync))]

mod adapters;
mod context;
mod event;
mod memory;
mod shaders;
mod stream;

use std::any::Any;
use std::sync::Arc;

use tensorferry_core::backend::{Executor, MemoryKind, Stream, host_memory};
use tensorferry_core::transfer::GenericTransferManager;
use tensorferry_core::{Capabilities, Error, ErrorKind, MemoryInfo, PlatformId, Registry, Result};

use crate::context::Context;
use crate::memory::{DeviceAllocator, PinnedAllocator};

/// Registers the platform, its transfer manager and its allocators under [`PlatformId::WGPU`].
pub fn register(registry: &mut Registry) -> Result<()> {
    let id = PlatformId::WGPU;
    registry.register_platform(adapters::WgpuPlatform)?;
    registry.register_transfer_manager(id, || GenericTransferManager)?;
    // SAFETY: both make buffers of the device that they are made for.
    unsafe {
        registry
            .register_allocator(id, MemoryKind::Device, |e| context_of(e).map(DeviceAllocator))?;
        registry
            .register_allocator(id, MemoryKind::Pinned, |e| PinnedAllocator::new(context_of(e)?))
    }
}

fn context_of(executor: &Arc<dyn Executor>) -> Result<Arc<Context>> {
    let executor = (&**executor as &dyn Any).downcast_ref::<WgpuExecutor>();
    let foreign = || Error::new(ErrorKind::InvalidInput, "a wgpu allocator needs a wgpu device");
    Ok(executor.ok_or_else(foreign)?.0.clone())
}

struct WgpuExecutor(Arc<Context>);

impl Executor for WgpuExecutor {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.checksum = true;
        capabilities.shares_host_memory =
            self.0.is_software() || self.0.device_type == wgpu::DeviceType::IntegratedGpu;
        capabilities.max_allocation = self.0.largest_buffer();
        capabilities
    }

    fn memory(&self) -> Option<MemoryInfo> {
        self.capabilities().shares_host_memory.then(host_memory).flatten()
    }

    fn create_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(stream::WgpuStream::new(self.0.clone())))
    }
}
