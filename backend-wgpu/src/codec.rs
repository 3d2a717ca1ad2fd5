//! Packs and unpacks tensors, piece by piece through one scratch buffer.
//!
//! A shader cannot reach the host's memory on every API, nor wait for another workgroup as expanding in
//! place would need.

use std::sync::{Arc, OnceLock};

use tensorferry_core::__private::Preparation;
use tensorferry_core::__private::pack::{Job, Step, TILE, place_of_tile};
use tensorferry_core::backend::{ALIGNMENT, Allocator, Span};
use tensorferry_core::{KIB, MIB, Result};

use crate::context::Context;
use crate::memory::{DeviceAllocator, device_buffer_of};
use crate::shaders::{Shader, binding, largest_piece};
use crate::stream::Recording;

/// The link idles between two pieces, for about a tenth of the time that one of this size takes.
const SCRATCH: u64 = 16 * MIB;
/// The part of it that holds a piece's index.
const INDEX: u64 = 16 * KIB;
const MAX_TILES: u64 = INDEX / 4 - 1;
/// A thread reads a few words past its group.
const SLACK: u64 = ALIGNMENT;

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
            Shader::new(format!("const INDEX_WORDS = {}u;\n{shared}{own}", INDEX / 4), "main")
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
        let scratch = device_buffer_of(self.scratch())?;
        let stride = if let Step::Measure { stride } = job.step { stride } else { 0 };
        let bindable = largest_piece(to.context) / (stride.max(1) * TILE);
        let most = (job.tiles() - first).min(bindable.clamp(1, MAX_TILES));
        let first_packed = match job.step {
            Step::Measure { .. } => {
                self.dispatch(to, job, first, most, stride)?;
                let measures = job.host.part(4 * first, 4 * most);
                // SAFETY: the caller's promise.
                return unsafe { to.copy_to_host(&[(scratch, 0, &measures)]) }.map(|()| most);
            }
            Step::Pack => first,
            Step::Unpack { first_tile, .. } => first_tile + first,
        };
        let index = job.host.part(4 * first_packed, 4 * (most + 1));
        // SAFETY: the index is written before the job is queued, and never again.
        let place = |tile| place_of_tile(unsafe { index.host_bytes() }, tile);
        let len_of = |count: u64| (place(count - 1).end - place(0).start) as u64;
        let count =
            (1..=most).take_while(|&it| len_of(it) <= SCRATCH - INDEX - SLACK).count() as u64;
        let tiles = job.host.part(place(0).start as u64, len_of(count));
        let index = (&index, &self.scratch().part(0, index.size()));
        // SAFETY: the caller's promise.
        unsafe {
            if job.step == Step::Pack {
                to.copy_to_device(&[index])?;
                to.encoder.clear_buffer(scratch, INDEX, Some(tiles.size()));
                self.dispatch(to, job, first, count, 0)?;
                to.copy_to_host(&[(scratch, INDEX, &tiles)])?;
            } else {
                to.copy_to_device(&[index, (&tiles, &self.scratch().part(INDEX, tiles.size()))])?;
                self.dispatch(to, job, first, count, 0)?;
            }
        }
        Ok(count)
    }

    /// Runs a workgroup for each of `count` tiles. `stride` is 0 unless they are measured.
    fn dispatch(
        &self,
        to: &mut Recording<'_>,
        job: &Job,
        first: u64,
        count: u64,
        stride: u64,
    ) -> Result<()> {
        let apart = stride.max(1) * TILE;
        let start = first * apart;
        let raw = job.raw.part(start, ((count - 1) * apart + TILE).min(job.raw.size() - start));
        let bits = if job.scheme.wide { 32 } else { 16 };
        let has_exponents = job.scheme.has_exponents.into();
        let parameters = [raw.offset() % ALIGNMENT / 4, raw.size(), bits, has_exponents, stride];
        let shader = if let Step::Unpack { .. } = job.step { &self.unpack } else { &self.pack };
        let bindings = [binding(&raw)?, binding(self.scratch())?];
        shader.run(to.context, &mut to.encoder, bindings, &parameters.map(|it| it as u32), count)
    }
}
