//! The lossless format that swapped tensors are packed in, and its reference codec.
//!
//! The format is private: it never leaves the process, and may change in any release.
//!
//! A packed tensor is an index and then its tiles. The index is one `u32` for each tile and one for
//! the end, which count [`UNIT`]s from the start. Each tile codes [`TILE`] bytes without regard to
//! the others, as `tile.rs` describes, so a device expands many at once.

mod bits;
#[cfg(test)]
mod tests;
mod tile;

use std::ops::Range;

use crate::backend::Span;
use crate::shape::DType;

/// The raw bytes of a tile. The last one may have fewer.
pub const TILE: u64 = 32 << 10;
/// Tiles start at multiples of this, so that they cross the link in whole packets.
pub const UNIT: u64 = 128;

/// How a tensor's bytes are read as elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    /// Elements have 32 bits, not 16.
    pub wide: bool,
    /// The 8 bits below the top one are an exponent.
    pub has_exponents: bool,
}

impl Scheme {
    pub(crate) fn of(dtype: DType) -> Self {
        Self { wide: dtype.bits() >= 32, has_exponents: matches!(dtype, DType::BF16 | DType::F32) }
    }
}

/// What a [`Job`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Writes a `u32` for some tiles of `raw`, one after another: the units that it packs into.
    Measure {
        /// Each tile whose number is a multiple of this is measured.
        stride: u64,
    },
    /// Fills in the tiles, behind an index that is there already.
    Pack,
    /// Fills `raw`, which is whole tiles or reaches the tensor's end.
    Unpack {
        /// The tile that `raw` starts with.
        first_tile: u64,
        /// No queued work uses `raw`, so writing it need not wait for the stream.
        is_unused: bool,
    },
}

/// One operation of the codec.
#[derive(Clone, Debug)]
pub struct Job {
    /// What it does.
    pub step: Step,
    /// How it reads the elements.
    pub scheme: Scheme,
    /// The raw bytes, on the device, at a multiple of 16.
    pub raw: Span,
    /// The packed tensor or the measures, on the host.
    pub host: Span,
}

impl Job {
    /// How many tiles it works on.
    pub fn tiles(&self) -> u64 {
        let stride = if let Step::Measure { stride } = self.step { stride } else { 1 };
        self.raw.size().div_ceil(TILE).div_ceil(stride)
    }

    /// Does the job with the reference codec.
    ///
    /// # Safety
    ///
    /// The host can address both spans, and nothing else accesses them in conflict.
    pub unsafe fn run_on_host(&self) {
        let Self { step, scheme, raw, host } = self;
        // SAFETY: the caller's promise.
        unsafe {
            match *step {
                Step::Measure { stride } => {
                    let tiles = raw.host_bytes().chunks(TILE as usize).step_by(stride as usize);
                    for (tile, units) in tiles.zip(host.host_bytes_mut().chunks_exact_mut(4)) {
                        units.copy_from_slice(&measure_tile(*scheme, tile).to_le_bytes());
                    }
                }
                Step::Pack => {
                    let packed = host.host_bytes_mut();
                    for (tile, number) in raw.host_bytes().chunks(TILE as usize).zip(0..) {
                        let place = place_of_tile(packed, number);
                        pack_tile(*scheme, tile, &mut packed[place]);
                    }
                }
                Step::Unpack { first_tile, .. } => {
                    let start = first_tile * TILE;
                    let out = raw.host_bytes_mut();
                    unpack(*scheme, host.host_bytes(), start + raw.size(), start, out);
                }
            }
        }
    }
}

pub(crate) use tile::{measure as measure_tile, pack as pack_tile};

/// The index of tiles that take these many units. `None` if it cannot count that far.
pub(crate) fn index(measures: &[u32]) -> Option<Vec<u32>> {
    let mut end = u32::try_from((4 * (measures.len() as u64 + 1)).div_ceil(UNIT)).ok()?;
    let mut index = vec![end];
    for &units in measures {
        end = end.checked_add(units)?;
        index.push(end);
    }
    Some(index)
}

/// Where a tile lies in `packed`, of which only the index is read.
#[inline]
pub fn place_of_tile(packed: &[u8], number: u64) -> Range<usize> {
    let [start, end]: [u32; 2] = bytemuck::pod_read_unaligned(&packed[4 * number as usize..][..8]);
    start as usize * UNIT as usize..end as usize * UNIT as usize
}

/// Fills `out` from `offset` on, of a tensor that has `size` raw bytes.
pub(crate) fn unpack(
    scheme: Scheme,
    packed: &[u8],
    size: u64,
    mut offset: u64,
    mut out: &mut [u8],
) {
    while !out.is_empty() {
        let number = offset / TILE;
        let skip = (offset % TILE) as usize;
        let tile = &packed[place_of_tile(packed, number)];
        let tile_size = TILE.min(size - number * TILE) as usize;
        let (part, rest) = out.split_at_mut(out.len().min(tile_size - skip));
        tile::unpack(scheme, tile, tile_size, skip, part);
        (offset, out) = (offset + part.len() as u64, rest);
    }
}
