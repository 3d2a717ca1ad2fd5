use std::any::Any;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUstream, CUstream_flags};
use tensorferry_core::__private::{Mutex, Preparation, Routine, pack};
use tensorferry_core::backend::{
    Advice, Argument, Event, Executor, Piece, Program, Signal, Span, Stream, StridedCopy, Timestamp,
};
use tensorferry_core::{Direction, Error, ErrorKind, Result};

use super::checksum::Checksum;
use super::clock::Clock;
use super::codec::Codec;
use super::context::Context;
use super::driver::{Handle, call};
use super::event::{AfterCapture, CudaEvent, lost};
use super::graph::Graph;
use super::memory::Pinned;
use super::pieces::PieceCopier;
use super::program::CudaProgram;
use super::strided::StridedCopier;

/// What a device's streams share.
pub(crate) struct Tools {
    checksum: Checksum,
    codec: Codec,
    pieces: PieceCopier,
    strided: StridedCopier,
    clock: Clock,
}

impl Tools {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let checksum = Checksum::new(context.clone())?;
        let codec = Codec::new(context.clone())?;
        Ok(Self {
            checksum,
            codec,
            pieces: PieceCopier::new(context.clone()),
            strided: StridedCopier::new(context.clone()),
            clock: Clock::default(),
        })
    }
}

pub(crate) struct CudaStream {
    context: Arc<Context>,
    pub raw: Handle<CUstream>,
    /// What keeps it alive.
    pub owner: Arc<dyn Any + Send + Sync>,
    /// Other code has its handle, and so may capture it.
    pub is_shared: bool,
    tools: Arc<Tools>,
    checksum_slot: u64,
    /// Copies the next packed tensor while this stream expands one. It is made on first use.
    ahead: Option<Box<Self>>,
}

impl CudaStream {
    /// A lower `priority` goes first.
    pub fn new(context: Arc<Context>, tools: Arc<Tools>, priority: i32) -> Result<Self> {
        // Non-blocking, so that other code's work on the default stream does not serialise ours.
        let mut raw = null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `raw` outlives the call.
        let create = || unsafe { call!(cuStreamCreateWithPriority(&mut raw, flags, priority)) };
        context.enter(create)?;
        Ok(Self {
            owner: Arc::new(Own(context.clone(), Handle(raw))),
            is_shared: false,
            context,
            raw: Handle(raw),
            checksum_slot: tools.checksum.next_slot(),
            tools,
            ahead: None,
        })
    }

