//! Finds the driver, and turns its results into errors.

use std::ffi::CStr;
use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use tensorferry_core::{Error, ErrorKind, Result};

/// cudarc panics at the first call of a function that the driver lacks. So calls go through this
/// list, which is checked beforehand.
macro_rules! functions {
    ($($name:ident)*) => {
        pub(crate) mod api {
            pub(crate) use cudarc::driver::sys::{$($name),*};
        }
        const FUNCTIONS: &[&str] = &[$(stringify!($name)),*];
    };
}

functions! {
    cuInit cuDriverGetVersion cuGetErrorString
    cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxGetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2
    cuCtxGetDevice cuStreamGetCtx
    cuMemGetInfo_v2 cuMemAlloc_v2 cuMemFree_v2
    cuMemHostRegister_v2 cuMemHostUnregister cuMemHostAlloc cuMemFreeHost cuMemHostGetDevicePointer_v2
    cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree
    cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemSetAccess
    cuStreamCreate cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventSynchronize
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuMemsetD32Async
    cuModuleLoadData cuModuleUnload cuModuleGetFunction cuModuleGetGlobal_v2 cuLaunchKernel
    cuModuleLoadDataEx cuFuncGetAttribute cuMemcpyPeerAsync cuMemAllocManaged
}

/// Calls a driver function, and names it in the error. It must stand in an `unsafe` block.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::native::driver::check(stringify!($name), $crate::native::driver::api::$name($($argument),*))
    };
}
pub(crate) use call;

const OLDEST_VERSION: i32 = 12_000;
/// In the order in which cudarc tries them.
const LIBRARIES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// Loads and starts the driver, once. No other call may come before this has succeeded.
pub(crate) fn start() -> Result<&'static libloading::Library> {
    static STARTED: OnceLock<Result<libloading::Library>> = OnceLock::new();
    STARTED.get_or_init(load).as_ref().map_err(Error::clone)
}

fn load() -> Result<libloading::Library> {
    let unavailable = |why: String| Error::new(ErrorKind::Unavailable, why);
    // SAFETY: the NVIDIA driver's initialisers are safe to run.
    let library = LIBRARIES.iter().find_map(|&name| unsafe { libloading::Library::new(name) }.ok());
    let library = library.ok_or_else(|| {
        unavailable(format!(
            "no NVIDIA driver is installed ({} not found)",
            LIBRARIES.join(" and ")
        ))
    })?;
    // SAFETY: the symbol is only looked up.
    let lacks = |&&name: &&&str| unsafe { library.get::<*const ()>(name) }.is_err();
    if let Some(name) = FUNCTIONS.iter().find(lacks) {
        return Err(unavailable(format!(
            "the NVIDIA driver lacks {name}: CUDA 12 or later is needed"
        )));
    }
    let mut version = 0;
    // SAFETY: the functions exist, and `version` outlives the call.
    unsafe { call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut version))) }
        .map_err(|error| unavailable(format!("the NVIDIA driver does not start: {error}")))?;
    if version < OLDEST_VERSION {
        let major = version / 1000;
        let minor = version % 1000 / 10;
        return Err(unavailable(format!(
            "the NVIDIA driver is for CUDA {major}.{minor}: 12 or later is needed"
        )));
    }
    Ok(library)
}

pub(crate) fn check(function: &str, result: CUresult) -> Result<()> {
    use CUresult::*;
    let kind = match result {
        CUDA_SUCCESS => return Ok(()),
        CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        // After one of these, every call in the context fails.
        CUDA_ERROR_DEINITIALIZED
        | CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_NVLINK_UNCORRECTABLE
        | CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_LAUNCH_FAILED => ErrorKind::DeviceLost,
        _ => ErrorKind::Backend,
    };
    let mut text = std::ptr::null();
    // SAFETY: the driver leaves `text` null, or points it at a static string.
    let text = unsafe {
        let _ = api::cuGetErrorString(result, &mut text);
        if text.is_null() {
            "no description".into()
        } else {
            CStr::from_ptr(text).to_string_lossy()
        }
    };
    Err(Error::new(kind, format!("{function}: {text} ({result:?})")))
}

/// A handle of the driver's, which any thread may use.
#[derive(Clone, Copy)]
pub(crate) struct Handle<T>(pub T);

// SAFETY: the driver's API is thread-safe, and the pointer is never dereferenced here.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}
