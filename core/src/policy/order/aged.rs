//! As by frequency, except that uses fade, so that a tensor that was once popular does not stay.

use super::{Choice, Order, Rank, Ranking, Record, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::policy) struct AgedFrequency;

/// Adds `weight` to a heat at the time `now`, which counts half-lives. A heat is the logarithm of a
/// sum in which later uses weigh more, so earlier ones never have to be revisited.
pub(in crate::policy) fn warm(heat: f64, weight: u64, now: f64) -> f64 {
    now + ((heat - now).exp2() + weight as f64).log2()
}

impl Order for AgedFrequency {
    fn rank(&self, record: &Record) -> Rank {
        // The bits of floats that are not negative sort as their values do.
        Rank(u8::from(record.fresh_since > 0), record.heat.max(0.0).to_bits(), record.touched)
    }

    fn victim(&self, ranking: &Ranking, _: View<'_>) -> Option<Choice> {
        Some((ranking.first()?, "least used lately"))
    }
}
