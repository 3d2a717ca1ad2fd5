//! Ranks that exchange tensors over NCCL.
//!
//! A group's calls run one after another on its own thread, as plain blocking code. That gives them
//! the order in which they were made, whoever polls or drops their completions.

mod agreement;
mod channel;
mod message;
mod relay;
mod shares;

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use tensorferry_backend_cuda::nccl::{self, Communicator};
use tensorferry_core::__private::{Process, completion_on, panic_error};

use self::channel::{Channel, spawn};
pub use self::message::Message;
use self::relay::Route;
use crate::{Checkpoint, Completion, ComputeStream, Device, Error, ErrorKind, Result, Tensor};

/// One rank among the processes that exchange tensors over NCCL, each with a CUDA device.
///
/// Calls start at once, run in the order in which they are made, and finish even if their completion
/// is dropped. A tensor may be in any tier, or larger than the budget, and its receiver places it as
/// [`Device::load`] would.
///
/// If the ranks disagree about a call, or one of them cannot read or hold its tensors, the call fails on
/// all of them and the group stays usable. If a rank keeps the others waiting for longer than the
/// timeout, the group fails for good, as [`Unavailable`](ErrorKind::Unavailable). So it does, as
/// [`Backend`](ErrorKind::Backend), if NCCL fails. Dropping it fails the calls that have not finished.
///
/// ```no_run
/// # use std::time::Duration;
/// # use tensorferry::{Checkpoint, Device, Group};
/// # async fn run(device: &Device, rank: u32, id: [u8; 128]) -> tensorferry::Result<()> {
/// let group = Group::join(device, rank, 8, id, Duration::from_secs(60)).await?;
/// let weights = group.load(&Checkpoint::open("models/llama")?).await?;
/// match rank {
///     0 => group.send(1, &weights["lm_head.weight"]).await?,
///     1 => println!("{:?}", group.recv(0).await?.into_tensor()?),
///     _ => {}
/// }
/// # Ok(())
/// # }
/// ```
pub struct Group {
    channel: Arc<Channel>,
    /// `None` only while it is dropped.
    worker: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
    unfinished: Arc<AtomicUsize>,
    process: Process,
}

type Job = Box<dyn FnOnce(&Channel) + Send>;

impl Group {
    /// A new `ncclUniqueId`. One process makes it, gives it to all ranks, and runs until they have joined.
    pub fn unique_id() -> Result<[u8; 128]> {
        nccl::unique_id()
    }

