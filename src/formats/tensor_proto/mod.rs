//! TensorFlow's `TensorProto` message. [`Checkpoint`](crate::Checkpoint) and
//! [`CheckpointWriter`](crate::CheckpointWriter) read and write it as a file.

mod expanded;
mod read;
mod schema;
mod wire;
mod write;

use std::sync::Arc;

#[cfg(all(feature = "nccl", not(target_family = "wasm")))]
pub(crate) use schema::Preamble;
pub(super) use write::write;

use self::read::Parsed;
use super::blob::Blob;
use super::content::Content;
use super::outgoing::{Outgoing, Pump};
use super::progress::Meter;
use super::{Entry, Format, Listing, reserve, unsupported};
use crate::{Completion, Device, Result, Tensor};

/// Downloads a tensor into a serialised `TensorProto`, with raw content.
pub fn encode(tensor: &Tensor) -> Completion<'static, Vec<u8>> {
    let tensor = tensor.clone();
    Completion::new(async move {
        let (header, content_len) = write::header(tensor.dtype(), tensor.shape())?;
        let mut message = Vec::new();
        reserve(&mut message, header.len() as u64 + content_len)?;
        let mut pump = Pump::new(Meter::new(tensor.byte_len(), |_| {}));
        write(Outgoing::Tensor("TensorProto".into(), tensor), &mut pump, &mut message).await?;
        Ok(message)
    })
}

/// The message for a tensor that is dead in TensorFlow's sense: its dtype and shape, with nothing
/// copied. The message has no mark for that, so it decodes as zeros.
pub fn encode_dead(tensor: &Tensor) -> Result<Vec<u8>> {
    write::preamble(tensor.dtype(), tensor.shape())
}

/// Loads a serialised `TensorProto`, as [`Device::load`] does.
///
/// Raw content must have exactly the shape's size. Without it the typed values count: none means
/// zeros, and too few repeat the last. The tensor may have at most 2 GiB.
pub fn decode<'a>(device: &Device, message: &'a [u8]) -> Completion<'a, Tensor> {
    let device = device.clone();
    Completion::new(async move {
        let parsed = read::parse(message, message.len() as u64);
        let parsed = parsed.and_then(|parsed| parsed.map_err(unsupported));
        let Parsed { dtype, shape, bytes } =
            parsed.map_err(|error| error.context("TensorProto"))?;
        device.load(bytes, dtype, shape).await
    })
}

pub(super) fn list(blob: &Blob) -> Result<Listing> {
    let name = blob.stem();
    let mut listing = Listing::new(Format::TensorProto);
    match read::parse(blob.clone(), blob.len)? {
        Ok(Parsed { dtype, shape, bytes }) => {
            let file = blob.name.clone();
            let content = Content::Direct(Arc::new(bytes));
            listing.entries.push(Entry::new(name, dtype, shape, file, content, 0));
        }
        Err(reason) => listing.skip(name, reason),
    }
    Ok(listing)
}
