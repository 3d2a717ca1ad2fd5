use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError, result, sys};
use tensorferry::Result;

use super::{Plain, Replacement, Sums, failed};
use crate::bench::kernels::{PTX, WORDS};

pub struct PlainCuda {
    buffers: Vec<CudaSlice<u8>>,
    stream: Arc<CudaStream>,
    module: sys::CUmodule,
}

impl PlainCuda {
    /// The driver is known to be there, without which cudarc would panic.
    pub fn open(ordinal: usize, mut pooled: u64) -> Result<Self> {
        let context = CudaContext::new(ordinal).map_err(failed)?;
        // SAFETY: all work is on one stream.
        unsafe { context.disable_event_tracking() };
        let ptx = CString::new(PTX).map_err(failed)?;
        // By default, each wait has the driver's pool give all of its memory back.
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut pool = std::ptr::null_mut();
        // SAFETY: the context is current, and the module is never unloaded.
        let module = unsafe {
            sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device())
                .result()
                .and_then(|()| {
                    sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut pooled).cast()).result()
                })
                .and_then(|()| result::module::load_data(ptx.as_ptr().cast()))
        };
        let stream = context.new_stream().map_err(failed)?;
        Ok(Self { buffers: Vec::new(), stream, module: module.map_err(failed)? })
    }

    fn finish<T>(&self, queued: Result<T, DriverError>) -> Result<T> {
        queued.and_then(|made| self.stream.synchronize().map(|()| made)).map_err(failed)
    }
}

impl Plain for PlainCuda {
    fn upload(&mut self, parts: &[&[u8]]) -> Result<()> {
        self.buffers =
            self.finish(parts.iter().map(|&part| self.stream.clone_htod(part)).collect())?;
        Ok(())
    }

    fn clear(&mut self) {
        self.buffers.clear();
    }

    fn download_into(&mut self, target: &mut [u8]) -> Result<()> {
        self.finish(self.stream.memcpy_dtoh(&self.buffers[0], target))
    }

    fn download(&mut self) -> Result<Vec<Vec<u8>>> {
        self.finish(self.buffers.iter().map(|buffer| self.stream.clone_dtoh(buffer)).collect())
    }

    fn copy(&mut self) -> Result<()> {
        let (first, rest) = self.buffers.split_at_mut(1);
        let queued = self.stream.memcpy_dtod(&first[0], &mut rest[0]);
        self.finish(queued)
    }

    fn round_trip(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.finish(
            self.stream.clone_htod(bytes).and_then(|buffer| self.stream.clone_dtoh(&buffer)),
        )
    }

    fn replace(&mut self, slots: usize, all: &[Replacement]) -> Result<()> {
        let stream = self.stream.cu_stream();
        // SAFETY: the context is current, and each allocation is freed once, unused.
        let free = |it: &mut Option<_>| unsafe {
            it.take().map_or(Ok(()), |address| result::free_async(address, stream))
        };
        let mut live = vec![None; slots];
        let replaced = all.iter().try_for_each(|&Replacement { slot, size }| {
            free(&mut live[slot])?;
            // SAFETY: as above.
            live[slot] = Some(unsafe { result::malloc_async(stream, size as usize) }?);
            Ok(())
        });
        self.finish(replaced.and(live.iter_mut().try_for_each(free)))
    }

    fn launch(&mut self, kernel: Sums, times: usize) -> Result<()> {
        let entry = CString::new(kernel.entry()).map_err(failed)?;
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(self.module, entry) };
        let function = function.map_err(failed)?;
        let kept = [0, 1, 2].map(|index| self.buffers[index].device_ptr(&self.stream).0);
        let stream = self.stream.cu_stream();
        let mut addresses = kept;
        // SAFETY: each buffer has a word for each thread, and a new one is freed behind the kernel that reads it.
        let launch = |left| unsafe {
            if kernel == Sums::New {
                let new = || result::malloc_async(stream, 4 * WORDS as usize);
                addresses = [addresses[2], kept[1], if left > 0 { new()? } else { kept[2] }];
            }
            let mut arguments = addresses.each_mut().map(|it| (&raw mut *it).cast::<c_void>());
            result::launch_kernel(function, (1, 1, 1), (WORDS, 1, 1), 0, stream, &mut arguments)?;
            if kept.contains(&addresses[0]) {
                Ok(())
            } else {
                result::free_async(addresses[0], stream)
            }
        };
        self.finish((0..times).rev().try_for_each(launch))
    }
}
