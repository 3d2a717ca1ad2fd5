//! Gets an operation's tensors onto the device.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::poll_once;
use smallvec::SmallVec;

use super::entry::Backup;
use super::pins::{Access, Pinned, Pins};
use super::placement::Obstacle;
use super::saving::Departure;
use super::table::{EntryId, Table};
use super::{Storage, Swap};
use crate::backend::signal::outcome_of;
use crate::error::{Error, ErrorKind, Result};
use crate::order::{Operation, StreamId, yield_now};
use crate::trace::Label;
use crate::transfer::{Link, Target, UploadProgress};

/// How long tensors that a task brought in wait for the request that wanted them, at first. Without
/// it, two requests could take turns evicting each other's.
const GRACE: Duration = Duration::from_millis(5);

fn needs(tensors: &[(&Storage, Access)]) -> SmallVec<[(EntryId, Access); 6]> {
    let with_bytes = tensors.iter().filter(|(storage, _)| storage.size > 0);
    let mut needs: SmallVec<[_; 6]> =
        with_bytes.map(|&(storage, access)| (storage.key.id, access)).collect();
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
        match self.acquire_at_once(tensors, stream) {
            Some(pins) => Ok(pins),
            // Boxed, since every future that holds this one is copied whole.
            None => {
                Box::pin(async {
                    // A tensor is promised only while one run has its only handle, so never again after this.
                    self.wait_until(|table| {
                        tensors.iter().all(|(storage, _)| !table[storage.key.id].promised)
                    })
                    .await;
                    self.acquire_promised(tensors, stream).await
                })
                .await
            }
        }
    }

    /// The usual case: nothing has to move, and nothing is amiss.
    fn acquire_at_once(
        self: &Arc<Self>,
        tensors: &[(&Storage, Access)],
        stream: StreamId,
    ) -> Option<Pins> {
        self.link.streams.check_alive().ok()?;
        let needs = needs(tensors);
        // An empty tensor can be promised too.
        let has_empty = tensors.iter().any(|(storage, _)| storage.size == 0);
        let items = (!has_empty).then(|| self.lock().pin_at_once(&needs, stream))??;
        let mut pins = Pins::new(self, items);
        pins.is_use = true;
        Some(pins)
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
            let items =
                self.find_room(|table, victims| table.try_pin(&needs, stream, victims)).await?;
            if let Some(mut pins) = self.fill_or_hand_over(Pins::new(self, items), grace).await? {
                pins.is_use = true;
                return Ok(pins);
            }
            // If they are gone again by the next attempt, this executor is slow to wake.
            grace = grace.saturating_mul(2);
        }
    }

    /// Refuses what `acquire` would refuse at once.
    pub fn check_acquirable(self: &Arc<Self>, tensors: &[(&Storage, Access)]) -> Result<()> {
        let (needs, table) = (needs(tensors), self.lock());
        needs.iter().try_for_each(|&(id, _)| table[id].check())?;
        table.check_possible(&needs)
    }

    /// As `persist`, for an attempt that any eviction helps.
    pub(super) async fn find_room<T>(
        self: &Arc<Self>,
        mut attempt: impl FnMut(&mut Table, &mut Vec<Departure>) -> Result<Result<T, Obstacle>>,
    ) -> Result<T> {
        loop {
            // Errors of the device's own have its figures.
            let is_from_saving = |error: &Error| {
                error.shortage().is_none()
                    && matches!(
                        error.kind(),
                        ErrorKind::FullNow
                            | ErrorKind::NeverFits
                            | ErrorKind::OutOfMemory
                            | ErrorKind::Io
                    )
            };
            match self.persist(&mut attempt).await {
                Err(error) if is_from_saving(&error) && self.lock().evict_one_saved() => {}
                outcome => return outcome,
            }
        }
    }

    /// Makes an attempt under the lock until it succeeds or fails. In between, this runs the
    /// evictions that it began, or else waits for its obstacle.
    pub(super) async fn persist<T>(
        self: &Arc<Self>,
        mut attempt: impl FnMut(&mut Table, &mut Vec<Departure>) -> Result<Result<T, Obstacle>>,
    ) -> Result<T> {
        loop {
            let mut victims = Vec::new();
            let outcome = attempt(&mut self.lock(), &mut victims);
            let evictions: Vec<_> =
                victims.into_iter().map(|victim| self.start_departure(victim)).collect();
            let obstacle = match outcome? {
                Ok(made) => return Ok(made),
                Err(obstacle) => obstacle,
            };
            match obstacle {
                _ if !evictions.is_empty() => {
                    for eviction in evictions {
                        eviction
                            .await
                            .map_err(|error| error.context("could not evict a tensor"))?;
                    }
                }
                Obstacle::Pins(epoch) => self.wait_until(|table| table.epoch != epoch).await,
                Obstacle::Fence(fence) => self.link.streams.wait(fence).await,
                Obstacle::Verdict(verdict) => drop(outcome_of(&verdict).await),
                Obstacle::Spared => yield_now().await,
            }
        }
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

    /// Fills a block that the plan has taken. If that fails, the tensor's next use tries again.
    pub(super) fn start_arrival(self: &Arc<Self>, pinned: Pinned) {
        let pins = Pins::new(self, vec![pinned]);
        self.tasks.spawn(async move { fill_all(pins).await.map(drop) });
    }

    /// Keeps the plan from making the same move again and again.
    pub(super) fn halt_plan(self: &Arc<Self>, cause: &Error) {
        log::debug!("a move failed: {cause}");
        self.lock().planning.may_move = false;
    }
}

