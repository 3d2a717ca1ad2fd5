//! Lets launches that follow each other closely share a submission, which costs several times what one does.
//!
//! A thread submits whatever has gathered while it was busy with the batch before, so no launch waits for
//! a later one. Every other operation submits the batch first, which keeps the order.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use tensorferry_core::__private::Mutex;
use tensorferry_core::Result;
use tensorferry_core::backend::{Argument, Program, Signal};

use crate::context::Context;
use crate::program::{Dispatch, SCALARS_ROOM, WgpuProgram};

/// A caller that gets this far ahead of the thread submits the batch itself.
const MAX_BATCH: usize = 256;
/// Large grids gain nothing by sharing a submission, and together might outlast the driver's watchdog.
const MAX_WORKGROUPS: u64 = 1 << 16;

/// A device's launches that have yet to be submitted.
#[derive(Default)]
pub(crate) struct Launches {
    state: Mutex<State>,
    /// It is held from taking a batch until that is submitted.
    submitting: Mutex<()>,
}

#[derive(Default)]
struct State {
    batch: Option<Batch>,
    is_exposed: bool,
}

#[derive(Default)]
struct Batch {
    /// Each with the offset of its scalars, which end at `scalars_end`.
    launches: Vec<(Launch, usize)>,
    scalars_end: usize,
    workgroups: u64,
    done: Arc<Signal>,
}

/// A launch that its program has checked.
pub(crate) struct Launch {
    pub program: Arc<dyn Program>,
    pub grid: [u32; 3],
    pub arguments: Vec<Argument>,
}

impl Context {
    /// Adds a launch to the batch, and returns that batch's signal. It gives the launch back if it may not wait.
    pub fn defer_launch(&self, launch: Launch, scalars_len: usize) -> Result<Arc<Signal>, Launch> {
        let mut state = self.launches.state.lock();
        if state.is_exposed {
            return Err(launch);
        }
        let batch = state.batch.get_or_insert_default();
        let alignment = self.limits.min_uniform_buffer_offset_alignment as usize;
        let offset = batch.scalars_end.next_multiple_of(alignment);
        let end = offset + scalars_len;
        let own = launch.grid.iter().fold(1u64, |all, &count| all.saturating_mul(count.into()));
        let workgroups = batch.workgroups.saturating_add(own);
        let fits =
            batch.launches.len() < MAX_BATCH && end <= SCALARS_ROOM && workgroups <= MAX_WORKGROUPS;
        if !fits && !batch.launches.is_empty() {
            drop(state);
            self.flush_launches();
            return self.defer_launch(launch, scalars_len);
        }
        batch.scalars_end = end;
        batch.workgroups = workgroups;
        batch.launches.push((launch, offset));
        Ok(batch.done.clone())
    }

    /// Submits a launch by itself, behind the batch. Returns its signal, and the verdicts that a browser gives later.
    pub fn launch_now(&self, launch: Launch) -> Result<(Arc<Signal>, Vec<Arc<Signal>>)> {
        self.flush_launches();
        self.run_due_callbacks();
        let alone = Batch { launches: vec![(launch, 0)], ..Batch::default() };
        Ok((alone.done.clone(), alone.submit(self)?))
    }

    /// For when other code gets the queue: it counts on our work being there once our call has returned.
    #[cfg(feature = "wgpu-31")]
    pub fn stop_batching(&self) {
        self.launches.state.lock().is_exposed = true;
        self.flush_launches();
    }

    /// Submits the batch, whose signal tells how that went.
    pub fn flush_launches(&self) {
        let _submitting = self.launches.submitting.lock();
        let batch = self.launches.state.lock().batch.take();
        drop(batch.map(|batch| batch.submit(self)));
    }
}

impl Batch {
    /// Returns a browser's verdicts, or why nothing was submitted.
    fn submit(self, context: &Context) -> Result<Vec<Arc<Signal>>> {
        let Self { launches, done, .. } = self;
        let bind = |(launch, offset): (Launch, usize)| {
            let program = launch.program.downcast::<WgpuProgram>()?;
            Ok((program.bind(launch.grid, &launch.arguments)?, offset))
        };
        let bound = context.catching(|| launches.into_iter().map(bind).collect::<Result<Vec<_>>>());
        let (dispatches, bound) = bound.inspect_err(|error| done.finish(Err(error.clone())))?;
        let (outcome, submitted) =
            match context.catching(|| context.submit(encode(context, &dispatches))) {
                Ok((_, verdict)) => (Ok(()), verdict),
                Err(error) => (Err(error), None),
            };
        context.finish_behind_queue(done, outcome);
        let compiled = dispatches.into_iter().map(|(dispatch, _)| dispatch.compiled);
        Ok(compiled.chain([bound, submitted]).flatten().collect())
    }
}

fn encode(context: &Context, dispatches: &[(Dispatch, usize)]) -> wgpu::CommandEncoder {
    let mut encoder = context.device.create_command_encoder(&Default::default());
    let asides = dispatches.iter().flat_map(|(dispatch, _)| &dispatch.asides);
    asides.for_each(|aside| aside.fill(&mut encoder));
    let mut pass = encoder.begin_compute_pass(&Default::default());
    let mut uniform = Vec::new();
    for (Dispatch { pipeline, bind_group, grid: [x, y, z], scalars, .. }, offset) in dispatches {
        uniform.resize(*offset, 0);
        uniform.extend(scalars);
        pass.set_pipeline(pipeline);
        pass.set_bind_group(
            0,
            bind_group,
            (!scalars.is_empty()).then_some(*offset as u32).as_slice(),
        );
        pass.dispatch_workgroups(*x, *y, *z);
    }
    drop(pass);
    if let Some(buffer) = dispatches.iter().find_map(|(dispatch, _)| dispatch.uniform.as_ref()) {
        context.queue.write_buffer(buffer, 0, &uniform);
    }
    encoder
}

/// The thread that submits a device's batches.
pub(crate) struct Submitter(Option<(SyncSender<()>, JoinHandle<()>)>);

impl Submitter {
    /// `None` if the system has no thread to give, as a browser never has.
    pub fn start(context: Arc<Context>) -> Option<Self> {
        let (bell, rings) = sync_channel(1);
        let run = move || rings.iter().for_each(|()| context.flush_launches());
        #[cfg(not(target_family = "wasm"))]
        let thread = std::thread::Builder::new().name("ferry-submit".into()).spawn(run).ok();
        #[cfg(target_family = "wasm")]
        let (thread, _) = (None, run);
        Some(Self(Some((bell, thread?))))
    }

    pub fn wake(&self) {
        // If the channel is full, the thread has yet to take the batch.
        self.0.iter().for_each(|(bell, _)| _ = bell.try_send(()));
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        if let Some((bell, thread)) = self.0.take() {
            drop(bell);
            drop(thread.join());
        }
    }
}
