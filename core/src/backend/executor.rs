use std::any::Any;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::simulation::Scheduler;
use super::{Advice, Argument, Instant, KernelSource, Program, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::portable::{MaybeSend, MaybeSync};
use crate::strided::StridedCopy;

/// Copies between host and device have offsets and lengths that are multiples of this.
pub const COPY_ALIGNMENT: u64 = 4;

fn unsupported(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("this device {what}"))
}

/// How one device differs from others. A backend starts from `default()` and sets what it has.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Streams run side by side. Without this the device has one stream, for everything.
    pub separate_streams: bool,
    /// Checksums are computed on the device. Without this the bytes are downloaded for it.
    pub checksum: bool,
    /// Slices, permutations, gathers and casts run on the device. Without this, short runs and casts go
    /// through the host.
    pub strided_copies: bool,
    /// Device memory has addresses that kernels can follow, so they can take whole tuples.
    pub addresses: bool,
    /// A tensor can [keep its address](crate::Tensor::keep_address) while it is off the device. A
    /// backend need not set this: it follows from its allocator.
    pub stable_addresses: bool,
    /// Kernels can compute with 16-bit floats.
    pub kernel_f16: bool,
    /// Kernels can compute with 64-bit floats.
    pub kernel_f64: bool,
    /// Kernels can compute with 64-bit integers.
    pub kernel_int64: bool,
    /// Kernels have subgroup operations, which CUDA calls warp operations.
    pub kernel_subgroups: bool,
    /// There is unified memory. A backend need not set this: it follows from its allocators.
    pub unified_memory: bool,
    /// Host memory can be pinned. A backend need not set this: it follows from its allocators.
    pub pinned_memory: bool,
    /// Device memory is pooled. A backend need not set this: it follows from its allocator, and from
    /// [`Options::pooling`](crate::Options::pooling).
    pub pooling: bool,
    /// Swapped tensors can cross the link packed. The format is private, so only the built-in
    /// backends have this.
    pub packing: bool,
    /// Packing outruns the link, so [`Pack::Auto`](crate::Pack::Auto) uses it.
    pub fast_packing: bool,
    /// A tensor that is [lent](crate::Loan) gets a region of its own, since the API tracks access by
    /// the buffer.
    pub lends_whole_regions: bool,
    /// Device memory is the host's memory.
    pub shares_host_memory: bool,
    /// The largest single piece of device memory, in bytes.
    pub max_allocation: u64,
}

impl Default for Capabilities {
    fn default() -> Self {
        Self {
            separate_streams: false,
            checksum: false,
            strided_copies: false,
            addresses: false,
            stable_addresses: false,
            kernel_f16: false,
            kernel_f64: false,
            kernel_int64: false,
            kernel_subgroups: false,
            unified_memory: false,
            pinned_memory: false,
            pooling: false,
            packing: false,
            fast_packing: false,
            lends_whole_regions: false,
            shares_host_memory: false,
            max_allocation: u64::MAX,
        }
    }
}

/// A device's memory as its driver sees it, with all programs' use counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// Bytes that nobody uses.
    pub free: u64,
    /// Bytes in all.
    pub total: u64,
}

impl MemoryInfo {
    /// Records the two figures.
    pub fn new(free: u64, total: u64) -> Self {
        Self { free, total }
    }
}

/// One of the copies of a [`Stream::scatter`] or a [`Stream::gather`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Piece {
    /// Its bytes on the host.
    pub host: Span,
    /// As many on the device.
    pub device: Span,
}

impl Piece {
    /// Both spans' offsets and sizes are multiples of this.
    pub const ALIGNMENT: u64 = 16;
}

/// A program, and its grid.
pub type GraphStep = (Arc<dyn Program>, [u32; 3]);

/// An open device.
pub trait Executor: Any + MaybeSend + MaybeSync {
    /// What the device can do. The answer never changes.
    fn capabilities(&self) -> Capabilities;

    /// The driver's own figures, where it gives any.
    fn memory(&self) -> Option<MemoryInfo> {
        None
    }

    /// Makes a stream. Without [`Capabilities::separate_streams`] this is called once.
    fn create_stream(&self) -> Result<Box<dyn Stream>>;

    /// Makes a stream for copies to or from the host, whose work should go ahead of kernels.
    fn create_copy_stream(&self) -> Result<Box<dyn Stream>> {
        self.create_stream()
    }

    /// Compiles a source that names this platform. Return the compiler's message as a
    /// [`Compile`](ErrorKind::Compile) error.
    fn compile(&self, source: &dyn KernelSource) -> Result<Arc<dyn Program>> {
        let _ = source;
        Err(unsupported("runs no kernels"))
    }

    /// Whether kernels can be compiled from text here. Finding out may load the compiler.
    fn has_compiler(&self) -> bool {
        false
    }

