//! The pinned memory that ordinary memory is copied through, within a budget of its own.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use super::Stall;
use crate::backend::{Region, Span};
use crate::error::Result;
use crate::memory::{FreeList, NodeId, Pinning, rounded};
use crate::order::{Fence, Fences, HotLock, Streams};
use crate::sync::MutexGuard;
use crate::units::{KIB, power_of_two_below};

/// The smallest staging budget, which is one slot.
pub(super) const MIN_SLOT: u64 = 64 * KIB;
/// A larger budget is cut into at least this many, so that copying and DMA overlap.
const MIN_SLOTS: u64 = 8;

pub(super) struct Staging {
    /// The size of a region, and so of the largest slot.
    pub slot_size: u64,
    pub budget: u64,
    pinned_budget: u64,
    pinning: Arc<Pinning>,
    streams: Arc<Streams>,
    state: HotLock<State>,
}

#[derive(Default)]
struct State {
    list: FreeList,
    /// Each region, and whether it is pinned.
    regions: Slab<(Region, bool)>,
    reserved: u64,
    pinned: u64,
    /// How many regions are being made ahead of need. Whoever finds no slot waits for those.
    growing: u32,
    /// Slots that only their DMA still uses.
    draining: VecDeque<(NodeId, Fence)>,
    parked: Slab<Parked>,
}

/// Downloaded bytes whose transfer is between polls, and may never be polled again.
enum Parked {
    InSlot(NodeId, Fence),
    /// Moved to ordinary memory, because another transfer needed the slot.
    Moved(Vec<u8>),
}

impl Staging {
    pub fn new(
        budget: u64,
        pinned_budget: u64,
        largest_slot: u64,
        pinning: Arc<Pinning>,
        streams: Arc<Streams>,
    ) -> Self {
        let slot_size = power_of_two_below(budget / MIN_SLOTS).clamp(MIN_SLOT, largest_slot);
        Self { slot_size, budget, pinned_budget, pinning, streams, state: HotLock::default() }
    }

    pub fn reserved(&self) -> u64 {
        self.state.lock().reserved
    }

    /// Takes up to `slot_size` bytes without waiting, or says what to wait for.
    pub fn take(&self, size: u64) -> Result<Result<Slot<'_>, Stall>> {
        let mut state = self.state.lock();
        loop {
            let reached = |(_, fence): &mut (NodeId, Fence)| self.streams.reached(*fence);
            while let Some((node, _)) = state.draining.pop_front_if(reached) {
                state.list.give(node, Fences::default());
            }
            if let Some((node, _)) = state.list.take(rounded(size)) {
                return Ok(Ok(self.slot(&state, node, None)));
            }
            if state.reclaim(&self.streams) {
                continue;
            }
            if state.growing > 0 {
                return Ok(Err(Stall::OtherThreads));
            } else if state.reserved + self.slot_size <= self.budget {
                state = self.grow(state)?;
            } else if !state.move_one_parked(&self.streams) {
                let parked = state.parked.iter().find_map(|(_, parked)| match parked {
                    Parked::InSlot(_, fence) => Some(*fence),
                    Parked::Moved(_) => None,
                });
                let next = state.draining.front().map(|(_, fence)| *fence).or(parked);
                return Ok(Err(next.map_or(Stall::OtherThreads, Stall::Fence)));
            }
        }
    }

    /// Adds a region if it has fewer bytes than `wanted`. Many threads can do so at once.
    pub fn grow_towards(&self, wanted: u64) {
        let mut state = self.state.lock();
        if state.reserved >= wanted || state.reserved + self.slot_size > self.budget {
            return;
        }
        state.growing += 1;
        scopeguard::defer!(self.state.lock().growing -= 1);
        // If a slot is really lacking, `take` fails.
        drop(self.grow(state));
    }

    /// Pinning is slow, so the lock is let go meanwhile.
    fn grow(&self, mut state: MutexGuard<'_, State>) -> Result<MutexGuard<'_, State>> {
        let size = self.slot_size;
        let may_pin = state.pinned + size <= self.pinned_budget;
        state.reserved += size;
        state.pinned += size * u64::from(may_pin);
        drop(state);
        let allocator = self.pinning.allocator.as_ref().filter(|_| may_pin);
        let made = match allocator.map(|allocator| allocator.allocate(size)) {
            Some(Ok(region)) => Ok((region, true)),
            refused => {
                self.pinning.fell_back(size, refused.and_then(Result::err));
                self.pinning.ordinary.allocate(size).map(|region| (region, false))
            }
        };
        let mut state = self.state.lock();
        state.pinned -= size * u64::from(may_pin && !matches!(made, Ok((_, true))));
        let made = made.inspect_err(|_| state.reserved -= size)?;
        let region = state.regions.insert(made);
        let node = state.list.add_region(region, size);
        state.list.give(node, Fences::default());
        Ok(state)
    }

    fn slot(&self, state: &State, node: NodeId, used_until: Option<Fence>) -> Slot<'_> {
        let (span, pinned) = state.span(node);
        Slot { staging: self, node: Some(node), span, pinned, used_until }
    }

    pub fn trim(&self) {
        let mut state = self.state.lock();
        state.reclaim(&self.streams);
        for node in state.list.free_at_least(self.slot_size).collect::<Vec<_>>() {
            let node = state.list.remove_region(node);
            let (region, pinned) = state.regions.remove(node.region());
            self.pinning.disposal.as_ref().map(|disposal| disposal.drop_soon(region));
            state.reserved -= node.size;
            state.pinned -= node.size * u64::from(pinned);
        }
    }
}

