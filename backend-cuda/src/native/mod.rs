//! Everything that needs the driver.

mod api;
mod built_in;
mod checksum;
mod clock;
mod codec;
mod context;
#[cfg(feature = "cudarc-0_19")]
pub mod cudarc_0_19;
mod driver;
mod event;
mod graph;
mod mapping;
mod memory;
pub mod nccl;
mod nvrtc;
mod peer;
mod pieces;
mod program;
pub mod raw;
mod signature;
mod stream;
mod strided;
mod unified;

use std::sync::Arc;

use tensorferry_core::__private::GraphStep;
use tensorferry_core::backend::{
    BoxFuture, Executor, KernelSource, MemoryKind, Platform, Program, Stream,
};
use tensorferry_core::transfer::GenericTransferManager;
use tensorferry_core::{
    Capabilities, DeviceId, DeviceInfo, DeviceKind, MemoryInfo, PlatformId, Registry, Result,
};

use self::context::{Card, Context};
use self::memory::{DeviceAllocator, PinnedAllocator};
pub use self::nvrtc::portable_ptx;
use self::stream::CudaStream;
use self::unified::UnifiedAllocator;

/// Registers the platform, its transfer manager and its allocators under [`PlatformId::CUDA`].
pub fn register(registry: &mut Registry) -> Result<()> {
    register_with(registry, CudaPlatform)
}

fn register_with(registry: &mut Registry, platform: impl Platform) -> Result<()> {
    let id = PlatformId::CUDA;
    registry.register_platform(platform)?;
    registry.register_transfer_manager(id, || GenericTransferManager)?;
    // SAFETY: all allocate in the context of the executor that they are made for.
    unsafe {
        registry.register_allocator(id, MemoryKind::Device, |_, e| {
            DeviceAllocator::new(context_of(&**e)?)
        })?;
        registry.register_allocator(id, MemoryKind::Unified, |_, e| {
            UnifiedAllocator::new(context_of(&**e)?)
        })?;
        registry.register_allocator(id, MemoryKind::Pinned, |_, e| {
            context_of(&**e).map(PinnedAllocator)
        })
    }
}

fn context_of(executor: &dyn Executor) -> Result<Arc<Context>> {
    Ok(executor.downcast::<CudaExecutor>()?.context.clone())
}

struct CudaPlatform;

impl Platform for CudaPlatform {
    fn id(&self) -> PlatformId {
        PlatformId::CUDA
    }

    fn devices(&self) -> BoxFuture<'_, Result<Vec<DeviceInfo>>> {
        Box::pin(async move { (0..Card::count()?).map(describe).collect() })
    }

    fn open(&self, ordinal: usize) -> BoxFuture<'_, Result<Arc<dyn Executor>>> {
        Box::pin(async move { CudaExecutor::open(Context::retain(Card::get(ordinal)?)?) })
    }
}

fn describe(ordinal: usize) -> Result<DeviceInfo> {
    let id = DeviceId::new(PlatformId::CUDA, ordinal);
    Ok(DeviceInfo::new(id, Card::get(ordinal)?.name()?, DeviceKind::Hardware))
}

struct CudaExecutor {
    context: Arc<Context>,
    tools: Arc<stream::Tools>,
}

impl CudaExecutor {
    fn open(context: Arc<Context>) -> Result<Arc<dyn Executor>> {
        Ok(Arc::new(Self { tools: Arc::new(stream::Tools::new(&context)?), context }))
    }
}

impl Executor for CudaExecutor {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.separate_streams = true;
        capabilities.checksum = true;
        capabilities.strided_copies = true;
        capabilities.addresses = true;
        capabilities.kernel_f16 = true;
        capabilities.kernel_f64 = true;
        capabilities.kernel_int64 = true;
        capabilities.kernel_subgroups = true;
        capabilities.packing = self.context.card.maps_host_memory();
        capabilities.fast_packing =
            capabilities.packing && !self.context.card.is_coherent_with_host();
        capabilities.shares_host_memory = self.context.card.is_integrated();
        capabilities
    }

    fn memory(&self) -> Option<MemoryInfo> {
        self.context.memory().ok()
    }

    fn create_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CudaStream::new(self.context.clone(), self.tools.clone(), 0)?))
    }

    fn create_copy_stream(&self) -> Result<Box<dyn Stream>> {
        // Packing kernels then need not wait until a user's kernel has started all of its blocks.
        Ok(Box::new(CudaStream::new(self.context.clone(), self.tools.clone(), -1)?))
    }

    fn compile(&self, source: &dyn KernelSource) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(program::CudaProgram::load(self.context.clone(), source.downcast()?)?))
    }

    fn records_graphs(&self) -> bool {
        api::launches_graphs()
    }

    fn record_graph(&self, steps: Vec<GraphStep>) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(graph::Graph::record(self.context.clone(), steps)?))
    }

    fn has_compiler(&self) -> bool {
        self.context.compiler().is_ok()
    }

    fn reaches(&self, peer: &dyn Executor) -> bool {
        // The driver finds the way: over NVLink or PCIe where it can, or through its own staging.
        peer.downcast::<Self>().is_ok()
    }
}