pub(super) async fn fill_all(mut pins: Pins) -> Result<Pins> {
    let swap = &pins.swap;
    for item in &mut pins.items {
        let filled = match item.fill.take() {
            Some(Backup::Zeros) => fill_with_zeros(&swap.link, item),
            Some(backup) => fill_from(swap, item, backup).await,
            None => Ok(()),
        };
        filled.inspect_err(|error| swap.halt_plan(error))?;
    }
    Ok(pins)
}

fn fill_with_zeros(link: &Link, item: &mut Pinned) -> Result<()> {
    let operation =
        Operation { after: item.uses.clone(), ..Operation::new(Label::copy("zero", item.size)) };
    // SAFETY: the block is pinned and arriving, so this is its only user, after its earlier ones.
    let work =
        link.streams.submit(link.streams.compute, operation, |s| unsafe { s.zero(&item.padded()) });
    item.uses.add(work.fence());
    work.check()?;
    item.record_fill(Some(work), None);
    Ok(())
}

async fn fill_from(swap: &Arc<Swap>, item: &mut Pinned, backup: Backup) -> Result<()> {
    let link = &swap.link;
    let unspilled = match item.access {
        Access::Read => unspill(swap, &backup, item.size).await?,
        _ => None,
    };
    let (input, mut progress) =
        (unspilled.as_ref().unwrap_or(&backup).input(), UploadProgress::default());
    loop {
        let batch = link.upload(input, &item.block, item.size, &item.uses, &mut progress);
        item.uses.merge(&progress.writes);
        batch?;
        if progress.done == item.size {
            break;
        }
        link.pause(progress.stall).await;
    }
    // An update drops the backup, so this must be known to have worked.
    if let Some(written) = progress.written.as_ref().filter(|_| item.access == Access::Update) {
        link.streams.finish(written).await?;
    }
    item.record_fill(progress.written, unspilled);
    Ok(())
}

/// A host copy of a tensor that is only on the disk, if the host has room to spare.
async fn unspill(swap: &Arc<Swap>, backup: &Backup, size: u64) -> Result<Option<Backup>> {
    let is_spilled = matches!(backup, Backup::Spilled(_));
    let Some(host) = is_spilled.then(|| swap.try_allocate_host(size).ok()?).flatten() else {
        return Ok(None);
    };
    // SAFETY: the block is new, and not shared yet.
    swap.link.copy_all_on_host(backup.input(), Target::new(unsafe { host.bytes_mut() }), 0).await?;
    Ok(Some(Backup::Raw(host)))
}
