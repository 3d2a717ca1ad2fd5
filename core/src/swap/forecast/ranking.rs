//! The tensors that could leave a tier, in the order in which they should.

use std::collections::BTreeSet;

use crate::swap::table::EntryId;

/// So many tensors are looked at for a better victim than the first.
const PROBES: usize = 64;

/// What the plan for the cycle has in store for a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    /// It leaves after each use.
    Streamed,
    Kept,
    #[default]
    Unplanned,
}

/// When a tensor was last touched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp {
    /// The newest position in the history then.
    pub position: u64,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rank {
    pub role: Role,
    pub touched: Stamp,
    /// For a planned tensor, the position that foretells its next use.
    pub due: u64,
}

/// Where the history stands in a cycle.
#[derive(Clone, Copy)]
pub(crate) struct Outlook {
    pub cursor: u64,
    /// What is due up to here has been prefetched.
    pub frontier: u64,
    pub newest: u64,
}

/// A tensor, and why it is the one to leave.
type Choice = (EntryId, &'static str);

#[derive(Default)]
pub(crate) struct Ranking {
    /// By role.
    by_age: [BTreeSet<(Stamp, u64, EntryId)>; 3],
    /// By role, for the planned ones.
    by_due: [BTreeSet<(u64, EntryId)>; 2],
}

impl Ranking {
    pub fn change(&mut self, id: EntryId, from: Option<Rank>, to: Option<Rank>) {
        if from == to {
            return;
        }
        if let Some(Rank { role, touched, due }) = from {
            self.by_age[role as usize].remove(&(touched, due, id));
            self.by_due.get_mut(role as usize).map(|set| set.remove(&(due, id)));
        }
        if let Some(Rank { role, touched, due }) = to {
            self.by_age[role as usize].insert((touched, due, id));
            self.by_due.get_mut(role as usize).map(|set| set.insert((due, id)));
        }
    }

    pub fn all(&self) -> impl Iterator<Item = EntryId> + '_ {
        self.by_age.iter().flatten().map(|&(_, _, id)| id)
    }

    /// Some of the kept tensors, those needed latest first.
    pub fn kept(&self) -> impl Iterator<Item = EntryId> + '_ {
        self.by_due[Role::Kept as usize].iter().rev().take(PROBES).map(|&(_, id)| id)
    }

    /// The unplanned tensors that were not touched for a whole lap, oldest first.
    pub fn idle(&self, cursor: u64) -> impl Iterator<Item = EntryId> + '_ {
        let unplanned = self.by_age[Role::Unplanned as usize].iter();
        unplanned.take_while(move |(touched, ..)| touched.position <= cursor).map(|&(.., id)| id)
    }

    /// The tensor to give up for one that is needed now.
    pub fn victim(&self, outlook: Option<Outlook>, streamed_first: bool) -> Option<Choice> {
        let Some(Outlook { cursor, frontier, newest }) = outlook else {
            let oldest = self.by_age.iter().filter_map(BTreeSet::first).min();
            return oldest.map(|&(.., id)| (id, "least recently used"));
        };
        let streamed = self.by_due[Role::Streamed as usize].last().filter(|_| streamed_first);
        let streamed = streamed.map(|&(_, id)| (id, "needed latest"));
        self.spare(cursor, frontier).or(streamed).or_else(|| {
            let latest = self.by_due.iter().filter_map(BTreeSet::last).max();
            let oldest = self.by_age[Role::Unplanned as usize].first();
            // An unplanned tensor is taken to wait as long as it has waited, up to half a lap.
            let waits = |touched: Stamp| (newest - touched.position).min((newest - cursor) / 2);
            match (latest, oldest) {
                (Some(&(due, _)), Some(&(touched, _, id))) if waits(touched) > due - cursor => {
                    Some((id, "least recently used"))
                }
                (Some(&(_, id)), _) => Some((id, "needed latest")),
                (None, oldest) => oldest.map(|&(.., id)| (id, "least recently used")),
            }
        })
    }

    /// A tensor that the plan can do without until after the position `horizon`.
    pub fn spare(&self, cursor: u64, horizon: u64) -> Option<Choice> {
        let earliest = self.by_due.iter().filter_map(BTreeSet::first).min();
        let passed_over = earliest.filter(|(due, _)| *due <= cursor).map(|&(_, id)| id);
        if let Some(id) = self.idle(cursor).next().or(passed_over) {
            return Some((id, "not used in the cycle"));
        }
        let streamed = Role::Streamed as usize;
        let &(latest, last) = self.by_due[streamed].last().filter(|(due, _)| *due > horizon)?;
        // Of those that are needed late, the one used first has the block that is free first.
        let mut oldest = self.by_age[streamed].iter().take(PROBES);
        let late = oldest.find(|&&(_, due, _)| due > horizon.midpoint(latest));
        Some((late.map_or(last, |&(.., id)| id), "needed latest"))
    }
}
