//! The CUDA backend of tensorferry.
//!
//! It needs no toolkit to build, and a CUDA 12 or later driver to run. The driver is looked for when
//! the platform is first asked for its devices, and its absence is an ordinary error.
//!
//! On WebAssembly it has only [`Source`], so that portable code needs no conditions.

mod source;
#[cfg(feature = "conformance")]
mod test_kernels;

pub use source::Source;
#[cfg(feature = "conformance")]
pub use test_kernels::test_kernels;

#[cfg(not(target_family = "wasm"))]
mod native;
#[cfg(all(feature = "cudarc-0_19", not(target_family = "wasm")))]
pub use native::cudarc_0_19;
#[cfg(not(target_family = "wasm"))]
#[doc(hidden)]
pub use native::{nccl, portable_ptx};
#[cfg(not(target_family = "wasm"))]
pub use native::{raw, register};
