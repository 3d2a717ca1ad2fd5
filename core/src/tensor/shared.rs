use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::{HostTensor, Lease, Memory, Origin, TensorMut, Value};
use crate::device::Device;
use crate::error::Error;
use crate::ops;
use crate::order::Completion;
use crate::shape::{Element, Layout};

/// An immutable value on a device. Cloning it is free.
///
/// When the budget is short, the library moves unleased tensors to the host and brings them back
/// when they are used. A tensor that is larger than the budget stays on the host, and can still be
/// read, checksummed and cut into [rows](Self::rows).
#[derive(Clone)]
pub struct Tensor(pub(crate) Arc<Value>);

impl Tensor {
    layout_accessors!();

    #[inline]
    pub(crate) fn new(value: Value) -> Self {
        Self(Arc::new(value))
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// How many handles its memory has, counting views. Whatever those that are gone did has happened.
    /// A view for which kernels may get a copy is never the only one, so it is never written.
    pub(crate) fn handles(&self) -> usize {
        let count = Arc::strong_count(&self.0);
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        match &self.0.memory {
            Memory::Own(_) => count,
            Memory::View { base, is_aligned, .. } => {
                count + base.handles() - usize::from(*is_aligned && !self.0.is_part())
            }
        }
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The bytes of device memory that it takes while it is there. A view shares them.
    pub fn allocated_size(&self) -> u64 {
        self.0.storage().allocated_size()
    }

    /// The name of the allocator that its device memory comes from.
    pub fn allocator_name(&self) -> &str {
        match self.0.origin {
            Origin::Pool => self.device().allocator_name(),
            Origin::Unified => {
                self.device().unified_allocator().map_or("", |allocator| allocator.name())
            }
            Origin::Foreign => "foreign",
        }
    }

    /// Whether it is in device memory at this moment.
    pub fn is_on_device(&self) -> bool {
        self.0.storage().is_on_device()
    }

    /// Waits for the work that produces it, and returns that work's error if it failed.
    /// Nothing needs this for correctness: every use is ordered behind that work.
    pub fn ready(&self) -> Completion<'static, ()> {
        let value = self.0.clone();
        self.device().lazily(async move { value.storage().ready().await }).not_put_off()
    }

    /// Downloads the elements into a new `Vec`. `T` must match the dtype.
    pub fn to_vec<T: Element>(&self) -> Completion<'static, Vec<T>> {
        let value = self.0.clone();
        self.device().lazily(async move { value.to_vec().await })
    }

    /// Downloads the bytes, of any dtype, into a new `Vec`.
    pub fn to_bytes(&self) -> Completion<'static, Vec<u8>> {
        let value = self.0.clone();
        self.device().lazily(async move { value.read_new(0, value.layout.size()).await })
    }

    /// Downloads the elements into `target`, which must be exactly as long.
    pub fn read_into<'a, T: Element>(&'a self, target: &'a mut [T]) -> Completion<'a, ()> {
        self.device().lazily(self.0.read_into(target))
    }

    /// Fills `target` with the bytes from `offset` on.
    pub fn read_bytes<'a>(&'a self, offset: u64, target: &'a mut [u8]) -> Completion<'a, ()> {
        self.device().lazily(self.0.read_bytes(offset, target))
    }

    /// Downloads into pooled, pinned memory, and leaves the tensor where it is. The tensor shares
    /// that memory as its host copy, until it is written or dropped.
    pub fn to_host(&self) -> Completion<'static, HostTensor> {
        let value = self.0.clone();
        self.device().lazily(async move {
            Ok(HostTensor::new(value.layout.clone(), value.to_host().await?))
        })
    }

    /// Moves the tensor to pinned host memory, and frees its device memory unless it is leased.
    ///
    /// This starts at once, and completes when the copy has. The handle stays valid, so a failed
    /// swap loses nothing. If it is used again, the tensor comes back by itself.
    pub fn swap_out(&self) -> Completion<'static, HostTensor> {
        let value = self.0.clone();
        self.device().eagerly(async move {
            let whole = ops::swap_out(value.storage()).await?;
            let block = if value.is_part() { value.to_host().await? } else { whole };
            Ok(HostTensor::new(value.layout.clone(), block))
        })
    }

    /// Computes the standard CRC-32C of the bytes on the device, without downloading them.
    /// A tensor that is larger than the budget passes through the device in pieces.
    pub fn checksum(&self) -> Completion<'static, u32> {
        let value = self.0.clone();
        self.device().lazily(async move { ops::checksum(value.storage(), value.range()).await })
    }

    /// Copies the tensor, to write to the copy.
    pub fn copy(&self) -> Completion<'static, TensorMut> {
        let source = self.0.clone();
        self.device().lazily(async move {
            let copy = Value::blank(source.device.clone(), source.layout.clone());
            ops::copy(source.storage(), source.range(), copy.storage(), 0).await?;
            Ok(TensorMut(Self::new(copy)))
        })
    }

    /// Copies the tensor to any device: directly where the two reach each other, and otherwise
    /// in pieces through the host.
    ///
    /// This starts at once, and completes when the data has arrived. Give it a
    /// [`label`](Completion::label) to find it in logs and errors.
    pub fn copy_to(&self, device: &Device) -> Completion<'static, Self> {
        let source = self.0.clone();
        let copy = Value::blank(device.clone(), self.layout().clone());
        device.eagerly(async move {
            let from = source.storage();
            let to = copy.storage();
            let peer = source.device.executor();
            let is_direct = source.device != copy.device && copy.device.executor().reaches(&**peer);
            let copied = if is_direct && !source.is_part() {
                ops::copy_from_peer(from, peer, to).await
            } else {
                ops::copy(from, source.range(), to, 0).await
            };
            let route = |error: Error| {
                error.context(format_args!("from {} to {}", source.device.id(), copy.device.id()))
            };
            copied.and(to.ready().await).map_err(route)?;
            Ok(Self::new(copy))
        })
    }

    /// Copies a range of the outermost dimension into a new tensor. Of a tensor that is on the
    /// host, only those rows cross the link. [`view_rows`](Self::view_rows) copies nothing.
    ///
    /// With a dtype narrower than a byte, the range may not split a byte.
    pub fn rows(&self, rows: impl RangeBounds<u64>) -> Completion<'static, Self> {
        let view = self.view_rows(rows);
        self.device().lazily(async move { Ok(view?.copy().await?.freeze()) })
    }

    /// Brings the tensor onto the device, and keeps it there until the lease is dropped.
    pub fn lease(&self) -> Completion<'static, Lease> {
        let tensor = self.clone();
        self.device().lazily(async move {
            let device = tensor.device().clone();
            Ok(Lease::all(&device, vec![tensor]).await?.swap_remove(0))
        })
    }

    /// Makes the tensor writable without a copy, if this is its only handle. Clones, views, leases
    /// and unfinished completions of it count as handles. A view of only some rows stays read-only.
    pub fn try_into_mut(self) -> Result<TensorMut, Self> {
        if self.handles() == 1 { Ok(TensorMut(self)) } else { Err(self) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe("Tensor", f)
    }
}
