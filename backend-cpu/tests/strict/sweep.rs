//! Fails each backend call of a program in turn. Every run must end in the right bytes or a typed
//! error, with no hang, panic, leak, violation or lost tensor. `SWEEP=n` takes other programs.

use tensorferry_backend_cpu::strict::{Fault, Request};
use tensorferry_conformance::programs::{Faults, Program};

use crate::support::{card_for, ending, run_on, subject_on};

const STEPS: usize = 70;
/// Between them, they make every kind of request, on each kind of card.
const PROGRAMS: [u64; 3] = [0, 1, 2];

fn programs() -> Vec<u64> {
    std::env::var("SWEEP")
        .map_or(PROGRAMS.into(), |count| (3..3 + count.parse::<u64>().unwrap()).collect())
}

/// How many such requests the program makes when none fails.
fn count(seed: u64, request: Request, faults: Faults) -> u64 {
    let card = card_for(seed);
    let subject = subject_on(&card);
    let before = card.count(request);
    run_on(&card, subject, &Program::random(seed, 1, STEPS).faults(faults)).unwrap();
    card.count(request) - before
}

fn sweep(fault: Fault, faults: Faults) {
    for seed in programs() {
        let calls = count(seed, Request::Any, faults);
        let mut noticed = 0;
        for call in 0..calls {
            println!("program {seed}, call {call}");
            let run = move || {
                let card = card_for(seed);
                let subject = subject_on(&card);
                let before = card.count(Request::Any);
                card.fail(Request::Any, call, fault);
                let tally = run_on(&card, subject, &Program::random(seed, 1, STEPS).faults(faults));
                assert!(card.count(Request::Any) > before + call, "the run never made the call");
                tally
            };
            noticed += u64::from(ending(run).unwrap().failed > 0);
        }
        println!("program {seed}: {noticed} of {calls} faults reached the program");
        assert!(noticed > calls / 3, "{noticed} of {calls}");
    }
}

#[test]
fn the_programs_make_every_kind_of_request() {
    use Request::*;
    let kinds = [
        Allocate,
        Pin,
        CopyToDevice,
        CopyToHost,
        CopyOnDevice,
        Zero,
        Checksum,
        Pack,
        Compile,
        Launch,
        CreateStream,
        Wait,
    ];
    for request in kinds {
        assert!(PROGRAMS.iter().any(|&seed| count(seed, request, Faults::None) > 0), "{request:?}");
    }
}

#[test]
fn each_call_is_refused() {
    sweep(Fault::Refuse, Faults::Refusal);
}

#[test]
fn each_call_fails_later() {
    sweep(Fault::FailLater, Faults::LateFailure);
}

#[test]
fn the_device_is_lost_at_each_call() {
    sweep(Fault::LoseDevice, Faults::Loss);
}
