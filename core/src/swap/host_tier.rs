//! Finds room on the host, by dropping copies that the device has too and by spilling to the disk.

use std::sync::Arc;

use async_lock::SemaphoreGuard;

use super::Swap;
use super::entry::{Backup, Entry};
use super::forecast::{Outlook, Role};
use super::table::{Key, Table};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{HostBlock, SpillFile, Spilled};
use crate::order::yield_now;
use crate::transfer::{Input, Target};
use crate::units::ByteSize;

pub(super) const MAX_SEEKERS: usize = 4;
/// With other threads always at work, the host counts as full after this many looks.
const MAX_LOOKS: u32 = 64;

/// One step towards more room on the host.
enum Relief {
    Freed,
    Spill(Key, Backup, u64),
    /// Others' moves have to end. This and the next hold the table's epoch.
    Wait(u64),
    Nothing(u64),
}

impl Table {
    fn relieve_host(&mut self, for_seeker: bool) -> Relief {
        self.start_ranking();
        let ranking = &self.rankings().expect("ranking has started").host;
        let outlook = self.outlook().map(|outlook| Outlook { frontier: outlook.cursor, ..outlook });
        let mut candidates =
            ranking.victim(outlook, false).map(|(id, _)| id).into_iter().chain(ranking.all());
        let can_go = |entry: &Entry| {
            entry.host.as_ref().is_some_and(|host| !host.is_shared())
                && (self.policy.spills || self.has_sound_block(entry))
        };
        let Some(id) = candidates.find(|&id| can_go(&self[id])) else {
            // Departures that are looking for room themselves would wait for each other.
            let is_busy = self.spills > 0
                || self.totals.arriving > 0
                || self.totals.departures > if for_seeker { self.seekers } else { 0 };
            return if is_busy { Relief::Wait(self.epoch) } else { Relief::Nothing(self.epoch) };
        };
        drop(candidates);
        let entry = &self[id];
        // A streamed tensor leaves the device soon, and would only need its copy back.
        let leaves_soon = self.policy.spills && entry.rank.role == Role::Streamed;
        if entry.disk.is_some() || (self.has_sound_block(entry) && !leaves_soon) {
            let copy = self.update(id, |entry| entry.host.take());
            self.deferred.garbage.extend(copy);
            return Relief::Freed;
        }
        let (copy, size) = (entry.host.clone().expect("a candidate has a copy"), entry.size);
        self.update(id, |entry| entry.is_spilling = true);
        self.spills += 1;
        Relief::Spill(self.key(id), copy, size)
    }

    fn has_sound_block(&self, entry: &Entry) -> bool {
        entry.resident.is_some()
            && entry.last_write().is_none_or(|work| self.streams.query(work.fence()))
            && entry.check_block().is_ok()
            && self.streams.check_alive().is_ok()
    }
}

/// A spill that is under way. It replaces the host copy with what it has when it is dropped.
struct Spill {
    swap: Arc<Swap>,
    key: Key,
    copy: Option<Backup>,
    spilled: Option<Spilled>,
}

impl Drop for Spill {
    fn drop(&mut self) {
        let mut table = self.swap.lock();
        if let Some(entry) = table.get(self.key) {
            let block = self.copy.as_ref().and_then(Backup::host_block);
            let is_current = block.is_some_and(|block| entry.is_backed_by(block));
            if let Some(spilled) = self.spilled.take_if(|_| is_current) {
                table.store(self.key.id, Backup::Spilled(Arc::new(spilled)));
                // This holds the copy still, so nothing is freed under the lock.
                table.update(self.key.id, |entry| entry.host = None);
            }
            table.update(self.key.id, |entry| entry.is_spilling = false);
        }
        table.deferred.garbage.extend(self.copy.take());
        table.spills -= 1;
        table.announce_release();
    }
}

/// A departure that has found the host full.
pub(super) struct Seeker<'a> {
    swap: &'a Arc<Swap>,
    permit: Option<SemaphoreGuard<'a>>,
}

impl Drop for Seeker<'_> {
    fn drop(&mut self) {
        self.swap.lock().seekers -= 1;
    }
}

impl Swap {
    /// As `allocate_host`, for a departure. One that gets no block keeps its seeker while it goes on
    /// to the disk.
    pub(super) async fn allocate_host_to_save(
        self: &Arc<Self>,
        size: u64,
    ) -> Result<Result<Arc<HostBlock>, (Error, Seeker<'_>)>> {
        if let Ok(Some(block)) = self.try_allocate_host(size) {
            return Ok(Ok(block));
        }
        let mut seeker = {
            let mut table = self.lock();
            table.seekers += 1;
            table.announce_release();
            Seeker { swap: self, permit: None }
        };
        seeker.permit = Some(self.seeking.acquire().await);
        Ok(self.make_host_room(size, true).await?.map_err(|no_room| (no_room, seeker)))
    }

