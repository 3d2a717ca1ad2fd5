//! The prefetches that have yet to be used, and whether prefetching pays.

use std::collections::VecDeque;

use super::history::History;
use super::record::{Guess, Id, Record};

/// Wasted prefetches may add this fraction to the bytes that had to be swapped in anyway.
const WASTE_PER_NEED: u64 = 128;
/// And this fraction to those that were prefetched rightly.
const WASTE_PER_HIT: u64 = 24;
/// After this many foreseen uses in a row, the whole forecast is trusted.
const LONG_STREAK: u32 = 64;
/// After this many of its own, one tensor's is.
const OWN_STREAK: u8 = 4;
/// A use is overdue after twice as many others as were forecast before it, and this many more.
const PATIENCE: u64 = 16;

#[derive(Default)]
pub(super) struct Guesses {
    /// Each with the position that foretold it, oldest first. Those that were used linger.
    awaited: VecDeque<(Id, u64)>,
    /// The bytes of those that are still awaited.
    pub bytes: u64,
    /// The wasted bytes that needed ones have yet to make up for.
    debt: u64,
    pub wasted: u64,
}

impl Guesses {
    /// What is left of a window of this many bytes. Waste narrows it, until it has been made up for.
    pub fn affordable(&self, window: u64) -> u64 {
        window.saturating_sub(self.debt / 3 * 2)
    }

    pub fn trusts(&self, id: Id, history: &History) -> bool {
        let (streak, own) = history.streaks(id);
        history.is_declared()
            || own >= OWN_STREAK
            || streak >= LONG_STREAK
            || (self.debt == 0 && history.is_steady())
    }

    pub fn begin(&mut self, id: Id, record: &mut Record, distance: u64, position: u64, now: u64) {
        record.guess = Guess::Awaited(now + 2 * distance + PATIENCE);
        self.bytes += record.size;
        self.awaited.push_back((id, position));
    }

    /// Ends the guess about a tensor, if there is one, and says whether there was.
    pub fn end(&mut self, record: &mut Record) -> bool {
        let guess = std::mem::take(&mut record.guess);
        if matches!(guess, Guess::Awaited(_)) {
            self.bytes -= record.size;
        }
        guess != Guess::None
    }

    pub fn note_waste(&mut self, size: u64) {
        self.debt += size;
        self.wasted += 1;
    }

    pub fn note_need(&mut self, size: u64) {
        self.debt = self.debt.saturating_sub(size.div_ceil(WASTE_PER_NEED));
    }

    pub fn note_hit(&mut self, size: u64) {
        self.debt = self.debt.saturating_sub(size.div_ceil(WASTE_PER_HIT));
    }

    /// Gives up on the oldest guess if its use has not come in time, and returns its tensor.
    pub fn expire(&mut self, records: &mut [Record], history: &History) -> Option<Id> {
        loop {
            let &(id, position) = self.awaited.front()?;
            let Guess::Awaited(deadline) = records[id].guess else {
                self.awaited.pop_front();
                continue;
            };
            let is_passed_over = history.is_steady() && history.cursor() >= Some(position);
            if !is_passed_over && history.newest() <= deadline {
                return None;
            }
            self.end(&mut records[id]);
            records[id].guess = Guess::Overdue;
            return Some(id);
        }
    }
}