    /// Whether [`Stream::copy_from_peer`] can read the memory of another open device.
    fn reaches(&self, peer: &dyn Executor) -> bool {
        let _ = peer;
        false
    }

    /// Whether [`record_graph`](Self::record_graph) is worth calling. Only the loss of the device may then
    /// fail a kernel, since the failure of a graph reaches the outputs of all its steps.
    #[doc(hidden)]
    fn records_graphs(&self) -> bool {
        false
    }

    /// A program that runs the steps in order. It is launched with the arguments of them all, on one stream.
    #[doc(hidden)]
    fn record_graph(&self, steps: Vec<GraphStep>) -> Result<Arc<dyn Program>> {
        let _ = steps;
        Err(unsupported("records no graphs"))
    }

    #[doc(hidden)]
    fn scheduler(&self) -> Option<Arc<dyn Scheduler>> {
        None
    }
}

/// A queue of device operations that run in order.
///
/// The `unsafe` methods queue one operation and return without waiting for it. Their caller
/// guarantees that:
///
/// - device spans come from this device's allocators, and host spans from its pinned allocator or
///   from a [`HostAllocator`](super::HostAllocator);
/// - no span is empty, and the two spans of a copy are equally long and do not overlap;
/// - the memory stays mapped, and nothing accesses it in conflict, until the next
///   [`signal`](Self::signal) is done.
///
/// # Safety
///
/// An implementation touches no byte outside the spans it is given, unless a method says so. It
/// touches none after the event that follows the operation is done, even if that is an error. A
/// call that returns an error has changed no tensor.
pub unsafe trait Stream: Any + MaybeSend {
    /// Copies from the host. Both spans are aligned to [`COPY_ALIGNMENT`].
    ///
    /// # Safety
    ///
    /// See the trait. Also, `src` already holds its bytes, so they may be read during the call.
    unsafe fn copy_to_device(&mut self, src: &Span, dst: &Span) -> Result<()>;

    /// Copies to the host. Both spans are aligned to [`COPY_ALIGNMENT`].
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()>;

    /// Copies many pieces from the host, in any order. An error may leave some of them copied.
    ///
    /// # Safety
    ///
    /// As for [`copy_to_device`](Self::copy_to_device), for each piece.
    unsafe fn scatter(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the same contract.
        pieces
            .iter()
            .try_for_each(|piece| unsafe { self.copy_to_device(&piece.host, &piece.device) })
    }

    /// Copies many pieces to the host, in any order.
    ///
    /// # Safety
    ///
    /// As for [`copy_to_host`](Self::copy_to_host), for each piece.
    unsafe fn gather(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the same contract.
        pieces.iter().try_for_each(|piece| unsafe { self.copy_to_host(&piece.device, &piece.host) })
    }

    /// Copies between two tensors, which may share a region. Offsets and lengths are any.
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn copy_on_device(&mut self, src: &Span, dst: &Span) -> Result<()>;

