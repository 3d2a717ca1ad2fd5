//! Makes backups of buffers that are on the device, so that they can leave it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::holds::Holds;
use super::host::{Claimant, allocate_in_task, append, follow_available_memory};
use super::lock::{Mover, Saves};
use super::packing::{pays_to_pack, try_pack};
use crate::backend::{Piece, Span};
use crate::error::{Direction, Result};
use crate::memory::HostBlock;
use crate::order::{Operation, Task};
use crate::residency::{Backup, Hold, Purpose};
use crate::trace::Label;
use crate::transfer::{DownloadProgress, Joined, Link, Target, Unpacked};

/// Runs the departures as tasks, and the small ones among them together.
pub(super) fn start_saves(mover: &Arc<Mover>, mut holds: Vec<Hold>) -> Saves {
    let is_large = |hold: &mut Hold| hold.scheme.is_some() || !mover.link.is_small(hold.size);
    let mut saves: Saves = holds.extract_if(.., is_large).map(|it| start_save(mover, it)).collect();
    while holds.len() > 1 {
        let rest = holds.split_off(Joined::count(holds.iter().map(|hold| hold.size)));
        let batch = Holds::new(mover, std::mem::replace(&mut holds, rest));
        saves.push(mover.tasks.spawn(save_together(batch)));
    }
    saves.extend(holds.pop().map(|hold| start_save(mover, hold)));
    saves
}

/// Waits for all of them, and returns the first error.
pub(super) async fn finish_saves(saves: Saves) -> Result<()> {
    let mut outcome = Ok(());
    for save in saves {
        outcome = outcome.and(save.await.map(drop));
    }
    outcome
}

/// The block is given up only once the backup is known to be whole.
fn start_save(mover: &Arc<Mover>, hold: Hold) -> Task<Result<Option<Backup>>> {
    let purpose = hold.purpose();
    let mut holds = Holds::new(mover, vec![hold]);
    mover.tasks.spawn(async move {
        let hold = &mut holds.items[0];
        let saved = match save(&holds.mover, hold).await {
            Err(_) if purpose == Purpose::Repacking => None,
            // A buffer whose last write failed has nothing to save, which is no fault of an evictor's.
            Err(_) if purpose.leaves() && has_failed(hold) => None,
            saved => saved?,
        };
        let is_asked_for = matches!(purpose, Purpose::Backup | Purpose::HostCopy);
        let returned = saved.clone().filter(|_| is_asked_for);
        hold.record_save(saved, hold.scheme.is_some());
        Ok(returned)
    })
}

fn has_failed(hold: &Hold) -> bool {
    hold.written.as_ref().is_some_and(|written| written.check().is_err())
}

async fn save(mover: &Arc<Mover>, hold: &mut Hold) -> Result<Option<Backup>> {
    let link = &mover.link;
    if let Some(written) = &hold.written {
        link.streams.finish(written).await?;
    }
    let purpose = hold.purpose();
    let may_spill = !matches!(purpose, Purpose::HostCopy | Purpose::Repacking);
    let file = mover.spill.as_ref().filter(|_| may_spill);
    let claimant = file.map_or(Claimant::Departure, |_| Claimant::Spillable(hold.key));
    let is_repacking = purpose == Purpose::Repacking;
    hold.scheme.take_if(|_| !is_repacking && !pays_to_pack(mover));
    if let Some(scheme) = hold.scheme {
        let raw = Unpacked::OnDevice(&hold.block().part(0, hold.size));
        if let Some(packed) = try_pack(mover, raw, scheme, claimant, is_repacking).await {
            return Ok(Some(packed));
        }
    }
    if is_repacking {
        return Ok(None);
    }
    let file = match allocate_in_task(mover, hold.size, claimant).await? {
        Ok(host) => {
            download_to_host(link, hold, &host).await?;
            return Ok(Some(Backup::Raw(host)));
        }
        Err(no_room) => file.ok_or(no_room)?,
    };
    let _permit = mover.disk_writers.acquire().await;
    let mut spilled = file.reserve(hold.size)?;
    let mut piece = Vec::new();
    while spilled.next_piece() > 0 {
        piece.resize(spilled.next_piece(), 0);
        download(link, hold, spilled.written(), &mut piece).await?;
        append(mover, &mut spilled, &piece).await?;
    }
    Ok(Some(Backup::Spilled(Arc::new(spilled))))
}

