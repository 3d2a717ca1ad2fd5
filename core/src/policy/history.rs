//! The latest uses of tensors, and the cycle that they repeat.
//!
//! Each use has a position. The *cursor* is the position of the use that the present one repeats,
//! so the uses after it are the forecast. A use that the forecast has next advances the cursor. Any
//! other moves it to an earlier use of the same tensor, unless that tensor is younger than one
//! iteration, as activations are: those come and go without disturbing it.

use std::collections::VecDeque;
use std::iter::successors;

use super::Id;

/// The history holds this many uses, or `USES_PER_TENSOR` for each live tensor if that is more.
const LEAST_USES: usize = 1 << 16;
const USES_PER_TENSOR: usize = 4;
/// The next use is looked for among this many, most of them of tensors that are gone.
const LOOK_AHEAD: u64 = 256;
/// So many live tensors that have never recurred may be passed over.
const MAX_STRANGERS: usize = 8;
/// So many of a tensor's uses are compared with the present, and as many uses before each.
const CONTEXT: usize = 8;
/// A use that was foreseen scores 1, and one that was not costs 2.
const CONFIDENT: u32 = 3;
const MAX_SCORE: u32 = 8;
/// A cursor that has stood still for this many uses, or an iteration if it was trusted, is given up.
const PATIENCE: u64 = 32;
/// Uses of a tensor that are at most this far apart cost one swap-in.
const NEAR: u64 = 8;

struct Use {
    id: Id,
    writes: bool,
    /// The same tensor's uses before and after. Position 0 is none.
    previous: u64,
    next: u64,
    /// The extremes of `level` since the use before.
    levels: (u64, u64),
}

#[derive(Clone, Copy, Default)]
struct Tensor {
    is_alive: bool,
    /// The newest position when it was made. Uses of its id up to there were another tensor's.
    born: u64,
    last: u64,
    /// The position that foretells its next use.
    due: u64,
    recurs: bool,
    /// How many of its uses in a row were foreseen.
    streak: u8,
    /// It is known to be no activation, however young.
    lasts: bool,
    /// Its share of the level.
    bytes: u64,
}

impl Tensor {
    fn is_younger_than(&self, position: u64) -> bool {
        self.born > position && !self.lasts
    }
}

/// A tensor that is older than one iteration, and is used in it.
pub(super) struct Regular {
    pub id: Id,
    pub due: u64,
    /// How often an iteration would swap it in and write it back, if it left after each use.
    pub fetches: u32,
    pub write_backs: u32,
}

/// The uses after the cursor.
#[derive(Default)]
pub(super) struct Iteration {
    /// In the order of their next use.
    pub regulars: Vec<Regular>,
    /// The most that short-lived tensors are expected to take.
    pub transient: u64,
}

#[derive(Default)]
pub(super) struct History {
    uses: VecDeque<Use>,
    /// The positions up to this have been dropped.
    forgotten: u64,
    tensors: Vec<Tensor>,
    alive: usize,
    cursor: Option<u64>,
    moved_at: u64,
    score: u32,
    /// How many uses in a row were foreseen.
    streak: u32,
    /// How many tensors of a declared order are alive. While there are any, nothing is learnt.
    declared: usize,
    /// The bytes of the live tensors that have been on the device, without the loaded ones. Its rise
    /// and fall show the room that activations take.
    level: u64,
    levels: (u64, u64),
}

impl History {
    #[inline]
    pub fn add(&mut self, id: Id) {
        if self.tensors.len() <= id {
            self.tensors.resize(id + 1, Tensor::default());
        }
        self.tensors[id] = Tensor { is_alive: true, born: self.newest(), ..Tensor::default() };
        self.alive += 1;
    }

    pub fn remove(&mut self, id: Id) {
        if self.is_declared() && self.is_regular(id) {
            self.declared -= 1;
        }
        self.tensors[id].is_alive = false;
        self.alive -= 1;
        self.set_level(self.level - self.tensors[id].bytes);
    }

    /// Notes that a tensor has got a block of `bytes` on the device.
    #[inline]
    pub fn observe_placement(&mut self, id: Id, bytes: u64) {
        let tensor = &mut self.tensors[id];
        if tensor.bytes == 0 && !tensor.lasts {
            tensor.bytes = bytes;
            self.set_level(self.level + bytes);
        }
    }

    fn set_level(&mut self, level: u64) {
        self.level = level;
        self.levels = (self.levels.0.min(level), self.levels.1.max(level));
    }

