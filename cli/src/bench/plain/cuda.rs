use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError, result, sys};
use tensorferry::Result;

use super::{LAUNCH_WORDS, Plain, failed};

pub const PTX: &str = "
.version 8.0
.target sm_50
.address_size 64
.visible .entry accumulate(.param .u64 x, .param .u64 y, .param .u64 sums) {
    .reg .u32 %r<4>;
    .reg .u64 %a<4>;
    mov.u32 %r0, %tid.x;
    ld.param.u64 %a1, [x];
    ld.param.u64 %a2, [y];
    ld.param.u64 %a3, [sums];
    mad.wide.u32 %a1, %r0, 4, %a1;
    mad.wide.u32 %a2, %r0, 4, %a2;
    mad.wide.u32 %a3, %r0, 4, %a3;
    ld.u32 %r1, [%a1];
    ld.u32 %r2, [%a2];
    ld.u32 %r3, [%a3];
    add.u32 %r3, %r3, %r1;
    add.u32 %r3, %r3, %r2;
    st.u32 [%a3], %r3;
    ret;
}";

pub struct PlainCuda {
    buffers: Vec<CudaSlice<u8>>,
    /// Without it, each wait would have the driver's pool give all of its memory back.
    _keeps_pool_warm: CudaSlice<u8>,
    stream: Arc<CudaStream>,
    function: sys::CUfunction,
}

impl PlainCuda {
    /// The driver is known to be there, without which cudarc would panic.
    pub fn open(ordinal: usize) -> Result<Self> {
        let stream = CudaContext::new(ordinal).map_err(failed)?.default_stream();
        let ptx = CString::new(PTX).map_err(failed)?;
        // SAFETY: the context is current, and the module is never unloaded.
        let function = unsafe {
            let module = result::module::load_data(ptx.as_ptr().cast()).map_err(failed)?;
            result::module::get_function(module, c"accumulate".into()).map_err(failed)?
        };
        let _keeps_pool_warm = stream.alloc_zeros(1).map_err(failed)?;
        Ok(Self { buffers: Vec::new(), _keeps_pool_warm, stream, function })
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

    fn alloc_free(&mut self, size: u64, times: usize) -> Result<()> {
        let stream = self.stream.cu_stream();
        // SAFETY: the context is current, and each allocation is freed once, unused.
        let cycle =
            |_| unsafe { result::free_async(result::malloc_async(stream, size as usize)?, stream) };
        self.finish((0..times).try_for_each(cycle))
    }

    fn launch(&mut self, times: usize) -> Result<()> {
        let mut addresses = [0, 1, 2].map(|index| self.buffers[index].device_ptr(&self.stream).0);
        let mut arguments =
            addresses.each_mut().map(|address| std::ptr::from_mut(address).cast::<c_void>());
        let stream = self.stream.cu_stream();
        let block = (LAUNCH_WORDS, 1, 1);
        // SAFETY: each buffer has a word for each thread.
        let launch = |_| unsafe {
            result::launch_kernel(self.function, (1, 1, 1), block, 0, stream, &mut arguments)
        };
        self.finish((0..times).try_for_each(launch))
    }
}
