use crate::Subject;
use crate::check::*;
use crate::programs::Program;

cases![
    random_programs_match_a_model,
    #[cfg(not(target_family = "wasm"))]
    programs_on_several_threads_match_a_model,
];

async fn random_programs_match_a_model(subject: &Subject) -> Verdict {
    for seed in 0..6 {
        let tally = Program::random(seed, 1, 200).run(subject).await.map_err(failure)?;
        ensure!(tally.done > 2 * (tally.refused + tally.cancelled), tally);
    }
    Ok(())
}

/// A failure is shrunk to the fewest steps that still show it.
#[cfg(not(target_family = "wasm"))]
async fn programs_on_several_threads_match_a_model(subject: &Subject) -> Verdict {
    use proptest::collection::vec;
    use proptest::prelude::{Strategy, any};
    use proptest::test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner};

    use crate::programs::Step;

    let steps = vec(any::<u64>().no_shrink().prop_map(Step::from_seed), 0..150);
    let programs = (any::<u64>().no_shrink(), vec(steps, 1..=4));
    let config = Config {
        cases: 10,
        max_shrink_time: 20_000,
        failure_persistence: None,
        ..Config::default()
    };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let check = |(seed, threads)| {
        let outcome = pollster::block_on(Program::new(seed, threads).run(subject));
        outcome.map(drop).map_err(|error| TestCaseError::fail(error.to_string()))
    };
    runner.run(&programs, check).map_err(failure)
}
