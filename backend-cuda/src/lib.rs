//! The CUDA backend of tensorferry.
//!
//! It needs no toolkit to build, and a CUDA 12 or later driver to run. The driver is looked for when
//! the platform is first asked for its devices, and its absence is an ordinary error.

mod checksum;
mod context;
mod driver;
mod mapping;
mod memory;
mod stream;

use std::any::Any;
use std::sync::Arc;

use tensorferry_core::backend::{BoxFuture, Executor, MemoryKind, Platform, Stream};
use tensorferry_core::transfer::GenericTransferManager;
use tensorferry_core::{
    Capabilities, DeviceId, DeviceInfo, DeviceKind, Error, ErrorKind, MemoryInfo, PlatformId,
    Registry, Result,
};

use crate::context::{Card, Context};
use crate::memory::{DeviceAllocator, PinnedAllocator};

/// Registers the platform, its transfer manager and its allocators under [`PlatformId::CUDA`].
pub fn register(registry: &mut Registry) -> Result<()> {
    let id = PlatformId::CUDA;
    registry.register_platform(CudaPlatform)?;
    registry.register_transfer_manager(id, || GenericTransferManager)?;
    // SAFETY: both allocate in the context of the executor that they are made for.
    unsafe {
        registry
            .register_allocator(id, MemoryKind::Device, |e| DeviceAllocator::new(context_of(e)?))?;
        registry.register_allocator(id, MemoryKind::Pinned, |e| context_of(e).map(PinnedAllocator))
    }
}

fn context_of(executor: &Arc<dyn Executor>) -> Result<Arc<Context>> {
    let executor = (&**executor as &dyn Any).downcast_ref::<CudaExecutor>();
    let foreign = || Error::new(ErrorKind::InvalidInput, "a CUDA allocator needs a CUDA device");
    Ok(executor.ok_or_else(foreign)?.context.clone())
}

struct CudaPlatform;

impl Platform for CudaPlatform {
    fn id(&self) -> PlatformId {
        PlatformId::CUDA
    }

    fn devices(&self) -> BoxFuture<'_, Result<Vec<DeviceInfo>>> {
        let describe = |ordinal| {
            let id = DeviceId::new(PlatformId::CUDA, ordinal);
            Ok(DeviceInfo::new(id, Card::get(ordinal)?.name()?, DeviceKind::Hardware))
        };
        Box::pin(async move { (0..Card::count()?).map(describe).collect() })
    }

    fn open(&self, ordinal: usize) -> BoxFuture<'_, Result<Arc<dyn Executor>>> {
        Box::pin(async move {
            let context = Context::retain(Card::get(ordinal)?)?;
            let checksum = Arc::new(checksum::Checksum::new(context.clone())?);
            Ok(Arc::new(CudaExecutor { context, checksum }) as _)
        })
    }
}

struct CudaExecutor {
    context: Arc<Context>,
    checksum: Arc<checksum::Checksum>,
}

impl Executor for CudaExecutor {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.separate_streams = true;
        capabilities.checksum = true;
        capabilities.shares_host_memory = self.context.card.is_integrated();
        capabilities
    }

    fn memory(&self) -> Option<MemoryInfo> {
        self.context.memory().ok()
    }

    fn create_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(stream::CudaStream::new(self.context.clone(), self.checksum.clone())?))
    }
}
