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
mod foreign;
mod hints;
mod host;
mod lease;
mod loan;
mod many;
mod mutable;
pub(crate) mod private;
mod selection;
mod shared;
mod trees;
mod tuple;
mod unified;
mod view;

pub use host::HostTensor;
pub use lease::{DeviceSlice, Lease};
pub use loan::Loan;
pub use mutable::TensorMut;
pub use selection::Selection;
pub use shared::Tensor;
pub use trees::HostSlice;
pub use tuple::{DeviceBuffer, Tuple, TupleElement};
pub use unified::HostGuard;

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use crate::backend::{COPY_ALIGNMENT, Span, advise_huge_pages};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::HostBlock;
use crate::mover::{self, Storage};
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
    memory: Memory,
    pub layout: Layout,
    origin: Origin,
    pub device: Device,
}

enum Memory {
    Own(Storage),
    /// The bytes of `base`, which has its own, from `offset` on.
    View {
        base: Tensor,
        offset: u64,
        is_aligned: bool,
    },
}

impl Value {
    pub fn blank(device: Device, layout: Layout) -> Self {
        Self::pooled(Storage::blank(device.mover(), &layout), layout, device)
    }

    fn pooled(storage: Storage, layout: Layout, device: Device) -> Self {
        Self { memory: Memory::Own(storage), layout, origin: Origin::Pool, device }
    }

    #[inline]
    pub fn storage(&self) -> &Storage {
        match &self.memory {
            Memory::Own(storage) => storage,
            Memory::View { base, .. } => base.0.storage(),
        }
    }

    fn offset(&self) -> u64 {
        match self.memory {
            Memory::Own(_) => 0,
            Memory::View { offset, .. } => offset,
        }
    }

    /// Its bytes in the storage.
    fn range(&self) -> Range<u64> {
        self.offset()..self.offset() + self.layout.size()
    }

    /// Whether it is a view of less than its storage. Such a one is only ever read.
    pub fn is_part(&self) -> bool {
        self.layout.size() < self.storage().size
    }

    /// Its bytes in the storage's block, with their padding. It is [aligned](Tensor::is_aligned).
    pub fn within(&self, block: &Span) -> Span {
        block.part(self.offset(), self.layout.size().next_multiple_of(COPY_ALIGNMENT))
    }

    async fn to_host(&self) -> Result<Arc<HostBlock>> {
        self.device.mover().check_process()?;
        if !self.is_part() {
            return ops::to_host(self.storage()).await;
        }
        let block = mover::allocate_host(self.device.mover(), self.layout.size()).await??;
        // SAFETY: the block is new, and not shared yet.
        self.read_bytes(0, unsafe { block.bytes_mut() }).await?;
        Ok(block)
    }

    async fn read_into<T: Element>(&self, target: &mut [T]) -> Result<()> {
        self.layout.check_element::<T>()?;
        self.layout.check_whole(size_of_val(target) as u64)?;
        self.read_bytes(0, bytemuck::cast_slice_mut(target)).await
    }

    async fn read_bytes(&self, offset: u64, target: &mut [u8]) -> Result<()> {
        self.layout.check_range(offset, target.len() as u64)?;
        ops::read(self.storage(), self.offset() + offset, Target::new(target)).await
    }

    async fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.layout.check_element::<T>()?;
        self.read_new(0, self.layout.size()).await
    }

    /// The size of `T` divides `size`.
    async fn read_new<T: Element>(&self, offset: u64, size: u64) -> Result<Vec<T>> {
        let read = |target| ops::read(self.storage(), self.offset() + offset, target);
        // SAFETY: `read` fills every byte.
        unsafe { filled_vec(size, read) }.await
    }

    fn describe(&self, name: &str, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{name}({} on {})", self.layout, self.device.id())
    }
}

/// A new `Vec` of `size` bytes, which the size of `T` divides.
///
/// # Safety
///
/// If `fill` succeeds, it has written every byte. It does not use its target after its future has ended
/// or is dropped.
async unsafe fn filled_vec<'a, T: Element, F: Future<Output = Result<()>>>(
    size: u64,
    fill: impl FnOnce(Target<'a>) -> F,
) -> Result<Vec<T>> {
    let mut values = Vec::<T>::new();
    let count = usize::try_from(size / size_of::<T>() as u64).ok();
    let count =
        count.filter(|&count| values.try_reserve_exact(count).is_ok()).ok_or_else(|| {
            let message = format!("the host has no memory for a Vec of {}", ByteSize(size));
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
    advise_huge_pages(values.as_mut_ptr().cast(), size as usize);
    // SAFETY: the capacity is there, and outlives the future. Any bytes are a valid `T`.
    unsafe {
        fill(Target::uninit(std::slice::from_raw_parts_mut(
            values.as_mut_ptr().cast::<MaybeUninit<T>>(),
            count,
        )))
        .await?;
        values.set_len(count);
    }
    Ok(values)
}
