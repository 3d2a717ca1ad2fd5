use std::fmt;

use super::{Tensor, Value};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::ops;
use crate::order::Completion;
use crate::portable::MaybeSend;
use crate::shape::{Element, Layout};
use crate::transfer::Input;

/// A tensor with one owner, who may write it.
///
/// A write is ordered behind all earlier uses, and completes once it is queued. One that is
/// refused before its first byte changes nothing. One that is dropped or finds no room half way leaves
/// its range unspecified, and one that the device fails there fails the tensor.
pub struct TensorMut(pub(crate) Tensor);

impl TensorMut {
    layout_accessors!();

    fn layout(&self) -> &Layout {
        self.0.layout()
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// As [`Tensor::allocated_size`].
    pub fn allocated_size(&self) -> u64 {
        self.0.allocated_size()
    }

    /// The name of the allocator that its device memory comes from.
    pub fn allocator_name(&self) -> &str {
        self.0.allocator_name()
    }

    /// Makes it immutable and shareable, without a copy.
    pub fn freeze(self) -> Tensor {
        self.0
    }

    /// Replaces all elements. `values` must match the dtype and be exactly as long.
    pub fn write<'a, T: Element>(&'a mut self, values: &'a [T]) -> Completion<'a, ()> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let checked = self.layout().check_element::<T>();
        let checked = checked.and_then(|()| self.layout().check_whole(bytes.len() as u64));
        self.change(checked, |value, ()| {
            ops::write(value.storage(), 0, bytes.len() as u64, Input::slice(bytes))
        })
    }

    /// Replaces the bytes from `offset` on with `bytes`.
    pub fn write_bytes<'a>(&'a mut self, offset: u64, bytes: &'a [u8]) -> Completion<'a, ()> {
        let checked = self.layout().check_range(offset, bytes.len() as u64);
        self.change(checked, move |value, ()| {
            ops::write(value.storage(), offset, bytes.len() as u64, Input::slice(bytes))
        })
    }

    /// Replaces all elements with those of `source`, which has the same dtype and size, on any device.
    pub fn copy_from<'a>(&'a mut self, source: &'a Tensor) -> Completion<'a, ()> {
        let checked = self.layout().check_dtype(source.dtype()).and_then(|()| {
            if source.shape().element_count() == self.shape().element_count() {
                return Ok(0);
            }
            let from = source.layout();
            let to = self.layout();
            let message =
                format!("{from} has {} bytes, but {to} has {} bytes", from.size(), to.size());
            Err(Error::new(ErrorKind::OutOfBounds, message))
        });
        self.copy_to_offset(checked, source)
    }

    /// Replaces the rows from `first_row` on with all rows of `source`, whose dtype and other
    /// dimensions are the same.
    pub fn copy_rows_from<'a>(
        &'a mut self,
        first_row: u64,
        source: &'a Tensor,
    ) -> Completion<'a, ()> {
        let checked = self.layout().check_dtype(source.dtype()).and_then(|()| {
            let count = source.shape().dims().first().copied().unwrap_or(0);
            let (rows, bytes) = self.layout().rows(first_row..first_row.saturating_add(count))?;
            if rows != *source.layout() {
                return Err(Error::invalid(format!(
                    "the rows of {} are not those of {}",
                    source.layout(),
                    self.layout()
                )));
            }
            Ok(bytes.start)
        });
        self.copy_to_offset(checked, source)
    }

    /// As [`Tensor::to_vec`].
    pub fn to_vec<T: Element>(&self) -> Completion<'_, Vec<T>> {
        self.device().lazily(self.0.0.to_vec())
    }

    /// As [`Tensor::read_into`].
    pub fn read_into<'a, T: Element>(&'a self, target: &'a mut [T]) -> Completion<'a, ()> {
        self.0.read_into(target)
    }

    /// As [`Tensor::read_bytes`].
    pub fn read_bytes<'a>(&'a self, offset: u64, target: &'a mut [u8]) -> Completion<'a, ()> {
        self.0.read_bytes(offset, target)
    }

    pub(super) fn copy_to_offset<'a>(
        &'a mut self,
        offset: Result<u64>,
        source: &'a Tensor,
    ) -> Completion<'a, ()> {
        self.change(offset, |value, offset| {
            ops::copy(source.0.storage(), source.0.range(), value.storage(), offset)
        })
    }

    fn change<'a, C, F>(
        &'a mut self,
        checked: Result<C>,
        write: impl FnOnce(&'a Value, C) -> F,
    ) -> Completion<'a, ()>
    where
        F: Future<Output = Result<()>> + MaybeSend + 'a,
    {
        let device = self.device().clone();
        let writing = checked.map(|checked| write(&self.0.0, checked));
        device.lazily(async move { writing?.await })
    }
}

impl From<TensorMut> for Tensor {
    fn from(tensor: TensorMut) -> Self {
        tensor.freeze()
    }
}

impl fmt::Debug for TensorMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.describe("TensorMut", f)
    }
}