    /// Joins the `size` ranks that have this `id`, as one from 0 to `size - 1`.
    ///
    /// `timeout` is the longest wait for the others: here, for their next call, and within a call.
    pub fn join(
        device: &Device,
        rank: u32,
        size: u32,
        id: [u8; 128],
        timeout: Duration,
    ) -> Completion<'static, Self> {
        Self::connect(device, timeout, move |stream| {
            if rank >= size || i32::try_from(size).is_err() {
                return Err(invalid(format!("{size} ranks have no rank {rank}")));
            }
            Communicator::join(stream, rank, size, id)
        })
    }

    /// Makes a group of the ranks of the application's `ncclComm_t`, all of which call this.
    ///
    /// The group splits off a communicator of its own. So its calls need no order with those of the
    /// application, and its failure leaves the application's communicator alone.
    ///
    /// # Safety
    ///
    /// The communicator is of the process's one NCCL library. It lives, and nothing else uses it, until
    /// `owner` is dropped. That is before this completes, unless it times out.
    pub unsafe fn adopt(
        device: &Device,
        communicator: *mut c_void,
        owner: impl Any + Send,
        timeout: Duration,
    ) -> Completion<'static, Self> {
        let parent = AtomicPtr::new(communicator);
        Self::connect(device, timeout, move |stream| {
            let _owner = owner;
            match parent.into_inner() {
                parent if parent.is_null() => Err(invalid("the communicator is null".into())),
                // SAFETY: the caller's promise.
                parent => unsafe { Communicator::split(stream, parent) },
            }
        })
    }

    fn connect(
        device: &Device,
        timeout: Duration,
        make: impl FnOnce(&ComputeStream) -> Result<Communicator> + Send + 'static,
    ) -> Completion<'static, Self> {
        let (result, completion) = promise(device);
        let failure = result.clone();
        let connect = move |stream| {
            let channel = Arc::new(Channel::connect(stream, timeout, make)?);
            let (jobs, queue) = mpsc::channel::<Job>();
            let own = channel.clone();
            let worker = spawn("ferry-group", move || queue.iter().for_each(|job| job(&own)));
            let worker = Some((jobs, worker.inspect_err(|_| channel.close(false))?));
            Ok(Self { channel, worker, unfinished: Arc::default(), process: Process::current() })
        };
        let started = device
            .create_stream()
            .and_then(|stream| spawn("ferry-join", move || drop(result.try_send(connect(stream)))));
        started.err().map(|error| failure.try_send(Err(error)));
        completion.label("joining the group")
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> u32 {
        self.channel.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.channel.size
    }

    /// Sends a tensor or a tree to the rank `to`, and completes when that has [received](Self::recv) it.
    /// So of two ranks that trade, one has to receive first.
    pub fn send(&self, to: u32, message: impl Into<Message>) -> Completion<'static, ()> {
        let route = Route { from: self.rank(), to: Some(to) };
        let message = message.into();
        self.call_with(to, move |channel| channel.relay(route, Some(message)).map(drop))
    }

    /// Receives what the rank `from` sends next, whatever its dtypes and shapes.
    pub fn recv(&self, from: u32) -> Completion<'static, Message> {
        let route = Route { from, to: Some(self.rank()) };
        self.call_with(from, move |channel| channel.relay(route, None))
    }

    /// Gives every rank the message of `root`. All call this, and only `root` gives one.
    pub fn broadcast(&self, root: u32, message: Option<Message>) -> Completion<'static, Message> {
        self.call(move |channel| channel.relay(Route { from: root, to: None }, message))
    }

    /// Gives every rank the messages of all, in the order of the ranks. Their sizes may differ.
    pub fn all_gather(&self, message: impl Into<Message>) -> Completion<'static, Vec<Message>> {
        let message = message.into();
        self.call(move |channel| channel.all_gather(message))
    }

    /// As [`Checkpoint::load`] on every rank, each of which reads only its share of the bytes.
    ///
    /// The ranks' checkpoints must have the same [fingerprint](Checkpoint::fingerprint). The futures of a
    /// [`RangeReader`](crate::RangeReader) are polled on the group's thread.
    pub fn load(&self, checkpoint: &Checkpoint) -> Completion<'static, BTreeMap<String, Tensor>> {
        let checkpoint = checkpoint.clone();
        self.call(move |channel| channel.load(&checkpoint))
    }

    fn call_with<T: Send + 'static>(
        &self,
        peer: u32,
        work: impl FnOnce(&Channel) -> Result<T> + Send + 'static,
    ) -> Completion<'static, T> {
        self.call(move |channel| match peer {
            _ if peer == channel.rank => Err(invalid(format!("rank {peer} is this one"))),
            _ if peer >= channel.size => {
                Err(invalid(format!("{} ranks have no rank {peer}", channel.size)))
            }
            _ => work(channel),
        })
    }

    fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Channel) -> Result<T> + Send + 'static,
    ) -> Completion<'static, T> {
        let (result, completion) = promise(self.channel.device());
        let unfinished = self.unfinished.clone();
        let job = move |channel: &Channel| {
            let outcome = channel.check().and_then(|()| {
                let outcome = catch_unwind(AssertUnwindSafe(|| work(channel)));
                outcome.unwrap_or_else(|panic| Err(channel.fail(panic_error("a call", &*panic))))
            });
            unfinished.fetch_sub(1, Ordering::AcqRel);
            drop(result.try_send(outcome));
        };
        // In a forked child, the completion says why it fails.
        if let Some((jobs, _)) = self.worker.as_ref().filter(|_| self.process.is_current()) {
            self.unfinished.fetch_add(1, Ordering::AcqRel);
            drop(jobs.send(Box::new(job)));
        }
        completion
    }
}

fn promise<T: Send + 'static>(
    device: &Device,
) -> (async_channel::Sender<Result<T>>, Completion<'static, T>) {
    let (sender, receiver) = async_channel::bounded(1);
    let ended = || Err(Error::new(ErrorKind::Backend, "the group's thread has ended"));
    (
        sender,
        completion_on(device, async move { receiver.recv().await.unwrap_or_else(|_| ended()) }),
    )
}

fn invalid(why: String) -> Error {
    Error::new(ErrorKind::InvalidInput, why)
}

impl Drop for Group {
    fn drop(&mut self) {
        let worker = self.worker.take();
        if !self.process.is_current() {
            return std::mem::forget((worker, self.channel.clone()));
        }
        let is_idle = self.unfinished.load(Ordering::Acquire) == 0;
        self.channel.close(is_idle);
        // A busy one may be waiting for a slow file, and ends by itself.
        if let Some((jobs, thread)) = worker.filter(|_| is_idle) {
            drop(jobs);
            drop(thread.join());
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Group(rank {} of {}, on {})",
            self.rank(),
            self.size(),
            self.channel.device().id()
        )
    }
}
