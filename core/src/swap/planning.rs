//! Keeps a plan for the cycle that the history shows, and gives each tensor its role in it.

use smallvec::SmallVec;

use super::entry::Keep;
use super::forecast::{Member, Outlook, Role, choose_kept};
use super::table::{EntryId, Key, Table};

/// A plan stands until its room or its cycle changes by this fraction of the room.
const TOLERANCE: u64 = 32;
/// Or until requests have taken this fraction from the tensors that it keeps.
const MAX_DEMOTED: u64 = 8;

/// A kept tensor of more than this many times a request does not leave for it, if another can.
const MAX_OVERSHOOT: u64 = 8;

#[derive(Default)]
pub(super) struct Planning {
    planned: Vec<Key>,
    /// The room and the bytes that the roles were chosen for.
    chosen_for: Option<(u64, u64)>,
    demoted: u64,
    /// The history's newest position at the last review, and the length of the lap then.
    reviewed: (u64, u64),
    /// The cycle has been left since then.
    has_strayed: bool,
    /// The extremes of the history's level in that lap.
    levels: (u64, u64),
    /// What is due up to here has been prefetched.
    pub frontier: u64,
    /// The plan moves tensors only after a use, and not after one of its moves has failed.
    pub may_move: bool,
}

impl Table {
    pub fn outlook(&self) -> Option<Outlook> {
        let cursor = self.history.cursor()?;
        let frontier = self.planning.frontier.max(cursor);
        Some(Outlook { cursor, frontier, newest: self.history.newest() })
    }

    /// The room that short-lived tensors are expected to take yet.
    pub fn reserve(&self) -> u64 {
        let (low, high) = self.planning.levels;
        high.saturating_sub(self.history.level().max(low)).min(self.pool.effective_capacity() / 2)
    }

    /// Notes the tensors of one operation, each with whether it was written.
    pub fn note_uses(&mut self, uses: &mut [(EntryId, bool)]) {
        if self.history.is_declared() {
            uses.sort_unstable_by_key(|&(id, _)| self.history.due(id));
        }
        let mut rescheduled = SmallVec::<[EntryId; 8]>::new();
        for &mut (id, writes) in uses {
            self.history.observe(id, writes, |id| rescheduled.push(id));
            if !self.history.is_steady() {
                (self.planning.has_strayed, self.planning.frontier) = (true, 0);
            }
        }
        for id in rescheduled {
            if self[id].rank.role != Role::Unplanned {
                let due = self.history.due(id);
                self.update(id, |entry| entry.rank.due = due);
            }
        }
        self.planning.may_move = true;
    }

    pub fn declare_order(&mut self, order: &[EntryId]) {
        self.history.declare(order);
        self.start_ranking();
        self.discard_plan();
        self.planning.may_move = true;
    }

    /// Has the roles chosen anew at the next chance.
    pub fn discard_plan(&mut self) {
        let planned = std::mem::take(&mut self.planning.planned);
        self.planning = Planning { planned, has_strayed: true, ..Planning::default() };
    }

    /// The victim, or in place of a kept one that dwarfs the `wanted` bytes, a smaller kept one. Whichever
    /// leaves streams from then on, so its size is paid on every lap.
    pub fn in_proportion(&self, victim: EntryId, wanted: u64) -> EntryId {
        let is_fitting = |id: &EntryId| self[*id].size / MAX_OVERSHOOT <= wanted;
        if self[victim].rank.role != Role::Kept || is_fitting(&victim) {
            return victim;
        }
        let kept = || self.rankings().into_iter().flat_map(|rankings| rankings.device.kept());
        kept().find(is_fitting).or_else(|| kept().min_by_key(|&id| self[id].size)).unwrap_or(victim)
    }

    /// A request has to evict this tensor, so the plan had no room for it, or has fetched it too early.
    pub fn give_way(&mut self, id: EntryId) {
        if self[id].rank.role != Role::Unplanned {
            self.planning.frontier =
                self.planning.frontier.min(self[id].rank.due.saturating_sub(1));
        }
        if self[id].rank.role == Role::Kept {
            log::debug!("the plan has no room for {}", self[id].describe());
            self.planning.demoted += self[id].block_size();
            self.update(id, |entry| entry.rank.role = Role::Streamed);
        }
    }

