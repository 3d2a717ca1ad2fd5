//! Gives arriving blocks their buffers' values.

use std::sync::Arc;

use super::holds::Holds;
use super::host::{Claimant, allocate_in_task};
use super::lock::Mover;
use crate::error::Result;
use crate::order::{Fences, Operation, Work};
use crate::residency::{Access, Backup, Gauge, Hold};
use crate::trace::Label;
use crate::transfer::{Joined, Link, Target, UploadProgress};

/// An arriving block with its value, and whether that is a host copy that the buffer lacks.
struct Arrival<'a> {
    hold: &'a mut Hold,
    value: Backup,
    is_new_copy: bool,
}

pub(super) async fn fill(mut holds: Holds) -> Result<Holds> {
    let mover = &holds.mover;
    let filled = fill_all(mover, &mut holds.items).await;
    // Otherwise a forecast would make the same move again and again.
    filled.inspect_err(|_| mover.lock().halt())?;
    Ok(holds)
}

async fn fill_all(mover: &Arc<Mover>, holds: &mut [Hold]) -> Result<()> {
    let link = &mover.link;
    let mut small = Vec::new();
    for hold in holds {
        let value = match hold.fill.take() {
            None => continue,
            Some(Backup::Zeros) => {
                fill_with_zeros(link, hold)?;
                continue;
            }
            Some(value) => value,
        };
        let cached = cache(mover, hold, &value).await?;
        let arrival =
            Arrival { hold, is_new_copy: cached.is_some(), value: cached.unwrap_or(value) };
        // Packed bytes cross the link as they are.
        match link.is_small(arrival.hold.size) && !matches!(arrival.value, Backup::Packed(_)) {
            true => small.push(arrival),
            false => fill_one(mover, arrival).await?,
        }
    }
    while small.len() > 1 {
        let count = Joined::count(small.iter().map(|arrival| arrival.hold.size));
        fill_together(link, small.drain(..count).collect()).await?;
    }
    match small.pop() {
        Some(arrival) => fill_one(mover, arrival).await,
        None => Ok(()),
    }
}

fn fill_with_zeros(link: &Link, hold: &mut Hold) -> Result<()> {
    let label = Label::copy("zero", hold.size);
    let operation = Operation { after: hold.uses.clone(), ..Operation::new(label) };
    // SAFETY: the block is held and arriving, so this is its only user, after its earlier ones.
    let work =
        link.streams.submit(link.streams.compute, operation, |s| unsafe { s.zero(&hold.padded()) });
    hold.uses.add(work.fence());
    work.check()?;
    hold.record_fill(Some(work), None);
    Ok(())
}

/// A host copy of a value that is only on a disk, if it may be needed again and the host has room
/// that nothing needs more.
async fn cache(mover: &Arc<Mover>, hold: &Hold, value: &Backup) -> Result<Option<Backup>> {
    if !value.is_cold() || hold.access != Access::Read || !mover.lock().is_oversubscribed() {
        return Ok(None);
    }
    let Ok(Ok(host)) = allocate_in_task(mover, hold.size, Claimant::Cache(hold.key)).await else {
        return Ok(None);
    };
    // SAFETY: the block is new, and not shared yet.
    mover.link.copy_all_on_host(value.input(), Target::new(unsafe { host.bytes_mut() }), 0).await?;
    Ok(Some(Backup::Raw(host)))
}

async fn fill_one(mover: &Arc<Mover>, arrival: Arrival<'_>) -> Result<()> {
    let link = &mover.link;
    let hold = &mut *arrival.hold;
    let mut progress = UploadProgress::default();
    loop {
        let input = arrival.value.input();
        let is_sampled = progress.done == 0 && Gauge::samples(mover.pack, hold.size);
        let sample = is_sampled.then(|| link.streams.is_kernel_bound());
        let batch = link.upload(input, hold.block(), hold.size, &hold.uses, &mut progress);
        hold.uses.merge(&progress.writes);
        batch?;
        // What counts is the moment at which its block has come free.
        if let Some(is_kernel_bound) = sample.filter(|_| progress.done > 0) {
            mover.lock().gauge.note_swap_in(hold.size, is_kernel_bound);
        }
        if progress.done == hold.size {
            return arrival.record(link, progress.written).await;
        }
        link.pause(progress.stall).await;
    }
}

async fn fill_together(link: &Link, mut arrivals: Vec<Arrival<'_>>) -> Result<()> {
    let mut joined = Joined::with_capacity(arrivals.len());
    let mut uses = Fences::default();
    let mut holds = Vec::with_capacity(arrivals.len());
    for Arrival { hold, value, .. } in &mut arrivals {
        joined.push(value.input(), hold.size, hold.block());
        uses.merge(&hold.uses);
        holds.push(hold);
    }
    let mut progress = UploadProgress::default();
    loop {
        let batch = link.upload_joined(&joined, &uses, &mut progress);
        holds.iter_mut().for_each(|hold| hold.uses.merge(&progress.writes));
        batch?;
        if progress.done == joined.len() {
            break;
        }
        link.pause(progress.stall).await;
    }
    for arrival in arrivals {
        arrival.record(link, progress.written.clone()).await?;
    }
    Ok(())
}

impl Arrival<'_> {
    async fn record(self, link: &Link, written: Option<Work>) -> Result<()> {
        // An update drops the backup, so the swap-in must be known to have worked.
        if let Some(written) = written.as_ref().filter(|_| self.hold.access == Access::Update) {
            link.streams.finish(written).await?;
        }
        self.hold.record_fill(written, self.is_new_copy.then_some(self.value));
        Ok(())
    }
}
