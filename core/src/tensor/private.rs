//! What the file formats, DLPack and the groups in the `tensorferry` crate need beyond the public interface.

use std::ops::{Range, RangeBounds};

use super::{Selection, Tensor, TensorMut, Value};
use crate::device::Device;
use crate::error::Result;
use crate::ops::{Scratch, Source};
use crate::order::Completion;
use crate::portable::MaybeSend;
use crate::shape::{DType, IntoShape, Layout, Shape, Tree};
use crate::strided::{Plan, Strides};
use crate::transfer::{Input, ReadAt};
use crate::{mover, ops};

/// As [`Completion::new`], with a callback that takes its turn among the device's.
pub fn completion_on<'a, T>(
    device: &Device,
    future: impl Future<Output = Result<T>> + MaybeSend + 'a,
) -> Completion<'a, T> {
    device.lazily(future)
}

/// The same for a future that waits for no device, so that a source may wait for it.
pub fn completion_without_device<'a, T>(
    future: impl Future<Output = Result<T>> + MaybeSend + 'a,
) -> Completion<'a, T> {
    Completion::without_device(future)
}

/// For an `operation` that lets go of tensors of `devices` as it runs. Once it is sure to run to its
/// end, a request that finds the host full waits for it.
pub fn releasing<'a, T: MaybeSend + 'a>(
    devices: &[Device],
    operation: Completion<'a, T>,
) -> Completion<'a, T> {
    mover::releasing(devices.iter().map(|device| device.mover().clone()).collect(), operation)
}

/// What [`Options::staging_budget`](crate::Options::staging_budget) has come to.
pub fn staging_budget(device: &Device) -> u64 {
    device.mover().link.staging_budget()
}

/// A tensor to write in pieces, placed as [`Device::load`] places one.
pub async fn reserve(device: &Device, dtype: DType, shape: impl IntoShape) -> Result<TensorMut> {
    let value = Value::blank(device.clone(), Layout::new(dtype, shape)?);
    ops::reserve(value.storage()).await?;
    Ok(TensorMut(Tensor::new(value)))
}

/// As [`reserve`], if the device has room for it now.
pub async fn reserve_if_free(device: &Device, dtype: DType, shape: &Shape) -> Option<TensorMut> {
    let value = Value::blank(device.clone(), Layout::of(dtype, shape.clone()));
    let is_placed = value.layout.size() == 0 || mover::place_if_free(value.storage()).await;
    is_placed.then(|| TensorMut(Tensor::new(value)))
}

/// Writes `elements` of such a tensor, on a device that casts, from `source`, which has them as `narrow` from `offset` on.
/// This evicts nothing.
pub async fn write_widened(
    tensor: &mut TensorMut,
    elements: Range<u64>,
    source: &dyn ReadAt,
    offset: u64,
    narrow: DType,
) -> Result<()> {
    let shape = Shape::new(&[elements.end - elements.start])?;
    let plan = Plan::new(narrow, &shape).cast(tensor.dtype())?;
    let place = Strides::new(elements.start, shape.dims(), &[1]);
    let sources = [Source::Host(Input::source(source).skip(offset))];
    ops::write_selected(&plan, &sources, tensor.0.0.storage(), place, Scratch::Free).await
}

/// The elements that lie `strides` apart in the bytes of a selection that has had no step yet, from
/// element `first` on. They all lie within it.
pub fn with_strides<'a>(
    bytes: Selection<'a>,
    dtype: DType,
    shape: &Shape,
    first: u64,
    strides: &[i64],
) -> Result<Selection<'a>> {
    let layout = Layout::of(dtype, shape.clone());
    let what = format!("{layout} with strides {strides:?}");
    let plan = Plan::with_strides(layout, Strides::new(first, shape.dims(), strides));
    Ok(bytes.with_plan(plan.checked(what)?))
}

/// A plan of the elements that lie `strides` apart in its source. They are whole bytes, and all lie
/// within it.
pub fn strided_plan(dtype: DType, shape: &Shape, strides: &[i64]) -> Plan {
    Plan::with_strides(Layout::of(dtype, shape.clone()), Strides::new(0, shape.dims(), strides))
}

/// A tensor of zeros that takes no memory until it is used.
pub fn blank(device: &Device, dtype: DType, shape: Shape) -> Result<Tensor> {
    Ok(Tensor::new(Value::blank(device.clone(), Layout::new(dtype, shape)?)))
}

/// A view of a tensor as one dimension of bytes.
pub fn as_bytes(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.view(Layout::new(DType::U8, [tensor.byte_len()])?, 0))
}

/// As [`Tensor::is_on_device`].
pub fn is_on_device(tensor: &TensorMut) -> bool {
    tensor.0.is_on_device()
}

/// Copies the bytes of `source` to `offset` in `target`, whatever their dtypes.
pub fn copy_bytes<'a>(
    source: &'a Tensor,
    target: &'a mut TensorMut,
    offset: u64,
) -> Completion<'a, ()> {
    let checked = target.0.layout().check_range(offset, source.byte_len());
    target.copy_to_offset(checked.map(|()| offset), source)
}

/// Replaces `len` bytes from `offset` on with the first of `source`, which is read as [`Device::load`] reads one.
pub async fn write_part(
    tensor: &mut TensorMut,
    offset: u64,
    len: u64,
    source: &dyn ReadAt,
) -> Result<()> {
    tensor.0.layout().check_range(offset, len)?;
    ops::write(tensor.0.0.storage(), offset, len, Input::source(source)).await
}

/// Refuses a tree that is deeper than the limit.
pub fn check_depth<T>(tree: &Tree<T>) -> Result<()> {
    tree.check_depth()
}

/// The shape that [`Tensor::reshape`] gives.
pub fn reshaped(dtype: DType, shape: &Shape, new: impl IntoShape) -> Result<Shape> {
    Ok(Layout::of(dtype, shape.clone()).reshaped(new)?.shape)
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
