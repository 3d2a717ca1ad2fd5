//! The backend-agnostic core of tensorferry. Applications depend on the `tensorferry` crate, which
//! re-exports this one. Backends depend on this one, and implement the traits in [`backend`].
//!
//! # Design
//!
//! The modules are layers, and each uses only those below it:
//!
//! | layer | job |
//! |---|---|
//! | `launch` | kernels, computations, variables, donation |
//! | `device`, `tensor` | the handles that users hold |
//! | `ops` | reading, writing, copying and checksums, in whichever tier a tensor is |
//! | `mover` | the lock and the queues of waiting requests; it carries out what `residency` decides |
//! | `residency` | where each tensor's value is, and who holds it |
//! | `policy` | what leaves the device next, and what comes next |
//! | `registry` | who is registered under which [`PlatformId`] |
//! | `transfer` | the staging pipeline, and the [`TransferManager`](transfer::TransferManager) |
//! | `memory` | pools, the spill file, budgets and statistics |
//! | `order` | streams, fences and [`Completion`] |
//! | `backend`, `pack`, `trace` | what a backend supplies, the packed format, and the [`Trace`] |
//! | `strided` | the arithmetic of slices, permutations, gathers and casts |
//! | `shape`, `error` | [`DType`], [`Shape`] and [`Error`] |
//!
//! Three invariants carry the `unsafe` code:
//!
//! - A block of device memory knows the fence of its last write and of every queued use, also after
//!   it is freed. Work that touches it is ordered behind the ones it conflicts with.
//! - Borrowed memory is touched only during a poll. Work that outlives a poll owns its memory.
//! - Between polls, a future holds nothing that the device cannot take back.

#![cfg_attr(target_family = "wasm", allow(clippy::arc_with_non_send_sync))]

#[cfg(target_endian = "big")]
compile_error!("tensors are little-endian, and tensorferry does not swap bytes");

pub mod backend;
mod crc;
mod device;
mod error;
mod file;
mod launch;
mod memory;
mod mover;
mod ops;
mod order;
mod pack;
mod policy;
mod portable;
mod registry;
mod residency;
mod shape;
mod strided;
mod sync;
mod tensor;
mod trace;
pub mod transfer;
mod units;

pub use backend::{
    Advice, Capabilities, DeviceId, DeviceInfo, DeviceKind, MemoryInfo, PlatformId, Side,
};
pub use crc::{crc32c, crc32c_combine};
pub use device::{Budget, ComputeStream, Device, Options, Selector, Survey, Unavailable};
pub use error::{Direction, Error, ErrorKind, Holder, Result, Shortage};
pub use half::{bf16, f16};
pub use launch::{
    Computation, ComputationBuilder, IntoGrid, Kernel, Launch, LaunchArgument, LaunchContext,
    Parameter, Readable, ScalarSlot, Slot, StepBuilder, Variable, VariableSlot,
};
pub use memory::Stats;
pub use order::Completion;
pub use portable::{MaybeSend, MaybeSync};
pub use registry::Registry;
pub use residency::Pack;
pub use shape::{Complex, DType, Element, IntoShape, MAX_TREE_DEPTH, Scalar, Shape, Tree};
pub use tensor::{
    DeviceBuffer, DeviceSlice, HostGuard, HostSlice, HostTensor, Lease, Loan, Selection, Tensor,
    TensorMut, Tuple, TupleElement,
};
pub use trace::Trace;
pub use transfer::ReadAt;
pub use units::{ByteSize, GIB, KIB, MIB};

/// For the other crates of tensorferry, which pin this one's version. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::backend::executor::{GraphStep, Preparation, Routine};
    pub use crate::backend::host_memory::pages_to_pin;
    pub use crate::backend::process::{ForkSafeMutex, Process};
    pub use crate::backend::region::provisional;
    pub use crate::backend::signal::outcome_of;
    pub use crate::backend::simulation::{Background, Scheduler, Watcher};
    pub use crate::crc::CrcPlan;
    pub use crate::error::panic_error;
    pub use crate::file::read_exact_at;
    pub use crate::strided::Plan;
    pub use crate::sync::{Mutex, MutexGuard};
    pub use crate::tensor::private::*;

    pub mod pack {
        pub use crate::pack::{Job, Scheme, Step, TILE, UNIT, place_of_tile};
    }
}
