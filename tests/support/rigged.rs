//! The CPU backend with levers: hold an operation back, or make it fail.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use tensorferry::backend::{
    Allocator, Argument, BoxFuture, Event, Executor, HostAllocator, KernelSource, MemoryKind,
    Platform, Program, Region, Signal, Span, Stream,
};
use tensorferry::transfer::{GenericTransferManager, TransferManager};
use tensorferry::{
    Capabilities, Device, DeviceInfo, Error, ErrorKind, Options, PlatformId, Registry, Result,
};
use tensorferry_core::__private::{Preparation, Routine};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    ToDevice,
    ToHost,
    OnDevice,
    Checksum,
    Launch,
    Codec,
    Pin,
}

enum Lever {
    Hold(Arc<Signal>),
    Refuse(ErrorKind),
    FailLater(ErrorKind),
}

#[derive(Default)]
struct Levers {
    /// For each call: how many go through first, and what happens to the next.
    set: Mutex<HashMap<Call, (u32, Lever)>>,
    free_memory: AtomicU64,
    packs_fast: bool,
}

impl Levers {
    fn pull(&self, call: Call) -> Option<Lever> {
        let mut set = self.set.lock().unwrap();
        match set.remove(&call)? {
            (0, Lever::Refuse(kind)) if call == Call::Pin => {
                set.insert(call, (0, Lever::Refuse(kind)));
                Some(Lever::Refuse(kind))
            }
            (0, lever) => Some(lever),
            (skip, lever) => set.insert(call, (skip - 1, lever)).map(|(_, lever)| lever),
        }
    }
}

fn injected(kind: ErrorKind) -> Error {
    Error::new(kind, "injected fault")
}

pub struct Rig {
    pub device: Device,
    levers: Arc<Levers>,
}

/// Holds a stream until it is dropped.
pub struct Gate(Arc<Signal>);

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.finish(Ok(()));
    }
}

impl Rig {
    pub fn new(options: Options) -> Self {
        Self::with_card_of(u64::MAX, options)
    }

    /// A device that does not tell its memory, and has only `bytes` of it.
    pub fn with_card_of(bytes: u64, options: Options) -> Self {
        Self::with_manager(bytes, || GenericTransferManager, options)
    }

    pub fn with_manager<M: TransferManager>(
        bytes: u64,
        manager: fn() -> M,
        options: Options,
    ) -> Self {
        Self::open(Levers { free_memory: bytes.into(), ..Levers::default() }, manager, options)
    }

    /// A device on which `Pack::Auto` packs.
    pub fn with_fast_packing(options: Options) -> Self {
        let levers = Levers { free_memory: u64::MAX.into(), packs_fast: true, ..Levers::default() };
        Self::open(levers, || GenericTransferManager, options)
    }

    fn open<M: TransferManager>(levers: Levers, manager: fn() -> M, options: Options) -> Self {
        let levers = Arc::new(levers);
        let id = PlatformId::CPU;
        let mut registry = Registry::new();
        let cpu = tensorferry::registry().platform(id).unwrap().clone();
        registry.register_platform(Rigged(cpu, levers.clone())).unwrap();
        registry.register_transfer_manager(id, manager).unwrap();
        for kind in [MemoryKind::Device, MemoryKind::Pinned] {
            let levers = levers.clone();
            // SAFETY: the CPU's streams use any host memory.
            unsafe {
                registry.register_allocator(id, kind, move |_, _| Ok(Rigged(kind, levers.clone())))
            }
            .unwrap();
        }
        Self { device: registry.open(options).wait().unwrap(), levers }
    }

    /// The next such call, and its stream, wait for the gate.
    pub fn hold(&self, call: Call) -> Gate {
        let signal = Arc::new(Signal::default());
        self.set(call, 0, Lever::Hold(signal.clone()));
        Gate(signal)
    }

    /// After `skip` such calls, one returns an error. Pinning fails from then on.
    pub fn refuse(&self, call: Call, skip: u32, kind: ErrorKind) {
        self.set(call, skip, Lever::Refuse(kind));
    }

    /// After `skip` such calls, one is accepted, does nothing, and fails its event.
    pub fn fail_later(&self, call: Call, skip: u32, kind: ErrorKind) {
        self.set(call, skip, Lever::FailLater(kind));
    }

    /// Another program takes this much of the card, or gives it back.
    pub fn take_from_card(&self, bytes: i64) {
        self.levers.free_memory.fetch_sub(bytes as u64, Ordering::Relaxed);
    }

    pub fn free_on_card(&self) -> u64 {
        self.levers.free_memory.load(Ordering::Relaxed)
    }

    fn set(&self, call: Call, skip: u32, lever: Lever) {
        self.levers.set.lock().unwrap().insert(call, (skip, lever));
    }
}

struct Rigged<T>(T, Arc<Levers>);

