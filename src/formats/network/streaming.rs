//! Loads entries that lie in stores as they are, with long requests that are written as they arrive.
//!
//! Unlike reading ahead, that needs no order. So a request may be far longer than the memory that it
//! takes, and the latency and the server's work for it are paid seldom.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_lock::Mutex;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use futures_util::task::AtomicWaker;
use tensorferry_core::__private::{reserve, staging_budget, write_part};

use super::body::Body;
use super::object::Object;
use crate::formats::Entry;
use crate::formats::loading::are_read_together;
use crate::formats::progress::Meter;
use crate::formats::remote::{MAX_REQUESTS, reader_of};
use crate::{Device, KIB, MIB, Result, Tensor, TensorMut};

const LEAST_AT_ONCE: u64 = 16;
/// There is a request under way for so much of the staging budget, as when reading ahead.
const SHARE: u64 = 8 * MIB;
/// A longer one saves little, and may keep a load waiting at its end.
const LONGEST_REQUEST: u64 = 64 * MIB;
/// What is written at once is still in the cache of the core that received it.
const LARGEST_CHUNK: u64 = 512 * KIB;

/// Bytes of one entry, by its number.
type Chunk = (usize, Range<u64>);

struct Target {
    entry: Entry,
    tensor: Mutex<TensorMut>,
}

/// Counts written bytes for the caller's thread, which alone may call the meter.
#[derive(Default)]
struct Written {
    bytes: AtomicU64,
    caller: AtomicWaker,
}

/// `None` if an entry is not a range of an object.
pub async fn load(
    device: &Device,
    entries: &[Entry],
    meter: &mut Meter<'_>,
) -> Result<Option<Vec<Tensor>>> {
    let objects = entries.iter().map(|entry| reader_of::<Object>(&entry.content));
    let Some(objects) = objects.collect::<Option<Vec<_>>>() else { return Ok(None) };
    let budget = staging_budget(device);
    let at_once = (budget / SHARE).clamp(LEAST_AT_ONCE, MAX_REQUESTS as u64);
    let chunk = LARGEST_CHUNK.min(1 << (budget / at_once).ilog2());
    let total: u64 = entries.iter().map(Entry::byte_len).sum();
    let mut waiting =
        requests(entries, chunk, total.div_ceil(at_once).clamp(LARGEST_CHUNK, LONGEST_REQUEST));

    let written = Arc::new(Written::default());
    let mut targets = Vec::with_capacity(entries.len());
    let mut running = FuturesUnordered::new();
    loop {
        while running.len() < at_once as usize
            && let Some(chunks) = waiting.next()
        {
            let [first, last] = [chunks[0].0, chunks[chunks.len() - 1].0];
            place(device, &entries[..=last], &mut targets).await?;
            let chunks = chunks.into_iter().map(|(at, range)| (targets[at].clone(), range));
            let filling = fill(objects[first].clone(), chunks.collect(), written.clone());
            running.push(objects[first].runtime.run(filling));
        }
        let ended = poll_fn(|cx| {
            written.caller.register(cx.waker());
            let ended = running.poll_next_unpin(cx);
            meter.advance(written.bytes.swap(0, Ordering::Relaxed));
            ended
        });
        let Some(outcome) = ended.await else { break };
        outcome?;
    }
    place(device, entries, &mut targets).await?;
    let filled = targets.into_iter().map(|it| Arc::into_inner(it).expect("all have ended"));
    Ok(Some(filled.map(|target| target.tensor.into_inner().freeze()).collect()))
}

/// Cuts the entries into chunks, and joins neighbours into requests of about `size` bytes.
fn requests(entries: &[Entry], chunk: u64, size: u64) -> impl Iterator<Item = Vec<Chunk>> {
    let mut requests = Vec::new();
    let mut room = 0;
    for (number, entry) in entries.iter().enumerate() {
        if number > 0 && !are_read_together(&entries[number - 1], entry) {
            room = 0;
        }
        for start in (0..entry.byte_len()).step_by(chunk as usize) {
            if room == 0 {
                requests.push(Vec::new());
                room = size;
            }
            let len = chunk.min(entry.byte_len() - start);
            requests.last_mut().expect("there is one").push((number, start..start + len));
            room = room.saturating_sub(len);
        }
    }
    requests.into_iter()
}

/// Gives a tensor to each of `entries` that has none yet, in order, as any load places them.
async fn place(device: &Device, entries: &[Entry], targets: &mut Vec<Arc<Target>>) -> Result<()> {
    for entry in &entries[targets.len()..] {
        let tensor = reserve(device, entry.dtype, &entry.shape).await;
        let tensor = Mutex::new(tensor.map_err(|error| entry.blame(error))?);
        targets.push(Arc::new(Target { entry: entry.clone(), tensor }));
    }
    Ok(())
}

/// Runs one request, for chunks that follow one another in the object.
async fn fill(
    object: Object,
    chunks: Vec<(Arc<Target>, Range<u64>)>,
    written: Arc<Written>,
) -> Result<()> {
    let [(first, from), (last, to)] = [&chunks[0], &chunks[chunks.len() - 1]];
    let mut body = Body::new(object, first.entry.offset + from.start..last.entry.offset + to.end);
    for (target, range) in chunks {
        let len = range.end - range.start;
        let filled = async {
            let bytes = body.read(len).await?;
            write_part(&mut *target.tensor.lock().await, range.start, len, &bytes).await
        };
        filled.await.map_err(|error| target.entry.blame(error))?;
        written.bytes.fetch_add(len, Ordering::Relaxed);
        written.caller.wake();
    }
    Ok(())
}
