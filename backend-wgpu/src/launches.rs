//! Lets launches that follow each other closely share a submission, which costs several times what one does.
//!
//! A thread submits whatever has gathered while it was busy with the batch before, so no launch waits for
//! a later one. Every other operation submits the batch first, which keeps the order.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use tensorferry_core::__private::Mutex;
use tensorferry_core::backend::{HAS_THREADS, Signal};

use crate::context::Context;
use crate::program::{Dispatch, SCALARS_ROOM};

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
    /// Each with the offset of its scalars.
    dispatches: Vec<(Dispatch, u32)>,
    scalars: Vec<u8>,
    done: Arc<Signal>,
}

impl Context {
    /// Adds a launch to the batch. Returns the batch's signal, and whether it may be submitted later.
    pub fn add_launch(&self, dispatch: Dispatch) -> (Arc<Signal>, bool) {
        let mut state = self.launches.state.lock();
        let batch = state.batch.get_or_insert_default();
        let alignment = self.limits.min_uniform_buffer_offset_alignment as usize;
        let offset = batch.scalars.len().next_multiple_of(alignment);
        if batch.dispatches.len() == MAX_BATCH || offset + dispatch.scalars.len() > SCALARS_ROOM {
            drop(state);
            self.submit_launches();
            return self.add_launch(dispatch);
        }
        batch.scalars.resize(offset, 0);
        batch.scalars.extend(&dispatch.scalars);
        batch.dispatches.push((dispatch, offset as u32));
        (batch.done.clone(), HAS_THREADS && !state.is_exposed && !self.is_shared)
    }

    /// For when other code gets the queue: it counts on our work being there once our call has returned.
    #[cfg(feature = "wgpu-31")]
    pub fn stop_batching(&self) {
        self.launches.state.lock().is_exposed = true;
        self.submit_launches();
    }

    /// Returns a browser's verdict, which comes later.
    pub fn submit_launches(&self) -> Option<Arc<Signal>> {
        let _submitting = self.launches.submitting.lock();
        let batch = self.launches.state.lock().batch.take()?;
        let submitted = self.catching(|| self.submit(batch.encode(self)));
        let (outcome, verdict) = match submitted {
            Ok((_, verdict)) => (Ok(()), verdict),
            Err(error) => (Err(error), None),
        };
        self.finish_behind_queue(batch.done, outcome);
        verdict
    }
}

impl Batch {
    fn encode(&self, context: &Context) -> wgpu::CommandEncoder {
        if let Some(buffer) = context.scalars.get().filter(|_| !self.scalars.is_empty()) {
            context.queue.write_buffer(buffer, 0, &self.scalars);
        }
        let mut encoder = context.device.create_command_encoder(&Default::default());
        let asides = self.dispatches.iter().flat_map(|(dispatch, _)| &dispatch.asides);
        asides.for_each(|aside| aside.fill(&mut encoder));
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (Dispatch { pipeline, bind_group, grid: [x, y, z], scalars, .. }, offset) in
            &self.dispatches
        {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bind_group, (!scalars.is_empty()).then_some(*offset).as_slice());
            pass.dispatch_workgroups(*x, *y, *z);
        }
        drop(pass);
        encoder
    }
}

/// The thread that submits a device's batches.
pub(crate) struct Submitter(Option<(SyncSender<()>, JoinHandle<()>)>);

impl Submitter {
    pub fn start(context: Arc<Context>) -> Self {
        let (bell, rings) = sync_channel(1);
        let run = move || rings.iter().for_each(|()| drop(context.submit_launches()));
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
