//! What the file formats of the `tensorferry` crate need beyond the public interface.

use std::ops::{Range, RangeBounds};

use super::{Tensor, TensorMut, Value};
use crate::device::Device;
use crate::error::Result;
use crate::order::Completion;
use crate::portable::MaybeSend;
use crate::shape::{DType, IntoShape, Layout, Shape};
use crate::{mover, ops};

/// As [`Completion::new`], with a callback that takes its turn among the device's.
pub fn completion_on<'a, T>(
    device: &Device,
    future: impl Future<Output = Result<T>> + MaybeSend + 'a,
) -> Completion<'a, T> {
    device.lazily(future)
}

/// For an `operation` that lets go of tensors of `devices` as it runs. Once it is sure to run to its
/// end, a request that finds the host full waits for it.
pub fn releasing<'a, T: MaybeSend + 'a>(
    devices: &[Device],
    operation: Completion<'a, T>,
) -> Completion<'a, T> {
    mover::releasing(devices.iter().map(|device| device.mover().clone()).collect(), operation)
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
