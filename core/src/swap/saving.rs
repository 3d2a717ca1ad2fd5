//! Makes backups of tensors that are on the device, so that they can leave it.

use std::sync::Arc;

use web_time::Instant;

use super::Swap;
use super::entry::Backup;
use super::pins::{Pinned, Pins};
use super::table::{EntryId, Table};
use crate::error::Result;
use crate::memory::HostBlock;
use crate::order::Task;
use crate::pack::Scheme;
use crate::trace::Record;
use crate::transfer::{DownloadProgress, Link, Target, Unpacked};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Eviction,
    /// It has a backup already, and leaves whether or not a packed one replaces that.
    Repacking,
    /// It stays for now, and nobody waits for its backup.
    WriteBack,
    /// It stays, with a backup of any kind.
    Backup,
    /// It stays, with a raw copy on the host.
    HostCopy,
}

/// A tensor that is pinned for a backup to be made.
pub(super) struct Departure {
    pinned: Pinned,
    purpose: Purpose,
    /// How to pack it, if that is to be tried.
    scheme: Option<Scheme>,
}

impl Table {
    /// Takes an evictable tensor off the device: now, or once the departure has run.
    #[must_use]
    pub fn evict(&mut self, id: EntryId, reason: &'static str) -> Option<Departure> {
        let entry = &self[id];
        let purpose = match () {
            () if entry.needs_saving() => Some(Purpose::Eviction),
            () if self.policy.wants_repacking(entry) => Some(Purpose::Repacking),
            () => None,
        };
        log::trace!("evicting {}: {reason}", entry.describe());
        if self.streams.recorder.is_on() {
            let (tensor, bytes, is_copied) = (entry.describe(), entry.size, purpose.is_some());
            let record = Record::Eviction { tensor, bytes, reason, is_copied };
            self.streams.recorder.add(Instant::now(), record);
        }
        if purpose.is_none() {
            self.vacate(id);
        }
        purpose.map(|purpose| self.depart(id, purpose))
    }

    /// Evicts a tensor that needs no saving, in place of one that found no room elsewhere.
    pub fn evict_one_saved(&mut self) -> bool {
        let is_saved = |&id: &EntryId| !self[id].needs_saving() && !self.is_spared(id);
        let Some(id) = self.rankings().and_then(|rankings| rankings.device.all().find(is_saved))
        else {
            return false;
        };
        self.evictions += 1;
        let repacking = self.evict(id, "the host is full");
        self.deferred.departures.extend(repacking);
        true
    }

    /// Saves a tensor that will be evicted unchanged, so that its eviction need not wait.
    pub fn write_back(&mut self, id: EntryId) {
        if self[id].is_evictable() && self[id].needs_saving() {
            let departure = self.depart(id, Purpose::WriteBack);
            self.deferred.departures.push(departure);
        }
    }

    pub fn depart(&mut self, id: EntryId, purpose: Purpose) -> Departure {
        let scheme = self.policy.scheme_for(&self[id]).filter(|_| purpose != Purpose::HostCopy);
        let pinned = self.update(id, |entry| Pinned::for_saving(id, entry));
        Departure { pinned, purpose, scheme }
    }
}

impl Swap {
    /// Runs a departure as a task. Its block is given up only once the backup is known to be whole.
    /// A tensor whose last write failed has nothing to save, which is no fault of an evictor's.
    pub(super) fn start_departure(
        self: &Arc<Self>,
        departure: Departure,
    ) -> Task<Result<Option<Backup>>> {
        let Departure { pinned, purpose, scheme } = departure;
        let mut pins = Pins::new(self, vec![pinned]);
        self.tasks.spawn(async move {
            let item = &mut pins.items[0];
            let leaves = matches!(purpose, Purpose::Eviction | Purpose::Repacking);
            let saved = match pins.swap.save(item, purpose, scheme).await {
                Err(_) if purpose == Purpose::Repacking => None,
                Err(_) if leaves && item.written.as_ref().is_some_and(|w| w.check().is_err()) => {
                    return Ok(None);
                }
                saved => saved.inspect_err(|error| pins.swap.halt_plan(error))?,
            };
            item.record_save(saved.clone(), leaves, scheme.is_some());
            Ok(saved.filter(|_| matches!(purpose, Purpose::Backup | Purpose::HostCopy)))
        })
    }

    async fn save(
        self: &Arc<Self>,
        item: &mut Pinned,
        purpose: Purpose,
        scheme: Option<Scheme>,
    ) -> Result<Option<Backup>> {
        if let Some(written) = &item.written {
            self.link.streams.finish(written).await?;
        }
        if let Some(scheme) = scheme {
            let raw = item.block.part(0, item.size);
            if let Some(packed) = self.try_pack(Unpacked::OnDevice(&raw), scheme).await {
                return Ok(Some(packed));
            }
        }
        if purpose == Purpose::Repacking {
            return Ok(None);
        }
        let (no_room, _seeker) = match self.allocate_host_to_save(item.size).await? {
            Ok(host) => {
                return download_to_host(&self.link, item, &host)
                    .await
                    .map(|()| Some(Backup::Raw(host)));
            }
            Err(no_room) => no_room,
        };
        let file = self.spill.as_ref().filter(|_| purpose != Purpose::HostCopy).ok_or(no_room)?;
        let (mut spilled, mut piece) = (file.reserve(item.size)?, Vec::new());
        while spilled.next_piece() > 0 {
            piece.resize(spilled.next_piece(), 0);
            download(&self.link, item, spilled.written(), &mut piece).await?;
            self.append(&mut spilled, &piece).await?;
        }
        Ok(Some(Backup::Spilled(Arc::new(spilled))))
    }
}

/// `host` is new, and not shared yet.
async fn download_to_host(link: &Link, item: &mut Pinned, host: &Arc<HostBlock>) -> Result<()> {
    if host.pinned {
        let work = link.download_direct(&item.block, item.written.clone(), host);
        return link.streams.finish(&work).await;
    }
    // SAFETY: nobody else has the block.
    download(link, item, 0, unsafe { host.bytes_mut() }).await
}

async fn download(link: &Link, item: &mut Pinned, offset: u64, out: &mut [u8]) -> Result<()> {
    let (target, mut progress) = (Target::new(out), DownloadProgress::default());
    loop {
        let batch =
            link.download(&item.block, offset, item.written.as_ref(), target, &mut progress);
        item.uses.merge(&progress.reads);
        batch?;
        if progress.done() == target.len() {
            return Ok(());
        }
        link.pause(progress.stall).await;
    }
}
