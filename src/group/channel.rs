//! A communicator under a watchdog.
//!
//! NCCL's kernels wait for the other ranks without end, and so does whatever waits for those kernels,
//! within the driver too. So a thread that waits for nothing else ends the communicator when it has
//! made no progress for too long. The kernels then return, with wrong bytes, and the channel has failed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tensorferry_backend_cuda::nccl::{Call, Communicator};
use tensorferry_core::__private::Mutex;

use crate::backend::Event;
use crate::{ComputeStream, Error, ErrorKind, Result};

const WATCH_INTERVAL: Duration = Duration::from_millis(10);
/// The longest wait for the last bytes to leave, and then for NCCL to let go.
const CLOSING: Duration = Duration::from_secs(5);

pub(super) struct Channel {
    pub rank: u32,
    pub size: u32,
    pub stream: ComputeStream,
    timeout: Duration,
    state: Arc<Mutex<State>>,
    watchdog: Thread,
    /// Hangs up when the communicator is gone.
    gone: Mutex<mpsc::Receiver<()>>,
}

struct State {
    /// The watchdog takes it when there is a failure.
    communicator: Option<Communicator>,
    failure: Option<Error>,
    /// One follows each call that has not been seen to end.
    queued: VecDeque<Arc<dyn Event>>,
    last_progress: Instant,
    serials: BTreeMap<Option<u32>, u64>,
}

impl Channel {
    pub fn connect(
        stream: ComputeStream,
        timeout: Duration,
        make: impl FnOnce(&ComputeStream) -> Result<Communicator> + Send + 'static,
    ) -> Result<Self> {
        let start = Instant::now();
        let (made, making) = mpsc::channel();
        let own = stream.clone();
        spawn("ferry-join", move || drop(made.send(make(&own))))?;
        let communicator = making.recv_timeout(timeout).map_err(|_| timed_out(timeout))??;
        let Communicator { rank, size, .. } = communicator;
        let communicator = Some(communicator);
        let state = State {
            communicator,
            failure: None,
            queued: VecDeque::new(),
            last_progress: start,
            serials: BTreeMap::new(),
        };
        let state = Arc::new(Mutex::new(state));
        let (alive, gone) = mpsc::channel();
        let watched = state.clone();
        let watchdog = spawn("ferry-nccl", move || {
            watch(&watched, timeout);
            drop(alive);
        })?;
        let watchdog = watchdog.thread().clone();
        let channel = Self { rank, size, stream, timeout, state, watchdog, gone: Mutex::new(gone) };
        channel.settle(start, timeout).inspect_err(|_| channel.close(false))?;
        Ok(channel)
    }

    /// Returns once the call is on the stream.
    ///
    /// # Safety
    ///
    /// Its memory is lent to the stream.
    pub unsafe fn queue(&self, call: Call, len: u64) -> Result<()> {
        // SAFETY: the caller's promise, and each call is settled before the next.
        self.with(|communicator| unsafe { communicator.queue(call, len) })?;
        if let Err(error) = self.settle(Instant::now(), self.timeout) {
            // NCCL's own thread may yet launch the kernel, after the loans have ended.
            _ = self.gone.lock().recv_timeout(CLOSING);
            return Err(error);
        }
        let event = self.stream.with_raw(|stream| Ok(stream.signal()));
        let event = event.map_err(|error| self.fail(error))?;
        let mut state = self.state.lock();
        if state.queued.is_empty() {
            state.last_progress = Instant::now();
            self.watchdog.unpark();
        }
        state.queued.push_back(event);
        Ok(())
    }

    /// Waits for the calls that are queued, and says whether they have moved the right bytes here.
    pub fn drain(&self) -> Result<()> {
        let last = self.state.lock().queued.back().cloned();
        last.inspect(|event| event.block());
        self.check()
    }

    /// Counts the exchanges with this peer, or with all.
    pub fn next_serial(&self, peer: Option<u32>) -> u64 {
        let mut state = self.state.lock();
        let serial = state.serials.entry(peer).or_default();
        *serial += 1;
        *serial
    }

    /// Until this has passed, no byte that has arrived may be trusted.
    pub fn check(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Ends the channel, and gives the first reason for that.
    pub fn fail(&self, why: Error) -> Error {
        let first = self.state.lock().failure.get_or_insert(why).clone();
        self.watchdog.unpark();
        first
    }

    pub fn close(&self, is_idle: bool) {
        // A kernel has ended once its bytes are on their way, and aborting would lose those.
        if is_idle && self.with(Communicator::finalize).is_ok() {
            drop(self.settle(Instant::now(), CLOSING));
        }
        self.fail(Error::new(ErrorKind::InvalidInput, "the group was dropped"));
        _ = self.gone.lock().recv_timeout(CLOSING);
    }

    fn with<T>(&self, work: impl FnOnce(&mut Communicator) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        let outcome = match &mut *state {
            State { failure: Some(failure), .. } => Err(failure.clone()),
            State { communicator, .. } => work(communicator.as_mut().expect("it has not failed")),
        };
        drop(state);
        outcome.map_err(|error| self.fail(error))
    }

    fn settle(&self, start: Instant, timeout: Duration) -> Result<()> {
        while !self.with(|communicator| communicator.is_ready())? {
            match start.elapsed() {
                waited if waited > timeout => return Err(self.fail(timed_out(timeout))),
                // Most calls take microseconds, and the first ones connect.
                waited if waited < Duration::from_millis(1) => thread::yield_now(),
                waited => thread::sleep((waited / 16).min(WATCH_INTERVAL)),
            }
        }
        Ok(())
    }
}

fn watch(state: &Mutex<State>, timeout: Duration) {
    let communicator = loop {
        let mut state = state.lock();
        while state.queued.pop_front_if(|event| event.status().is_ready()).is_some() {
            state.last_progress = Instant::now();
        }
        let is_busy = !state.queued.is_empty();
        if is_busy && state.failure.is_none() {
            let noticed = state.communicator.as_ref().and_then(|it| it.is_ready().err());
            let is_late = state.last_progress.elapsed() > timeout;
            state.failure = noticed.or(is_late.then(|| timed_out(timeout)));
        }
        if state.failure.is_some() {
            break state.communicator.take();
        }
        drop(state);
        if is_busy { thread::park_timeout(WATCH_INTERVAL) } else { thread::park() }
    };
    drop(communicator);
}

fn timed_out(timeout: Duration) -> Error {
    let message = format!(
        "no answer came within {timeout:?}: another rank has died, is late, or has made another call"
    );
    Error::new(ErrorKind::Unavailable, message)
}

pub(super) fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<thread::JoinHandle<()>> {
    Ok(thread::Builder::new().name(name.into()).spawn(work)?)
}
