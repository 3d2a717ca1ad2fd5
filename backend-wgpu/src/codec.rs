//! Packs and unpacks tensors, piece by piece.
//!
//! On one queue the link idles while a shader runs, unless that shader reads it. So pinned tiles are
//! unpacked from where they lie. All others pass through one scratch buffer.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tensorferry_core::__private::Preparation;
use tensorferry_core::__private::pack::{Job, Step, TILE, place_of_tile};
use tensorferry_core::backend::{ALIGNMENT, Allocator, Span};
use tensorferry_core::{MIB, Result};

use crate::context::Context;
use crate::memory::{DeviceAllocator, buffer_of, device_buffer_of};
use crate::shaders::{Shader, binding, largest_piece};
use crate::stream::Recording;

/// The link idles between two pieces, for about a tenth of the time that one of this size takes.
const SCRATCH: u64 = 16 * MIB;
/// As many as the 16 KiB of a uniform hold.
const STARTS: usize = 4000;
/// The words of the uniform before those.
const SETTINGS: usize = 8;

pub(crate) struct Codec {
    pack: Arc<Shader>,
    unpack: Arc<Shader>,
    /// It is made last, once both shaders have compiled.
    scratch: OnceLock<Span>,
}

impl Codec {
    pub fn new() -> Self {
        let shader = |own| {
            let shared = include_str!("shaders/tile.wgsl");
            Shader::new(format!("const STARTS = {STARTS}u;\n{shared}{own}"), "main")
        };
        Self {
            pack: shader(include_str!("shaders/pack.wgsl")),
            unpack: shader(include_str!("shaders/unpack.wgsl")),
            scratch: OnceLock::new(),
        }
    }

    pub fn preparation(self: &Arc<Self>, context: &Arc<Context>) -> Option<Preparation> {
        let codec = self.scratch.get().is_none().then(|| self.clone())?;
        let context = context.clone();
        let prepare = move || {
            codec.pack.pipeline(&context)?;
            codec.unpack.pipeline(&context)?;
            let scratch = DeviceAllocator(context).allocate(SCRATCH)?.span();
            codec.scratch.get_or_init(|| scratch);
            Result::<()>::Ok(())
        };
        Some(Box::new(|| prepare().unwrap_or_else(|error| log::warn!("no codec: {error}"))))
    }

    fn scratch(&self) -> &Span {
        self.scratch.get().expect("nothing is packed before the codec is prepared")
    }

    /// Records the piece that starts with the job's tile `first`, and returns how many tiles it has. Each
    /// piece needs a submission of its own, since a browser's copies to the device run before all commands.
    ///
    /// # Safety
    ///
    /// As for `Stream::run_codec`.
    pub unsafe fn record(&self, to: &mut Recording<'_>, job: &Job, first: u64) -> Result<u64> {
        let scratch = self.scratch();
        let bindable = largest_piece(to.context);
        let stride = if let Step::Measure { stride } = job.step { stride } else { 1 };
        let most =
            (job.tiles() - first).min((bindable / (stride * TILE)).clamp(1, STARTS as u64 - 1));
        let first_packed = match job.step {
            Step::Measure { .. } => {
                self.dispatch(to, job, first..first + most, scratch, [])?;
                let measures = (device_buffer_of(scratch)?, 0, &job.host.part(4 * first, 4 * most));
                // SAFETY: the caller's promise.
                return unsafe { to.copy_to_host(&[measures]) }.map(|()| most);
            }
            Step::Pack => first,
            Step::Unpack { first_tile, .. } => first_tile + first,
        };
        let index = job.host.part(4 * first_packed, 4 * (most + 1));
        // SAFETY: the index is written before the job is queued, and never again.
        let place = |tile| place_of_tile(unsafe { index.host_bytes() }, tile);
        let len_of = |count: u64| (place(count - 1).end - place(0).start) as u64;
        let is_direct = job.step != Step::Pack && buffer_of(&job.host).is_some();
        let room = if is_direct { bindable } else { SCRATCH };
        let count = (1..=most).take_while(|&it| len_of(it) <= room).count() as u64;
        let on_host = job.host.part(place(0).start as u64, len_of(count));
        let packed = if is_direct { on_host.clone() } else { scratch.part(0, on_host.size()) };
        let lengths = [0].into_iter().chain((1..=count).map(len_of));
        let starts = lengths.map(|len| (packed.offset() % ALIGNMENT + len) / 4);
        if job.step == Step::Pack {
            to.encoder.clear_buffer(device_buffer_of(scratch)?, 0, Some(packed.size()));
        } else if !is_direct {
            // SAFETY: the caller's promise.
            unsafe { to.copy_to_device(&[(&on_host, &packed)]) }?;
        }
        self.dispatch(to, job, first..first + count, &packed, starts)?;
        if job.step == Step::Pack {
            // SAFETY: the caller's promise.
            unsafe { to.copy_to_host(&[(device_buffer_of(scratch)?, 0, &on_host)]) }?;
        }
        Ok(count)
    }

    /// Runs a workgroup for each of the job's `tiles`. `starts` are as in `tile.wgsl`.
    fn dispatch(
        &self,
        to: &mut Recording<'_>,
        job: &Job,
        tiles: Range<u64>,
        packed: &Span,
        starts: impl IntoIterator<Item = u64>,
    ) -> Result<()> {
        let stride = if let Step::Measure { stride } = job.step { stride } else { 0 };
        let apart = stride.max(1) * TILE;
        let count = tiles.end - tiles.start;
        let start = tiles.start * apart;
        let raw = job.raw.part(start, ((count - 1) * apart + TILE).min(job.raw.size() - start));
        let bits = if job.scheme.wide { 32 } else { 16 };
        let has_exponents = job.scheme.has_exponents.into();
        let settings: [_; SETTINGS] =
            [raw.offset() % ALIGNMENT / 4, raw.size(), bits, has_exponents, stride, 0, 0, 0];
        let mut uniform: Vec<_> = settings.into_iter().chain(starts).map(|it| it as u32).collect();
        uniform.resize(SETTINGS + STARTS, 0);
        let shader = if let Step::Unpack { .. } = job.step { &self.unpack } else { &self.pack };
        shader.run(to.context, &mut to.encoder, [binding(&raw)?, binding(packed)?], &uniform, count)
    }
}
