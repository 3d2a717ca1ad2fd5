//! Tells what a file is from its first bytes.

use super::{CUT_OFF, malformed, unsupported};
use crate::{Error, Result};

/// How many bytes [`identify`] wants to see.
pub(super) const HEAD: u64 = 64;
pub(super) const NPY_MAGIC: &[u8] = b"\x93NUMPY";
/// The reference implementation's limit.
pub(super) const MAX_SAFETENSORS_HEADER: u64 = 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Safetensors,
    Gguf,
    Pickle,
    Npy,
    Zip,
    Json,
    /// It has no signature, as a TensorProto has none.
    Unmarked,
}

/// How PyTorch's legacy form starts under protocol 1, which has no mark of its own.
const OLDEST_PICKLE: &[u8] = b"L119547037146038801333356L";

const OTHER_FORMATS: &[(&[u8], &str)] = &[
    (b"\x89HDF", "an HDF5 file"),
    (b"././@PaxHeader", "a tar archive, such as the first versions of PyTorch wrote"),
    (b"tjgg", "a GGML file, of the time before GGUF"),
    (b"\x1f\x8b", "a gzip archive"),
    (b"\x28\xb5\x2f\xfd", "a Zstandard archive"),
];

const FAILED_DOWNLOADS: &[(&[u8], &str)] = &[
    (b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (b"<!doctype html", "an HTML page, likely the error page of a failed download"),
    (b"<html", "an HTML page, likely the error page of a failed download"),
    (b"<", "HTML or XML, likely the error page of a failed download"),
];

/// Fails for a file that is known to be no tensor file that can be read.
pub(super) fn identify(head: &[u8]) -> Result<Kind> {
    // First, because the length that it starts with can look like any short signature.
    if claimed_header(head).is_some_and(|size| size <= MAX_SAFETENSORS_HEADER) {
        return Ok(Kind::Safetensors);
    }
    let text = without_bom(head).trim_ascii_start();
    let in_any_case = |magic: &[u8]| {
        text.get(..magic.len()).is_some_and(|start| start.eq_ignore_ascii_case(magic))
    };
    if head.is_empty() {
        Err(malformed("the file is empty, likely after a failed download"))
    } else if head.starts_with(NPY_MAGIC) {
        Ok(Kind::Npy)
    } else if head.starts_with(b"PK\x03\x04") || head.starts_with(b"PK\x05\x06") {
        Ok(Kind::Zip)
    } else if is_too_short(head) {
        Ok(Kind::Unmarked)
    } else if head.starts_with(b"GGUF") {
        Ok(Kind::Gguf)
    } else if matches!(head, [0x80, 2..=5, ..]) || head.starts_with(OLDEST_PICKLE) {
        Ok(Kind::Pickle)
    } else if let Some((_, what)) = OTHER_FORMATS.iter().find(|(magic, _)| head.starts_with(magic))
    {
        Err(unsupported(format_args!("it is {what}, which is not supported")))
    } else if let Some((_, what)) = FAILED_DOWNLOADS.iter().find(|(magic, _)| in_any_case(magic)) {
        Err(malformed(format_args!("it is {what}")))
    } else if text.starts_with(b"{") {
        Ok(Kind::Json)
    } else {
        Ok(Kind::Unmarked)
    }
}

/// What is likely wrong with a file that has no signature, and is no TensorProto.
pub(super) fn explain_unmarked(head: &[u8]) -> Error {
    malformed(match claimed_header(head) {
        _ if is_text(head) && !is_too_short(head) => {
            format!(
                "not a tensor file: it is text, which begins {:?}",
                String::from_utf8_lossy(head)
            )
        }
        Some(size) => format!(
            "a damaged safetensors file, or none: its header claims {size} bytes, and the limit is {MAX_SAFETENSORS_HEADER}"
        ),
        None if is_too_short(head) => format!("{CUT_OFF}: it has only {} bytes", head.len()),
        None if head.iter().all(|&byte| byte == 0) => {
            "it begins with zeros, likely the space set aside for an unfinished download".into()
        }
        None => {
            "not a tensor file: it is not safetensors, GGUF, PyTorch, npy, npz or a TensorProto"
                .into()
        }
    })
}

pub(super) fn is_text(head: &[u8]) -> bool {
    head.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
}

pub(super) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// The length that a file starts with, if a JSON object follows it as in safetensors.
pub(super) fn claimed_header(head: &[u8]) -> Option<u64> {
    let (size, json) = head.split_first_chunk()?;
    json.trim_ascii_start().starts_with(b"{").then(|| u64::from_le_bytes(*size))
}

/// So few bytes may be the start of a safetensors file's length, whatever they look like.
fn is_too_short(head: &[u8]) -> bool {
    head.len() <= size_of::<u64>()
}
