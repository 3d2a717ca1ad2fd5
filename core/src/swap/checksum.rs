//! The CRC-32C of a tensor, computed where its bytes are used: on the device.

use std::ops::Range;
use std::sync::Arc;

use super::entry::Resident;
use super::{Access, Storage};
use crate::backend::ALIGNMENT;
use crate::crc::{crc32c, crc32c_combine};
use crate::error::Result;
use crate::memory::HostBlock;
use crate::order::{Operation, Work};
use crate::shape::{DType, Layout};
use crate::trace::Label;
use crate::transfer::Target;
use crate::units::{MIB, power_of_two_below};

const LARGEST_PIECE: u64 = 64 * MIB;
/// Pieces are this fraction of the budget, so that one arrives while another is summed.
const PIECES_PER_BUDGET: u64 = 4;

/// A checksum that the device is computing.
struct Sum {
    work: Work,
    result: Arc<HostBlock>,
    len: u64,
}

impl Storage {
    pub async fn checksum(&self) -> Result<u32> {
        self.promise_settled().await;
        if self.size == 0 {
            Ok(0)
        } else if !self.swap.capabilities.checksum || !self.is_in_whole_vectors() {
            self.checksum_on_host().await
        } else if self.can_be_on_device() {
            self.extend(0, self.start_sum().await?).await
        } else {
            self.checksum_in_pieces().await
        }
    }

    /// The kernels read 16 bytes at a time, which only foreign memory may not allow.
    fn is_in_whole_vectors(&self) -> bool {
        let table = self.swap.lock();
        table[self.key.id].resident.as_ref().map(Resident::span).is_none_or(|span| {
            span.address().is_multiple_of(16) && span.size() >= self.size.next_multiple_of(16)
        })
    }

    async fn checksum_in_pieces(&self) -> Result<u32> {
        let piece_size =
            power_of_two_below(self.swap.lock().pool.largest_block() / PIECES_PER_BUDGET);
        let (mut crc, mut running) = (0, None);
        for range in self.pieces(piece_size.clamp(ALIGNMENT, LARGEST_PIECE)) {
            let piece =
                Self::blank(&self.swap, &Layout::new(DType::U8, [range.end - range.start])?);
            piece.copy_from(0, self, range).await?;
            if let Some(earlier) = running.replace(piece.start_sum().await?) {
                crc = self.extend(crc, earlier).await?;
            }
        }
        match running {
            Some(last) => self.extend(crc, last).await,
            None => Ok(crc),
        }
    }

    async fn checksum_on_host(&self) -> Result<u32> {
        let (mut crc, mut buffer) = (0, vec![0; self.size.min(LARGEST_PIECE) as usize]);
        for range in self.pieces(LARGEST_PIECE) {
            let piece = &mut buffer[..(range.end - range.start) as usize];
            self.read(range.start, Target::new(piece)).await?;
            crc = crc32c_combine(crc, crc32c(piece), range.end - range.start);
        }
        Ok(crc)
    }

    fn pieces(&self, piece_size: u64) -> impl Iterator<Item = Range<u64>> + use<> {
        let size = self.size;
        (0..size).step_by(piece_size as usize).map(move |start| start..size.min(start + piece_size))
    }

    async fn start_sum(&self) -> Result<Sum> {
        let streams = &self.swap.link.streams;
        let result = self.swap.link.host.allocate_result(4)?;
        if !result.pinned && !streams.is_single() {
            // A driver copies to ordinary memory inside the call, behind all that is queued.
            streams.wait(streams.tail(streams.compute)).await;
        }
        let mut pins = self.swap.acquire(&[(self, Access::Read)], streams.compute).await?;
        let (src, dst) = (pins.items[0].block.part(0, self.size), result.span().part(0, 4));
        let operation = Operation::new(Label::kernel("checksum")).keeping(&result);
        // SAFETY: the block is pinned, and the operation keeps `result`, which nobody reads yet.
        let work = pins
            .submit(streams.compute, operation, |stream| unsafe { stream.checksum(&src, &dst) });
        Ok(Sum { work, result, len: self.size })
    }

    /// Waits for `sum`, and appends it to `crc`.
    async fn extend(&self, crc: u32, sum: Sum) -> Result<u32> {
        self.swap.link.streams.finish(&sum.work).await?;
        Ok(crc32c_combine(crc, bytemuck::pod_read_unaligned(sum.result.bytes()), sum.len))
    }
}
