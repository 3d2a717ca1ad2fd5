use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use indicatif::ProgressBar;
use serde::Serialize;
use tensorferry::{Options, Registry, Result};
use tensorferry_conformance::{Outcome, Subject, cases};

use super::soak::Soak;
use crate::Failure;
use crate::arguments::Arguments;
use crate::kernels::test_kernels;
use crate::output::{Report, table};

#[derive(Debug, clap::Args)]
pub struct ConformSettings {
    /// Run only the cases whose names contain one of these
    #[arg(value_name = "NAME")]
    filters: Vec<String>,

    /// Also run every length below 2 KiB, the sizes around each chunk boundary, and a tensor above 4 GiB
    #[arg(long)]
    full: bool,

    /// Run on the CPU's strict card, which reports races, uses after free and leaks
    #[arg(long)]
    strict: bool,

    /// In place of the cases, run this many random steps on one open device, and watch its memory
    #[arg(long, value_name = "STEPS", conflicts_with_all = ["full", "filters"], value_parser = clap::value_parser!(u64).range(1..))]
    soak: Option<u64>,

    /// Picks the interleaving of --strict, and the programs of --soak
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,

    /// Allocate each tensor by itself, so that a memory checker sees where it ends
    #[arg(long)]
    no_pooling: bool,
}

#[derive(Serialize)]
pub struct Conformance {
    device: String,
    device_name: String,
    passed: usize,
    failed: usize,
    unsupported: usize,
    cases: Vec<Case>,
    #[serde(skip_serializing_if = "Option::is_none")]
    soak: Option<Soak>,
}

#[derive(Serialize)]
struct Case {
    name: &'static str,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    seconds: f64,
}

/// Where cases run: on one subject, or each on a strict card of its own.
struct Venue<'a> {
    settings: &'a ConformSettings,
    subject: Subject,
}

type Audit = Box<dyn FnOnce() -> Result<()>>;

impl ConformSettings {
    /// A subject, and what to check once it is dropped.
    fn open(&self, options: Options) -> Result<(Subject, Audit)> {
        let (registry, audit): (_, Audit) = match self.strict {
            true => strict_card(self.seed)?,
            false => (tensorferry::registry(), Box::new(|| Ok(()))),
        };
        let subject = pollster::block_on(Subject::new(registry, options))?;
        let kernels = test_kernels(subject.device().id().platform());
        Ok((subject.kernels(kernels).pooling(!self.no_pooling), audit))
    }

    fn wants(&self, case: &tensorferry_conformance::Case) -> bool {
        let is_named = self.filters.iter().any(|filter| case.name().contains(filter));
        (self.full || !case.is_exhaustive()) && (is_named || self.filters.is_empty())
    }
}

#[cfg(feature = "cpu")]
fn strict_card(seed: u64) -> Result<(Registry, Audit)> {
    use tensorferry::cpu::strict::{Strict, StrictOptions};
    let card = Strict::new(StrictOptions::new().seed(seed));
    let mut registry = Registry::new();
    card.register(&mut registry)?;
    Ok((registry, Box::new(move || card.finish())))
}

#[cfg(not(feature = "cpu"))]
fn strict_card(_seed: u64) -> Result<(Registry, Audit)> {
    let kind = tensorferry::ErrorKind::NotRegistered;
    Err(tensorferry::Error::new(kind, "--strict needs the Cargo feature `cpu`"))
}

impl Venue<'_> {
    /// Two at a time, since a case spends much of its time waiting.
    fn run_all(&self, cases: &[tensorferry_conformance::Case]) -> Vec<Case> {
        let next = AtomicUsize::new(0);
        let bar = ProgressBar::new(cases.len() as u64);
        let reports: Vec<_> = cases.iter().map(|_| OnceLock::new()).collect();
        let work = || {
            let places = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for (case, report) in places.map_while(|at| cases.get(at).zip(reports.get(at))) {
                report.get_or_init(|| self.run(case.name(), |subject| case.run_blocking(subject)));
                bar.inc(1);
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(work);
            work();
        });
        bar.finish_and_clear();
        reports.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn run(&self, name: &'static str, check: impl FnOnce(&Subject) -> Outcome) -> Case {
        log::info!("running {name}");
        let start = Instant::now();
        let outcome = match self.settings.strict {
            false => check(&self.subject),
            true => self.settings.open(Options::new()).map_or_else(failed, |(subject, audit)| {
                let outcome = check(&subject);
                drop(subject);
                audit().map_or_else(failed, |()| outcome)
            }),
        };
        let (outcome, reason) = match outcome {
            Outcome::Passed => ("passed", None),
            Outcome::Unsupported(what) => ("unsupported", Some(format!("the device lacks {what}"))),
            Outcome::Failed(why) => ("failed", Some(why)),
            other => ("failed", Some(format!("{other:?}"))),
        };
        Case { name, outcome, reason, seconds: start.elapsed().as_secs_f64() }
    }
}

fn failed(why: impl ToString) -> Outcome {
    Outcome::Failed(why.to_string())
}

pub fn conform(arguments: &Arguments, settings: &ConformSettings) -> Result<Conformance, Failure> {
    if settings.strict && arguments.names_platform_other_than("cpu") {
        return Err(Failure::usage("--strict works with --device cpu"));
    }
    let wanted: Vec<_> = cases().filter(|case| settings.wants(case)).collect();
    if wanted.is_empty() {
        let filters = &settings.filters;
        return Err(Failure::usage(format!(
            "no case matches {filters:?}; the exhaustive ones need --full"
        )));
    }
    let options = if settings.strict { Options::new() } else { arguments.options()? };
    let venue = Venue { settings, subject: settings.open(options)?.0 };
    let mut soak = None;
    let cases: Vec<_> = match settings.soak {
        Some(steps) => {
            vec![venue.run("soak", |subject| match Soak::run(subject, steps, settings.seed) {
                Ok(ended) => soak.insert(ended).failure().map_or(Outcome::Passed, failed),
                Err(error) => failed(error),
            })]
        }
        None => venue.run_all(&wanted),
    };
    let count = |outcome| cases.iter().filter(|case| case.outcome == outcome).count();
    Ok(Conformance {
        device: venue.subject.device().id().to_string(),
        device_name: venue.subject.device().info().name().to_owned(),
        passed: count("passed"),
        failed: count("failed"),
        unsupported: count("unsupported"),
        cases,
        soak,
    })
}

impl Report for Conformance {
    fn text(&self) -> String {
        let Self { device, device_name, passed, failed, unsupported, cases, soak } = self;
        let row = |case: &Case| {
            [case.outcome.into(), case.name.into(), case.reason.clone().unwrap_or_default()]
        };
        let rows = table(cases.iter().map(row));
        let soak = soak.as_ref().map_or(String::new(), |soak| soak.text() + "\n");
        format!(
            "{rows}\n{soak}{device} ({device_name}): {passed} passed, {failed} failed, {unsupported} unsupported"
        )
    }

    fn failure(&self) -> Option<String> {
        (self.failed > 0).then(|| {
            format!("{} of {} cases failed on {}", self.failed, self.cases.len(), self.device)
        })
    }
}
