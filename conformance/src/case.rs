use std::fmt;
use std::panic::AssertUnwindSafe;

use futures_lite::FutureExt;
use tensorferry_core::__private::panic_error;
use tensorferry_core::backend::BoxFuture;

use crate::Subject;
use crate::check::{Stop, Verdict};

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
    pub(crate) name: &'static str,
    pub(crate) run: fn(&Subject) -> BoxFuture<'_, Verdict>,
}

impl Case {
    /// The name, such as `memory::trim_returns_everything`.
    pub fn name(&self) -> &'static str {
        self.name.rsplit_once("cases::").map_or(self.name, |(_, name)| name)
    }

    /// Whether it takes long, or much memory, and so belongs only to a full run.
    pub fn is_exhaustive(&self) -> bool {
        self.name().starts_with("exhaustive::")
    }

    /// Runs the case. A panic counts as a failure.
    pub async fn run(&self, subject: &Subject) -> Outcome {
        match AssertUnwindSafe((self.run)(subject)).catch_unwind().await {
            Ok(Ok(())) => Outcome::Passed,
            Ok(Err(Stop::Failed(why))) => Outcome::Failed(why),
            Ok(Err(Stop::Unsupported(lack))) => Outcome::Unsupported(lack.into()),
            Err(panic) => Outcome::Failed(panic_error("the case", &*panic).to_string()),
        }
    }

    /// Runs the case on a thread of its own. One that outlasts the subject's
    /// [timeout](Subject::timeout) fails, and its thread is left behind.
    #[cfg(not(target_family = "wasm"))]
    pub fn run_blocking(&self, subject: &Subject) -> Outcome {
        let timeout = subject.timeout.saturating_mul(if self.is_exhaustive() { 10 } else { 1 });
        let (case, subject, (sender, receiver)) =
            (*self, subject.clone(), std::sync::mpsc::channel());
        let run = move || {
            let outcome = pollster::block_on(case.run(&subject));
            drop(subject);
            drop(sender.send(outcome));
        };
        if let Err(error) = std::thread::Builder::new().name(self.name().into()).spawn(run) {
            return Outcome::Failed(format!("there is no thread for it: {error}"));
        }
        let hung = |_| Outcome::Failed(format!("it hangs: it has not ended after {timeout:?}"));
        receiver.recv_timeout(timeout).unwrap_or_else(hung)
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Every case, the [exhaustive](Case::is_exhaustive) ones last.
pub fn cases() -> impl Iterator<Item = Case> {
    crate::cases::GROUPS.iter().copied().flatten().copied()
}
