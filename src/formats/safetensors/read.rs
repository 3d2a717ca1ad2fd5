//! Reads and checks the header of one file.

use super::json::{Described, Header};
use super::{PREFIX, check_holds};
use crate::formats::blob::Blob;
use crate::formats::{CUT_OFF, Entry, Format, Listing, malformed, sniff};
use crate::{DType, MetadataValue, Result};

/// `head` is the first bytes of `blob`, by which it is safetensors.
pub fn list(blob: &Blob, head: &[u8]) -> Result<Listing> {
    let data_start = PREFIX + sniff::claimed_header(head).expect("that is the signature");
    if data_start > blob.len {
        return Err(malformed(format_args!(
            "{CUT_OFF}: it has {} bytes, and its header alone needs {data_start}",
            blob.len
        )));
    }
    let invalid =
        |cause: String| malformed(format_args!("the safetensors header is invalid: {cause}"));
    let Header { mut tensors, metadata } = serde_json::from_slice(&blob.read(PREFIX..data_start)?)
        .map_err(|error| invalid(error.to_string()))?;
    let mut listing = Listing::new(Format::Safetensors);
    let texts = metadata.unwrap_or_default().0.into_iter();
    listing.metadata = texts.map(|(key, text)| (key, MetadataValue::Text(text))).collect();

    tensors.sort_by_key(|(_, described)| described.data_offsets);
    let mut data_len = 0;
    for (name, described) in tensors {
        let dtype =
            check(&described, data_len).map_err(|cause| invalid(format!("{name:?}: {cause}")))?;
        let shape = described.shape.0;
        let offset = data_start.saturating_add(data_len);
        let file = blob.name.clone();
        listing.entries.push(Entry::new(name, dtype, shape, file, blob.content(), offset));
        data_len = described.data_offsets.1;
    }
    check_length(blob.len, data_start.saturating_add(data_len))?;
    Ok(listing)
}

/// Checks a tensor whose predecessors end at `expected_start`, and gives its dtype.
fn check(described: &Described, expected_start: u64) -> Result<DType, String> {
    let (name, shape, (start, end)) =
        (&described.dtype, &described.shape.0, described.data_offsets);
    let dtype = DType::ALL.iter().copied().find(|dtype| dtype.name() == name);
    let dtype = dtype.ok_or_else(|| format!("the dtype {name:?} is not known"))?;
    check_holds(dtype, shape)?;
    let size = shape.byte_len_as(dtype);
    if end.checked_sub(start) != Some(size) {
        Err(format!(
            "{dtype}{shape} takes {size} bytes, but its data_offsets are {start} and {end}"
        ))
    } else if start < expected_start {
        Err("its bytes overlap another tensor's".into())
    } else if start > expected_start {
        Err(format!("the {} bytes before it belong to no tensor", start - expected_start))
    } else {
        Ok(dtype)
    }
}

fn check_length(len: u64, expected: u64) -> Result<()> {
    if len == expected {
        return Ok(());
    }
    let cause = if len < expected { CUT_OFF } else { "the file has bytes after its last tensor" };
    Err(malformed(format_args!("{cause}: it has {len} bytes, and its header describes {expected}")))
}
