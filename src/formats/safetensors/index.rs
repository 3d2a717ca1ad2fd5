//! A sharded set, whose `.index.json` says which file has each tensor.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use serde::Deserialize;

use super::json::Texts;
use super::{METADATA_KEY, list, list_remote};
use crate::formats::blob::Blob;
use crate::formats::remote::Remote;
use crate::formats::sniff::{self, MAX_SAFETENSORS_HEADER};
use crate::formats::{CUT_OFF, Format, Listing, RangeReader, invalid, malformed};
use crate::{Error, ErrorKind, Result};

const MAX_INDEX: u64 = MAX_SAFETENSORS_HEADER;
/// How much of a document that is no index its error shows.
const EXCERPT: usize = 80;

#[derive(Deserialize)]
#[serde(expecting = "an object with a weight_map")]
struct Document {
    weight_map: Option<Texts>,
}

pub struct Index {
    shard_of: BTreeMap<String, String>,
    shards: BTreeSet<String>,
}

impl Index {
    pub fn read(blob: &Blob) -> Result<Self> {
        check_size(blob.len)?;
        Self::parse(&blob.read(0..blob.len)?)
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
        Ok(Self { shard_of, shards })
    }

    pub fn list_files(&self, folder: Option<&Path>) -> Result<Listing> {
        let folder = folder.ok_or_else(|| {
            invalid("it is the index of a sharded set, which `Checkpoint::from_index` opens")
        })?;
        let is_missing = |shard: &&String| matches!(folder.join(shard).try_exists(), Ok(false));
        if let missing @ [first, ..] =
            &self.shards.iter().filter(is_missing).collect::<Vec<_>>()[..]
        {
            let missing = missing.len();
            let all = self.shards.len();
            let message = format!(
                "the shard {first:?} is missing, likely after an unfinished download (missing shards: {missing} of {all})"
            );
            return Err(Error::new(ErrorKind::Io, message));
        }
        let open = |shard| {
            let blob = Blob::open(&folder.join(shard))?;
            list(&blob, &blob.read(0..sniff::HEAD)?)
        };
        let listings = self.shards.iter().map(|shard| open(shard).map_err(in_shard(shard)));
        self.join(listings.collect::<Result<_>>()?)
    }

    pub async fn list_remote<R: RangeReader>(
        self,
        mut reader_for: impl FnMut(&str) -> R,
    ) -> Result<Listing> {
        let mut listings = Vec::new();
        for shard in &self.shards {
            let remote = Remote::open(shard, reader_for(shard)).await.map_err(in_shard(shard))?;
            listings.push(list_remote(remote).await.map_err(in_shard(shard))?);
        }
        self.join(listings)
    }

    /// `listings` are those of the shards, in order.
    fn join(&self, listings: Vec<Listing>) -> Result<Listing> {
        let mut joined = Listing::new(Format::Safetensors);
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
            for (key, value) in listing.metadata {
                if *joined.metadata.entry(key.clone()).or_insert_with(|| value.clone()) != value {
                    disputed.insert(key);
                }
            }
        }
        for key in disputed {
            joined.metadata.remove(&key);
            joined.skip(format!("{METADATA_KEY}.{key}"), "the shards give it different values");
        }
        let found: HashSet<_> = joined.entries.iter().map(|entry| &entry.name).collect();
        if let Some((name, shard)) = self.shard_of.iter().find(|(name, _)| !found.contains(name)) {
            return Err(malformed(format_args!(
                "the index puts tensor {name:?} in {shard:?}, which lacks it: they are likely of different versions"
            )));
        }
        Ok(joined)
    }
}

fn in_shard(shard: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("shard {shard:?}"))
}

pub fn check_size(size: u64) -> Result<()> {
    if size <= MAX_INDEX {
        return Ok(());
    }
    Err(malformed(format_args!("it is JSON of {size} bytes, and an index's limit is {MAX_INDEX}")))
}

/// The same on every system, and as a part of a URL: so no drive, no scheme, and either slash.
fn is_plain_relative(path: &str) -> bool {
    let goes_up = |part: &str| part.to_ascii_lowercase().replace("%2e", ".").trim() == "..";
    !path.trim().is_empty()
        && !path.trim_start().starts_with(['/', '\\'])
        && !path.contains(|c: char| c == ':' || c.is_control())
        && !path.split(['/', '\\']).any(goes_up)
}
