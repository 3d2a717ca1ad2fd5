//! Tensor files and messages.
//!
//! Each format reads a header into a [`Listing`], whose entries know their `Content`. Loading and
//! saving see only that content, so they are written once for all formats.

#![cfg_attr(
    not(all(feature = "safetensors", feature = "gguf", feature = "pytorch", feature = "npz")),
    allow(dead_code, unused_imports, reason = "each format uses only a part of what they share")
)]

#[cfg(not(target_family = "wasm"))]
mod atomic;
mod big_endian;
mod blob;
mod checkpoint;
mod content;
mod decoder;
mod encoding;
mod entry;
mod file;
mod fingerprint;
mod format;
#[cfg(feature = "gguf")]
mod gguf;
mod listing;
mod loading;
mod location;
mod metadata;
#[cfg(all(feature = "_network", not(target_family = "wasm")))]
mod network;
#[cfg(feature = "npy")]
mod numpy;
mod opening;
mod outgoing;
mod progress;
#[cfg(feature = "pytorch")]
mod pytorch;
mod read_ahead;
mod remote;
#[cfg(feature = "safetensors")]
mod safetensors;
mod saving;
mod scanner;
mod selected;
#[cfg(feature = "_sets")]
mod sets;
mod sniff;
#[cfg(feature = "tensorproto")]
pub mod tensor_proto;
mod url;
mod writer;
#[cfg(feature = "_zip")]
mod zip;

use std::fmt::Display;
use std::io;

pub use checkpoint::Checkpoint;
pub use entry::Entry;
pub use format::Format;
use listing::Listing;
pub use listing::Skipped;
pub use metadata::MetadataValue;
pub use progress::Progress;
pub use remote::RangeReader;
pub use writer::{BorrowingWriter, CheckpointWriter};

use crate::{ByteSize, Error, ErrorKind, Result};

const CUT_OFF: &str = "the file is cut off, likely by an unfinished download";

fn malformed(cause: impl Display) -> Error {
    Error::new(ErrorKind::Format, cause.to_string())
}

fn unsupported(cause: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, cause.to_string())
}

fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, cause.to_string())
}

fn io_failed(error: io::Error) -> Error {
    error.into()
}

/// Makes room for `more` bytes. A file chooses that number, so failing must not abort.
fn reserve(bytes: &mut Vec<u8>, more: u64) -> Result<()> {
    usize::try_from(more).ok().and_then(|more| bytes.try_reserve(more).ok()).ok_or_else(|| {
        let message = format!("the host has no memory for a buffer of {}", ByteSize(more));
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

/// The first `len` bytes of `buffer`, which grows to that.
fn room(buffer: &mut Vec<u8>, len: u64) -> Result<&mut [u8]> {
    if let Some(more) = len.checked_sub(buffer.len() as u64) {
        reserve(buffer, more)?;
        buffer.resize(len as usize, 0);
    }
    Ok(&mut buffer[..len as usize])
}
