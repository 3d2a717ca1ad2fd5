//! Where each tensor lives, and what leaves the device next.
//!
//! An operation [acquires](Swap::acquire) its tensors, queues its work, and releases them within
//! one poll. Only background tasks keep a tensor pinned across a wait. So whatever stands in a
//! request's way ends without the user, except the user's own leases.

mod across;
mod batches;
mod budgets;
mod checksum;
mod copy;
mod entry;
mod fixed;
mod forecast;
mod hints;
mod host_tier;
mod loans;
mod motion;
mod packing;
mod pins;
mod placement;
mod planning;
mod prefetch;
mod promise;
mod refusal;
mod saving;
mod storage;
mod table;
mod writing;

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;

use parking_lot::{Mutex, MutexGuard};
use web_time::Instant;

pub(crate) use batches::{Batched, Incoming};
use budgets::HostLimit;
pub(crate) use loans::Lent;
pub use packing::Pack;
pub(crate) use pins::{Access, Held, Pins};
pub(crate) use promise::Promise;
pub(crate) use storage::Storage;
use table::{Deferred, Table};

use crate::backend::{Capabilities, is_in_user_code, wake};
use crate::error::Result;
use crate::memory::{DevicePool, SpillFile, Stats};
use crate::order::{Tasks, Turns};
use crate::portable::MaybeSend;
use crate::trace::{Levels, Record};
use crate::transfer::Link;

#[derive(Clone, Debug, Default)]
pub(crate) struct SwapOptions {
    pub host_budget: Option<u64>,
    pub spill_dir: Option<PathBuf>,
    pub pack: Pack,
    pub no_prefetch: bool,
}

/// What the options come to on one device.
#[derive(Clone, Copy)]
struct Policy {
    pack: Pack,
    prefetch: bool,
    spills: bool,
}

pub(crate) struct Swap {
    // First, because dropping it waits until the device has left the table's memory.
    pub link: Link,
    pub tasks: Tasks,
    pub capabilities: Capabilities,
    pub budget_turns: Turns,
    pub host_budget_turns: Turns,
    pub sleep_turns: Turns,
    /// Departures that find the host full go on a few at a time, since each may need a buffer.
    seeking: async_lock::Semaphore,
    /// Orders devices, in the same way in each run.
    serial: u64,
    policy: Policy,
    spill: Option<Arc<SpillFile>>,
    host_limit: Mutex<HostLimit>,
    table: Mutex<Table>,
}

