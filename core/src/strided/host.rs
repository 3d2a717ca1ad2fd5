//! Runs a strided copy on the host: between two slices, or through windows onto a side that is no slice.

use std::ops::Range;

use super::copy::moved;
use super::{StridedAxis, StridedCopy, cast};
use crate::error::Result;
use crate::units::KIB;

/// The side of a transposition's tile, both halves of which stay in the nearest cache.
const TILE: u64 = 64;
/// So many elements that do not lie back to back are cast at a time.
const BATCH: u64 = 256;
const WINDOW: u64 = 1024 * KIB;

#[doc(hidden)]
impl StridedCopy {
    /// Reading through a gap this small is cheaper than another call.
    pub const SMALL_GAP: u64 = 4 * KIB;

    pub fn run_on_host(&self, src: &[u8], dst: &mut [u8]) {
        let [rows, columns] = self.plane();
        let tile = match (self.is_transpose(), self.is_cast()) {
            (true, _) => [TILE, TILE],
            (false, true) => [1, BATCH],
            (false, false) => [1, columns.len],
        };
        for corner in self.corners(&self.axes[..self.axes.len() - 2]) {
            for first_row in (0..rows.len).step_by(tile[0] as usize) {
                for column in (0..columns.len).step_by(tile[1] as usize) {
                    let line = StridedAxis { len: tile[1].min(columns.len - column), ..columns };
                    let at = moved(corner, columns.strides.map(|stride| stride * column as i64));
                    for row in first_row..rows.len.min(first_row + tile[0]) {
                        let at = moved(at, rows.strides.map(|stride| stride * row as i64));
                        self.run_line(line, at, src, dst);
                    }
                }
            }
        }
    }

    fn run_line(&self, line: StridedAxis, at: [u64; 2], src: &[u8], dst: &mut [u8]) {
        let StridedAxis { len, strides } = line;
        let widths = self.widths();
        let [from, to] = widths.map(|width| width as i64);
        let run = |side: usize| at[side] as usize..(at[side] + len * widths[side]) as usize;
        if !self.is_cast() {
            copy_line(widths[0], line, at, src, dst);
        } else if strides == [from, to] {
            cast::cast(self.dtypes, &src[run(0)], &mut dst[run(1)]);
        } else {
            let [picked, made] = &mut [[0; 8 * BATCH as usize]; 2];
            let picked = &mut picked[..run(0).len()];
            let made = &mut made[..run(1).len()];
            copy_line(
                widths[0],
                StridedAxis { len, strides: [strides[0], from] },
                [at[0], 0],
                src,
                picked,
            );
            cast::cast(self.dtypes, picked, made);
            copy_line(
                widths[1],
                StridedAxis { len, strides: [to, strides[1]] },
                [0, at[1]],
                made,
                dst,
            );
        }
    }

    /// Cuts it into parts whose bytes on a side lie close together, in the order of that side. Each
    /// comes with its window there, which has at most `largest` bytes, and counts from its start.
    pub fn windows(
        self,
        side: usize,
        gap: u64,
        largest: u64,
    ) -> impl Iterator<Item = (Range<u64>, Self)> {
        let is_too_large = move |copy: &Self| {
            let Range { start, end } = copy.extent(side);
            let width = copy.widths()[side];
            let run = copy.axes.iter().filter(|axis| axis.strides[side].unsigned_abs() == width);
            let runs = copy.size(side) / width / run.map(|axis| axis.len).max().unwrap_or(1);
            end - start > largest.min(copy.size(side).saturating_add(gap.saturating_mul(runs - 1)))
        };
        self.split(move |copy| is_too_large(copy).then_some(side)).map(move |mut copy| {
            let window = copy.extent(side);
            copy.shift([0, 1].map(|it| if it == side { -(window.start as i64) } else { 0 }));
            (window, copy)
        })
    }

    /// The bytes of a side's elements.
    pub(crate) fn size(&self, side: usize) -> u64 {
        self.starts.len() as u64 * self.box_len() * self.widths()[side]
    }

    /// Where its bytes go, if they are one run, which then needs no window of its own.
    pub fn as_run(&self) -> Option<Range<usize>> {
        let start = self.starts[0][1] as usize;
        self.run_size().filter(|&run| run == self.size(0)).map(|run| start..start + run as usize)
    }

    /// Runs it from a source that `read` gives any range of.
    pub fn run_from(
        self,
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
        dst: &mut [u8],
    ) -> Result<()> {
        let mut buffer = Vec::new();
        for (window, copy) in self.windows(0, Self::SMALL_GAP, WINDOW) {
            if let Some(run) = copy.as_run() {
                read(window.start, &mut dst[run])?;
            } else {
                buffer.resize((window.end - window.start) as usize, 0);
                read(window.start, &mut buffer)?;
                copy.run_on_host(&buffer, dst);
            }
        }
        Ok(())
    }
}

fn copy_line(width: u64, line: StridedAxis, at: [u64; 2], src: &[u8], dst: &mut [u8]) {
    let [from, to] = at.map(|at| at as usize);
    if line.strides == [width as i64; 2] {
        let len = (line.len * width) as usize;
        return dst[to..][..len].copy_from_slice(&src[from..][..len]);
    }
    let copy = match width {
        1 => copy_elements::<1>,
        2 => copy_elements::<2>,
        4 => copy_elements::<4>,
        8 => copy_elements::<8>,
        _ => copy_elements::<16>,
    };
    copy(line, at, src, dst);
}

fn copy_elements<const WIDTH: usize>(
    line: StridedAxis,
    mut at: [u64; 2],
    src: &[u8],
    dst: &mut [u8],
) {
    for _ in 0..line.len {
        dst[at[1] as usize..][..WIDTH].copy_from_slice(&src[at[0] as usize..][..WIDTH]);
        at = moved(at, line.strides);
    }
}
