//! candle's storage on the CPU, as bytes.

use std::slice;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Error, Result};

use crate::dtype::{no_values, with_dtypes};

/// `len` elements, whose bytes `fill` writes.
pub fn filled(
    dtype: DType,
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> tensorferry::Result<()>,
) -> Result<CpuStorage> {
    macro_rules! make {
        ($($name:ident)*) => {
            match dtype {
                $(DType::$name => CpuStorage::$name(elements(len, fill)?),)*
                _ => return Err(no_values(dtype)),
            }
        };
    }
    Ok(with_dtypes!(make))
}

/// `T` is a number.
fn elements<T: Copy + Default>(
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> tensorferry::Result<()>,
) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    elements.try_reserve_exact(len).map_err(Error::wrap)?;
    elements.resize(len, T::default());
    let size = size_of_val(&elements[..]);
    // SAFETY: a number has no padding, and any bytes are one.
    let bytes = unsafe { slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size) };
    fill(bytes).map_err(Error::wrap)?;
    Ok(elements)
}

pub fn bytes(storage: &CpuStorage) -> Result<&[u8]> {
    macro_rules! extent {
        ($($name:ident)*) => {
            match storage {
                $(CpuStorage::$name(all) => (all.as_ptr().cast(), size_of_val(&all[..])),)*
                _ => return Err(no_values(storage.dtype())),
            }
        };
    }
    let (start, size) = with_dtypes!(extent);
    // SAFETY: they are the storage's, whose numbers have no padding.
    Ok(unsafe { slice::from_raw_parts(start, size) })
}
