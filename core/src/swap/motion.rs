//! Moves tensors in and out, so that an operation finds its own on the device.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{poll_once, yield_now};
use smallvec::{SmallVec, smallvec};

use super::pins::{Access, Fill, Pinned, Pins};
use super::placement::Obstacle;
use super::table::{Entry, EntryId, Motion};
use super::{Storage, Swap};
use crate::error::Result;
use crate::memory::HostBlock;
use crate::order::{Operation, StreamId, Task};
use crate::transfer::{DownloadProgress, Input, Link, Target, UploadProgress};

/// How long tensors that a task brought in wait for the request that wanted them, at first. Without
/// it, two requests could take turns evicting each other's.
const GRACE: Duration = Duration::from_millis(5);

fn needs(tensors: &[(&Storage, Access)]) -> SmallVec<[(EntryId, Access); 6]> {
    let with_bytes = tensors.iter().filter(|(storage, _)| storage.size > 0);
    let mut needs: SmallVec<[_; 6]> =
        with_bytes.map(|&(storage, access)| (storage.id, access)).collect();
    needs.sort_unstable();
    needs.dedup_by_key(|(id, _)| *id);
    needs
}

impl Swap {
    /// Gets all of the tensors onto the device and holds them there, for work on `stream`.
    /// Unless the caller is a task, it must drop the pins before it waits for anything.
    pub async fn acquire(
        self: &Arc<Self>,
        tensors: &[(&Storage, Access)],
        stream: StreamId,
    ) -> Result<Pins> {
        // A tensor is promised only while one run has its only handle, so never again after this.
        self.wait_until(|table| tensors.iter().all(|(storage, _)| !table[storage.id].promised))
            .await;
        self.acquire_promised(tensors, stream).await
    }

    /// The same, for the computation that has promised them.
    pub async fn acquire_promised(
        self: &Arc<Self>,
        tensors: &[(&Storage, Access)],
        stream: StreamId,
    ) -> Result<Pins> {
        let (needs, mut grace) = (needs(tensors), GRACE);
        loop {
            self.link.streams.check_alive()?;
            let mut victims = Vec::new();
            let attempt = self.lock().try_pin(&needs, stream, &mut victims);
            let evictions = self.start_evictions(victims);
            match attempt? {
                Ok(items) => match self.fill_or_hand_over(Pins::new(self, items), grace).await? {
                    Some(pins) => return Ok(pins),
                    // If they are gone again by the next attempt, this executor is slow to wake.
                    None => grace = grace.saturating_mul(2),
                },
                Err(obstacle) => self.overcome(obstacle, evictions).await?,
            }
        }
    }

    /// Refuses what `acquire` would refuse at once.
    pub fn check_acquirable(self: &Arc<Self>, tensors: &[(&Storage, Access)]) -> Result<()> {
        let (needs, table) = (needs(tensors), self.lock());
        needs.iter().try_for_each(|&(id, _)| table[id].check())?;
        table.check_possible(&needs)
    }

    pub(super) fn start_evictions(self: &Arc<Self>, victims: Vec<Pinned>) -> Vec<Task<Result<()>>> {
        victims
            .into_iter()
            .map(|victim| self.tasks.spawn(evict(Pins::new(self, smallvec![victim]))))
            .collect()
    }

    pub(super) async fn overcome(
        self: &Arc<Self>,
        obstacle: Obstacle,
        evictions: Vec<Task<Result<()>>>,
    ) -> Result<()> {
        match obstacle {
            _ if !evictions.is_empty() => {
                for eviction in evictions {
                    eviction.await.map_err(|error| error.context("could not evict a tensor"))?;
                }
            }
            Obstacle::Pins(epoch) => self.wait_until(|table| table.epoch != epoch).await,
            Obstacle::Fence(fence) => self.link.streams.wait(fence).await,
            Obstacle::Spared => yield_now().await,
        }
        Ok(())
    }

    /// Fills the blocks. If that has to wait, a task takes the pins over, since the caller may
    /// never be polled again. The caller then asks anew.
    async fn fill_or_hand_over(&self, pins: Pins, grace: Duration) -> Result<Option<Pins>> {
        if pins.items.iter().all(|item| item.fill.is_none()) {
            return Ok(Some(pins));
        }
        let mut filling = Box::pin(fill_all(pins));
        if let Some(filled) = poll_once(&mut filling).await {
            return filled.map(Some);
        }
        self.tasks
            .spawn(async move { filling.await.map(|pins| pins.release_with_grace(grace)) })
            .await?;
        Ok(None)
    }
}

