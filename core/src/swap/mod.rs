//! Where each tensor lives, and what leaves the device next.
//!
//! An operation [acquires](Swap::acquire) its tensors, queues its work, and releases them within
//! one poll. Only background tasks keep a tensor pinned across a wait. So whatever stands in a
//! request's way ends without the user, except the user's own leases.

mod across;
mod checksum;
mod copy;
mod fixed;
mod motion;
mod pins;
mod placement;
mod promise;
mod storage;
mod table;

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;

use parking_lot::{Mutex, MutexGuard};

pub(crate) use pins::{Access, Held, Pins};
pub(crate) use promise::Promise;
pub(crate) use storage::Storage;
use table::Table;

use crate::backend::Capabilities;
use crate::memory::{DevicePool, Stats};
use crate::order::Tasks;
use crate::transfer::Link;

pub(crate) struct Swap {
    // First, because dropping it waits until the device has left the table's memory.
    pub link: Link,
    pub tasks: Tasks,
    pub capabilities: Capabilities,
    /// The largest tensor that can be on the device. Larger ones live on the host.
    pub largest_resident: u64,
    table: Mutex<Table>,
}

impl Swap {
    pub fn new(link: Link, pool: DevicePool, tasks: Tasks, capabilities: Capabilities) -> Self {
        let largest = pool.full_capacity().min(capabilities.max_allocation);
        let largest_resident = largest - largest % pool.rounded(1);
        let table = Mutex::new(Table::new(pool, link.streams.clone(), largest_resident));
        Self { link, tasks, capabilities, largest_resident, table }
    }

    fn lock(self: &Arc<Self>) -> TableGuard<'_> {
        TableGuard(Some(self.table.lock()), self)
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
        for tail in streams.tails() {
            streams.wait(tail).await;
        }
        self.lock().pool.trim(streams);
        self.link.trim();
    }

    pub fn stats(self: &Arc<Self>) -> Stats {
        let (link, host) = (&self.link, &self.link.host);
        link.streams.retire_all();
        let stats = Stats {
            host_live: host.live(),
            host_pinned: host.reserved_pinned(),
            host_ordinary: host.reserved_ordinary(),
            staging: link.staging_reserved(),
            pin_fallbacks: host.pinning.fallbacks.load(Ordering::Relaxed),
            bytes_to_device: link.bytes_to_device.load(Ordering::Relaxed),
            bytes_to_host: link.bytes_to_host.load(Ordering::Relaxed),
            ..Stats::default()
        };
        let table = self.lock();
        Stats {
            requested: table.totals.requested,
            live: table.pool.live,
            leased: table.totals.leased,
            unified: table.pool.charged,
            reserved: table.pool.reserved() + table.pool.charged,
            peak_reserved: table.pool.peak_reserved,
            evictions: table.evictions,
            ..stats
        }
    }
}

/// Wakes waiters and frees memory outside the pool after unlocking, since both can run foreign code.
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
        let (woken, garbage) = (std::mem::take(&mut self.woken), std::mem::take(&mut self.garbage));
        let retired = std::mem::take(&mut self.retired);
        self.0 = None;
        drop(garbage);
        retired.into_iter().for_each(|(fixed, uses)| self.1.retire(fixed, uses));
        woken.into_iter().for_each(std::task::Waker::wake);
    }
}
