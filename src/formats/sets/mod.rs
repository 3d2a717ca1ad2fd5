//! Models of several files: indexes, shards, and the folders that hold them.

mod folder;
mod index;
mod names;
#[cfg(all(feature = "safetensors", not(target_family = "wasm")))]
mod shards;
mod survey;
mod texts;
#[cfg(all(feature = "safetensors", feature = "object-store", not(target_family = "wasm")))]
mod upload;
#[cfg(all(feature = "safetensors", not(target_family = "wasm")))]
mod write;

pub(super) use folder::list_folder;
pub(super) use index::{Index, list_index};
pub(super) use names::{ShardName, index_in_place_of};
pub(super) use texts::Texts;
#[cfg(all(feature = "safetensors", feature = "object-store", not(target_family = "wasm")))]
pub(super) use upload::upload;
#[cfg(all(feature = "safetensors", not(target_family = "wasm")))]
pub(super) use write::{save, warn_of_index_beside};
#[allow(unused_imports, reason = "a build may have no network")]
pub(super) use {folder::conventional_names, index::is_plain_relative};

use crate::{Error, ErrorKind};

pub(super) fn missing_shard(first: &str, missing: usize, all: usize) -> Error {
    let message = format!(
        "the shard {first:?} is missing, likely after an unfinished download (missing shards: {missing} of {all})"
    );
    Error::new(ErrorKind::Io, message)
}

/// The first few of these, for a message.
fn some_of(all: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 12;
    let mut all = all.into_iter();
    let shown: Vec<_> = all.by_ref().take(SHOWN).map(|it| it.to_string()).collect();
    match all.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
