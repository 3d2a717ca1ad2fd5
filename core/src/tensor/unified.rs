//! Tensors in memory that both the host and the device address.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::{Memory, Origin, Tensor, TensorMut, Value};
use crate::backend::{ALIGNMENT, Advice, Span};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::order::Completion;
use crate::residency::Access;
use crate::shape::{DType, Element, IntoShape, Layout};
use crate::{mover, ops};

const MAX_ALIGNMENT: u64 = 1 << 30;

impl Device {
    /// Makes a zeroed tensor in unified memory, at a multiple of `alignment`, a power of two.
    ///
    /// The host reaches it through [`TensorMut::on_host_mut`] and [`Tensor::on_host`], and kernels
    /// as any other tensor. It counts against the budget, and is never evicted. This needs
    /// [`Capabilities::unified_memory`](crate::Capabilities::unified_memory).
    pub fn alloc_unified(
        &self,
        dtype: DType,
        shape: impl IntoShape,
        alignment: u64,
    ) -> Completion<'static, TensorMut> {
        let device = self.clone();
        let layout = Layout::new(dtype, shape);
        self.lazily(async move {
            let layout = layout?;
            let allocator = device.unified_allocator()?;
            if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
                return Err(Error::invalid(format!(
                    "an alignment of {alignment} is not a power of two up to 1 GiB"
                )));
            }
            let size = layout.size().max(1).next_multiple_of(ALIGNMENT);
            let with_slack = (size + alignment.saturating_sub(ALIGNMENT))
                .next_multiple_of(allocator.granularity());
            let charge = mover::charge(device.mover(), with_slack).await?;
            let whole = allocator.allocate(with_slack)?.span();
            let skip = whole.address().next_multiple_of(alignment) - whole.address();
            let storage = mover::fixed_storage(
                device.mover(),
                &layout,
                whole.into_part(skip, size),
                Some(charge),
            );
            Ok(TensorMut(Tensor::new(Value {
                memory: Memory::Own(storage),
                layout,
                origin: Origin::Unified,
                device,
            })))
        })
    }
}

impl Value {
    fn check_unified(&self) -> Result<()> {
        if self.origin == Origin::Unified {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::InvalidInput,
            format!("this {} is not in unified memory", self.layout),
        ))
    }

    async fn guard<T: Element, B>(&self, access: Access) -> Result<HostGuard<B, T>> {
        self.check_unified()?;
        self.layout.check_element::<T>()?;
        if !self.offset().is_multiple_of(align_of::<T>() as u64) {
            return Err(Error::invalid(format!(
                "this view of {} is not aligned to its elements",
                self.layout
            )));
        }
        let whole = ops::settle(self.storage(), access).await?;
        Ok(HostGuard {
            span: whole.map(|it| it.part(self.offset(), self.layout.size())),
            borrow: PhantomData,
        })
    }
}

impl Tensor {
    /// Waits for the device to finish writing a unified tensor, and shows its elements in place.
    pub fn on_host<T: Element>(&self) -> Completion<'_, HostGuard<&Self, T>> {
        self.device().lazily(self.0.guard(Access::Read))
    }

    /// Queues a prefetch of a unified tensor, or other advice about it.
    pub fn advise(&self, advice: Advice) -> Completion<'_, ()> {
        self.device().lazily(async move {
            self.0.check_unified()?;
            ops::advise(self.0.storage(), advice).await
        })
    }
}

impl TensorMut {
    /// Waits for the device to finish with a unified tensor, and lends its elements in place.
    pub fn on_host_mut<T: Element>(&mut self) -> Completion<'_, HostGuard<&mut Self, T>> {
        self.0.device().lazily(self.0.0.guard(Access::Update))
    }

    /// As [`Tensor::advise`].
    pub fn advise(&self, advice: Advice) -> Completion<'_, ()> {
        self.0.advise(advice)
    }
}

/// The elements of a unified tensor, as a slice. `B` is the borrow of the tensor, which keeps the
/// device from writing it meanwhile.
pub struct HostGuard<B, T> {
    span: Option<Span>,
    borrow: PhantomData<(B, T)>,
}

impl<B, T: Element> Deref for HostGuard<B, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the last write has ended, and the borrow allows no other.
        self.span.as_ref().map_or(&[], |span| bytemuck::cast_slice(unsafe { span.host_bytes() }))
    }
}

impl<T: Element> DerefMut for HostGuard<&mut TensorMut, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: every use has ended, and the exclusive borrow allows no other.
        self.span
            .as_ref()
            .map_or(&mut [], |span| bytemuck::cast_slice_mut(unsafe { span.host_bytes_mut() }))
    }
}

impl<B, T: Element> fmt::Debug for HostGuard<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostGuard({} x {})", self.len(), T::DTYPE)
    }
}
