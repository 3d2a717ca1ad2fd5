//! Tells what a file is, from its first bytes, when it is not what it should be.

/// How many bytes [`identify`] wants to see.
pub(super) const HEAD: u64 = 64;

const SIGNATURES: &[(&[u8], &str)] = &[
    (b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (b"<!doctype html", "an HTML page, likely the error page of a failed download"),
    (b"<html", "an HTML page, likely the error page of a failed download"),
    (b"<?xml", "an XML document, likely the error page of a failed download"),
    (b"GGUF", "a GGUF file"),
    (b"\x93NUMPY", "a NumPy array"),
    (b"PK\x03\x04", "a ZIP archive, such as a PyTorch checkpoint or an .npz file"),
    (b"\x80\x02", "a Python pickle, such as an old PyTorch checkpoint"),
    (b"\x1f\x8b", "compressed with gzip"),
    (b"{", "a JSON document"),
];

pub(super) fn identify(head: &[u8]) -> Option<&'static str> {
    let head = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
    let matches = |magic: &[u8]| {
        head.get(..magic.len()).is_some_and(|start| start.eq_ignore_ascii_case(magic))
    };
    SIGNATURES.iter().find(|(magic, _)| matches(magic)).map(|(_, what)| *what)
}
