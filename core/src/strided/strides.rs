//! Where the elements of an array lie in another. Everything here counts elements.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::error::{Error, ErrorKind, Result};
use crate::shape::Layout;

/// A range of each dimension.
pub(crate) type Bounds = SmallVec<[Range<u64>; 4]>;

#[derive(Clone, Debug)]
pub(super) struct Dim {
    pub len: u64,
    pub stride: i64,
    /// How many strides along each element is, where they are not evenly spaced.
    pub indices: Option<Arc<[u64]>>,
}

impl Dim {
    pub fn index(&self, position: u64) -> u64 {
        self.indices.as_ref().map_or(position, |indices| indices[position as usize])
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Strides {
    pub(super) offset: i64,
    pub(super) dims: SmallVec<[Dim; 4]>,
}

impl Strides {
    pub fn new(offset: u64, dims: &[u64], strides: &[i64]) -> Self {
        let dim = |(&len, &stride)| Dim { len, stride, indices: None };
        Self { offset: offset as i64, dims: dims.iter().zip(strides).map(dim).collect() }
    }

    pub fn row_major(dims: &[u64]) -> Self {
        let stride = |next| dims[next..].iter().product::<u64>() as i64;
        Self::new(0, dims, &(1..=dims.len()).map(stride).collect::<SmallVec<[_; 4]>>())
    }

    pub fn lens(&self) -> SmallVec<[u64; 4]> {
        self.dims.iter().map(|dim| dim.len).collect()
    }

    pub fn count(&self) -> u64 {
        self.dims.iter().map(|dim| dim.len).product()
    }

    /// Where the elements start, if they lie back to back and in order.
    pub fn contiguous_start(&self) -> Option<u64> {
        let mut inner = 1;
        for dim in self.dims.iter().rev().filter(|dim| dim.len > 1) {
            if dim.indices.is_some() || dim.stride != inner {
                return None;
            }
            inner *= dim.len as i64;
        }
        Some(self.offset as u64)
    }

    /// Keeps `count` elements of a dimension, `step` apart. `count` is not zero.
    pub fn take(&mut self, axis: usize, first: u64, count: u64, step: i64) {
        let dim = &mut self.dims[axis];
        if count == dim.len && step == 1 {
            return;
        } else if dim.indices.is_some() {
            let position = |n| first.wrapping_add_signed(n * step);
            return self.gather(axis, (0..count as i64).map(position));
        }
        self.offset += first as i64 * dim.stride;
        dim.stride *= if count > 1 { step } else { 1 };
        dim.len = count;
    }

    /// Keeps these elements of a dimension, in this order. There is at least one.
    pub fn gather(&mut self, axis: usize, positions: impl Iterator<Item = u64>) {
        let dim = &mut self.dims[axis];
        let indices: Arc<[u64]> = positions.map(|position| dim.index(position)).collect();
        let step = indices.get(1).map_or(1, |&second| second as i64 - indices[0] as i64);
        dim.len = indices.len() as u64;
        if indices.windows(2).all(|pair| pair[1] as i64 - pair[0] as i64 == step) {
            self.offset += indices[0] as i64 * dim.stride;
            dim.stride *= step;
            dim.indices = None;
        } else {
            dim.indices = Some(indices);
        }
    }

    pub fn permuted(&self, axes: &[usize]) -> Self {
        Self {
            offset: self.offset,
            dims: axes.iter().map(|&axis| self.dims[axis].clone()).collect(),
        }
    }

    /// No range is empty.
    pub fn cropped(&self, bounds: &[Range<u64>]) -> Self {
        let mut part = self.clone();
        for (axis, range) in bounds.iter().enumerate() {
            part.take(axis, range.start, range.end - range.start, 1);
        }
        part
    }

    /// The permutation in which the elements come in the order of memory.
    pub fn memory_order(&self) -> SmallVec<[usize; 4]> {
        let mut axes: SmallVec<[_; 4]> = (0..self.dims.len()).collect();
        axes.sort_by_key(|&axis| std::cmp::Reverse(self.dims[axis].stride.abs()));
        axes
    }

    /// Whether a dimension moves less far in memory than a later one does, which is the last one, or
    /// leaves runs of fewer than `least_run` elements.
    pub fn is_transposed(&self, least_run: u64) -> bool {
        let moves = |dim: &&Dim| dim.len > 1 && dim.stride != 0;
        let strides: SmallVec<[_; 4]> =
            self.dims.iter().filter(moves).map(|dim| dim.stride.unsigned_abs()).collect();
        strides.last().is_some_and(|last| strides.iter().any(|stride| stride < last))
            || strides.windows(2).any(|pair| pair[0] < pair[1].min(least_run))
    }

    /// Whether each element lies behind the one before it.
    pub fn is_forwards(&self) -> bool {
        let dims = self.dims.iter().filter(|dim| dim.len > 1);
        let rises = |dim: &Dim| dim.indices.as_ref().is_none_or(|it| it.is_sorted_by(|a, b| a < b));
        dims.clone().all(|dim| dim.stride > 0 && rises(dim))
            && dims.is_sorted_by(|outer, inner| outer.stride > inner.stride)
    }
}

/// Cuts a range of row-major positions into boxes of at most `most` elements, each with where it starts.
pub(crate) fn slabs(
    dims: &[u64],
    mut range: Range<u64>,
    most: u64,
) -> impl Iterator<Item = (u64, Bounds)> {
    std::iter::from_fn(move || {
        let start = Some(range.start).filter(|&start| start < range.end)?;
        let most = most.min(range.end - start);
        let mut inner = dims.iter().product::<u64>();
        let mut bounds = Bounds::new();
        for &dim in dims {
            inner /= dim;
            let index = start / inner % dim;
            // The first dimension that whole steps can be taken along. All later ones are whole.
            if inner <= most && start.is_multiple_of(inner) {
                bounds.push(index..dim.min(index + most / inner));
                bounds.extend(dims[bounds.len()..].iter().map(|&dim| 0..dim));
                break;
            }
            bounds.push(index..index + 1);
        }
        range.start += bounds.iter().map(|range| range.end - range.start).product::<u64>();
        Some((start, bounds))
    })
}

/// Checks that each index is a row of `layout`.
pub(crate) fn checked_rows<I: Copy + TryInto<u64> + Debug>(
    layout: &Layout,
    indices: &[I],
) -> Result<Vec<u64>> {
    let count = layout.row_count()?;
    let check = |(position, &index): (usize, &I)| {
        index.try_into().ok().filter(|&row| row < count).ok_or_else(|| {
            let message =
                format!("{layout} has no row {index:?} (position {position} among the indices)");
            Error::new(ErrorKind::OutOfBounds, message)
        })
    };
    indices.iter().enumerate().map(check).collect()
}
