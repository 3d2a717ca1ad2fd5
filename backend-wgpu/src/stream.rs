use std::sync::Arc;

use tensorferry_core::__private::{Preparation, Routine, pack};
use tensorferry_core::Result;
use tensorferry_core::backend::{
    Argument, COPY_ALIGNMENT, Event, Piece, Program, Signal, Span, Stream, StridedCopy, Timestamp,
};
use wgpu::{Buffer, BufferUsages, CommandEncoder};

use crate::context::{Context, Unanswered, failed};
use crate::event::WgpuEvent;
use crate::launches::{Launch, Submitter};
use crate::memory::{buffer_of, create_buffer, device_buffer_of, release};
use crate::program::WgpuProgram;
use crate::shaders::Shaders;

/// The device's queue. Launches may share a submission. Any other operation has its own, and packing one for each piece.
pub(crate) struct WgpuStream {
    context: Arc<Context>,
    shaders: Shaders,
    submission: Option<wgpu::SubmissionIndex>,
    /// What the next event waits for, besides the queue.
    parts: Vec<Arc<Signal>>,
    /// The signal of the last operation's batch, if that was a launch.
    launched: Option<Arc<Signal>>,
    submitter: Option<Submitter>,
}

/// What an operation is recorded with.
pub(crate) struct Recording<'a> {
    pub context: &'a Context,
    shaders: &'a mut Shaders,
    pub encoder: CommandEncoder,
    parts: &'a mut Vec<Arc<Signal>>,
}

impl WgpuStream {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            shaders: Shaders::new(),
            submission: None,
            parts: Vec::new(),
            launched: None,
            submitter: None,
        }
    }

    fn flush_launches(&mut self) {
        if self.launched.take().is_some() {
            self.context.flush_launches();
        }
    }

    fn submit(&mut self, record: impl FnOnce(&mut Recording<'_>) -> Result<()>) -> Result<()> {
        self.flush_launches();
        self.context.run_due_callbacks();
        let Self { context, shaders, submission, parts, .. } = self;
        let mut was_submitted = false;
        let outcome = context.catching(|| {
            let encoder = context.device.create_command_encoder(&Default::default());
            let mut recording = Recording { context, shaders, encoder, parts };
            record(&mut recording)?;
            (*submission, was_submitted) = (context.submit(recording.encoder)?, true);
            Ok(())
        });
        parts.extend(match outcome {
            // It may be a callback's error, and then our work has run. So this is no refusal.
            Err(error) if context.is_shared && was_submitted => {
                Some(Arc::new(Signal::finished(Err(error))))
            }
            outcome => outcome?.1,
        });
        Ok(())
    }
}

