use std::sync::Arc;

use tensorferry_core::backend::{Argument, COPY_ALIGNMENT, Event, Program, Signal, Span, Stream};
use tensorferry_core::{Error, ErrorKind, Result};
use wgpu::{Buffer, BufferUsages, CommandEncoder};

use crate::context::Context;
use crate::event::WgpuEvent;
use crate::memory::{buffer_of, create_buffer, device_buffer_of};
use crate::program::WgpuProgram;
use crate::shaders::Shaders;

/// The device's queue. Each operation is one submission.
pub(crate) struct WgpuStream {
    context: Arc<Context>,
    shaders: Shaders,
    submission: Option<wgpu::SubmissionIndex>,
    /// What the next event waits for, besides the queue.
    parts: Vec<Arc<Signal>>,
}

/// What an operation is recorded with.
struct Recording<'a> {
    context: &'a Context,
    shaders: &'a mut Shaders,
    encoder: CommandEncoder,
    parts: &'a mut Vec<Arc<Signal>>,
}

impl WgpuStream {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, shaders: Shaders::new(), submission: None, parts: Vec::new() }
    }

    fn submit(&mut self, record: impl FnOnce(&mut Recording<'_>) -> Result<()>) -> Result<()> {
        let Self { context, shaders, submission, parts } = self;
        let ((), late_errors) = context.catching(|| {
            let encoder = context.device.create_command_encoder(&Default::default());
            let mut recording = Recording { context, shaders, encoder, parts };
            record(&mut recording)?;
            *submission = context.queue.submit([recording.encoder.finish()]).or(submission.take());
            Ok(())
        })?;
        parts.extend(late_errors);
        Ok(())
    }
}

impl Recording<'_> {
    /// # Safety
    ///
    /// Nothing else accesses `dst` until the next event is done.
    unsafe fn copy_to_host(&mut self, src: &Buffer, offset: u64, dst: &Span) {
        if let Some(buffer) = buffer_of(dst) {
            self.encoder.copy_buffer_to_buffer(src, offset, buffer, dst.offset(), dst.size());
            // This barrier makes the bytes visible to the host.
            let to_host = wgpu::BufferTransition { buffer, state: wgpu::BufferUses::MAP_READ };
            self.encoder.transition_resources([to_host].into_iter(), std::iter::empty());
            return;
        }
        let bounce = create_buffer(
            self.context,
            dst.size(),
            BufferUsages::MAP_READ | BufferUsages::COPY_DST,
        );
        self.encoder.copy_buffer_to_buffer(src, offset, &bounce, 0, dst.size());
        let copied = Unanswered(Arc::default());
        self.parts.push(copied.0.clone());
        let (mapped, dst) = (bounce.clone(), dst.clone());
        self.encoder.map_buffer_on_submit(&bounce, wgpu::MapMode::Read, .., move |outcome| {
            let view =
                outcome.map_err(failed).and_then(|()| mapped.get_mapped_range(..).map_err(failed));
            // SAFETY: the event is not done before this signal is.
            copied
                .0
                .finish(view.map(|view| unsafe { dst.host_bytes_mut() }.copy_from_slice(&view)));
        });
    }
}

/// Fails its signal if wgpu drops the callback without calling it.
struct Unanswered(Arc<Signal>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        if self.0.status().is_pending() {
            self.0.finish(Err(failed("the work was dropped")));
        }
    }
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Backend, format!("wgpu: {error}"))
}

// SAFETY: each command covers exactly its spans, and an event waits for the queue and for every
// callback that writes host memory.
unsafe impl Stream for WgpuStream {
    unsafe fn copy_to_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        self.submit(|recording| {
            let (to, encoder) = (device_buffer_of(dst)?, &mut recording.encoder);
            if let Some(from) = buffer_of(src) {
                encoder.copy_buffer_to_buffer(from, src.offset(), to, dst.offset(), src.size());
                return Ok(());
            }
            // Not `write_buffer`, which loses the device when it runs out of memory.
            let bounce = create_buffer(
                recording.context,
                src.size(),
                BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
            );
            // SAFETY: the caller lets `src` be read during this call.
            bounce
                .get_mapped_range_mut(..)
                .map_err(failed)?
                .copy_from_slice(unsafe { src.host_bytes() });
            bounce.unmap();
            encoder.copy_buffer_to_buffer(&bounce, 0, to, dst.offset(), src.size());
            Ok(())
        })
    }

    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()> {
        self.submit(|recording| {
            let from = device_buffer_of(src)?;
            // SAFETY: the same contract.
            unsafe { recording.copy_to_host(from, src.offset(), dst) };
            Ok(())
        })
    }

    unsafe fn copy_on_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        self.submit(|Recording { context, shaders, encoder, .. }| {
            let (from, to) = (device_buffer_of(src)?, device_buffer_of(dst)?);
            if from == to
                || !(src.offset() | dst.offset() | src.size()).is_multiple_of(COPY_ALIGNMENT)
            {
                return shaders.copy(context, encoder, src, dst);
            }
            encoder.copy_buffer_to_buffer(from, src.offset(), to, dst.offset(), src.size());
            Ok(())
        })
    }

    unsafe fn zero(&mut self, dst: &Span) -> Result<()> {
        self.submit(|recording| {
            device_buffer_of(dst)
                .map(|to| recording.encoder.clear_buffer(to, dst.offset(), Some(dst.size())))
        })
    }

    unsafe fn checksum(&mut self, src: &Span, dst: &Span) -> Result<()> {
        self.submit(|recording| {
            let sum = recording.shaders.checksum(recording.context, &mut recording.encoder, src)?;
            // SAFETY: the same contract.
            unsafe { recording.copy_to_host(&sum, 0, dst) };
            Ok(())
        })
    }

    unsafe fn launch(
        &mut self,
        program: &Arc<dyn Program>,
        grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        self.submit(|recording| {
            program.downcast::<WgpuProgram>()?.record(&mut recording.encoder, grid, arguments)
        })
    }

    fn wait(&mut self, _event: &Arc<dyn Event>) -> Result<()> {
        // Every event of this device is on this queue already.
        Ok(())
    }

    fn signal(&mut self) -> Arc<dyn Event> {
        let (mut parts, done) = (std::mem::take(&mut self.parts), Unanswered(Arc::default()));
        parts.push(done.0.clone());
        self.context.queue.on_submitted_work_done(move || done.0.finish(Ok(())));
        Arc::new(WgpuEvent {
            context: self.context.clone(),
            submission: self.submission.clone(),
            parts,
        })
    }
}
