//! TensorFlow's `TensorProto` message.

use prost::Message;

use crate::{Completion, DType, Device, Error, ErrorKind, Result, Shape, Source, Tensor};

/// Protocol buffers end here. A message with few values may not expand past it either.
const MAX_SIZE: u64 = i32::MAX as u64;

/// TensorFlow's numbers for the dtypes that it has too.
const DTYPES: &[(i32, DType)] = &[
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

#[derive(Message)]
struct Proto {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(message, optional, tag = "2")]
    shape: Option<ShapeProto>,
    #[prost(bytes = "vec", tag = "4")]
    content: Vec<u8>,
    #[prost(float, repeated, tag = "5")]
    floats: Vec<f32>,
    #[prost(double, repeated, tag = "6")]
    doubles: Vec<f64>,
    #[prost(int32, repeated, tag = "7")]
    ints: Vec<i32>,
    #[prost(float, repeated, tag = "9")]
    complex64: Vec<f32>,
    #[prost(int64, repeated, tag = "10")]
    int64s: Vec<i64>,
    #[prost(bool, repeated, tag = "11")]
    bools: Vec<bool>,
    #[prost(double, repeated, tag = "12")]
    complex128: Vec<f64>,
    #[prost(int32, repeated, tag = "13")]
    halves: Vec<i32>,
    #[prost(uint32, repeated, tag = "16")]
    uint32s: Vec<u32>,
    #[prost(uint64, repeated, tag = "17")]
    uint64s: Vec<u64>,
    #[prost(bytes = "vec", tag = "18")]
    float8s: Vec<u8>,
}

#[derive(Message)]
struct ShapeProto {
    #[prost(message, repeated, tag = "2")]
    dims: Vec<Dim>,
    #[prost(bool, tag = "3")]
    unknown_rank: bool,
}

#[derive(Message)]
struct Dim {
    #[prost(int64, tag = "1")]
    size: i64,
}

/// Downloads a tensor into a serialised `TensorProto`, with raw content.
pub fn encode(tensor: &Tensor) -> Completion<'static, Vec<u8>> {
    let (tensor, header) = (tensor.clone(), header(tensor));
    Completion::new(async move {
        let (mut proto, count) = (header?, tensor.shape().element_count());
        // The content's tag and length take at most 6 bytes.
        check_size(count * width(tensor.dtype()) + proto.encoded_len() as u64 + 6)?;
        proto.content = tensor.to_bytes().await?;
        if tensor.dtype() == DType::F4 {
            proto.content = proto
                .content
                .iter()
                .flat_map(|byte| [byte & 0xF, byte >> 4])
                .take(count as usize)
                .collect();
        }
        Ok(proto.encode_to_vec())
    })
}

/// The message for a tensor that is dead in TensorFlow's sense: its dtype and shape, with nothing
/// copied. The message has no mark for that, so it decodes as zeros.
pub fn encode_dead(tensor: &Tensor) -> Result<Vec<u8>> {
    Ok(header(tensor)?.encode_to_vec())
}

/// Loads a serialised `TensorProto`, as [`Device::load`] does.
///
/// Raw content must have exactly the shape's size. Without it the typed values count: none means
/// zeros, and too few repeat the last. The tensor may have at most 2 GiB.
pub fn decode<'a>(device: &Device, message: &'a [u8]) -> Completion<'a, Tensor> {
    let device = device.clone();
    Completion::new(async move {
        let (dtype, shape, values) =
            parse(message).map_err(|error| error.context("TensorProto"))?;
        device.load(values, dtype, shape).await
    })
}

fn header(tensor: &Tensor) -> Result<Proto> {
    let number =
        DTYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype()).map(|(number, _)| *number);
    let dtype = number.ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, format!("a TensorProto cannot hold {}", tensor.dtype()))
    })?;
    let dims = tensor.shape().dims().iter().map(|&size| Dim { size: size as i64 }).collect();
    Ok(Proto { dtype, shape: Some(ShapeProto { dims, unknown_rank: false }), ..Proto::default() })
}

/// The bytes of one element in a message. TensorFlow gives a 4-bit float a byte of its own.
fn width(dtype: DType) -> u64 {
    dtype.bits().div_ceil(8)
}

fn check_size(bytes: u64) -> Result<()> {
    if bytes <= MAX_SIZE {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Unsupported,
        format!("{bytes} bytes are above a TensorProto's limit of 2 GiB"),
    ))
}

