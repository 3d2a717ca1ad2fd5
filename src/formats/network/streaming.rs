//! Loads entries that lie in stores as they are, with long requests that are written as they arrive.
//!
//! Unlike reading ahead, that needs no order. So a request may be far longer than the memory that it
//! takes, and the latency and the server's work for it are paid seldom. The tensors are
//! written in turns, which would thrash any that had no room on the device.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_lock::Mutex;
use futures_util::task::AtomicWaker;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use tensorferry_core::__private::{Process, reserve_if_free, staging_budget, write_part};

use super::body::Body;
use super::object::Object;
use crate::formats::Entry;
use crate::formats::loading::{TINY, are_read_together};
use crate::formats::progress::Meter;
use crate::formats::read_ahead::{LARGEST_PIECE, PIECES};
use crate::formats::remote::{MAX_REQUESTS, reader_of};
use crate::{Device, KIB, MIB, Result, Tensor, TensorMut};

/// A longer request saves little, and may keep a load waiting at its end.
const LONGEST_REQUEST: u64 = 64 * MIB;
/// What is written at once is still in the cache of the core that received it.
const LARGEST_CHUNK: u64 = 512 * KIB;

/// Bytes of one entry, by its number.
type Chunk = (usize, Range<u64>);

struct Target {
    entry: Entry,
    /// `None` once the load has ended.
    tensor: Mutex<Option<TensorMut>>,
}

struct Targets(Vec<Arc<Target>>, Process);

impl Targets {
    /// It waits for the writes that have begun. In a forked child those never end.
    fn take(&mut self) -> Vec<TensorMut> {
        let own = self.0.drain(..).filter(|_| self.1.is_current());
        own.filter_map(|target| target.tensor.lock_blocking().take()).collect()
    }
}

impl Drop for Targets {
    /// A request that is stopped ends a little later, and the caller may need the room at once.
    fn drop(&mut self) {
        self.take();
    }
}

/// Counts written bytes for the caller's thread, which alone may call the meter.
#[derive(Default)]
struct Written {
    bytes: AtomicU64,
    caller: AtomicWaker,
}

/// Loads the first entries, as far as they are ranges of objects and find room on the device.
pub async fn load_leading(
    device: &Device,
    entries: &[Entry],
    meter: &mut Meter<'_>,
) -> Result<Vec<Tensor>> {
    let size_of = |entries: &[Entry]| entries.iter().map(Entry::byte_len).sum::<u64>();
    let objects: Vec<_> = entries.iter().map_while(|it| reader_of::<Object>(&it.content)).collect();
    let entries = &entries[..objects.len()];
    if size_of(entries) < TINY * entries.len() as u64 {
        return Ok(Vec::new());
    }
    let mut targets = Targets(Vec::new(), Process::current());
    for entry in entries {
        let tensor = reserve_if_free(device, entry.dtype, &entry.shape).await;
        if tensor.is_none() {
            break;
        }
        targets.0.push(Arc::new(Target { entry: entry.clone(), tensor: tensor.into() }));
    }
    let entries = &entries[..targets.0.len()];

    let budget = staging_budget(device);
    // As many as reading ahead has under way.
    let at_once = (budget / LARGEST_PIECE).clamp(PIECES, MAX_REQUESTS as u64);
    let chunk = LARGEST_CHUNK.min(1 << (budget / at_once).ilog2());
    let size = size_of(entries).div_ceil(at_once).clamp(LARGEST_CHUNK, LONGEST_REQUEST);
    let written = Arc::new(Written::default());
    let start = |chunks: Vec<Chunk>| {
        let object = objects[chunks[0].0];
        let chunks = chunks.into_iter().map(|(number, range)| (targets.0[number].clone(), range));
        object.runtime.run(fill(object.clone(), chunks.collect(), written.clone()))
    };
    let running = stream::iter(requests(entries, chunk, size)).map(start);
    let mut running = running.buffer_unordered(at_once as usize).try_collect::<()>();
    let written = &written;
    // It owns the requests, so they are stopped before the targets are let go.
    let ended = poll_fn(move |cx| {
        written.caller.register(cx.waker());
        let ended = running.poll_unpin(cx);
        meter.advance(written.bytes.swap(0, Ordering::Relaxed));
        ended
    });
    ended.await?;
    Ok(targets.take().into_iter().map(TensorMut::freeze).collect())
}

/// Cuts the entries into chunks, and joins neighbours into requests of about `size` bytes.
fn requests(entries: &[Entry], chunk: u64, size: u64) -> Vec<Vec<Chunk>> {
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
    requests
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
            match &mut *target.tensor.lock().await {
                Some(tensor) => write_part(tensor, range.start, len, &bytes).await,
                None => Ok(()),
            }
        };
        filled.await.map_err(|error| target.entry.blame(error))?;
        written.bytes.fetch_add(len, Ordering::Relaxed);
        written.caller.wake();
    }
    Ok(())
}
