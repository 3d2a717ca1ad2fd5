//! One batch of a copy to the host.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::batch::Batch;
use super::staging::{Slot, Ticket};
use super::{Input, Link, Stall, Target};
use crate::backend::{COPY_ALIGNMENT, Piece, Span};
use crate::error::{Direction, Error, Result};
use crate::memory::HostBlock;
use crate::order::{Fence, Fences, HotLock, Operation, StreamId, Work};
use crate::trace::Label;
use crate::units::KIB;

/// The chunks of one submission, on a device with one queue.
const GROUP: usize = 4;
/// A download up to this size follows a pending upload of its bytes on that stream, without a wait.
const FOLLOWS_UPLOAD: u64 = 64 * KIB;

/// What a download has done so far. Positions count from the start of its target.
#[derive(Default)]
pub(crate) struct DownloadProgress<'a> {
    /// The bytes that are copied or on their way.
    requested: u64,
    arriving: VecDeque<Chunk<'a>>,
    /// The DMAs that read the device's range.
    pub reads: Fences,
    pub stall: Option<Stall>,
}

impl DownloadProgress<'_> {
    /// The target is filled up to here.
    pub fn done(&self) -> u64 {
        self.arriving.iter().map(|chunk| chunk.range.start).fold(self.requested, u64::min)
    }
}

struct Chunk<'a> {
    range: Range<u64>,
    /// Bytes in front of the range, which aligned the DMA.
    skip: usize,
    work: Work,
    bytes: Held<'a>,
}

enum Held<'a> {
    Slot(Slot<'a>),
    Parked(Ticket<'a>),
    Moved(Vec<u8>),
}

/// A copy to the host, as a [`TransferManager`](super::TransferManager) gets it.
pub struct Download<'a, 'link> {
    link: &'link Link,
    stream: StreamId,
    block: &'a Span,
    offset: u64,
    written: Option<&'a Work>,
    target: Target<'a>,
    progress: &'a mut DownloadProgress<'link>,
    /// Kept apart from the manager's answer, which could hide bytes that never arrived.
    failure: &'a Cell<Option<Error>>,
}

impl Link {
    /// Advances a copy from `offset` in a tensor's `block`, which stays in place meanwhile.
    pub fn download<'link>(
        &'link self,
        block: &Span,
        offset: u64,
        written: Option<&Work>,
        target: Target<'_>,
        progress: &mut DownloadProgress<'link>,
    ) -> Result<()> {
        let is_uploading =
            |fence: Fence| fence.stream == self.streams.upload && !self.streams.reached(fence);
        let follows =
            target.len() <= FOLLOWS_UPLOAD && written.map(Work::fence).is_some_and(is_uploading);
        let stream = if follows { self.streams.upload } else { self.streams.download };
        // The host does the waiting. On the download stream, it would hold up every other download.
        let elsewhere = written.map(Work::fence).filter(|fence| fence.stream != stream);
        progress.stall = elsewhere.filter(|&fence| !self.streams.query(fence)).map(Stall::Fence);
        if progress.stall.is_some() {
            return Ok(());
        }
        let failure = &Cell::new(None);
        let before = progress.requested;
        let outcome = self.manager.download(Download {
            link: self,
            stream,
            block,
            offset,
            written,
            target,
            progress,
            failure,
        });
        self.bytes_to_host.fetch_add(progress.requested - before, Ordering::Relaxed);
        failure.take().map_or(outcome, Err)
    }

    /// Queues one DMA of a whole tensor into a block that this device has pinned, and nobody reads yet.
    pub fn download_direct(
        &self,
        block: &Span,
        written: Option<Work>,
        host: &Arc<HostBlock>,
    ) -> Work {
        let size = host.size.next_multiple_of(COPY_ALIGNMENT);
        self.bytes_to_host.fetch_add(host.size, Ordering::Relaxed);
        let piece = Piece { host: host.span().part(0, size), device: block.part(0, size) };
        self.queue_download(self.streams.download, &[piece], written, Some(host))
    }

    fn queue_download(
        &self,
        stream: StreamId,
        pieces: &[Piece],
        written: Option<Work>,
        keep: Option<&Arc<HostBlock>>,
    ) -> Work {
        let label = Label::copy("to host", pieces.iter().map(|piece| piece.host.size()).sum());
        let mut operation = Operation::copy(Direction::DeviceToHost, written, label);
        operation.keep = keep.map(|block| block.clone() as _);
        // SAFETY: a slot's fence or `keep` holds each host span until the copy is done. The caller holds
        // the block still and records this read, which comes after the write that it depends on.
        self.streams.submit(stream, operation, |stream| unsafe {
            // Only a download's last piece can be ragged, and a group's pieces are in order.
            let (last, whole) = pieces.split_last().expect("there is something to copy");
            match (whole.is_empty(), last.host.size().is_multiple_of(Piece::ALIGNMENT)) {
                (true, _) => stream.copy_to_host(&last.device, &last.host),
                (false, true) => stream.gather(pieces),
                (false, false) => stream
                    .gather(whole)
                    .and_then(|()| stream.copy_to_host(&last.device, &last.host)),
            }
        })
    }
}