impl State {
    fn span(&self, node: NodeId) -> (Span, bool) {
        let node = &self.list[node];
        let (region, pinned) = &self.regions[node.region()];
        (region.span().into_part(node.offset, node.size), *pinned)
    }

    /// Frees the slots whose DMA has ended, and says whether there were any.
    fn reclaim(&mut self, streams: &Streams) -> bool {
        let before = self.draining.len();
        // Streams finish in order, so after one "no" the rest of that stream need not be asked.
        let mut busy = Fences::default();
        self.draining.retain(|&(node, fence)| {
            let behind = busy.iter().any(|known| known.stream == fence.stream);
            let done = streams.reached(fence) || (!behind && streams.query(fence));
            match done {
                true => self.list.give(node, Fences::default()),
                false => busy.add(fence),
            }
            !done
        });
        self.draining.len() < before
    }

    fn move_one_parked(&mut self, streams: &Streams) -> bool {
        let arrived = self.parked.iter().find_map(|(key, parked)| match *parked {
            Parked::InSlot(node, fence) if streams.query(fence) => Some((key, node)),
            _ => None,
        });
        let Some((key, node)) = arrived else { return false };
        let (span, _) = self.span(node);
        // SAFETY: the DMA has ended, and a parked slot has no other user.
        self.parked[key] = Parked::Moved(unsafe { span.host_bytes() }.to_vec());
        self.list.give(node, Fences::default());
        true
    }
}

/// A piece of staging that a running batch holds.
pub(super) struct Slot<'a> {
    staging: &'a Staging,
    node: Option<NodeId>,
    pub span: Span,
    pub pinned: bool,
    /// The DMA that uses the slot. Dropping the slot frees it after that.
    pub used_until: Option<Fence>,
}

impl<'a> Slot<'a> {
    /// Keeps the bytes that the DMA at `fence` brings, but not necessarily the slot.
    pub fn park(mut self, fence: Fence) -> Ticket<'a> {
        let parked = self.node.take().map(|node| Parked::InSlot(node, fence));
        Ticket {
            staging: self.staging,
            key: parked.map(|p| self.staging.state.lock().parked.insert(p)),
        }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let Some(node) = self.node else { return };
        let mut state = self.staging.state.lock();
        match self.used_until.filter(|&fence| !self.staging.streams.reached(fence)) {
            Some(fence) => state.draining.push_back((node, fence)),
            None => state.list.give(node, Fences::default()),
        }
    }
}

/// A claim to parked bytes.
pub(super) struct Ticket<'a> {
    staging: &'a Staging,
    key: Option<usize>,
}

impl<'a> Ticket<'a> {
    /// The slot, or the bytes if the slot was needed.
    pub fn redeem(&mut self) -> Option<Result<Slot<'a>, Vec<u8>>> {
        let key = self.key.take()?;
        let mut state = self.staging.state.lock();
        Some(match state.parked.remove(key) {
            Parked::InSlot(node, fence) => Ok(self.staging.slot(&state, node, Some(fence))),
            Parked::Moved(bytes) => Err(bytes),
        })
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.redeem();
    }
}
