//! One copy between two strided arrays, in the form that a backend runs.

use std::ops::Range;

use super::Strides;
use crate::shape::DType;

/// What a copy without a cast moves its bytes as, by the logarithm of their number.
const UNITS: [DType; 5] = [DType::U8, DType::U16, DType::U32, DType::U64, DType::C128];
/// A shorter side does not repay tiles.
const LEAST_TILE: u64 = 16;

/// One side of a copy: elements of a buffer that start `offset` bytes into it.
#[derive(Clone, Debug)]
pub(crate) struct End {
    pub dtype: DType,
    pub strides: Strides,
    pub offset: u64,
}

impl End {
    pub fn width(&self) -> u64 {
        self.dtype.bits() / 8
    }

    pub fn size(&self) -> u64 {
        self.strides.count() * self.width()
    }

    /// The first byte, if the elements lie back to back and in order.
    pub fn contiguous_start(&self) -> Option<u64> {
        Some(self.offset + self.strides.contiguous_start()? * self.width())
    }

    /// As many elements, in a buffer of their own.
    pub fn packed_as(&self, dtype: DType) -> Self {
        Self { dtype, strides: Strides::row_major(&self.strides.lens()), offset: 0 }
    }

    pub fn cropped(&self, bounds: &[Range<u64>]) -> Self {
        Self { strides: self.strides.cropped(bounds), ..*self }
    }

    pub fn permuted(&self, axes: &[usize]) -> Self {
        Self { strides: self.strides.permuted(axes), ..*self }
    }
}

/// One dimension of a [`StridedCopy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StridedAxis {
    /// How many elements it has, which is at least one.
    pub len: u64,
    /// The bytes from one element to the next, in the source and in the destination. The source's
    /// may be zero or negative.
    pub strides: [i64; 2],
}

/// The work of [`Stream::copy_strided`](crate::backend::Stream::copy_strided): a box of elements,
/// copied once for each of `starts`. Each pair has the source first, and the destination second.
///
/// Every element is aligned to its size, and none is written twice.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StridedCopy {
    /// If the two differ, the elements are [cast](crate::Selection::cast). Otherwise only their size
    /// matters.
    pub dtypes: [DType; 2],
    /// From two to [`MAX_AXES`](Self::MAX_AXES), the outermost first. Along the last, the destination's
    /// elements are closest. If the source's are closer along another, that is the one before it.
    pub axes: Vec<StridedAxis>,
    /// Where the box's first element is, in bytes from the start of each span. There is at least one.
    pub starts: Vec<[u64; 2]>,
}

impl StridedCopy {
    /// The most axes that a copy has.
    pub const MAX_AXES: usize = 6;

    /// The two ends have the same dimensions, and are not empty. `addresses` has the bits of both
    /// buffers' addresses.
    pub(crate) fn between(src: &End, dst: &End, addresses: u64) -> Self {
        let ends = [src, dst];
        let first =
            |end: &End| end.offset.wrapping_add_signed(end.strides.offset * end.width() as i64);
        let mut copy = Self {
            dtypes: ends.map(|end| end.dtype),
            axes: Vec::new(),
            starts: vec![ends.map(first)],
        };
        for axis in 0..src.strides.dims.len() {
            let dims = ends.map(|end| &end.strides.dims[axis]);
            let strides = [0, 1].map(|side| dims[side].stride * ends[side].width() as i64);
            let axis = StridedAxis { len: dims[0].len, strides };
            if dims.iter().any(|dim| dim.indices.is_some()) {
                copy.unroll(axis, |position| dims.map(|dim| dim.index(position)));
            } else if axis.len > 1 {
                copy.push_forwards(axis);
            }
        }
        copy.axes.sort_by_key(|axis| -axis.strides[1]);
        if !copy.is_cast() {
            copy.axes.push(StridedAxis { len: src.width(), strides: [1, 1] });
        }
        copy.axes.dedup_by(|inner, outer| {
            let is_joined = outer.strides == inner.strides.map(|stride| stride * inner.len as i64);
            if is_joined {
                *outer = StridedAxis { len: outer.len * inner.len, ..*inner };
            }
            is_joined
        });
        if !copy.is_cast() {
            copy.widen(addresses);
        }
        copy.arrange_axes();
        copy
    }

