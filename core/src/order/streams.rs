//! Puts operations on a device's streams, in an order that their memory allows.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use smallvec::SmallVec;
use web_time::Instant;

use super::capture::{Postponed, not_capturable};
use super::log::{Log, MAX_STREAMS, Progress, Queued, Timeline, in_direction};
use super::timing::Timing;
use super::waiting::Watcher;
use super::{Fence, Fences, HotLock, StreamId, Work};
use crate::backend::simulation::Clock;
use crate::backend::{Executor, Preparation, Routine, Stream};
use crate::error::{Direction, Error, ErrorKind, Result};
use crate::portable::{HAS_THREADS, Kept, Opaque};
use crate::trace::{Label, Recorder};

/// A stream that nobody waits for is still retired this often, which bounds its log.
const RETIRE_EVERY: u64 = 32;
/// That leaves out the latest operations. They have hardly ended, and asking takes as long as queueing one.
const LIKELY_PENDING: u64 = 8;

/// What one operation depends on.
#[derive(Default)]
pub(crate) struct Operation {
    /// Earlier uses of memory that it overwrites.
    pub after: Fences,
    /// The work that wrote what it reads. If any of that fails, so does this.
    pub inputs: SmallVec<[Work; 3]>,
    /// Lives until the operation is done.
    pub keep: Option<Kept>,
    pub direction: Option<Direction>,
    pub label: Label,
    /// It is queued in several calls, so an error does not mean that nothing was written.
    pub may_fail_midway: bool,
    /// It queues nothing and waits for nothing: it only gives what others have queued a fence.
    pub is_marker: bool,
}

impl Operation {
    pub fn new(label: Label) -> Self {
        Self { label, ..Self::default() }
    }

    pub fn copy(direction: Direction, input: Option<Work>, label: Label) -> Self {
        Self { inputs: input.into_iter().collect(), direction: Some(direction), ..Self::new(label) }
    }

    pub fn marker(bytes: u64) -> Self {
        Self { is_marker: true, ..Self::new(Label::copy("foreign work", bytes)) }
    }

    pub fn keeping(self, kept: &Arc<impl Opaque>) -> Self {
        Self { keep: Some(kept.clone()), ..self }
    }

    fn check_outside_capture(&self, stream: &dyn Stream) -> Result<()> {
        if self.is_marker || !stream.is_capturing() {
            return Ok(());
        }
        Err(not_capturable(
            "the library's own work cannot be part of one; sync the stream before capturing it",
        ))
    }
}

/// What the watcher threads share with the streams.
pub(super) struct Timelines {
    pub log: HotLock<Log>,
    pub progress: Progress,
    /// How many threads are dropping what was let go under a lock.
    freeing: AtomicU32,
}

/// Counts among those threads.
pub(crate) struct Freeing<'a>(&'a AtomicU32);

impl Drop for Freeing<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

impl Timelines {
    pub fn retire(&self, up_to: Fence) {
        let mut log = self.log.lock();
        log.retire(up_to, &self.progress);
        let spent = std::mem::take(&mut log.spent);
        let freeing = (!spent.is_empty()).then(|| self.begin_freeing());
        drop(log);
        drop((spent, freeing));
    }

    fn begin_freeing(&self) -> Freeing<'_> {
        self.freeing.fetch_add(1, Ordering::Relaxed);
        Freeing(&self.freeing)
    }
}

pub(super) struct Lane {
    pub stream: HotLock<Box<dyn Stream>>,
    pub watcher: Watcher,
}

pub(crate) struct Streams {
    pub compute: StreamId,
    pub upload: StreamId,
    pub download: StreamId,
    /// For kernels that size tensors up for packing, so that they overlap with copies.
    pub measure: StreamId,
    pub recorder: Arc<Recorder>,
    pub clock: Clock,
    lost: Arc<OnceLock<Error>>,
    pub(super) timelines: Arc<Timelines>,
    pub(super) postponed: Postponed,
    lanes: [OnceLock<Box<Lane>>; MAX_STREAMS],
}

