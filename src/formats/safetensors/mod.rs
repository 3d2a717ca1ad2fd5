//! safetensors: 8 bytes of length, then that much JSON, then the tensors' bytes.
//!
//! The reference crate is not used: its offsets are `usize`, which ends at 4 GiB in a browser, and
//! of two tensors with one name it keeps either.

mod json;
mod read;
mod write;

pub(super) use read::list;
#[cfg(not(target_family = "wasm"))]
pub(super) use write::header;
pub(super) use write::write;

use crate::{DType, Shape};

const PREFIX: u64 = 8;
const METADATA_KEY: &str = "__metadata__";

/// Says why the format has no place for a tensor, if it has none.
fn check_holds(dtype: DType, shape: &Shape) -> Result<(), String> {
    if dtype == DType::C128 {
        Err(format!("safetensors has no dtype {dtype}"))
    } else if !(shape.element_count() * dtype.bits()).is_multiple_of(8) {
        Err(format!("safetensors cannot hold {dtype}{shape}, which ends inside a byte"))
    } else {
        Ok(())
    }
}
