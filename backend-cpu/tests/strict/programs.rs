//! Random programs on strict cards. `SEEDS=10000` runs more of them, and `FIRST_SEED` others.

use std::collections::HashSet;

use tensorferry_backend_cpu::strict::{Request, Strict, StrictOptions};
use tensorferry_conformance::programs::{Program, Tally};

use crate::support::{card_for, ending, run_on, subject_on};

fn seeds(by_default: u64) -> std::ops::Range<u64> {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    number("FIRST_SEED", 0)..number("FIRST_SEED", 0) + number("SEEDS", by_default)
}

fn run_each(seeds: std::ops::Range<u64>, threads: usize) {
    let mut total = Tally::default();
    for seed in seeds {
        let run = move || {
            let card = card_for(seed);
            run_on(&card, subject_on(&card), &Program::random(seed, threads, 200))
        };
        println!("seed {seed}");
        total += ending(run).unwrap();
    }
    println!("{total:?}");
    assert!(total.done > 2 * (total.refused + total.cancelled) && total.cancelled > 0, "{total:?}");
}

#[test]
fn on_one_thread_no_seed_finds_a_wrong_byte_or_a_violation() {
    run_each(seeds(100), 1);
}

#[test]
fn on_three_threads_neither() {
    run_each(seeds(16), 3);
}

#[test]
#[cfg(target_os = "linux")]
fn with_a_disk_that_fills_up_neither() {
    // The limit holds for a whole process, and for its output if that is a file.
    if std::env::var_os("IS_ALONE").is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        let output = alone.arg("a_disk_that_fills_up").env("IS_ALONE", "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    let mut total = Tally::default();
    for seed in seeds(60) {
        let limit = libc::rlimit { rlim_cur: (seed % 5) << 19, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: these only make writes past the limit fail, in a process that runs nothing else.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
        }
        let threads = if seed % 4 == 0 { 3 } else { 1 };
        let faults = tensorferry_conformance::programs::Faults::FullDisk;
        let program = Program::random(seed, threads, 200).faults(faults);
        let card = card_for(seed);
        println!("seed {seed}");
        total += ending(move || run_on(&card, subject_on(&card), &program)).unwrap();
    }
    assert!(total.failed > 0 && total.done > 2 * total.failed, "{total:?}");
}

#[test]
fn a_seed_replays_its_interleaving_and_another_seed_has_another() {
    let run = |card: Strict, program: &Program| {
        let tally = run_on(&card, subject_on(&card), program).unwrap();
        (card.interleaving(), card.count(Request::Any), tally)
    };
    for seed in 0..12 {
        let program = Program::random(seed, 1, 200);
        assert_eq!(run(card_for(seed), &program), run(card_for(seed), &program), "seed {seed}");
    }
    let program = Program::random(0, 1, 40);
    let digest = |seed| run(Strict::new(StrictOptions::new().seed(seed)), &program).0;
    assert_eq!((0..8).map(digest).collect::<HashSet<_>>().len(), 8);
}
