//! What `tensor.proto` declares.

use prost::Message;

use crate::formats::unsupported;
use crate::{DType, Result, Shape};

/// Protocol buffers end here. A message with few values may not expand past it either.
const MAX_SIZE: u64 = i32::MAX as u64;

pub(super) const DTYPE: u64 = 1;
pub(super) const SHAPE: u64 = 2;
pub(super) const VERSION: u64 = 3;
pub(super) const CONTENT: u64 = 4;

pub(super) const STRING_DTYPE: i32 = 7;

/// TensorFlow's numbers for the dtypes that it has too.
pub(super) const DTYPES: &[(i32, DType)] = &[
    (1, DType::F32),
    (2, DType::F64),
    (3, DType::I32),
    (4, DType::U8),
    (5, DType::I16),
    (6, DType::I8),
    (8, DType::C64),
    (9, DType::I64),
    (10, DType::Bool),
    (14, DType::BF16),
    (17, DType::U16),
    (18, DType::C128),
    (19, DType::F16),
    (22, DType::U32),
    (23, DType::U64),
    (24, DType::F8E5M2),
    (25, DType::F8E4M3),
    (26, DType::F8E4M3Fnuz),
    (28, DType::F8E5M2Fnuz),
    (33, DType::F4),
];

/// The fields that come before the values.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Preamble {
    #[prost(int32, tag = "1")]
    pub dtype: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<ShapeProto>,
}

impl Preamble {
    /// A dtype that TensorFlow lacks gets no number.
    pub fn new(dtype: DType, shape: &Shape) -> Self {
        let known = DTYPES.iter().find(|(_, known)| *known == dtype);
        let dims = shape.dims().iter().map(|&size| Dim { size: size as i64 }).collect();
        let shape = Some(ShapeProto { dims, unknown_rank: false });
        Self { dtype: known.map_or(0, |&(number, _)| number), shape }
    }
}

impl ShapeProto {
    pub fn to_shape(&self) -> Result<Shape> {
        Shape::new(&self.dims.iter().map(|dim| dim.size).collect::<Vec<_>>())
    }
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct ShapeProto {
    #[prost(message, repeated, tag = "2")]
    pub dims: Vec<Dim>,
    #[prost(bool, tag = "3")]
    pub unknown_rank: bool,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Dim {
    #[prost(int64, tag = "1")]
    pub size: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    Varint,
    /// Little-endian numbers of this many bytes.
    Fixed(u64),
    /// One string of bytes, which a later one replaces.
    Bytes,
}

/// The field that has a dtype's typed values, and how they are written there.
pub(super) fn values_of(dtype: DType) -> (u64, Encoding) {
    match dtype {
        DType::F32 => (5, Encoding::Fixed(4)),
        DType::F64 => (6, Encoding::Fixed(8)),
        DType::I32 | DType::I16 | DType::U16 | DType::I8 | DType::U8 => (7, Encoding::Varint),
        DType::C64 => (9, Encoding::Fixed(4)),
        DType::I64 => (10, Encoding::Varint),
        DType::Bool => (11, Encoding::Varint),
        DType::C128 => (12, Encoding::Fixed(8)),
        DType::F16 | DType::BF16 => (13, Encoding::Varint),
        DType::U32 => (16, Encoding::Varint),
        DType::U64 => (17, Encoding::Varint),
        _ => (18, Encoding::Bytes),
    }
}

/// The bytes of one element in a message. TensorFlow gives a 4-bit float a byte of its own.
pub(super) fn width(dtype: DType) -> u64 {
    dtype.bits().div_ceil(8)
}

pub(super) fn check_size(bytes: u64) -> Result<()> {
    if bytes <= MAX_SIZE {
        return Ok(());
    }
    Err(unsupported(format_args!("{bytes} bytes are above a TensorProto's limit of 2 GiB")))
}
