//! When a traced operation ran.

use web_time::Instant;

use super::StreamId;
use crate::backend::Timestamp;
use crate::trace::{Label, Record, Recorder, Track};

pub(super) struct Timing {
    pub label: Label,
    pub queued_at: Instant,
    pub start: Option<Box<dyn Timestamp>>,
    pub end: Option<Box<dyn Timestamp>>,
}

impl Timing {
    /// For an operation that has just been seen to end. Without the device's own times, it ran from
    /// when it could have started until now.
    pub fn record(
        self,
        stream: StreamId,
        busy_until: &mut Option<Instant>,
        failed: bool,
        recorder: &Recorder,
    ) {
        let start = self.start.and_then(|start| start.time()).unwrap_or(self.queued_at);
        let start = busy_until.map_or(start, |earlier| earlier.max(start));
        let end = self.end.and_then(|end| end.time()).unwrap_or_else(Instant::now).max(start);
        *busy_until = Some(end);
        let track = Track::Stream(stream.0);
        let label = self.label;
        recorder.add(start, Record::Work { track, label, end, failed });
    }
}