    /// Adds an axis, turned so that the destination goes forwards.
    fn push_forwards(&mut self, mut axis: StridedAxis) {
        if axis.strides[1] < 0 {
            self.shift(axis.strides.map(|stride| stride * (axis.len as i64 - 1)));
            axis.strides = axis.strides.map(|stride| -stride);
        }
        self.axes.push(axis);
    }

    pub(super) fn shift(&mut self, by: [i64; 2]) {
        self.starts.iter_mut().for_each(|start| *start = moved(*start, by));
    }

    /// Gives each element of an axis starts of its own.
    fn unroll(&mut self, axis: StridedAxis, indices: impl Fn(u64) -> [u64; 2]) {
        let step =
            |position| [0, 1].map(|side| indices(position)[side] as i64 * axis.strides[side]);
        let along = |&start| (0..axis.len).map(move |position| moved(start, step(position)));
        self.starts = self.starts.iter().flat_map(along).collect();
    }

    /// Turns the bytes of the last axis into the largest elements that are all aligned.
    fn widen(&mut self, addresses: u64) {
        let run = self.axes.pop().expect("it has the bytes of an element").len;
        let strides = self.axes.iter().flat_map(|axis| axis.strides).map(|stride| stride as u64);
        let offsets = self.starts.as_flattened().iter().copied().chain(strides);
        let log = offsets.fold(run | addresses | 16, |all, offset| all | offset).trailing_zeros();
        self.dtypes = [UNITS[log as usize]; 2];
        self.axes.extend(
            (run >> log > 1).then_some(StridedAxis { len: run >> log, strides: [1 << log; 2] }),
        );
    }

    fn arrange_axes(&mut self) {
        while self.axes.len() > Self::MAX_AXES {
            let outermost = self.axes.remove(0);
            self.unroll(outermost, |position| [position; 2]);
        }
        let distance = |index: &usize| self.axes[*index].strides[0].unsigned_abs();
        let last = self.axes.len().saturating_sub(1);
        if let Some(closest) =
            (0..last).min_by_key(distance).filter(|it| distance(it) < distance(&last))
        {
            self.axes[closest..last].rotate_left(1);
        }
        while self.axes.len() < 2 {
            let strides = self.widths().map(|width| width as i64);
            self.axes.insert(0, StridedAxis { len: 1, strides });
        }
    }
}

/// What the built-in backends share. It may change in any release.
#[doc(hidden)]
impl StridedCopy {
    /// Whether the elements are cast.
    pub fn is_cast(&self) -> bool {
        self.dtypes[0] != self.dtypes[1]
    }

    /// The bytes of an element on each side.
    pub fn widths(&self) -> [u64; 2] {
        self.dtypes.map(|dtype| dtype.bits() / 8)
    }

    /// The elements of one box.
    pub fn box_len(&self) -> u64 {
        self.axes.iter().map(|axis| axis.len).product()
    }

    /// The tiles of one box, if they have this side in the last two axes.
    pub fn tiles(&self, side: u64) -> u64 {
        let [rows, columns] = self.plane().map(|axis| axis.len);
        self.box_len() / (rows * columns) * rows.div_ceil(side) * columns.div_ceil(side)
    }

    /// The numbers that the kernels know the dtypes of a cast by. Without a cast, the two are equal.
    pub fn formats(&self) -> [u32; 2] {
        use DType::*;
        let all = [F64, F32, F16, BF16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0];
        self.dtypes.map(|dtype| all.iter().position(|&it| it == dtype).unwrap_or(0) as u32)
    }

    /// The last two axes.
    pub(super) fn plane(&self) -> [StridedAxis; 2] {
        *self.axes.last_chunk().expect("a copy has two axes")
    }

    /// Whether the last two axes change places, and are long enough to be copied in tiles.
    pub fn is_transpose(&self) -> bool {
        let [rows, columns] = self.plane();
        rows.strides[0].abs() < columns.strides[0].abs() && rows.len.min(columns.len) >= LEAST_TILE
    }

