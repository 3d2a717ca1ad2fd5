//! One batch of a copy to the device.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::batch::Batch;
use super::filling::{Chunk, Filling};
use super::source::Origin;
use super::stores::{Pace, Stores};
use super::streaming_copy::streaming_copy;
use super::{Input, Joined, Link, Room, Stall, Target};
use crate::backend::{COPY_ALIGNMENT, Span, Stream};
use crate::error::{Direction, Error, Result};
use crate::memory::HostBlock;
use crate::order::{Fences, HotLock, Operation, Work};
use crate::pack::{Job, Step};
use crate::trace::Label;
use crate::units::MIB;

/// A shorter upload is still in its thread's own cache when the device reads it.
const LEAST_STREAMED: u64 = 2 * MIB;

/// What an upload has done so far.
#[derive(Default)]
pub(crate) struct UploadProgress {
    /// The bytes that are queued or written.
    pub done: u64,
    /// The last write to the tensor. Each chunk depends on the one before, so it speaks for all.
    pub written: Option<Work>,
    /// The DMAs that write the device's range.
    pub writes: Fences,
    /// Whether the last batch changed, or may have changed, the device's bytes.
    pub touched: bool,
    was_begun: bool,
    pub stall: Option<Stall>,
}

/// A copy to the device, as a [`TransferManager`](super::TransferManager) gets it.
pub struct Upload<'a> {
    link: &'a Link,
    input: Input<'a>,
    room: Room<'a>,
    len: u64,
    earlier_uses: &'a Fences,
    progress: &'a mut UploadProgress,
    /// Kept apart from the manager's answer, which could hide bytes that never arrived.
    failure: &'a Cell<Option<Error>>,
}

impl Link {
    /// Advances a copy of `len` bytes to the start of `room`, which stays in place meanwhile.
    pub fn upload(
        &self,
        input: Input<'_>,
        room: &Span,
        len: u64,
        earlier_uses: &Fences,
        progress: &mut UploadProgress,
    ) -> Result<()> {
        let before = progress.done;
        let pinning = &self.host.pinning;
        let mut packed_size = None;
        let outcome = self.advance(
            input,
            Room::Whole(room),
            len,
            earlier_uses,
            progress,
            |upload| match input.origin {
                Origin::Block(block)
                    if block.is_pinned_by(pinning)
                        && input.start.is_multiple_of(COPY_ALIGNMENT) =>
                {
                    upload.direct(block)
                }
                Origin::Packed(packed)
                    if self.suits_codec(&packed.block)
                        && let Some((job, bytes)) = packed
                            .unpacking(input.start + before, room.part(before, len - before)) =>
                {
                    packed_size = Some(bytes);
                    upload.unpack(job, bytes, &packed.block)
                }
                _ => self.manager.upload(upload),
            },
        );
        let moved = progress.done - before;
        let crossed = packed_size.filter(|_| moved > 0).unwrap_or(moved);
        self.bytes_to_device.fetch_add(crossed, Ordering::Relaxed);
        outcome
    }

    /// The same into many blocks.
    pub fn upload_joined(
        &self,
        joined: &Joined<'_>,
        earlier_uses: &Fences,
        progress: &mut UploadProgress,
    ) -> Result<()> {
        let input = Input::source(joined);
        let room = Room::Scattered(&joined.runs);
        let before = joined.whole(progress.done);
        self.advance(input, room, joined.len(), earlier_uses, progress, |upload| {
            self.manager.upload(upload)
        })?;
        let bytes = joined.bytes(before..joined.whole(progress.done));
        self.bytes_to_device.fetch_add(bytes, Ordering::Relaxed);
        Ok(())
    }

    fn advance(
        &self,
        input: Input<'_>,
        room: Room<'_>,
        len: u64,
        earlier_uses: &Fences,
        progress: &mut UploadProgress,
        batch: impl FnOnce(Upload<'_>) -> Result<()>,
    ) -> Result<()> {
        (progress.touched, progress.stall) = (false, None);
        let failure = &Cell::new(None);
        let outcome =
            batch(Upload { link: self, input, room, len, earlier_uses, progress, failure });
        failure.take().map_or(outcome, Err)
    }
}

impl UploadProgress {
    fn queue_copy(
        &mut self,
        link: &Link,
        src: &Span,
        room: Room<'_>,
        start: u64,
        keep: Option<&Arc<HostBlock>>,
    ) -> Work {
        // SAFETY: `src` is filled, and a slot's fence or `keep` holds it until the copy is done.
        // The caller holds the room still, alone, has waited for its earlier uses, and records this one.
        let copy = |stream: &mut dyn Stream| unsafe {
            match room {
                Room::Whole(span) => stream.copy_to_device(src, &span.part(start, src.size())),
                Room::Scattered(_) => stream.scatter(&room.pieces(src, start)),
            }
        };
        self.queue(link, Label::copy("to device", src.size()), keep, false, copy)
    }