    pub fn newest(&self) -> u64 {
        self.forgotten + self.uses.len() as u64
    }

    pub fn is_declared(&self) -> bool {
        self.declared > 0
    }

    /// The cursor, while a cycle is in sight.
    pub fn cursor(&self) -> Option<u64> {
        self.cursor.filter(|_| self.is_declared() || self.score >= CONFIDENT && !self.is_stalled())
    }

    /// Whether the last few uses were all foreseen.
    pub fn is_steady(&self) -> bool {
        self.is_declared() || self.streak >= CONFIDENT
    }

    /// How many uses in a row were foreseen: of any tensor, and of this one.
    pub fn streaks(&self, id: Id) -> (u32, u8) {
        (self.streak, self.tensors[id].streak)
    }

    pub fn due(&self, id: Id) -> u64 {
        self.tensors[id].due
    }

    /// The tensor that was used at `position`, if it is still there.
    pub fn tensor_at(&self, position: u64) -> Option<Id> {
        let id = self.uses.get(position.checked_sub(self.forgotten + 1)? as usize)?.id;
        let tensor = &self.tensors[id];
        (tensor.is_alive && tensor.born < position).then_some(id)
    }

    pub fn is_regular(&self, id: Id) -> bool {
        let tensor = &self.tensors[id];
        self.cursor.is_some_and(|cursor| !tensor.is_younger_than(cursor) && cursor < tensor.last)
    }

    /// What the forecast holds. This takes time in proportion to its length.
    pub fn iteration(&mut self) -> Iteration {
        let cursor = self.cursor.unwrap_or(self.newest());
        let near = NEAR.min((self.newest() - cursor) / NEAR);
        let (mut lowest, mut highest) = self.levels;
        let mut regulars = Vec::new();
        let mut young = 0;
        for position in cursor + 1..=self.newest() {
            let Use { previous, levels: (low, high), .. } = *self.at(position);
            lowest = lowest.min(low);
            highest = highest.max(high);
            let Some(id) = self.tensor_at(position).filter(|_| previous <= cursor) else {
                continue;
            };
            if self.is_regular(id) {
                self.tensors[id].due = position;
                regulars.push(self.regular(id, position, near));
            } else {
                young += self.tensors[id].bytes;
            }
        }
        let transient = (highest - lowest).max(young + highest - self.level);
        Iteration { regulars, transient }
    }

    fn regular(&self, id: Id, due: u64, near: u64) -> Regular {
        let later = |&position: &u64| Some(self.at(position).next).filter(|&next| next > 0);
        let mut regular = Regular { id, due, fetches: 0, write_backs: 0 };
        let mut is_dirty = false;
        for position in successors(Some(due), later) {
            let Use { previous, writes, .. } = *self.at(position);
            if position == due || position - previous > near {
                regular.fetches += 1;
                is_dirty = false;
            }
            regular.write_backs += u32::from(writes && !is_dirty);
            is_dirty |= writes;
        }
        regular
    }

    /// Takes `order` as the cycle, with its first tensor next. An empty one goes back to learning.
    pub fn declare(&mut self, order: &[Id]) {
        let cursor = self.newest();
        self.cursor = Some(cursor);
        (self.score, self.streak, self.declared) = (0, 0, 0);
        self.levels = (self.level, self.level);
        for &id in order {
            self.declared += usize::from(self.tensors[id].last <= cursor);
            self.push(id, false);
        }
        self.cursor = self.cursor.filter(|_| self.is_declared());
        self.iteration();
    }

    /// Notes that a tensor was loaded. Checkpoints are often used in the order in which they were
    /// loaded, and then their first iteration is foreseen already.
    pub fn observe_load(&mut self, id: Id) {
        if self.cursor().is_none() {
            self.push(id, false);
            self.tensors[id].lasts = true;
        }
    }

    /// Notes a use, and tells `rescheduled` of each tensor whose [`due`](Self::due) has changed.
    pub fn observe(&mut self, id: Id, writes: bool, mut rescheduled: impl FnMut(Id)) {
        let newest = self.newest();
        if self.is_declared() {
            return self.follow_declared(id, writes, rescheduled);
        } else if self.tensor_at(newest) == Some(id) {
            self.at_mut(newest).writes |= writes;
            return;
        }
        let repeated = self.find_repeated(id);
        self.push(id, writes);
        self.tensors[id].due = self.newest();
        if let Some(position) = repeated.filter(|&position| position > self.forgotten) {
            self.move_cursor(position);
            self.tensors[id].due = self.at(position).next;
            self.tensors[id].recurs = true;
        }
        rescheduled(id);
    }