    /// Copies elements between two tensors, which may share a region, and casts them if `copy` says
    /// so. The other bytes of `dst` keep their values. An error may leave some elements copied.
    ///
    /// Only called with [`Capabilities::strided_copies`]. The default, for a stream that wraps another,
    /// makes a plain copy of each run of bytes, and cannot cast.
    ///
    /// # Safety
    ///
    /// See the trait. Also, the elements lie within the spans, which need not be equally long.
    unsafe fn copy_strided(&mut self, src: &Span, dst: &Span, copy: &StridedCopy) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { copy_runs(self, src, dst, copy) }
    }

    /// Fills with zeros. The span is aligned to [`COPY_ALIGNMENT`].
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn zero(&mut self, dst: &Span) -> Result<()>;

    /// Writes the CRC-32C of `src`, little-endian, to the 4 host bytes of `dst`. `src` starts at a
    /// multiple of 16, and may be read up to the next one.
    ///
    /// Only called with [`Capabilities::checksum`].
    ///
    /// # Safety
    ///
    /// See the trait.
    unsafe fn checksum(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let _ = (src, dst);
        Err(unsupported("computes no checksums"))
    }

    /// Runs `grid` workgroups of a kernel, none of the three counts being 0.
    ///
    /// # Safety
    ///
    /// See the trait. Also, this device compiled `program`, which has checked the launch.
    unsafe fn launch(
        &mut self,
        program: &Arc<dyn Program>,
        grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        let _ = (program, grid, arguments);
        Err(unsupported("runs no kernels"))
    }

    /// Copies from a device that this one [reaches](Executor::reaches). Both spans are aligned to
    /// [`COPY_ALIGNMENT`].
    ///
    /// # Safety
    ///
    /// See the trait, except that `src` is `peer`'s memory, and already holds its bytes.
    unsafe fn copy_from_peer(&mut self, peer: &dyn Executor, src: &Span, dst: &Span) -> Result<()> {
        let _ = (peer, src, dst);
        Err(unsupported("reaches no other"))
    }

    /// Passes on advice about unified memory. Ignoring it is correct.
    ///
    /// # Safety
    ///
    /// See the trait. Also, `span` comes from this device's unified allocator.
    unsafe fn advise(&mut self, span: &Span, advice: Advice) -> Result<()> {
        let _ = (span, advice);
        Ok(())
    }

    /// Only called with [`Capabilities::packing`].
    ///
    /// # Safety
    ///
    /// See the trait. Also, the job's host span is pinned if the device has separate streams, and a device unpacks on one stream only.
    #[doc(hidden)]
    unsafe fn run_codec(&mut self, job: &crate::pack::Job) -> Result<()> {
        let _ = job;
        Err(unsupported("does not pack"))
    }

    /// Compiles what `routine` needs and the stream lacks. It runs outside any poll.
    #[doc(hidden)]
    fn preparation(&mut self, routine: Routine<'_>) -> Option<Preparation> {
        // A stream that wraps another may report `packing`, and yet have no codec.
        matches!(routine, Routine::Codec).then(|| Box::new(|| ()) as _)
    }

    /// Whether its owner is capturing it into a graph, so that what is queued on it would not run. The
    /// library then queues nothing. A [`signal`](Self::signal) that meets the start of a capture must
    /// stay out of the graph, and is done only after the capture.
    fn is_capturing(&self) -> bool {
        false
    }

    /// Notes the time at which the stream gets here, for a trace. Without it, the trace shows when
    /// the host saw the work end.
    fn timestamp(&mut self) -> Option<Box<dyn Timestamp>> {
        None
    }

    /// Holds later operations back until `event`, from another stream of this device, is done.
    fn wait(&mut self, event: &Arc<dyn Event>) -> Result<()>;

    /// Starts what was queued, and returns the event that follows it.
    ///
    /// This cannot fail: with no event to be had, wait for the stream and return a finished
    /// [`Signal`](super::Signal).
    fn signal(&mut self) -> Arc<dyn Event>;
}

/// An operation for which a backend may have a kernel of its own.
#[derive(Clone, Copy, Debug)]
pub enum Routine<'a> {
    /// [`Stream::checksum`].
    Checksum,
    /// [`Stream::copy_on_device`].
    Copy,
    /// [`Stream::copy_strided`], between whole tensors.
    Strided(&'a StridedCopy),
    /// [`Stream::run_codec`]. Nothing is packed until this needs no preparation, since it could not be unpacked.
    Codec,
}

/// A failure is left for the operation to report.
#[cfg(not(target_family = "wasm"))]
pub type Preparation = Box<dyn FnOnce() + Send>;
/// A failure is left for the operation to report.
#[cfg(target_family = "wasm")]
pub type Preparation = Box<dyn FnOnce()>;

/// Runs a strided copy with no cast as a plain copy for each run of bytes.
///
/// # Safety
///
/// As for [`Stream::copy_strided`].
pub(crate) unsafe fn copy_runs(
    stream: &mut (impl Stream + ?Sized),
    src: &Span,
    dst: &Span,
    copy: &StridedCopy,
) -> Result<()> {
    let size = copy.run_size().ok_or_else(|| unsupported("casts nothing"))?;
    // SAFETY: each run is a part of the caller's copy.
    copy.runs().try_for_each(|[from, to]| unsafe {
        stream.copy_on_device(&src.part(from, size), &dst.part(to, size))
    })
}

/// The time at which a [`Stream`] got somewhere.
pub trait Timestamp: MaybeSend + 'static {
    /// That time by the host's clock, if it is known. This is asked once the next event is done,
    /// and must not block.
    fn time(&self) -> Option<Instant>;
}

/// A point in a [`Stream`].
pub trait Event: Any + MaybeSend + MaybeSync {
    /// Whether the stream has got here, with the first error since its previous event.
    ///
    /// - Never block.
    /// - On a lost device, be ready with [`DeviceLost`](ErrorKind::DeviceLost).
    fn status(&self) -> Poll<Result<()>>;

    /// Whether its success proves that of all earlier events of its stream, as it does where only the
    /// loss of the device can fail one. Those are then not asked.
    fn vouches_for_earlier(&self) -> bool {
        false
    }

    /// Sleeps until [`status`](Self::status) is ready. Never called on WebAssembly.
    fn block(&self);

    /// Wakes `waker` once [`status`](Self::status) is ready, and returns `true`.
    ///
    /// After `false`, a thread calls [`block`](Self::block) instead, which a browser cannot do.
    fn wake_when_done(&self, waker: &Waker) -> bool {
        let _ = waker;
        false
    }
}
