//! Many small tensors in one transfer.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::entry::{Backup, Entry, Memory, Resident};
use super::table::Content;
use super::{Access, Storage, Swap};
use crate::backend::{Piece, Span};
use crate::error::{Direction, Result};
use crate::memory::{Allocation, Block, HostBlock};
use crate::order::{Fences, Operation};
use crate::shape::Layout;
use crate::trace::Label;
use crate::transfer::{Input, Runs, Source, Stall, UploadProgress};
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

impl Source for Joined<'_> {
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
    /// It has made this many of the tensors, maybe none, and the next batch may have to wait.
    Made(Option<Stall>),
    /// The first tensor has to go by itself: it is large, empty or alone, or there is no room.
    Nothing,
}

impl Swap {
    /// A larger tensor repays a transfer of its own, and a batch might never finish it.
    fn is_member(&self, size: u64) -> bool {
        (1..=self.link.least_chunk()).contains(&size)
    }

    /// Uploads the first of `incoming` together, as far as they are small and evict nothing, and
    /// hands `made` the storage of each. That runs under the lock, so it only keeps them.
    pub fn upload_batch(
        self: &Arc<Self>,
        incoming: &[Incoming<'_>],
        are_loaded: bool,
        made: impl FnMut(Storage),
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
        let batch =
            link.upload_scattered(Input::source(&joined), &runs, &claim.uses, &mut progress);
        claim.uses.merge(&progress.writes);
        batch?;

        // One that the batch has only begun is made anew by the next.
        let whole = &incoming[..ends.partition_point(|&end| end <= progress.done)];
        link.bytes_to_device
            .fetch_add(whole.iter().map(|member| member.layout.size()).sum(), Ordering::Relaxed);
        let (mut table, origin) =
            (self.lock(), if are_loaded { Content::Loaded } else { Content::Written });
        let adopt = |(member, block): (&Incoming<'_>, Block)| {
            let resident = Resident {
                memory: Memory::Pooled(block),
                uses: claim.uses.clone(),
                written: progress.written.clone(),
            };
            let key = table.insert_resident(member.layout, resident, origin);
            Storage { swap: self.clone(), size: table[key.id].size, key }
        };
        whole.iter().zip(claim.blocks.by_ref()).map(adopt).for_each(made);
        drop(table);
        Ok(Batched::Made(progress.stall))
    }

    /// Blocks for the first members, and where each ends among the upload's bytes.
    fn claim_blocks(self: &Arc<Self>, incoming: &[Incoming<'_>]) -> (Claim<'_>, Runs, Vec<u64>) {
        let (mut uses, mut runs, most) =
            (Fences::default(), Runs::default(), incoming.len().min(MAX_MEMBERS));
        let (mut blocks, mut ends) = (Vec::with_capacity(most), Vec::with_capacity(most));
        let (streams, mut table) = (&self.link.streams, self.lock());
        table.totals.pins += 1;
        for size in incoming.iter().take(MAX_MEMBERS).map(|member| member.layout.size()) {
            if !self.is_member(size) || runs.len() >= MAX_BYTES || table.is_draining {
                break;
            }
            let size = table.pool.rounded(size);
            let Allocation::Made(block, earlier) =
                table.pool.allocate(size, streams.upload, streams)
            else {
                break;
            };
            uses.merge(&earlier);
            runs.push(&block.span, size);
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
        let is_wanted = |entry: &Entry| {
            entry.resident.is_some()
                && !(entry.is_fixed() || entry.blank || entry.promised)
                && !matches!(entry.host, Some(Backup::Raw(_)))
        };
        let wanted: Vec<_> = {
            let table = self.lock();
            (0..tensors.len())
                .filter(|&index| {
                    self.is_member(tensors[index].size) && is_wanted(&table[tensors[index].key.id])
                })
                .collect()
        };
        let largest = wanted.iter().map(|&index| tensors[index].size).max().unwrap_or(1);
        for batch in wanted
            .chunks(MAX_MEMBERS.min((MAX_BYTES / largest) as usize))
            .filter(|batch| batch.len() > 1)
        {
            let members: Vec<_> = batch.iter().map(|&index| tensors[index]).collect();
            match self.download_batch(&members).await {
                Ok(blocks) => {
                    batch.iter().zip(blocks).for_each(|(&index, block)| hosts[index] = Some(block))
                }
                Err(error) => log::debug!("{} tensors go one by one: {error}", batch.len()),
            }
        }
        hosts
    }

    /// Host copies of the first `members`, as far as the host has room that the device can write.
    async fn download_batch(self: &Arc<Self>, members: &[&Storage]) -> Result<Vec<Arc<HostBlock>>> {
        let (link, streams) = (&self.link, &self.link.streams);
        self.follow_available_memory();
        // A driver copies to ordinary memory inside the call, so that goes through staging.
        let allocate = |member: &&Storage| {
            link.host
                .try_allocate(member.size)
                .ok()?
                .filter(|host| host.pinned || streams.is_single())
        };
        let hosts = Arc::new(members.iter().map_while(allocate).collect::<Vec<_>>());
        let needs: Vec<_> =
            members[..hosts.len()].iter().map(|&member| (member, Access::Read)).collect();
        if needs.is_empty() {
            return Ok(Vec::new());
        }
        // The host does the waiting. On the download stream, it would hold up every other download.
        let mut writes = Fences::default();
        {
            let table = self.lock();
            members
                .iter()
                .filter_map(|member| table[member.key.id].last_write())
                .for_each(|work| writes.add(work.fence()));
        }
        while let Some(fence) = streams.first_pending(&writes).filter(|_| !streams.is_single()) {
            streams.wait(fence).await;
        }

        let work = {
            let mut pins = self.acquire(&needs, streams.download).await?;
            pins.is_use = false;
            let mut pieces: Vec<Piece> = Vec::with_capacity(hosts.len());
            for (member, host) in members.iter().zip(&*hosts) {
                let device = pins.block(member).expect("a member has bytes");
                add_piece(&mut pieces, host.span(), device, member.size);
            }
            let bytes = hosts.iter().map(|host| host.size).sum();
            let operation =
                Operation::copy(Direction::DeviceToHost, None, Label::copy("gather", bytes));
            link.bytes_to_host.fetch_add(bytes, Ordering::Relaxed);
            // SAFETY: the blocks are pinned, and the operation keeps the hosts, which nobody reads yet.
            pins.submit(streams.download, operation.keeping(&hosts), |stream| unsafe {
                stream.gather(&pieces)
            })
        };
        streams.finish(&work).await?;
        let mut table = self.lock();
        for (member, host) in members.iter().zip(&*hosts) {
            let replaced = table.update(member.key.id, |entry| {
                entry.stays_raw = true;
                entry.store_unless_failed(Backup::Raw(host.clone()))
            });
            table.deferred.garbage.extend(replaced);
        }
        Ok(hosts.to_vec())
    }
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
