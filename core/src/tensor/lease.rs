use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use super::{DeviceBuffer, Tensor};
use crate::backend::Span;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::mover::{self, Leased};
use crate::order::Completion;
use crate::residency::{Access, Request};
use crate::shape::Element;

/// Holds a tensor still in device memory. A request that finds no room beside the leases fails as
/// [`FullNow`](crate::ErrorKind::FullNow). A clone is another lease.
#[derive(Clone)]
#[must_use = "the lease ends when it is dropped"]
pub struct Lease {
    _leased: Leased,
    pub(crate) block: Option<Span>,
    pub(crate) tensor: Tensor,
}

impl Lease {
    /// Leases all of the tensors, or none.
    pub(super) async fn all(device: &Device, tensors: Vec<Tensor>) -> Result<Vec<Self>> {
        Tensor::with_hidden_copies(tensors, |tensors| Self::in_place(device, tensors)).await
    }

    async fn in_place(device: &Device, tensors: Vec<Tensor>) -> Result<Vec<Self>> {
        let request =
            Request::new(tensors.iter().map(|tensor| (tensor.0.storage().key, Access::Read)));
        let mover = device.mover();
        let holds = mover::acquire(mover, request, mover.link.streams.compute).await?;
        let lease = |tensor: &Tensor| {
            let storage = tensor.0.storage();
            Self {
                _leased: holds.lease(storage.key),
                block: holds.block(storage.key).map(|block| tensor.0.within(block)),
                tensor: tensor.clone(),
            }
        };
        Ok(tensors.iter().map(lease).collect())
    }

    /// The leased tensor.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// A typed view of the tensor's device memory. `T` must match the dtype.
    pub fn view<T: Element>(&self) -> Result<DeviceSlice<'_, T>> {
        self.tensor.layout().check_element::<T>()?;
        Ok(DeviceSlice {
            lease: self,
            start: 0,
            len: self.tensor.shape().element_count(),
            element: PhantomData,
        })
    }

    pub(super) fn buffer(&self) -> Option<DeviceBuffer> {
        self.block
            .as_ref()
            .map(|block| DeviceBuffer { address: block.address(), size: self.tensor.byte_len() })
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tensor.0.describe("Lease", f)
    }
}

/// Elements in device memory, which a [`Lease`] holds still.
#[derive(Clone, Copy)]
pub struct DeviceSlice<'a, T> {
    lease: &'a Lease,
    start: u64,
    len: u64,
    element: PhantomData<T>,
}

impl<'a, T: Element> DeviceSlice<'a, T> {
    /// The number of elements.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first element's address on the device. An empty tensor has none, nor has a device
    /// without [`Capabilities::addresses`](crate::Capabilities::addresses).
    ///
    /// Other code may read there after [`Tensor::ready`], and must have finished when the lease ends.
    pub fn address(&self) -> Option<u64> {
        let buffer =
            self.lease.buffer().filter(|_| self.lease.tensor.device().capabilities().addresses)?;
        Some(buffer.address + self.offset())
    }

    /// A range of the elements, without a copy.
    pub fn slice(&self, range: Range<u64>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            let message = format!("elements {range:?} are not within a view of {}", self.len);
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        Ok(Self { start: self.start + range.start, len: range.end - range.start, ..*self })
    }

    /// Downloads the elements.
    pub fn to_vec(&self) -> Completion<'a, Vec<T>> {
        let tensor = &self.lease.tensor;
        tensor.device().lazily(tensor.0.read_new(self.offset(), self.len * size_of::<T>() as u64))
    }

    fn offset(&self) -> u64 {
        self.start * size_of::<T>() as u64
    }
}

impl<T> fmt::Debug for DeviceSlice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceSlice({:?} of {:?})", self.start..self.start + self.len, self.lease.tensor)
    }
}