    /// Reviews the plan once a lap. That takes time in proportion to the lap, so after the cycle was
    /// left it comes at most four times as often.
    pub fn review_plan_if_due(&mut self) {
        let Some(Outlook { cursor, newest, .. }) = self.outlook() else { return };
        let (reviewed_at, lap) = self.planning.reviewed;
        let is_due =
            cursor >= reviewed_at || self.planning.has_strayed && newest - reviewed_at >= lap / 4;
        if is_due && self.history.is_steady() && self.rankings().is_some() {
            (self.planning.reviewed, self.planning.has_strayed) =
                ((newest, newest - cursor), false);
            self.review_plan(cursor);
        }
    }

    fn review_plan(&mut self, cursor: u64) {
        for key in std::mem::take(&mut self.planning.planned) {
            if self.get(key).is_some() && !self.is_plannable(key.id) {
                self.update(key.id, |entry| entry.rank.role = Role::Unplanned);
            }
        }
        let (mut cycle, levels) = self.history.lap();
        cycle.retain(|regular| self.is_plannable(regular.id));
        // Starting at the same tensor each time gives the same plan for the same cycle.
        let first = (0..cycle.len()).min_by_key(|&index| cycle[index].id).unwrap_or(0);
        cycle.rotate_left(first);
        self.planning.levels = levels;

        let size = |id: EntryId| self.pool.rounded(self[id].size);
        let members: Vec<_> = cycle
            .iter()
            .map(|regular| Member { size: size(regular.id), writes: regular.writes })
            .collect();
        let total: u64 = members.iter().map(|member| member.size).sum();
        let resident = cycle.iter().map(|regular| self[regular.id].block_size()).sum();
        let room = self.room_for_cycle(cursor, total, resident);

        let is_near = |old: u64, new: u64| old.abs_diff(new) <= room / TOLERANCE;
        let stands = self.planning.demoted <= room / MAX_DEMOTED
            && self
                .planning
                .chosen_for
                .is_some_and(|old| is_near(old.0, room) && is_near(old.1, total));
        let kept = (!stands).then(|| choose_kept(&members, room, self.policy.prefetch));
        if !stands {
            log::debug!("planning a cycle of {} tensors, {total} bytes, in {room}", cycle.len());
            (self.planning.chosen_for, self.planning.demoted) = (Some((room, total)), 0);
            self.planning.frontier = 0;
        }
        for (index, regular) in cycle.iter().enumerate() {
            let is_kept = kept
                .as_ref()
                .map_or(self[regular.id].rank.role != Role::Streamed, |kept| kept[index]);
            let role = if is_kept { Role::Kept } else { Role::Streamed };
            self.update(regular.id, |entry| {
                (entry.rank.role, entry.rank.due) = (role, regular.due)
            });
            self.planning.planned.push(self.key(regular.id));
            if !stands && !is_kept && !regular.writes {
                self.write_back(regular.id);
            }
        }
    }

    fn is_plannable(&self, id: EntryId) -> bool {
        let entry = &self[id];
        let is_leased_for_a_lap =
            entry.leases > 0 && Some(entry.leased_since) <= self.history.cursor();
        self.history.is_regular(id)
            && !(entry.abandoned
                || is_leased_for_a_lap
                || entry.keep == Keep::Yes
                || entry.is_fixed())
            && entry.size <= self.pool.largest_block()
    }

    /// What is left for a cycle of `total` bytes, of which `resident` are on the device.
    fn room_for_cycle(&self, cursor: u64, total: u64, resident: u64) -> u64 {
        let others = self.pool.live - resident + self.reserve();
        let room = |others: u64| self.pool.effective_capacity().saturating_sub(others);
        if room(others) >= total {
            return total;
        }
        let idle = self.rankings().into_iter().flat_map(|rankings| rankings.device.idle(cursor));
        let idle = idle.filter(|&id| !self.is_plannable(id)).map(|id| self[id].block_size());
        room(others - idle.sum::<u64>()).min(total)
    }
}
