//! Many small tensors in one transfer.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::entry::{Backup, Entry, Memory, Motion, Resident};
use super::pins::{Pinned, Pins};
use super::table::{Content, Key};
use super::{Storage, Swap};
use crate::backend::{Piece, Span};
use crate::error::{Direction, Result};
use crate::memory::{Block, HostBlock};
use crate::order::{Fences, Operation};
use crate::shape::Layout;
use crate::trace::Label;
use crate::transfer::{Input, ReadAt, Runs, Stall, UploadProgress};
use crate::units::MIB;

/// These bound the time for which a batch has the table's lock, and keep its lists in the cache.
const MAX_MEMBERS: usize = 2048;
const MAX_BYTES: u64 = 64 * MIB;

/// A tensor to make.
pub(crate) struct Incoming<'a> {
    pub layout: &'a Layout,
    pub input: Input<'a>,
}

/// The members' bytes, each at the start of its rounded place.
struct Joined<'a> {
    members: &'a [Incoming<'a>],
    ends: &'a [u64],
}

impl ReadAt for Joined<'_> {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let (first, end) =
            (self.ends.partition_point(|&end| end <= offset), offset + buffer.len() as u64);
        let mut start = first.checked_sub(1).map_or(0, |before| self.ends[before]);
        for (member, &next) in self.members[first..].iter().zip(&self.ends[first..]) {
            let (from, to) = (start.max(offset), end.min(start + member.layout.size()));
            if from < to {
                let part = &mut buffer[(from - offset) as usize..(to - offset) as usize];
                member.input.read_at(from - start, part)?;
            }
            start = next;
            if start >= end {
                break;
            }
        }
        Ok(())
    }
}

/// Blocks that have no entries yet. They count as a pin, so that others wait for them.
struct Claim<'a> {
    swap: &'a Arc<Swap>,
    blocks: std::vec::IntoIter<Block>,
    uses: Fences,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let streams = &self.swap.link.streams;
        if std::thread::panicking() {
            streams.tails().into_iter().for_each(|tail| self.uses.add(tail));
        }
        let mut table = self.swap.lock();
        self.blocks.by_ref().for_each(|block| table.pool.free(block, self.uses.clone(), streams));
        table.totals.pins -= 1;
        table.announce_release();
    }
}

/// What one batch of uploads has done.
pub(crate) enum Batched {
    /// It has filled this many of the tensors, and the next batch may have to wait.
    Filled(usize, Option<Stall>),
    /// The first tensor has to go by itself: it is large, empty or alone, or has to wait for room.
    Nothing,
}

impl Swap {
    /// A larger tensor repays a transfer of its own, and a batch might never finish it.
    fn is_member(&self, size: u64) -> bool {
        (1..=self.link.least_chunk()).contains(&size)
    }

