//! Hands CUDA and CPU tensors to NumPy, PyTorch, JAX and others through DLPack, and takes theirs,
//! with no copy.
//!
//! ```
//! # #[cfg(feature = "cpu")]
//! # fn main() -> tensorferry::Result<()> {
//! use tensorferry::{Options, dlpack};
//!
//! let device = tensorferry::open(Options::new().device("cpu")).wait()?;
//! let tensor = device.upload([1.0f32, 2.0], [2]).wait()?.copy().wait()?;
//! let pointer = dlpack::export(tensor, &device.stream()).wait()?.into_raw();
//!
//! // SAFETY: it is a `DLManagedTensorVersioned` that nobody else uses.
//! let managed = unsafe { dlpack::ManagedTensor::from_raw(pointer) };
//! let tensor = dlpack::import(managed, &device.stream()).wait()?;
//! assert_eq!(tensor.to_vec::<f32>().wait()?, [1.0, 2.0]);
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "cpu"))]
//! # fn main() {}
//! ```

mod abi;
mod export;
mod import;
mod managed;

pub use export::{export, export_returning, export_shared};
pub use import::import;
pub use managed::ManagedTensor;

use crate::{Device, Error, ErrorKind, PlatformId, Result};

/// The pair that Python's `__dlpack_device__` returns for a device's tensors: its type and its id.
pub fn device_of(device: &Device) -> Result<(i32, i32)> {
    match device.id().platform() {
        PlatformId::CPU if device.capabilities().addresses => Ok((abi::CPU, 0)),
        PlatformId::CUDA => Ok((abi::CUDA, device.id().ordinal() as i32)),
        _ => Err(unsupported(format!("DLPack reaches CUDA and the CPU, and not {}", device.id()))),
    }
}

fn unsupported(why: String) -> Error {
    Error::new(ErrorKind::Unsupported, why)
}
