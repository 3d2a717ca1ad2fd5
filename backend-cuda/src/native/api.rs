//! The driver's functions.
//!
//! cudarc lends only its types. Its functions panic if the driver lacks one, and return an enum, so a
//! result that is newer than cudarc would be undefined behaviour.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "they are the driver's")]

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUfunction_attribute, CUgraph,
    CUgraphExec, CUgraphNode, CUjit_option, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationProp, CUmodule, CUstream,
};
use libloading::Library;

/// A `CUresult`.
pub(crate) type Status = u32;

pub(crate) const SUCCESS: Status = 0;
const NOT_INITIALIZED: Status = 3;
const NOT_SUPPORTED: Status = 801;

/// A `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(crate) struct KernelNode {
    pub function: CUfunction,
    pub grid: [u32; 3],
    pub threads: [u32; 3],
    pub shared_memory: u32,
    pub arguments: *mut *mut c_void,
    /// Other ways to give the arguments, the kernel and its context.
    pub unused: [*mut c_void; 3],
}

static DRIVER: OnceLock<(Functions, Library)> = OnceLock::new();

macro_rules! functions {
    ($($need:ident $name:ident($($argument:ident: $type:ty),*);)*) => {
        struct Functions {
            $($name: Option<unsafe extern "system" fn($($type),*) -> Status>,)*
        }

        /// Takes the functions from `library`, or names a required one that it lacks.
        pub(crate) fn bind(library: Library) -> Result<(), &'static str> {
            // SAFETY: these are the functions' types, and the library stays loaded beside them.
            let functions = unsafe {
                Functions { $($name: library.get(stringify!($name)).ok().map(|it| *it),)* }
            };
            $(if functions.$name.is_none() && stringify!($need) == "required" {
                return Err(stringify!($name));
            })*
            DRIVER.get_or_init(|| (functions, library));
            Ok(())
        }

        $(
            #[inline]
            pub(crate) unsafe fn $name($($argument: $type),*) -> Status {
                let Some((functions, _)) = DRIVER.get() else { return NOT_INITIALIZED };
                // SAFETY: the caller keeps the function's contract.
                functions.$name.map_or(NOT_SUPPORTED, |function| unsafe { function($($argument),*) })
            }
        )*
    };
}

