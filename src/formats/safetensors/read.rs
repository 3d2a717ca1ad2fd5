//! Reads and checks the header of one file.

use std::ops::Range;
use std::sync::Arc;

use super::json::{Described, Header};
use super::{PREFIX, check_holds};
use crate::formats::blob::Blob;
use crate::formats::content::Content;
use crate::formats::remote::Remote;
use crate::formats::sniff::{self, Kind};
use crate::formats::{CUT_OFF, Entry, Format, Listing, RangeReader, malformed};
use crate::{DType, Result};

/// `head` is the first bytes of `blob`.
pub fn list(blob: &Blob, head: &[u8]) -> Result<Listing> {
    let header = blob.read(header_range(head, blob.len)?)?;
    parse(header, &blob.name, blob.len, &Content::Direct(blob.bytes.clone()))
}

pub async fn list_remote(remote: Arc<Remote<impl RangeReader>>) -> Result<Listing> {
    let header = remote.fetch(header_range(&remote.head, remote.len)?).await?;
    parse(header, &remote.name, remote.len, &Content::Buffered(remote.clone()))
}

fn header_range(head: &[u8], file_len: u64) -> Result<Range<u64>> {
    let end = match (sniff::identify(head)?, sniff::claimed_header(head)) {
        (Kind::Safetensors, Some(size)) => PREFIX + size,
        (Kind::Unmarked, _) => return Err(sniff::explain_unmarked(head)),
        _ => return Err(malformed("not a safetensors file")),
    };
    if end > file_len {
        return Err(malformed(format_args!(
            "{CUT_OFF}: it has {file_len} bytes, and its header alone needs {end}"
        )));
    }
    Ok(PREFIX..end)
}

fn parse(header: Vec<u8>, file: &Arc<str>, file_len: u64, content: &Content) -> Result<Listing> {
    let invalid =
        |cause: String| malformed(format_args!("the safetensors header is invalid: {cause}"));
    let Header { mut tensors, metadata } =
        serde_json::from_slice(&header).map_err(|error| invalid(error.to_string()))?;
    let mut listing = Listing::new(Format::Safetensors);
    listing.metadata = metadata.unwrap_or_default().0;

    tensors.sort_by_key(|(_, described)| described.data_offsets);
    let data_start = PREFIX + header.len() as u64;
    let mut data_len = 0;
    drop(header);
    for (name, described) in tensors {
        let dtype =
            check(&described, data_len).map_err(|cause| invalid(format!("{name:?}: {cause}")))?;
        let shape = described.shape.0;
        let offset = data_start.saturating_add(data_len);
        let file = file.clone();
        let content = content.clone();
        listing.entries.push(Entry::new(name, dtype, shape, file, content, offset));
        data_len = described.data_offsets.1;
    }
    check_length(file_len, data_start.saturating_add(data_len))?;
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
