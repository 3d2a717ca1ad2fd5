//! The device's policy: it ranks the resident tensors by the leading order, and looks ahead.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::guesses::Guesses;
use super::history::History;
use super::order::{AnyOrder, Choice, Cycle, Order, View, warm};
use super::plan::Plan;
use super::ranking::{Rank, Ranking};
use super::record::{Guess, Id, Record, Role, Standing, Touch};
use super::shadow::Shadows;

/// So many tensors are ranked anew in one call, which bounds the time that it takes.
const SWEEP: usize = 1024;
/// So many forecast uses are looked at in one call.
const LOOK_AHEAD: u64 = 256;
/// A use counts half once this many times the room has been used since.
const HALF_LIFE: f64 = 32.0;
/// Fresh tensors take at most this fraction of the room.
const FRESH_SHARE: u64 = 4;
/// Where no plan has set a buffer aside, prefetches take at most this fraction.
const WINDOW_SHARE: u64 = 16;
/// The latest tensor to be swapped in is passed over as a victim, if it is at most this fraction.
const IN_FLIGHT_SHARE: u64 = 32;
/// A tensor that is used again after more than this many other uses could have left meanwhile.
const LONG_GAP: u64 = 16;
/// The class of prefetched tensors that are still awaited, which leave last under any order.
const AWAITED: u8 = u8::MAX;

/// A move that nobody has asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Move {
    Evict(Id, &'static str),
    /// It will be evicted unchanged, and its eviction should not have to wait.
    WriteBack(Id),
    Fetch(Id),
}

#[derive(Default)]
pub(crate) struct Policy {
    prefetch: bool,
    records: Vec<Record>,
    history: History,
    touches: u64,
    capacity: u64,
    leased: u64,
    /// Memory has been short. Until then, nothing below this is kept up.
    is_active: bool,
    /// The evictable tensors, by the leading order.
    evictable: Ranking,
    /// The tensors from this id on have yet to be ranked by that order.
    swept: Id,
    shadows: Shadows,
    half_lives: f64,
    /// Each with its `fresh_since`, and the bytes that had arrived by then.
    fresh: VecDeque<(Id, u64, u64)>,
    arrived: u64,
    latest_swap_in: Option<Id>,
    plan: Plan,
    unwritten: Vec<Id>,
    guesses: Guesses,
    /// What is due up to this position needs no prefetch any more.
    frontier: u64,
}

impl Policy {
    pub fn new(prefetch: bool) -> Self {
        Self { prefetch, ..Self::default() }
    }

    pub fn set_capacity(&mut self, capacity: u64) {
        if std::mem::replace(&mut self.capacity, capacity) != capacity {
            self.plan.invalidate();
        }
    }

    #[inline]
    pub fn add(&mut self, id: Id, size: u64) {
        if self.records.len() <= id {
            self.records.resize(id + 1, Record::default());
        }
        self.history.add(id);
        self.records[id] = Record { size, is_enrolled: self.is_active, ..Record::default() };
        self.stamp(id);
    }

    /// For a tensor that is off the device.
    #[inline]
    pub fn remove(&mut self, id: Id) {
        self.history.remove(id);
        if self.is_active {
            self.shadows.remove(id, self.records[id].size);
        }
    }

    #[inline]
    pub fn set_standing(&mut self, id: Id, standing: Standing) {
        let record = &mut self.records[id];
        let earlier = std::mem::replace(&mut record.standing, standing);
        if earlier == standing {
            return;
        }
        let size = record.size;
        let leased = |standing| if standing == Standing::Leased { size } else { 0 };
        self.leased = self.leased + leased(standing) - leased(earlier);
        if standing.is_resident() && !earlier.is_resident() {
            self.arrived += size;
            if earlier == Standing::Fetchable {
                self.is_active = true;
                self.latest_swap_in = Some(id);
                self.guesses.note_need(size);
            } else {
                self.history.observe_placement(id, size);
            }
        } else if !standing.is_resident() && self.guesses.end(record) {
            self.guesses.note_waste(size);
        }
        if standing == Standing::Fetchable {
            self.frontier = self.frontier.min(self.history.due(id).saturating_sub(1));
        }
        if self.is_active {
            self.rank_evictable(id);
        }
    }

