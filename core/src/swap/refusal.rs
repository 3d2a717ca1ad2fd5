//! The errors that say why the device has no room.

use std::cmp::Reverse;

use super::entry::{Entry, Memory};
use super::placement::Needs;
use super::table::Table;
use crate::error::{Error, ErrorKind, Holder, Shortage};

const HOLDERS_SHOWN: usize = 5;

impl Table {
    pub fn short_of(&self, kind: ErrorKind, cause: &str, requested: u64, capacity: u64) -> Error {
        let shortage = Shortage {
            requested,
            capacity,
            leased: self.totals.leased + self.pool.charged,
            live: self.pool.live + self.pool.charged,
            cached: self.pool.reserved() - self.pool.live,
        };
        Error::short_of(kind, cause, shortage, self.largest_holders())
    }

    /// Why `needs` cannot be on the device. `refusal` is the driver's.
    pub fn refuse(&self, needs: &Needs, refusal: Option<Error>) -> Error {
        let pooled = || needs.iter().map(|&(id, _)| &self[id]).filter(|entry| !entry.is_fixed());
        let sizes = || pooled().map(|entry| self.pool.rounded(entry.size));
        let (requested, mut capacity) =
            (sizes().fold(0, u64::saturating_add), self.pool.full_capacity());
        let (kind, cause) = if requested > capacity {
            (ErrorKind::NeverFits, "this can never fit the device's budget".into())
        } else if sizes().any(|size| size > self.pool.largest_block()) {
            capacity = self.pool.largest_block();
            (ErrorKind::NeverFits, "this can never fit the device's largest allocation".into())
        } else if let Some(refusal) = refusal {
            (refusal.kind(), format!("the driver refused memory within the budget ({refusal})"))
        } else if self.totals.leased + self.pool.charged > 0 {
            (ErrorKind::FullNow, "the device is full now, until leases end".into())
        } else {
            (
                ErrorKind::NeverFits,
                "rounded to whole regions, this can never fit the device's budget".into(),
            )
        };
        self.short_of(kind, &cause, requested, capacity)
    }

    fn largest_holders(&self) -> Vec<Holder> {
        let is_in_budget =
            |entry: &&Entry| match entry.resident.as_ref().map(|resident| &resident.memory) {
                Some(Memory::Fixed(fixed)) => fixed.is_charged(),
                pooled => pooled.is_some(),
            };
        let is_leased = |entry: &Entry| entry.is_leased() || entry.is_fixed();
        let mut holders: Vec<_> =
            self.iter().map(|(_, entry)| entry).filter(is_in_budget).collect();
        holders.sort_by_key(|entry| Reverse((entry.block_size(), is_leased(entry))));
        let holder = |entry: &Entry| Holder {
            description: entry.describe(),
            bytes: entry.block_size(),
            leased: is_leased(entry),
        };
        holders.into_iter().take(HOLDERS_SHOWN).map(holder).collect()
    }
}
