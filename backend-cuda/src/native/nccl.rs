//! NCCL's calls, on bytes. The library is looked for on first use.

#![allow(missing_docs, missing_debug_implementations, reason = "it is for `tensorferry` alone")]
#![allow(non_snake_case, reason = "they are NCCL's")]

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use libloading::Library;
use tensorferry_core::{ComputeStream, Error, ErrorKind, Result};

use super::context::Context;
use super::driver::{self, Handle};

const LIBRARY: &str = "libnccl.so.2";
/// The first that can split a communicator.
const OLDEST_VERSION: u32 = 21_800;
const IN_PROGRESS: Status = 7;
const BYTES: i32 = 1;

type Status = u32;
type Raw = *mut c_void;

#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` of the oldest version. Later ones give their other fields their defaults.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
    kernel_sizes: [i32; 3],
    net_name: *const c_char,
    split_share_and_padding: [i32; 2],
}

impl Config {
    /// A call that blocks could not be given up when a rank dies.
    fn non_blocking() -> Self {
        const UNSET: i32 = i32::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: OLDEST_VERSION,
            blocking: 0,
            kernel_sizes: [UNSET; 3],
            net_name: null(),
            split_share_and_padding: [UNSET; 2],
        }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        struct Nccl {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: Library,
        }

        impl Nccl {
            /// Takes the functions from `library`, or names one that it lacks.
            fn bind(library: Library) -> Result<Self, &'static str> {
                // SAFETY: these are the functions' types, and the library stays loaded beside them.
                unsafe {
                    $(let $name = *library.get(stringify!($name)).map_err(|_| stringify!($name))?;)*
                    Ok(Self { $($name,)* _library: library })
                }
            }
        }
    };
}

functions! {
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetLastError(Raw) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> Status;
    ncclCommInitRankConfig(*mut Raw, i32, UniqueId, i32, *mut Config) -> Status;
    ncclCommSplit(Raw, i32, i32, *mut Raw, *mut Config) -> Status;
    ncclCommCount(Raw, *mut i32) -> Status;
    ncclCommUserRank(Raw, *mut i32) -> Status;
    ncclCommCuDevice(Raw, *mut i32) -> Status;
    ncclCommGetAsyncError(Raw, *mut Status) -> Status;
    ncclCommFinalize(Raw) -> Status;
    ncclCommAbort(Raw) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
    ncclSend(u64, usize, i32, i32, Raw, Raw) -> Status;
    ncclRecv(u64, usize, i32, i32, Raw, Raw) -> Status;
    ncclBroadcast(u64, u64, usize, i32, i32, Raw, Raw) -> Status;
    ncclAllGather(u64, u64, usize, i32, Raw, Raw) -> Status;
}

fn nccl() -> Result<&'static Nccl> {
    static LOADED: OnceLock<Result<Nccl, String>> = OnceLock::new();
    let load = || {
        // SAFETY: NCCL's initialisers are safe to run.
        let library = unsafe { Library::new(LIBRARY) }.map_err(|_| {
            format!(
                "NCCL is not installed ({LIBRARY} not found): put its folder on LD_LIBRARY_PATH"
            )
        })?;
        Nccl::bind(library).map_err(|name| format!("NCCL lacks {name}: 2.18 or later is needed"))
    };
    let loaded = LOADED.get_or_init(load).as_ref();
    let nccl = loaded.map_err(|why| Error::new(ErrorKind::Unavailable, why.clone()))?;
    driver::start().map(|_| nccl)
}

impl Nccl {
    /// Whether the call has ended.
    fn check(&self, status: Status) -> Result<bool> {
        if matches!(status, 0 | IN_PROGRESS) {
            return Ok(status == 0);
        }
        // SAFETY: both give strings that last, and the second needs no communicator.
        let [kind, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let message = format!("NCCL: {kind}: {detail}");
        Err(Error::new(ErrorKind::Backend, message.trim_end_matches([':', ' '])))
    }

    /// # Safety
    ///
    /// The communicator is alive.
    unsafe fn is_ready(&self, raw: Raw) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the caller's promise, and `status` outlives the call.
        self.check(unsafe { (self.ncclCommGetAsyncError)(raw, &mut status) })?;
        self.check(status)
    }
}

pub fn unique_id() -> Result<[u8; 128]> {
    let nccl = nccl()?;
    let mut id = UniqueId([0; 128]);
    // SAFETY: `id` outlives the call.
    nccl.check(unsafe { (nccl.ncclGetUniqueId)(&mut id) }).map(|_| id.0)
}

/// Device addresses are `from`, `to` and `data`.
#[derive(Clone, Copy)]
pub enum Call {
    Send {
        peer: u32,
        from: u64,
    },
    Recv {
        peer: u32,
        to: u64,
    },
    /// Both at once.
    SendRecv {
        peer: u32,
        from: u64,
        to: u64,
    },
    Broadcast {
        root: u32,
        data: u64,
    },
    AllGather {
        from: u64,
        to: u64,
    },
}

/// No call blocks: after each, wait until it [is ready](Self::is_ready). Dropping it ends its kernels.
pub struct Communicator {
    nccl: &'static Nccl,
    raw: Handle<Raw>,
    context: Arc<Context>,
    stream: (Handle<Raw>, ComputeStream),
    pub rank: u32,
    pub size: u32,
}

