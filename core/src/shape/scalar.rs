use std::fmt;

use super::{DType, Element};
use crate::error::{Error, ErrorKind, Result};

/// One number that is passed to a kernel by value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Scalar {
    dtype: DType,
    bytes: [u8; 16],
}

impl Scalar {
    /// Its type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its little-endian bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.dtype.bits() as usize / 8]
    }

    /// Its value. `T` must match the dtype.
    pub fn get<T: Element>(&self) -> Result<T> {
        let value = bytemuck::try_pod_read_unaligned(self.as_bytes())
            .ok()
            .filter(|_| T::DTYPE == self.dtype);
        value.ok_or_else(|| {
            Error::new(
                ErrorKind::DTypeMismatch,
                format!("the scalar is {}, not {}", self.dtype, T::DTYPE),
            )
        })
    }
}

impl<T: Element> From<T> for Scalar {
    fn from(value: T) -> Self {
        let mut bytes = [0; 16];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self { dtype: super::dtype_of::<T>(), bytes }
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scalar({}, {:02x?})", self.dtype, self.as_bytes())
    }
}
