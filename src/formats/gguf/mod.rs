//! GGUF, llama.cpp's format: typed metadata, a list of tensors, and then their aligned bytes.
//!
//! No crate is used. `gguf-rs-lib` reads only version 3 in little-endian order, and it and the other
//! readers fail a whole file over one tensor of a type that they do not know.

mod header;
mod split;
mod types;

use self::header::{Described, Header};
use self::types::Type;
use super::blob::Blob;
use super::location::Location;
use super::{CUT_OFF, Entry, Format, Listing, big_endian, malformed};
use crate::{DType, Result};

/// With its `path`, a part of a split set leads to the others.
pub(super) fn list(blob: &Blob, path: Option<&Location>) -> Result<Listing> {
    split::complete(list_part(blob)?, path)
}

fn list_part(blob: &Blob) -> Result<Listing> {
    let Header { metadata, mut tensors, is_big_endian, data_start } = Header::read(blob)?;
    let mut listing = Listing { metadata, ..Listing::new(Format::Gguf) };
    let mut previous_end = 0;
    tensors.sort_by_key(|tensor| tensor.offset);
    for Described { name, shape, type_number, offset } in tensors {
        let (dtype, shape, encoding) = match types::by_number(type_number) {
            Some(Type::Plain(dtype)) => (*dtype, shape, None),
            // Writers differ on whether they turn the scales within the blocks around.
            Some(Type::Blocks(encoding)) if is_big_endian => {
                listing.skip(name, format!("it is {} in a big-endian file", encoding.name));
                continue;
            }
            Some(Type::Blocks(encoding)) => {
                let bytes = encoding.encoded(&shape).ok_or_else(|| {
                    malformed(format_args!(
                        "tensor {name:?}: the rows of {shape} are not whole blocks of {}",
                        encoding.name
                    ))
                })?;
                (DType::U8, bytes, Some(encoding))
            }
            None => {
                listing.skip(name, format!("its GGML type {type_number} is not known"));
                continue;
            }
        };
        let size = shape.byte_len_as(dtype);
        let start = if size == 0 { 0 } else { data_start.saturating_add(offset) };
        let end = start.saturating_add(size);
        if end > blob.len {
            return Err(malformed(format_args!(
                "{CUT_OFF}: it has {} bytes, and tensor {name:?} ends at {end}",
                blob.len
            )));
        } else if size > 0 && start < std::mem::replace(&mut previous_end, end) {
            return Err(malformed(format_args!("tensor {name:?} overlaps another")));
        }
        let content = match is_big_endian {
            true => big_endian::swapped(blob.content(), dtype),
            false => blob.content(),
        };
        let mut entry = Entry::new(name, dtype, shape, blob.name.clone(), content, start);
        entry.encoding = encoding;
        listing.entries.push(entry);
    }
    Ok(listing)
}
