//! Takes timings in turn, and sums them up.

use std::time::{Duration, Instant};

use serde::Serialize;
use tensorferry::Result;

const ROW_TIME: Duration = Duration::from_secs(2);

#[derive(Serialize)]
pub struct Row {
    pub unit: &'static str,
    pub ours: f64,
    pub baseline: Option<f64>,
    pub limit: Option<f64>,
    /// The least and the most of `ours`.
    pub spread: [f64; 2],
    pub work: String,
}

impl Row {
    /// A row in "us" or "ns" a call, from the seconds that `calls` of them took.
    pub fn of_times(
        unit: &'static str,
        calls: usize,
        ours: &Samples,
        baseline: &Samples,
        work: &str,
    ) -> Self {
        let each = |seconds: f64| seconds / calls as f64 * if unit == "ns" { 1e9 } else { 1e6 };
        Self {
            unit,
            ours: each(ours.median()),
            baseline: Some(each(baseline.median())),
            limit: None,
            spread: ours.range().map(each),
            work: work.into(),
        }
    }

    /// A row in GB/s, from the seconds that moving `bytes` took.
    pub fn of_rates(bytes: u64, ours: &Samples, baseline: f64, limit: f64, work: String) -> Self {
        let rate = |seconds: f64| bytes as f64 / seconds / 1e9;
        let [least, most] = ours.range();
        Self {
            unit: "GB/s",
            ours: rate(ours.median()),
            baseline: Some(rate(baseline)),
            limit: Some(rate(limit)),
            spread: [rate(most), rate(least)],
            work,
        }
    }
}

/// Sorted, and not empty.
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    pub fn range(&self) -> [f64; 2] {
        [self.0[0], self.0[self.0.len() - 1]]
    }
}

/// Runs `round`, which takes `N` measurements, `rounds` times, or fewer if they are slow.
pub fn sample<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[f64; N]>,
) -> Result<[Samples; N]> {
    let start = Instant::now();
    let mut taken = Vec::new();
    // An odd number has a median.
    while taken.len() < rounds
        && !(taken.len() >= 3 && taken.len() % 2 == 1 && start.elapsed() > ROW_TIME)
    {
        taken.push(round()?);
    }
    Ok(std::array::from_fn(|column| {
        let mut samples: Vec<_> = taken.iter().map(|round| round[column]).collect();
        samples.sort_by(f64::total_cmp);
        Samples(samples)
    }))
}

/// The same, after a round that fills the pools and is left out.
pub fn sample_warm<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[f64; N]>,
) -> Result<[Samples; N]> {
    round()?;
    sample(rounds, round)
}

pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    Ok(timed(work)?.1)
}

/// What `work` makes, and the seconds that it took.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    work().map(|made| (made, start.elapsed().as_secs_f64()))
}
