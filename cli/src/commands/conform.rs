use std::time::Instant;

use indicatif::ProgressIterator;
use serde::Serialize;

use tensorferry_conformance::{Outcome, Subject, cases};

use crate::Failure;
use crate::arguments::Arguments;
use crate::kernels::test_kernels;
use crate::output::{Report, table};

#[derive(Serialize)]
pub struct Conformance {
    device: String,
    device_name: String,
    passed: usize,
    failed: usize,
    unsupported: usize,
    cases: Vec<Case>,
}

#[derive(Serialize)]
struct Case {
    name: &'static str,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    seconds: f64,
}

pub fn conform(arguments: &Arguments, pooling: bool) -> Result<Conformance, Failure> {
    let subject = pollster::block_on(Subject::new(tensorferry::registry(), arguments.options()?))?;
    let kernels = test_kernels(subject.device().id().platform());
    let subject = subject.kernels(kernels).pooling(pooling);
    let run = |case: tensorferry_conformance::Case| {
        log::info!("running {}", case.name());
        let start = Instant::now();
        let (outcome, reason) = match pollster::block_on(case.run(&subject)) {
            Outcome::Passed => ("passed", None),
            Outcome::Unsupported(what) => ("unsupported", Some(format!("the device lacks {what}"))),
            Outcome::Failed(why) => ("failed", Some(why)),
            other => ("failed", Some(format!("{other:?}"))),
        };
        Case { name: case.name(), outcome, reason, seconds: start.elapsed().as_secs_f64() }
    };
    let cases: Vec<_> = cases().progress_count(cases().count() as u64).map(run).collect();
    let count = |outcome| cases.iter().filter(|case| case.outcome == outcome).count();
    Ok(Conformance {
        device: subject.device().id().to_string(),
        device_name: subject.device().info().name().to_owned(),
        passed: count("passed"),
        failed: count("failed"),
        unsupported: count("unsupported"),
        cases,
    })
}

impl Report for Conformance {
    fn text(&self) -> String {
        let Self { device, device_name, passed, failed, unsupported, cases } = self;
        let row = |case: &Case| {
            [case.outcome.into(), case.name.into(), case.reason.clone().unwrap_or_default()]
        };
        let rows = table(cases.iter().map(row));
        format!(
            "{rows}\n{device} ({device_name}): {passed} passed, {failed} failed, {unsupported} unsupported"
        )
    }

    fn failure(&self) -> Option<String> {
        (self.failed > 0).then(|| {
            format!("{} of {} cases failed on {}", self.failed, self.cases.len(), self.device)
        })
    }
}
