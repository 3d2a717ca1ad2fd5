//! The ways in which a device makes a tensor.

use std::sync::Arc;

use super::{HostTensor, Tensor, TensorMut, Value};
use crate::device::Device;
use crate::error::Result;
use crate::mover::{self, Storage};
use crate::ops;
use crate::order::Completion;
use crate::portable::MaybeSend;
use crate::residency::{Access, Backup};
use crate::shape::{DType, Element, IntoShape, Layout, dtype_of};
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
            ops::write(value.storage(), 0, bytes.len() as u64, Input::slice(bytes)).await?;
            Ok(Tensor::new(value))
        })
    }

    /// Copies a tensor's bytes from `source`, which is not needed afterwards.
    ///
    /// This evicts nothing: a tensor that finds no room goes to the host, or to the spill file, until
    /// its first use. So loading more than the budget does not push it all through the device.
    pub fn load<'a>(
        &self,
        source: impl ReadAt + 'a,
        dtype: DType,
        shape: impl IntoShape,
    ) -> Completion<'a, Tensor> {
        let device = self.clone();
        let layout = Layout::new(dtype, shape);
        self.lazily(async move {
            let value = Value::blank(device, layout?);
            ops::load(value.storage(), Input::source(&source)).await?;
            Ok(Tensor::new(value))
        })
    }

    /// Makes a tensor whose bytes stay in `source` until it is used. This reads nothing.
    ///
    /// The tensor keeps `source` until it is dropped or written, and reads it again whenever it has to:
    /// the host only caches it, and it is never spilled. So `source` must give the same bytes each
    /// time, or an error. That error fails the use, and the next use tries again.
    ///
    /// The device's own threads read it too, so it may not wait for the rest of the program.
    pub fn attach(
        &self,
        source: impl ReadAt + 'static,
        dtype: DType,
        shape: impl IntoShape,
    ) -> Result<Tensor> {
        self.mover().check_process()?;
        let layout = Layout::new(dtype, shape)?;
        let storage = Storage::attached(self.mover(), &layout, Backup::Source(Arc::new(source)));
        Ok(Tensor::new(Value::pooled(storage, layout, self.clone())))
    }

    /// Takes device memory for a tensor to write. Until then it reads as zeros.
    pub fn alloc(&self, dtype: DType, shape: impl IntoShape) -> Completion<'static, TensorMut> {
        let layout = Layout::new(dtype, shape);
        let wrap = |value| TensorMut(Tensor::new(value));
        let storage = layout
            .as_ref()
            .ok()
            .and_then(|layout| mover::storage_with_free_block(self.mover(), layout));
        match (storage, layout) {
            (Some(storage), Ok(layout)) => {
                let tensor = wrap(Value::pooled(storage, layout, self.clone()));
                Completion::ready(tensor, |tensor| &tensor.device().mover().tasks)
            }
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
            let compute = value.device.mover().link.streams.compute;
            mover::acquire_one(value.storage(), access, compute).await?;
            Ok(wrap(value))
        }
    }

    /// Copies `values` into pooled, pinned memory, from where [`swap_in`](Self::swap_in) needs no staging.
    pub fn host_tensor<'a, T: Element>(
        &self,
        values: &'a [T],
        shape: impl IntoShape,
    ) -> Completion<'a, HostTensor> {
        let device = self.clone();
        let layout = Layout::new(dtype_of::<T>(), shape);
        self.lazily(async move {
            let layout = layout?;
            let link = &device.mover().link;
            layout.check_whole(size_of_val(values) as u64)?;
            let block = mover::allocate_host(device.mover(), layout.size()).await??;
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
        if let Err(error) = host.block.check_readable() {
            return self.lazily(async { Err(error) });
        }
        let value = Value::blank(self.clone(), host.layout().clone());
        value.storage().share(host.block.clone());
        self.eagerly(async move {
            ops::swap_in(value.storage()).await?;
            Ok(Tensor::new(value))
        })
    }
}
