use std::any::Any;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags};
use tensorferry_core::__private::pack;
use tensorferry_core::backend::{
    Advice, Argument, Event, Executor, Piece, Program, Signal, Span, Stream, StridedCopy, Timestamp,
};
use tensorferry_core::{Direction, Error, ErrorKind, Result};

use super::checksum::Checksum;
use super::clock::Clock;
use super::codec::Codec;
use super::context::Context;
use super::driver::{self, Handle, api, call};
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
    /// What keeps the application's stream alive.
    pub owner: Option<Arc<dyn Any + Send + Sync>>,
    tools: Arc<Tools>,
    checksum_slot: u64,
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
            context,
            raw: Handle(raw),
            owner: None,
            checksum_slot: tools.checksum.next_slot(),
            tools,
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
            owner: Some(owner),
            checksum_slot: tools.checksum.next_slot(),
            tools,
        })
    }

    fn record(&self) -> Result<CudaEvent> {
        let spare = self.context.spare_events.lock().pop();
        // SAFETY: the event is new or spare, so nothing waits for its earlier recording.
        self.context.enter(|| unsafe {
            let mut raw = spare.unwrap_or(Handle(null_mut()));
            if spare.is_none() {
                let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
                call!(cuEventCreate(&mut raw.0, flags))?;
            }
            let event = CudaEvent { context: self.context.clone(), raw };
            call!(cuEventRecord(raw.0, self.raw.0)).map(|()| event)
        })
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
        self.context
            .enter(|| unsafe { call!(cuMemcpyHtoDAsync_v2(dst.address(), from, len, self.raw.0)) })
    }

    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let to = host_pointer(dst);
        let len = src.size() as usize;
        // SAFETY: the caller vouches for the spans.
        self.context
            .enter(|| unsafe { call!(cuMemcpyDtoHAsync_v2(to, src.address(), len, self.raw.0)) })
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
        let program = program.downcast::<CudaProgram>()?;
        // SAFETY: the same contract.
        self.context.enter(|| unsafe { program.launch(self.raw.0, grid, arguments) })
    }

    unsafe fn copy_from_peer(&mut self, peer: &dyn Executor, src: &Span, dst: &Span) -> Result<()> {
        let from = super::context_of(peer)?.raw;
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
        // SAFETY: the caller vouches for the spans.
        self.context
            .enter(|| unsafe { self.tools.codec.queue(self.raw.0, job, host_pointer(&job.host)) })
    }

    fn timestamp(&mut self) -> Option<Box<dyn Timestamp>> {
        self.context.enter(|| self.tools.clock.timestamp(&self.context, self.raw.0)).ok()
    }

    fn wait(&mut self, event: &Arc<dyn Event>) -> Result<()> {
        let Some(event) = (&**event as &dyn Any).downcast_ref::<CudaEvent>() else {
            event.block();
            return Ok(());
        };
        // SAFETY: both handles are alive. The driver notes the recording now, so the event can be reused.
        self.context.enter(|| unsafe { call!(cuStreamWaitEvent(self.raw.0, event.raw.0, 0)) })
    }

    fn signal(&mut self) -> Arc<dyn Event> {
        match self.record() {
            Ok(event) => Arc::new(event),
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

impl Drop for CudaStream {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: this is the stream's only holder.
            self.context.clean_up(|| unsafe { call!(cuStreamDestroy_v2(self.raw.0)) });
        }
    }
}

/// CUDA reports a fault in queued work only by failing the whole context.
fn lost(error: Error) -> Error {
    Error::new(ErrorKind::DeviceLost, format!("the CUDA device is lost: {error}"))
}

struct CudaEvent {
    context: Arc<Context>,
    raw: Handle<CUevent>,
}

impl Event for CudaEvent {
    fn status(&self) -> Poll<Result<()>> {
        // SAFETY: the event is alive.
        match self.context.enter(|| Ok(unsafe { api::cuEventQuery(self.raw.0) })) {
            Ok(CUresult::CUDA_ERROR_NOT_READY) => Poll::Pending,
            result => Poll::Ready(
                result.and_then(|result| driver::check("cuEventQuery", result)).map_err(lost),
            ),
        }
    }

    fn vouches_for_earlier(&self) -> bool {
        true
    }

    /// The driver would spin, or with a blocking event add 2 µs to every operation. So this sleeps in
    /// steps, each a small part of the time that has passed.
    fn block(&self) {
        let start = Instant::now();
        while self.status().is_pending() {
            std::thread::sleep(
                (start.elapsed() / 128).clamp(Duration::from_micros(10), Duration::from_millis(2)),
            );
        }
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        self.context.spare_events.lock().push(self.raw);
    }
}
