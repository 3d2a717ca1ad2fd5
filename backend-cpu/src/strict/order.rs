//! Happens-before, by vector clocks.
//!
//! The host is one party, whichever thread acts. It knows of an operation once it has seen a later
//! event, and all that it queues from then on comes after that operation. So only the operations
//! that it does not know of can be part of a race, and only those are kept.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::accesses::{Access, Operation};
use super::latest::Latest;

pub(super) type StreamId = u64;

/// For some streams, how many of their submissions come before.
#[derive(Clone, Debug, Default)]
pub(super) struct VectorClock(BTreeMap<StreamId, u64>);

impl VectorClock {
    fn get(&self, stream: StreamId) -> u64 {
        self.0.get(&stream).copied().unwrap_or(0)
    }
}

#[derive(Default)]
struct Timeline {
    /// What comes before the stream's next operation.
    clock: VectorClock,
    /// Each with the number of its submission.
    unknown_to_host: VecDeque<(u64, Arc<Operation>)>,
    /// The numbers of the operations that last read or wrote each byte, and that last wrote it.
    accessed: Latest,
    written: Latest,
}

#[derive(Default)]
pub(super) struct Order(BTreeMap<StreamId, Timeline>);

impl Order {
    pub fn add(&mut self, stream: StreamId, operation: Arc<Operation>) {
        let timeline = self.0.entry(stream).or_default();
        if timeline.unknown_to_host.is_empty() {
            timeline.accessed = Latest::default();
            timeline.written = Latest::default();
        }
        for access in &operation.accesses {
            timeline.accessed.mark(&access.addresses, operation.number);
            if access.writes {
                timeline.written.mark(&access.addresses, operation.number);
            }
        }
        timeline.unknown_to_host.push_back((timeline.clock.get(stream) + 1, operation));
    }

    /// Ends a submission, and returns the clock of its event.
    pub fn signal(&mut self, stream: StreamId) -> VectorClock {
        let clock = &mut self.0.entry(stream).or_default().clock;
        *clock.0.entry(stream).or_default() += 1;
        clock.clone()
    }

    pub fn wait(&mut self, stream: StreamId, event: &VectorClock) {
        let clock = &mut self.0.entry(stream).or_default().clock;
        for (&other, &count) in &event.0 {
            clock.0.insert(other, count.max(clock.get(other)));
        }
    }

    /// The host has seen an event.
    pub fn observe(&mut self, event: &VectorClock) {
        for (stream, &count) in &event.0 {
            let Some(timeline) = self.0.get_mut(stream) else { continue };
            while timeline.unknown_to_host.pop_front_if(|(number, _)| *number <= count).is_some() {}
        }
    }

    /// Forgets a stream whose work has ended.
    pub fn remove(&mut self, stream: StreamId) {
        self.0.remove(&stream);
    }

    /// An operation that conflicts with `access` and does not come before it, and its own access.
    /// `stream` is `None` for the host.
    pub fn conflict(
        &self,
        stream: Option<StreamId>,
        access: &Access,
    ) -> Option<(&Operation, &Access)> {
        let clock = stream.and_then(|stream| self.0.get(&stream)).map(|timeline| &timeline.clock);
        let mut others = self.0.iter().filter(|(other, _)| Some(**other) != stream);
        others.find_map(|(&other, timeline)| {
            let known = clock.map_or(0, |clock| clock.get(other));
            // A stream runs in order, so if its last conflict comes before, all of them do.
            let conflicts = if access.writes { &timeline.accessed } else { &timeline.written };
            let last = conflicts.within(&access.addresses)?;
            let unknown = &timeline.unknown_to_host;
            let index = unknown.binary_search_by_key(&last, |(_, operation)| operation.number);
            let (_, operation) = unknown.get(index.ok()?).filter(|(number, _)| *number > known)?;
            Some((&**operation, operation.conflict(access)?))
        })
    }
}