/// `host` is new, and not shared yet.
async fn download_to_host(link: &Link, hold: &mut Hold, host: &Arc<HostBlock>) -> Result<()> {
    if host.pinned {
        let work = link.download_direct(hold.block(), hold.written.clone(), host);
        return link.streams.finish(&work).await;
    }
    // SAFETY: nobody else has the block.
    download(link, hold, 0, unsafe { host.bytes_mut() }).await
}

async fn download(link: &Link, hold: &mut Hold, offset: u64, out: &mut [u8]) -> Result<()> {
    let target = Target::new(out);
    let mut progress = DownloadProgress::default();
    loop {
        let batch =
            link.download(hold.block(), offset, hold.written.as_ref(), target, &mut progress);
        hold.uses.merge(&progress.reads);
        batch?;
        if progress.done() == target.len() {
            return Ok(());
        }
        link.pause(progress.stall).await;
    }
}

/// One transfer saves those for which the host has room that the device can write. The others go
/// one by one.
async fn save_together(mut holds: Holds) -> Result<Option<Backup>> {
    let mover = holds.mover.clone();
    let streams = &mover.link.streams;
    // The host does the waiting. On the download stream, it would hold up every other download.
    // A write that fails there fails the batch, which only copies for the user can make up for.
    let can_follow = |hold: &&Hold| streams.is_single() && hold.purpose() == Purpose::HostCopy;
    for written in
        holds.items.iter().filter(|it| !can_follow(it)).filter_map(|it| it.written.as_ref())
    {
        if !written.has_ended() {
            streams.wait(written.fence()).await;
        }
    }
    follow_available_memory(&mover);
    let mut hosts = Vec::with_capacity(holds.items.len());
    // A driver copies to ordinary memory inside the call, so that goes through staging.
    let is_writable = |host: &Arc<HostBlock>| host.pinned || streams.is_single();
    for hold in holds.items.iter().take_while(|hold| !has_failed(hold)) {
        let host = mover.link.host.try_allocate(hold.size).ok().flatten();
        let Some(host) = host.filter(is_writable) else { break };
        hosts.push(host);
    }
    let others = holds.items.drain(hosts.len()..).map(|hold| start_save(&mover, hold));
    let others = others.collect();
    let gathered = if hosts.is_empty() { Ok(()) } else { gather(holds, Arc::new(hosts)).await };
    gathered.and(finish_saves(others).await).map(|()| None)
}

async fn gather(mut holds: Holds, hosts: Arc<Vec<Arc<HostBlock>>>) -> Result<()> {
    let mover = holds.mover.clone();
    let streams = &mover.link.streams;
    let mut pieces = Vec::with_capacity(hosts.len());
    for (hold, host) in holds.items.iter().zip(&*hosts) {
        add_piece(&mut pieces, host.span(), hold.block(), hold.size);
    }
    let bytes = hosts.iter().map(|host| host.size).sum();
    mover.link.bytes_to_host.fetch_add(bytes, Ordering::Relaxed);
    let operation = Operation::copy(Direction::DeviceToHost, None, Label::copy("gather", bytes));
    // SAFETY: the blocks are held, and the operation keeps the hosts, which nobody reads yet.
    let work = holds.submit(streams.download, operation.keeping(&hosts), |stream| unsafe {
        stream.gather(&pieces)
    });
    let outcome = streams.finish(&work).await;
    for (hold, host) in holds.items.iter_mut().zip(&*hosts).filter(|_| outcome.is_ok()) {
        hold.record_save(Some(Backup::Raw(host.clone())), false);
    }
    drop(hosts);
    outcome
}

/// Adds a copy of `size` bytes and their padding, as part of the last where both sides go on from it.
fn add_piece(pieces: &mut Vec<Piece>, host: &Span, device: &Span, size: u64) {
    let size = size.next_multiple_of(Piece::ALIGNMENT);
    match pieces.last_mut() {
        Some(last) if last.host.is_followed_by(host) && last.device.is_followed_by(device) => {
            last.host.lengthen(size);
            last.device.lengthen(size);
        }
        _ => pieces.push(Piece { host: host.part(0, size), device: device.part(0, size) }),
    }
}
