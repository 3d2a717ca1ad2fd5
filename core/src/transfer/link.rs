//! One device's means of moving bytes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::batch::{Batch, SMALLEST_SHARE, SMALLEST_UPLOAD};
use super::staging::{MIN_SLOT, Staging};
use super::stores::StoreChoice;
use super::thread_pool::ThreadPool;
use super::{Input, Stall, Target, TransferManager};
use crate::backend::signal::outcome_of;
use crate::error::{Error, Result};
use crate::memory::{HostPool, Pinning};
use crate::order::{Fence, Streams, yield_now};
use crate::portable::{HAS_THREADS, MaybeSend, MaybeSync};
use crate::sync::Mutex;
use crate::units::{ByteSize, MIB};

/// Large enough that a DMA's fixed cost is a few percent of it.
const LARGEST_CHUNK: u64 = 4 * MIB;
/// About what it takes to fill a PCIe 5 link.
const MAX_THREADS: usize = 15;

#[derive(Clone, Debug, Default)]
pub(crate) struct LinkOptions {
    pub threads: Option<usize>,
    pub staging_budget: Option<u64>,
    pub pinned_budget: Option<u64>,
}

pub(crate) struct Link {
    pub streams: Arc<Streams>,
    pub host: Arc<HostPool>,
    pub bytes_to_device: AtomicU64,
    pub bytes_to_host: AtomicU64,
    pub manager: Arc<dyn TransferManager>,
    pub(super) staging: Staging,
    pub threads: usize,
    pub(super) thread_pool: ThreadPool,
    pub(super) stores: StoreChoice,
    /// The latest large unpacking from ordinary memory.
    pub(super) last_unpinned: Mutex<Option<Fence>>,
}

impl Link {
    pub fn new(
        streams: Arc<Streams>,
        manager: Arc<dyn TransferManager>,
        pinning: Arc<Pinning>,
        options: &LinkOptions,
    ) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // One core of many is left to the driver's threads and ours, which would otherwise hold up a copier.
        let has_cores_to_spare = cores > 4;
        let threads =
            options.threads.unwrap_or((cores - usize::from(has_cores_to_spare)).min(MAX_THREADS));
        if threads == 0 {
            return Err(Error::invalid("copy_threads must be at least 1"));
        }
        let threads = if HAS_THREADS && !streams.is_simulated() { threads } else { 1 };
        let suited = (threads as u64).saturating_mul(3 * LARGEST_CHUNK).clamp(32 * MIB, 128 * MIB);
        let staging_budget = options.staging_budget.unwrap_or(suited);
        if staging_budget < MIN_SLOT {
            let budget = ByteSize(staging_budget);
            let least = ByteSize(MIN_SLOT);
            return Err(Error::invalid(format!(
                "a staging budget of {budget} is below the least, {least}"
            )));
        }
        let half_the_host =
            || crate::backend::host_memory().map_or(u64::MAX, |memory| memory.free / 2);
        let pinned_budget = options.pinned_budget.unwrap_or_else(half_the_host);
        // Staging comes first, since every transfer depends on it.
        let for_tensors = pinned_budget.saturating_sub(staging_budget);
        Ok(Self {
            staging: Staging::new(
                staging_budget,
                pinned_budget,
                LARGEST_CHUNK,
                pinning.clone(),
                streams.clone(),
            ),
            host: HostPool::new(pinning, for_tensors),
            streams,
            bytes_to_device: AtomicU64::new(0),
            bytes_to_host: AtomicU64::new(0),
            manager,
            threads,
            thread_pool: ThreadPool::new(has_cores_to_spare),
            stores: StoreChoice::new(),
            last_unpinned: Mutex::default(),
        })
    }

    /// How many chunks a transfer has on the link at once. More threads finish theirs less evenly, while
    /// fewer slots stay in the cache better.
    pub(super) fn window(&self) -> usize {
        self.threads.div_ceil(2).clamp(4, 8)
    }

    /// Whether a tensor of this size travels with others. A larger one repays a transfer of its own,
    /// and is more than one batch of an upload is sure to move.
    pub fn is_small(&self, size: u64) -> bool {
        (1..=self.staging.slot_size.min(SMALLEST_UPLOAD)).contains(&size)
    }

    pub fn staging_budget(&self) -> u64 {
        self.staging.budget
    }

    pub fn staging_reserved(&self) -> u64 {
        self.staging.reserved()
    }

    pub async fn trim(&self) {
        self.staging.trim();
        self.host.trim();
        if let Some(disposal) = &self.host.pinning.disposal {
            drop(outcome_of(&disposal.drop_soon(())).await);
        }
    }

    /// Runs a `transfer` of `len` bytes, and `meanwhile` on this thread, beside it if that repays a helper.
    pub fn beside<T: MaybeSend>(
        &self,
        len: u64,
        transfer: impl FnOnce() -> T + MaybeSend,
        meanwhile: impl FnOnce(),
    ) -> T {
        if self.threads > 1 && len >= SMALLEST_SHARE {
            return self.thread_pool.join(transfer, meanwhile);
        }
        let outcome = transfer();
        meanwhile();
        outcome
    }

    /// Waits between two batches. With nothing to wait for, other futures get a turn.
    pub async fn pause(&self, stall: Option<Stall>) {
        match stall {
            Some(Stall::Fence(fence)) if !self.streams.reached(fence) => {
                self.streams.wait(fence).await
            }
            _ => yield_now().await,
        }
    }

    /// Copies one batch between host memories, from `*done` on.
    pub fn copy_on_host(&self, input: Input<'_>, target: Target<'_>, done: &mut u64) -> Result<()> {
        // SAFETY: no two claims overlap.
        self.on_host(target.len(), done, |range| unsafe { target.fill(range, input) })
    }

    /// Has several threads `copy` one batch of `len` bytes, from `*done` on, each its own ranges.
    pub(super) fn on_host(
        &self,
        len: u64,
        done: &mut u64,
        copy: impl Fn(Range<u64>) -> Result<()> + MaybeSync,
    ) -> Result<()> {
        let batch = Batch::new(self, *done..len);
        let start = *done;
        self.streams.recorder.on_host("copy on the host", || {
            batch.run(|| std::iter::from_fn(|| batch.claim(batch.next_size())).try_for_each(&copy));
            *done = batch.position();
            batch.end().map(|_| *done - start)
        })
    }

    /// As `copy_on_host`, for all of `target`.
    pub async fn copy_all_on_host(
        &self,
        input: Input<'_>,
        target: Target<'_>,
        mut done: u64,
    ) -> Result<()> {
        loop {
            self.copy_on_host(input, target, &mut done)?;
            if done == target.len() {
                return Ok(());
            }
            self.pause(None).await;
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.streams.drain();
    }
}
