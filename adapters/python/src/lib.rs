//! `tensorferry._native`. Its stub file has the documentation that users see.
//!
//! No thread of the library's ever takes the GIL. So any object may be dropped while the GIL is held,
//! although that can wait for those threads, and they outlive the interpreter without harm.

mod capsule;
mod checkpoint;
mod device;
mod errors;
mod tensor;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use crate::{
        capsule::stop_releasing,
        checkpoint::{Checkpoint, Entry, save},
        device::{Device, devices},
        tensor::Tensor,
    };
}
