//! Backups that an operation asks for, of buffers that stay where they are.

use std::sync::Arc;

use super::lock::{Mover, Saves};
use super::saving::finish_saves;
use super::storage::Storage;
use crate::error::Result;
use crate::memory::HostBlock;
use crate::order::Fences;
use crate::residency::{Backup, Buffer, Purpose};
use crate::transfer::Joined;

/// A batch's bookkeeping takes longer than its copy. With cores to spare, it leaves in parts of so
/// many tensors, so that one part's overlaps with the next one's.
const PART: usize = 128;

/// A backup, which is made if the storage has none that serves the purpose as well.
pub(crate) async fn backup(storage: &Storage, purpose: Purpose) -> Result<Backup> {
    let mover = &storage.mover;
    loop {
        let is_alive = mover.link.streams.check_alive().is_ok();
        let next = {
            let mut table = mover.lock();
            let buffer = &table[storage.key];
            if buffer.is_promised() || !buffer.is_still() {
                let change = buffer.change();
                Err(table.subscribe(change))
            } else {
                buffer.check()?;
                let can_download =
                    is_alive && buffer.is_on_device() && buffer.check_block().is_ok();
                let serves =
                    |it: &Backup| it.is_plain() || purpose != Purpose::HostCopy || !can_download;
                if let Some(backup) = buffer.backup().filter(serves) {
                    return Ok(backup);
                }
                table.depart(storage.key, purpose);
                Ok(table.unlock().pop().expect("a departure is saved"))
            }
        };
        match next {
            Ok(save) => return Ok(save.await?.expect("a buffer that stays returns its backup")),
            Err(waiting) => waiting.end(mover).await,
        }
    }
}

/// Gives raw host copies to those of the tensors that are small and on the device, a batch at a time,
/// and returns each one's for the user to share. Whatever this leaves out can still go by itself.
pub(crate) async fn host_copies(
    mover: &Arc<Mover>,
    mut tensors: &[&Storage],
) -> Vec<Option<Arc<HostBlock>>> {
    let mut hosts = Vec::with_capacity(tensors.len());
    let raw_copy = |buffer: &Buffer| match buffer.host_copy() {
        Some(Backup::Raw(host)) if !buffer.is_promised() && buffer.is_still() => Some(host.clone()),
        _ => None,
    };
    while !tensors.is_empty() {
        let batch;
        (batch, tensors) = tensors.split_at(Joined::count(tensors.iter().map(|it| it.size)));
        // It holds none of them meanwhile, so that one slow kernel does not keep the others in place.
        let streams = &mover.link.streams;
        let mut writes = Fences::default();
        if !streams.is_single() {
            let table = mover.lock();
            let last_writes = batch.iter().filter_map(|storage| table[storage.key].last_write());
            last_writes.for_each(|work| writes.add(work.fence()));
        }
        while let Some(fence) = streams.first_pending(&writes) {
            streams.wait(fence).await;
        }
        let mut saves = Saves::new();
        let can_overlap = !streams.is_single() && mover.link.threads > 2;
        for part in batch.chunks(if can_overlap { PART } else { batch.len() }) {
            let mut table = mover.lock();
            for storage in part.iter().filter(|storage| mover.link.is_small(storage.size)) {
                let buffer = &table[storage.key];
                let is_ready = buffer.is_on_device() && buffer.is_still() && !buffer.is_promised();
                let is_sound = buffer.is_valid() && buffer.check_block().is_ok();
                if is_ready && is_sound && !buffer.is_fixed() && raw_copy(buffer).is_none() {
                    table.depart(storage.key, Purpose::HostCopy);
                }
            }
            saves.extend(table.unlock());
        }
        if let Err(error) = finish_saves(saves).await {
            log::debug!("{} tensors go one by one: {error}", batch.len());
        }
        let mut table = mover.lock();
        for storage in batch {
            let host = raw_copy(&table[storage.key]);
            if host.is_some() && !table[storage.key].stays_raw() {
                table.update(storage.key, |buffer, _| buffer.keep_raw());
            }
            hosts.push(host);
        }
    }
    hosts
}
