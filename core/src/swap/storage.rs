//! A tensor's bytes, wherever they are, and reading them from the host.

use std::sync::Arc;

use super::entry::{Backup, Keep, Memory, Motion, Resident};
use super::placement::Obstacle;
use super::saving::Purpose;
use super::table::{Content, Key};
use super::{Access, Swap};
use crate::error::Result;
use crate::memory::HostBlock;
use crate::shape::Layout;
use crate::transfer::{DownloadProgress, Target};

/// The owner of an entry in the table. Callers have checked every range against `size`, and
/// one that writes has the only handle to the tensor.
pub(crate) struct Storage {
    pub swap: Arc<Swap>,
    pub size: u64,
    pub key: Key,
}

impl Storage {
    /// Storage that takes no memory until it is used.
    pub fn blank(swap: &Arc<Swap>, layout: &Layout) -> Self {
        Self { swap: swap.clone(), size: layout.size(), key: swap.lock().insert(layout) }
    }

    /// Blank storage on the device, if that has room now.
    pub fn with_free_block(swap: &Arc<Swap>, layout: &Layout) -> Option<Self> {
        let (size, streams) = (layout.size(), &swap.link.streams);
        streams.check_alive().ok()?;
        let mut table = swap.lock();
        let (block, uses) = table.take_free_block(size, streams.compute)?;
        let resident = Resident { memory: Memory::Pooled(block), uses, written: None };
        let key = table.insert(layout);
        table.house(key.id, resident, Content::Blank);
        Some(Self { swap: swap.clone(), size, key })
    }

    /// Storage that shares a host tensor's memory.
    pub fn from_host(swap: &Arc<Swap>, layout: &Layout, host: Arc<HostBlock>) -> Self {
        let storage = Self::blank(swap, layout);
        swap.lock().update(storage.key.id, |entry| {
            entry.stays_raw = true;
            entry.store(Backup::Raw(host))
        });
        storage
    }

    pub fn is_on_device(&self) -> bool {
        self.size == 0 || self.swap.lock()[self.key.id].resident.is_some()
    }

    pub fn can_be_on_device(&self) -> bool {
        let table = self.swap.lock();
        self.size <= table.pool.largest_block() || table[self.key.id].resident.is_some()
    }

    pub fn allocated_size(&self) -> u64 {
        let table = self.swap.lock();
        Some(table[self.key.id].block_size())
            .filter(|&size| size > 0)
            .unwrap_or(table.pool.rounded(self.size))
    }

    pub(super) fn backup(&self) -> Option<Backup> {
        self.swap.lock()[self.key.id].backup()
    }

    /// The backup, unless the device has the bytes and is the faster way to them.
    pub(super) fn backup_to_read(&self) -> Option<Backup> {
        let table = self.swap.lock();
        let entry = &table[self.key.id];
        entry.backup().filter(|backup| matches!(backup, Backup::Raw(_)) || entry.resident.is_none())
    }

    /// Waits for the last write, and says how it went.
    pub async fn ready(&self) -> Result<()> {
        self.promise_settled().await;
        let written = self.swap.lock()[self.key.id].last_write().cloned();
        if let Some(written) = written {
            self.swap.link.streams.wait(written.fence()).await;
        }
        self.swap.lock()[self.key.id].check()
    }

    /// Fills `target` from `offset` on. It needs no room in any tier.
    pub async fn read(&self, offset: u64, target: Target<'_>) -> Result<()> {
        let link = &self.swap.link;
        self.promise_settled().await;
        let mut progress = DownloadProgress::default();
        while progress.done() < target.len() {
            let (backup, done) = match self.backup_to_read() {
                Some(backup) => (backup, progress.done()),
                None => match self.read_batch(offset, target, &mut progress).await {
                    Ok(()) => continue,
                    // The device is lost, or the tensor was evicted just now and cannot come back.
                    Err(error) => (self.backup().ok_or(error)?, 0),
                },
            };
            drop(progress);
            return Box::pin(link.copy_all_on_host(backup.input().skip(offset), target, done))
                .await;
        }
        Ok(())
    }

    async fn read_batch<'a>(
        &'a self,
        offset: u64,
        target: Target<'_>,
        progress: &mut DownloadProgress<'a>,
    ) -> Result<()> {
        let link = &self.swap.link;
        let mut pins = self.swap.acquire(&[(self, Access::Read)], link.streams.download).await?;
        let item = &mut pins.items[0];
        let batch = link.download(&item.block, offset, item.written.as_ref(), target, progress);
        item.uses.merge(&progress.reads);
        drop(pins);
        batch?;
        if progress.done() < target.len() {
            link.pause(progress.stall).await;
        }
        Ok(())
    }

    /// Returns a host copy, and gives up the block unless it is leased.
    pub async fn swap_out(&self) -> Result<Arc<HostBlock>> {
        let host = self.to_host().await?;
        let mut table = self.swap.lock();
        table.update(self.key.id, |entry| {
            entry.give_up_block();
            entry.sent_away = true;
        });
        if table[self.key.id].blank && table[self.key.id].is_evictable() {
            table.vacate(self.key.id);
        }
        table.announce_release();
        Ok(host)
    }

    /// Returns a raw host copy, which the tensor keeps too.
    pub async fn to_host(&self) -> Result<Arc<HostBlock>> {
        let host = match self.saved(Purpose::HostCopy).await? {
            Backup::Raw(host) => host,
            other => {
                let host = self.swap.allocate_host(self.size).await??;
                // SAFETY: the block is new, and not shared yet.
                let target = Target::new(unsafe { host.bytes_mut() });
                self.swap.link.copy_all_on_host(other.input(), target, 0).await?;
                host
            }
        };
        let mut table = self.swap.lock();
        table.update(self.key.id, |entry| entry.stays_raw = true);
        if table[self.key.id].resident.is_none() || !table[self.key.id].blank {
            table.store(self.key.id, Backup::Raw(host.clone()));
        }
        Ok(host)
    }

    /// A backup, which is made if the tensor has none that serves the purpose as well.
    pub(super) async fn saved(&self, purpose: Purpose) -> Result<Backup> {
        self.promise_settled().await;
        let (id, is_alive) = (self.key.id, self.swap.link.streams.check_alive().is_ok());
        let found = self.swap.persist(|table, _| {
            let entry = &table[id];
            entry.check()?;
            if entry.motion != Motion::Still {
                return Ok(Err(Obstacle::Pins(table.epoch)));
            }
            let can_download = is_alive && entry.resident.is_some() && entry.check_block().is_ok();
            let serves = |backup: &Backup| {
                matches!(backup, Backup::Raw(_) | Backup::Zeros)
                    || purpose != Purpose::HostCopy
                    || !can_download
            };
            Ok(Ok(entry.backup().filter(serves).ok_or_else(|| table.depart(id, purpose))))
        });
        let saving = match found.await? {
            Ok(backup) => return Ok(backup),
            Err(departure) => self.swap.start_departure(departure),
        };
        Ok(saving.await?.expect("a tensor that stays returns its backup"))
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

impl Drop for Storage {
    fn drop(&mut self) {
        let id = self.key.id;
        self.swap.outside_user_code(move |swap| {
            let mut table = swap.lock();
            table.update(id, |entry| (entry.abandoned, entry.keep) = (true, Keep::No));
            table.announce_release();
        });
    }
}
