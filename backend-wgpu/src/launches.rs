//! Lets launches that follow each other closely share a submission, which costs several times what one does.
//!
//! A thread submits whatever has gathered while it was busy with the batch before, so no launch waits for
//! a later one. Every other operation submits the batch first, which keeps the order.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use tensorferry_core::__private::Mutex;
use tensorferry_core::Result;
use tensorferry_core::backend::{Argument, HAS_THREADS, Program, Signal};

use crate::context::Context;
use crate::program::{Dispatch, SCALARS_ROOM, WgpuProgram};

/// A caller that gets this far ahead of the thread submits the batch itself.
const MAX_BATCH: usize = 256;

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
    done: Arc<Signal>,
}

/// A launch that its program has checked.
pub(crate) struct Launch {
    pub program: Arc<dyn Program>,
    pub grid: [u32; 3],
    pub arguments: Vec<Argument>,
}

impl Context {
    /// Adds a launch to the batch. Returns the batch's signal, and whether it may be submitted later.
    pub fn add_launch(&self, launch: Launch, scalars_len: usize) -> (Arc<Signal>, bool) {
        let mut state = self.launches.state.lock();
        let batch = state.batch.get_or_insert_default();
        let alignment = self.limits.min_uniform_buffer_offset_alignment as usize;
        let offset = batch.scalars_end.next_multiple_of(alignment);
        let end = offset + scalars_len;
        if batch.launches.len() == MAX_BATCH || end > SCALARS_ROOM {
            drop(state);
            self.flush_launches();
            return self.add_launch(launch, scalars_len);
        }
        batch.scalars_end = end;
        batch.launches.push((launch, offset));
        (batch.done.clone(), HAS_THREADS && !state.is_exposed && !self.is_shared)
    }

    /// For when other code gets the queue: it counts on our work being there once our call has returned.
    #[cfg(feature = "wgpu-31")]
    pub fn stop_batching(&self) {
        self.launches.state.lock().is_exposed = true;
        self.flush_launches();
    }

    /// Submits the batch, whose signal tells how that went.
    pub fn flush_launches(&self) {
        drop(self.submit_launches());
    }

    /// The same. It returns the verdicts that a browser gives later, or why nothing was submitted.
    pub fn submit_launches(&self) -> Result<Vec<Arc<Signal>>> {
        let _submitting = self.launches.submitting.lock();
        let Some(Batch { launches, done, .. }) = self.launches.state.lock().batch.take() else {
            return Ok(Vec::new());
        };
        let bind = |(launch, offset): (Launch, usize)| {
            Ok((
                launch.program.downcast::<WgpuProgram>()?.bind(launch.grid, &launch.arguments)?,
                offset,
            ))
        };
        let bound = self.catching(|| launches.into_iter().map(bind).collect::<Result<Vec<_>>>());
        let (dispatches, bound) = bound.inspect_err(|error| done.finish(Err(error.clone())))?;
        let (outcome, submitted) = match self.catching(|| self.submit(encode(self, &dispatches))) {
            Ok((_, verdict)) => (Ok(()), verdict),
            Err(error) => (Err(error), None),
        };
        self.finish_behind_queue(done, outcome);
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
    if let Some(buffer) = context.scalars.get().filter(|_| !uniform.is_empty()) {
        context.queue.write_buffer(buffer, 0, &uniform);
    }
    encoder
}

/// The thread that submits a device's batches.
pub(crate) struct Submitter(Option<(SyncSender<()>, JoinHandle<()>)>);

impl Submitter {
    pub fn start(context: Arc<Context>) -> Self {
        let (bell, rings) = sync_channel(1);
        let run = move || rings.iter().for_each(|()| context.flush_launches());
        #[cfg(not(target_family = "wasm"))]
        let thread = std::thread::Builder::new().name("ferry-submit".into()).spawn(run).ok();
        #[cfg(target_family = "wasm")]
        let (thread, _) = (None, run);
        Self(thread.map(|thread| (bell, thread)))
    }

    /// `false` if the system had no thread to give.
    pub fn wake(&self) -> bool {
        // If the channel is full, the thread has yet to take the batch.
        self.0.as_ref().map(|(bell, _)| bell.try_send(())).is_some()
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
