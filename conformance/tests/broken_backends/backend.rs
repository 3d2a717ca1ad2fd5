//! The CPU backend, with one bug put in front of it.
//!
//! The bugs break the traits' contracts, but touch only memory that their queued work keeps alive.

#![expect(clippy::undocumented_unsafe_blocks, reason = "it is wrong on purpose")]

use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use tensorferry_backend_cpu as cpu;
use tensorferry_core::__private::{Preparation, Routine, pack};
use tensorferry_core::backend::{
    Allocator, Argument, BoxFuture, Event, Executor, HostAllocator, KernelSource, MemoryKind,
    Piece, Platform, Program, Region, Signal, Span, Stream,
};
use tensorferry_core::transfer::TransferManager;
use tensorferry_core::{
    Capabilities, DeviceInfo, Error, ErrorKind, Kernel, MIB, MemoryInfo, PlatformId, Registry,
    Result,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    SkipsWaits,
    FinishesEarly,
    NeverFinishes,
    LaunchesLate,
    SwallowsKernelErrors,
    SwallowsCompileErrors,
    DropsUploadTail,
    DropsDownloadTail,
    ReversesWordsBothWays,
    WrapsOffsets,
    ScatterLosesPiece,
    GatherLosesPiece,
    CopiesWholeWords,
    AlignsCopySource,
    SkipsZeroing,
    SumsPadding,
    SkipsPeerCopies,
    SkipsUnpacking,
    SwapsScalars,
    OverlapsRegions,
    MisalignsRegions,
    LeavesUnifiedDirty,
    WritesTablesBigEndian,
    OverstatesFreeMemory,
}

struct Broken<T>(T, Option<Bug>);

impl<T> Broken<T> {
    fn has(&self, bug: Bug) -> bool {
        self.1 == Some(bug)
    }
}

pub fn registry(bug: Option<Bug>) -> Registry {
    let id = PlatformId::CPU;
    let mut plain = Registry::new();
    let mut registry = Registry::new();
    cpu::register(&mut plain).unwrap();
    registry.register_platform(Broken(plain.platform(id).unwrap().clone(), bug)).unwrap();
    registry.register_transfer_manager(id, move || Broken((), bug)).unwrap();
    for kind in [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Unified] {
        let make = move |_, _: &_| Ok(Broken((kind, OnceLock::new()), bug));
        unsafe { registry.register_allocator(id, kind, make) }.unwrap();
    }
    registry
}

pub fn kernels() -> Vec<Kernel> {
    cpu::test_kernels().into_iter().chain([Kernel::new("broken").with(DoesNotCompile)]).collect()
}

struct DoesNotCompile;

impl KernelSource for DoesNotCompile {
    fn platform(&self) -> PlatformId {
        PlatformId::CPU
    }
}

impl Platform for Broken<Arc<dyn Platform>> {
    fn id(&self) -> PlatformId {
        self.0.id()
    }

    fn devices(&self) -> BoxFuture<'_, Result<Vec<DeviceInfo>>> {
        self.0.devices()
    }

    fn open(&self, ordinal: usize) -> BoxFuture<'_, Result<Arc<dyn Executor>>> {
        Box::pin(async move { Ok(Arc::new(Broken(self.0.open(ordinal).await?, self.1)) as _) })
    }
}

impl TransferManager for Broken<()> {
    fn encode_address(&self, address: u64) -> [u8; 8] {
        if self.has(Bug::WritesTablesBigEndian) {
            address.to_be_bytes()
        } else {
            address.to_le_bytes()
        }
    }
}

impl Executor for Broken<Arc<dyn Executor>> {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn memory(&self) -> Option<MemoryInfo> {
        let MemoryInfo { free, total, .. } = self.0.memory()?;
        Some(MemoryInfo::new(
            if self.has(Bug::OverstatesFreeMemory) { 2 * total } else { free },
            total,
        ))
    }

    fn create_stream(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(Broken(Queue { inner: self.0.create_stream()?, late: None }, self.1)))
    }

    fn has_compiler(&self) -> bool {
        true
    }

    fn compile(&self, source: &dyn KernelSource) -> Result<Arc<dyn Program>> {
        match source.downcast::<DoesNotCompile>() {
            Ok(_) if self.has(Bug::SwallowsCompileErrors) => {
                self.0.compile(&cpu::Source::new(|_| Ok(())))
            }
            Ok(_) => Err(Error::new(ErrorKind::Compile, "no_such_name is not defined")),
            Err(_) => self.0.compile(source),
        }
    }

    fn reaches(&self, peer: &dyn Executor) -> bool {
        peer.downcast::<Self>().is_ok()
    }
}

unsafe impl Allocator for Broken<(MemoryKind, OnceLock<Region>)> {
    fn name(&self) -> &str {
        "broken"
    }

    fn allocate(&self, size: u64) -> Result<Region> {
        let (fresh, (kind, shared)) = (|size| HostAllocator::new("broken").allocate(size), &self.0);
        let span = match (self.1, kind) {
            (Some(Bug::OverlapsRegions), MemoryKind::Device) => {
                shared.get_or_init(|| fresh(64 * MIB).unwrap()).span().part(0, size)
            }
            (Some(Bug::MisalignsRegions), MemoryKind::Device) => {
                fresh(size + 64)?.span().part(64, size)
            }
            _ => fresh(size)?.span(),
        };
        if self.has(Bug::LeavesUnifiedDirty) {
            unsafe { span.host_bytes_mut() }.fill(1);
        }
        Ok(unsafe {
            Region::on_host(NonNull::new(span.host_pointer().unwrap()).unwrap(), size, span)
        })
    }
}

