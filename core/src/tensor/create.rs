//! The ways in which a device makes a tensor.

use super::{HostTensor, Tensor, TensorMut, Value};
use crate::device::Device;
use crate::error::Result;
use crate::order::Completion;
use crate::portable::MaybeSend;
use crate::shape::{DType, Element, IntoShape, Layout, dtype_of};
use crate::swap::{Access, Storage};
use crate::transfer::{Input, ReadAt, Target};

impl Device {
    /// Copies `values` to the device: a borrowed slice, or an owned buffer such as a `Vec`.
    ///
    /// This completes when the last byte is queued, and `values` is no longer needed. It evicts
    /// other tensors if it must. Data that is larger than the budget stays on the host.
    pub fn upload<'a, T: Element>(
        &self,
        values: impl AsRef<[T]> + MaybeSend + 'a,
        shape: impl IntoShape,
    ) -> Completion<'a, Tensor> {
        self.upload_as(values, Layout::new(dtype_of::<T>(), shape))
    }

    /// As [`upload`](Self::upload), from the little-endian, row-major bytes of any dtype.
    pub fn upload_bytes<'a>(
        &self,
        bytes: impl AsRef<[u8]> + MaybeSend + 'a,
        dtype: DType,
        shape: impl IntoShape,
    ) -> Completion<'a, Tensor> {
        self.upload_as(bytes, Layout::new(dtype, shape))
    }

    fn upload_as<'a, T: Element>(
        &self,
        values: impl AsRef<[T]> + MaybeSend + 'a,
        layout: Result<Layout>,
    ) -> Completion<'a, Tensor> {
        let device = self.clone();
        self.lazily(async move {
            let (layout, bytes): (_, &[u8]) = (layout?, bytemuck::cast_slice(values.as_ref()));
            layout.check_whole(bytes.len() as u64)?;
            let value = Value::blank(device, layout);
            value.storage.write(0, bytes.len() as u64, Input::slice(bytes)).await?;
            Ok(Tensor::new(value))
        })
    }

    /// Copies a tensor's bytes from `source`, which is not needed afterwards.
    ///
    /// This evicts nothing: a tensor that finds no room waits on the host, or in the spill
    /// file, for its first use. So loading more than the budget does not push it all through the device.
    pub fn load<'a>(
        &self,
        source: impl ReadAt + 'a,
        dtype: DType,
        shape: impl IntoShape,
    ) -> Completion<'a, Tensor> {
        let (device, layout) = (self.clone(), Layout::new(dtype, shape));
        self.lazily(async move {
            let value = Value::blank(device, layout?);
            value.storage.load(Input::source(&source)).await?;
            Ok(Tensor::new(value))
        })
    }

    /// Takes device memory for a tensor to write. Until then it reads as zeros.
    pub fn alloc(&self, dtype: DType, shape: impl IntoShape) -> Completion<'static, TensorMut> {
        let (layout, wrap) = (Layout::new(dtype, shape), |value| TensorMut(Tensor::new(value)));
        let storage =
            layout.as_ref().ok().and_then(|layout| Storage::with_free_block(self.swap(), layout));
        match (storage, layout) {
            (Some(storage), Ok(layout)) => Completion::ready(
                &self.swap().tasks,
                wrap(Value::pooled(storage, layout, self.clone())),
            ),
            (_, layout) => self.lazily(self.place(layout, Access::Overwrite, wrap)),
        }
    }

    /// Makes a tensor whose bytes are all zero, on the device.
    pub fn zeros(&self, dtype: DType, shape: impl IntoShape) -> Completion<'static, Tensor> {
        self.lazily(self.place(Layout::new(dtype, shape), Access::Read, Tensor::new))
    }

    fn place<T>(
        &self,
        layout: Result<Layout>,
        access: Access,
        wrap: fn(Value) -> T,
    ) -> impl Future<Output = Result<T>> + use<T> {
        let device = self.clone();
        async move {
            let value = Value::blank(device, layout?);
            let swap = value.device.swap();
            swap.acquire(&[(&value.storage, access)], swap.link.streams.compute).await?;
            Ok(wrap(value))
        }
    }

    /// Copies `values` into pooled, pinned memory, from where [`swap_in`](Self::swap_in) needs no staging.
    pub fn host_tensor<'a, T: Element>(
        &self,
        values: &'a [T],
        shape: impl IntoShape,
    ) -> Completion<'a, HostTensor> {
        let (device, layout) = (self.clone(), Layout::new(dtype_of::<T>(), shape));
        self.lazily(async move {
            let (layout, link) = (layout?, &device.swap().link);
            layout.check_whole(size_of_val(values) as u64)?;
            let block = device.swap().allocate_host(layout.size()).await??;
            // SAFETY: the block is new, and not shared yet.
            let target = Target::new(unsafe { block.bytes_mut() });
            link.copy_all_on_host(Input::slice(bytemuck::cast_slice(values)), target, 0).await?;
            Ok(HostTensor::new(layout, block))
        })
    }

    /// Moves a host tensor, of this device or another, onto the device.
    ///
    /// This starts at once, and completes when the copy has. The new tensor shares the host's
    /// memory as its host copy, so evicting it later moves nothing.
    pub fn swap_in(&self, host: &HostTensor) -> Completion<'static, Tensor> {
        let storage = Storage::from_host(self.swap(), host.layout(), host.block.clone());
        let value = Value::pooled(storage, host.layout().clone(), self.clone());
        self.eagerly(async move {
            value.storage.swap_in().await?;
            Ok(Tensor::new(value))
        })
    }
}
