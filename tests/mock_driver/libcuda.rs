//! A stand-in for NVIDIA's driver, with two cards of 64 MiB in host memory. It runs no kernels.
//! Card `n` has context `n + 1`, and stream `s` is of context `s / 16`.
//!
//! `MOCK_CUDA` set to `old` or `stub` makes it one that must not be used. It aborts on a copy that
//! addresses the wrong card's memory.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Mutex;

const CARD_MEMORY: usize = 64 << 20;
const OUT_OF_MEMORY: i32 = 2;
const STUB_LIBRARY: i32 = 34;
const NOT_SUPPORTED: i32 = 801;
const CONCURRENT_MANAGED_ACCESS: i32 = 89;

/// The size and the context of each allocation, by address. Managed memory has context 0.
static MEMORY: Mutex<BTreeMap<usize, (usize, usize)>> = Mutex::new(BTreeMap::new());
thread_local!(static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

fn mode_is(mode: &str) -> bool {
    std::env::var("MOCK_CUDA").is_ok_and(|set| set == mode)
}

fn current() -> usize {
    CONTEXTS.with_borrow(|stack| *stack.last().expect("no context is current"))
}

fn free_memory() -> usize {
    let memory = MEMORY.lock().unwrap();
    CARD_MEMORY
        - memory
            .values()
            .filter(|(_, owner)| *owner == current())
            .map(|(size, _)| size)
            .sum::<usize>()
}

fn on_card(address: usize, len: usize, context: usize) -> *mut u8 {
    let memory = MEMORY.lock().unwrap();
    let (start, (size, owner)) = memory.range(..=address).next_back().expect("no such memory");
    assert!(
        address + len <= start + size && [0, context].contains(owner),
        "not this card's memory"
    );
    address as *mut u8
}

unsafe fn allocate(size: usize, context: usize) -> usize {
    let address = alloc_zeroed(Layout::from_size_align(size, 512).unwrap()) as usize;
    MEMORY.lock().unwrap().insert(address, (size, context));
    address
}

macro_rules! export {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            let () = $body;
            0
        }
    )*};
    ($status:expr => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            $status
        }
    )*};
}

export! {
    cuDriverGetVersion(version: *mut i32) { *version = if mode_is("old") { 11_080 } else { 12_000 } }
    cuDeviceGetCount(count: *mut i32) { *count = 2 }
    cuDeviceGet(card: *mut i32, ordinal: i32) { *card = ordinal }
    cuDeviceGetName(name: *mut u8) { name.copy_from(c"Mock".as_ptr().cast(), 5) }
    cuDeviceGetAttribute(value: *mut i32, which: i32) { *value = (which == CONCURRENT_MANAGED_ACCESS).into() }
    cuDevicePrimaryCtxRetain(context: *mut usize, card: i32) { *context = card as usize + 1 }
    cuCtxGetCurrent(context: *mut usize) { *context = CONTEXTS.with_borrow(|stack| stack.last().map_or(0, |&top| top)) }
    cuCtxGetDevice(card: *mut i32) { *card = current() as i32 - 1 }
    cuStreamGetCtx(stream: usize, context: *mut usize) { *context = if stream == 0 { current() } else { stream / 16 } }
    cuCtxPushCurrent_v2(context: usize) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)) }
    cuCtxPopCurrent_v2() { CONTEXTS.with_borrow_mut(|stack| _ = stack.pop()) }
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) { (*free, *total) = (free_memory(), CARD_MEMORY) }
    cuMemAlloc_v2(address: *mut usize, size: usize) {
        if size > free_memory() {
            return OUT_OF_MEMORY;
        }
        *address = allocate(size, current());
    }
    cuMemAllocManaged(address: *mut usize, size: usize) { *address = allocate(size, 0) }
    cuMemFree_v2(address: usize) {
        let (size, _) = MEMORY.lock().unwrap().remove(&address).expect("freed twice");
        dealloc(address as *mut u8, Layout::from_size_align(size, 512).unwrap());
    }
    cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, len: usize) { on_card(to, len, current()).copy_from(from, len) }
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: usize, len: usize) { to.copy_from(on_card(from, len, current()), len) }
    cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize) {
        on_card(to, len, current()).copy_from(on_card(from, len, current()), len);
    }
    cuMemcpyPeerAsync(to: usize, to_context: usize, from: usize, from_context: usize, len: usize) {
        on_card(to, len, to_context).copy_from(on_card(from, len, from_context), len);
    }
    cuMemsetD32Async(to: usize, _zero: u32, words: usize) { on_card(to, 4 * words, current()).write_bytes(0, 4 * words) }
}

export!(if mode_is("stub") { STUB_LIBRARY } else { 0 } => cuInit);

export!(0 =>
    cuGetErrorString cuDevicePrimaryCtxRelease_v2 cuMemHostRegister_v2 cuMemHostUnregister
    cuStreamCreate cuStreamCreateWithPriority cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventSynchronize
);

export!(NOT_SUPPORTED =>
    cuMemHostAlloc cuMemFreeHost cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree
    cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemSetAccess cuModuleLoadData cuModuleLoadDataEx
    cuModuleUnload cuModuleGetFunction cuModuleGetGlobal_v2 cuFuncGetAttribute cuLaunchKernel
    cuMemHostGetDevicePointer_v2
);
