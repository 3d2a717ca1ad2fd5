//! Hands a file to the reader of its format.

use std::path::Path;

use super::blob::Blob;
use super::content::Reach;
use super::location::Location;
#[cfg(feature = "_sets")]
use super::sets;
use super::sniff::{self, Kind};
use super::{Format, Listing};
use crate::{ErrorKind, GIB, Result};

pub(super) fn list_path(path: &Path) -> Result<Listing> {
    let location = Location::parse(path)?;
    location.conclude(list_location(&location))
}

fn list_location(location: &Location) -> Result<Listing> {
    #[cfg(feature = "_sets")]
    if location.is_dir() {
        return sets::list_folder(location);
    } else if let Some(index) = sets::index_in_place_of(location) {
        return list_file(&index);
    }
    list_file(location)
}

pub(super) fn list_file(file: &Location) -> Result<Listing> {
    list(&file.open()?, Some(file))
}

/// With its `path`, the file may lead to the others of a set.
pub(super) fn list(blob: &Blob, path: Option<&Location>) -> Result<Listing> {
    let head = blob.read(0..sniff::HEAD)?;
    list_as(sniff::identify(&head)?, blob, &head, path)
}

#[cfg_attr(not(feature = "_sets"), allow(unused_variables))]
fn list_as(kind: Kind, blob: &Blob, head: &[u8], path: Option<&Location>) -> Result<Listing> {
    match kind {
        #[cfg(feature = "safetensors")]
        Kind::Safetensors => super::safetensors::list(blob, head),
        #[cfg(feature = "_sets")]
        Kind::Json => sets::list_index(blob, path),
        #[cfg(feature = "gguf")]
        Kind::Gguf => super::gguf::list(blob, path),
        #[cfg(feature = "pytorch")]
        Kind::Pickle => super::pytorch::list_legacy(blob),
        #[cfg(feature = "npy")]
        Kind::Npy if blob.content().reach() == Reach::Store => super::numpy::list(blob),
        #[cfg(feature = "npy")]
        Kind::Npy => super::numpy::list(&blob.whole()?),
        #[cfg(feature = "_zip")]
        Kind::Zip => list_archive(blob),
        Kind::Unmarked => list_unmarked(blob, head),
        #[allow(unreachable_patterns, reason = "with every feature, nothing is left")]
        kind => Err(match kind {
            Kind::Gguf => Format::Gguf.not_enabled(),
            Kind::Pickle => Format::PyTorch.not_enabled(),
            Kind::Npy => Format::Npy.not_enabled(),
            Kind::Zip => Format::Npz.not_enabled().context("it is an npz file or PyTorch's"),
            _ => Format::Safetensors.not_enabled(),
        }),
    }
}

/// A file that an index names.
#[cfg(feature = "_sets")]
pub(super) fn list_shard(blob: &Blob) -> Result<Listing> {
    let head = blob.read(0..sniff::HEAD)?;
    match sniff::identify(&head)? {
        kind @ (Kind::Safetensors | Kind::Zip | Kind::Pickle) => list_as(kind, blob, &head, None),
        Kind::Unmarked => Err(sniff::explain_unmarked(&head)),
        _ => Err(super::malformed("not a safetensors file, nor one of PyTorch's")),
    }
}

#[cfg(feature = "_zip")]
fn list_archive(blob: &Blob) -> Result<Listing> {
    let directory = super::zip::Directory::read(blob)?;
    match directory.pytorch_folder() {
        #[cfg(feature = "pytorch")]
        Some(folder) => super::pytorch::list_archive(&directory, folder),
        #[cfg(feature = "npz")]
        None => super::numpy::list_archive(&directory),
        #[allow(unreachable_patterns, reason = "with both features, nothing is left")]
        folder => Err(if folder.is_some() { Format::PyTorch } else { Format::Npz }.not_enabled()),
    }
}

/// Only parsing tells a TensorProto. Its name and its start decide what a failure is called.
fn list_unmarked(blob: &Blob, head: &[u8]) -> Result<Listing> {
    let is_named_so = Format::from_extension(&*blob.name).is_ok_and(|it| it == Format::TensorProto);
    // Two bytes are a message, a dtype alone, but more likely what is left of another file.
    let is_too_short = !is_named_so && head.len() <= 2;
    let is_too_large_to_fetch = blob.remote.is_some() && blob.len >= 2 * GIB;
    if is_too_short || is_too_large_to_fetch {
        return Err(sniff::explain_unmarked(head));
    }
    #[cfg(feature = "tensorproto")]
    let listing = super::tensor_proto::list(&blob.whole()?);
    #[cfg(not(feature = "tensorproto"))]
    let listing = Err(Format::TensorProto.not_enabled());
    // A dtype and a shape, or ONNX's version and one of the fields up to its graph.
    let starts_as_one = matches!(head, [0x08, _, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a, ..]);
    let could_be_one = !sniff::is_text(head) && !head.starts_with(&[0]);
    listing.map_err(|error| match error.kind() {
        ErrorKind::Io => error,
        _ if starts_as_one || (is_named_so && could_be_one) => error,
        _ => sniff::explain_unmarked(head),
    })
}
