//! What the file formats of the `tensorferry` crate need beyond the public interface.

use std::ops::{Range, RangeBounds};

use super::{Tensor, TensorMut, Value};
use crate::device::Device;
use crate::error::Result;
use crate::ops;
use crate::order::Completion;
use crate::portable::MaybeSend;
use crate::shape::{DType, IntoShape, Layout, Shape};

/// As [`Completion::new`], with a callback that takes its turn among the device's.
pub fn completion_on<'a, T>(
    device: &Device,
    future: impl Future<Output = Result<T>> + MaybeSend + 'a,
) -> Completion<'a, T> {
    device.lazily(future)
}

/// A tensor to write in pieces, placed as [`Device::load`] places one.
pub async fn reserve(device: &Device, dtype: DType, shape: impl IntoShape) -> Result<TensorMut> {
    let value = Value::blank(device.clone(), Layout::new(dtype, shape)?);
    ops::reserve(&value.storage).await?;
    Ok(TensorMut(Tensor::new(value)))
}

/// The shape that [`Tensor::rows`] gives, and where those bytes lie.
pub fn rows_of(
    dtype: DType,
    shape: &Shape,
    rows: impl RangeBounds<u64>,
) -> Result<(Shape, Range<u64>)> {
    let (layout, bytes) = Layout::new(dtype, shape)?.rows(rows)?;
    Ok((layout.shape, bytes))
}
