use std::ptr::NonNull;

use super::abi::{self, Description};
use super::{ManagedTensor, device_of, unsupported};
use crate::{Completion, ComputeStream, DType, Loan, Result, Tensor, TensorMut};

/// Gives a tensor away, to be read and written. It stays on the device, within the budget, until the
/// receiver runs its deleter.
///
/// On CUDA, `stream` is the receiver's: it waits for earlier work on the tensor, and the memory is
/// reused only after all that is queued there when the deleter runs. On the CPU this completes when
/// the host may use the bytes.
///
/// The tensor is dropped if this fails. It cannot fail for want of room after
/// [`keep_resident`](TensorMut::keep_resident), and [`device_of`] says whether its device will do.
pub fn export(tensor: TensorMut, stream: &ComputeStream) -> Completion<'static, ManagedTensor> {
    let loan = tensor.into_loan(stream);
    Completion::new(async move { describe((loan.await?, ())).await })
}

/// As [`export`], but `give_back` gets the tensor, with all that the receiver has written, when the
/// deleter runs. It gets it too if this fails or is dropped. It runs on the thread that does either, and a
/// panic in a deleter aborts.
pub fn export_returning(
    tensor: TensorMut,
    stream: &ComputeStream,
    give_back: impl FnOnce(TensorMut) + Send + 'static,
) -> Completion<'static, ManagedTensor> {
    let owner = Owner(NonNull::from(Box::leak(Box::new(tensor))), Some(Box::new(give_back)));
    // SAFETY: `Lending` and `describe` drop the loan before the owner, which leaves the tensor alone until then.
    let loan = unsafe { &mut *owner.0.as_ptr() }.lend_mut(stream);
    let mut lending = Lending { loan, owner: Some(owner) };
    Completion::new(async move {
        let lending = &mut lending;
        let loan = (&mut lending.loan).await?;
        describe((loan, lending.owner.take())).await
    })
}

/// Its fields are dropped in order.
struct Lending {
    loan: Completion<'static, Loan<'static>>,
    owner: Option<Owner>,
}

/// A boxed tensor that a loan borrows, and who gets it afterwards.
struct Owner(NonNull<TensorMut>, Option<Box<dyn FnOnce(TensorMut) + Send>>);

// SAFETY: it owns the tensor, which is `Send`.
unsafe impl Send for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: `export_returning` leaked it, and its loan is gone.
        let tensor = *unsafe { Box::from_raw(self.0.as_ptr()) };
        if let Some(give_back) = self.1.take() {
            give_back(tensor);
        }
    }
}

/// As [`export`], marked as read-only, while the tensor stays usable.
///
/// # Safety
///
/// The receiver does not write it. PyTorch, for one, ignores the mark.
pub unsafe fn export_shared(
    tensor: &Tensor,
    stream: &ComputeStream,
) -> Completion<'static, ManagedTensor> {
    let loan = tensor.lend(stream);
    Completion::new(async move { describe((loan.await?, ())).await })
}

/// The result keeps the loan, and then what that borrows from.
async fn describe(kept: (Loan<'static>, impl Send + 'static)) -> Result<ManagedTensor> {
    let loan = &kept.0;
    let ((device_type, device_id), dtype) = (device_of(loan.stream().device())?, loan.dtype());
    let code = abi::code_of(dtype).ok_or_else(|| unsupported(format!("DLPack has no {dtype}")))?;
    if device_type == abi::CPU {
        loan.ready().await?;
    }
    let mut shape: Vec<_> = loan.shape().dims().iter().map(|&dim| dim as i64).collect();
    // PyTorch knows 4-bit floats only in pairs.
    let pairs = shape.last_mut().filter(|last| dtype == DType::F4 && **last % 2 == 0);
    let lanes = pairs.map(|last| *last /= 2).map_or(1, |()| 2);
    let mut strides = row_major_strides(&shape);
    let tensor = Description {
        data: std::ptr::with_exposed_provenance_mut(loan.address().unwrap_or(0) as usize),
        device_type,
        device_id,
        rank: shape.len() as i32,
        code,
        bits: dtype.bits() as u8,
        lanes,
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        byte_offset: 0,
    };
    let flags = if loan.is_writable() { 0 } else { abi::READ_ONLY };
    let written = Some(loan.ready()).into();
    let mut managed = ManagedTensor::new(tensor, flags, (kept, shape, strides));
    managed.1 = written;
    Ok(managed)
}

/// The shape is a valid one, so no product overflows.
pub(super) fn row_major_strides(shape: &[i64]) -> Vec<i64> {
    (1..=shape.len()).map(|next| shape[next..].iter().map(|&dim| dim.max(1)).product()).collect()
}
