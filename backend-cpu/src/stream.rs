use std::sync::{Arc, OnceLock, mpsc};
use std::task::Poll;
use std::thread::JoinHandle;

use tensorferry_core::__private::{Preparation, Routine, pack};
use tensorferry_core::Result;
use tensorferry_core::backend::{
    Argument, Event, Executor, Instant, Program, Signal, Span, Stream, StridedCopy, Timestamp,
};

use crate::Source;
use crate::jobs::{self, Job};

/// Operations, and the event that follows them.
struct Submission {
    jobs: Vec<Box<dyn Job>>,
    done: Arc<Signal>,
}

impl Submission {
    fn run(self) {
        self.done.finish(self.jobs.into_iter().try_for_each(|job| job()));
    }
}

pub(crate) struct CpuStream {
    jobs: Vec<Box<dyn Job>>,
    /// `None` where there are no threads.
    worker: Option<(mpsc::Sender<Submission>, JoinHandle<()>)>,
}

impl CpuStream {
    pub fn new() -> Self {
        #[cfg(not(target_family = "wasm"))]
        let worker = {
            let (sender, receiver) = mpsc::channel();
            let thread = std::thread::Builder::new().name("ferry-stream".into());
            thread
                .spawn(|| receiver.into_iter().for_each(Submission::run))
                .ok()
                .map(|thread| (sender, thread))
        };
        #[cfg(target_family = "wasm")]
        let worker = None;
        Self { jobs: Vec::new(), worker }
    }

    fn queue(&mut self, job: Box<dyn Job>) -> Result<()> {
        self.jobs.push(job);
        Ok(())
    }

    /// # Safety
    ///
    /// As for the copies of [`Stream`].
    unsafe fn copy(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the caller rules out conflicting accesses until the next event is done.
        self.queue(unsafe { jobs::copy(vec![(src.clone(), dst.clone())]) })
    }
}

// SAFETY: each job touches only its spans, and has ended when its submission's signal finishes.
unsafe impl Stream for CpuStream {
    unsafe fn copy_to_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.copy(src, dst) }
    }

    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.copy(src, dst) }
    }

    unsafe fn copy_on_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.copy(src, dst) }
    }

    unsafe fn copy_strided(&mut self, src: &Span, dst: &Span, copy: &StridedCopy) -> Result<()> {
        // SAFETY: as in `copy`.
        self.queue(unsafe { jobs::copy_strided(src.clone(), dst.clone(), copy.clone()) })
    }

    unsafe fn zero(&mut self, dst: &Span) -> Result<()> {
        // SAFETY: as in `copy`.
        self.queue(unsafe { jobs::zero(dst.clone()) })
    }

    unsafe fn checksum(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: as in `copy`.
        self.queue(unsafe { jobs::checksum(src.clone(), dst.clone()) })
    }

    unsafe fn launch(
        &mut self,
        program: &Arc<dyn Program>,
        grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        let source = program.downcast::<Source>()?.clone();
        // SAFETY: as in `copy`.
        self.queue(unsafe { jobs::launch(source, grid, arguments.to_vec()) })
    }

    unsafe fn copy_from_peer(&mut self, _: &dyn Executor, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the same contract, since the peer's memory is the host's too.
        unsafe { self.copy(src, dst) }
    }

    fn preparation(&mut self, _: Routine<'_>) -> Option<Preparation> {
        None
    }

    unsafe fn run_codec(&mut self, job: &pack::Job) -> Result<()> {
        // SAFETY: as in `copy`.
        self.queue(unsafe { jobs::codec(job.clone()) })
    }

    fn timestamp(&mut self) -> Option<Box<dyn Timestamp>> {
        let time = Arc::new(OnceLock::new());
        let noted = time.clone();
        self.queue(jobs::infallible(move || _ = noted.set(Instant::now()))).ok()?;
        Some(Box::new(CpuTimestamp(time)))
    }

    fn wait(&mut self, event: &Arc<dyn Event>) -> Result<()> {
        let event = event.clone();
        self.queue(jobs::infallible(move || event.block()))
    }

    fn signal(&mut self) -> Arc<dyn Event> {
        let done = Arc::new(Signal::default());
        let submission = Submission { jobs: std::mem::take(&mut self.jobs), done: done.clone() };
        match &self.worker {
            Some((sender, _)) => sender.send(submission).unwrap_or_else(|unsent| unsent.0.run()),
            None => submission.run(),
        }
        Arc::new(CpuEvent(done))
    }
}

struct CpuTimestamp(Arc<OnceLock<Instant>>);

impl Timestamp for CpuTimestamp {
    fn time(&self) -> Option<Instant> {
        self.0.get().copied()
    }
}

/// It leaves waking to the library's threads. A waker can run any code, even close the device,
/// which would wait for this stream.
struct CpuEvent(Arc<Signal>);

impl Event for CpuEvent {
    fn status(&self) -> Poll<Result<()>> {
        self.0.status()
    }

    fn block(&self) {
        self.0.block();
    }
}

impl Drop for CpuStream {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.worker.take() {
            drop(sender);
            if thread.thread().id() != std::thread::current().id() {
                // Jobs catch their own panics, so there is nothing to report.
                drop(thread.join());
            }
        }
    }
}
