//! DLPack's C structures and codes, as of version 1.1.

use std::ffi::c_void;

use crate::DType;

pub const VERSION: [u32; 2] = [1, 1];
pub const READ_ONLY: u64 = 1;
/// Elements that are narrower than a byte take a byte each.
pub const PADS_NARROW_ELEMENTS: u64 = 4;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const CUDA_HOST: i32 = 3;
pub const CUDA_MANAGED: i32 = 13;

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Description {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub rank: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *mut i64,
    /// In elements. Null means row-major.
    pub strides: *mut i64,
    pub byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Description,
}

/// `DLManagedTensor`.
#[repr(C)]
pub struct Legacy {
    pub tensor: Description,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

pub fn code_of(dtype: DType) -> Option<u8> {
    use DType::*;
    Some(match dtype {
        I8 | I16 | I32 | I64 => 0,
        U8 | U16 | U32 | U64 => 1,
        F16 | F32 | F64 => 2,
        BF16 => 4,
        C64 | C128 => 5,
        Bool => 6,
        F8E4M3 => 10,
        F8E4M3Fnuz => 11,
        F8E5M2 => 12,
        F8E5M2Fnuz => 13,
        F8E8M0 => 14,
        F6E2M3 => 15,
        F6E3M2 => 16,
        F4 => 17,
        _ => return None,
    })
}
