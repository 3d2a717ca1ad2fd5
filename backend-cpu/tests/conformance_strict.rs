//! The conformance suite on strict cards, each case on a card of its own that must end with no
//! violation. `SEED` picks other interleavings.

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use tensorferry_backend_cpu::strict::{Strict, StrictOptions};
use tensorferry_backend_cpu::test_kernels;
use tensorferry_conformance::{Case, Outcome, Subject, cases};
use tensorferry_core::{Options, Registry};

fn run(case: Case, options: StrictOptions) -> Result<Completion, Failed> {
    let card = Strict::new(options);
    let mut registry = Registry::new();
    card.register(&mut registry)?;
    let subject = pollster::block_on(Subject::new(registry, Options::new()))?;
    let outcome = case.run_blocking(&subject.kernels(test_kernels()));
    match (outcome, card.finish()) {
        (Outcome::Passed, Ok(())) => Ok(Completion::Completed),
        (Outcome::Unsupported(what), Ok(())) => {
            Ok(Completion::ignored_with(format!("the device lacks {what}")))
        }
        failed => Err(format!("{failed:?}").into()),
    }
}

fn main() -> std::process::ExitCode {
    let first_seed = std::env::var("SEED").map_or(0, |seed| seed.parse::<u64>().unwrap() << 32);
    let cards = [
        ("mapping", StrictOptions::new().maps_pages(true)),
        ("wgpu_limits", StrictOptions::new().wgpu_limits()),
        ("regions", StrictOptions::new()),
    ];
    let pairs = cards.iter().flat_map(|card| cases().map(move |case| (card.clone(), case)));
    let trials = pairs.zip(first_seed..).map(|(((card, options), case), seed)| {
        let name = format!("{card}::{}", case.name());
        Trial::ignorable_test(name, move || run(case, options.seed(seed)))
            .with_ignored_flag(case.is_exhaustive())
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
