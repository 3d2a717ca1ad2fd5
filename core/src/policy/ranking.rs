//! Tensors in the order in which they should leave.

use std::collections::BTreeSet;

use super::Id;

/// The lowest leaves first: by class, and within that by two keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(pub u8, pub u64, pub u64);

#[derive(Default)]
pub(super) struct Ranking {
    sorted: BTreeSet<(Rank, Id)>,
    by_id: Vec<Option<Rank>>,
}

impl Ranking {
    pub fn contains(&self, id: Id) -> bool {
        self.by_id.get(id).is_some_and(Option::is_some)
    }

    /// Adds, moves or removes a tensor, and says whether it was there.
    pub fn set(&mut self, id: Id, rank: Option<Rank>) -> bool {
        if self.by_id.len() <= id {
            self.by_id.resize(id + 1, None);
        }
        let earlier = std::mem::replace(&mut self.by_id[id], rank);
        if earlier != rank {
            earlier.inspect(|&rank| _ = self.sorted.remove(&(rank, id)));
            rank.inspect(|&rank| _ = self.sorted.insert((rank, id)));
        }
        earlier.is_some()
    }

    pub fn len(&self) -> usize {
        self.sorted.len()
    }

    pub fn first(&self) -> Option<Id> {
        self.sorted.first().map(|&(_, id)| id)
    }

    pub fn class(&self, class: u8) -> impl DoubleEndedIterator<Item = Id> + '_ {
        let range = (Rank(class, 0, 0), 0)..=(Rank(class, u64::MAX, u64::MAX), Id::MAX);
        self.sorted.range(range).map(|&(_, id)| id)
    }
}
