//! The tensor that has been used least leaves first. An update counts twice, for its write-back.

use super::{Choice, Order, Rank, Ranking, Record, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::policy) struct Frequency;

impl Order for Frequency {
    fn rank(&self, record: &Record) -> Rank {
        Rank(u8::from(record.fresh_since > 0), record.frequency, record.touched)
    }

    fn victim(&self, ranking: &Ranking, _: View<'_>) -> Option<Choice> {
        Some((ranking.first()?, "least often used"))
    }
}
