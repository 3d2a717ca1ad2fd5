//! A sharded set, whose `.index.json` says which file has each tensor.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use serde::Deserialize;

use super::survey::{Form, sets_in};
use super::{ShardName, Texts, missing_shard, some_of};
use crate::backend::BoxFuture;
use crate::formats::blob::Blob;
use crate::formats::location::Location;
use crate::formats::sniff::{self, MAX_SAFETENSORS_HEADER};
use crate::formats::{
    CUT_OFF, Entry, Format, Listing, RangeReader, Skipped, invalid, malformed, opening, remote,
};
use crate::{Error, ErrorKind, Result};

const MAX_INDEX: u64 = MAX_SAFETENSORS_HEADER;
/// How much of a document that is no index its error shows.
const EXCERPT: usize = 80;
const SHARDS_AT_ONCE: usize = 16;

#[derive(Deserialize)]
#[serde(expecting = "an object with a weight_map")]
struct Document {
    weight_map: Option<Texts>,
    #[serde(default)]
    metadata: serde_json::Value,
}

pub struct Index {
    shard_of: BTreeMap<String, String>,
    shards: BTreeSet<String>,
    /// The other files of a save that was cut short.
    pub pending: Vec<String>,
}

/// `path` is where `blob` is.
pub fn list_index(blob: &Blob, path: Option<&Location>) -> Result<Listing> {
    let index = Index::parse(&read_json(blob)?)?;
    let path = path.ok_or_else(|| {
        invalid("it is the index of a sharded set, which `Checkpoint::from_index` opens")
    })?;
    let listing = index.list_files(&path.parent());
    // A save replaces the index before any shard, so if it is still there, they are all its own.
    if !blob.is_in_place() {
        return Err(Error::new(ErrorKind::Io, "the set was replaced while it was being opened"));
    }
    listing
}

impl Index {
    pub fn open(file: &Location) -> Result<Self> {
        Self::parse(&read_json(&file.open()?)?)
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        check_size(json.len() as u64)?;
        // It may be a Git LFS pointer or an error page, as any other download.
        sniff::identify(&json[..json.len().min(sniff::HEAD as usize)])?;
        let document: Document =
            serde_json::from_slice(sniff::without_bom(json)).map_err(|error| {
                let cause = if error.is_eof() { CUT_OFF } else { "not a valid index of shards" };
                malformed(format_args!("{cause}: {error}"))
            })?;
        let Texts(shard_of) = document.weight_map.ok_or_else(|| {
            let start = String::from_utf8_lossy(&json[..json.len().min(EXCERPT)]);
            malformed(format_args!(
                "not a tensor file: it is JSON with no weight_map, which begins {start:?}"
            ))
        })?;
        let shards: BTreeSet<_> = shard_of.values().cloned().collect();
        if let Some(shard) = shards.iter().find(|shard| !is_plain_relative(shard)) {
            return Err(malformed(format_args!(
                "the shard {shard:?} is refused: it must be a relative path without `..`"
            )));
        }
        let pending = Vec::deserialize(&document.metadata["pending"]).unwrap_or_default();
        Ok(Self { shard_of, shards, pending })
    }

    pub fn shards(&self) -> impl Iterator<Item = String> {
        self.shards.iter().map(|name| name.trim_start_matches("./").into())
    }

    /// Whether a shard holds nothing but what this takes from it, or is numbered as only shards are.
    #[cfg_attr(target_family = "wasm", allow(dead_code, reason = "only a save asks"))]
    pub fn takes_all_of(&self, folder: &Location, shard: &str) -> bool {
        let is_taken = |entry: &Entry| self.shard_of.get(&entry.name).is_some_and(|it| it == shard);
        let listing = || folder.join(shard).open().and_then(|blob| opening::list_shard(&blob));
        ShardName::parse(shard).is_some()
            || listing().is_ok_and(|it| it.entries.iter().all(is_taken))
    }

    fn list_files(&self, folder: &Location) -> Result<Listing> {
        let shards: Vec<_> = self.shards.iter().cloned().collect();
        if let missing @ [first, ..] = &folder.lacks(&shards)[..] {
            return Err(self.explain_missing(folder, first, missing.len()));
        }
        let list = |file: Location| opening::list_shard(&file.open_shard()?);
        let listings = folder.each(&shards, |shard, file| list(file).map_err(in_shard(shard)));
        Ok(self.join(listings.into_iter().collect::<Result<_>>()?))
    }