async fn fill_all(mut pins: Pins) -> Result<Pins> {
    let link = &pins.swap.link;
    for item in &mut pins.items {
        match item.fill.take() {
            Some(Fill::Zeros) => fill_with_zeros(link, item)?,
            Some(Fill::From(host)) => fill_from(link, item, &host).await?,
            None => {}
        }
    }
    Ok(pins)
}

fn fill_with_zeros(link: &Link, item: &mut Pinned) -> Result<()> {
    let operation = Operation { after: item.uses.clone(), ..Operation::default() };
    // SAFETY: the block is pinned and arriving, so this is its only user, after its earlier ones.
    let work =
        link.streams.submit(link.streams.compute, operation, |s| unsafe { s.zero(&item.padded()) });
    item.uses.add(work.fence());
    work.check()?;
    item.record_fill(Some(work));
    Ok(())
}

async fn fill_from(link: &Link, item: &mut Pinned, host: &Arc<HostBlock>) -> Result<()> {
    let mut progress = UploadProgress::default();
    loop {
        let batch =
            link.upload(Input::block(host), &item.block, item.size, &item.uses, &mut progress);
        item.uses.merge(&progress.writes);
        batch?;
        if progress.done == item.size {
            // An update drops the host copy, so this must be known to have worked.
            if let Some(written) =
                progress.written.as_ref().filter(|_| item.access == Access::Update)
            {
                link.streams.finish(written).await?;
            }
            item.record_fill(progress.written);
            return Ok(());
        }
        link.pause(progress.stall).await;
    }
}

/// A victim whose last write failed has nothing to save, which is no fault of the evictor's.
async fn evict(pins: Pins) -> Result<()> {
    let written = pins.items[0].written.clone();
    let saved = save(pins, true).await.map(drop);
    if written.is_some_and(|written| written.check().is_err()) { Ok(()) } else { saved }
}

/// Copies a leaving tensor to the host. Its block is given up only once the copy is known to be whole.
async fn save(mut pins: Pins, evicted: bool) -> Result<Arc<HostBlock>> {
    let (link, item) = (&pins.swap.link, &mut pins.items[0]);
    let host = link.host.allocate(item.size)?;
    if let Some(written) = &item.written {
        link.streams.finish(written).await?;
    }
    if host.pinned {
        let work = link.download_direct(&item.block, item.written.clone(), &host);
        link.streams.finish(&work).await?;
    } else {
        // SAFETY: the block is new, and not shared yet.
        let target = Target::new(unsafe { host.bytes_mut() });
        let mut progress = DownloadProgress::default();
        loop {
            let batch = link.download(&item.block, 0, item.written.as_ref(), target, &mut progress);
            item.uses.merge(&progress.reads);
            batch?;
            if progress.done() == item.size {
                break;
            }
            link.pause(progress.stall).await;
        }
    }
    item.record_save(host.clone(), evicted);
    Ok(host)
}

impl Storage {
    /// Returns a host copy, and gives up the block unless it is leased.
    pub async fn swap_out(&self) -> Result<Arc<HostBlock>> {
        let host = self.to_host().await?;
        let mut table = self.swap.lock();
        table.update(self.id, Entry::give_up_block);
        table.announce_release();
        Ok(host)
    }

    /// Returns a host copy, which the tensor keeps too.
    pub async fn to_host(&self) -> Result<Arc<HostBlock>> {
        enum Step {
            Wait(u64),
            Save(Pinned),
            Zero,
        }
        let swap = &self.swap;
        self.promise_settled().await;
        loop {
            let step = {
                let mut table = swap.lock();
                let entry = &table[self.id];
                entry.check()?;
                if entry.motion != Motion::Still {
                    Step::Wait(table.epoch)
                } else if let Some(host) = entry.host.clone() {
                    return Ok(host);
                } else if entry.blank {
                    Step::Zero
                } else {
                    Step::Save(table.update(self.id, |entry| Pinned::for_saving(self.id, entry)))
                }
            };
            match step {
                Step::Wait(epoch) => swap.wait_until(|table| table.epoch != epoch).await,
                Step::Save(item) => {
                    return swap.tasks.spawn(save(Pins::new(swap, smallvec![item]), false)).await;
                }
                Step::Zero if self.size == 0 => return swap.link.host.allocate(0),
                Step::Zero => {
                    drop(swap.acquire(&[(self, Access::Read)], swap.link.streams.compute).await?)
                }
            }
        }
    }

    /// Waits until the value is on the device.
    pub async fn swap_in(&self) -> Result<()> {
        let streams = &self.swap.link.streams;
        let pins = self.swap.acquire(&[(self, Access::Read)], streams.upload).await?;
        let written = pins.items.first().and_then(|item| item.written.clone());
        drop(pins);
        match written {
            Some(written) => streams.finish(&written).await,
            None => Ok(()),
        }
    }
}