    /// Notes what one operation did, while it still has its tensors.
    pub fn touch(&mut self, touches: &mut [(Id, Touch)]) {
        if self.history.is_declared() {
            touches.sort_unstable_by_key(|&(id, _)| self.history.due(id));
        }
        if self.is_active && touches.iter().any(|&(_, touch)| touch != Touch::Create) {
            self.sweep();
        }
        for &mut (id, touch) in touches {
            let mut rescheduled = SmallVec::<[Id; 4]>::new();
            if touch != Touch::Create {
                self.history.observe(id, touch == Touch::Update, |id| rescheduled.push(id));
            }
            let weight = match touch {
                // An upload is heard of anew after each pause, and that is chance.
                Touch::Create => u64::from(self.records[id].frequency == 0),
                Touch::Read => 1,
                Touch::Update => 2,
            };
            if self.is_active {
                self.enrol(id);
            }
            let gap = self.history.newest() - self.records[id].position;
            self.records[id].frequency += weight;
            self.stamp(id);
            if self.is_active {
                self.play(id, touch, weight, gap, &rescheduled);
            }
        }
    }

    /// Notes that a tensor was loaded. Checkpoints are often used in the order in which they were.
    pub fn note_load(&mut self, id: Id) {
        self.history.observe_load(id);
    }

    /// Notes that the user expects a tensor to be used soon.
    pub fn note_hint(&mut self, id: Id) {
        self.stamp(id);
        if self.is_active {
            self.refresh(id);
            self.rerank(id);
        }
    }

    /// Notes that the user keeps a tensor on the device, so that its uses will not be heard of.
    pub fn note_kept(&mut self, id: Id) {
        self.guesses.end(&mut self.records[id]);
        self.shadows.remove(id, self.records[id].size);
    }

    /// Takes `order` as the cycle, with its first tensor next. An empty one goes back to learning.
    pub fn declare(&mut self, order: &[Id]) {
        self.history.declare(order);
        self.plan.invalidate();
        self.is_active = true;
        self.follow(Cycle.into());
    }

    pub fn wasted_prefetches(&self) -> u64 {
        self.guesses.wasted
    }

    /// Whether the plan has the tensor stay on the device from now on.
    pub fn keeps(&self, id: Id) -> bool {
        self.follows_plan() && self.records[id].role == Role::Kept
    }

    /// Takes the tensor that is missed least, for a request of `wanted` bytes, and says why.
    /// `requested` is the largest tensor of the request. If the request `can_wait` for moves that are
    /// under way, the plan is not upset for it.
    pub fn victim(
        &mut self,
        wanted: u64,
        requested: Option<Id>,
        can_wait: bool,
    ) -> Option<(Id, &'static str)> {
        self.is_active = true;
        // One request may ask for thousands of victims under one lock.
        if self.evictable.len() < SWEEP {
            self.sweep();
        }
        while self.evictable.first().is_none() && self.swept < self.records.len() {
            self.sweep();
        }
        self.review_plan();
        let (mut id, mut reason) = self.shadows.leader().victim(&self.evictable, self.view())?;
        let is_small = self.records[id].size <= self.room() / IN_FLIGHT_SHARE;
        if Some(id) == self.latest_swap_in && is_small && !self.follows_plan() {
            // Its block is free only after its transfer and its kernel, so the link would idle.
            self.evictable.set(id, None);
            let next = self.shadows.leader().victim(&self.evictable, self.view());
            self.rank_evictable(id);
            (id, reason) = next.unwrap_or((id, reason));
        }
        let is_planned = requested.is_some_and(|id| self.records[id].role != Role::Unplanned);
        if self.keeps(id) && is_planned {
            // The plan's buffer is for the plan's own tensors, even for one that comes out of turn.
            match self.evictable.class(AWAITED).next() {
                Some(awaited) => (id, reason) = (awaited, "prefetched too early"),
                None if can_wait => return None,
                None => {}
            }
        }
        if self.keeps(id) && self.records[id].guess == Guess::None {
            id = Cycle::in_proportion(&self.evictable, &self.records, wanted).unwrap_or(id);
            self.plan.demote(&mut self.records[id]);
            self.rerank(id);
        }
        Some((id, reason))
    }