impl Platform for Rigged<Arc<dyn Platform>> {
    fn id(&self) -> PlatformId {
        self.0.id()
    }

    fn devices(&self) -> BoxFuture<'_, Result<Vec<DeviceInfo>>> {
        self.0.devices()
    }

    fn open(&self, ordinal: usize) -> BoxFuture<'_, Result<Arc<dyn Executor>>> {
        Box::pin(
            async move { Ok(Arc::new(Rigged(self.0.open(ordinal).await?, self.1.clone())) as _) },
        )
    }
}

impl Executor for Rigged<Arc<dyn Executor>> {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.0.capabilities();
        capabilities.fast_packing = self.1.packs_fast;
        capabilities
    }

    fn compile(&self, source: &dyn KernelSource) -> Result<Arc<dyn Program>> {
        self.0.compile(source)
    }

    fn create_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(RiggedStream {
            inner: self.0.create_stream()?,
            levers: self.1.clone(),
            failure: None,
        }))
    }
}

/// Gives its bytes back to the card when it is dropped.
struct Taken(Span, Arc<Levers>);

impl Drop for Taken {
    fn drop(&mut self) {
        self.1.free_memory.fetch_add(self.0.size(), Ordering::Relaxed);
    }
}

// SAFETY: the regions are `HostAllocator`'s.
unsafe impl Allocator for Rigged<MemoryKind> {
    fn name(&self) -> &str {
        "rigged"
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        let region = HostAllocator::new("rigged").allocate(size)?;
        if self.0 == MemoryKind::Pinned {
            return self
                .1
                .pull(Call::Pin)
                .map_or(Ok(region), |_| Err(injected(ErrorKind::OutOfMemory)));
        }
        let taken = self
            .1
            .free_memory
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |free| free.checked_sub(size));
        taken.map_err(|_| Error::new(ErrorKind::OutOfMemory, "the card is full"))?;
        let start = std::ptr::NonNull::new(region.span().host_pointer().unwrap()).unwrap();
        // SAFETY: the owner keeps the region that `start` points into.
        Ok(unsafe { Region::on_host(start, size, Taken(region.span(), self.1.clone())) })
    }
}

struct RiggedStream {
    inner: Box<dyn Stream>,
    levers: Arc<Levers>,
    failure: Option<Error>,
}

impl RiggedStream {
    fn run(
        &mut self,
        call: Call,
        operation: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Result<()> {
        match self.levers.pull(call) {
            Some(Lever::Hold(gate)) => self.inner.wait(&(gate as _))?,
            Some(Lever::Refuse(kind)) => return Err(injected(kind)),
            Some(Lever::FailLater(kind)) => {
                self.failure = Some(injected(kind));
                return Ok(());
            }
            None => {}
        }
        operation(&mut *self.inner)
    }
}

// SAFETY: every call goes to the CPU's stream under the same contract, or does nothing.
#[expect(clippy::undocumented_unsafe_blocks, reason = "the line above covers each")]
unsafe impl Stream for RiggedStream {
    unsafe fn copy_to_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        self.run(Call::ToDevice, |stream| unsafe { stream.copy_to_device(src, dst) })
    }

    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()> {
        self.run(Call::ToHost, |stream| unsafe { stream.copy_to_host(src, dst) })
    }

    unsafe fn copy_on_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        self.run(Call::OnDevice, |stream| unsafe { stream.copy_on_device(src, dst) })
    }

    unsafe fn zero(&mut self, dst: &Span) -> Result<()> {
        unsafe { self.inner.zero(dst) }
    }

    unsafe fn checksum(&mut self, src: &Span, dst: &Span) -> Result<()> {
        self.run(Call::Checksum, |stream| unsafe { stream.checksum(src, dst) })
    }

    unsafe fn launch(
        &mut self,
        program: &Arc<dyn Program>,
        grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        self.run(Call::Launch, |stream| unsafe { stream.launch(program, grid, arguments) })
    }

    fn preparation(&mut self, routine: Routine<'_>) -> Option<Preparation> {
        self.inner.preparation(routine)
    }

    unsafe fn run_codec(&mut self, job: &tensorferry_core::__private::pack::Job) -> Result<()> {
        self.run(Call::Codec, |stream| unsafe { stream.run_codec(job) })
    }

    fn wait(&mut self, event: &Arc<dyn Event>) -> Result<()> {
        self.inner.wait(event)
    }

    fn signal(&mut self) -> Arc<dyn Event> {
        Arc::new(RiggedEvent(self.inner.signal(), self.failure.take()))
    }
}

/// It wakes nobody, as a driver's event does not, so the library's watcher threads are exercised.
struct RiggedEvent(Arc<dyn Event>, Option<Error>);

impl Event for RiggedEvent {
    fn status(&self) -> Poll<Result<()>> {
        self.0.status().map(|outcome| self.1.clone().map_or(outcome, Err))
    }

    fn block(&self) {
        self.0.block();
    }
}
