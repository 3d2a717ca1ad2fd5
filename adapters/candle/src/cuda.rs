//! candle's storage on CUDA, and the order of work between its stream and the library's.

use std::sync::Arc;

use candle_core::backend::BackendStorage;
use candle_core::cuda_backend::cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, result, sys,
};
use candle_core::cuda_backend::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, CudaStorage, DType, Error, Result, Storage, Tensor};
use scopeguard::ScopeGuard;
use tensorferry::backend::Region;
use tensorferry::cuda::cudarc_0_19;
use tensorferry::{ComputeStream, Loan, Options, Shape, TensorMut};

use crate::bridge::tensor_of;
use crate::dtype::{no_values, to_candle, with_dtypes};

/// CUDA's `CU_STREAM_PER_THREAD`, which `Device::new_cuda` uses.
const PER_THREAD: usize = 2;

/// Opens a device in candle's context, and gives the stream that is in order with candle's work.
pub fn open(device: &CudaDevice, options: Options) -> tensorferry::Result<ComputeStream> {
    let own = device.cuda_stream();
    let context = own.context().clone();
    // That handle is another stream on each thread. The legacy default stream waits for all of those,
    // and they wait for it, so it stands for them.
    let stream = if own.cu_stream().addr() == PER_THREAD { context.default_stream() } else { own };
    cudarc_0_19::adopt_stream(&cudarc_0_19::open(&context, options).wait()?, &stream)
}

/// Makes storage that candle owns.
#[derive(Clone)]
pub struct Allocator {
    device: CudaDevice,
    /// On candle's own stream, an allocation would follow the last tensor's copy, and the link would
    /// stand still between the two.
    stream: Arc<CudaStream>,
}

impl Allocator {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        // The same context under another handle. Given a second stream, candle's handle would have
        // every operation wait for events.
        let context = CudaContext::new(device.cuda_stream().context().ordinal()).w()?;
        // SAFETY: `filled` orders the only slices that it has.
        unsafe { context.disable_event_tracking() };
        Ok(Self { device: device.clone(), stream: context.new_stream().w()? })
    }

    /// A tensor that `fill` writes in place, ahead of further work on `stream`, the one from [`open`].
    pub fn filled(
        &self,
        stream: &ComputeStream,
        dtype: tensorferry::DType,
        shape: &Shape,
        fill: impl FnOnce(&mut TensorMut) -> tensorferry::Result<()>,
    ) -> Result<Tensor> {
        let (own_dtype, dims) = to_candle(dtype, shape)?;
        let len = dims.iter().product::<usize>();
        // The library writes whole words.
        let size = (len * own_dtype.size_in_bytes()).max(1).next_multiple_of(4);
        // SAFETY: it is written before candle gets it.
        let memory = unsafe { self.stream.alloc::<u8>(size) }.w()?;
        self.stream.synchronize().w()?;
        // After an error or a panic, a copy may still be on its way into the memory that is being freed.
        let unfinished = scopeguard::guard((), |()| drop(stream.device().sync_all().wait()));
        let region = Region::on_device(memory.device_ptr(&self.stream).0, size as u64, ());
        // SAFETY: the allocation has ended, and candle's first use follows the loan below.
        let adopted =
            unsafe { stream.device().adopt(region, dtype, shape) }.map_err(Error::wrap)?;
        let mut target = adopted.try_into_mut().expect("it is new");
        let ordered = fill(&mut target).and_then(|()| target.lend_mut(stream).wait().map(drop));
        ordered.map_err(Error::wrap)?;
        ScopeGuard::into_inner(unfinished);
        // SAFETY: the storage takes the allocation over, which has these elements.
        let storage = unsafe { storage(&self.device, own_dtype, memory.leak(), len) }?;
        Ok(tensor_of(Storage::Cuda(storage), dims))
    }
}

/// Storage in the lent tensor's memory.
///
/// # Safety
///
/// The loan is on the stream from [`open`], and the storage goes to [`give_back`] before it ends.
pub unsafe fn borrow(device: &CudaDevice, loan: &Loan<'_>) -> Result<CudaStorage> {
    let (dtype, dims) = to_candle(loan.dtype(), loan.shape())?;
    // SAFETY: the loan has these elements, and the caller keeps candle from freeing them.
    unsafe { storage(device, dtype, loan.address().unwrap_or(0), dims.iter().product()) }
}

/// Drops storage without freeing its memory.
pub fn give_back(storage: CudaStorage) {
    macro_rules! leak {
        ($($name:ident)*) => {
            match storage.slice {
                $(CudaStorageSlice::$name(slice) => _ = slice.leak(),)*
                _ => {}
            }
        };
    }
    with_dtypes!(leak)
}

/// What a weight has outside its block. See [`Weight`](crate::weights::Weight).
pub fn absent(device: &CudaDevice) -> Result<CudaStorage> {
    let slice = CudaStorageSlice::F6E2M3(device.alloc_zeros(1)?);
    Ok(CudaStorage { slice, device: device.clone() })
}

/// Queues a copy of the elements from `first` on into a tensor that is lent to the stream from [`open`].
pub fn copy_out(source: &CudaStorage, first: usize, target: &Loan<'_>) -> Result<()> {
    let Some(to) = target.address() else { return Ok(()) };
    let stream = source.device.cuda_stream();
    stream.context().bind_to_thread().w()?;
    macro_rules! address {
        ($($name:ident)*) => {
            match &source.slice {
                $(CudaStorageSlice::$name(slice) => slice.device_ptr(&stream),)*
                _ => return Err(no_values(source.dtype())),
            }
        };
    }
    let (start, _counts_as_read) = with_dtypes!(address);
    let from = start + (first * source.dtype().size_in_bytes()) as u64;
    // SAFETY: both have that many bytes, and are in order with the stream.
    unsafe { result::memcpy_dtod_async(to, from, target.byte_len() as usize, stream.cu_stream()) }
        .w()
}

/// # Safety
///
/// `address` has `len` elements, whose write is in order with the device's stream. Dropping the
/// storage frees them.
unsafe fn storage(
    device: &CudaDevice,
    dtype: DType,
    address: sys::CUdeviceptr,
    len: usize,
) -> Result<CudaStorage> {
    unsafe fn slice<T>(stream: &Arc<CudaStream>, address: u64, len: usize) -> CudaSlice<T> {
        // SAFETY: as for the outer function.
        let mut slice = unsafe { stream.upgrade_device_ptr(address, len) };
        // cudarc records this as a write, for which its other streams then wait.
        drop(slice.device_ptr_mut(stream));
        slice
    }
    let stream = device.cuda_stream();
    // This reports an error that cudarc has put off, on which `upgrade_device_ptr` would panic.
    stream.context().bind_to_thread().w()?;
    macro_rules! typed {
        ($($name:ident)*) => {
            match dtype {
                // SAFETY: the caller's promise.
                $(DType::$name => CudaStorageSlice::$name(unsafe { slice(&stream, address, len) }),)*
                _ => return Err(no_values(dtype)),
            }
        };
    }
    Ok(CudaStorage { slice: with_dtypes!(typed), device: device.clone() })
}