    fn queue(
        &mut self,
        link: &Link,
        label: Label,
        keep: Option<&Arc<HostBlock>>,
        may_fail_midway: bool,
        write: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Work {
        let mut operation = Operation::copy(Direction::HostToDevice, self.written.clone(), label);
        operation.may_fail_midway = may_fail_midway;
        operation.keep = keep.map(|block| block.clone() as _);
        let work = link.streams.submit(link.streams.upload, operation, write);
        self.writes.add(work.fence());
        // A refusal before the first byte leaves the tensor as it was.
        if self.was_begun || !work.was_refused() {
            (self.touched, self.was_begun, self.written) = (true, true, Some(work.clone()));
        }
        work
    }
}

impl Upload<'_> {
    /// How many bytes the whole upload has.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// Copies chunks into pinned staging on several threads, and queues a DMA behind each.
    pub fn through_staging(self) -> Result<()> {
        let failure = self.failure;
        self.batch_through_staging().inspect_err(|error| failure.set(Some(error.clone())))
    }

    fn batch_through_staging(mut self) -> Result<()> {
        if self.must_wait_for_other_streams() {
            return Ok(());
        }
        let Self { link, input, room, len, progress, .. } = self;
        let left = len - progress.done;
        let has_choice = len >= LEAST_STREAMED && !link.streams.is_simulated();
        let (stores, most) = match input.origin {
            _ if !has_choice => (Stores::Cached, left),
            // Fetching runs is slower than the link, so sparing the threads any work wins.
            Origin::Runs(_) => (Stores::Streaming, left),
            _ => link.stores.choose(left),
        };
        let batch = Batch::new(link, progress.done..progress.done + most);
        // The threads are asleep before the last chunks have crossed, and the device reads the cache of an
        // idle core several times slower. So a long upload writes those past the cache.
        let last_chunks = (link.window() as u64 + 1) * link.staging.slot_size;
        // For a file that is a second copy, and the threads mostly go on to its next tensor.
        let long = last_chunks * if input.in_memory().is_some() { 2 } else { 8 };
        let tail = if has_choice && len >= long { len - last_chunks } else { len };
        let is_telling = has_choice && !matches!(input.origin, Origin::Runs(_));
        let reserved = is_telling.then(|| link.staging.reserved());
        let shared = HotLock::new((progress, Pace::default()));
        let filling = Filling::new(&batch, &link.streams);
        let wanted = last_chunks.min(left);
        let is_short = has_choice && link.staging.reserved() < wanted;
        batch.run(|| {
            // Otherwise one thread would pin slot after slot while all others wait for it.
            if is_short {
                link.staging.grow_towards(wanted);
            }
            let mut bounce = Vec::new();
            while let Some((chunk, piece)) = filling.next_piece()? {
                let part =
                    chunk.slot.span.part(piece.start - chunk.range.start, piece.end - piece.start);
                // SAFETY: the piece is this thread's, and no DMA uses the slot yet.
                let bytes = unsafe { part.host_bytes_mut() };
                let stores = if piece.start >= tail { Stores::Streaming } else { stores };
                fill(bytes, input.skip(piece.start), stores, &mut bounce)?;
                let Some(Chunk { mut slot, range }) = Arc::into_inner(chunk) else { continue };
                let size = (range.end - range.start).next_multiple_of(COPY_ALIGNMENT);
                let work = {
                    let (progress, pace) = &mut *shared.lock();
                    pace.count(size);
                    progress.queue_copy(link, &slot.span.part(0, size), room, range.start, None)
                };
                slot.used_until = Some(work.fence());
                drop(slot);
                filling.queued(work.fence());
                work.check()?;
            }
            Ok(())
        });
        drop(filling);
        let (progress, pace) = shared.into_inner();
        // Pinning more staging would count against the way that happened to need it.
        if reserved.is_some_and(|reserved| reserved == link.staging.reserved()) {
            link.stores.learn(stores, &pace);
        }
        progress.done = batch.position();
        progress.stall = batch.end()?;
        Ok(())
    }