    /// The bytes of a side, 0 or 1, from the first that it touches to the last.
    pub fn extent(&self, side: usize) -> Range<u64> {
        let Range { mut start, mut end } = self.spread(side);
        for axis in &self.axes {
            let reach = axis.strides[side] * (axis.len as i64 - 1);
            start -= reach.min(0).unsigned_abs();
            end += reach.max(0) as u64;
        }
        start..end + self.widths()[side]
    }

    /// From the least start of a side to the greatest.
    fn spread(&self, side: usize) -> Range<u64> {
        let starts = self.starts.iter().map(|start| start[side]);
        starts.clone().min().unwrap_or(0)..starts.max().unwrap_or(0)
    }

    /// Halves it, and then each half, for as long as `too_large` names a side to shrink. The parts
    /// come in the order of that side.
    pub fn split(
        self,
        mut too_large: impl FnMut(&Self) -> Option<usize>,
    ) -> impl Iterator<Item = Self> {
        let mut left = vec![self];
        std::iter::from_fn(move || {
            let mut copy = left.pop()?;
            while let Some(later) = too_large(&copy).and_then(|side| copy.split_off(side)) {
                left.push(later);
            }
            Some(copy)
        })
    }

    /// Takes off the half that lies later on a side, unless that side is one element.
    fn split_off(&mut self, side: usize) -> Option<Self> {
        let reach = |axis: &StridedAxis| axis.strides[side].unsigned_abs() * (axis.len - 1);
        let (index, axis) =
            self.axes.iter().copied().enumerate().max_by_key(|(_, it)| reach(it))?;
        let spread = self.spread(side);
        if spread.end - spread.start > reach(&axis) {
            self.starts.sort_unstable_by_key(|start| start[side]);
            // Equal starts stay together, so that their bytes are read once.
            let middle = self.starts[self.starts.len() / 2][side].max(spread.start + 1);
            let starts = self.starts.split_off(self.starts.partition_point(|it| it[side] < middle));
            return Some(Self { starts, axes: self.axes.clone(), ..*self });
        }
        let mut other = (reach(&axis) > 0).then(|| self.clone())?;
        // An even cut keeps tiles whole, and narrow elements in their words.
        let half = axis.len.next_power_of_two() / 2;
        self.axes[index].len = half;
        other.axes[index].len -= half;
        other.shift(axis.strides.map(|stride| stride * half as i64));
        if axis.strides[side] < 0 {
            std::mem::swap(self, &mut other);
        }
        Some(other)
    }

    /// The bytes that lie back to back on both sides, if nothing is cast.
    pub(crate) fn run_size(&self) -> Option<u64> {
        let [_, last] = self.plane();
        let [width, _] = self.widths();
        let run = if last.strides == [width as i64; 2] { last.len * width } else { width };
        (!self.is_cast()).then_some(run)
    }

    /// Where each such run starts.
    pub(crate) fn runs(&self) -> impl Iterator<Item = [u64; 2]> {
        let is_element = self.run_size() == Some(self.widths()[0]);
        self.corners(&self.axes[..self.axes.len() - usize::from(!is_element)])
    }

    /// The place of each element of the `outer` axes, in each box.
    pub(super) fn corners<'a>(
        &'a self,
        outer: &'a [StridedAxis],
    ) -> impl Iterator<Item = [u64; 2]> {
        let count = outer.iter().map(|axis| axis.len).product();
        let corner = move |start, position| {
            let advance = |(at, left): ([u64; 2], u64), axis: &StridedAxis| {
                let index = (left % axis.len) as i64;
                (moved(at, axis.strides.map(|stride| stride * index)), left / axis.len)
            };
            outer.iter().rev().fold((start, position), advance).0
        };
        self.starts.iter().flat_map(move |&start| (0..count).map(move |it| corner(start, it)))
    }
}

pub(super) fn moved(at: [u64; 2], by: [i64; 2]) -> [u64; 2] {
    [at[0].wrapping_add_signed(by[0]), at[1].wrapping_add_signed(by[1])]
}
