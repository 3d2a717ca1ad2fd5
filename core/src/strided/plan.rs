//! What a selection is made of, and every check of it.

use std::fmt::Debug;
use std::ops::{Range, RangeBounds};

use smallvec::SmallVec;

use super::strides::{Bounds, Dim};
use super::{End, StridedCopy, Strides, cast, checked_rows, slabs};
use crate::error::{Error, ErrorKind, Result};
use crate::shape::{DType, IntoShape, Layout, Shape};
use crate::units::KIB;

/// What one thread fills at a time. A part that is no larger is read in one go, in whatever order.
const PIECE: u64 = 256 * KIB;

/// Where each element of an array comes from. Sources are known by number.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) layout: Layout,
    /// They tile the array, and none is empty.
    pub(crate) parts: Vec<Part>,
    sources: usize,
}

/// A box of the array that comes from one source.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub source: usize,
    /// The source's.
    pub dtype: DType,
    pub strides: Strides,
    /// Where the box starts in the array.
    corner: SmallVec<[u64; 4]>,
    /// How many elements the source has.
    source_len: u64,
}

impl Part {
    /// Its place in the array.
    pub fn bounds(&self) -> Bounds {
        self.corner.iter().zip(&self.strides.dims).map(|(&at, dim)| at..at + dim.len).collect()
    }

    /// Whether reading it piece by piece would go over all of its source for each piece.
    pub fn is_scattered(&self) -> bool {
        let bits = self.dtype.bits();
        self.strides.count() * bits / 8 > PIECE
            && self.strides.is_transposed(StridedCopy::SMALL_GAP * 8 / bits)
    }

    /// The same box of a source that holds just its elements, in row-major order.
    pub fn staged(&self, source: usize, dtype: DType) -> Self {
        Self { source, dtype, strides: Strides::row_major(&self.strides.lens()), ..self.clone() }
    }

    /// A plan of just this part, as `dtype`, with its dimensions in `order`.
    pub fn alone(&self, order: &[usize], dtype: DType) -> Plan {
        let strides = self.strides.permuted(order);
        let layout = Layout::new(dtype, &strides.lens()[..]).expect("it is part of an array");
        let part = Self { strides, corner: SmallVec::from_elem(0, order.len()), ..*self };
        Plan { layout, parts: vec![part], sources: self.source + 1 }
    }

    /// What lies within `bounds`, in an array that starts there.
    fn cropped(&self, bounds: &[Range<u64>]) -> Option<Self> {
        let mut corner = SmallVec::new();
        let mut own = Bounds::new();
        for ((&at, dim), range) in self.corner.iter().zip(&self.strides.dims).zip(bounds) {
            let start = at.max(range.start);
            let end = Some((at + dim.len).min(range.end)).filter(|&end| start < end)?;
            corner.push(start - range.start);
            own.push(start - at..end - at);
        }
        Some(Self { strides: self.strides.cropped(&own), corner, ..*self })
    }
}

impl Plan {
    /// All of source 0.
    pub fn new(dtype: DType, shape: &Shape) -> Self {
        Self::with_strides(Layout::of(dtype, shape.clone()), Strides::row_major(shape.dims()))
    }

