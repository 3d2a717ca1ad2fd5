//! Hands a file to the reader of its format.

use std::path::Path;
use std::sync::Arc;

use super::blob::Blob;
use super::remote::Remote;
#[cfg(feature = "safetensors")]
use super::safetensors;
use super::sniff::{self, Kind};
use super::{Format, Listing, RangeReader};
use crate::{ErrorKind, GIB, Result};

pub(super) fn list_path(path: &Path) -> Result<Listing> {
    #[cfg(feature = "safetensors")]
    if path.is_dir() {
        let name = safetensors::model_in(path)?;
        let listing = Blob::open(&path.join(&name)).and_then(|blob| list(&blob, Some(path)));
        return listing.map_err(|error| error.context(name.display()));
    }
    list(&Blob::open(path)?, path.parent())
}

/// `folder` is where the shards are, if this is an index.
pub(super) fn list(blob: &Blob, folder: Option<&Path>) -> Result<Listing> {
    let head = blob.read(0..sniff::HEAD)?;
    match (sniff::identify(&head)?, folder) {
        #[cfg(feature = "safetensors")]
        (Kind::Safetensors, _) => safetensors::list(blob, &head),
        #[cfg(feature = "safetensors")]
        (Kind::Json, folder) => safetensors::Index::read(blob)?.list_files(folder),
        #[cfg(feature = "npy")]
        (Kind::Npy, _) => super::numpy::list(blob),
        #[cfg(feature = "npz")]
        (Kind::Zip, _) => super::numpy::list_archive(blob),
        (Kind::Unmarked, _) => list_unmarked(blob, &head),
        #[allow(unreachable_patterns, reason = "with every feature, nothing is left")]
        (kind, _) => Err(match kind {
            Kind::Npy => Format::Npy.not_enabled(),
            Kind::Zip => Format::Npz.not_enabled(),
            _ => Format::Safetensors.not_enabled(),
        }),
    }
}

pub(super) async fn list_remote(remote: Arc<Remote<impl RangeReader>>) -> Result<Listing> {
    match sniff::identify(&remote.head)? {
        #[cfg(feature = "safetensors")]
        Kind::Safetensors => safetensors::list_remote(remote).await,
        #[cfg(feature = "safetensors")]
        Kind::Json if let Err(too_large) = safetensors::check_index_size(remote.len) => {
            Err(too_large)
        }
        // It is too large for a TensorProto, so there is no point in fetching it.
        Kind::Unmarked if remote.len >= 2 * GIB => Err(sniff::explain_unmarked(&remote.head)),
        _ => list(&remote.fetch_whole().await?, None),
    }
}

/// Only parsing tells a TensorProto. Its name and its start decide what a failure is called.
fn list_unmarked(blob: &Blob, head: &[u8]) -> Result<Listing> {
    let is_named_so = Format::from_extension(&*blob.name).is_ok_and(|it| it == Format::TensorProto);
    // Two bytes are a message, a dtype alone, but more likely what is left of another file.
    if !is_named_so && head.len() <= 2 {
        return Err(sniff::explain_unmarked(head));
    }
    #[cfg(feature = "tensorproto")]
    let listing = super::tensor_proto::list(blob);
    #[cfg(not(feature = "tensorproto"))]
    let listing = Err(Format::TensorProto.not_enabled());
    let starts_with_dtype_and_shape = matches!(head, [0x08, _, 0x12, ..]);
    let could_be_one = !sniff::is_text(head) && !head.starts_with(&[0]);
    listing.map_err(|error| match error.kind() {
        ErrorKind::Io => error,
        _ if starts_with_dtype_and_shape || (is_named_so && could_be_one) => error,
        _ => sniff::explain_unmarked(head),
    })
}
