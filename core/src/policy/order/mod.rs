//! The orders in which tensors can leave. Each is best on some workloads, and none on all.

mod aged;
mod cycle;
mod frequency;
mod recency;

pub(super) use aged::{AgedFrequency, warm};
pub(super) use cycle::Cycle;
use enum_dispatch::enum_dispatch;
use frequency::Frequency;
use recency::Recency;

use super::ranking::{Rank, Ranking};
use super::record::{Id, Record};

/// What an order can see when it picks a victim.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub records: &'a [Record],
    pub newest: u64,
    /// The length of an iteration, if there is a plan.
    pub period: Option<u64>,
    pub cursor: Option<u64>,
}

/// A tensor, and why it is the one to leave.
pub(super) type Choice = (Id, &'static str);

#[enum_dispatch]
pub(super) trait Order {
    fn rank(&self, record: &Record) -> Rank;

    fn victim(&self, ranking: &Ranking, view: View<'_>) -> Option<Choice>;
}

#[enum_dispatch(Order)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AnyOrder {
    Cycle,
    Recency,
    Frequency,
    AgedFrequency,
}

impl AnyOrder {
    /// The first leads until another does better.
    pub const ALL: [Self; 4] = [
        Self::Cycle(Cycle),
        Self::Recency(Recency),
        Self::Frequency(Frequency),
        Self::AgedFrequency(AgedFrequency),
    ];
}
