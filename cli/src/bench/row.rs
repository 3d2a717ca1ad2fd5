//! Takes timings in turn, and sums them up.

use std::ops::{Add, Mul};
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use serde::Serialize;
use tensorferry::Result;

const ROW_TIME: Duration = Duration::from_secs(2);

#[derive(Default, Serialize)]
pub struct Row {
    pub unit: &'static str,
    pub ours: f64,
    pub baseline: Option<f64>,
    /// What an expert writes, where that is more than the plain call.
    pub expert: Option<f64>,
    pub limit: Option<f64>,
    /// The least and the most of `ours`.
    pub spread: [f64; 2],
    /// The process's CPU time over the time that passed.
    pub cores: Option<f64>,
    pub baseline_cores: Option<f64>,
    pub work: String,
}

impl Row {
    /// A row whose figure is no time or rate of calls, and has no rival.
    pub fn of_figures(unit: &'static str, ours: &Samples<f64>, work: String) -> Self {
        Self { unit, ours: ours.median(), spread: ours.range(), work, ..Self::default() }
    }

    /// A row in "us" or "ns" a call, from the time that `calls` of them took.
    pub fn of_times(
        unit: &'static str,
        calls: usize,
        ours: &Samples,
        baseline: &Samples,
        work: &str,
    ) -> Self {
        let each = |time: Time| time.seconds / calls as f64 * if unit == "ns" { 1e9 } else { 1e6 };
        Self::of(unit, each, ours, baseline.median(), work.into())
    }

    /// A row in GB/s, from the time that moving `bytes` took.
    pub fn of_rates(bytes: u64, ours: &Samples, baseline: Time, limit: Time, work: String) -> Self {
        let row = Self::of("GB/s", |time| time.rate(bytes), ours, baseline, work);
        Self { limit: Some(limit.rate(bytes)), ..row }
    }

    fn of(
        unit: &'static str,
        figure: impl Fn(Time) -> f64,
        ours: &Samples,
        baseline: Time,
        work: String,
    ) -> Self {
        let mut spread = ours.range().map(&figure);
        spread.sort_by(f64::total_cmp);
        Self {
            baseline: Some(figure(baseline)),
            cores: Some(ours.median().cores()),
            baseline_cores: Some(baseline.cores()),
            ours: figure(ours.median()),
            unit,
            spread,
            work,
            ..Self::default()
        }
    }
}

/// Times are ordered by their `seconds`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Time {
    pub seconds: f64,
    cpu_seconds: f64,
}

impl Time {
    /// In GB/s.
    pub fn rate(self, bytes: u64) -> f64 {
        bytes as f64 / self.seconds / 1e9
    }

    fn cores(self) -> f64 {
        self.cpu_seconds / self.seconds
    }
}

impl Add for Time {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let cpu_seconds = self.cpu_seconds + other.cpu_seconds;
        Self { seconds: self.seconds + other.seconds, cpu_seconds }
    }
}

impl Mul<f64> for Time {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { seconds: self.seconds * factor, cpu_seconds: self.cpu_seconds * factor }
    }
}

/// Sorted, and not empty.
pub struct Samples<T = Time>(Vec<T>);

impl<T: Copy + PartialOrd> Samples<T> {
    pub fn new(mut samples: Vec<T>) -> Self {
        samples.sort_by(|a, b| a.partial_cmp(b).expect("a measurement is a number"));
        Self(samples)
    }

    pub fn median(&self) -> T {
        self.0[self.0.len() / 2]
    }

    pub fn range(&self) -> [T; 2] {
        [self.0[0], self.0[self.0.len() - 1]]
    }
}

/// Runs `round`, which takes `N` measurements, `rounds` times, or fewer if they are slow.
pub fn sample<T: Copy + PartialOrd, const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[T; N]>,
) -> Result<[Samples<T>; N]> {
    let start = Instant::now();
    let mut taken = Vec::new();
    // An odd number has a median.
    while taken.len() < rounds
        && !(taken.len() >= 3 && taken.len() % 2 == 1 && start.elapsed() > ROW_TIME)
    {
        taken.push(round()?);
    }
    Ok(std::array::from_fn(|column| Samples::new(taken.iter().map(|it| it[column]).collect())))
}

/// The same, after a round that fills the pools and is left out.
pub fn sample_warm<T: Copy + PartialOrd, const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[T; N]>,
) -> Result<[Samples<T>; N]> {
    round()?;
    sample(rounds, round)
}

pub fn time(work: impl FnOnce() -> Result<()>) -> Result<Time> {
    Ok(timed(work)?.1)
}

/// What `work` makes, and the time that it took.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Time)> {
    let cpu_start = ProcessTime::now();
    let start = Instant::now();
    let made = work()?;
    let seconds = start.elapsed().as_secs_f64();
    Ok((made, Time { seconds, cpu_seconds: cpu_start.elapsed().as_secs_f64() }))
}
