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
//! # Kernels
//!
//! The backend hands over these kernels, by name. Tensors and scalars are `u32`, arithmetic wraps,
//! and any grid does the whole job.
//!
//! | name | arguments | does |
//! |---|---|---|
//! | `axpy` | `x`, `y`, output `z`, `a`, `count` | `z[i] = a * x[i] + y[i]` |
//! | `add` | updated `x`, `amount`, `count` | `x[i] += amount` |
//! | `add_from_source` | as `add` | the same, through the platform's compiler if it has one |
//! | `slow_copy` | `x`, output `y`, `count`, `microseconds` | waits about that long, then `y[i] = x[i]` |
//! | `sum_tuple` | tuple `(a, (b, c))`, output `y` | `y[0] = a[0] + b[0] + c[0]`, a hole counting 0; `y[1]` is the number of zero entries in the root table. Needed with `Capabilities::addresses` |
//! | `broken` | | does not compile, because it calls `no_such_name`. Left out where there is no compiler |

mod cases;
mod check;
#[cfg(not(target_family = "wasm"))]
mod harness;

use std::fmt;
use std::panic::AssertUnwindSafe;

use futures_lite::FutureExt;
#[cfg(not(target_family = "wasm"))]
pub use harness::test_main;
use tensorferry_core::backend::BoxFuture;
use tensorferry_core::{Device, Error, Kernel, Options, Registry, Result};

use crate::check::{Stop, Verdict};

/// The device under test. Each case opens it anew, with the options that the case needs.
#[derive(Clone, Debug)]
pub struct Subject {
    registry: Registry,
    /// Also keeps the driver started between cases.
    device: Device,
    kernels: Vec<Kernel>,
    pooling: bool,
}

impl Subject {
    /// Opens the device that `options` select.
    pub async fn new(registry: Registry, options: Options) -> Result<Self> {
        Ok(Self {
            device: registry.open(options).await?,
            registry,
            kernels: Vec::new(),
            pooling: true,
        })
    }

    /// Hands over the [kernels](crate#kernels) for the device's platform.
    #[must_use]
    pub fn kernels(mut self, kernels: Vec<Kernel>) -> Self {
        self.kernels = kernels;
        self
    }

    /// Sets [`Options::pooling`] for every case, to run the suite under a memory checker.
    #[must_use]
    pub fn pooling(mut self, pooling: bool) -> Self {
        self.pooling = pooling;
        self
    }

    fn kernel(&self, name: &str) -> Verdict<&Kernel> {
        let found = self.kernels.iter().find(|kernel| kernel.name() == name);
        found.ok_or_else(|| {
            Stop::Failed(format!("the backend has handed over no kernel named {name:?}"))
        })
    }

    /// The device that was selected.
    pub fn device(&self) -> &Device {
        &self.device
    }

    async fn open(&self) -> Result<Device> {
        self.open_with(Options::new()).await
    }

    async fn open_with_budget(&self, bytes: u64) -> Result<Device> {
        self.open_with(Options::new().budget(bytes)).await
    }

    async fn open_with(&self, options: Options) -> Result<Device> {
        self.registry.open(options.device(self.device.id()).pooling(self.pooling)).await
    }
}

/// How a case went.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The device did what it must.
    Passed,
    /// It did not, for this reason.
    Failed(String),
    /// The case needs this capability, which the device reports that it lacks.
    Unsupported(String),
}

/// One check of the suite.
#[derive(Clone, Copy)]
pub struct Case {
    name: &'static str,
    run: fn(&Subject) -> BoxFuture<'_, Verdict>,
}

impl Case {
    /// The name, such as `memory::trim_returns_everything`.
    pub fn name(&self) -> &'static str {
        self.name.rsplit_once("cases::").map_or(self.name, |(_, name)| name)
    }

    /// Runs the case. A panic counts as a failure.
    pub async fn run(&self, subject: &Subject) -> Outcome {
        match AssertUnwindSafe((self.run)(subject)).catch_unwind().await {
            Ok(Ok(())) => Outcome::Passed,
            Ok(Err(Stop::Failed(why))) => Outcome::Failed(why),
            Ok(Err(Stop::Unsupported(what))) => Outcome::Unsupported(what.into()),
            Err(panic) => Outcome::Failed(Error::from_panic("the case", &*panic).to_string()),
        }
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Every case.
pub fn cases() -> impl Iterator<Item = Case> {
    cases::GROUPS.iter().copied().flatten().copied()
}
