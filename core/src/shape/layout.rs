use std::fmt;
use std::ops::{Bound, Range, RangeBounds};

use super::{DType, Element, IntoShape, Shape};
use crate::error::{Error, ErrorKind, Result};

/// A dtype with a shape, and every check of an access against them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub dtype: DType,
    pub shape: Shape,
    size: u64,
}

impl Layout {
    #[inline]
    pub fn new(dtype: DType, shape: impl IntoShape) -> Result<Self> {
        Ok(Self::of(dtype, shape.into_shape()?))
    }

    #[inline]
    pub fn of(dtype: DType, shape: Shape) -> Self {
        Self { dtype, size: shape.byte_len_as(dtype), shape }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn check_element<T: Element>(&self) -> Result<()> {
        self.check_dtype(super::dtype_of::<T>())
    }

    pub fn check_dtype(&self, dtype: DType) -> Result<()> {
        if dtype == self.dtype {
            return Ok(());
        }
        Err(Error::new(ErrorKind::DTypeMismatch, format!("the tensor is {self}, not {dtype}")))
    }

    /// Checks that `len` bytes are exactly the tensor.
    pub fn check_whole(&self, len: u64) -> Result<()> {
        let size = self.size();
        if len == size {
            return Ok(());
        }
        Err(out_of_bounds(format!("{self} takes {size} bytes, but the host data has {len} bytes")))
    }

    /// Checks that `len` bytes from `offset` lie inside the tensor.
    pub fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        let size = self.size();
        if offset.checked_add(len).is_some_and(|end| end <= size) {
            return Ok(());
        }
        Err(out_of_bounds(format!(
            "{len} bytes at offset {offset} do not fit in {self}, which has {size} bytes"
        )))
    }

    pub fn reshaped(&self, shape: impl IntoShape) -> Result<Self> {
        let new = Self::new(self.dtype, shape)?;
        let [has, needs] = [self, &new].map(|layout| layout.shape.element_count());
        if has == needs {
            return Ok(new);
        }
        Err(Error::invalid(format!("{self} has {has} elements, but {} has {needs}", new.shape)))
    }

    pub fn reinterpreted(&self, dtype: DType) -> Result<Self> {
        let mut dims = self.shape.dims().to_vec();
        let bits = dims.last().unwrap_or(&1) * self.dtype.bits();
        match dims.last_mut() {
            _ if dtype.bits() == self.dtype.bits() => {}
            Some(last) if bits.is_multiple_of(dtype.bits()) => *last = bits / dtype.bits(),
            Some(_) => {
                return Err(Error::invalid(format!(
                    "the last dimension of {self} has {bits} bits, which are no whole number of {dtype}"
                )));
            }
            None => {
                return Err(Error::invalid(format!(
                    "{self} has no dimension to grow or shrink for {dtype}: reshape it to [1] first"
                )));
            }
        }
        Self::new(dtype, dims)
    }

    pub fn row_count(&self) -> Result<u64> {
        self.shape.dims().first().copied().ok_or_else(|| Error::invalid("a scalar has no rows"))
    }

    /// The layout of a range of the outermost dimension, and where its bytes lie.
    pub fn rows(&self, rows: impl RangeBounds<u64>) -> Result<(Self, Range<u64>)> {
        let count = self.row_count()?;
        let row = &self.shape.dims()[1..];
        let Range { start, end } = resolve(rows, count);
        if start > end || end > count {
            return Err(out_of_bounds(format!("rows {start}..{end} are not within {self}")));
        }
        let part = Self::of(self.dtype, self.shape.with_rows(end - start));
        let row_bits = row.iter().product::<u64>() * self.dtype.bits();
        let on_a_byte = |row: u64| (row * row_bits).is_multiple_of(8);
        if start < end && !(on_a_byte(start) && (on_a_byte(end) || end == count)) {
            return Err(Error::invalid(format!("rows {start}..{end} of {self} split a byte")));
        }
        let offset = start * row_bits / 8;
        let bytes = offset..offset + part.size();
        Ok((part, bytes))
    }
}

/// Where a range of `len` elements starts and ends. That is not checked.
pub(crate) fn resolve(range: impl RangeBounds<u64>, len: u64) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(&at) => at,
        Bound::Excluded(&at) => at.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&at) => at.saturating_add(1),
        Bound::Excluded(&at) => at,
        Bound::Unbounded => len,
    };
    start..end
}

fn out_of_bounds(message: String) -> Error {
    Error::new(ErrorKind::OutOfBounds, message)
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}
