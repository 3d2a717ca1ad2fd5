//! candle's storage on the CPU, as bytes.

use std::slice;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Device, Error, Result, Storage, Tensor};
use tensorferry::{Entry, Shape};

use crate::bridge::tensor_of;
use crate::dtype::{no_values, to_candle, with_dtypes};

/// Reads an entry into a tensor.
pub fn read(entry: &Entry) -> Result<Tensor> {
    if entry.dtype() == tensorferry::DType::U16 {
        // As candle's own loader does, it widens what it has no dtype for.
        let mut bytes = vec![0; entry.byte_len() as usize];
        entry.read_bytes(0, &mut bytes).wait().map_err(Error::wrap)?;
        let values = bytes.as_chunks().0.iter().map(|&pair| u32::from(u16::from_le_bytes(pair)));
        let (_, dims) = to_candle(tensorferry::DType::U32, entry.shape())?;
        return Tensor::from_vec(values.collect(), dims, &Device::Cpu);
    }
    let fill = |bytes: &mut [u8]| entry.read_bytes(0, bytes).wait();
    let (storage, dims) = filled(entry.dtype(), entry.shape(), fill)?;
    Ok(tensor_of(storage, dims))
}

/// The storage and the dimensions of a copy of the tensor.
pub fn copy(tensor: &tensorferry::Tensor) -> Result<(Storage, Vec<usize>)> {
    filled(tensor.dtype(), tensor.shape(), |bytes| tensor.read_bytes(0, bytes).wait())
}

fn filled(
    dtype: tensorferry::DType,
    shape: &Shape,
    fill: impl FnOnce(&mut [u8]) -> tensorferry::Result<()>,
) -> Result<(Storage, Vec<usize>)> {
    let (dtype, dims) = to_candle(dtype, shape)?;
    let len = dims.iter().product();
    macro_rules! make {
        ($($name:ident)*) => {
            match dtype {
                $(DType::$name => CpuStorage::$name(elements(len, fill)?),)*
                _ => return Err(no_values(dtype)),
            }
        };
    }
    Ok((Storage::Cpu(with_dtypes!(make)), dims))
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