    /// The same with any strides, which stay within source 0.
    pub(crate) fn with_strides(layout: Layout, strides: Strides) -> Self {
        let source_len = layout.shape.element_count();
        let corner = SmallVec::from_elem(0, layout.shape.rank());
        let part = Part { source: 0, dtype: layout.dtype, strides, corner, source_len };
        Self { layout, parts: (source_len > 0).then_some(part).into_iter().collect(), sources: 1 }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The dimensions.
    pub fn shape(&self) -> &Shape {
        &self.layout.shape
    }

    /// As [`Selection::slice`](crate::Selection::slice).
    pub fn slice(self, axis: usize, range: impl RangeBounds<u64>) -> Result<Self> {
        let dim = self.dim(axis)?;
        let Range { start, end } = crate::shape::resolve(range, dim);
        let what = format!("the range {start}..{end} of axis {axis} of {}", self.layout);
        if start > end || end > dim {
            return Err(Error::new(
                ErrorKind::OutOfBounds,
                format!("{what} is not within 0..{dim}"),
            ));
        }
        let mut bounds: Bounds = self.shape().dims().iter().map(|&dim| 0..dim).collect();
        bounds[axis] = start..end;
        self.cropped(&bounds).checked(what)
    }

    /// As [`Selection::step_by`](crate::Selection::step_by).
    pub fn step_by(mut self, axis: usize, step: i64) -> Result<Self> {
        let dim = self.dim(axis)?;
        let what = format!("a step of {step} along axis {axis} of {}", self.layout);
        if step == 0 {
            return Err(Error::invalid(format!("{what} is no step: it cannot be zero")));
        }
        let size = step.unsigned_abs().min(dim.max(1));
        self.parts.retain_mut(|part| {
            let len = part.strides.dims[axis].len;
            let mut at = part.corner[axis];
            if step < 0 {
                part.strides.take(axis, len - 1, len, -1);
                at = dim - at - len;
            }
            let kept = at.div_ceil(size)..(at + len).div_ceil(size);
            part.corner[axis] = kept.start;
            if !kept.is_empty() {
                part.strides.take(axis, kept.start * size - at, kept.end - kept.start, size as i64);
            }
            !kept.is_empty()
        });
        self.resized(axis, dim.div_ceil(size))?.checked(what)
    }

    /// As [`Selection::permute`](crate::Selection::permute).
    pub fn permute(mut self, axes: &[usize]) -> Result<Self> {
        let dims = self.shape().dims();
        let what = format!("the order {axes:?} of the axes of {}", self.layout);
        if axes.len() != dims.len() || !(0..dims.len()).all(|axis| axes.contains(&axis)) {
            let rank = dims.len();
            return Err(Error::invalid(format!("{what} does not name each of 0..{rank} once")));
        }
        let dims: Vec<_> = axes.iter().map(|&axis| dims[axis]).collect();
        self.layout = Layout::new(self.dtype(), dims)?;
        for part in &mut self.parts {
            part.strides = part.strides.permuted(axes);
            part.corner = axes.iter().map(|&axis| part.corner[axis]).collect();
        }
        self.checked(what)
    }

    /// As [`Selection::gather_rows`](crate::Selection::gather_rows).
    pub fn gather_rows<I: Copy + TryInto<u64> + Debug>(mut self, indices: &[I]) -> Result<Self> {
        let rows = checked_rows(&self.layout, indices)?;
        let what = format!("gathering rows of {}", self.layout);
        for part in std::mem::take(&mut self.parts) {
            let own = part.bounds().swap_remove(0);
            let mut at = 0;
            for run in rows.chunk_by(|a, b| own.contains(a) == own.contains(b)) {
                if own.contains(&run[0]) {
                    let mut part = part.clone();
                    part.strides.gather(0, run.iter().map(|row| row - own.start));
                    part.corner[0] = at;
                    self.parts.push(part);
                }
                at += run.len() as u64;
            }
        }
        self.resized(0, rows.len() as u64)?.checked(what)
    }

    /// As [`Selection::cast`](crate::Selection::cast).
    pub fn cast(self, dtype: DType) -> Result<Self> {
        if dtype != self.dtype() {
            cast::check(self.dtype(), dtype)?;
            if self.parts.iter().any(|part| !cast::is_exact(part.dtype, self.dtype())) {
                let rounded = &self.layout;
                return Err(Error::invalid(format!(
                    "{rounded} is rounded already, and one transfer cannot cast it again, to {dtype}"
                )));
            }
        }
        Ok(self.with_dtype(dtype))
    }

    /// As [`Selection::concat`](crate::Selection::concat). Each plan's sources follow those of the
    /// plan before it.
    pub fn concat(axis: usize, plans: Vec<Self>) -> Result<Self> {
        let first =
            plans.first().ok_or_else(|| Error::invalid("there is nothing to concatenate"))?;
        first.dim(axis)?;
        let mut whole = Self { layout: first.layout.clone(), parts: Vec::new(), sources: 0 };
        let others = |plan: &Self| {
            let dims = plan.shape().dims().iter().enumerate();
            dims.map(|(index, &dim)| (index != axis).then_some(dim)).collect::<Vec<_>>()
        };
        let mut len = 0u64;
        for (index, plan) in plans.into_iter().enumerate() {
            let is_same_dtype = plan.dtype() == whole.dtype();
            if !is_same_dtype || others(&plan) != others(&whole) {
                let kind =
                    if is_same_dtype { ErrorKind::InvalidInput } else { ErrorKind::DTypeMismatch };
                let message = format!(
                    "part {index} is {}, and part 0 is {}: only axis {axis} may differ",
                    plan.layout, whole.layout
                );
                return Err(Error::new(kind, message));
            }
            let end = len.saturating_add(plan.dim(axis)?);
            for mut part in plan.parts {
                part.corner[axis] = part.corner[axis].saturating_add(len);
                part.source += whole.sources;
                whole.parts.push(part);
            }
            whole.sources += plan.sources;
            len = end;
        }
        let what = format!("concatenating {} along axis {axis}", whole.layout);
        whole.resized(axis, len)?.checked(what)
    }

    /// The same elements before their cast, if that widens them all from one dtype.
    pub fn before_widening(&self) -> Option<Self> {
        let narrow =
            Some(self.parts.first()?.dtype).filter(|it| it.bits() < self.dtype().bits())?;
        self.parts.iter().all(|part| part.dtype == narrow).then(|| self.clone().with_dtype(narrow))
    }

    /// Whether it is best read in large slabs, since each may cost a pass over a source.
    pub fn is_scattered(&self) -> bool {
        self.parts.iter().any(Part::is_scattered)
    }

    /// The sources that it does not read from their start to their end.
    pub fn sources_out_of_order(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().filter(|part| !part.strides.is_forwards()).map(|part| part.source)
    }

    /// The same bytes with a dtype that has whole ones, which every way of running a plan needs.
    pub fn in_whole_bytes(&self) -> Self {
        self.folded().expect("each step has checked that it splits no byte")
    }

    /// The source and the offset of its bytes there, if it is a plain range of one.
    pub fn as_range(&self) -> Option<(usize, u64)> {
        let part = self.only_part().filter(|part| part.dtype == self.dtype())?;
        Some((part.source, part.strides.contiguous_start()? * part.dtype.bits() / 8))
    }

    /// The size of the first box in a range of its bytes, of those that have at most `most`.
    pub fn first_slab(&self, bytes: Range<u64>, most: u64) -> u64 {
        let width = self.dtype().bits() / 8;
        let mut slabs =
            slabs(self.shape().dims(), bytes.start / width..bytes.end / width, most / width);
        slabs.nth(1).map_or(bytes.end, |(next, _)| next * width) - bytes.start
    }

    /// The copies that bring a range of its bytes, which is whole elements, to the start of a buffer.
    /// Each comes with its source.
    pub fn copies(&self, bytes: Range<u64>) -> impl Iterator<Item = (usize, StridedCopy)> {
        let width = self.dtype().bits() / 8;
        let elements = bytes.start / width..bytes.end / width;
        slabs(self.shape().dims(), elements, u64::MAX).flat_map(move |(start, bounds)| {
            let Self { layout, parts, .. } = self.cropped(&bounds);
            let slab = Strides::row_major(layout.shape.dims());
            let offset = start * width - bytes.start;
            parts.into_iter().map(move |part| {
                let strides = slab.cropped(&part.bounds());
                let dst = End { dtype: layout.dtype, strides, offset };
                let src = End { dtype: part.dtype, strides: part.strides, offset: 0 };
                (part.source, StridedCopy::between(&src, &dst, 0))
            })
        })
    }

    /// Fills `buffer` with the bytes from `offset` on, which may begin and end within elements. `run`
    /// runs one of the [copies](Self::copies).
    pub fn read_at(
        &self,
        mut offset: u64,
        mut buffer: &mut [u8],
        run: impl Fn(usize, StridedCopy, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let width = self.dtype().bits() / 8;
        let fill = |start: u64, elements: &mut [u8]| {
            let mut copies = self.copies(start..start + elements.len() as u64);
            copies.try_for_each(|(source, copy)| run(source, copy, elements))
        };
        while !buffer.is_empty() {
            let skipped = (offset % width) as usize;
            let mut len = buffer.len() - buffer.len() % width as usize;
            if skipped == 0 && len > 0 {
                fill(offset, &mut buffer[..len])?;
            } else {
                let element = &mut [0; 16][..width as usize];
                fill(offset - skipped as u64, element)?;
                len = buffer.len().min(element.len() - skipped);
                buffer[..len].copy_from_slice(&element[skipped..][..len]);
            }
            buffer = &mut buffer[len..];
            offset += len as u64;
        }
        Ok(())
    }

    /// Its part, if it has just one.
    pub(crate) fn only_part(&self) -> Option<&Part> {
        self.parts.first().filter(|_| self.parts.len() == 1)
    }

    pub(crate) fn cropped(&self, bounds: &[Range<u64>]) -> Self {
        let dims: SmallVec<[_; 4]> = bounds.iter().map(|range| range.end - range.start).collect();
        let layout = Layout::new(self.dtype(), &dims[..]).expect("it has no more elements");
        let parts = self.parts.iter().filter_map(|part| part.cropped(bounds)).collect();
        Self { layout, parts, sources: self.sources }
    }

    fn with_dtype(self, dtype: DType) -> Self {
        Self { layout: Layout::of(dtype, self.layout.shape), ..self }
    }

    fn dim(&self, axis: usize) -> Result<u64> {
        self.shape().dims().get(axis).copied().ok_or_else(|| {
            Error::new(ErrorKind::OutOfBounds, format!("{} has no axis {axis}", self.layout))
        })
    }

    fn resized(self, axis: usize, len: u64) -> Result<Self> {
        let mut dims = self.shape().dims().to_vec();
        dims[axis] = len;
        Ok(Self { layout: Layout::of(self.dtype(), dims.into_shape()?), ..self })
    }

    pub(crate) fn checked(self, what: String) -> Result<Self> {
        if self.dtype().bits() < 8 && self.folded().is_none() {
            return Err(Error::invalid(format!("{what} would split a byte")));
        }
        Ok(self)
    }

    /// Narrow elements become bytes, with as few of the last dimensions joined as makes them whole.
    fn folded(&self) -> Option<Self> {
        if self.dtype().bits() >= 8 {
            return Some(self.clone());
        }
        (0..=self.shape().rank().saturating_sub(1)).rev().find_map(|kept| self.folded_after(kept))
    }

    fn folded_after(&self, kept: usize) -> Option<Self> {
        let bits = self.dtype().bits() as i64;
        let bytes = |elements: i64| (elements * bits % 8 == 0).then_some(elements * bits / 8);
        let (outer, joined) = self.shape().dims().split_at(kept);
        let row = joined.iter().product::<u64>();
        let fold = |part: &Part| {
            let (dims, run) = part.strides.dims.split_at(kept);
            let run = Strides { offset: part.strides.offset, dims: run.iter().cloned().collect() };
            let at =
                Strides::row_major(joined).cropped(&part.bounds()[kept..]).contiguous_start()?;
            // The last byte of a source may be partly used, if it is the result's last too.
            let is_last = kept == 0
                && at + run.count() == row
                && run.contiguous_start()? + run.count() == part.source_len;
            let len = match is_last {
                true => (run.count() * bits as u64).div_ceil(8),
                false => run.contiguous_start().and(bytes(run.count() as i64))? as u64,
            };
            let dim = |dim: &Dim| {
                let stride = if dim.len > 1 { bytes(dim.stride)? } else { 0 };
                Some(Dim { stride, ..dim.clone() })
            };
            let dims = dims.iter().map(dim).chain([Some(Dim { len, stride: 1, indices: None })]);
            let corner = part.corner[..kept].iter().copied().chain([bytes(at as i64)? as u64]);
            Some(Part {
                dtype: DType::U8,
                strides: Strides { offset: bytes(run.offset)?, dims: dims.collect::<Option<_>>()? },
                corner: corner.collect(),
                ..*part
            })
        };
        let parts = self.parts.iter().map(fold).collect::<Option<_>>()?;
        let dims = [outer, &[(row * bits as u64).div_ceil(8)]].concat();
        Some(Self { layout: Layout::new(DType::U8, dims).ok()?, parts, sources: self.sources })
    }
}
