//! Makes room on the device for the request whose turn it is.
//!
//! It tries ever more drastic ways, and each either frees a byte or ends: the policy's victims; those
//! that need no saving, once a save has failed; waiting for what ends by itself; and last moving the
//! request's own buffers and the kept ones, which may be what scatters the free memory.

use super::{Key, Table};
use crate::error::{Error, Result};

/// So many buffers are sent off under one lock.
pub(crate) const BATCH: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Some room is free now.
    Freed,
    /// Ask again after the evictions that were begun, or else after any change.
    Pending,
    /// Only leases are left.
    Stuck,
}

#[derive(Default)]
pub(crate) struct Evictor {
    /// Why the latest eviction could not be saved.
    failure: Option<Error>,
    /// Whether a releaser was running when that was begun.
    had_releasers: bool,
    /// Kept buffers that were sent off, and have to come back.
    pub displaced: Vec<Key>,
    has_displaced: bool,
}

impl Evictor {
    pub fn note_failure(&mut self, error: Error) {
        self.failure = Some(error);
    }

    /// Evicts a batch of up to `bytes`, less what is leaving anyway, and none of `own`. The policy
    /// names the reason unless there is one.
    pub fn evict(
        &mut self,
        table: &mut Table,
        bytes: u64,
        own: &[Key],
        reason: Option<&'static str>,
    ) -> Result<Progress> {
        let before = *table.totals();
        // A move of a leased buffer frees nothing, and `progress` would not wait for it.
        let can_wait = before.busy > 0 && before.arrivals + before.departures + before.going > 0;
        let absent = own.iter().filter(|&&key| !table[key].is_on_device());
        let requested = absent.max_by_key(|&&key| table[key].size()).map(|key| key.id);
        let shielded: Vec<_> = own.iter().copied().filter(|&key| table[key].is_movable()).collect();
        shielded.iter().for_each(|&key| table.update(key, |buffer, _| buffer.shield(true)));
        if self.failure.is_none() {
            self.had_releasers = table.releasers > 0;
        }
        for _ in 0..BATCH {
            if before.used - table.totals().used + table.totals().going >= bytes {
                break;
            }
            let victim = match self.failure {
                None => table.policy.victim(bytes, requested, can_wait),
                Some(_) => (table.clean().find(|buffer| buffer.holds() == 0))
                    .map(|buffer| (buffer.key().id, "the host is full")),
            };
            let Some((id, why)) = victim else { break };
            let key = table.by_id(id).key();
            table.evict_for_room(key, reason.unwrap_or(why), self.failure.is_none());
        }
        shielded.iter().for_each(|&key| table.update(key, |buffer, _| buffer.shield(false)));
        self.progress(table, before.used)
    }

    /// When it is stuck, sends off `own` and the kept buffers that share their regions.
    pub fn compact(&mut self, table: &mut Table, own: &[Key]) -> Result<Progress> {
        let used = table.totals().used;
        let mut leaving = own.to_vec();
        if !std::mem::replace(&mut self.has_displaced, true) {
            let kept = table.kept().filter(|buffer| buffer.shares_region());
            self.displaced.extend(kept.map(|buffer| buffer.key()));
            leaving.extend(&self.displaced);
            for &key in &self.displaced {
                table.update(key, |buffer, _| {
                    buffer.suspend_keeping();
                    buffer.send_away(false);
                });
            }
        }
        for key in leaving {
            if table[key].is_movable() && table[key].holds() == 0 {
                table.evict_for_room(key, "compaction", false);
            }
        }
        self.progress(table, used)
    }

    fn progress(&mut self, table: &mut Table, used_before: u64) -> Result<Progress> {
        let totals = *table.totals();
        if totals.used < used_before {
            return Ok(Progress::Freed);
        }
        if totals.busy > 0 || table.retiring > 0 {
            table.is_draining |=
                totals.arrivals == 0 && (totals.going == 0 || totals.departures == 0);
            // The host may have room again by then.
            self.failure = None;
            return Ok(Progress::Pending);
        }
        match self.failure.take() {
            None => Ok(Progress::Stuck),
            Some(_) if table.releasers > 0 => {
                table.stop_draining();
                Ok(Progress::Pending)
            }
            Some(_) if self.had_releasers => Ok(Progress::Freed),
            Some(failure) => Err(failure),
        }
    }
}
