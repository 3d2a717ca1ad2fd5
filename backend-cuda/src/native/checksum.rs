//! Runs `kernels/crc32c.cu`.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{CUdevice_attribute, CUfunction, CUmodule, CUstream};
use parking_lot::Mutex;
use tensorferry_core::backend::{CrcPlan, Span};
use tensorferry_core::{Error, ErrorKind, Result};

use super::context::Context;
use super::driver::{Handle, call};

const PTX: &str = concat!(include_str!("../../kernels/crc32c.ptx"), "\0");
const THREADS: u64 = 256;
/// A thread's fixed work is worth about this many vectors.
const LEAST_VECTORS_PER_THREAD: u64 = 8;
const BLOCKS_PER_MULTIPROCESSOR: u64 = 4;

#[derive(Clone, Copy)]
struct Loaded {
    module: Handle<CUmodule>,
    function: Handle<CUfunction>,
    sums: u64,
    sums_size: usize,
}

pub(crate) struct Checksum {
    context: Arc<Context>,
    max_blocks: u64,
    /// Loaded on first use, since the driver has to compile it.
    loaded: Mutex<Option<Loaded>>,
    streams: AtomicU64,
}

impl Checksum {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let count =
            context.card.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let max_blocks = count.max(1) as u64 * BLOCKS_PER_MULTIPROCESSOR;
        Ok(Self { context, max_blocks, loaded: Mutex::default(), streams: AtomicU64::new(0) })
    }

    /// Gives a new stream its own word to sum into.
    pub fn next_slot(&self) -> u64 {
        self.streams.fetch_add(1, Ordering::Relaxed)
    }

    /// The context is current.
    fn load(&self) -> Result<Loaded> {
        let mut cache = self.loaded.lock();
        if let Some(loaded) = *cache {
            return Ok(loaded);
        }
        let (mut module, mut function, mut sums, mut sums_size) = (null_mut(), null_mut(), 0, 0);
        // SAFETY: the PTX and the names end in a zero, and the results outlive the calls.
        unsafe {
            call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut function, module, c"crc32c".as_ptr()))
                .and_then(|()| {
                    call!(cuModuleGetGlobal_v2(
                        &mut sums,
                        &mut sums_size,
                        module,
                        c"crc32c_sums".as_ptr()
                    ))
                })
                .inspect_err(|_| drop(call!(cuModuleUnload(module))))?;
        }
        Ok(*cache.insert(Loaded {
            module: Handle(module),
            function: Handle(function),
            sums,
            sums_size,
        }))
    }

    /// # Safety
    ///
    /// As for `Stream::checksum`. The context is current, and `slot` is `stream`'s.
    pub unsafe fn queue(
        &self,
        stream: CUstream,
        slot: u64,
        src: &Span,
        dst: *mut c_void,
    ) -> Result<()> {
        let loaded = self.load()?;
        if slot >= loaded.sums_size as u64 / 4 {
            return Err(Error::new(ErrorKind::Unsupported, "too many streams compute checksums"));
        }
        let blocks =
            src.size().div_ceil(16 * THREADS * LEAST_VECTORS_PER_THREAD).min(self.max_blocks);
        let mut plan = CrcPlan::new(0..src.size(), src.size(), blocks * THREADS);
        let (mut data, mut sum) = (src.address(), loaded.sums + 4 * slot);
        let mut arguments: [*mut c_void; 7] = [
            (&raw mut data).cast(),
            (&raw mut plan.vectors).cast(),
            (&raw mut plan.tail_bytes).cast(),
            (&raw mut plan.stride).cast(),
            (&raw mut plan.finish).cast(),
            (&raw mut plan.constant).cast(),
            (&raw mut sum).cast(),
        ];
        let (function, arguments) = (loaded.function.0, arguments.as_mut_ptr());
        // SAFETY: the arguments match the kernel, which reads `src` up to the next 16 bytes.
        unsafe {
            call!(cuMemsetD32Async(sum, 0, 1, stream))?;
            call!(cuLaunchKernel(
                function,
                blocks as u32,
                1,
                1,
                THREADS as u32,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut()
            ))?;
            call!(cuMemcpyDtoHAsync_v2(dst, sum, 4, stream))
        }
    }
}

impl Drop for Checksum {
    fn drop(&mut self) {
        if let Some(loaded) = self.loaded.get_mut() {
            // SAFETY: every stream held a reference to `self`, and is gone.
            self.context.clean_up(|| unsafe { call!(cuModuleUnload(loaded.module.0)) });
        }
    }
}
