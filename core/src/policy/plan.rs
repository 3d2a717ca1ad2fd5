//! Keeps a plan for the cycle that the history shows, and gives each tensor its role in it.

use super::history::{History, Iteration, Regular};
use super::partition::{Member, partition};
use super::record::{Id, Record, Role, Standing};

/// A short-lived tensor that has to leave is written back and swapped in.
pub(super) const TRANSIENT_CROSSINGS: u32 = 2;
/// A plan stands until its room or its cycle changes by this fraction of the room.
const TOLERANCE: u64 = 32;
/// Or until requests have taken this fraction from the tensors that it keeps.
const MAX_DEMOTED: u64 = 8;
/// Short-lived tensors get this fraction of the room even beside tensors that cost more to move.
const LEAST_TRANSIENT: u64 = 32;
/// A plan outlasts its cycle by this many uses, or by a quarter of an iteration if that is more.
const PATIENCE: u64 = 32;

#[derive(Default)]
pub(super) struct Plan {
    members: Vec<Id>,
    /// The room and the bytes that the roles were chosen for.
    chosen_for: Option<(u64, u64)>,
    demoted: u64,
    reviewed_at: u64,
    /// The latest position at which the cycle was in sight.
    seen_at: u64,
    /// The cycle has been left since the last review.
    has_strayed: bool,
    /// The length of an iteration at the last review.
    pub period: Option<u64>,
    /// The room that streamed tensors pass through.
    pub buffer: u64,
    pub terms: Terms,
}

/// How a plan is compared with the other orders.
#[derive(Clone, Copy, Default)]
pub(super) struct Terms {
    /// Whether the cycle is a plain loop, which uses each tensor once.
    pub is_plain: bool,
    /// What an iteration moves because the buffer keeps nothing. That is not held against a plain loop,
    /// since an order that saves it there loses the overlap with kernels.
    pub overhead: u64,
    /// Whether it gets time to bring its tensors into place. A plain loop's is sure to repay that, and
    /// where tensors are written, a change of order costs write-backs.
    pub settles: bool,
}

/// What a review has done.
#[derive(Default)]
pub(super) struct Review {
    /// The tensors whose rank may have changed.
    pub changed: Vec<Id>,
    /// Streamed tensors that the cycle does not write, so that one write-back serves for good.
    pub unwritten: Vec<Id>,
}

impl Plan {
    pub fn note_use(&mut self, history: &History) {
        self.has_strayed |= !history.is_steady();
        if history.cursor().is_some() {
            self.seen_at = history.newest();
        }
    }

    /// Has the roles chosen anew at the next chance.
    pub fn invalidate(&mut self) {
        self.chosen_for = None;
        self.reviewed_at = 0;
    }

    /// A request has had to evict a kept tensor, so the plan had no room for it.
    pub fn demote(&mut self, record: &mut Record) {
        self.demoted += record.size;
        record.role = Role::Streamed;
    }

    /// A tensor that is too young to be planned has been used again after `gap` uses, as a gradient is
    /// that adds up. It streams, on the guess that the next gap is the same.
    pub fn adopt(&mut self, id: Id, record: &mut Record, cursor: u64, gap: u64) {
        if record.role == Role::Unplanned {
            self.members.push(id);
        }
        record.role = Role::Streamed;
        record.due = cursor + gap;
    }

    /// Reviews the plan once an iteration. That takes time in proportion to the iteration, so after
    /// the cycle was left it comes at most four times as often.
    pub fn review_if_due(
        &mut self,
        history: &mut History,
        records: &mut [Record],
        room: u64,
        prefetch: bool,
    ) -> Option<Review> {
        let newest = history.newest();
        let quarter = self.period.unwrap_or(0) / 4;
        let Some(cursor) = history.cursor() else {
            let is_stale = self.period.is_some() && newest - self.seen_at > quarter.max(PATIENCE);
            return is_stale.then(|| self.abandon(records));
        };
        let is_due =
            cursor >= self.reviewed_at || self.has_strayed && newest - self.reviewed_at >= quarter;
        if !is_due || !history.is_steady() {
            return None;
        }
        (self.reviewed_at, self.seen_at) = (newest, newest);
        self.has_strayed = false;
        self.period = Some(newest - cursor);
        Some(self.review(history.iteration(), cursor, records, room, prefetch))
    }