impl Streams {
    pub fn new(executor: &dyn Executor) -> Result<Self> {
        let log = Log::default();
        let mut streams = Self {
            recorder: log.recorder.clone(),
            clock: Clock(executor.scheduler()),
            lost: log.lost.clone(),
            compute: StreamId(0),
            upload: StreamId(0),
            download: StreamId(0),
            measure: StreamId(0),
            timelines: Arc::new(Timelines {
                log: HotLock::new(log),
                progress: Progress::new(),
                freeing: 0.into(),
            }),
            postponed: Postponed::default(),
            lanes: [const { OnceLock::new() }; MAX_STREAMS],
        };
        streams.add(executor.create_stream()?)?;
        if executor.capabilities().separate_streams {
            streams.upload = streams.add(executor.create_copy_stream()?)?;
            streams.download = streams.add(executor.create_copy_stream()?)?;
            streams.measure = match executor.capabilities().fast_packing {
                true => streams.add(executor.create_copy_stream()?)?,
                false => streams.download,
            };
        }
        Ok(streams)
    }

    pub fn add(&self, stream: Box<dyn Stream>) -> Result<StreamId> {
        let stream = HotLock::new(stream);
        let mut log = self.timelines.log.lock();
        let id = StreamId(log.timelines.len());
        let lane = self.lanes.get(id.0).ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                format!("a device has at most {MAX_STREAMS} streams"),
            )
        })?;
        lane.get_or_init(|| Box::new(Lane { stream, watcher: Watcher::default() }));
        log.timelines.push(Timeline::default());
        Ok(id)
    }

    pub(super) fn lane(&self, id: StreamId) -> &Lane {
        self.lanes[id.0].get().expect("a stream id comes from `add`")
    }

    /// Carries on with another of the backend's streams, behind all that is queued. Returns the old one.
    pub fn replace(&self, id: StreamId, mut new: Box<dyn Stream>) -> Result<Box<dyn Stream>> {
        let mut stream = self.lane(id).stream.lock();
        match new.is_capturing() {
            true => stream.signal().block(),
            false => new.wait(&stream.signal())?,
        }
        Ok(std::mem::replace(&mut *stream, new))
    }

    pub fn is_capturing(&self, id: StreamId) -> bool {
        self.lane(id).stream.lock().is_capturing()
    }

    pub fn preparation(&self, id: StreamId, routine: Routine<'_>) -> Option<Preparation> {
        self.lane(id).stream.lock().preparation(routine)
    }

    /// Whether a scheduler stands in for threads, so that no real time may be waited for.
    pub fn is_simulated(&self) -> bool {
        self.clock.0.is_some()
    }

    pub fn is_single(&self) -> bool {
        self.upload == self.compute
    }

    /// Queues an operation behind what it depends on. A failure is in the work.
    pub fn submit(
        &self,
        id: StreamId,
        mut operation: Operation,
        queue: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Work {
        if !operation.is_marker {
            operation.inputs.iter().for_each(|input| operation.after.add(input.fence()));
        }
        operation.after.retain(|fence| fence.stream != id && !self.reached(fence));
        if let Err(error) =
            self.check_alive().and_then(|()| operation.inputs.iter().try_for_each(Work::check))
        {
            return Work::refused(id, error);
        }
        let waits: SmallVec<[_; 2]> = operation
            .after
            .iter()
            .filter_map(|fence| self.timelines.log.lock().event(fence))
            .collect();

        let mut stream = self.lane(id).stream.lock();
        if let Err(error) = operation.check_outside_capture(&**stream) {
            return Work::refused(id, error);
        }
        let queued = waits.iter().try_for_each(|event| stream.wait(event));
        let mut timing = self.recorder.is_on().then(|| {
            let label = std::mem::take(&mut operation.label);
            let queued_at = Instant::now();
            Box::new(Timing { label, queued_at, start: stream.timestamp(), end: None })
        });
        let queued = queued.and_then(|()| queue(&mut **stream));
        let was_refused = queued.is_err() && !operation.may_fail_midway;
        // If a capture has begun meanwhile, nobody knows whether the operation will run.
        let queued = queued.and_then(|()| operation.check_outside_capture(&**stream));
        timing.iter_mut().for_each(|timing| timing.end = stream.timestamp());
        let is_timed_by_host = timing.as_ref().is_some_and(|timing| timing.end.is_none());
        let event = stream.signal();

        let mut log = self.timelines.log.lock();
        let fence = Fence { stream: id, tick: log.timelines[id.0].submitted + 1 };
        let work = Work::new(fence, was_refused);
        let Operation { mut inputs, keep, direction, .. } = operation;
        if let Err(error) = queued {
            log.fail(&work, in_direction(error, direction));
            inputs.clear();
        }
        let timeline = &mut log.timelines[id.0];
        timeline.submitted = fence.tick;
        timeline.queued.push_back(Queued {
            work: work.clone(),
            event,
            direction,
            inputs,
            keep,
            timing,
        });
        drop((log, stream));
        if is_timed_by_host {
            // A watcher then sees its end as it comes.
            let _ = self.poll_fence(fence, Waker::noop());
        } else if fence.tick.is_multiple_of(RETIRE_EVERY) {
            self.timelines.retire(Fence { tick: fence.tick - LIKELY_PENDING, ..fence });
        }
        work
    }

    /// Whether the fence is known to be reached. This does not ask the device.
    pub fn reached(&self, fence: Fence) -> bool {
        self.timelines.progress.reached(fence)
    }

    /// Asks the device whether the fence is reached. It runs no foreign code, so a caller may hold locks.
    pub fn query(&self, fence: Fence) -> bool {
        if !self.reached(fence) {
            self.timelines.log.lock().retire(fence, &self.timelines.progress);
        }
        self.reached(fence)
    }

    /// The first of `fences` that the device has not reached.
    pub fn first_pending(&self, fences: &Fences) -> Option<Fence> {
        fences.iter().find(|&fence| !self.query(fence))
    }

    /// The fence behind everything queued on a stream so far.
    pub fn tail(&self, stream: StreamId) -> Fence {
        Fence { stream, tick: self.timelines.log.lock().timelines[stream.0].submitted }
    }

    pub fn tails(&self) -> Vec<Fence> {
        let count = self.timelines.log.lock().timelines.len();
        (0..count).map(|stream| self.tail(StreamId(stream))).collect()
    }

    /// Whether kernels are running while no upload is. This asks the device.
    pub fn is_kernel_bound(&self) -> bool {
        let copies = [self.upload, self.download, self.measure];
        let is_computing = |tail: Fence| !copies.contains(&tail.stream) && !self.query(tail);
        self.query(self.tail(self.upload)) && self.tails().into_iter().any(is_computing)
    }

    /// What a trace calls each stream.
    pub fn names(&self) -> Vec<String> {
        let name = |tail: Fence| match tail.stream {
            _ if self.is_single() => "queue".into(),
            stream if stream == self.compute => "compute".into(),
            stream if stream == self.upload => "upload".into(),
            stream if stream == self.download => "download".into(),
            stream if stream == self.measure => "measure".into(),
            stream => format!("compute {}", stream.0 - self.measure.0 + 1),
        };
        self.tails().into_iter().map(name).collect()
    }

    /// Retires all finished work, and drops what it kept alive.
    pub fn retire_all(&self) {
        self.tails().into_iter().for_each(|tail| self.timelines.retire(tail));
    }

    pub fn begin_freeing(&self) -> Freeing<'_> {
        self.timelines.begin_freeing()
    }

    /// Whether host memory may be about to come free.
    pub fn is_freeing(&self) -> bool {
        self.timelines.freeing.load(Ordering::Acquire) > 0
    }

    /// Keeps a failure that no call could return, for the stream's next sync.
    pub fn report(&self, stream: StreamId, error: &Error) {
        self.timelines.log.lock().timelines[stream.0]
            .unreported
            .get_or_insert_with(|| error.clone());
    }

    pub fn take_unreported(&self, stream: StreamId) -> Result<()> {
        self.timelines.log.lock().timelines[stream.0].unreported.take().map_or(Ok(()), Err)
    }

    pub fn check_alive(&self) -> Result<()> {
        self.lost.get().cloned().map_or(Ok(()), Err)
    }

    /// Blocks until the device touches no memory any more. A browser cannot block, and need not:
    /// there the streams' own spans keep their regions alive.
    pub fn drain(&self) {
        for tail in self.tails().into_iter().filter(|_| HAS_THREADS) {
            let event = self.timelines.log.lock().event(tail);
            event.inspect(|event| event.block());
        }
        self.retire_all();
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.drain();
    }
}
