//! What the file formats of the `tensorferry` crate need beyond the public interface.

use std::ops::{Range, RangeBounds};

use super::{Tensor, TensorMut, Value};
use crate::device::Device;
use crate::error::Result;
use crate::order::Completion;
use crate::portable::MaybeSend;
use crate::shape::{DType, IntoShape, Layout, Shape};

impl Device {
    /// As [`Completion::new`], with a callback that takes its turn among this device's.
    #[doc(hidden)]
    pub fn completion<'a, T>(
        &self,
        future: impl Future<Output = Result<T>> + MaybeSend + 'a,
    ) -> Completion<'a, T> {
        self.lazily(future)
    }

    /// A tensor to write in pieces, placed as [`load`](Self::load) places one.
    #[doc(hidden)]
    pub fn reserve(&self, dtype: DType, shape: impl IntoShape) -> Completion<'static, TensorMut> {
        let (device, layout) = (self.clone(), Layout::new(dtype, shape));
        self.lazily(async move {
            let value = Value::blank(device, layout?);
            value.storage.reserve().await?;
            Ok(TensorMut(Tensor::new(value)))
        })
    }
}

impl Shape {
    /// The bytes of a tensor with this shape.
    #[doc(hidden)]
    pub fn size_as(&self, dtype: DType) -> u64 {
        Layout { dtype, shape: self.clone() }.size()
    }

    /// The shape that [`Tensor::rows`] gives, and where those bytes lie.
    #[doc(hidden)]
    pub fn rows_as(&self, dtype: DType, rows: impl RangeBounds<u64>) -> Result<(Self, Range<u64>)> {
        let (layout, bytes) = Layout { dtype, shape: self.clone() }.rows(rows)?;
        Ok((layout.shape, bytes))
    }
}