    /// Writes straight into device memory, on several threads, if the host can address it.
    /// Otherwise this is [`through_staging`](Self::through_staging).
    pub fn in_place(self) -> Result<()> {
        let failure = self.failure;
        self.batch_in_place().inspect_err(|error| failure.set(Some(error.clone())))
    }

    fn batch_in_place(self) -> Result<()> {
        if !self.room.is_on_host() {
            return self.batch_through_staging();
        }
        self.progress.stall = self.link.streams.first_pending(self.earlier_uses).map(Stall::Fence);
        if self.progress.stall.is_some() {
            return Ok(());
        }
        self.progress.written.iter().try_for_each(Work::check)?;
        self.progress.touched = true;
        let Self { link, input, room, len, progress, .. } = self;
        link.on_host(len, &mut progress.done, |range| {
            room.parts(range).try_for_each(|(start, span)| {
                // SAFETY: the caller holds the room still, alone, no queued work uses it any more, and no two
                // claims overlap.
                unsafe {
                    Target::part_of(span.host_bytes_mut(), len)
                        .fill(0..span.size(), input.skip(start))
                }
            })
        })
    }

    /// One DMA from memory that is pinned already.
    fn direct(mut self, block: &Arc<HostBlock>) -> Result<()> {
        if self.must_wait_for_other_streams() {
            return Ok(());
        }
        let size = self.len.next_multiple_of(COPY_ALIGNMENT);
        let src = block.span().part(self.input.start, size);
        self.progress.done = self.len;
        self.progress.queue_copy(self.link, &src, self.room, 0, Some(block)).check()
    }

    /// Has the device fetch `bytes` of `block` and expand them.
    fn unpack(mut self, mut job: Job, bytes: u64, block: &Arc<HostBlock>) -> Result<()> {
        if self.must_wait_for_other_streams() {
            return Ok(());
        }
        let link = self.link;
        // The backend copies ordinary memory into its own, which no budget sees. So one piece is queued at a time.
        let is_paced = !block.pinned && bytes > MIB;
        let earlier = link.last_unpinned.lock().filter(|_| is_paced);
        self.progress.stall = earlier.filter(|&it| !link.streams.query(it)).map(Stall::Fence);
        if self.progress.stall.is_some() {
            return Ok(());
        }
        if let Step::Unpack { is_unused, .. } = &mut job.step {
            let mut uses = self.earlier_uses.iter().chain(self.progress.writes.iter());
            *is_unused = uses.all(|fence| self.link.streams.query(fence));
        }
        self.progress.done += job.raw.size();
        // SAFETY: as in `queue_copy`.
        let unpack = |stream: &mut dyn Stream| unsafe { stream.run_codec(&job) };
        let work =
            self.progress.queue(link, Label::copy("unpack", bytes), Some(block), true, unpack);
        if is_paced {
            *link.last_unpinned.lock() = Some(work.fence());
        }
        work.check()
    }

    /// The host does the waiting. On the upload stream, it would hold up every other upload.
    fn must_wait_for_other_streams(&mut self) -> bool {
        let streams = &self.link.streams;
        let mut others = self.earlier_uses.iter().filter(|fence| fence.stream != streams.upload);
        self.progress.stall = others.find(|&fence| !streams.query(fence)).map(Stall::Fence);
        self.progress.stall.is_some()
    }
}

/// Fills a piece of a slot from the start of `input`.
fn fill(piece: &mut [u8], input: Input<'_>, stores: Stores, bounce: &mut Vec<u8>) -> Result<()> {
    let bytes = match (stores, input.in_memory().and_then(|bytes| bytes.get(..piece.len()))) {
        (Stores::Cached, _) => return input.read_at(0, piece),
        (Stores::Streaming, Some(bytes)) => bytes,
        (Stores::Streaming, None) => {
            if let Origin::Runs(runs) = input.origin {
                return runs.stream_at(input.start, piece);
            }
            bounce.resize(piece.len(), 0);
            input.read_at(0, bounce)?;
            bounce
        }
    };
    // SAFETY: the two are equally long, and the exclusive borrow rules out overlap.
    unsafe { streaming_copy(bytes, piece.as_mut_ptr()) };
    Ok(())
}

impl fmt::Debug for Upload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Upload({} of {} bytes)", self.progress.done, self.len)
    }
}