impl Recording<'_> {
    /// Copies from each first span, on the host, to its second. Ordinary memory goes through one
    /// buffer of wgpu's: not `write_buffer`, which loses the device when it runs out of memory.
    ///
    /// # Safety
    ///
    /// Nothing writes the host's spans meanwhile.
    pub unsafe fn copy_to_device(&mut self, copies: &[(&Span, &Span)]) -> Result<()> {
        // A browser has no pinned memory, and a mapping there costs two more copies, or panics.
        if cfg!(target_family = "wasm") {
            return copies.iter().try_for_each(|(src, dst)| {
                // SAFETY: the caller's promise.
                let bytes = unsafe { src.host_bytes() };
                self.context.queue.write_buffer(device_buffer_of(dst)?, dst.offset(), bytes);
                Ok(())
            });
        }
        let ordinary = copies.iter().filter(|(src, _)| buffer_of(src).is_none());
        let size = ordinary.map(|(src, _)| src.size()).sum();
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let bounce = (size > 0).then(|| create_buffer(self.context, size, usage));
        let mut view = bounce
            .as_ref()
            .map(|bounce| bounce.get_mapped_range_mut(..))
            .transpose()
            .map_err(failed)?;
        let mut filled = 0;
        for (src, dst) in copies {
            let (from, offset) = match (buffer_of(src), bounce.as_ref().zip(view.as_mut())) {
                (Some(pinned), _) => (pinned, src.offset()),
                (None, Some((bounce, view))) => {
                    let start = filled;
                    filled += src.size();
                    // SAFETY: the caller's promise.
                    view.slice(start as usize..filled as usize)
                        .copy_from_slice(unsafe { src.host_bytes() });
                    (bounce, start)
                }
                (None, None) => continue,
            };
            self.encoder.copy_buffer_to_buffer(
                from,
                offset,
                device_buffer_of(dst)?,
                dst.offset(),
                src.size(),
            );
        }
        drop(view);
        bounce.inspect(Buffer::unmap);
        Ok(())
    }

    /// Copies from each buffer, at its offset, to its span on the host.
    ///
    /// # Safety
    ///
    /// Nothing else accesses those spans until the next event is done.
    pub unsafe fn copy_to_host(&mut self, copies: &[(&Buffer, u64, &Span)]) -> Result<()> {
        let mut pinned = Vec::new();
        for (&(src, offset, dst), buffer) in
            copies.iter().filter_map(|copy| Some((copy, buffer_of(copy.2)?)))
        {
            self.encoder.copy_buffer_to_buffer(src, offset, buffer, dst.offset(), dst.size());
            if !pinned.contains(&buffer) {
                pinned.push(buffer);
            }
        }
        if !pinned.is_empty() {
            // This barrier makes the bytes visible to the host.
            let to_host =
                |buffer| wgpu::BufferTransition { buffer, state: wgpu::BufferUses::MAP_READ };
            self.encoder.transition_resources(pinned.into_iter().map(to_host), std::iter::empty());
        }

        let ordinary = || copies.iter().filter(|(_, _, dst)| buffer_of(dst).is_none());
        let size = ordinary().map(|(_, _, dst)| dst.size()).sum();
        if size == 0 {
            return Ok(());
        }
        let bounce =
            create_buffer(self.context, size, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let mut targets = Vec::new();
        let mut filled = 0;
        for &(src, offset, dst) in ordinary() {
            self.encoder.copy_buffer_to_buffer(src, offset, &bounce, filled, dst.size());
            targets.push((filled as usize, dst.clone()));
            filled += dst.size();
        }
        let copied = Unanswered(Arc::default());
        let mapped = bounce.clone();
        self.parts.push(copied.0.clone());
        self.encoder.map_buffer_on_submit(&bounce, wgpu::MapMode::Read, .., move |outcome| {
            let view =
                outcome.map_err(failed).and_then(|()| mapped.get_mapped_range(..).map_err(failed));
            copied.0.finish(view.map(|view| {
                for (start, dst) in &targets {
                    // SAFETY: the event is not done before this signal is.
                    unsafe { dst.host_bytes_mut() }
                        .copy_from_slice(&view[*start..][..dst.size() as usize]);
                }
            }));
            release(&mapped);
        });
        Ok(())
    }
}