    /// The moves to begin now, with `free` bytes on the device, and `leaving` more to come.
    /// The caller makes each, and tells of a fetch that it cannot make.
    pub fn advise(&mut self, mut free: u64, mut leaving: u64) -> Vec<Move> {
        let mut moves = Vec::new();
        if !self.is_active {
            return moves;
        }
        self.review_plan();
        for id in std::mem::take(&mut self.unwritten) {
            if self.follows_plan() && self.records[id].standing == Standing::Dirty {
                self.set_standing(id, Standing::Busy);
                moves.push(Move::WriteBack(id));
            }
        }
        let has_buffer = self.follows_plan() && self.plan.buffer > 0;
        let window = if has_buffer { self.plan.buffer } else { self.room() / WINDOW_SHARE };
        let window = self.guesses.affordable(window);
        let is_on = self.prefetch && window > 0;
        let Some(cursor) = self.history.cursor().filter(|_| is_on) else { return moves };

        // Past a tensor that has to wait for room, evictions are still begun for those behind it. So
        // the link carries both directions at once.
        let mut waiting = SmallVec::<[Id; 4]>::new();
        let mut waiting_bytes = 0;
        let mut is_complete = true;
        let frontier = self.frontier.max(cursor);
        let newest = self.history.newest();
        for position in frontier + 1..=newest.min(frontier + LOOK_AHEAD) {
            let is_wanted = |id: &Id| self.is_fetchable(*id) && !waiting.contains(id);
            if let Some(id) = self.history.tensor_at(position).filter(is_wanted) {
                let size = self.records[id].size;
                let ahead = self.guesses.bytes + waiting_bytes;
                if ahead + if self.follows_plan() { 1 } else { size } > window {
                    break;
                } else if !self.guesses.trusts(id, &self.history) {
                    is_complete = false;
                    continue;
                }
                while free.saturating_add(leaving) < waiting_bytes + size {
                    let Some((victim, reason)) = self.spare(cursor, position) else { return moves };
                    let Record { size, standing, .. } = self.records[victim];
                    *if standing == Standing::Clean { &mut free } else { &mut leaving } += size;
                    self.set_standing(victim, Standing::Busy);
                    moves.push(Move::Evict(victim, reason));
                }
                if waiting.is_empty() && free >= size {
                    free -= size;
                    let record = &mut self.records[id];
                    self.guesses.begin(id, record, position - cursor, position, newest);
                    self.set_standing(id, Standing::Busy);
                    moves.push(Move::Fetch(id));
                } else {
                    waiting.push(id);
                    waiting_bytes += size;
                    is_complete = false;
                }
            }
            if is_complete {
                self.frontier = position;
            }
        }
        moves
    }

    /// Takes back an advised fetch that has moved nothing.
    pub fn cancel_fetch(&mut self, id: Id) {
        self.guesses.end(&mut self.records[id]);
    }

    #[cfg(test)]
    pub fn swept(&self) -> usize {
        self.swept
    }

    fn is_fetchable(&self, id: Id) -> bool {
        let record = &self.records[id];
        record.standing == Standing::Fetchable
            && (record.role != Role::Unplanned || !self.follows_plan())
    }

    /// A tensor that can make way for a prefetch of the use at `position`.
    fn spare(&self, cursor: u64, position: u64) -> Option<Choice> {
        if self.follows_plan() {
            return Cycle::spare(&self.evictable, self.view(), position);
        }
        let (id, reason) = self.shadows.leader().victim(&self.evictable, self.view())?;
        let record = &self.records[id];
        let is_expected = matches!(record.guess, Guess::Awaited(_))
            || record.fresh_since > 0
            || (cursor + 1..=position).contains(&self.history.due(id));
        (!is_expected).then_some((id, reason))
    }

