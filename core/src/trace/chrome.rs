//! Writes a recording in Chrome's trace event format.

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Value, json};
use web_time::Instant;

use super::{Record, Recording, Track};
use crate::error::{Error, ErrorKind, Result};

const PROCESS: u32 = 1;
const EVICTIONS_TRACK: usize = 100;
const FIRST_THREAD_TRACK: usize = 101;

/// What a device did between [`start_trace`](crate::Device::start_trace) and
/// [`finish_trace`](crate::Device::finish_trace): copies and kernels on each stream, evictions with
/// their reason, and memory over time.
pub struct Trace {
    pub(super) device: String,
    pub(super) streams: Vec<String>,
    pub(super) recording: Recording,
}

impl Trace {
    /// Writes it as a Chrome trace, which Perfetto opens.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let saved = File::create(path).and_then(|file| self.write_events(BufWriter::new(file)));
        saved.map_err(|error| failed(&error).context(path.display()))
    }

    /// The same, to any writer.
    pub fn write_to(&self, writer: impl Write) -> Result<()> {
        self.write_events(BufWriter::new(writer)).map_err(|error| failed(&error))
    }

    fn write_events(&self, mut out: impl Write) -> io::Result<()> {
        let left_out = self.recording.left_out;
        write!(out, r#"{{"otherData":{{"events_left_out":{left_out}}},"traceEvents":["#)?;
        let process = json!({
            "ph": "M", "name": "process_name", "pid": PROCESS, "args": {"name": self.device},
        });
        write!(out, "\n{process}")?;
        let mut emit = |mut event: Value| {
            event["pid"] = PROCESS.into();
            write!(out, ",\n{event}")
        };
        let streams = self.streams.iter().zip(1..);
        streams.map(|(name, track)| track_name(track, name)).try_for_each(&mut emit)?;
        emit(track_name(EVICTIONS_TRACK, "evictions"))?;
        let mut threads = Vec::new();
        for (at, record) in &self.recording.records {
            let ts = self.microseconds(*at);
            match record {
                Record::Work { track, label, end, failed } => {
                    let track = match track {
                        Track::Stream(stream) => stream + 1,
                        Track::Thread(thread) => {
                            let known = threads.iter().position(|&id| id == thread.id());
                            let track = FIRST_THREAD_TRACK + known.unwrap_or(threads.len());
                            if known.is_none() {
                                threads.push(thread.id());
                                let name = thread.name().unwrap_or("thread");
                                emit(track_name(track, &format!("host: {name}")))?;
                            }
                            track
                        }
                    };
                    emit(json!({
                        "ph": "X", "name": label.name, "cat": label.category, "tid": track,
                        "ts": ts, "dur": self.microseconds(*end).saturating_sub(ts),
                        "args": {"bytes": label.bytes, "failed": failed},
                    }))?;
                }
                Record::Eviction { tensor, bytes, reason, is_copied } => emit(json!({
                    "ph": "i", "s": "t", "name": "evict", "cat": "eviction",
                    "tid": EVICTIONS_TRACK, "ts": ts,
                    "args": {"tensor": tensor, "bytes": bytes, "reason": reason, "copied": is_copied},
                }))?,
                Record::Memory(levels) => emit(json!({
                    "ph": "C", "name": "memory", "ts": ts,
                    "args": {
                        "device live": levels.device_live, "device cached": levels.device_cached,
                        "host": levels.host, "disk": levels.disk,
                    },
                }))?,
            }
        }
        writeln!(out, "\n]}}")?;
        out.flush()
    }

    /// Whole numbers, since rounding could make neighbours overlap, which viewers reject.
    fn microseconds(&self, at: Instant) -> u64 {
        at.saturating_duration_since(self.recording.start).as_micros() as u64
    }
}

fn track_name(track: usize, name: &str) -> Value {
    json!({"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}})
}

fn failed(error: &io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("could not write the trace: {error}"))
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Trace({} events of {})", self.recording.records.len(), self.device)
    }
}
