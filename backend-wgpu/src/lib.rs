//! The wgpu backend of tensorferry: Vulkan, Metal, DX12, GL and WebGPU.
//!
//! A wgpu device has one queue, so it has one stream. On Vulkan, pinned memory is a buffer that
//! stays mapped, and copies are one DMA. Elsewhere each chunk passes through a buffer of wgpu's.

#![cfg_attr(target_family = "wasm", allow(clippy::arc_with_non_send_sync))]

mod adapters;
mod bindings;
mod budget;
mod codec;
mod context;
mod event;
mod launches;
mod memory;
mod program;
mod reflection;
mod shaders;
mod source;
mod stream;
#[cfg(feature = "conformance")]
mod test_kernels;
#[cfg(feature = "wgpu-31")]
pub mod wgpu_31;

use std::sync::Arc;

pub use source::Source;
use tensorferry_core::backend::{
    Executor, KernelSource, MemoryKind, Platform, Program, Stream, host_memory,
};
use tensorferry_core::transfer::GenericTransferManager;
use tensorferry_core::{Capabilities, MemoryInfo, PlatformId, Registry, Result};
#[cfg(feature = "conformance")]
pub use test_kernels::test_kernels;
use wgpu::Features;

use crate::context::Context;
use crate::memory::{DeviceAllocator, PinnedAllocator};

/// Registers the platform, its transfer manager and its allocators under [`PlatformId::WGPU`].
pub fn register(registry: &mut Registry) -> Result<()> {
    register_with(registry, adapters::WgpuPlatform)
}

fn register_with(registry: &mut Registry, platform: impl Platform) -> Result<()> {
    let id = PlatformId::WGPU;
    registry.register_platform(platform)?;
    registry.register_transfer_manager(id, || GenericTransferManager)?;
    // SAFETY: both make buffers of the device that they are made for.
    unsafe {
        registry.register_allocator(id, MemoryKind::Device, |_, e| {
            context_of(e).map(DeviceAllocator)
        })?;
        registry
            .register_allocator(id, MemoryKind::Pinned, |_, e| PinnedAllocator::new(context_of(e)?))
    }
}

fn context_of(executor: &Arc<dyn Executor>) -> Result<Arc<Context>> {
    Ok(executor.downcast::<WgpuExecutor>()?.0.clone())
}

struct WgpuExecutor(Arc<Context>);

impl Executor for WgpuExecutor {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.checksum = true;
        capabilities.strided_copies = true;
        let features = self.0.device.features();
        capabilities.kernel_f16 = features.contains(Features::SHADER_F16);
        capabilities.kernel_f64 = features.contains(Features::SHADER_F64);
        capabilities.kernel_int64 = features.contains(Features::SHADER_INT64);
        capabilities.kernel_subgroups = features.contains(Features::SUBGROUP);
        capabilities.packing = true;
        // Only a shader that reads pinned memory itself outruns the link.
        capabilities.fast_packing = self.0.device_type == wgpu::DeviceType::DiscreteGpu
            && PinnedAllocator::new(self.0.clone()).is_ok();
        capabilities.lends_whole_regions = true;
        capabilities.shares_host_memory =
            self.0.is_software() || self.0.device_type == wgpu::DeviceType::IntegratedGpu;
        capabilities.max_allocation = self.0.largest_buffer();
        capabilities
    }

    fn memory(&self) -> Option<MemoryInfo> {
        match self.capabilities().shares_host_memory {
            true => host_memory(),
            false => budget::memory(&self.0.device, self.0.adapter.as_ref()),
        }
    }

    fn create_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(stream::WgpuStream::new(self.0.clone())))
    }

    fn has_compiler(&self) -> bool {
        true
    }

    fn compile(&self, source: &dyn KernelSource) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(program::WgpuProgram::compile(self.0.clone(), source.downcast()?)?))
    }
}