// A layer that stands in for the driver may lack the optional ones, which then fail as not supported.
functions! {
    required cuInit(flags: u32);
    required cuDriverGetVersion(version: *mut i32);
    required cuGetErrorString(status: Status, text: *mut *const c_char);
    optional cuGetErrorName(status: Status, text: *mut *const c_char);

    required cuDeviceGetCount(count: *mut i32);
    required cuDeviceGet(device: *mut CUdevice, ordinal: i32);
    required cuDeviceGetName(name: *mut c_char, len: i32, device: CUdevice);
    required cuDeviceGetAttribute(value: *mut i32, attribute: CUdevice_attribute, device: CUdevice);
    required cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    required cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    required cuCtxGetCurrent(context: *mut CUcontext);
    required cuCtxPushCurrent_v2(context: CUcontext);
    required cuCtxPopCurrent_v2(context: *mut CUcontext);
    required cuCtxGetDevice(device: *mut CUdevice);
    optional cuDeviceCanAccessPeer(can: *mut i32, device: CUdevice, peer: CUdevice);
    optional cuCtxEnablePeerAccess(peer: CUcontext, flags: u32);
    optional cuThreadExchangeStreamCaptureMode(mode: *mut u32);

    required cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    required cuMemAlloc_v2(address: *mut u64, size: usize);
    required cuMemAllocManaged(address: *mut u64, size: usize, flags: u32);
    required cuMemFree_v2(address: u64);
    required cuMemHostRegister_v2(start: *mut c_void, size: usize, flags: u32);
    required cuMemHostUnregister(start: *mut c_void);
    required cuMemHostAlloc(start: *mut *mut c_void, size: usize, flags: u32);
    required cuMemFreeHost(start: *mut c_void);
    required cuMemHostGetDevicePointer_v2(address: *mut u64, start: *mut c_void, flags: u32);
    optional cuMemPrefetchAsync(address: u64, size: usize, device: CUdevice, stream: CUstream);
    optional cuMemAdvise(address: u64, size: usize, advice: u32, device: CUdevice);

    required cuMemGetAllocationGranularity(
        size: *mut usize, of: *const CUmemAllocationProp, which: CUmemAllocationGranularity_flags
    );
    required cuMemAddressReserve(address: *mut u64, size: usize, align: usize, at: u64, flags: u64);
    required cuMemAddressFree(address: u64, size: usize);
    required cuMemCreate(memory: *mut u64, size: usize, of: *const CUmemAllocationProp, flags: u64);
    required cuMemRelease(memory: u64);
    required cuMemMap(address: u64, size: usize, offset: usize, memory: u64, flags: u64);
    required cuMemUnmap(address: u64, size: usize);
    required cuMemSetAccess(address: u64, size: usize, list: *const CUmemAccessDesc, count: usize);

    required cuStreamCreate(stream: *mut CUstream, flags: u32);
    required cuStreamCreateWithPriority(stream: *mut CUstream, flags: u32, priority: i32);
    required cuStreamDestroy_v2(stream: CUstream);
    required cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    required cuStreamSynchronize(stream: CUstream);
    required cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: u32);
    optional cuStreamIsCapturing(stream: CUstream, state: *mut u32);

    required cuEventCreate(event: *mut CUevent, flags: u32);
    required cuEventDestroy_v2(event: CUevent);
    required cuEventRecord(event: CUevent, stream: CUstream);
    required cuEventQuery(event: CUevent);
    required cuEventSynchronize(event: CUevent);
    optional cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);

    required cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, size: usize, stream: CUstream);
    required cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, size: usize, stream: CUstream);
    required cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: CUstream);
    required cuMemcpyPeerAsync(
        to: u64, to_context: CUcontext, from: u64, from_context: CUcontext, size: usize,
        stream: CUstream
    );
    required cuMemsetD32Async(to: u64, word: u32, count: usize, stream: CUstream);

    required cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    required cuModuleLoadDataEx(
        module: *mut CUmodule, image: *const c_void, count: u32, options: *mut CUjit_option,
        values: *mut *mut c_void
    );
    required cuModuleUnload(module: CUmodule);
    required cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    required cuModuleGetGlobal_v2(
        address: *mut u64, size: *mut usize, module: CUmodule, name: *const c_char
    );
    required cuFuncGetAttribute(value: *mut i32, which: CUfunction_attribute, function: CUfunction);
    required cuLaunchKernel(
        function: CUfunction, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, shared_memory: u32, stream: CUstream, arguments: *mut *mut c_void,
        extra: *mut *mut c_void
    );

    optional cuGraphCreate(graph: *mut CUgraph, flags: u32);
    optional cuGraphDestroy(graph: CUgraph);
    optional cuGraphAddKernelNode_v2(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        kernel: *const KernelNode
    );
    optional cuGraphInstantiateWithFlags(made: *mut CUgraphExec, graph: CUgraph, flags: u64);
    optional cuGraphExecDestroy(graph: CUgraphExec);
    optional cuGraphExecKernelNodeSetParams_v2(
        graph: CUgraphExec, node: CUgraphNode, kernel: *const KernelNode
    );
    optional cuGraphLaunch(graph: CUgraphExec, stream: CUstream);
}

/// Recording a graph calls neither of these, so it would not show that they are missing.
pub(crate) fn launches_graphs() -> bool {
    DRIVER.get().is_some_and(|(functions, _)| {
        functions.cuGraphLaunch.is_some() && functions.cuGraphExecKernelNodeSetParams_v2.is_some()
    })
}
