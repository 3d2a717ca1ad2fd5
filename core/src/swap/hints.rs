//! Moves that the user asks for. They name tensors by key, so they keep none alive or shared.

use std::sync::Arc;

use super::entry::{Keep, Motion};
use super::motion::fill_all;
use super::pins::{Access, Pins};
use super::placement::Obstacle;
use super::table::{Key, Table};
use super::{Storage, Swap};
use crate::error::Result;
use crate::order::Work;

impl Swap {
    /// Brings a tensor onto the device, and waits until it is there. This must run as a task.
    pub async fn prefetch(self: &Arc<Self>, key: Key) -> Result<()> {
        match self.queue_prefetch(key).await? {
            Some(arrival) => self.link.streams.finish(&arrival).await,
            None => Ok(()),
        }
    }

    async fn queue_prefetch(self: &Arc<Self>, key: Key) -> Result<Option<Work>> {
        self.link.streams.check_alive()?;
        let (needs, upload) = ([(key.id, Access::Read)], self.link.streams.upload);
        let pinning = self.find_room(|table, victims| match table.get(key) {
            Some(entry) if entry.sent_away => Ok(Ok(None)),
            Some(entry) if entry.motion != Motion::Still || entry.swapped_out => {
                Ok(Err(Obstacle::Pins(table.epoch)))
            }
            // One that is there already is not pinned, since its owner may be writing it.
            Some(entry) if entry.resident.is_none() && entry.size > 0 && !entry.blank => {
                Ok(table.try_pin(&needs, upload, victims)?.map(Some))
            }
            _ => Ok(Ok(None)),
        });
        if let Some(items) = pinning.await? {
            return Ok(fill_all(Pins::new(self, items)).await?.items[0].written.clone());
        }
        let table = self.lock();
        Ok(table
            .get(key)
            .filter(|entry| entry.has_backup())
            .and_then(|entry| entry.last_write().cloned()))
    }

    /// Takes those of the tensors off the device that are still sent away, and that no lease holds.
    pub async fn evict(self: &Arc<Self>, mut keys: Vec<Key>, reason: &'static str) -> Result<()> {
        self.persist(|table, victims| {
            let live = table.pool.live;
            keys.retain(|&key| {
                let can_leave = table.get(key).is_some_and(|entry| {
                    entry.sent_away
                        && entry.resident.is_some()
                        && !entry.is_leased()
                        && !entry.is_fixed()
                });
                let is_pinned = can_leave && table[key.id].pins > 0;
                if can_leave && !is_pinned {
                    victims.extend(table.evict(key.id, reason));
                }
                is_pinned
            });
            if table.pool.live < live {
                table.announce_release();
            }
            Ok(if keys.is_empty() && victims.is_empty() {
                Ok(())
            } else {
                Err(Obstacle::Pins(table.epoch))
            })
        })
        .await
    }

    pub async fn sleep(self: &Arc<Self>) -> Result<()> {
        self.promises_settled().await;
        let keys = self.lock().fall_asleep();
        let evicted = self.evict(keys, "sleep").await;
        self.trim().await;
        evicted
    }

    /// This must run as a task.
    pub async fn wake(self: &Arc<Self>) -> Result<()> {
        let (sleepers, mut arrivals) = (std::mem::take(&mut self.lock().sleepers), Vec::new());
        for (index, &key) in sleepers.iter().enumerate() {
            if self.lock().rouse(key) {
                let queued = self.queue_prefetch(key).await;
                arrivals.extend(
                    queued.inspect_err(|_| self.lock().sleepers.extend(&sleepers[index..]))?,
                );
            }
        }
        for arrival in arrivals {
            self.link.streams.finish(&arrival).await?;
        }
        Ok(())
    }

    pub fn declare_order(self: &Arc<Self>, order: &[&Storage]) {
        let ids: Vec<_> =
            order.iter().filter(|storage| storage.size > 0).map(|storage| storage.key.id).collect();
        let mut table = self.lock();
        table.declare_order(&ids);
        table.follow_plan();
    }
}

impl Table {
    /// The tensors that have to leave.
    fn fall_asleep(&mut self) -> Vec<Key> {
        self.planning.may_move = false;
        let resident =
            self.iter().filter(|(_, entry)| entry.resident.is_some() && !entry.is_fixed());
        let keys: Vec<_> =
            resident.filter(|(_, entry)| entry.leases == 0).map(|(id, _)| self.key(id)).collect();
        for key in &keys {
            self.update(key.id, |entry| {
                entry.keep = if entry.keep == Keep::No { Keep::No } else { Keep::Suspended };
                entry.sent_away = true;
            });
        }
        // Those that are to be kept come back first.
        let mut sleepers = std::mem::take(&mut self.sleepers);
        sleepers.retain(|&key| self.get(key).is_some_and(|entry| entry.resident.is_none()));
        sleepers.extend(&keys);
        sleepers.sort_by_key(|key| self[key.id].keep == Keep::No);
        self.sleepers = sleepers;
        keys
    }

    /// Says whether to bring a sleeper back. Only one that is to be kept may evict others.
    fn rouse(&mut self, key: Key) -> bool {
        let Some(entry) = self.get(key) else { return false };
        let is_wanted =
            entry.keep != Keep::No || self.pool.rounded(entry.size) <= self.pool.free_bytes();
        self.update(key.id, |entry| {
            entry.sent_away = false;
            if entry.keep == Keep::Suspended && entry.resident.is_some() {
                entry.keep = Keep::Yes;
            }
        });
        is_wanted
    }
}

impl Storage {
    /// Notes a hint as it is given, so that of two whose tasks race, the later one holds.
    pub fn send_away(&self, away: bool) {
        self.swap.lock().update(self.key.id, |entry| entry.sent_away = away);
    }

    pub async fn keep_resident(&self) -> Result<()> {
        let mut pins =
            self.swap.acquire(&[(self, Access::Read)], self.swap.link.streams.upload).await?;
        pins.is_use = false;
        self.swap
            .lock()
            .update(self.key.id, |entry| (entry.keep, entry.swapped_out) = (Keep::Yes, false));
        Ok(())
    }

    pub fn allow_eviction(&self) {
        let mut table = self.swap.lock();
        table.update(self.key.id, |entry| entry.keep = Keep::No);
        table.announce_release();
    }

    pub fn set_name(&self, name: Arc<str>) {
        self.swap.lock().update(self.key.id, |entry| entry.name = Some(name));
    }
}
