//! A stand-in for NVIDIA's driver, with two cards of 64 MiB in host memory. It runs no kernels.
//! Card `n` has context `n + 1`, and stream `s` is of context `s / 16`.
//!
//! `MOCK_CUDA` set to `old` or `stub` makes it one that must not be used. It aborts on a copy that
//! addresses the wrong card's memory. Tests steer it, and watch it, through its exported variables.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

const CARD_MEMORY: usize = 64 << 20;
const OUT_OF_MEMORY: i32 = 2;
const STUB_LIBRARY: i32 = 34;
const NOT_SUPPORTED: i32 = 801;
const CAPTURE_UNSUPPORTED: i32 = 900;
const INTEGRATED: i32 = 18;
const COMPUTE_CAPABILITY_MAJOR: i32 = 75;
const CONCURRENT_MANAGED_ACCESS: i32 = 89;
const VIRTUAL_ADDRESS_MANAGEMENT: i32 = 102;
const PAGE: usize = 2 << 20;
const PEER_ACCESS_UNSUPPORTED: i32 = 217;
const PEER_ACCESS_ALREADY_ENABLED: i32 = 704;
const RELAXED: i32 = 2;

macro_rules! levers {
    ($($(#[$doc:meta])* $name:ident = $first:literal;)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        static $name: AtomicI32 = AtomicI32::new($first);
    )*};
}

levers! {
    DRIVER_VERSION = 12_000;
    CARD_MAJOR = 0;
    IS_INTEGRATED = 0;
    /// What uploads return, and what the queries of events do.
    UPLOAD_STATUS = 0;
    QUERY_STATUS = 0;
    /// The stream that is being captured, in the global mode, and whether any call has spoiled that.
    CAPTURED_STREAM = 0;
    SPOILED = 0;
    /// This stream's capture begins just before the next event is recorded on it.
    CAPTURES_ON_RECORD = 0;
    /// And this one's just after the next launch.
    CAPTURES_ON_LAUNCH = 0;
    RELAXED_THREADS = 0;
    /// Unpinning waits while this is set.
    KERNEL_RUNS = 0;
    UNPINNING = 0;
    PINNED_REGIONS = 0;
    MAPS_MEMORY = 0;
    ARE_PEERS = 1;
    /// Copies between cards of which one had no access to the other's memory.
    STAGED_COPIES = 0;
    LAUNCHES = 0;
    GRAPH_LAUNCHES = 0;
    CHANGED_NODES = 0;
    /// The graphs that are alive, executable or not.
    GRAPHS = 0;
    INSTANTIATE_STATUS = 0;
}

/// For each event, whether it was last recorded in a capture.
static EVENTS: Mutex<Vec<bool>> = Mutex::new(Vec::new());
thread_local!(static CAPTURE_MODE: Cell<i32> = const { Cell::new(0) });

fn is_captured(stream: usize) -> bool {
    stream != 0 && stream == CAPTURED_STREAM.load(SeqCst) as usize
}

/// Spoils the capture, and fails the call, if the condition holds.
macro_rules! spoil_if {
    ($condition:expr) => {
        if $condition {
            SPOILED.store(1, SeqCst);
            return CAPTURE_UNSUPPORTED;
        }
    };
}

/// Whether this thread may not make the calls that CUDA calls potentially unsafe.
fn is_restricted() -> bool {
    CAPTURED_STREAM.load(SeqCst) != 0 && CAPTURE_MODE.get() != RELAXED
}

/// The size and the context of each allocation, by address. Managed memory has context 0.
static MEMORY: Mutex<BTreeMap<usize, (usize, usize)>> = Mutex::new(BTreeMap::new());
/// The same for addresses that pages are mapped behind.
static RESERVED: Mutex<BTreeMap<usize, (usize, usize)>> = Mutex::new(BTreeMap::new());
thread_local!(static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

/// Each mapped page, with the contexts that may access it.
static PAGES: Mutex<BTreeMap<usize, Vec<usize>>> = Mutex::new(BTreeMap::new());
/// The contexts that may access what the other one has allocated without mapping.
static PEERS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

fn peer_reaches(context: usize, address: usize, len: usize) -> bool {
    if MAPS_MEMORY.load(SeqCst) == 0 {
        return PEERS.lock().unwrap().contains(&context);
    }
    let pages = PAGES.lock().unwrap();
    (address / PAGE..(address + len).div_ceil(PAGE)).all(|page| pages[&page].contains(&context))
}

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
    let last = |all: &Mutex<BTreeMap<usize, _>>| {
        all.lock().unwrap().range(..=address).next_back().map(|(&start, &rest)| (start, rest))
    };
    let (start, (size, owner)) = last(&MEMORY).max(last(&RESERVED)).expect("no such memory");
    assert!(
        address + len <= start + size && [0, context].contains(&owner),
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
    cuDriverGetVersion(version: *mut i32) { *version = if mode_is("old") { 11_080 } else { DRIVER_VERSION.load(SeqCst) } }
    cuDeviceGetCount(count: *mut i32) { *count = 2 }
    cuDeviceGet(card: *mut i32, ordinal: i32) { *card = ordinal }
    cuDeviceGetName(name: *mut u8) { name.copy_from(c"Mock".as_ptr().cast(), 5) }
    cuDeviceGetAttribute(value: *mut i32, which: i32) {
        *value = match which {
            INTEGRATED => IS_INTEGRATED.load(SeqCst),
            COMPUTE_CAPABILITY_MAJOR => CARD_MAJOR.load(SeqCst),
            VIRTUAL_ADDRESS_MANAGEMENT => MAPS_MEMORY.load(SeqCst),
            _ => (which == CONCURRENT_MANAGED_ACCESS).into(),
        }
    }
    cuFuncGetAttribute(value: *mut i32) { *value = 1024 }
    cuThreadExchangeStreamCaptureMode(mode: *mut i32) {
        let is_relaxed = *mode == RELAXED;
        *mode = CAPTURE_MODE.replace(*mode);
        RELAXED_THREADS.fetch_add(i32::from(is_relaxed) - i32::from(*mode == RELAXED), SeqCst);
    }
    cuStreamIsCapturing(stream: usize, state: *mut i32) { *state = is_captured(stream).into() }
    cuStreamSynchronize(stream: usize) { spoil_if!(is_captured(stream) || is_restricted()) }
    cuStreamWaitEvent(stream: usize, event: usize) { spoil_if!(is_captured(stream) || EVENTS.lock().unwrap()[event]) }
    cuGraphCreate(graph: *mut usize) { *graph = GRAPHS.fetch_add(1, SeqCst) as usize + 1 }
    cuGraphInstantiateWithFlags(graph: *mut usize) {
        if let status @ 1.. = INSTANTIATE_STATUS.load(SeqCst) {
            return status;
        }
        cuGraphCreate(graph);
    }
    cuGraphDestroy() { GRAPHS.fetch_sub(1, SeqCst); }
    cuGraphExecDestroy() { GRAPHS.fetch_sub(1, SeqCst); }
    cuGraphExecKernelNodeSetParams_v2() { CHANGED_NODES.fetch_add(1, SeqCst); }
    cuGraphLaunch() { GRAPH_LAUNCHES.fetch_add(1, SeqCst); }
    cuLaunchKernel() {
        LAUNCHES.fetch_add(1, SeqCst);
        SPOILED.fetch_or(CAPTURED_STREAM.fetch_or(CAPTURES_ON_LAUNCH.swap(0, SeqCst), SeqCst), SeqCst);
    }
    cuEventCreate(event: *mut usize) {
        let mut events = EVENTS.lock().unwrap();
        *event = events.len();
        events.push(false);
    }
    cuEventRecord(event: usize, stream: usize) {
        if stream != 0 && CAPTURES_ON_RECORD.compare_exchange(stream as i32, 0, SeqCst, SeqCst).is_ok() {
            CAPTURED_STREAM.store(stream as i32, SeqCst);
        }
        EVENTS.lock().unwrap()[event] = is_captured(stream);
    }
    cuEventQuery(event: usize) {
        spoil_if!(EVENTS.lock().unwrap()[event] || is_restricted());
        if let status @ 1.. = QUERY_STATUS.load(SeqCst) {
            return status;
        }
    }
    cuMemHostRegister_v2() {
        spoil_if!(is_restricted());
        PINNED_REGIONS.fetch_add(1, SeqCst);
    }
    cuMemHostUnregister() {
        spoil_if!(is_restricted());
        UNPINNING.fetch_add(1, SeqCst);
        while KERNEL_RUNS.load(SeqCst) != 0 {
            std::thread::yield_now();
        }
        UNPINNING.fetch_sub(1, SeqCst);
        PINNED_REGIONS.fetch_sub(1, SeqCst);
    }
    cuDevicePrimaryCtxRetain(context: *mut usize, card: i32) { *context = card as usize + 1 }
    cuCtxGetCurrent(context: *mut usize) { *context = CONTEXTS.with_borrow(|stack| stack.last().map_or(0, |&top| top)) }
    cuCtxGetDevice(card: *mut i32) { *card = current() as i32 - 1 }
    cuStreamGetCtx(stream: usize, context: *mut usize) { *context = if stream == 0 { current() } else { stream / 16 } }
    cuCtxPushCurrent_v2(context: usize) { CONTEXTS.with_borrow_mut(|stack| stack.push(context)) }
    cuCtxPopCurrent_v2() { CONTEXTS.with_borrow_mut(|stack| _ = stack.pop()) }
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) { (*free, *total) = (free_memory(), CARD_MEMORY) }
    cuMemAlloc_v2(address: *mut usize, size: usize) {
        spoil_if!(is_restricted());
        if size > free_memory() {
            return OUT_OF_MEMORY;
        }
        *address = allocate(size, current());
    }
    cuDeviceCanAccessPeer(can: *mut i32) { *can = ARE_PEERS.load(SeqCst) }
    cuCtxEnablePeerAccess() {
        let mut peers = PEERS.lock().unwrap();
        if ARE_PEERS.load(SeqCst) == 0 {
            return PEER_ACCESS_UNSUPPORTED;
        } else if peers.contains(&current()) {
            return PEER_ACCESS_ALREADY_ENABLED;
        }
        peers.push(current());
    }
    cuMemGetAllocationGranularity(size: *mut usize) { *size = PAGE }
    cuMemAddressReserve(address: *mut usize, size: usize) {
        // It is never freed, and takes no memory until it is touched.
        *address = (alloc_zeroed(Layout::array::<u8>(size + PAGE).unwrap()) as usize).next_multiple_of(PAGE);
        RESERVED.lock().unwrap().insert(*address, (size, current()));
    }
    cuMemMap(address: usize, size: usize) {
        PAGES.lock().unwrap().extend((address / PAGE..(address + size) / PAGE).map(|page| (page, Vec::new())));
    }
    cuMemUnmap(address: usize, size: usize) {
        PAGES.lock().unwrap().retain(|page, _| !(address..address + size).contains(&(page * PAGE)));
    }
    cuMemSetAccess(address: usize, size: usize, access: &[i32; 3]) {
        let context = access[1] as usize + 1;
        assert!(context == current() || ARE_PEERS.load(SeqCst) != 0, "the cards are no peers");
        let mut pages = PAGES.lock().unwrap();
        (address / PAGE..(address + size) / PAGE).for_each(|page| pages.get_mut(&page).unwrap().push(context));
    }
    cuMemAllocManaged(address: *mut usize, size: usize) { *address = allocate(size, 0) }
    cuMemFree_v2(address: usize) {
        spoil_if!(is_restricted());
        let (size, _) = MEMORY.lock().unwrap().remove(&address).expect("freed twice");
        dealloc(address as *mut u8, Layout::from_size_align(size, 512).unwrap());
    }
    cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, len: usize) {
        if let status @ 1.. = UPLOAD_STATUS.load(SeqCst) {
            return status;
        }
        on_card(to, len, current()).copy_from(from, len);
    }
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: usize, len: usize) { to.copy_from(on_card(from, len, current()), len) }
    cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize) {
        on_card(to, len, current()).copy_from(on_card(from, len, current()), len);
    }
    cuMemcpyPeerAsync(to: usize, to_context: usize, from: usize, from_context: usize, len: usize) {
        let is_direct = peer_reaches(to_context, from, len) && peer_reaches(from_context, to, len);
        STAGED_COPIES.fetch_add((!is_direct).into(), SeqCst);
        on_card(to, len, to_context).copy_from(on_card(from, len, from_context), len);
    }
    cuMemsetD32Async(to: usize, _zero: u32, words: usize) { on_card(to, 4 * words, current()).write_bytes(0, 4 * words) }
}

export!(if mode_is("stub") { STUB_LIBRARY } else { 0 } => cuInit);

export!(0 =>
    cuGetErrorString cuDevicePrimaryCtxRelease_v2 cuStreamCreate cuStreamCreateWithPriority
    cuStreamDestroy_v2 cuEventDestroy_v2 cuEventSynchronize cuModuleLoadDataEx cuModuleUnload
    cuModuleGetFunction cuMemAddressFree cuMemCreate cuMemRelease cuGraphAddKernelNode_v2
);

export!(NOT_SUPPORTED =>
    cuMemHostAlloc cuMemFreeHost cuModuleLoadData cuModuleGetGlobal_v2 cuMemHostGetDevicePointer_v2
);
