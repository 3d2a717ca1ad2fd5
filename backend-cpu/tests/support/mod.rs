//! What the tests share.

#![allow(dead_code, reason = "each test file uses a part")]

use std::fmt::Debug;
use std::sync::mpsc;
use std::time::Duration;

use tensorferry_backend_cpu::strict::{Strict, StrictOptions};
use tensorferry_backend_cpu::test_kernels;
use tensorferry_conformance::Subject;
use tensorferry_conformance::programs::{Program, Tally};
use tensorferry_core::transfer::GenericTransferManager;
use tensorferry_core::{Device, ErrorKind, Kernel, Options, PlatformId, Registry, Result};

/// One of three kinds of card. A busy machine's pauses do not disturb its replay.
pub fn card_for(seed: u64) -> Strict {
    let options = StrictOptions::new().seed(seed).patience(Duration::from_secs(60));
    Strict::new(match seed % 4 {
        0 => options.wgpu_limits(),
        1 => options.maps_pages(true),
        _ => options,
    })
}

pub fn subject_on(card: &Strict) -> Subject {
    let mut registry = Registry::new();
    card.register(&mut registry).unwrap();
    pollster::block_on(Subject::new(registry, Options::new())).unwrap().kernels(test_kernels())
}

/// Runs a program, which must leave the card with no violation and no leak.
pub fn run_on(card: &Strict, subject: Subject, program: &Program) -> Result<Tally> {
    let tally = pollster::block_on(program.run(&subject));
    drop(subject);
    card.finish().and(tally)
}

/// The plain backend, with real threads, in place and through staging.
pub fn plain_devices(options: &Options) -> [Device; 2] {
    let mut registry = Registry::new();
    tensorferry_backend_cpu::register(&mut registry).unwrap();
    let in_place = registry.open(options.clone()).wait().unwrap();
    registry.unregister_transfer_manager(PlatformId::CPU);
    registry.register_transfer_manager(PlatformId::CPU, || GenericTransferManager).unwrap();
    [in_place, registry.open(options.clone()).wait().unwrap()]
}

pub fn kernel(name: &str) -> Kernel {
    test_kernels().into_iter().find(|kernel| kernel.name() == name).unwrap()
}

/// Fails where `test` would hang.
#[track_caller]
pub fn ending<T: Send + 'static>(test: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(test()));
    receiver.recv_timeout(Duration::from_secs(120)).expect("it has panicked, or hangs")
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(&error.to_string(), words);
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    words.iter().for_each(|word| assert!(text.contains(word), "{word:?} is not in: {text}"));
}
