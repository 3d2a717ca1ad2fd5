//! Tensors leave as the plan for the cycle says. With no plan, this is the order of recency.

use super::{Choice, Order, Rank, Ranking, Record, View};
use crate::policy::plan::TRANSIENT_CROSSINGS;
use crate::policy::record::{Id, Role};

/// An unplanned tensor that was touched within this many uses is about to be used again.
const IN_USE: u64 = 3;
/// A kept tensor of more than this many times a request does not leave for it, if another can.
const MAX_OVERSHOOT: u64 = 8;
/// So many kept tensors are looked at for such another.
const PROBES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::policy) struct Cycle;

impl Cycle {
    /// A tensor that the plan can do without until after the position `horizon`.
    pub fn spare(ranking: &Ranking, view: View<'_>, horizon: u64) -> Option<Choice> {
        let View { records, newest, .. } = view;
        let period = view.period?;
        let oldest = ranking.class(Role::Unplanned as u8).next();
        let idle = oldest.filter(|&id| records[id].position + period <= newest);
        let earliest = ranking.class(Role::Streamed as u8).next_back();
        let passed_over = earliest.filter(|&id| Some(records[id].due) <= view.cursor);
        if let Some(id) = idle.or(passed_over) {
            return Some((id, "not used in the cycle"));
        }
        let latest = ranking.class(Role::Streamed as u8).next();
        latest.filter(|&id| records[id].due > horizon).map(|id| (id, "needed latest"))
    }

    /// The kept tensor to give up for `wanted` bytes. It streams from then on, so its whole size is
    /// paid in every iteration.
    pub fn in_proportion(ranking: &Ranking, records: &[Record], wanted: u64) -> Option<Id> {
        let kept = || ranking.class(Role::Kept as u8).take(PROBES);
        let fitting = kept().find(|&id| records[id].size / MAX_OVERSHOOT <= wanted);
        fitting.or_else(|| kept().min_by_key(|&id| records[id].size))
    }
}

impl Order for Cycle {
    fn rank(&self, record: &Record) -> Rank {
        let class = record.role as u8;
        match record.role {
            Role::Streamed => Rank(class, !record.due, 0),
            Role::Unplanned => Rank(class, record.touched, 0),
            Role::Kept => Rank(class, record.crossings.into(), !record.due),
        }
    }

    fn victim(&self, ranking: &Ranking, view: View<'_>) -> Option<Choice> {
        if let Some(spare) = Self::spare(ranking, view, 0) {
            return Some(spare);
        }
        let goes_before = |kept: Id, unplanned: Id| {
            let age = view.newest - view.records[unplanned].position;
            let kept = &view.records[kept];
            // An unplanned tensor is taken to wait as long as it has waited, up to half an iteration.
            let wait = age.min(view.period.unwrap_or(0) / 2);
            let is_needed_later = wait <= kept.due.saturating_sub(view.cursor.unwrap_or(kept.due));
            age <= IN_USE || (kept.crossings < TRANSIENT_CROSSINGS && is_needed_later)
        };
        let oldest = ranking.class(Role::Unplanned as u8).next();
        match ranking.class(Role::Kept as u8).next() {
            Some(kept) if oldest.is_none_or(|oldest| goes_before(kept, oldest)) => {
                Some((kept, "needed latest"))
            }
            _ => Some((oldest.or_else(|| ranking.first())?, "least recently used")),
        }
    }
}
