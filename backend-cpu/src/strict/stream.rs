//! Checks each operation as it is queued, and leaves running it to the schedule.

use std::any::Any;
use std::sync::Arc;
use std::task::{Poll, Waker};

use tensorferry_core::__private::{Preparation, Routine, pack};
use tensorferry_core::Result;
use tensorferry_core::backend::{
    Argument, COPY_ALIGNMENT, Event, Executor, Piece, Program, Signal, Span, Stream, StridedCopy,
    TensorArgument,
};

use super::accesses::{Access, Operation};
use super::allocator::{Poison, plain};
use super::faults::Lever;
use super::order::{StreamId, VectorClock};
use super::platform::StrictProgram;
use super::world::World;
use super::{Request, ViolationKind};
use crate::jobs::{self, Job};

pub(super) struct StrictStream {
    world: Arc<World>,
    id: StreamId,
    losses: u64,
}

/// A span that an operation is given, whether it writes it, and what it must be aligned to.
type Use<'a> = (&'a Span, bool, u64);

impl StrictStream {
    pub fn new(world: Arc<World>, losses: u64) -> Result<Self> {
        let mut state = world.lock();
        state.admit_at_once(Request::CreateStream, losses)?;
        let id = state.schedule.add_stream(losses);
        drop(state);
        Ok(Self { world, id, losses })
    }

