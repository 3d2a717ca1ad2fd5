//! Simulated caches, one for each order, and which of them has lately cost least.
//!
//! Each adds up by how much it has beaten the leader, and that sum never falls below zero, so a small
//! but lasting advantage is found. It must also make up for what it has lost, so that one lucky phase
//! does not give it the lead. That deficit has a limit, and so has the cost of a change of workload.

use super::order::{AnyOrder, Order, View};
use super::plan::Terms;
use super::ranking::Ranking;
use super::record::{Id, Record, Touch};

/// A challenger's costs count this fraction more, so that equals do not keep trading places.
const HANDICAP: u64 = 32;
/// To take the lead it must save the less of these fractions, of the room and of all that has moved,
/// and at least this many misses.
const ROOM_SHARE: u64 = 2;
const MOVED_SHARE: u64 = 32;
const LEAST_MISSES: u64 = 8;
/// A deficit is at most this many times the room.
const MAX_DEFICIT: u64 = 4;
/// A plan that [settles](Terms::settles) leads for more iterations than this.
const SETTLING: u64 = 4;

struct Shadow {
    order: AnyOrder,
    ranking: Ranking,
    is_dirty: Vec<bool>,
    bytes: u64,
    /// The bytes that it has moved since the orders were last compared.
    cost: u64,
    saved: u64,
    deficit: u64,
}

impl Shadow {
    fn insert(&mut self, id: Id, record: &Record, is_dirty: bool) {
        if self.is_dirty.len() <= id {
            self.is_dirty.resize(id + 1, false);
        }
        self.is_dirty[id] = is_dirty;
        if !self.ranking.set(id, Some(self.order.rank(record))) {
            self.bytes += record.size;
        }
    }

    fn remove(&mut self, id: Id, size: u64) {
        if self.ranking.set(id, None) {
            self.bytes -= size;
        }
    }

    /// The bytes that the touch would have moved, both ways.
    fn touch(&mut self, id: Id, touch: Touch, view: View<'_>, room: u64) -> u64 {
        let record = &view.records[id];
        let is_hit = self.ranking.contains(id);
        let mut cost = if is_hit || touch == Touch::Create { 0 } else { record.size };
        while !is_hit
            && self.bytes + record.size > room
            && let Some((victim, _)) = self.order.victim(&self.ranking, view)
        {
            let size = view.records[victim].size;
            self.remove(victim, size);
            cost += if self.is_dirty[victim] { size } else { 0 };
        }
        self.insert(id, record, touch != Touch::Read || (is_hit && self.is_dirty[id]));
        cost
    }
}

pub(super) struct Shadows {
    all: [Shadow; AnyOrder::ALL.len()],
    leader: usize,
    /// The history's position when they were last compared.
    judged_at: u64,
    moved: u64,
}

impl Default for Shadows {
    fn default() -> Self {
        let shadow = |order| Shadow {
            order,
            ranking: Ranking::default(),
            is_dirty: Vec::new(),
            bytes: 0,
            cost: 0,
            saved: 0,
            deficit: 0,
        };
        Self { all: AnyOrder::ALL.map(shadow), leader: 0, judged_at: 0, moved: 0 }
    }
}

impl Shadows {
    pub fn leader(&self) -> AnyOrder {
        self.all[self.leader].order
    }

    pub fn follow(&mut self, order: AnyOrder) {
        self.leader = self.all.iter().position(|shadow| shadow.order == order).unwrap_or(0);
        self.all.iter_mut().for_each(|shadow| shadow.saved = 0);
        self.all[self.leader].deficit = 0;
    }

    pub fn insert(&mut self, id: Id, record: &Record, is_dirty: bool) {
        self.all.iter_mut().for_each(|shadow| shadow.insert(id, record, is_dirty));
    }

    pub fn remove(&mut self, id: Id, size: u64) {
        self.all.iter_mut().for_each(|shadow| shadow.remove(id, size));
    }

    pub fn rerank(&mut self, id: Id, record: &Record) {
        for shadow in self.all.iter_mut().filter(|shadow| shadow.ranking.contains(id)) {
            shadow.ranking.set(id, Some(shadow.order.rank(record)));
        }
    }

    /// Plays a touch in each cache, and returns the order that should take the lead, if one should.
    pub fn touch(
        &mut self,
        id: Id,
        touch: Touch,
        view: View<'_>,
        room: u64,
        terms: Terms,
    ) -> Option<AnyOrder> {
        self.all.iter_mut().for_each(|shadow| shadow.cost += shadow.touch(id, touch, view, room));
        // Within a cycle, an order that wins one phase may lose the next, so iterations count whole.
        // A plain loop has no phases, and need not lose an iteration to an order that had luck.
        let uses = view.newest - self.judged_at;
        let counts_whole = view.cursor.is_some() && (self.leader == 0 || !terms.is_plain);
        if counts_whole && Some(uses) < view.period {
            return None;
        }
        self.judged_at = view.newest;
        self.all[0].cost +=
            view.period.map_or(0, |period| terms.overhead * uses.min(period) / period);
        let leaders = self.all[self.leader].cost;
        self.moved += leaders;
        let enough = (room / ROOM_SHARE).min(self.moved / MOVED_SHARE);
        let enough = enough.max(LEAST_MISSES * view.records[id].size);
        let settles = terms.settles && view.cursor.is_some();
        let most = if settles && self.leader == 0 { enough / SETTLING } else { u64::MAX };
        // A plan has often lost the lead before its cycle was known, so one better iteration will do.
        let returns = settles && counts_whole && self.all[0].cost < leaders;
        for shadow in &mut self.all {
            let cost = std::mem::take(&mut shadow.cost);
            let saved = (shadow.saved + leaders).saturating_sub(cost + cost / HANDICAP);
            shadow.saved = saved.min(shadow.saved.saturating_add(most));
            let deficit = (shadow.deficit + cost).saturating_sub(leaders);
            shadow.deficit = deficit.min(room.saturating_mul(MAX_DEFICIT));
        }
        if settles {
            self.all[0].deficit = 0;
        }
        if returns {
            return Some(self.all[0].order);
        }
        let lead = |shadow: &Shadow| shadow.saved.saturating_sub(shadow.deficit);
        let best = self.all.iter().rev().max_by_key(|shadow| lead(shadow))?;
        (leaders > 0 && lead(best) > enough).then_some(best.order)
    }
}