fn parse(message: &[u8]) -> Result<(DType, Shape, Repeating)> {
    let malformed = |cause: String| Error::new(ErrorKind::Format, cause);
    let mut proto = Proto::decode(message).map_err(|error| malformed(error.to_string()))?;
    let dtype = DTYPES
        .iter()
        .find(|(number, _)| *number == proto.dtype)
        .map(|(_, dtype)| *dtype)
        .ok_or_else(|| match proto.dtype {
        0 => malformed("it has no dtype, so it is empty or another kind of message".into()),
        7 => Error::new(ErrorKind::Unsupported, "it holds strings, not numbers"),
        other => Error::new(
            ErrorKind::Unsupported,
            format!("TensorFlow's dtype {other} has no counterpart"),
        ),
    })?;
    let shape = proto.shape.take().unwrap_or_default();
    if shape.unknown_rank {
        return Err(malformed("its rank is unknown".into()));
    }
    let dims: Vec<_> = shape.dims.iter().map(|dim| dim.size).collect();
    let shape = Shape::new(&dims).map_err(|error| malformed(error.to_string()))?;
    let (width, size) = (width(dtype) as usize, shape.element_count() * width(dtype));
    check_size(size)?;

    let is_raw = !proto.content.is_empty();
    let mut given = if is_raw { proto.content } else { typed_values(proto, dtype) };
    if given.len() as u64 > size
        || (is_raw && (given.len() as u64) < size)
        || given.len() % width != 0
    {
        return Err(malformed(format!(
            "{dtype}{shape} takes {size} bytes, but its values have {} bytes",
            given.len()
        )));
    }
    let mut last = given.rchunks(width).next().map_or(vec![0], <[u8]>::to_vec);
    if dtype == DType::F4 {
        let nibble = last[0] & 0xF;
        given = given
            .chunks(2)
            .map(|pair| pair[0] & 0xF | pair.get(1).unwrap_or(&nibble) << 4)
            .collect();
        last = vec![nibble * 0x11];
    }
    let half_byte = (dtype == DType::F4 && size % 2 == 1).then_some(size / 2);
    Ok((dtype, shape, Repeating { given, last, half_byte }))
}

fn typed_values(proto: Proto, dtype: DType) -> Vec<u8> {
    fn bytes<T: bytemuck::Pod>(values: &[T]) -> Vec<u8> {
        bytemuck::cast_slice(values).to_vec()
    }
    let narrowed = |values: &[i32]| {
        values
            .iter()
            .flat_map(|value| value.to_le_bytes().into_iter().take(width(dtype) as usize))
            .collect()
    };
    match dtype {
        DType::F32 => bytes(&proto.floats),
        DType::F64 => bytes(&proto.doubles),
        DType::C64 => bytes(&proto.complex64),
        DType::C128 => bytes(&proto.complex128),
        DType::I64 => bytes(&proto.int64s),
        DType::U32 => bytes(&proto.uint32s),
        DType::U64 => bytes(&proto.uint64s),
        DType::Bool => proto.bools.iter().map(|&value| value.into()).collect(),
        DType::F16 | DType::BF16 => narrowed(&proto.halves),
        DType::I32 | DType::I16 | DType::U16 | DType::I8 | DType::U8 => narrowed(&proto.ints),
        _ => proto.float8s,
    }
}

/// The given bytes, and then their last element without end.
struct Repeating {
    given: Vec<u8>,
    last: Vec<u8>,
    /// Where an odd number of 4-bit values ends. The spare bits are zero, so equal tensors have equal bytes.
    half_byte: Option<u64>,
}

impl Source for Repeating {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let given = self.given.get(offset as usize..).unwrap_or_default();
        let (head, tail) = buffer.split_at_mut(given.len().min(buffer.len()));
        head.copy_from_slice(&given[..head.len()]);
        let phase = (offset as usize + head.len()) % self.last.len();
        tail.iter_mut()
            .zip(self.last.iter().cycle().skip(phase))
            .for_each(|(byte, value)| *byte = *value);
        if let Some(byte) =
            self.half_byte.and_then(|at| buffer.get_mut(at.checked_sub(offset)? as usize))
        {
            *byte &= 0xF;
        }
        Ok(())
    }
}
