//! The tensor handles that users hold.

/// The accessors that every kind of tensor has, from its `layout()`.
macro_rules! layout_accessors {
    () => {
        /// The type of the elements.
        pub fn dtype(&self) -> crate::DType {
            self.layout().dtype
        }

        /// The dimensions.
        pub fn shape(&self) -> &crate::Shape {
            &self.layout().shape
        }

        /// The logical size in bytes: the elements, and no padding.
        pub fn byte_len(&self) -> u64 {
            self.layout().size()
        }
    };
}

mod create;
mod debug;
pub(crate) mod for_files;
mod foreign;
mod hints;
mod host;
mod lease;
mod loan;
mod many;
mod mutable;
mod shared;
mod trees;
mod tuple;
mod unified;

pub use host::HostTensor;
pub use lease::{DeviceSlice, Lease};
pub use loan::Loan;
pub use mutable::TensorMut;
pub use shared::Tensor;
pub use trees::HostSlice;
pub use tuple::{DeviceBuffer, Tuple, TupleElement};
pub use unified::HostGuard;

use crate::backend::advise_huge_pages;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::mover::Storage;
use crate::ops;
use crate::shape::{Element, Layout};
use crate::transfer::Target;
use crate::units::ByteSize;

/// Whose memory a tensor is in.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Pool,
    Unified,
    Foreign,
}

/// What a [`Tensor`] shares and a [`TensorMut`] owns.
pub(crate) struct Value {
    // Before the device, so that the device is the last to go.
    pub storage: Storage,
    pub layout: Layout,
    origin: Origin,
    pub device: Device,
}

impl Value {
    pub fn blank(device: Device, layout: Layout) -> Self {
        Self::pooled(Storage::blank(device.mover(), &layout), layout, device)
    }

    fn pooled(storage: Storage, layout: Layout, device: Device) -> Self {
        Self { storage, layout, origin: Origin::Pool, device }
    }

    async fn read_into<T: Element>(&self, target: &mut [T]) -> Result<()> {
        self.layout.check_element::<T>()?;
        self.layout.check_whole(size_of_val(target) as u64)?;
        self.read_bytes(0, bytemuck::cast_slice_mut(target)).await
    }

    async fn read_bytes(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        self.layout.check_range(offset, target.len() as u64)?;
        ops::read(&self.storage, offset, Target::new(target)).await
    }

    async fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.layout.check_element::<T>()?;
        self.read_new(0, self.storage.size).await
    }

    /// The size of `T` divides `size`.
    async fn read_new<T: Element>(&self, offset: u64, size: u64) -> Result<Vec<T>> {
        let mut values = Vec::<T>::new();
        let count = usize::try_from(size / size_of::<T>() as u64).ok();
        let count =
            count.filter(|&count| values.try_reserve_exact(count).is_ok()).ok_or_else(|| {
                Error::new(
                    ErrorKind::OutOfMemory,
                    format!("the host has no memory for a Vec of {}", ByteSize(size)),
                )
            })?;
        advise_huge_pages(values.as_mut_ptr().cast(), size as usize);
        let target = Target::uninit(&mut values.spare_capacity_mut()[..count]);
        ops::read(&self.storage, offset, target).await?;
        // SAFETY: `read` filled every byte, and any bytes are a valid `T`.
        unsafe { values.set_len(count) };
        Ok(values)
    }

    fn describe(&self, name: &str, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{name}({} on {})", self.layout, self.device.id())
    }
}
