//! DLPack's capsules.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use crossbeam_queue::SegQueue;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tensorferry::dlpack::ManagedTensor;

use crate::errors::{OrRaise, invalid};

const VERSIONED: &CStr = c"dltensor_versioned";
const LEGACY: &CStr = c"dltensor";

pub fn wrap(
    py: Python<'_>,
    managed: ManagedTensor,
    is_versioned: bool,
) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn drop_unused(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this with the capsule, which `wrap` has made.
        drop(unsafe { take(capsule) });
    }
    let (pointer, name) = match is_versioned {
        true => (managed.into_raw(), VERSIONED),
        false => (managed.into_legacy_raw().or_raise()?, LEGACY),
    };
    // SAFETY: the name is static, and the result is a new reference or null.
    unsafe {
        let capsule = ffi::PyCapsule_New(pointer.as_ptr(), name.as_ptr(), Some(drop_unused));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// Takes a producer's tensor. Its deleter may want the GIL, so only a Python thread will run that.
pub fn unwrap(capsule: &Bound<'_, PyCapsule>) -> PyResult<ManagedTensor> {
    // SAFETY: under the protocol, a capsule with such a name holds such a tensor.
    let theirs = unsafe { take(capsule.as_ptr()) };
    let theirs =
        theirs.ok_or_else(|| invalid("the capsule holds no DLPack tensor, or is used up"))?;
    let theirs = theirs.into_raw();
    // SAFETY: the copy describes what the original keeps alive, until `defer` has that dropped.
    unsafe {
        if theirs.cast::<u32>().read() != 1 {
            // Another major version has another layout, and is refused before any work begins.
            return Ok(ManagedTensor::from_raw(theirs));
        }
        let ours =
            Versioned { context: theirs.as_ptr(), deleter: Some(defer), ..theirs.cast().read() };
        Ok(ManagedTensor::from_raw(NonNull::from(Box::leak(Box::new(ours))).cast()))
    }
}

/// # Safety
///
/// The GIL is held, and `capsule` is one that follows the protocol.
unsafe fn take(capsule: *mut ffi::PyObject) -> Option<ManagedTensor> {
    // SAFETY: the caller's promise. Renaming it passes the tensor's ownership.
    unsafe {
        let claim = |name: &CStr, used: &'static CStr| {
            (ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1).then_some(())?;
            let pointer = ffi::PyCapsule_GetPointer(capsule, name.as_ptr());
            ffi::PyCapsule_SetName(capsule, used.as_ptr());
            NonNull::new(pointer)
        };
        let versioned = claim(VERSIONED, c"used_dltensor_versioned");
        let legacy =
            || claim(LEGACY, c"used_dltensor").map(|it| ManagedTensor::from_legacy_raw(it));
        versioned.map(|it| ManagedTensor::from_raw(it)).or_else(legacy)
    }
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Description,
}

#[repr(C)]
struct Description {
    data: *mut c_void,
    device_rank_and_dtype: [i32; 4],
    shape_and_strides: [*mut i64; 2],
    byte_offset: u64,
}

/// The producers' tensors that the library has finished with.
static FINISHED: SegQueue<ManagedTensor> = SegQueue::new();
static SCHEDULING: AtomicU32 = AtomicU32::new(IDLE);
const IDLE: u32 = 0;
const BUSY: u32 = 1;
const STOPPED: u32 = 2;

unsafe extern "C" fn defer(ours: *mut Versioned) {
    extern "C" fn release(_: *mut c_void) -> c_int {
        Python::try_attach(release_imports);
        0
    }
    // SAFETY: `unwrap` boxed it, with the producer's tensor as its context.
    FINISHED.push(unsafe {
        ManagedTensor::from_raw(NonNull::new_unchecked(Box::from_raw(ours).context))
    });
    if SCHEDULING.compare_exchange(IDLE, BUSY, Ordering::AcqRel, Ordering::Acquire).is_ok() {
        // SAFETY: this needs no GIL, and the interpreter does not end while the state is `BUSY`.
        // If its queue is full, an earlier call or the next wait releases the tensor.
        unsafe { ffi::Py_AddPendingCall(Some(release), null_mut()) };
        SCHEDULING.store(IDLE, Ordering::Release);
    }
}

pub fn release_imports(_: Python<'_>) {
    while FINISHED.pop().is_some() {}
}

/// Runs at exit. A child that was forked while another thread was scheduling gives up waiting for it.
#[pyfunction]
pub fn stop_releasing() {
    for _ in 0..100 {
        if SCHEDULING.compare_exchange(IDLE, STOPPED, Ordering::AcqRel, Ordering::Acquire).is_ok() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
