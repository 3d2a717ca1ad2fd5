//! The tensor that was used longest ago leaves first.

use super::{Choice, Order, Rank, Ranking, Record, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::policy) struct Recency;

impl Order for Recency {
    fn rank(&self, record: &Record) -> Rank {
        Rank(0, record.touched, 0)
    }

    fn victim(&self, ranking: &Ranking, _: View<'_>) -> Option<Choice> {
        Some((ranking.first()?, "least recently used"))
    }
}
