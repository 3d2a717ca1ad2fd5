//! The conformance suite: what every tensorferry backend must do, checked through the public API.
//!
//! A backend runs it from a test file with `harness = false`:
//!
//! ```no_run
//! # fn register(_: &mut tensorferry_core::Registry) -> tensorferry_core::Result<()> { Ok(()) }
//! fn main() -> std::process::ExitCode {
//!     tensorferry_conformance::test_main(register)
//! }
//! ```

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
use tensorferry_core::{Device, Error, Options, Registry, Result};

use crate::check::{Stop, Verdict};

/// The device under test. Each case opens it anew, with the options that the case needs.
#[derive(Clone, Debug)]
pub struct Subject {
    registry: Registry,
    /// Also keeps the driver started between cases.
    device: Device,
}

impl Subject {
    /// Opens the device that `options` select.
    pub async fn new(registry: Registry, options: Options) -> Result<Self> {
        Ok(Self { device: registry.open(options).await?, registry })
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
        self.registry.open(options.device(self.device.id())).await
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
