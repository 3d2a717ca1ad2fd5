//! Sets of ids that change in constant time.

use crate::policy::Id;

/// Each id is in at most one of `N` sets.
pub(super) struct Members<const N: usize> {
    sets: [Vec<u32>; N],
    /// Where each id stands in its set.
    places: Vec<u32>,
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
            self.places[id] = ids.len() as u32;
            ids.push(id as u32);
        } else if was_member && !is_member {
            let place = self.places[id];
            ids.swap_remove(place as usize);
            ids.get(place as usize).inspect(|&&moved| self.places[moved as usize] = place);
        }
    }

    /// The last set's come first.
    pub fn iter(&self) -> impl Iterator<Item = Id> + '_ {
        self.sets.iter().rev().flatten().map(|&id| id as Id)
    }
}
