//! The conformance suite: what every tensorferry backend must do, checked through the public API.
//!
//! A backend runs it from a test file with `harness = false`:
//!
//! ```no_run
//! # fn register(_: &mut tensorferry_core::Registry) -> tensorferry_core::Result<()> { Ok(()) }
//! # fn test_kernels() -> Vec<tensorferry_core::Kernel> { Vec::new() }
//! fn main() -> std::process::ExitCode {
//!     tensorferry_conformance::test_main(register, test_kernels())
//! }
//! ```
//!
//! Each case is then a test with its own name. `examples/minimal_platform.rs` is a whole backend.
//! A case is unsupported only where the device reports that it lacks a capability.
//!
//! # Kernels
//!
//! The backend hands over these kernels, by name. Tensors and scalars are `u32`, arithmetic wraps,
//! and any grid does the whole job.
//!
//! | name | arguments | does |
//! |---|---|---|
//! | `axpy` | `x`, `y`, output `z`, `a`, `count` | `z[i] = a * x[i] + y[i]` |
//! | `add` | updated `x`, `amount`, `count` | `x[i] += amount` |
//! | `slow_copy` | `x`, output `y`, `count`, `microseconds` | waits about that long, then `y[i] = x[i]` |
//! | `sum_tuple` | tuple `(a, (b, c))`, output `y` | `y[0] = a[0] + b[0] + c[0]`, a hole counting 0; `y[1]` is the number of zero entries in the root table. Needed with `Capabilities::addresses` |
//! | `add_from_source` | as `add` | the same, compiled from text. Needed with `Executor::has_compiler` |
//! | `broken` | | does not compile, because it calls `no_such_name`. Needed with a compiler too |

#![cfg_attr(target_family = "wasm", allow(clippy::arc_with_non_send_sync))]

mod case;
mod cases;
mod check;
#[cfg(not(target_family = "wasm"))]
mod harness;
mod naive;
mod need;
pub mod programs;
mod raw;
mod subject;

pub use case::{Case, Outcome, cases};
#[cfg(not(target_family = "wasm"))]
pub use harness::test_main;
pub use subject::Subject;
