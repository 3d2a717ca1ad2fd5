//! Runs `kernels/pack.cu`.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use tensorferry_core::__private::pack::{Job, Step};
use tensorferry_core::Result;

use super::built_in::{self, BuiltIn};
use super::context::Context;
use super::driver::call;

const PTX: &str = concat!(include_str!("../../kernels/pack.ptx"), "\0");
/// On an H100, 32 do not fill a PCIe 5 link, and 128 add at most 3%. The rest of the card is left to the user's kernels.
const BLOCKS_ON_THE_LINK: u64 = 64;

pub(crate) struct Codec {
    kernels: BuiltIn,
    max_blocks: u64,
}

impl Codec {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        Ok(Self { max_blocks: context.card.blocks_to_fill()?, kernels: BuiltIn::new(context, PTX) })
    }

    /// # Safety
    ///
    /// As for `Stream::run_codec`. The context is current, and `host` is the job's host pointer.
    pub unsafe fn queue(&self, stream: CUstream, job: &Job, host: *mut c_void) -> Result<()> {
        let (names, mut setting, blocks) = match job.step {
            Step::Measure { stride } => ([c"measure_16", c"measure_32"], stride, self.max_blocks),
            Step::Pack => ([c"pack_16", c"pack_32"], 0, BLOCKS_ON_THE_LINK),
            Step::Unpack { first_tile } => {
                ([c"unpack_16", c"unpack_32"], first_tile, BLOCKS_ON_THE_LINK)
            }
        };
        let function = self.kernels.function(names[usize::from(job.scheme.wide)])?;
        let mut raw = job.raw.address();
        let mut size = job.raw.size();
        let mut mapped = 0;
        let mut has_exponents = u32::from(job.scheme.has_exponents);
        // SAFETY: `mapped` outlives the call, which refuses memory that is not pinned.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut mapped, host, 0)) }?;
        let mut arguments: [*mut c_void; 5] = [
            (&raw mut raw).cast(),
            (&raw mut size).cast(),
            (&raw mut has_exponents).cast(),
            (&raw mut mapped).cast(),
            (&raw mut setting).cast(),
        ];
        // SAFETY: the arguments match the kernels, which stay within `raw` and what the index names.
        unsafe { built_in::launch(function, job.tiles().min(blocks), stream, &mut arguments) }
    }
}