    fn abandon(&mut self, records: &mut [Record]) -> Review {
        let changed = std::mem::take(self).members;
        changed.iter().for_each(|&id| records[id].role = Role::Unplanned);
        Review { changed, unwritten: Vec::new() }
    }

    fn review(
        &mut self,
        Iteration { mut regulars, transient }: Iteration,
        cursor: u64,
        records: &mut [Record],
        room: u64,
        prefetch: bool,
    ) -> Review {
        let is_leased = |record: &Record| record.standing == Standing::Leased;
        regulars.retain(|regular| {
            let record = &records[regular.id];
            if is_leased(record) { record.position > cursor } else { record.size <= room }
        });
        // Starting at the same tensor each time gives the same plan for the same cycle.
        let first = (0..regulars.len()).min_by_key(|&index| regulars[index].id).unwrap_or(0);
        regulars.rotate_left(first);

        let bytes_of = |counts: &dyn Fn(&Regular) -> bool| -> u64 {
            regulars.iter().filter(|it| counts(it)).map(|it| records[it.id].size).sum()
        };
        let crossings = |regular: &Regular| regular.fetches + regular.write_backs;
        let total = bytes_of(&|_| true);
        let room = room.saturating_add(bytes_of(&|it| is_leased(&records[it.id])));
        let costly = bytes_of(&|it| crossings(it) > TRANSIENT_CROSSINGS) + self.buffer;
        let for_transient = (room / 2).min(room.saturating_sub(costly)).max(room / LEAST_TRANSIENT);
        let room = (room - transient.min(for_transient)).min(total);

        let is_near = |old: u64, new: u64| old.abs_diff(new) <= room / TOLERANCE;
        let is_same_cycle = self.chosen_for.is_some_and(|(_, old)| is_near(old, total));
        let stands = is_same_cycle
            && self.demoted <= room / MAX_DEMOTED
            && self.chosen_for.is_some_and(|(old, _)| is_near(old, room));
        let kept = if stands {
            regulars.iter().map(|regular| records[regular.id].role != Role::Streamed).collect()
        } else {
            log::debug!("planning a cycle of {} tensors, {total} bytes, in {room}", regulars.len());
            // As few tensors as possible change their role.
            let member = |regular: &Regular| {
                let record = &records[regular.id];
                let stays = self.buffer > 0 && record.role == Role::Kept;
                let priority = 2 * u64::from(crossings(regular)) + u64::from(stays);
                Member { size: record.size, writes: regular.write_backs > 0, priority }
            };
            let chosen =
                partition(&regulars.iter().map(member).collect::<Vec<_>>(), room, prefetch);
            self.chosen_for = Some((room, total));
            self.demoted = 0;
            let streamed = regulars.iter().zip(&chosen.kept).filter(|(_, is_kept)| !**is_kept);
            let most = streamed.map(|(regular, _)| crossings(regular)).max().unwrap_or(0);
            let is_plain = regulars.iter().all(|regular| regular.fetches == 1);
            let writes = regulars.iter().any(|regular| regular.write_backs > 0);
            self.buffer = chosen.buffer;
            self.terms = Terms {
                is_plain,
                overhead: chosen.buffer.saturating_sub(chosen.slot)
                    * u64::from(if is_plain { 0 } else { most }),
                settles: chosen.buffer > 0 && (is_plain || writes),
            };
            chosen.kept
        };

        let mut review = Review { changed: std::mem::take(&mut self.members), ..Review::default() };
        review.changed.iter().for_each(|&id| records[id].role = Role::Unplanned);
        for (regular, is_kept) in regulars.iter().zip(kept) {
            let record = &mut records[regular.id];
            record.role = if is_kept { Role::Kept } else { Role::Streamed };
            record.due = regular.due;
            record.crossings = crossings(regular);
            self.members.push(regular.id);
            if !stands && !is_kept && regular.write_backs == 0 {
                review.unwritten.push(regular.id);
            }
        }
        review.changed.extend(&self.members);
        review
    }
}