    fn explain_missing(&self, folder: &Location, first: &str, missing: usize) -> Error {
        let all = self.shards.len();
        if !self.pending.is_empty() {
            return malformed(format_args!(
                "a save of this set has not finished, and its shard {first:?} is missing"
            ));
        }
        let mut whole = sets_in(folder).unwrap_or_default();
        whole.retain(|set| {
            let is_whole = match set.form {
                Form::Shards { found, count } => found == count,
                Form::File => missing == all,
                Form::Index { .. } => false,
            };
            is_whole && Path::new(&set.file).extension() == Path::new(first).extension()
        });
        if whole.is_empty() {
            return missing_shard(first, missing, all);
        }
        malformed(format_args!(
            "the index is likely stale: {missing} of its {all} shards are missing, such as {first:?}, and it does not list what is there: {}",
            some_of(whole)
        ))
    }

    pub async fn list_remote<R: RangeReader>(
        self,
        mut reader_for: impl FnMut(&str) -> R,
    ) -> Result<Listing> {
        let mut listings: Vec<BoxFuture<'_, _>> = Vec::new();
        for shard in &self.shards {
            let listing = remote::list(shard, reader_for(shard), opening::list_shard);
            listings.push(Box::pin(async { listing.await.map_err(in_shard(shard)) }));
        }
        Ok(self.join(remote::concurrently(listings, SHARDS_AT_ONCE).await?))
    }

    /// `listings` are those of the shards, in order.
    fn join(&self, listings: Vec<Listing>) -> Listing {
        let mut joined = Listing::new(listings.first().map_or(Format::Safetensors, |it| it.format));
        let mut unreadable = Vec::new();
        let mut disputed = BTreeSet::new();
        for (shard, listing) in self.shards.iter().zip(listings) {
            for entry in listing.entries {
                match self.shard_of.get(&entry.name) {
                    Some(chosen) if chosen == shard => joined.entries.push(entry),
                    Some(chosen) => joined.skip(
                        entry.name,
                        format!("it is also in {shard:?}, and the index takes that of {chosen:?}"),
                    ),
                    None => {
                        joined.skip(entry.name, format!("it is in {shard:?}, but not in the index"))
                    }
                }
            }
            unreadable.extend(listing.skipped);
            for (key, value) in listing.metadata {
                if *joined.metadata.entry(key.clone()).or_insert_with(|| value.clone()) != value {
                    disputed.insert(key);
                }
            }
        }
        for key in disputed {
            joined.metadata.remove(&key);
            joined.skip(format!("__metadata__.{key}"), "the shards give it different values");
        }
        let entries = joined.entries.iter().map(|entry| &entry.name);
        let found: HashSet<_> = entries.chain(unreadable.iter().map(|it| &it.name)).collect();
        for (name, shard) in self.shard_of.iter().filter(|(name, _)| !found.contains(name)) {
            let reason = format!(
                "the index puts tensor {name:?} in {shard:?}, which lacks it: they are likely of different versions"
            );
            joined.missing.push(Skipped { name: name.clone(), reason });
        }
        if let Some(first) = joined.missing.first() {
            let count = joined.missing.len();
            joined.warnings.push(format!("{} (missing tensors: {count})", first.reason));
        }
        joined.skipped.extend(unreadable);
        joined
    }
}

fn in_shard(shard: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("shard {shard:?}"))
}

pub(super) fn read_json(blob: &Blob) -> Result<Vec<u8>> {
    check_size(blob.len)?;
    blob.read(0..blob.len)
}

fn check_size(size: u64) -> Result<()> {
    if size <= MAX_INDEX {
        return Ok(());
    }
    Err(malformed(format_args!("it is JSON of {size} bytes, and an index's limit is {MAX_INDEX}")))
}

/// The same on every system, and as a part of a URL: so no drive, no scheme, and either slash.
pub fn is_plain_relative(path: &str) -> bool {
    let goes_up = |part: &str| part.to_ascii_lowercase().replace("%2e", ".").trim() == "..";
    !path.trim().is_empty()
        && !path.trim_start().starts_with(['/', '\\'])
        && !path.contains(|c: char| c == ':' || c.is_control())
        && !path.split(['/', '\\']).any(goes_up)
}