    /// # Safety
    ///
    /// The stream lives until `owner` is dropped.
    pub unsafe fn adopt(
        context: Arc<Context>,
        tools: Arc<Tools>,
        raw: Handle<CUstream>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        const PER_THREAD: usize = 2;
        if raw.0.addr() == PER_THREAD {
            let message = "the per-thread default stream is another stream on each thread";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let mut its_context = null_mut();
        // SAFETY: the caller vouches for the stream, and the result outlives the call.
        context.enter(|| unsafe { call!(cuStreamGetCtx(raw.0, &mut its_context)) })?;
        if its_context != context.raw.0 {
            return Err(of_another_context());
        }
        Ok(Self {
            context,
            raw,
            owner,
            is_shared: true,
            checksum_slot: tools.checksum.next_slot(),
            tools,
            ahead: None,
        })
    }

    /// As `copy_to_device`, but it does not wait for earlier work.
    ///
    /// # Safety
    ///
    /// As for that, and no queued work uses `dst`.
    unsafe fn copy_ahead(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let ahead = match &mut self.ahead {
            Some(ahead) => ahead,
            none => none.insert(Self::new(self.context.clone(), self.tools.clone(), 0)?.into()),
        };
        // SAFETY: the caller's promise.
        unsafe { ahead.copy_to_device(src, dst) }?;
        let copied = ahead.signal();
        self.wait(&copied).inspect_err(|_| copied.block())
    }

    /// A copy to or from `host` is only queued if that is pinned. Otherwise the driver waits.
    fn copy_with(&self, host: &Span, copy: impl FnOnce() -> Result<()>) -> Result<()> {
        match host.region().owner::<Pinned>() {
            Some(_) => self.context.enter_to_queue(copy),
            None => self.context.enter(copy),
        }
    }
}

pub(crate) fn of_another_context() -> Error {
    Error::new(ErrorKind::InvalidInput, "the stream is of another CUDA context than the device")
}

fn host_pointer(span: &Span) -> *mut c_void {
    span.host_pointer().unwrap_or(null_mut()).cast()
}

// SAFETY: each call covers exactly its spans, and an event follows all earlier work on its stream.
unsafe impl Stream for CudaStream {
    unsafe fn copy_to_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let from = host_pointer(src);
        let len = src.size() as usize;
        // SAFETY: the caller vouches for the spans.
        self.copy_with(src, || unsafe {
            call!(cuMemcpyHtoDAsync_v2(dst.address(), from, len, self.raw.0))
        })
    }

    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let to = host_pointer(dst);
        let len = src.size() as usize;
        // SAFETY: the caller vouches for the spans.
        self.copy_with(dst, || unsafe {
            call!(cuMemcpyDtoHAsync_v2(to, src.address(), len, self.raw.0))
        })
    }

    unsafe fn scatter(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the caller vouches for the pieces.
        unsafe {
            let rest = self
                .context
                .enter(|| self.tools.pieces.queue(self.raw.0, pieces, Direction::HostToDevice))?;
            rest.into_iter().try_for_each(|piece| self.copy_to_device(&piece.host, &piece.device))
        }
    }

    unsafe fn gather(&mut self, pieces: &[Piece]) -> Result<()> {
        // SAFETY: the caller vouches for the pieces.
        unsafe {
            let rest = self
                .context
                .enter(|| self.tools.pieces.queue(self.raw.0, pieces, Direction::DeviceToHost))?;
            rest.into_iter().try_for_each(|piece| self.copy_to_host(&piece.device, &piece.host))
        }
    }

    unsafe fn copy_on_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let len = src.size() as usize;
        // SAFETY: the caller vouches for the spans.
        self.context.enter(|| unsafe {
            call!(cuMemcpyDtoDAsync_v2(dst.address(), src.address(), len, self.raw.0))
        })
    }

    unsafe fn copy_strided(&mut self, src: &Span, dst: &Span, copy: &StridedCopy) -> Result<()> {
        // SAFETY: the caller vouches for the spans, and for the elements within them.
        self.context.enter(|| unsafe { self.tools.strided.queue(self.raw.0, [src, dst], copy) })
    }

    unsafe fn zero(&mut self, dst: &Span) -> Result<()> {
        let words = dst.size() as usize / 4;
        // SAFETY: the caller vouches for the span, which is aligned to words.
        self.context
            .enter(|| unsafe { call!(cuMemsetD32Async(dst.address(), 0, words, self.raw.0)) })
    }

    unsafe fn checksum(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the caller vouches for the spans.
        self.context.enter(|| unsafe {
            self.tools.checksum.queue(self.raw.0, self.checksum_slot, src, host_pointer(dst))
        })
    }

    unsafe fn launch(
        &mut self,
        program: &Arc<dyn Program>,
        grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        if let Some(graph) = (&**program as &dyn Any).downcast_ref::<Graph>() {
            // SAFETY: the same contract.
            return self.context.enter(|| unsafe { graph.launch(self.raw.0, arguments) });
        }
        let program = program.downcast::<CudaProgram>()?;
        // SAFETY: the same contract.
        self.context.enter(|| unsafe { program.launch(self.raw.0, grid, arguments) })
    }

    unsafe fn copy_from_peer(&mut self, peer: &dyn Executor, src: &Span, dst: &Span) -> Result<()> {
        let peer = super::context_of(peer)?;
        // The driver chooses which card's engine copies.
        super::peer::grant(&peer, src, &self.context);
        super::peer::grant(&self.context, dst, &peer);
        let from = peer.raw;
        let to = self.context.raw;
        let len = src.size() as usize;
        // SAFETY: the caller vouches for the spans, each of which lies in its context.
        self.context.enter(|| unsafe {
            call!(cuMemcpyPeerAsync(dst.address(), to.0, src.address(), from.0, len, self.raw.0))
        })
    }

    unsafe fn advise(&mut self, span: &Span, advice: Advice) -> Result<()> {
        // SAFETY: the span is unified memory.
        self.context.enter(|| unsafe {
            super::unified::advise(self.context.card, self.raw.0, span, advice)
        })
    }

    unsafe fn run_codec(&mut self, job: &pack::Job) -> Result<()> {
        let context = self.context.clone();
        let tools = self.tools.clone();
        let raw = self.raw.0;
        // SAFETY: the caller vouches for the spans, and for what the step says of them.
        let stage = |src: &Span, dst: &Span| unsafe {
            match job.step {
                pack::Step::Unpack { is_unused: true, .. } => self.copy_ahead(src, dst),
                _ => self.copy_to_device(src, dst),
            }
        };
        // SAFETY: as above.
        context.enter(|| unsafe { tools.codec.queue(raw, job, host_pointer(&job.host), stage) })
    }

    fn timestamp(&mut self) -> Option<Box<dyn Timestamp>> {
        if self.is_capturing() {
            return None;
        }
        self.context.enter(|| self.tools.clock.timestamp(&self.context, self.raw.0)).ok()
    }

    fn preparation(&mut self, routine: Routine<'_>) -> Option<Preparation> {
        match routine {
            Routine::Checksum => self.tools.checksum.kernels.preparation(),
            Routine::Strided(_) => self.tools.strided.0.preparation(),
            Routine::Codec => self.tools.codec.kernels.preparation(),
            Routine::Copy => None,
        }
    }

    fn is_capturing(&self) -> bool {
        self.is_shared && self.context.is_capturing(self.raw.0)
    }

    fn wait(&mut self, event: &Arc<dyn Event>) -> Result<()> {
        if self.is_capturing() {
            let message = "a stream that is being captured cannot wait for work outside its graph";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let Some(event) = (&**event as &dyn Any).downcast_ref::<CudaEvent>() else {
            event.block();
            return Ok(());
        };
        // SAFETY: both handles are alive. The driver notes the recording now, so the event can be reused.
        self.context.enter(|| unsafe { call!(cuStreamWaitEvent(self.raw.0, event.raw.0, 0)) })
    }

    fn signal(&mut self) -> Arc<dyn Event> {
        let recorded = match self.is_shared {
            true => CudaEvent::record_outside_capture(&self.context, self.raw.0),
            false => CudaEvent::record(&self.context, self.raw.0).map(Some),
        };
        match recorded {
            Ok(Some(event)) => Arc::new(event),
            Ok(None) => Arc::new(AfterCapture {
                context: self.context.clone(),
                stream: self.raw,
                _owner: self.owner.clone(),
                event: Mutex::default(),
            }),
            Err(error) => {
                log::warn!("waiting for a stream, for want of an event: {error}");
                // SAFETY: the stream is alive.
                let ended =
                    self.context.enter(|| unsafe { call!(cuStreamSynchronize(self.raw.0)) });
                Arc::new(Signal::finished(ended.map_err(lost)))
            }
        }
    }
}

/// A stream that the library has made.
struct Own(Arc<Context>, Handle<CUstream>);

impl Drop for Own {
    fn drop(&mut self) {
        // SAFETY: this is the stream's last holder.
        self.0.clean_up(|| unsafe { call!(cuStreamDestroy_v2(self.1.0)) });
    }
}
