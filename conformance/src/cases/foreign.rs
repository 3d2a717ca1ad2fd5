use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tensorferry_core::backend::{
    Allocator, AllocatorAdapter, ApplicationAllocator, MemoryKind, Region,
};
use tensorferry_core::{DType, Device, Error, ErrorKind, MIB, Options, Result};

use crate::Subject;
use crate::check::*;

cases![
    adopted_memory_is_freed_once_after_its_last_use,
    memory_that_is_too_small_is_refused_and_freed,
    an_applications_allocator_serves_the_device,
];

/// Memory that the device's pool knows nothing of.
fn allocate_elsewhere(subject: &Subject, device: &Device, size: u64) -> Result<Region> {
    subject.registry.allocator(device.id(), MemoryKind::Device, device.executor())?.allocate(size)
}

async fn adopted_memory_is_freed_once_after_its_last_use(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(MIB).await?;
    let (freed, on_free) = async_channel::unbounded();
    let region =
        allocate_elsewhere(subject, &device, 2 * MIB)?.with_deleter(move || _ = freed.try_send(()));
    // SAFETY: the memory is this device's, and nothing else has it.
    let tensor = unsafe { device.adopt(region, DType::U32, [1001]) }?;
    ensure_eq!(
        (tensor.byte_len(), tensor.allocated_size(), tensor.allocator_name()),
        (4004, 2 * MIB, "foreign")
    );
    let mut tensor = tensor.try_into_mut().map_err(|_| failure("it has one handle"))?;
    let bytes = noise(4004, 1);
    tensor.write_bytes(0, &bytes).await?;
    let tensor = tensor.freeze();
    device.zeros(DType::U8, [MIB]).await?;
    holds(&tensor, &bytes).await?;
    same_bytes(tensor.swap_out().await?.as_bytes(), &bytes)?;
    ensure!(tensor.is_on_device() && on_free.is_empty());

    let copy = slow_copy(subject, &tensor, &device.stream()).await?;
    drop(tensor);
    on_free.recv().await.map_err(|_| failure("the deleter was dropped without being run"))?;
    ensure!(futures_lite::future::poll_once(copy.ready()).await.is_some());
    ensure!(on_free.recv().await.is_err());
    holds(&copy, &bytes).await
}

async fn memory_that_is_too_small_is_refused_and_freed(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let frees = Arc::new(AtomicU64::new(0));
    let counter = frees.clone();
    let region = allocate_elsewhere(subject, &device, 4096)?
        .with_deleter(move || _ = counter.fetch_add(1, SeqCst));
    // SAFETY: the memory is this device's, and nothing else has it.
    let adopted = unsafe { device.adopt(region, DType::U8, [4097]) };
    refused(adopted, ErrorKind::OutOfBounds, &["4100 bytes", "4096 bytes"])?;
    ensure_eq!(frees.load(SeqCst), 1);
    Ok(())
}

#[derive(Default)]
struct Ledger {
    live: AtomicU64,
    retries: AtomicU64,
}

/// Holds at most 3 MiB, and gives more than 1 MiB only on a retry.
struct Stingy {
    platform: Arc<dyn Allocator>,
    ordinal: usize,
    ledger: Arc<Ledger>,
}

// SAFETY: the regions are those of the platform's own allocator for this device.
unsafe impl ApplicationAllocator for Stingy {
    fn name(&self) -> &str {
        "stingy"
    }

    fn allocate(&self, ordinal: usize, size: u64, retry_on_failure: bool) -> Result<Region> {
        let ledger = self.ledger.clone();
        let limit = if retry_on_failure { 3 * MIB } else { MIB };
        ledger.retries.fetch_add(retry_on_failure.into(), SeqCst);
        if ordinal != self.ordinal || ledger.live.load(SeqCst) + size > limit {
            return Err(Error::new(ErrorKind::OutOfMemory, "stingy has no more"));
        }
        let region = self.platform.allocate(size)?;
        ledger.live.fetch_add(size, SeqCst);
        Ok(region.with_deleter(move || _ = ledger.live.fetch_sub(size, SeqCst)))
    }
}

async fn an_applications_allocator_serves_the_device(subject: &Subject) -> Verdict {
    let id = subject.device().id();
    let ledger = Arc::new(Ledger::default());
    let mut registry = subject.registry.clone();
    let original = subject.registry.clone();
    let shared = ledger.clone();
    registry.unregister_allocator(id.platform(), MemoryKind::Device);
    // SAFETY: the adapter hands out the regions of the allocator that it replaces.
    unsafe {
        registry.register_allocator(id.platform(), MemoryKind::Device, move |device, executor| {
            let platform = original.allocator(device, MemoryKind::Device, executor)?;
            let allocator = Stingy { platform, ordinal: id.ordinal(), ledger: shared.clone() };
            Ok(AllocatorAdapter::new(Arc::new(allocator), device.ordinal()))
        })
    }?;
    let device = registry.open(Options::new().device(id)).await?;
    let first = filled(&device, (MIB / 4) as u32, 7).await?;
    ensure_eq!((first.allocator_name(), ledger.retries.load(SeqCst)), ("stingy", 0));
    let copy = slow_copy(subject, &first, &device.stream()).await?;
    drop(first);
    let tensors = many_noisy(&device, 5, MIB).await?;
    ensure!(ledger.retries.load(SeqCst) > 0 && device.stats().evictions > 0, device.stats());
    all_are(&copy, 7).await?;
    for (tensor, bytes) in &tensors {
        holds(tensor, bytes).await?;
    }
    refused(
        device.zeros(DType::U8, [4 * MIB]).await,
        ErrorKind::OutOfMemory,
        &["stingy has no more"],
    )?;
    drop((tensors, copy));
    device.trim().await?;
    ensure_eq!(ledger.live.load(SeqCst), 0);
    Ok(())
}