impl Communicator {
    /// One that has yet to be made.
    fn new(stream: &ComputeStream) -> Result<Self> {
        let device = stream.device();
        let context = super::context_of(&**device.executor()).map_err(|_| {
            let message = format!("NCCL needs a CUDA device, and this is {}", device.id());
            Error::new(ErrorKind::Unsupported, message)
        })?;
        let stream = (Handle(super::raw::stream(stream)?), stream.clone());
        Ok(Self { nccl: nccl()?, raw: Handle(null_mut()), context, stream, rank: 0, size: 0 })
    }

    pub fn join(stream: &ComputeStream, rank: u32, size: u32, id: [u8; 128]) -> Result<Self> {
        let mut made = Self::new(stream)?;
        let Self { nccl, raw, context, .. } = &mut made;
        let config = &mut Config::non_blocking();
        // SAFETY: the pointers outlive the call, which sets the communicator before it returns.
        context.enter(|| unsafe {
            let init = nccl.ncclCommInitRankConfig;
            nccl.check(init(&mut raw.0, size as i32, UniqueId(id), rank as i32, config))
        })?;
        made.rank = rank;
        made.size = size;
        Ok(made)
    }

    /// One with the ranks of `parent`. It blocks until they have all called this.
    ///
    /// # Safety
    ///
    /// `parent` is a live `ncclComm_t`, which nothing else uses meanwhile.
    pub unsafe fn split(stream: &ComputeStream, parent: *mut c_void) -> Result<Self> {
        let mut made = Self::new(stream)?;
        let nccl = made.nccl;
        let ask = |function: unsafe extern "C" fn(Raw, *mut i32) -> Status| {
            let mut value = 0;
            // SAFETY: the caller's promise, and `value` outlives the call.
            nccl.check(unsafe { function(parent, &mut value) }).map(|_| value as u32)
        };
        made.rank = ask(nccl.ncclCommUserRank)?;
        made.size = ask(nccl.ncclCommCount)?;
        let card = ask(nccl.ncclCommCuDevice)?;
        if card as usize != made.context.card.ordinal()? {
            let device = stream.device().id();
            let message = format!("the communicator is on cuda:{card}, and the device is {device}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        // A parent that does not block sets this later, and even after an error.
        let child = Box::leak(Box::new(std::sync::atomic::AtomicPtr::new(null_mut())));
        let get = || child.load(std::sync::atomic::Ordering::Acquire);
        let config = &mut Config::non_blocking();
        // SAFETY: the caller's promise. The child's place lasts, and the configuration is copied.
        made.context.enter(|| unsafe {
            nccl.check((nccl.ncclCommSplit)(parent, 0, made.rank as i32, child.as_ptr(), config))?;
            while !nccl.is_ready(parent)? || get().is_null() {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        })?;
        made.raw = Handle(get());
        Ok(made)
    }

    /// Whether its last call has got onto the stream. It fails if NCCL has noticed a failure.
    pub fn is_ready(&self) -> Result<bool> {
        // SAFETY: it is alive.
        unsafe { self.nccl.is_ready(self.raw.0) }
    }

    /// Queues a call in which each rank gives or takes `len` bytes.
    ///
    /// # Safety
    ///
    /// It is ready. The memory is its stream's to use, until that has come past the call.
    pub unsafe fn queue(&mut self, call: Call, len: u64) -> Result<()> {
        let Self { nccl, raw: Handle(raw), stream: (Handle(stream), _), .. } = *self;
        let len = len as usize;
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe {
            let send = |peer, from| (nccl.ncclSend)(from, len, BYTES, peer as i32, raw, stream);
            let recv = |peer, to| (nccl.ncclRecv)(to, len, BYTES, peer as i32, raw, stream);
            nccl.check(match call {
                Call::Send { peer, from } => send(peer, from),
                Call::Recv { peer, to } => recv(peer, to),
                Call::SendRecv { peer, from, to } => {
                    // The end of a group reports the failures within it.
                    nccl.check((nccl.ncclGroupStart)())?;
                    send(peer, from);
                    recv(peer, to);
                    (nccl.ncclGroupEnd)()
                }
                Call::Broadcast { root, data } => {
                    (nccl.ncclBroadcast)(data, data, len, BYTES, root as i32, raw, stream)
                }
                Call::AllGather { from, to } => {
                    (nccl.ncclAllGather)(from, to, len, BYTES, raw, stream)
                }
            })
        })?;
        Ok(())
    }

    /// Has it send what is still on its way, which is done when it is ready. No call may follow.
    pub fn finalize(&mut self) -> Result<()> {
        // SAFETY: it is alive.
        let finalize = || self.nccl.check(unsafe { (self.nccl.ncclCommFinalize)(self.raw.0) });
        self.context.enter(finalize).map(drop)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.raw.0.is_null() {
            // SAFETY: this is its last use. Destroying it instead would wait for the other ranks.
            let abort = || self.nccl.check(unsafe { (self.nccl.ncclCommAbort)(self.raw.0) });
            self.context.clean_up(|| abort().map(drop));
        }
    }
}