    /// Plays a touch in the shadow caches, and brings the ranks up to date.
    fn play(&mut self, id: Id, touch: Touch, weight: u64, gap: u64, rescheduled: &[Id]) {
        let room = self.room();
        let record = &mut self.records[id];
        self.half_lives += record.size as f64 / (HALF_LIFE * room.max(record.size) as f64);
        record.heat = warm(record.heat, weight, self.half_lives);
        if self.guesses.end(record) {
            self.guesses.note_hit(record.size);
        }
        match touch {
            Touch::Create => self.refresh(id),
            // A tensor that was made lately may well be read again.
            _ if record.frequency <= FRESH_SHARE => {}
            _ => record.fresh_since = 0,
        }
        for &other in rescheduled {
            self.records[other].due = self.history.due(other);
            if other != id {
                self.rerank(other);
            }
        }
        if let Some(cursor) = self.history.cursor()
            && self.plan.period.is_some()
            && touch == Touch::Update
            && gap > LONG_GAP
            && !self.history.is_regular(id)
        {
            self.plan.adopt(id, &mut self.records[id], cursor, gap);
        }
        self.plan.note_use(&self.history);
        if !self.history.is_steady() {
            self.frontier = 0;
        }
        while let Some(overdue) = self.guesses.expire(&mut self.records, &self.history) {
            self.rank_evictable(overdue);
        }
        let view = view(&self.records, &self.history, &self.plan);
        if let Some(order) = self.shadows.touch(id, touch, view, room, self.plan.terms) {
            log::debug!("evictions follow {order:?} from now on");
            self.follow(order);
        }
        self.rank_evictable(id);
    }

    /// Makes a tensor fresh, and ends that for those that enough bytes have arrived after.
    fn refresh(&mut self, id: Id) {
        self.records[id].fresh_since = self.touches;
        self.fresh.push_back((id, self.touches, self.arrived));
        self.age_fresh();
    }

    fn age_fresh(&mut self) {
        let limit = self.arrived.saturating_sub(self.room() / FRESH_SHARE);
        while let Some(&(id, since, arrived)) = self.fresh.front() {
            let is_current = self.records[id].fresh_since == since;
            if is_current && arrived > limit && self.fresh.len() <= self.records.len() {
                return;
            }
            self.fresh.pop_front();
            if is_current {
                self.records[id].fresh_since = 0;
                self.rerank(id);
            }
        }
    }

    fn review_plan(&mut self) {
        self.age_fresh();
        let room = self.room();
        let review =
            self.plan.review_if_due(&mut self.history, &mut self.records, room, self.prefetch);
        if let Some(review) = review {
            review.changed.into_iter().for_each(|id| self.rerank(id));
            self.unwritten = review.unwritten;
            self.frontier = 0;
        }
    }

    fn follow(&mut self, order: AnyOrder) {
        self.shadows.follow(order);
        self.swept = 0;
        self.sweep();
    }

    fn sweep(&mut self) {
        let end = self.records.len().min(self.swept + SWEEP);
        for id in std::mem::replace(&mut self.swept, end)..end {
            self.enrol(id);
            self.rank_evictable(id);
        }
    }

    /// Tells the shadow caches of a tensor that is older than they are.
    fn enrol(&mut self, id: Id) {
        let record = &mut self.records[id];
        if !std::mem::replace(&mut record.is_enrolled, true) {
            record.heat = warm(record.heat, record.frequency, self.half_lives);
            if record.standing.is_resident() && record.standing != Standing::Leased {
                self.shadows.insert(id, record, record.standing == Standing::Dirty);
            }
        }
    }

    fn rerank(&mut self, id: Id) {
        self.shadows.rerank(id, &self.records[id]);
        self.rank_evictable(id);
    }

    fn rank_evictable(&mut self, id: Id) {
        let record = &self.records[id];
        let rank = record.standing.is_evictable().then(|| match record.guess {
            Guess::Awaited(deadline) => Rank(AWAITED, !deadline, 0),
            Guess::None | Guess::Overdue => self.shadows.leader().rank(record),
        });
        self.evictable.set(id, rank);
    }

    fn stamp(&mut self, id: Id) {
        self.touches += 1;
        self.records[id].touched = self.touches;
        self.records[id].position = self.history.newest();
    }

    fn follows_plan(&self) -> bool {
        matches!(self.shadows.leader(), AnyOrder::Cycle(_)) && self.plan.period.is_some()
    }

    fn room(&self) -> u64 {
        self.capacity.saturating_sub(self.leased)
    }

    fn view(&self) -> View<'_> {
        view(&self.records, &self.history, &self.plan)
    }
}

fn view<'a>(records: &'a [Record], history: &History, plan: &Plan) -> View<'a> {
    View { records, newest: history.newest(), period: plan.period, cursor: history.cursor() }
}
