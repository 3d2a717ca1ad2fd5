//! Runs the suite under `cargo test`.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};
use tensorferry_core::{DeviceId, Kernel, Options, PlatformId, Registry, Result};

use crate::{Outcome, Subject, cases};

/// Runs every case on every device of the platforms that `register` adds, each as a test of its own.
///
/// The exhaustive cases are ignored tests, which `--include-ignored` runs.
///
/// A platform with no device shows as one ignored test, with the reason. It fails instead if
/// `TENSORFERRY_REQUIRE`, a list such as `cpu,wgpu`, names it.
pub fn test_main(
    register: impl FnOnce(&mut Registry) -> Result<()>,
    kernels: Vec<Kernel>,
) -> ExitCode {
    let mut registry = Registry::new();
    let trials = match register(&mut registry).and_then(|()| trials(&registry, &kernels)) {
        Ok(trials) => trials,
        Err(error) => vec![Trial::test("register", move || Err(error.into()))],
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn trials(registry: &Registry, kernels: &[Kernel]) -> Result<Vec<Trial>> {
    let survey = registry.devices().wait()?;
    let mut trials = Vec::new();
    for device in survey.devices() {
        trials.extend(device_trials(registry, device.id(), kernels));
    }
    for platform in registry.platform_ids() {
        let absent = survey.unavailable().iter().find(|absent| absent.platform() == platform);
        trials.extend(absent.map(|absent| no_device(platform, absent.reason().to_string())));
    }
    Ok(trials)
}

fn device_trials(registry: &Registry, id: DeviceId, kernels: &[Kernel]) -> Vec<Trial> {
    let subject = pollster::block_on(Subject::new(registry.clone(), Options::new().device(id)));
    let subject = subject.map(|subject| subject.kernels(kernels.to_vec()));
    let trial = |case: crate::Case| {
        let subject = subject.clone();
        Trial::ignorable_test(format!("{id}::{}", case.name()), move || {
            match case.run_blocking(&subject?) {
                Outcome::Passed => Ok(Completion::Completed),
                Outcome::Failed(why) => Err(why.into()),
                Outcome::Unsupported(what) => {
                    Ok(Completion::ignored_with(format!("the device lacks {what}")))
                }
            }
        })
        .with_ignored_flag(case.is_exhaustive())
    };
    cases().map(trial).collect()
}

fn no_device(platform: PlatformId, reason: String) -> Trial {
    let required = std::env::var("TENSORFERRY_REQUIRE").unwrap_or_default();
    let is_required =
        required.split(',').any(|name| name.trim().eq_ignore_ascii_case(platform.name()));
    Trial::ignorable_test(platform.name(), move || match is_required {
        true => {
            Err(format!("TENSORFERRY_REQUIRE names {platform}, which has no device: {reason}")
                .into())
        }
        false => Ok(Completion::ignored_with(format!("skipped: {reason}"))),
    })
}