impl<'link> Download<'_, 'link> {
    /// How many bytes the whole download has.
    pub fn size(&self) -> u64 {
        self.target.len()
    }

    /// Queues DMAs into pinned staging, and empties each chunk as it arrives, on several threads.
    pub fn through_staging(self) -> Result<()> {
        let failure = self.failure;
        self.batch_through_staging().inspect_err(|error| failure.set(Some(error.clone())))
    }

    fn batch_through_staging(self) -> Result<()> {
        let Self { link, stream, block, offset, written, target, progress, .. } = self;
        // Chunks are cut in the block's own positions, so that their edges are aligned.
        let resume = offset + progress.requested;
        let end = offset + target.len();
        let aligned = if resume == end { end } else { resume - resume % COPY_ALIGNMENT };
        let batch = Batch::new(link, aligned..end).with_backlog(progress.arriving.len());
        let arriving = std::mem::take(&mut progress.arriving);
        let shared = HotLock::new((
            arriving.into_iter().map(Chunk::resume).collect::<VecDeque<_>>(),
            &mut progress.reads,
        ));

        // Where each DMA would be a costly submission, several share one.
        let is_grouped = link.streams.is_single() && aligned.is_multiple_of(Piece::ALIGNMENT);
        let (ahead, group) = if is_grouped { (GROUP, GROUP) } else { (link.window(), 1) };
        let request = |claims: SmallVec<[(Slot<'link>, Range<u64>); GROUP]>| {
            let piece = |(slot, range): &(Slot<'_>, Range<u64>)| {
                let size = (range.end - range.start).next_multiple_of(COPY_ALIGNMENT);
                Piece { host: slot.span.part(0, size), device: block.part(range.start, size) }
            };
            let pieces: SmallVec<[_; GROUP]> = claims.iter().map(piece).collect();
            let mut shared = shared.lock();
            let work = link.queue_download(stream, &pieces, written.cloned(), None);
            shared.1.add(work.fence());
            for (mut slot, range) in claims {
                slot.used_until = Some(work.fence());
                let start = range.start.max(offset);
                let skip = (start - range.start) as usize;
                let range = start - offset..range.end - offset;
                shared.0.push_back(Chunk {
                    range,
                    skip,
                    work: work.clone(),
                    bytes: Held::Slot(slot),
                });
            }
        };
        batch.run(|| {
            loop {
                let mut stall = None;
                while stall.is_none() && shared.lock().0.len() < ahead {
                    let mut claims = SmallVec::new();
                    while stall.is_none() && claims.len() < group {
                        match batch.slot(batch.next_size(), stream)? {
                            Some(Ok(claim)) => claims.push(claim),
                            Some(Err(cause)) => stall = Some(cause),
                            None => break,
                        }
                    }
                    if claims.is_empty() {
                        break;
                    }
                    request(claims);
                }
                let next = shared.lock().0.pop_front();
                match next {
                    Some(chunk) if batch.sit_out(Stall::Fence(chunk.work.fence())) => {
                        chunk.deliver(target)?
                    }
                    Some(chunk) => {
                        shared.lock().0.push_front(chunk);
                        return Ok(());
                    }
                    None if stall.is_some_and(|stall| batch.sit_out(stall)) => {}
                    None => return Ok(()),
                }
                // What is on its way stays so, and keeps the link busy until the next batch.
                if batch.is_over() {
                    return Ok(());
                }
            }
        });
        progress.arriving = shared.into_inner().0.into_iter().map(Chunk::park).collect();
        progress.requested = batch.position().max(resume) - offset;
        progress.stall = batch.end()?;
        Ok(())
    }

    /// Reads straight from device memory, on several threads, if the host can address it.
    /// Otherwise this is [`through_staging`](Self::through_staging).
    pub fn in_place(self) -> Result<()> {
        let failure = self.failure;
        self.batch_in_place().inspect_err(|error| failure.set(Some(error.clone())))
    }

    fn batch_in_place(self) -> Result<()> {
        if self.block.host_pointer().is_none() || !self.progress.arriving.is_empty() {
            return self.batch_through_staging();
        }
        if let Some(written) = self.written {
            if !self.link.streams.query(written.fence()) {
                self.progress.stall = Some(Stall::Fence(written.fence()));
                return Ok(());
            }
            written.check()?;
        }
        // SAFETY: the caller holds the block still, and its last write has ended.
        let input = Input::slice(unsafe { self.block.host_bytes() }).skip(self.offset);
        self.link.copy_on_host(input, self.target, &mut self.progress.requested)
    }
}

impl Chunk<'_> {
    fn park(self) -> Self {
        match self.bytes {
            Held::Slot(slot) => Self { bytes: Held::Parked(slot.park(self.work.fence())), ..self },
            _ => self,
        }
    }

    fn resume(mut self) -> Self {
        if let Held::Parked(ticket) = &mut self.bytes
            && let Some(bytes) = ticket.redeem()
        {
            self.bytes = bytes.map_or_else(Held::Moved, Held::Slot);
        }
        self
    }

    /// The chunk's DMA has ended.
    fn deliver(self, target: Target<'_>) -> Result<()> {
        self.work.check()?;
        let bytes = match &self.bytes {
            // SAFETY: the slot is this thread's, and its DMA has ended.
            Held::Slot(slot) => unsafe { slot.span.host_bytes() },
            Held::Moved(bytes) => bytes,
            Held::Parked(_) => unreachable!("a batch resumes its chunks first"),
        };
        let len = (self.range.end - self.range.start) as usize;
        // SAFETY: no two chunks overlap.
        unsafe { target.write(self.range.start, &bytes[self.skip..][..len]) };
        Ok(())
    }
}

impl fmt::Debug for Download<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Download({} of {} bytes)", self.progress.done(), self.target.len())
    }
}