    /// Queues a job that accesses `uses`, and nothing else.
    fn queue(
        &mut self,
        request: Request,
        what: String,
        uses: &[Use<'_>],
        job: Box<dyn Job>,
    ) -> Result<()> {
        let accesses = uses.iter().map(|&(span, writes, _)| Access::of(span, writes)).collect();
        let mut state = self.world.lock();
        let lever = state.admit(request, self.losses)?;
        state.operations += 1;
        let operation = Operation { number: state.operations, what, stream: self.id, accesses };
        if let Some(breach) = breach_of_contract(&operation, uses) {
            let message = format!("{operation} {breach}");
            return Err(state.violations.report(ViolationKind::Contract, message));
        }
        for access in &operation.accesses {
            state.check_access(&operation, Some(self.id), access)?;
        }
        let operation = Arc::new(operation);
        state.order.add(self.id, operation.clone());
        let queue = state.schedule.queue(self.id);
        let job = match lever {
            Some(Lever::Fail(_)) => spoil(job, request, uses),
            Some(Lever::Hold(gate)) => {
                queue.open.waits.push(gate);
                job
            }
            None => job,
        };
        queue.push(operation, job);
        Ok(())
    }

    /// # Safety
    ///
    /// As for the copies of [`Stream`].
    unsafe fn copy(
        &mut self,
        request: Request,
        pairs: &[(&Span, &Span)],
        alignment: u64,
    ) -> Result<()> {
        let uses =
            pairs.iter().flat_map(|&(src, dst)| [(src, false, alignment), (dst, true, alignment)]);
        if let Some((src, dst)) = pairs.iter().find(|(src, dst)| src.size() != dst.size()) {
            let message = format!("a copy goes from {} bytes to {}", src.size(), dst.size());
            return Err(self.world.lock().violations.report(ViolationKind::Contract, message));
        }
        let copies = pairs.iter().map(|(src, dst)| (plain(src), plain(dst))).collect();
        let what = match request {
            Request::CopyToDevice => "a copy to the device",
            Request::CopyToHost => "a copy to the host",
            _ => "a copy on the device",
        };
        // SAFETY: the same contract.
        self.queue(request, what.into(), &uses.collect::<Vec<_>>(), unsafe { jobs::copy(copies) })
    }
}

fn breach_of_contract(operation: &Operation, uses: &[Use<'_>]) -> Option<String> {
    let is_ragged = |&&(span, _, alignment): &&Use<'_>| {
        span.size() == 0 || !(span.offset() | span.size()).is_multiple_of(alignment)
    };
    if let Some((span, _, alignment)) = uses.iter().find(is_ragged) {
        let size = span.size();
        let offset = span.offset();
        return Some(format!(
            "has {size} bytes at offset {offset}, which are empty or not aligned to {alignment}"
        ));
    }
    let mut sorted: Vec<_> = operation.accesses.iter().collect();
    sorted.sort_by_key(|access| access.addresses.start);
    // How far the reads and the writes so far reach.
    let mut reach = [0; 2];
    let aliases = sorted.iter().any(|access| {
        let limit = if access.writes { reach[0].max(reach[1]) } else { reach[1] };
        let own = &mut reach[usize::from(access.writes)];
        *own = access.addresses.end.max(*own);
        access.addresses.start < limit
    });
    aliases.then(|| "writes bytes that it is also given elsewhere".into())
}

/// A job that fails in place of `job`, and leaves garbage where that would have written.
fn spoil(job: Box<dyn Job>, request: Request, uses: &[Use<'_>]) -> Box<dyn Job> {
    let written: Vec<_> = uses.iter().filter(|span| span.1).map(|(span, ..)| plain(span)).collect();
    Box::new(move || {
        drop(job);
        // SAFETY: the job that this replaces would write the same spans now.
        written.into_iter().for_each(|span| drop(unsafe { Poison::new(span) }));
        Err(request.refusal())
    })
}

fn plain_tensor(tensor: &TensorArgument) -> TensorArgument {
    let mut tensor = tensor.clone();
    tensor.span = tensor.span.as_ref().map(plain);
    tensor
}

fn use_of(tensor: &TensorArgument) -> Option<Use<'_>> {
    Some((tensor.span.as_ref()?, tensor.writable, COPY_ALIGNMENT))
}

// SAFETY: each job touches only its spans, and has ended when its submission's signal finishes.
unsafe impl Stream for StrictStream {
    unsafe fn copy_to_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.copy(Request::CopyToDevice, &[(src, dst)], COPY_ALIGNMENT) }
    }

    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.copy(Request::CopyToHost, &[(src, dst)], COPY_ALIGNMENT) }
    }

    unsafe fn scatter(&mut self, pieces: &[Piece]) -> Result<()> {
        let pairs: Vec<_> = pieces.iter().map(|piece| (&piece.host, &piece.device)).collect();
        // SAFETY: the same contract.
        unsafe { self.copy(Request::CopyToDevice, &pairs, Piece::ALIGNMENT) }
    }

    unsafe fn gather(&mut self, pieces: &[Piece]) -> Result<()> {
        let pairs: Vec<_> = pieces.iter().map(|piece| (&piece.device, &piece.host)).collect();
        // SAFETY: the same contract.
        unsafe { self.copy(Request::CopyToHost, &pairs, Piece::ALIGNMENT) }
    }

    unsafe fn copy_on_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.copy(Request::CopyOnDevice, &[(src, dst)], 1) }
    }

    unsafe fn copy_strided(&mut self, src: &Span, dst: &Span, copy: &StridedCopy) -> Result<()> {
        // SAFETY: the same contract.
        let job = unsafe { jobs::copy_strided(plain(src), plain(dst), copy.clone()) };
        let uses = [(src, false, 1), (dst, true, 1)];
        self.queue(Request::CopyOnDevice, "a strided copy".into(), &uses, job)
    }

    unsafe fn copy_from_peer(&mut self, _: &dyn Executor, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the same contract, since the peer is on this card.
        unsafe { self.copy(Request::CopyOnDevice, &[(src, dst)], COPY_ALIGNMENT) }
    }

    unsafe fn zero(&mut self, dst: &Span) -> Result<()> {
        // SAFETY: the same contract.
        let job = unsafe { jobs::zero(plain(dst)) };
        self.queue(Request::Zero, "zeroing".into(), &[(dst, true, COPY_ALIGNMENT)], job)
    }

    unsafe fn checksum(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the same contract.
        let job = unsafe { jobs::checksum(plain(src), plain(dst)) };
        self.queue(Request::Checksum, "a checksum".into(), &[(src, false, 1), (dst, true, 4)], job)
    }

    unsafe fn launch(
        &mut self,
        program: &Arc<dyn Program>,
        grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        let source = program.downcast::<StrictProgram>()?.source.clone();
        let mut uses = Vec::new();
        let mut plain_arguments = arguments.to_vec();
        for pair in arguments.iter().zip(&mut plain_arguments) {
            match pair {
                (Argument::Tensor(tensor), Argument::Tensor(copy)) => {
                    uses.extend(use_of(tensor));
                    *copy = plain_tensor(tensor);
                }
                (Argument::Tuple(tuple), Argument::Tuple(copy)) => {
                    uses.extend(tuple.table.iter().map(|table| (table, false, 8)));
                    uses.extend(tuple.leaves.leaves().filter_map(use_of));
                    copy.table = tuple.table.as_ref().map(plain);
                    copy.leaves = tuple.leaves.map(plain_tensor);
                }
                _ => {}
            }
        }
        let what = format!("the kernel from {}", source.origin());
        // SAFETY: the same contract.
        self.queue(Request::Launch, what, &uses, unsafe {
            jobs::launch(source, grid, plain_arguments)
        })
    }

    fn preparation(&mut self, _: Routine<'_>) -> Option<Preparation> {
        None
    }

    unsafe fn run_codec(&mut self, job: &pack::Job) -> Result<()> {
        let unpacks = matches!(job.step, pack::Step::Unpack { .. });
        let uses = [(&job.raw, unpacks, 1), (&job.host, !unpacks, 1)];
        let plain_job = pack::Job { raw: plain(&job.raw), host: plain(&job.host), ..job.clone() };
        let what = if unpacks { "unpacking" } else { "packing" };
        // SAFETY: the same contract.
        self.queue(Request::Pack, what.into(), &uses, unsafe { jobs::codec(plain_job) })
    }

    fn wait(&mut self, event: &Arc<dyn Event>) -> Result<()> {
        let mut state = self.world.lock();
        let ours = (&**event as &dyn Any).downcast_ref::<StrictEvent>();
        let Some(event) = ours.filter(|event| Arc::ptr_eq(&event.world, &self.world)) else {
            let message = format!("stream {} waits for an event of another device", self.id);
            return Err(state.violations.report(ViolationKind::Contract, message));
        };
        state.admit_at_once(Request::Wait, self.losses)?;
        state.order.wait(self.id, &event.clock);
        state.schedule.queue(self.id).open.waits.push(event.done.clone());
        Ok(())
    }

    fn signal(&mut self) -> Arc<dyn Event> {
        let mut state = self.world.lock();
        let clock = state.order.signal(self.id);
        let done = state.schedule.signal(self.id);
        Arc::new(StrictEvent { world: self.world.clone(), clock, done })
    }
}

impl Drop for StrictStream {
    fn drop(&mut self) {
        self.signal().block();
        let mut state = self.world.lock();
        state.order.remove(self.id);
        let queue = state.schedule.remove_stream(self.id);
        drop(state);
        drop(queue);
    }
}

struct StrictEvent {
    world: Arc<World>,
    clock: VectorClock,
    done: Arc<Signal>,
}

impl Event for StrictEvent {
    fn status(&self) -> Poll<Result<()>> {
        let status = self.done.status();
        if status.is_ready() {
            self.world.lock().order.observe(&self.clock);
        }
        status
    }

    fn block(&self) {
        self.world.run_streams_until(&self.done);
        self.world.lock().order.observe(&self.clock);
    }

    fn wake_when_done(&self, waker: &Waker) -> bool {
        self.done.wake_when_done(waker)
    }
}