    /// A block that needs no other to leave the host.
    pub(super) fn try_allocate_host(self: &Arc<Self>, size: u64) -> Result<Option<Arc<HostBlock>>> {
        self.follow_available_memory();
        self.link.host.try_allocate(size)
    }

    /// A block of host memory, for which others may leave. The inner error says that there is no room.
    pub async fn allocate_host(self: &Arc<Self>, size: u64) -> Result<Result<Arc<HostBlock>>> {
        self.make_host_room(size, false).await
    }

    async fn make_host_room(
        self: &Arc<Self>,
        size: u64,
        for_seeker: bool,
    ) -> Result<Result<Arc<HostBlock>>> {
        let mut is_exhausted = false;
        loop {
            let refusal = match self.try_allocate_host(size) {
                Ok(Some(block)) => return Ok(Ok(block)),
                refused => refused.err(),
            };
            if is_exhausted || size > self.link.host.usage().budget {
                return Ok(Err(refusal.unwrap_or_else(|| self.host_is_full(size))));
            }
            is_exhausted = !self.relieve_host(for_seeker).await?;
        }
    }

    /// Takes one step towards more room. After `false`, there is no further one.
    pub(super) async fn relieve_host(self: &Arc<Self>, for_seeker: bool) -> Result<bool> {
        let streams = &self.link.streams;
        let (mut settled_at, mut looks) = (None, 0);
        loop {
            // Finished copies hold on to their host memory until they are retired.
            streams.retire_all();
            let relief = self.lock().relieve_host(for_seeker);
            match relief {
                Relief::Freed => {}
                Relief::Spill(key, copy, size) => {
                    let mut spill =
                        Spill { swap: self.clone(), key, copy: Some(copy.clone()), spilled: None };
                    let spilling = self.tasks.spawn(async move {
                        let (swap, copy) = (spill.swap.clone(), copy);
                        let file = swap.spill.as_ref().expect("the policy spills");
                        spill.spilled = Some(swap.write_to_disk(file, size, copy.input()).await?);
                        drop((copy, spill));
                        Ok(())
                    });
                    spilling.await?;
                }
                Relief::Wait(epoch) => self.wait_until(|table| table.epoch != epoch).await,
                Relief::Nothing(epoch) if settled_at == Some(epoch) || looks == MAX_LOOKS => {
                    return Ok(false);
                }
                Relief::Nothing(epoch) => {
                    streams.wait(streams.tail(streams.upload)).await;
                    streams.retire_all();
                    while streams.is_freeing() {
                        yield_now().await;
                    }
                    (settled_at, looks) = (Some(epoch), looks + 1);
                    continue;
                }
            }
            return Ok(true);
        }
    }

    pub(super) fn host_is_full(&self, size: u64) -> Error {
        let (budget, live) = (self.link.host.usage().budget, self.link.host.live());
        let (kind, cause) = match size > budget {
            true => (ErrorKind::NeverFits, "this can never fit the host's budget"),
            false => (ErrorKind::FullNow, "the host's budget is taken"),
        };
        let hint = if self.spill.is_some() {
            "host tensors cannot be spilled"
        } else {
            "no spill folder is set"
        };
        let [size, budget, live] = [size, budget, live].map(ByteSize);
        Error::new(kind, format!("{cause}, and {hint}: {size} requested of {budget} ({live} live)"))
    }

    pub(super) async fn write_to_disk(
        &self,
        file: &Arc<SpillFile>,
        size: u64,
        input: Input<'_>,
    ) -> Result<Spilled> {
        let (mut spilled, mut buffer) = (file.reserve(size)?, Vec::new());
        while spilled.next_piece() > 0 {
            let (rest, len) = (input.skip(spilled.written()), spilled.next_piece());
            if rest.in_memory().is_none() {
                buffer.resize(len, 0);
                self.link.copy_all_on_host(rest, Target::new(&mut buffer), 0).await?;
            }
            self.append(&mut spilled, &rest.in_memory().unwrap_or(&buffer)[..len]).await?;
        }
        Ok(spilled)
    }

    pub(super) async fn append(&self, spilled: &mut Spilled, piece: &[u8]) -> Result<()> {
        let append = || spilled.append(piece).map(|()| piece.len() as u64);
        self.link.streams.recorder.on_host("to disk", append)?;
        yield_now().await;
        Ok(())
    }
}
