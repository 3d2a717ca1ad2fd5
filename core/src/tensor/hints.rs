//! What a user can say about where tensors should be.

use super::{Tensor, TensorMut};
use crate::device::Device;
use crate::error::Result;
use crate::order::Completion;

impl Tensor {
    /// Brings the tensor onto the device ahead of its use, and evicts others if it must.
    ///
    /// This is a hint: it starts at once, its completion may be dropped, and it does not count as a
    /// handle. Awaited, it completes when the tensor has arrived, or says why it cannot.
    pub fn prefetch(&self) -> Completion<'static, ()> {
        let (swap, key) = (self.device().swap().clone(), self.0.storage.key);
        self.0.storage.send_away(false);
        self.device().eagerly(async move { swap.prefetch(key).await })
    }

    /// Takes the tensor off the device until it is used or prefetched, unless it is leased or kept
    /// resident. Unlike [`swap_out`](Self::swap_out), this may pack it or spill it.
    ///
    /// This is a hint, as [`prefetch`](Self::prefetch) is.
    pub fn evict(&self) -> Completion<'static, ()> {
        let (swap, key) = (self.device().swap().clone(), self.0.storage.key);
        self.0.storage.send_away(true);
        self.device().eagerly(async move { swap.evict(vec![key], "asked for").await })
    }

    /// Brings the tensor onto the device, and keeps it there until it is dropped or
    /// [`allow_eviction`](Self::allow_eviction) is called.
    ///
    /// It takes room as a lease does. Unlike a lease it is no handle, so the tensor can still be
    /// donated, and [`Device::sleep`] still swaps it out.
    pub fn keep_resident(&self) -> Completion<'_, ()> {
        self.device().lazily(self.0.storage.keep_resident())
    }

    /// Ends [`keep_resident`](Self::keep_resident).
    pub fn allow_eviction(&self) {
        self.0.storage.allow_eviction();
    }

    /// Says what traces and out-of-memory errors call the tensor.
    pub fn set_name(&self, name: &str) {
        self.0.storage.set_name(name.into());
    }
}

impl TensorMut {
    /// As [`Tensor::prefetch`].
    pub fn prefetch(&self) -> Completion<'static, ()> {
        self.0.prefetch()
    }

    /// As [`Tensor::evict`].
    pub fn evict(&self) -> Completion<'static, ()> {
        self.0.evict()
    }

    /// As [`Tensor::keep_resident`].
    pub fn keep_resident(&self) -> Completion<'_, ()> {
        self.0.keep_resident()
    }

    /// As [`Tensor::allow_eviction`].
    pub fn allow_eviction(&self) {
        self.0.allow_eviction();
    }

    /// As [`Tensor::set_name`].
    pub fn set_name(&self, name: &str) {
        self.0.set_name(name);
    }
}

impl Device {
    /// Declares the order in which tensors will be used, again and again, starting now. A tensor may
    /// stand in it more than once.
    ///
    /// A repeating order is learnt anyway, from its second lap. Declaring it makes the first lap as
    /// good, and holds when laps skip tensors. It stands until the next declaration, or until its
    /// tensors are dropped; an empty one goes back to learning. A wrong order only costs time.
    pub fn declare_order<'a>(&self, order: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        let storage = |(index, tensor): (usize, &'a Tensor)| {
            self.check_is(tensor.device(), format_args!("tensor {index} of the order"))?;
            Ok(&tensor.0.storage)
        };
        let order = order.into_iter().enumerate().map(storage).collect::<Result<Vec<_>>>()?;
        self.swap().declare_order(&order);
        Ok(())
    }
}