    /// Uploads the first of `incoming` together, as far as they are small and evict nothing.
    /// `blanks` gives blank storage for as many. Making that takes as long as the copy, so it runs beside it.
    pub fn upload_batch(
        self: &Arc<Self>,
        incoming: &[Incoming<'_>],
        are_loaded: bool,
        blanks: impl FnOnce(usize) -> Vec<Key>,
    ) -> Result<Batched> {
        let link = &self.link;
        if incoming.len() < 2
            || !incoming[..2].iter().all(|member| self.is_member(member.layout.size()))
        {
            return Ok(Batched::Nothing);
        }
        link.streams.check_alive()?;
        let (mut claim, runs, ends) = self.claim_blocks(incoming);
        if ends.is_empty() {
            return Ok(Batched::Nothing);
        }
        let (joined, mut progress) =
            (Joined { members: incoming, ends: &ends }, UploadProgress::default());
        let upload =
            || link.upload_scattered(Input::source(&joined), &runs, &claim.uses, &mut progress);
        let mut keys = Vec::new();
        let batch = link.beside(runs.len(), upload, || keys = blanks(ends.len()));
        claim.uses.merge(&progress.writes);
        batch?;

        // One that the batch has only begun is filled anew by the next.
        let whole = &incoming[..ends.partition_point(|&end| end <= progress.done)];
        if whole.is_empty() {
            return Ok(Batched::Nothing);
        }
        link.bytes_to_device
            .fetch_add(whole.iter().map(|member| member.layout.size()).sum(), Ordering::Relaxed);
        let (mut table, origin) =
            (self.lock(), if are_loaded { Content::Loaded } else { Content::Written });
        for (key, block) in keys[..whole.len()].iter().zip(claim.blocks.by_ref()) {
            let (uses, written) = (claim.uses.clone(), progress.written.clone());
            table.house(key.id, Resident { memory: Memory::Pooled(block), uses, written }, origin);
        }
        drop(table);
        Ok(Batched::Filled(whole.len(), progress.stall))
    }

    /// Blocks for the first members, and where each ends among the upload's bytes.
    fn claim_blocks(self: &Arc<Self>, incoming: &[Incoming<'_>]) -> (Claim<'_>, Runs, Vec<u64>) {
        let (mut uses, mut runs, most) =
            (Fences::default(), Runs::default(), incoming.len().min(MAX_MEMBERS));
        let (mut blocks, mut ends) = (Vec::with_capacity(most), Vec::with_capacity(most));
        let (streams, mut table) = (&self.link.streams, self.lock());
        table.totals.pins += 1;
        for size in incoming.iter().take(MAX_MEMBERS).map(|member| member.layout.size()) {
            if !self.is_member(size) || runs.len() >= MAX_BYTES {
                break;
            }
            let Some((block, earlier)) = table.take_free_block(size, streams.upload) else { break };
            // It would hold up the whole batch, and a busy device could do so on every attempt.
            if earlier.iter().any(|fence| fence.stream != streams.upload && !streams.query(fence)) {
                table.pool.free(block, earlier, streams);
                break;
            }
            uses.merge(&earlier);
            runs.push(&block.span, table.pool.rounded(size));
            ends.push(runs.len());
            blocks.push(block);
        }
        (Claim { swap: self, blocks: blocks.into_iter(), uses }, runs, ends)
    }

    /// Gives raw host copies to those of the tensors that are small and on the device, a batch at a
    /// time, and returns each one's. Whatever this leaves out or fails for can still go by itself.
    pub async fn download_batches(
        self: &Arc<Self>,
        tensors: &[&Storage],
    ) -> Vec<Option<Arc<HostBlock>>> {
        let mut hosts = vec![None; tensors.len()];
        let small: Vec<_> =
            (0..tensors.len()).filter(|&index| self.is_member(tensors[index].size)).collect();
        let largest = small.iter().map(|&index| tensors[index].size).max().unwrap_or(1);
        for batch in small.chunks(MAX_MEMBERS.min((MAX_BYTES / largest) as usize)) {
            let (members, pins) = self.pin_for_gathering(tensors, batch).await;
            if members.is_empty() {
                continue;
            }
            match self.tasks.spawn(gather(pins)).await {
                Ok(blocks) => members
                    .into_iter()
                    .zip(blocks)
                    .for_each(|(index, block)| hosts[index] = Some(block)),
                Err(error) => log::debug!("{} tensors go one by one: {error}", members.len()),
            }
        }
        hosts
    }

    /// Those of a batch that have to be downloaded, once they are written. They leave as any tensor does.
    async fn pin_for_gathering(
        self: &Arc<Self>,
        tensors: &[&Storage],
        batch: &[usize],
    ) -> (Vec<usize>, Pins) {
        // The host does the waiting. On the download stream, it would hold up every other download.
        let (streams, mut writes) = (&self.link.streams, Fences::default());
        {
            let table = self.lock();
            let last_writes =
                batch.iter().filter_map(|&index| table[tensors[index].key.id].last_write());
            last_writes.for_each(|work| writes.add(work.fence()));
        }
        while let Some(fence) = streams.first_pending(&writes).filter(|_| !streams.is_single()) {
            streams.wait(fence).await;
        }
        let is_wanted = |entry: &Entry| {
            entry.resident.is_some()
                && entry.motion == Motion::Still
                && !(entry.is_fixed() || entry.blank || entry.promised)
                && !matches!(entry.host, Some(Backup::Raw(_)))
                && entry.failure.is_none()
                && entry.last_write().is_none_or(|work| {
                    work.check().is_ok() && (streams.is_single() || streams.reached(work.fence()))
                })
        };
        let (mut table, mut members, mut items) =
            (self.lock(), Vec::new(), Vec::with_capacity(batch.len()));
        for &index in batch {
            let id = tensors[index].key.id;
            if is_wanted(&table[id]) {
                items.push(table.update(id, |entry| Pinned::for_saving(id, entry)));
                members.push(index);
            }
        }
        (members, Pins::new(self, items))
    }
}

/// Saves the first of the tensors, as far as the host has room that the device can write.
async fn gather(mut pins: Pins) -> Result<Vec<Arc<HostBlock>>> {
    let swap = pins.swap.clone();
    let (link, streams) = (&swap.link, &swap.link.streams);
    swap.follow_available_memory();
    // A driver copies to ordinary memory inside the call, so that goes through staging.
    let allocate = |item: &Pinned| {
        link.host.try_allocate(item.size).ok()?.filter(|host| host.pinned || streams.is_single())
    };
    let hosts = Arc::new(pins.items.iter().map_while(allocate).collect::<Vec<_>>());
    let mut pieces = Vec::with_capacity(hosts.len());
    for (item, host) in pins.items.iter().zip(&*hosts) {
        add_piece(&mut pieces, host.span(), &item.block, item.size);
    }
    if pieces.is_empty() {
        return Ok(Vec::new());
    }
    let bytes = hosts.iter().map(|host| host.size).sum();
    let operation = Operation::copy(Direction::DeviceToHost, None, Label::copy("gather", bytes));
    link.bytes_to_host.fetch_add(bytes, Ordering::Relaxed);
    // SAFETY: the blocks are pinned, and the operation keeps the hosts, which nobody reads yet.
    let work = pins.submit(streams.download, operation.keeping(&hosts), |stream| unsafe {
        stream.gather(&pieces)
    });
    streams.finish(&work).await?;
    for (item, host) in pins.items.iter_mut().zip(&*hosts) {
        item.record_save(Some(Backup::Raw(host.clone())), false, true);
    }
    Ok(hosts.to_vec())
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
