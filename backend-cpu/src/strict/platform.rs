//! The card as a platform.

use std::sync::Arc;

use tensorferry_core::__private::Scheduler;
use tensorferry_core::backend::{
    Argument, BoxFuture, Executor, KernelSource, MemoryKind, Platform, Program, Stream,
};
use tensorferry_core::transfer::GenericTransferManager;
use tensorferry_core::{
    ByteSize, Capabilities, DeviceId, DeviceInfo, DeviceKind, Error, ErrorKind, MIB, MemoryInfo,
    PlatformId, Registry, Result,
};

use super::Request;
use super::allocator::StrictAllocator;
use super::stream::StrictStream;
use super::world::World;
use crate::Source;

/// WebGPU's defaults.
const MAX_BUFFER: u64 = 256 * MIB;
const MAX_BINDING: u64 = 128 * MIB;
const MAX_BINDINGS: usize = 8;
const MAX_WORKGROUPS: u32 = 65_535;

pub(super) fn register(world: &Arc<World>, registry: &mut Registry) -> Result<()> {
    registry.register_platform(StrictPlatform(world.clone()))?;
    registry.register_transfer_manager(PlatformId::CPU, || GenericTransferManager)?;
    let kinds = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Unified];
    for kind in kinds.into_iter().take(if world.options.is_like_wgpu { 1 } else { 3 }) {
        let make = move |_, executor: &Arc<dyn Executor>| {
            let StrictExecutor { world, losses } = executor.downcast()?;
            Ok(StrictAllocator { world: world.clone(), kind: Some(kind), losses: *losses })
        };
        // SAFETY: the card's streams find the host memory behind each of its regions.
        unsafe { registry.register_allocator(PlatformId::CPU, kind, make) }?;
    }
    Ok(())
}

struct StrictPlatform(Arc<World>);

impl Platform for StrictPlatform {
    fn id(&self) -> PlatformId {
        PlatformId::CPU
    }

    fn devices(&self) -> BoxFuture<'_, Result<Vec<DeviceInfo>>> {
        let name = format!("strict CPU, seed {}", self.0.options.seed);
        let device = DeviceInfo::new(DeviceId::new(PlatformId::CPU, 0), name, DeviceKind::Cpu);
        Box::pin(async { Ok(vec![device]) })
    }

    fn open(&self, _ordinal: usize) -> BoxFuture<'_, Result<Arc<dyn Executor>>> {
        let executor = StrictExecutor { world: self.0.clone(), losses: self.0.lock().losses };
        Box::pin(async { Ok(Arc::new(executor) as _) })
    }
}

struct StrictExecutor {
    world: Arc<World>,
    losses: u64,
}

impl Executor for StrictExecutor {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        let is_like_cuda = !self.world.options.is_like_wgpu;
        capabilities.checksum = true;
        capabilities.strided_copies = true;
        capabilities.separate_streams = is_like_cuda;
        capabilities.addresses = is_like_cuda;
        capabilities.packing = is_like_cuda;
        capabilities.fast_packing = is_like_cuda;
        capabilities.lends_whole_regions = !is_like_cuda;
        capabilities.max_allocation = if is_like_cuda { isize::MAX as u64 } else { MAX_BUFFER };
        capabilities
    }

    fn memory(&self) -> Option<MemoryInfo> {
        let heap = &self.world.lock().heap;
        let memory = MemoryInfo::new(heap.capacity.saturating_sub(heap.in_use), heap.capacity);
        self.world.options.tells_memory.then_some(memory)
    }

    fn create_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(StrictStream::new(self.world.clone(), self.losses)?))
    }

    fn compile(&self, source: &dyn KernelSource) -> Result<Arc<dyn Program>> {
        self.world.lock().admit_at_once(Request::Compile, self.losses)?;
        let source = source.downcast::<Source>()?.clone();
        let is_limited = self.world.options.is_like_wgpu;
        Ok(Arc::new(StrictProgram { source, is_limited }))
    }

    fn reaches(&self, peer: &dyn Executor) -> bool {
        let is_here = |peer: &Self| Arc::ptr_eq(&peer.world, &self.world);
        !self.world.options.is_like_wgpu && peer.downcast().is_ok_and(is_here)
    }

    fn scheduler(&self) -> Option<Arc<dyn Scheduler>> {
        Some(self.world.clone())
    }
}

pub(super) struct StrictProgram {
    pub source: Source,
    is_limited: bool,
}

impl Program for StrictProgram {
    fn check(&self, grid: [u32; 3], arguments: &[Argument]) -> Result<()> {
        let sizes = arguments.iter().filter_map(|argument| match argument {
            Argument::Tensor(tensor) => Some(tensor.size),
            _ => None,
        });
        let count = sizes.clone().count();
        let largest = sizes.max().unwrap_or(0);
        let excess = if !self.is_limited {
            return Ok(());
        } else if grid.iter().any(|&workgroups| workgroups > MAX_WORKGROUPS) {
            format!("a grid of {grid:?} is above the limit of {MAX_WORKGROUPS} a dimension")
        } else if count > MAX_BINDINGS {
            format!("{count} tensors are above the limit of {MAX_BINDINGS}")
        } else if largest > MAX_BINDING {
            format!(
                "{} are above the binding limit of {}",
                ByteSize(largest),
                ByteSize(MAX_BINDING)
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, excess))
    }
}
