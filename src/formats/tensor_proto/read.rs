//! Finds a message's dtype, shape and values.

use std::ops::Range;

use prost::Message;

use super::expanded::{Expanded, Given};
use super::schema::{self, Encoding, ShapeProto, check_size, width};
use super::wire::{Value, Wire};
use crate::formats::{malformed, reserve};
use crate::{DType, Error, KIB, ReadAt, Result, Shape};

/// Far more than the highest rank takes, even with a name for each dimension.
const MAX_SHAPE: u64 = 64 * KIB;
/// Two fields of an ONNX model. They are a tensor's integers and strings, of which none has both.
const ONNX_GRAPH: u64 = 7;
const ONNX_OPSETS: u64 = 8;

pub(super) struct Parsed<S> {
    pub dtype: DType,
    pub shape: Shape,
    pub bytes: Expanded<S>,
}

/// What a first pass finds. Fields come in any order, so the values have to wait for a second.
#[derive(Default)]
struct Outline {
    dtype: i32,
    shape: ShapeProto,
    content: Range<u64>,
}

/// The inner error is the reason to skip a well-formed message.
pub(super) fn parse<S: ReadAt>(message: S, len: u64) -> Result<Result<Parsed<S>, String>> {
    check_size(len)?;
    let mut wire = Wire::new(&message, len);
    let outline = outline(&mut wire, len)?;
    let dtype = match schema::DTYPES.iter().find(|(number, _)| *number == outline.dtype) {
        Some(&(_, dtype)) => dtype,
        None if outline.dtype == 0 => return Err(another_message("it has no dtype")),
        None if outline.dtype == schema::STRING_DTYPE => {
            return Ok(Err("it holds strings, not numbers".into()));
        }
        None => return Ok(Err(format!("TensorFlow's dtype {} has no counterpart", outline.dtype))),
    };
    if outline.shape.unknown_rank {
        return Err(malformed("its rank is unknown"));
    }
    let shape = outline.shape.to_shape().map_err(malformed)?;
    let size = shape.element_count() * width(dtype);
    check_size(size)?;

    let is_raw = !outline.content.is_empty();
    let given = match is_raw {
        true => Given::InMessage(outline.content),
        false => typed_values(&mut wire, len, dtype, size)?,
    };
    let has = given.len();
    if has > size || (is_raw && has < size) || !has.is_multiple_of(width(dtype)) {
        return Err(malformed(format_args!(
            "{dtype}{shape} takes {size} bytes, but its values have {has} bytes"
        )));
    }
    Ok(Ok(Parsed { bytes: Expanded::new(message, given, dtype, &shape)?, dtype, shape }))
}

fn outline(wire: &mut Wire<'_>, len: u64) -> Result<Outline> {
    let mut outline = Outline::default();
    let mut shape = Vec::new();
    let mut left = 0..len;
    let mut has_graph = false;
    let mut has_opsets = false;
    while let Some(field) = wire.field(&mut left)? {
        match field {
            (schema::DTYPE, Value::Varint(dtype)) => outline.dtype = dtype as i32,
            (schema::SHAPE, Value::Delimited(range)) => {
                if shape.len() as u64 + (range.end - range.start) > MAX_SHAPE {
                    return Err(another_message("its shape is above the limit of 64 KiB"));
                }
                wire.append(range, &mut shape)?;
            }
            (schema::CONTENT, Value::Delimited(range)) => outline.content = range,
            (number @ (schema::DTYPE | schema::SHAPE | schema::CONTENT), _) => {
                return Err(wrong_field(number));
            }
            (ONNX_GRAPH, Value::Delimited(_)) => has_graph = true,
            (ONNX_OPSETS, Value::Delimited(_)) => has_opsets = true,
            _ => {}
        }
    }
    if has_graph && (has_opsets || outline.dtype == schema::STRING_DTYPE) {
        return Err(malformed(
            "it is not one TensorFlow tensor, but an ONNX model, which is not supported",
        ));
    }
    outline.shape = ShapeProto::decode(&shape[..])
        .map_err(|_| another_message("its second field is no shape"))?;
    Ok(outline)
}

/// The values as little-endian elements, of which more than `size` bytes are only counted.
fn typed_values(wire: &mut Wire<'_>, len: u64, dtype: DType, size: u64) -> Result<Given> {
    let (own, encoding) = schema::values_of(dtype);
    let mut given = Given::InMessage(0..0);
    let mut left = 0..len;
    while let Some((number, value)) = wire.field(&mut left)? {
        match (encoding, value) {
            (_, Value::Varint(_)) if number == schema::VERSION => {}
            _ if [schema::DTYPE, schema::SHAPE, schema::CONTENT].contains(&number) => {}
            // Without its values a message is all zeros, so passing over these would be a guess.
            _ if number != own => return Err(wrong_field(number)),
            (Encoding::Bytes, Value::Delimited(range)) => given = Given::InMessage(range),
            (Encoding::Fixed(bytes), Value::Fixed(range)) if range.end - range.start == bytes => {
                add_bytes(&mut given, range, wire, size)?
            }
            (Encoding::Fixed(bytes), Value::Delimited(range))
                if (range.end - range.start).is_multiple_of(bytes) =>
            {
                add_bytes(&mut given, range, wire, size)?
            }
            (Encoding::Varint, Value::Varint(value)) => {
                add_integer(&mut given, value, dtype, size)?
            }
            (Encoding::Varint, Value::Delimited(mut range)) => {
                while !range.is_empty() {
                    add_integer(&mut given, wire.varint(&mut range)?, dtype, size)?;
                }
            }
            _ => return Err(wrong_field(number)),
        }
    }
    Ok(given)
}

fn add_bytes(given: &mut Given, range: Range<u64>, wire: &mut Wire<'_>, size: u64) -> Result<()> {
    let len = given.len() + (range.end - range.start);
    match given {
        // One packed list, as TensorFlow writes it, stays where it is.
        Given::InMessage(first) if first.is_empty() => *first = range,
        _ if len > size => *given = Given::TooMany(len),
        Given::InMessage(first) => {
            let mut bytes = Vec::new();
            reserve(&mut bytes, len)?;
            wire.append(first.clone(), &mut bytes)?;
            wire.append(range, &mut bytes)?;
            *given = Given::Decoded(bytes);
        }
        Given::Decoded(bytes) => {
            reserve(bytes, range.end - range.start)?;
            wire.append(range, bytes)?;
        }
        Given::TooMany(_) => {}
    }
    Ok(())
}

fn add_integer(given: &mut Given, value: u64, dtype: DType, size: u64) -> Result<()> {
    let value = if dtype == DType::Bool { u64::from(value != 0) } else { value };
    let element = &value.to_le_bytes()[..width(dtype) as usize];
    let len = given.len() + width(dtype);
    match given {
        _ if len > size => *given = Given::TooMany(len),
        Given::Decoded(bytes) => {
            reserve(bytes, width(dtype))?;
            bytes.extend_from_slice(element);
        }
        _ => *given = Given::Decoded(element.into()),
    }
    Ok(())
}

fn wrong_field(number: u64) -> Error {
    another_message(format_args!("its field {number} does not belong there"))
}

fn another_message(cause: impl std::fmt::Display) -> Error {
    malformed(format_args!(
        "it is not one TensorFlow tensor, but perhaps a SavedModel, a graph or ONNX: {cause}"
    ))
}
