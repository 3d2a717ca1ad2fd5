//! What a save in shards writes and removes, wherever it goes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::json;

use super::Index;
use super::index::is_plain_relative;
use super::names::{ShardName, index_for};
use super::survey::sets_in;
use crate::Result;
use crate::formats::location::Location;
use crate::formats::outgoing::Outgoing;
use crate::formats::{invalid, safetensors};

const EXTENSION: &str = "safetensors";

pub(super) struct Shards<'a> {
    /// The name that the set is saved under, and that of its index.
    pub name: String,
    pub index: String,
    /// The name of each shard, and its tensors.
    pub names: Vec<String>,
    pub tensors: Vec<Vec<Outgoing<'a>>>,
    pub shard_of: BTreeMap<String, usize>,
    pub total_size: u64,
}

impl<'a> Shards<'a> {
    /// It refuses whatever a shard or the index could not hold.
    pub fn of(
        path: &Path,
        tensors: Vec<Outgoing<'a>>,
        max_size: u64,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let name = path.file_name().and_then(|name| name.to_str());
        let name =
            name.ok_or_else(|| invalid("an index can only list shards whose names are Unicode"))?;
        let total_size = tensors.iter().map(Outgoing::size).sum();
        let tensors = split(tensors, max_size);
        let stem = name.rsplit_once('.').filter(|(_, it)| it.eq_ignore_ascii_case(EXTENSION));
        let stem = stem.map_or(name, |(stem, _)| stem);
        let names: Vec<_> = match tensors.len() as u32 {
            1 => vec![name.to_owned()],
            count => ShardName { stem, count, extension: EXTENSION, digits: 5 }.all().collect(),
        };
        let mut shard_of = BTreeMap::new();
        for (number, shard) in tensors.iter().enumerate() {
            safetensors::header(shard, metadata)?;
            shard_of.extend(shard.iter().map(|tensor| (tensor.name().to_owned(), number)));
        }
        if names.len() > 1 && !is_plain_relative(&names[0]) {
            return Err(invalid(format_args!("an index cannot list a shard named {:?}", names[0])));
        }
        Ok(Self { name: name.into(), index: index_for(name), names, tensors, shard_of, total_size })
    }
}

pub(super) fn index_json(
    shard_of: &BTreeMap<String, usize>,
    names: &[String],
    metadata: serde_json::Value,
) -> String {
    let shards = shard_of.iter().map(|(tensor, &number)| (tensor, &names[number]));
    let index = json!({"metadata": metadata, "weight_map": shards.collect::<BTreeMap<_, _>>()});
    format!("{index:#}\n")
}

/// In their order. A tensor that is larger than `max_size` is a shard by itself.
fn split(tensors: Vec<Outgoing<'_>>, max_size: u64) -> Vec<Vec<Outgoing<'_>>> {
    let mut shards = Vec::new();
    let mut shard = Vec::new();
    let mut size = 0;
    for tensor in tensors {
        if size + tensor.size() > max_size && !shard.is_empty() {
            shards.push(std::mem::take(&mut shard));
            size = 0;
        }
        size += tensor.size();
        shard.push(tensor);
    }
    shards.push(shard);
    shards
}

/// What is to go once the `new` files are in place: the `single` file, and the safetensors files in the
/// folder that this index lists and no other does.
pub(super) fn earlier_files(
    folder: &Location,
    index: &str,
    single: &str,
    new: &[String],
) -> Result<BTreeSet<String>> {
    let listed = Index::open(&folder.join(index)).map(|old| {
        let own = old.shards().filter(|shard| old.takes_all_of(folder, shard));
        own.chain(old.pending.clone()).collect()
    });
    let mut old: BTreeSet<String> = listed.unwrap_or_default();
    old.retain(|name| !name.contains(['/', '\\']) && name.ends_with(EXTENSION));
    old.insert(single.into());
    let replaced: BTreeSet<_> = new.iter().map(|name| &**name).chain([single]).collect();
    for other in sets_in(folder)?.iter().filter(|set| set.file != index) {
        for name in other.listed() {
            if replaced.contains(&**name) && folder.join(name).exists() {
                return Err(invalid(format_args!(
                    "it would replace {name:?}, which {other} lists too"
                )));
            }
            old.remove(name);
        }
    }
    new.iter().for_each(|name| _ = old.remove(name));
    Ok(old)
}
