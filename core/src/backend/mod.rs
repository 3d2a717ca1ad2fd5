//! What a backend supplies.
//!
//! A backend is thin. It lists devices ([`Platform`]), runs raw operations in order ([`Executor`],
//! [`Stream`], [`Event`]) and hands out large pieces of memory ([`Allocator`]). Checking arguments,
//! pooling, ordering, staging and swapping happen above it, once for all backends.

mod adapter;
mod allocator;
mod available_memory;
#[cfg(target_os = "linux")]
mod cgroup;
pub(crate) mod executor;
pub(crate) mod host_memory;
mod platform;
pub(crate) mod process;
mod program;
pub(crate) mod region;
pub(crate) mod signal;
pub(crate) mod simulation;
mod user_code;

pub use adapter::{AllocatorAdapter, ApplicationAllocator};
pub use allocator::{ALIGNMENT, AddressSpace, Allocator, MemoryKind};
pub use available_memory::host_memory;
pub use executor::{
    COPY_ALIGNMENT, Capabilities, Event, Executor, MemoryInfo, Piece, Stream, Timestamp,
};
pub(crate) use executor::{GraphStep, Preparation, Routine, copy_runs};
pub use host_memory::HostAllocator;
pub(crate) use host_memory::{advise_huge_pages, is_ordinary};
pub use platform::{DeviceId, DeviceInfo, DeviceKind, Platform, PlatformId};
pub(crate) use process::{ForkSafeMutex, Process, ProcessOwned};
pub use program::{Advice, Argument, KernelSource, Program, Side, TensorArgument, TupleArgument};
pub use region::{Region, RegionOwner, Span};
pub use signal::Signal;
pub use user_code::run_user_code;
pub(crate) use user_code::{check_may_wait, is_in_user_code, wake};
pub use web_time::Instant;

pub use crate::portable::{BoxFuture, HAS_THREADS};
pub use crate::strided::{StridedAxis, StridedCopy};