impl Swap {
    pub fn new(
        link: Link,
        pool: DevicePool,
        tasks: Tasks,
        capabilities: Capabilities,
        options: &SwapOptions,
    ) -> Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let spill = options.spill_dir.as_deref().map(SpillFile::create).transpose()?;
        let policy = Policy {
            pack: options.pack.on(&capabilities),
            prefetch: !options.no_prefetch,
            spills: spill.is_some(),
        };
        link.host.set_budget(options.host_budget.unwrap_or(u64::MAX));
        let host_limit = Mutex::new(
            options.host_budget.map_or(HostLimit::Following(None), |_| HostLimit::Given),
        );
        let table = Mutex::new(Table::new(pool, link.streams.clone(), policy));
        Ok(Self {
            link,
            tasks,
            capabilities,
            budget_turns: Turns::default(),
            host_budget_turns: Turns::default(),
            sleep_turns: Turns::default(),
            seeking: async_lock::Semaphore::new(host_tier::MAX_SEEKERS),
            serial: OPENED.fetch_add(1, Ordering::Relaxed),
            policy,
            spill,
            host_limit,
            table,
        })
    }

    fn lock(self: &Arc<Self>) -> TableGuard<'_> {
        TableGuard(Some(self.table.lock()), self)
    }

    /// Runs the work of a destructor, as a task if the user's code may have been called under a lock.
    pub fn outside_user_code(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) + MaybeSend + 'static,
    ) {
        if !is_in_user_code() {
            return work(self);
        }
        let swap = self.clone();
        self.tasks.spawn(async move {
            work(&swap);
            Ok(())
        });
    }

    /// Waits until `holds` does, asking again after each release.
    async fn wait_until(self: &Arc<Self>, holds: impl Fn(&Table) -> bool) {
        poll_fn(|cx| {
            let mut table = self.lock();
            if holds(&table) {
                return Poll::Ready(());
            }
            if !table.waiters.iter().any(|known| known.will_wake(cx.waker())) {
                table.waiters.push(cx.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }

    /// Waits for queued work, and returns all free memory to the driver and the system.
    pub async fn trim(self: &Arc<Self>) {
        let streams = &self.link.streams;
        streams.wait_for_all().await;
        streams.retire_all();
        self.lock().pool.trim(streams);
        self.link.trim();
    }

    pub fn stats(self: &Arc<Self>) -> Stats {
        let (link, load) = (&self.link, |counter: &AtomicU64| counter.load(Ordering::Relaxed));
        link.streams.retire_all();
        self.follow_available_memory();
        let (host, staging, spill) =
            (link.host.usage(), link.staging_reserved(), self.spill.as_ref());
        let known = |budget: u64| Some(budget).filter(|&budget| budget != u64::MAX);
        let table = self.lock();
        Stats {
            budget: known(table.pool.budget()),
            effective_budget: known(table.pool.effective_budget()),
            requested: table.totals.requested,
            live: table.pool.live,
            leased: table.totals.leased,
            unified: table.pool.charged,
            reserved: table.pool.reserved() + table.pool.charged,
            peak_reserved: table.pool.peak_reserved,
            host_budget: known(host.budget),
            host_live: link.host.live(),
            host_pinned: host.pinned,
            host_ordinary: host.ordinary,
            peak_host: host.peak,
            spilled: self.spilled(),
            staging,
            pin_fallbacks: load(&link.host.pinning.fallbacks),
            bytes_to_device: load(&link.bytes_to_device),
            bytes_to_host: load(&link.bytes_to_host),
            bytes_to_disk: spill.map_or(0, |file| load(&file.bytes_written)),
            bytes_from_disk: spill.map_or(0, |file| load(&file.bytes_read)),
            evictions: table.evictions,
            prefetches: table.prefetches,
            ..Stats::default()
        }
    }

    fn spilled(&self) -> u64 {
        self.spill.as_ref().map_or(0, |file| file.live.load(Ordering::Relaxed))
    }

    fn trace_levels(&self, pool: &DevicePool) {
        let levels = Levels {
            device_live: pool.live + pool.charged,
            device_cached: pool.reserved() - pool.live,
            host: self.link.host.live(),
            disk: self.spilled(),
        };
        self.link.streams.recorder.add(Instant::now(), Record::Memory(levels));
    }
}

/// Does what the table has deferred, after unlocking it.
struct TableGuard<'a>(Option<MutexGuard<'a, Table>>, &'a Arc<Swap>);

impl Deref for TableGuard<'_> {
    type Target = Table;

    fn deref(&self) -> &Table {
        self.0.as_ref().expect("only `drop` unlocks")
    }
}

impl DerefMut for TableGuard<'_> {
    fn deref_mut(&mut self) -> &mut Table {
        self.0.as_mut().expect("only `drop` unlocks")
    }
}

impl Drop for TableGuard<'_> {
    fn drop(&mut self) {
        let swap = self.1;
        if swap.link.streams.recorder.is_on() {
            swap.trace_levels(&self.pool);
        }
        if self.deferred.is_empty() {
            return;
        }
        let Deferred { woken, garbage, retired, arrivals, departures } =
            std::mem::take(&mut self.deferred);
        let freeing = (!garbage.is_empty()).then(|| swap.link.streams.begin_freeing());
        self.0 = None;
        drop((garbage, freeing));
        retired.into_iter().for_each(|(fixed, uses)| swap.retire(fixed, uses));
        departures.into_iter().for_each(|departure| drop(swap.start_departure(departure)));
        arrivals.into_iter().for_each(|pinned| swap.start_arrival(pinned));
        woken.into_iter().for_each(wake);
    }
}
