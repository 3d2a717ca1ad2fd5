//! Reads a safetensors header: 8 bytes of length, then that much JSON, then the tensors' bytes.

use std::sync::Arc;

use safetensors::tensor::Metadata;

use super::file::StableFile;
use super::{Entry, sniff};
use crate::{Result, Shape};

const PREFIX: u64 = 8;
/// The reference implementation's limit.
const MAX_HEADER: u64 = 100_000_000;

pub(super) fn entries(file: &Arc<StableFile>) -> Result<Vec<Entry>> {
    let mut header = vec![0; header_size(file)? as usize];
    file.read_at(PREFIX, &mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| {
        file.malformed(format_args!("the safetensors header is invalid: {error}"))
    })?;
    let data_start = PREFIX + header.len() as u64;
    check_length(file, data_start.saturating_add(metadata.data_len() as u64))?;

    let mut entries = Vec::new();
    for (name, info) in metadata.tensors() {
        let in_tensor = |error| file.malformed(format_args!("tensor {name:?}: {error}"));
        let (start, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
        entries.push(Entry {
            dtype: info.dtype.to_string().parse().map_err(in_tensor)?,
            shape: Shape::new(&info.shape).map_err(in_tensor)?,
            name,
            file: file.clone(),
            offset: data_start + start,
            size: end - start,
        });
    }
    entries.sort_by(|a, b| (a.offset, a.size, &a.name).cmp(&(b.offset, b.size, &b.name)));
    Ok(entries)
}

fn header_size(file: &StableFile) -> Result<u64> {
    let mut head = vec![0; file.len().min(sniff::HEAD) as usize];
    file.read_at(0, &mut head)?;
    let claim = head
        .split_first_chunk()
        .map(|(size, json)| (u64::from_le_bytes(*size), json.trim_ascii_start().first()));
    let cause = match (claim, sniff::identify(&head)) {
        (Some((size @ 2..=MAX_HEADER, Some(b'{') | None)), _) if PREFIX + size <= file.len() => {
            return Ok(size);
        }
        (Some((size @ 2..=MAX_HEADER, Some(b'{') | None)), _) => format!(
            "the file is cut off, likely by an unfinished download: it has {} bytes, and its header alone needs {}",
            file.len(),
            PREFIX + size
        ),
        (_, Some(what)) => format!("not a safetensors file: it is {what}"),
        (None, _) if head.is_empty() => "the file is empty, likely after a failed download".into(),
        (None, _) => format!(
            "the file is cut off, or not a safetensors file: it has only {} bytes",
            head.len()
        ),
        (Some((size, Some(b'{'))), _) if size > MAX_HEADER => {
            format!(
                "not a safetensors file, or a damaged one: its header claims {size} bytes, and the limit is {MAX_HEADER}"
            )
        }
        _ => "not a safetensors file: it does not start with a length and a JSON header".into(),
    };
    Err(file.malformed(cause))
}

fn check_length(file: &StableFile, expected: u64) -> Result<()> {
    let cause = match file.len() {
        len if len < expected => "the file is cut off, likely by an unfinished download",
        len if len > expected => "the file has bytes after its last tensor",
        _ => return Ok(()),
    };
    Err(file.malformed(format_args!(
        "{cause}: it has {} bytes, and its header describes {expected}",
        file.len()
    )))
}