// SAFETY: each command covers exactly its spans, and an event waits for the queue and for every
// callback that writes host memory.
unsafe impl Stream for WgpuStream {
    unsafe fn copy_to_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        // SAFETY: the caller lets `src` be read during this call.
        self.submit(|recording| unsafe { recording.copy_to_device(&[(src, dst)]) })
    }

    unsafe fn copy_to_host(&mut self, src: &Span, dst: &Span) -> Result<()> {
        let copy = (device_buffer_of(src)?, src.offset(), dst);
        // SAFETY: the same contract.
        self.submit(|recording| unsafe { recording.copy_to_host(&[copy]) })
    }

    unsafe fn scatter(&mut self, pieces: &[Piece]) -> Result<()> {
        let copies: Vec<_> = pieces.iter().map(|piece| (&piece.host, &piece.device)).collect();
        // SAFETY: as in `copy_to_device`.
        self.submit(|recording| unsafe { recording.copy_to_device(&copies) })
    }

    unsafe fn gather(&mut self, pieces: &[Piece]) -> Result<()> {
        let copies = pieces.iter().map(|Piece { host, device, .. }| {
            Ok((device_buffer_of(device)?, device.offset(), host))
        });
        let copies = copies.collect::<Result<Vec<_>>>()?;
        // SAFETY: the same contract.
        self.submit(|recording| unsafe { recording.copy_to_host(&copies) })
    }

    unsafe fn copy_on_device(&mut self, src: &Span, dst: &Span) -> Result<()> {
        self.submit(|Recording { context, shaders, encoder, .. }| {
            let from = device_buffer_of(src)?;
            let to = device_buffer_of(dst)?;
            if from == to
                || !(src.offset() | dst.offset() | src.size()).is_multiple_of(COPY_ALIGNMENT)
            {
                return shaders.copy(context, encoder, src, dst);
            }
            encoder.copy_buffer_to_buffer(from, src.offset(), to, dst.offset(), src.size());
            Ok(())
        })
    }

    unsafe fn copy_strided(&mut self, src: &Span, dst: &Span, copy: &StridedCopy) -> Result<()> {
        self.submit(|it| it.shaders.copy_strided(it.context, &mut it.encoder, [src, dst], copy))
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
            unsafe { recording.copy_to_host(&[(&sum, 0, dst)]) }
        })
    }

    unsafe fn launch(
        &mut self,
        program: &Arc<dyn Program>,
        grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        let compiled = program.downcast::<WgpuProgram>()?;
        let Self { context, submission, parts, launched, submitter, .. } = self;
        *submission = None;
        // Another thread would only delay a launch that comes by itself, and could not refuse one.
        let may_wait = !context.is_shared
            && launched.as_ref().is_some_and(|earlier| earlier.status().is_pending())
            && compiled.binds_surely(arguments);
        if may_wait && submitter.is_none() {
            *submitter = Submitter::start(context.clone());
        }
        let launch = Launch { program: program.clone(), grid, arguments: arguments.to_vec() };
        let deferred = match submitter.as_ref().filter(|_| may_wait) {
            Some(thread) => {
                context.defer_launch(launch, compiled.scalars_len()).inspect(|_| thread.wake())
            }
            None => Err(launch),
        };
        let (done, verdicts) =
            deferred.map_or_else(|it| context.launch_now(it), |it| Ok((it, Vec::new())))?;
        parts.extend(verdicts);
        parts.push(launched.insert(done).clone());
        Ok(())
    }

    unsafe fn run_codec(&mut self, job: &pack::Job) -> Result<()> {
        let codec = self.shaders.codec.clone();
        let mut done = 0;
        while done < job.tiles() {
            // SAFETY: the same contract.
            self.submit(|it| unsafe { codec.record(it, job, done) }.map(|count| done += count))?;
        }
        Ok(())
    }

    fn preparation(&mut self, routine: Routine<'_>) -> Option<Preparation> {
        self.shaders.preparation(&self.context, routine)
    }

    fn timestamp(&mut self) -> Option<Box<dyn Timestamp>> {
        // A trace goes by when the host sees a submission end, so each launch needs its own.
        self.flush_launches();
        None
    }

    fn wait(&mut self, _event: &Arc<dyn Event>) -> Result<()> {
        // Every event of this device is on this queue already.
        Ok(())
    }

    fn signal(&mut self) -> Arc<dyn Event> {
        let mut parts = std::mem::take(&mut self.parts);
        // A launch's batch has a signal, which covers all work before it.
        if !parts.last().zip(self.launched.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b)) {
            self.flush_launches();
            let done = Arc::<Signal>::default();
            self.context.finish_behind_queue(done.clone(), Ok(()));
            parts.push(done);
        }
        Arc::new(WgpuEvent {
            context: self.context.clone(),
            // Without one of ours, the latest may be a borrower's.
            submission: self.submission.take(),
            parts,
        })
    }
}
