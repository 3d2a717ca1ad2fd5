//! Plays a trace on a device whose moves take no time.

use super::traces::{Step, Trace};
use crate::policy::{Id, Move, Policy, Standing, Touch};

#[derive(Debug, Default)]
pub struct Moved {
    pub up: u64,
    pub down: u64,
    pub misses: u64,
    pub prefetches: u64,
    pub wasted: u64,
}

impl Moved {
    pub fn total(&self) -> u64 {
        self.up + self.down
    }
}

struct Device<'a> {
    sizes: &'a [u64],
    standings: Vec<Standing>,
    free: u64,
    moved: Moved,
}

impl<'a> Device<'a> {
    /// Tensors start on the host.
    fn new(trace: &'a Trace) -> Self {
        let standings = vec![Standing::Fetchable; trace.sizes.len()];
        Self { sizes: &trace.sizes, standings, free: trace.room, moved: Moved::default() }
    }

    fn lacks_room_for(&self, id: Id) -> bool {
        !self.standings[id].is_resident() && self.free < self.sizes[id]
    }

    fn bring(&mut self, id: Id, touch: Touch) {
        if !self.standings[id].is_resident() {
            self.free -= self.sizes[id];
            self.moved.up += if touch == Touch::Create { 0 } else { self.sizes[id] };
            self.standings[id] = Standing::Clean;
        }
        if touch != Touch::Read {
            self.standings[id] = Standing::Dirty;
        }
    }

    fn write_back(&mut self, id: Id) {
        if self.standings[id] == Standing::Dirty {
            self.moved.down += self.sizes[id];
            self.standings[id] = Standing::Clean;
        }
    }

    fn free(&mut self, id: Id) {
        self.free += if self.standings[id].is_resident() { self.sizes[id] } else { 0 };
        self.standings[id] = Standing::Fetchable;
    }

    fn evict(&mut self, id: Id) {
        assert!(self.standings[id].is_evictable());
        self.write_back(id);
        self.free(id);
    }
}

pub fn with_policy(trace: &Trace, prefetch: bool) -> Moved {
    let mut device = Device::new(trace);
    let mut policy = Policy::new(prefetch);
    policy.set_capacity(trace.room);
    for step in &trace.steps {
        match *step {
            Step::Add(id) => {
                policy.add(id, trace.sizes[id]);
                policy.set_standing(id, Standing::Fetchable);
            }
            Step::Load(id) => {
                policy.note_load(id);
                if !device.lacks_room_for(id) {
                    policy.set_standing(id, Standing::Absent);
                    device.bring(id, Touch::Create);
                    policy.set_standing(id, Standing::Dirty);
                    policy.touch(&mut [(id, Touch::Create)]);
                }
            }
            Step::Remove(id) => {
                device.free(id);
                policy.set_standing(id, Standing::Absent);
                policy.remove(id);
            }
            Step::Use(ref touches) => {
                for &(id, touch) in touches {
                    if touch == Touch::Create {
                        policy.set_standing(id, Standing::Absent);
                    }
                    policy.set_standing(id, Standing::Busy);
                }
                for &(id, touch) in touches {
                    let is_miss = touch != Touch::Create && !device.standings[id].is_resident();
                    device.moved.misses += u64::from(is_miss);
                    while device.lacks_room_for(id) {
                        let (victim, _) = policy.victim(trace.sizes[id], Some(id), false).unwrap();
                        device.evict(victim);
                        policy.set_standing(victim, Standing::Fetchable);
                    }
                    device.bring(id, touch);
                }
                policy.touch(&mut touches.clone());
                touches.iter().for_each(|&(id, _)| policy.set_standing(id, device.standings[id]));
                while follow_advice(&mut policy, &mut device) {}
            }
        }
    }
    Moved { wasted: policy.wasted_prefetches(), ..device.moved }
}

fn follow_advice(policy: &mut Policy, device: &mut Device<'_>) -> bool {
    let moves = policy.advise(device.free, 0);
    for &advice in &moves {
        let (Move::Evict(id, _) | Move::WriteBack(id) | Move::Fetch(id)) = advice;
        match advice {
            Move::Evict(..) => device.evict(id),
            Move::WriteBack(_) => device.write_back(id),
            Move::Fetch(_) => {
                device.bring(id, Touch::Read);
                device.moved.prefetches += 1;
            }
        }
        policy.set_standing(id, device.standings[id]);
    }
    !moves.is_empty()
}

#[derive(Clone, Copy)]
pub enum Baseline {
    Lru,
    /// It remembers the counts of tensors that have left.
    Lfu,
    Belady,
}

pub fn simulate(trace: &Trace, baseline: Baseline) -> Moved {
    let mut uses = vec![Vec::new(); trace.sizes.len()];
    for (time, step) in trace.steps.iter().enumerate() {
        if let Step::Use(touches) = step {
            touches.iter().for_each(|&(id, _)| uses[id].push(time));
        }
    }
    let mut device = Device::new(trace);
    let mut counts = vec![0usize; trace.sizes.len()];
    let mut resident: Vec<Id> = Vec::new();
    for step in &trace.steps {
        match step {
            Step::Add(_) | Step::Load(_) => {}
            Step::Remove(id) => {
                device.free(*id);
                resident.retain(|other| other != id);
            }
            Step::Use(touches) => {
                resident.retain(|id| touches.iter().all(|(own, _)| own != id));
                for &(id, touch) in touches {
                    // The list is in the order of use, and the first of equals leaves.
                    let rank = |index: &usize| match (baseline, resident[*index]) {
                        (Baseline::Lru, _) => 0,
                        (Baseline::Lfu, id) => counts[id],
                        (Baseline::Belady, id) => uses[id].get(counts[id]).map_or(0, |&at| !at),
                    };
                    let mut order: Vec<_> = Vec::new();
                    if device.lacks_room_for(id) {
                        order.extend(0..resident.len());
                        order.sort_by_cached_key(rank);
                    }
                    for index in order {
                        if device.lacks_room_for(id) {
                            device.evict(resident[index]);
                        }
                    }
                    resident.retain(|&id| device.standings[id].is_resident());
                    device.bring(id, touch);
                    counts[id] += 1;
                }
                resident.extend(touches.iter().map(|&(id, _)| id));
            }
        }
    }
    device.moved
}
