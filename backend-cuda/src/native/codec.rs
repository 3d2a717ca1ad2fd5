//! Runs `kernels/pack.cu`.
//!
//! A kernel that reads the link itself holds its multiprocessors for the whole transfer, and a matrix
//! product beside it takes up to twice as long. So a large tensor's tiles are *staged*: the copy engine
//! puts them at the end of their own raw bytes, and a short kernel expands them in place.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use tensorferry_core::__private::pack::{Job, Step, TILE, place_of_tile};
use tensorferry_core::backend::Span;
use tensorferry_core::{MIB, Result};

use super::built_in::{self, BuiltIn};
use super::context::Context;
use super::driver::call;

const PTX: &str = concat!(include_str!("../../kernels/pack.ptx"), "\0");
/// On an H100, 32 do not fill a PCIe 5 link, and 128 add at most 3%. The rest of the card is left to the user's kernels.
const BLOCKS_ON_THE_LINK: u64 = 64;
/// Below this, the link would idle too long between the copy and the kernel.
const LEAST_STAGED: u64 = 8 * MIB;
/// As in the kernel.
const MAX_STAGED_TILES: u64 = 8192;

pub(crate) struct Codec {
    pub kernels: Arc<BuiltIn>,
    max_blocks: u64,
}

impl Codec {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        Ok(Self {
            max_blocks: context.card.blocks_to_fill()?,
            kernels: BuiltIn::new(context, PTX).into(),
        })
    }

    /// `stage` queues a copy to the device that `stream` then waits for.
    ///
    /// # Safety
    ///
    /// As for `Stream::run_codec`. The context is current, and `host` is the job's host pointer.
    pub unsafe fn queue(
        &self,
        stream: CUstream,
        job: &Job,
        host: *mut c_void,
        mut stage: impl FnMut(&Span, &Span) -> Result<()>,
    ) -> Result<()> {
        let Step::Unpack { first_tile, is_unused } = job.step else {
            // SAFETY: the caller's promise.
            return unsafe { self.launch(stream, job, host, 0) };
        };
        // SAFETY: nothing writes a packed tensor.
        let packed = unsafe { job.host.host_bytes() };
        let most = MAX_STAGED_TILES * TILE;
        for start in (0..job.raw.size()).step_by(most as usize) {
            let first_tile = first_tile + start / TILE;
            let raw = job.raw.part(start, most.min(job.raw.size() - start));
            let whole_tiles = raw.size() / TILE;
            let mut staged = 0;
            if let Some(bytes) = to_stage(packed, first_tile..first_tile + whole_tiles) {
                let len = bytes.len() as u64;
                let target = raw.part(whole_tiles * TILE - len, len);
                stage(&job.host.part(bytes.start as u64, len), &target)?;
                staged = target.address().wrapping_sub(bytes.start as u64);
            }
            let part = Job { step: Step::Unpack { first_tile, is_unused }, raw, ..job.clone() };
            // SAFETY: the caller's promise covers each part.
            unsafe { self.launch(stream, &part, host, staged) }?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for `queue`. Unless it is 0, `staged` is where the packed tensor would start on the device.
    unsafe fn launch(
        &self,
        stream: CUstream,
        job: &Job,
        host: *mut c_void,
        mut staged: u64,
    ) -> Result<()> {
        let (names, mut setting, is_on_link) = match job.step {
            Step::Measure { stride } => ([c"measure_16", c"measure_32"], stride, false),
            Step::Pack => ([c"pack_16", c"pack_32"], 0, true),
            Step::Unpack { first_tile, .. } => {
                ([c"unpack_16", c"unpack_32"], first_tile, staged == 0)
            }
        };
        let blocks = if is_on_link { BLOCKS_ON_THE_LINK } else { self.max_blocks };
        let function = self.kernels.function(names[usize::from(job.scheme.wide)])?;
        let mut raw = job.raw.address();
        let mut size = job.raw.size();
        let mut mapped = 0;
        let mut has_exponents = u32::from(job.scheme.has_exponents);
        // SAFETY: `mapped` outlives the call, which refuses memory that is not pinned.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut mapped, host, 0)) }?;
        let mut arguments: [*mut c_void; 6] = [
            (&raw mut raw).cast(),
            (&raw mut size).cast(),
            (&raw mut has_exponents).cast(),
            (&raw mut mapped).cast(),
            (&raw mut setting).cast(),
            (&raw mut staged).cast(),
        ];
        // SAFETY: the arguments match the kernels, which stay within `raw` and what the index names.
        unsafe { built_in::launch(function, job.tiles().min(blocks), stream, &mut arguments) }
    }
}

/// The packed bytes of `tiles`, if that pays and none would lie before its own raw bytes.
fn to_stage(packed: &[u8], tiles: Range<u64>) -> Option<Range<usize>> {
    if (tiles.end - tiles.start) * TILE < LEAST_STAGED {
        return None;
    }
    let start = |tile| place_of_tile(packed, tile).start;
    let end = place_of_tile(packed, tiles.end - 1).end;
    let has_room = |tile| (end - start(tile)) as u64 <= (tiles.end - tile) * TILE;
    tiles.clone().all(has_room).then(|| start(tiles.start)..end)
}
