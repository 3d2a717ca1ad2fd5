//! A long run of random programs on one open device, whose memory must stay level.

use std::sync::mpsc;
use std::time::Duration;

use indicatif::ProgressIterator;
use serde::Serialize;
use tensorferry::{ByteSize, Device, Error, ErrorKind, MIB, Result};
use tensorferry_conformance::Subject;
use tensorferry_conformance::programs::{Program, Tally};

const THREADS: usize = 4;
const STEPS: usize = 250;
/// A round takes a second or so.
const PATIENCE: Duration = Duration::from_secs(120);
const SAMPLES: u64 = 10;
/// Allocators and drivers keep caches that come and go.
const ALLOWED_GROWTH: u64 = 32 * MIB;

#[derive(Serialize)]
pub struct Soak {
    steps: u64,
    done: u64,
    refused: u64,
    cancelled: u64,
    /// At even intervals, with no tensor left and the pools trimmed. Empty where nothing tells.
    process_bytes: Vec<u64>,
    driver_bytes: Vec<u64>,
}

impl Soak {
    pub fn run(subject: &Subject, steps: u64, seed: u64) -> Result<Self> {
        let program = |round: u64| Program::random(seed.wrapping_add(round), THREADS, STEPS);
        let device = pollster::block_on(program(0).open(subject))?;
        let rounds = steps.div_ceil((THREADS * STEPS) as u64);
        let mut tally = Tally::default();
        let mut process_bytes = Vec::new();
        let mut driver_bytes = Vec::new();
        for round in (0..rounds).progress_count(rounds) {
            tally += run_watched(program(round), subject, &device)
                .map_err(|error| error.context(format_args!("round {round}")))?;
            if (round + 1) % rounds.div_ceil(SAMPLES) == 0 {
                device.trim().wait()?;
                process_bytes.extend(process_memory());
                driver_bytes.extend(driver_memory(&device));
            }
        }
        let (steps, Tally { done, refused, cancelled, .. }) =
            (rounds * (THREADS * STEPS) as u64, tally);
        Ok(Self { steps, done, refused, cancelled, process_bytes, driver_bytes })
    }

    pub fn failure(&self) -> Option<String> {
        [("process", &self.process_bytes), ("driver", &self.driver_bytes)].iter().find_map(
            |(whose, bytes)| {
                let grown = Some(growth(bytes)).filter(|&grown| grown > ALLOWED_GROWTH)?;
                Some(format!("the {whose}'s memory grew by {} in the second half", ByteSize(grown)))
            },
        )
    }

    pub fn text(&self) -> String {
        let Self { steps, done, refused, cancelled, process_bytes, driver_bytes } = self;
        let list = |bytes: &[u64]| {
            bytes.iter().map(|bytes| format!(" {}", bytes / MIB)).collect::<String>()
        };
        format!(
            "{steps} steps: {done} operations done, {refused} found no room, {cancelled} cancelled\n\
             process, in MiB:{}\ndriver, in MiB:{}",
            list(process_bytes),
            list(driver_bytes)
        )
    }
}

/// A program that hangs fails, and its threads are left behind.
fn run_watched(program: Program, subject: &Subject, device: &Device) -> Result<Tally> {
    let (sender, receiver) = mpsc::channel();
    let subject = subject.clone();
    let device = device.clone();
    std::thread::spawn(move || sender.send(pollster::block_on(program.run_on(&subject, &device))));
    let outcome = receiver.recv_timeout(PATIENCE);
    outcome.map_err(|error| Error::new(ErrorKind::Backend, format!("it has not ended: {error}")))?
}

/// How far the second half of the samples rises above the first.
fn growth(samples: &[u64]) -> u64 {
    let (first, second) = samples.split_at(samples.len().div_ceil(2));
    let most = |half: &[u64]| half.iter().copied().max().unwrap_or(0);
    most(second).saturating_sub(most(first))
}

fn process_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(1024 * line.split_whitespace().next()?.parse::<u64>().ok()?)
}

/// The host's own figure would count every other program.
fn driver_memory(device: &Device) -> Option<u64> {
    let memory = device.memory().filter(|_| !device.capabilities().shares_host_memory)?;
    Some(memory.total - memory.free)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_leak_grows_and_a_warm_up_does_not() {
        assert_eq!(super::growth(&[10, 20, 30, 40]), 20);
        assert_eq!(super::growth(&[10, 50, 48, 50]), 0);
        assert_eq!(super::growth(&[10]), 0);
    }
}