type Launch = (Arc<dyn Program>, [u32; 3], Vec<Argument>);

struct Queue {
    inner: Box<dyn Stream>,
    /// A launch that is queued only after the next event.
    late: Option<Launch>,
}

impl Broken<Queue> {
    unsafe fn cross(&mut self, src: &Span, dst: &Span, drops_tail: Bug) -> Result<()> {
        let size = if self.has(drops_tail) && src.size() > 4 { src.size() - 4 } else { src.size() };
        if !self.has(Bug::ReversesWordsBothWays) {
            return unsafe { self.0.inner.copy_on_device(&src.part(0, size), &dst.part(0, size)) };
        }
        self.0.inner.signal().block();
        let words = unsafe { dst.host_bytes_mut() };
        words.copy_from_slice(unsafe { src.host_bytes() });
        words.chunks_mut(4).for_each(<[u8]>::reverse);
        Ok(())
    }
}

/// The span with another start and size in its region, as far as that reaches.
fn moved(span: &Span, offset: u64, size: u64) -> Span {
    span.region().span().part(offset, size.min(span.region().size() - offset))
}

unsafe impl Stream for Broken<Queue> {
    unsafe fn copy_to_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let offset = if self.has(Bug::WrapsOffsets) { dst.offset() % MIB } else { dst.offset() };
        unsafe { self.cross(src, &moved(dst, offset, dst.size()), Bug::DropsUploadTail) }
    }

    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()> {
        unsafe { self.cross(src, dst, Bug::DropsDownloadTail) }
    }

    unsafe fn scatter(&mut self, pieces: &[Piece]) -> Result<()> {
        let mut kept =
            pieces.iter().skip(usize::from(self.has(Bug::ScatterLosesPiece) && pieces.len() > 2));
        kept.try_for_each(|piece| unsafe { self.copy_to_device(&piece.host, &piece.device) })
    }

    unsafe fn gather(&mut self, pieces: &[Piece]) -> Result<()> {
        let mut kept =
            pieces.iter().skip(usize::from(self.has(Bug::GatherLosesPiece) && pieces.len() > 2));
        kept.try_for_each(|piece| unsafe { self.copy_to_host(&piece.device, &piece.host) })
    }

    unsafe fn copy_on_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let size = if self.has(Bug::CopiesWholeWords) {
            src.size().next_multiple_of(4)
        } else {
            src.size()
        };
        let start = if self.has(Bug::AlignsCopySource) { src.offset() & !3 } else { src.offset() };
        unsafe {
            self.0.inner.copy_on_device(&moved(src, start, size), &moved(dst, dst.offset(), size))
        }
    }

    unsafe fn zero(&mut self, dst: &Span) -> Result<()> {
        if self.has(Bug::SkipsZeroing) { Ok(()) } else { unsafe { self.0.inner.zero(dst) } }
    }

    unsafe fn checksum(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let size =
            if self.has(Bug::SumsPadding) { src.size().next_multiple_of(4) } else { src.size() };
        unsafe { self.0.inner.checksum(&moved(src, src.offset(), size), dst) }
    }

    unsafe fn launch(
        &mut self,
        program: &Arc<dyn Program>,
        grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        let mut arguments = arguments.to_vec();
        if let [.., first @ Argument::Scalar(_), second] = &mut arguments[..]
            && self.has(Bug::SwapsScalars)
        {
            std::mem::swap(first, second);
        }
        if self.has(Bug::LaunchesLate) {
            let Some(earlier) = self.0.late.replace((program.clone(), grid, arguments)) else {
                return Ok(());
            };
            return unsafe { self.0.inner.launch(&earlier.0, earlier.1, &earlier.2) };
        }
        unsafe { self.0.inner.launch(program, grid, &arguments) }
    }

    unsafe fn copy_from_peer(&mut self, _: &dyn Executor, src: &Span, dst: &Span) -> Result<()> {
        if self.has(Bug::SkipsPeerCopies) {
            Ok(())
        } else {
            unsafe { self.0.inner.copy_on_device(src, dst) }
        }
    }

    fn preparation(&mut self, routine: Routine<'_>) -> Option<Preparation> {
        self.0.inner.preparation(routine)
    }

    unsafe fn run_codec(&mut self, job: &pack::Job) -> Result<()> {
        match job.step {
            pack::Step::Unpack { .. } if self.has(Bug::SkipsUnpacking) => Ok(()),
            _ => unsafe { self.0.inner.run_codec(job) },
        }
    }

    fn wait(&mut self, event: &Arc<dyn Event>) -> Result<()> {
        if self.has(Bug::SkipsWaits) { Ok(()) } else { self.0.inner.wait(event) }
    }

    fn signal(&mut self) -> Arc<dyn Event> {
        let event = self.0.inner.signal();
        match self.1 {
            Some(Bug::FinishesEarly) => Arc::new(Signal::finished(Ok(()))),
            Some(Bug::NeverFinishes) => Arc::new(Signal::default()),
            Some(Bug::SwallowsKernelErrors) => Arc::new(AlwaysFine(event)),
            _ => event,
        }
    }
}

struct AlwaysFine(Arc<dyn Event>);

impl Event for AlwaysFine {
    fn status(&self) -> Poll<Result<()>> {
        self.0.status().map(|_| Ok(()))
    }

    fn block(&self) {
        self.0.block();
    }
}
