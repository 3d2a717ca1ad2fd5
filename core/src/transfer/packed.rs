//! Tensors that cross the link packed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::Link;
use crate::backend::Span;
use crate::error::{Direction, Result};
use crate::memory::HostBlock;
use crate::order::{Operation, Work, yield_now};
use crate::pack::{self, Job, Scheme, Step, TILE, UNIT};
use crate::portable::MaybeSync;
use crate::trace::Label;

/// How many tiles a thread codes before the task yields.
const TILES_PER_TURN: u64 = 128;

const UNPINNED_PIECE: u64 = 512 * TILE;

/// A tensor's bytes in the packed format, in memory that its device's codec can use.
pub(crate) struct Packed {
    pub block: Arc<HostBlock>,
    pub scheme: Scheme,
    /// The raw size.
    pub size: u64,
}

impl Packed {
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) {
        pack::unpack(self.scheme, self.block.bytes(), self.size, offset, buffer);
    }

    /// The job that expands the bytes from `start` on into `raw`, or into a first piece of it, and the
    /// bytes that it reads. `None` if the device cannot, since the range splits a tile.
    pub(super) fn unpacking(&self, start: u64, raw: Span) -> Option<(Job, u64)> {
        let raw = if self.block.pinned { raw } else { raw.part(0, raw.size().min(UNPINNED_PIECE)) };
        let end = start + raw.size();
        let is_whole = start.is_multiple_of(TILE) && (end.is_multiple_of(TILE) || end == self.size);
        if !is_whole || !raw.address().is_multiple_of(16) {
            return None;
        }
        let first_tile = start / TILE;
        let last_tile = (end - 1) / TILE;
        let place = |tile| pack::place_of_tile(self.block.bytes(), tile);
        let tiles = (place(last_tile).end - place(first_tile).start) as u64;
        let step = Step::Unpack { first_tile, is_unused: false };
        let host = self.block.span().clone();
        let job = Job { step, scheme: self.scheme, raw, host };
        let index = 4 * (job.tiles() + 1);
        Some((job, index + tiles))
    }
}

/// Where the bytes to pack lie. They stay there, unchanged, meanwhile.
#[derive(Clone, Copy)]
pub(crate) enum Unpacked<'a> {
    /// Their last write has ended, and the caller is a task.
    OnDevice(&'a Span),
    OnHost(&'a [u8]),
}

impl Unpacked<'_> {
    pub fn size(self) -> u64 {
        match self {
            Self::OnDevice(span) => span.size(),
            Self::OnHost(bytes) => bytes.len() as u64,
        }
    }
}

impl Link {
    /// On a stream of its own, a copy of ordinary memory would block the call.
    pub fn suits_codec(&self, block: &HostBlock) -> bool {
        block.is_of(&self.host) && (block.pinned || self.streams.is_single())
    }

    /// The units that every `stride`th tile packs into. `None` without memory that suits the codec.
    pub async fn measure(
        &self,
        raw: Unpacked<'_>,
        scheme: Scheme,
        stride: u64,
    ) -> Result<Option<Vec<u32>>> {
        let count = raw.size().div_ceil(TILE).div_ceil(stride);
        match raw {
            Unpacked::OnDevice(raw) => {
                let units = self.host.allocate_result(4 * count)?;
                if !self.suits_codec(&units) {
                    return Ok(None);
                }
                let step = Step::Measure { stride };
                let host = units.span().part(0, 4 * count);
                let job = Job { step, scheme, raw: raw.clone(), host };
                self.streams
                    .finish(&self.queue_packing(&job, Label::kernel("measure"), &units))
                    .await?;
                Ok(Some(bytemuck::cast_slice(units.bytes()).to_vec()))
            }
            Unpacked::OnHost(raw) => {
                let units: Vec<_> = (0..count).map(|_| AtomicU32::new(0)).collect();
                let measure = |index: u64| {
                    let measured = pack::measure_tile(scheme, tile(raw, index * stride));
                    units[index as usize].store(measured, Ordering::Relaxed);
                };
                self.on_all_threads(count, measure).await;
                Ok(Some(units.into_iter().map(AtomicU32::into_inner).collect()))
            }
        }
    }

    /// Packs into `block`, which is new, suits the codec, and is as large as `index` says.
    pub async fn pack(
        &self,
        raw: Unpacked<'_>,
        scheme: Scheme,
        index: &[u32],
        block: Arc<HostBlock>,
    ) -> Result<Packed> {
        let index: &[u8] = bytemuck::cast_slice(index);
        // SAFETY: the block is not shared yet.
        unsafe { block.bytes_mut()[..index.len()].copy_from_slice(index) };
        match raw {
            Unpacked::OnDevice(raw) => {
                let job =
                    Job { step: Step::Pack, scheme, raw: raw.clone(), host: block.span().clone() };
                self.bytes_to_host.fetch_add(block.size, Ordering::Relaxed);
                let work = self.queue_packing(&job, Label::copy("pack", block.size), &block);
                self.streams.finish(&work).await?;
            }
            Unpacked::OnHost(raw) => {
                let pack = |number| {
                    let place = pack::place_of_tile(index, number);
                    let part = block.span().part(place.start as u64, place.len() as u64);
                    // SAFETY: each tile has a place of its own, and one thread.
                    pack::pack_tile(scheme, tile(raw, number), unsafe { part.host_bytes_mut() });
                };
                self.on_all_threads((raw.len() as u64).div_ceil(TILE), pack).await;
            }
        }
        debug_assert!(block.size.is_multiple_of(UNIT));
        Ok(Packed { block, scheme, size: raw.size() })
    }

    fn queue_packing(&self, job: &Job, label: Label, written: &Arc<HostBlock>) -> Work {
        let stream =
            if job.step == Step::Pack { self.streams.download } else { self.streams.measure };
        let operation = Operation::copy(Direction::DeviceToHost, None, label).keeping(written);
        // SAFETY: the caller holds the raw bytes still until this has ended, and the operation keeps
        // the block that it writes, which nobody reads yet.
        self.streams.submit(stream, operation, |s| unsafe { s.run_codec(job) })
    }

    /// Does `work` once for each number below `count`.
    async fn on_all_threads(&self, count: u64, work: impl Fn(u64) + MaybeSync) {
        let turn = TILES_PER_TURN * self.threads as u64;
        for start in (0..count).step_by(turn as usize) {
            let next = AtomicU64::new(start);
            let end = count.min(start + turn);
            let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < end);
            let workers = self.threads.min((end - start) as usize);
            self.thread_pool.run(workers, || std::iter::from_fn(claim).for_each(&work));
            yield_now().await;
        }
    }
}

fn tile(raw: &[u8], number: u64) -> &[u8] {
    let rest = &raw[(number * TILE) as usize..];
    &rest[..rest.len().min(TILE as usize)]
}
