use std::ffi::c_void;
use std::fmt;
use std::ptr::{NonNull, null_mut};
use std::sync::Mutex;

use super::abi::{self, Description, Legacy, Versioned};
use super::unsupported;
use crate::{Completion, Result};

/// Owns a DLPack tensor, and runs its deleter when it is dropped.
// An export of ours also has what an import must wait for, since that may be on another stream.
pub struct ManagedTensor(Form, pub(super) Mutex<Option<Completion<'static, ()>>>);

#[derive(Clone, Copy, Debug)]
enum Form {
    Versioned(NonNull<Versioned>),
    Legacy(NonNull<Legacy>),
}

// SAFETY: the structure is only read, and `from_raw` demands a deleter that any thread may run.
unsafe impl Send for ManagedTensor {}
// SAFETY: as above.
unsafe impl Sync for ManagedTensor {}

/// A structure of ours, at the address of what it keeps alive.
#[repr(C)]
struct Boxed<S, K> {
    structure: S,
    kept: K,
}

impl<S, K> Boxed<S, K> {
    fn leak(structure: S, kept: K) -> NonNull<S> {
        NonNull::from(Box::leak(Box::new(Self { structure, kept }))).cast()
    }

    /// # Safety
    ///
    /// `leak` gave the pointer, and this runs once.
    unsafe extern "C" fn delete(structure: *mut S) {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(structure.cast::<Self>()) });
    }
}

impl ManagedTensor {
    /// `kept` keeps all that `tensor` points at alive.
    pub(super) fn new<K: Send + 'static>(tensor: Description, flags: u64, kept: K) -> Self {
        let version = abi::VERSION;
        let deleter = Some(Boxed::<Versioned, K>::delete as _);
        let structure = Versioned { version, context: null_mut(), deleter, flags, tensor };
        Self(Form::Versioned(Boxed::leak(structure, kept)), Mutex::default())
    }

    /// Takes over a `DLManagedTensorVersioned`, as a Python capsule named `dltensor_versioned` holds.
    ///
    /// # Safety
    ///
    /// The structure and the memory that it describes are valid until its deleter runs, which any
    /// thread may do. Until then nothing else writes that memory, or reads it once a tensor that is
    /// imported from it is written. On CUDA, the stream that it is imported on waits for its writer.
    /// The memory of a strided tensor includes the gaps between its elements, which may be read too.
    pub unsafe fn from_raw(pointer: NonNull<c_void>) -> Self {
        Self(Form::Versioned(pointer.cast()), Mutex::default())
    }

    /// Takes over a `DLManagedTensor` from before DLPack 1.0, as a capsule named `dltensor` holds.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn from_legacy_raw(pointer: NonNull<c_void>) -> Self {
        Self(Form::Legacy(pointer.cast()), Mutex::default())
    }

    /// Gives it up as a `DLManagedTensorVersioned`, whose deleter the receiver must run.
    #[must_use = "the tensor leaks unless its deleter is run"]
    pub fn into_raw(mut self) -> NonNull<c_void> {
        self.1 = Mutex::default();
        match self.0 {
            Form::Versioned(pointer) => {
                std::mem::forget(self);
                pointer.cast()
            }
            Form::Legacy(pointer) => {
                // SAFETY: the structure is valid while `self` lives.
                let tensor = unsafe { pointer.as_ref() }.tensor;
                Self::new(tensor, 0, self).into_raw()
            }
        }
    }

    /// Gives it up as a `DLManagedTensor`. That has no flags, so a read-only tensor is refused.
    pub fn into_legacy_raw(self) -> Result<NonNull<c_void>> {
        let (tensor, flags) = self.description()?;
        if flags & (abi::READ_ONLY | abi::PADS_NARROW_ELEMENTS) != 0 {
            return Err(unsupported(
                "before version 1.0, DLPack has no read-only or padded tensors".into(),
            ));
        }
        let deleter = Some(Boxed::<Legacy, Self>::delete as _);
        Ok(Boxed::leak(Legacy { tensor, context: null_mut(), deleter }, self).cast())
    }

    /// Its description and flags. What that points at is valid while this lives.
    pub(super) fn description(&self) -> Result<(Description, u64)> {
        // SAFETY: the structure is valid, and its version stands first in every version.
        unsafe {
            match self.0 {
                Form::Legacy(pointer) => Ok((pointer.as_ref().tensor, 0)),
                Form::Versioned(pointer) => match (*pointer.as_ptr()).version {
                    [1, _] => Ok((pointer.as_ref().tensor, pointer.as_ref().flags)),
                    [major, minor] => {
                        Err(unsupported(format!("DLPack {major}.{minor} is not version 1")))
                    }
                },
            }
        }
    }
}

impl Drop for ManagedTensor {
    fn drop(&mut self) {
        // SAFETY: this is the owner. The deleter keeps its place in every version.
        unsafe {
            match self.0 {
                Form::Versioned(pointer) => {
                    (*pointer.as_ptr()).deleter.map(|run| run(pointer.as_ptr()))
                }
                Form::Legacy(pointer) => {
                    (*pointer.as_ptr()).deleter.map(|run| run(pointer.as_ptr()))
                }
            };
        }
    }
}

impl fmt::Debug for ManagedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManagedTensor").field(&self.0).finish()
    }
}