    /// The earlier use that this one repeats, if that says anything of the cycle.
    fn find_repeated(&mut self, id: Id) -> Option<u64> {
        let tensor = self.tensors[id];
        if tensor.last <= self.forgotten {
            return None;
        }
        if let Some(position) = self.foreseen(id) {
            self.score = MAX_SCORE.min(self.score + 1);
            self.streak = self.streak.saturating_add(1);
            self.tensors[id].streak = tensor.streak.saturating_add(1);
            return Some(position);
        }
        self.tensors[id].streak = 0;
        let is_stalled = self.is_stalled();
        if self.cursor.is_some_and(|cursor| tensor.is_younger_than(cursor)) && !is_stalled {
            return None;
        }
        self.score = if is_stalled { 0 } else { self.score.saturating_sub(2) };
        self.streak = 0;
        Some(self.in_like_context(tensor.last).unwrap_or(tensor.last))
    }

    fn foreseen(&self, id: Id) -> Option<u64> {
        let cursor = self.cursor?;
        let ahead = cursor + 1..=self.newest().min(cursor + LOOK_AHEAD);
        let live = ahead.filter_map(|position| Some((position, self.tensor_at(position)?)));
        let (position, next) = live
            .take(MAX_STRANGERS + 1)
            .find(|&(_, next)| next == id || self.tensors[next].recurs)?;
        (next == id).then_some(position)
    }

    /// Of a tensor's uses from `last` back, one that came just after the tensor at the cursor. This
    /// tells a forward pass from a backward one.
    fn in_like_context(&self, last: u64) -> Option<u64> {
        let before = self.tensor_at(self.cursor?)?;
        let earlier =
            |&position: &u64| Some(self.at(position).previous).filter(|&at| at > self.forgotten);
        successors(Some(last), earlier).take(CONTEXT).find(|&position| {
            let preceding = (1..position).rev().take(CONTEXT).filter_map(|at| self.tensor_at(at));
            preceding.take(2).any(|id| id == before)
        })
    }

    fn is_stalled(&self) -> bool {
        let period = self.cursor.map_or(0, |cursor| self.moved_at.saturating_sub(cursor));
        let patience = if self.score >= CONFIDENT { PATIENCE.max(period) } else { PATIENCE };
        self.newest() - self.moved_at > patience
    }

    /// Moves the uses up to this tensor's from the front of the forecast to its back.
    fn follow_declared(&mut self, id: Id, writes: bool, mut rescheduled: impl FnMut(Id)) {
        let (Some(cursor), due) = (self.cursor, self.tensors[id].due) else { return };
        // More than half an iteration ahead is rather a little behind.
        if !self.is_regular(id) || due - cursor > (self.newest() - cursor).div_ceil(2) {
            return;
        }
        self.at_mut(due).writes |= writes;
        for position in cursor + 1..=due {
            if let Some(id) = self.tensor_at(position) {
                self.push(id, self.at(position).writes);
                self.tensors[id].due = self.at(position).next;
                rescheduled(id);
            }
            self.move_cursor(position);
        }
    }

    fn move_cursor(&mut self, position: u64) {
        self.cursor = Some(position);
        self.moved_at = self.newest();
    }

    fn push(&mut self, id: Id, writes: bool) {
        let position = self.newest() + 1;
        let previous = std::mem::replace(&mut self.tensors[id].last, position);
        if previous > self.forgotten {
            self.at_mut(previous).next = position;
        }
        let levels = std::mem::replace(&mut self.levels, (self.level, self.level));
        self.uses.push_back(Use { id, writes, previous, next: 0, levels });
        let is_needed = self.is_declared() && Some(self.forgotten) >= self.cursor;
        if self.uses.len() > LEAST_USES.max(USES_PER_TENSOR * self.alive) && !is_needed {
            self.uses.pop_front();
            self.forgotten += 1;
            self.cursor = self.cursor.filter(|&cursor| cursor >= self.forgotten);
        }
    }

    fn at(&self, position: u64) -> &Use {
        &self.uses[(position - self.forgotten - 1) as usize]
    }

    fn at_mut(&mut self, position: u64) -> &mut Use {
        &mut self.uses[(position - self.forgotten - 1) as usize]
    }
}

#[cfg(test)]
#[path = "history_tests.rs"]
mod tests;
