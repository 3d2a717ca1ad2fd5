//! Sets of ids that change in constant time.

use crate::policy::Id;

/// Each id is in at most one of `N` sets.
pub(super) struct Members<const N: usize> {
    sets: [Vec<Id>; N],
    /// Where each id stands in its set.
    places: Vec<usize>,
}

impl<const N: usize> Members<N> {
    pub fn new() -> Self {
        Self { sets: [const { Vec::new() }; N], places: Vec::new() }
    }

    #[inline(always)]
    pub fn change(&mut self, id: Id, set: usize, was_member: bool, is_member: bool) {
        let ids = &mut self.sets[set];
        if is_member && !was_member {
            if self.places.len() <= id {
                self.places.resize(id + 1, 0);
            }
            self.places[id] = ids.len();
            ids.push(id);
        } else if was_member && !is_member {
            let place = self.places[id];
            ids.swap_remove(place);
            ids.get(place).inspect(|&&moved| self.places[moved] = place);
        }
    }

    /// The last set's come first.
    pub fn iter(&self) -> impl Iterator<Item = Id> + '_ {
        self.sets.iter().rev().flatten().copied()
    }
}
