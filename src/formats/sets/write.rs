//! Saves a sharded set over whatever was saved under its name before.
//!
//! A set has many files, and its new shards may have the names of the old ones. So the new shards get
//! temporary names first, and an interim index that lists those replaces the old index in one step.
//! Then each is linked to its lasting name, and a second index lists these. At every moment, the
//! index on the disk leads to one whole set. Only on a file system without hard links do the shards
//! have to be renamed, and the interim index is refused meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde_json::json;

use super::Index;
use super::names::{ShardName, index_for};
use super::survey::sets_in;
use crate::Result;
use crate::formats::atomic::{self, AtomicFile, Finished};
use crate::formats::outgoing::{Outgoing, Pump};
use crate::formats::{invalid, io_failed, safetensors};

const EXTENSION: &str = "safetensors";

pub async fn save(
    path: &Path,
    tensors: Vec<Outgoing<'_>>,
    max_size: u64,
    metadata: &BTreeMap<String, String>,
    pump: &mut Pump<'_>,
) -> Result<()> {
    let path = &std::path::absolute(path).map_err(io_failed)?;
    let name = path.file_name().and_then(|name| name.to_str());
    let (Some(name), Some(folder), Some(index)) = (name, path.parent(), index_for(path)) else {
        return Err(invalid("an index can only list shards whose names are Unicode"));
    };
    let total_size = tensors.iter().map(Outgoing::size).sum();
    let shards = split(tensors, max_size);
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let names: Vec<_> = match shards.len() as u32 {
        1 => vec![name.to_owned()],
        count => ShardName { stem, count, extension: EXTENSION, digits: 5 }.all().collect(),
    };
    let mut shard_of = BTreeMap::new();
    for (number, shard) in shards.iter().enumerate() {
        safetensors::header(shard, metadata)?;
        shard_of.extend(shard.iter().map(|tensor| (tensor.name().to_owned(), number)));
    }
    if names.len() > 1 && !super::index::is_plain_relative(&names[0]) {
        return Err(invalid(format_args!("an index cannot list a shard named {:?}", names[0])));
    }
    fs::create_dir_all(folder).map_err(io_failed)?;
    for target in names.iter().map(|name| folder.join(name)).chain([path.clone(), index.clone()]) {
        atomic::permissions_of(&target).map_err(|it| io_failed(it).context(target.display()))?;
    }

    let mut files = Vec::new();
    for (shard, name) in shards.into_iter().zip(&names) {
        let mut file = AtomicFile::create(&folder.join(name)).map_err(io_failed)?;
        safetensors::write(shard, metadata, pump, &mut file).await?;
        files.push(file.finish().map_err(io_failed)?);
    }
    let mut old = earlier_shards(folder, &index)?;
    old.insert(name.to_owned());
    old.retain(|name| !names.contains(name));
    Commit { folder, index: &index, names, shard_of, total_size, old }
        .run(name, files)
        .map_err(io_failed)
}

/// A plain save removes nothing, so it can leave an index that some libraries would prefer.
pub fn warn_of_index_beside(path: &Path) {
    if let Some(index) = index_for(path).filter(|index| index.exists()) {
        log::warn!("{} is saved beside the older set of {}", path.display(), index.display());
    }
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

/// The safetensors files in the folder that this index lists, and no other index does.
fn earlier_shards(folder: &Path, index: &Path) -> Result<BTreeSet<String>> {
    let Ok(old) = Index::open(index) else { return Ok(BTreeSet::new()) };
    let is_shard = |name: &str| name.ends_with(EXTENSION) || name.starts_with(atomic::HIDDEN);
    let is_own = |name: &String| !name.contains(['/', '\\']) && is_shard(name);
    let mut shards: BTreeSet<_> = old.files().filter(is_own).collect();
    for other in sets_in(folder)?.iter().filter(|set| Some(&*set.file) != index.file_name()) {
        for name in other.listed() {
            shards.remove(name);
        }
    }
    Ok(shards)
}

struct Commit<'a> {
    folder: &'a Path,
    index: &'a Path,
    /// The lasting names of the new files.
    names: Vec<String>,
    shard_of: BTreeMap<String, usize>,
    total_size: u64,
    /// The files of the earlier set that none of the new ones replaces.
    old: BTreeSet<String>,
}

impl Commit<'_> {
    fn run(&self, single: &str, mut files: Vec<Finished>) -> io::Result<()> {
        if files.len() == 1 {
            files.remove(0).commit()?;
            remove(self.index)?;
            return self.remove_old();
        }
        let mut parts = files.into_iter().map(Finished::named).collect::<io::Result<Vec<_>>>()?;
        let temporary = parts.iter().filter_map(|part| part.file_name()?.to_str());
        let temporary: Vec<_> = temporary.map(String::from).collect();
        atomic::sync_folder(self.folder);
        // If this is cut short, the next save finds here what else there is to remove.
        let pending: Vec<_> = self.old.iter().chain(&self.names).collect();
        self.write_index(&temporary, json!({"total_size": self.total_size, "pending": pending}))?;
        parts.iter_mut().for_each(|part| part.disable_cleanup(true));

        // transformers would prefer it, and it is the old set for as long as it is there.
        remove(&self.folder.join(single))?;
        for (part, name) in parts.iter().zip(&self.names) {
            atomic::link_or_rename(part, &self.folder.join(name))?;
        }
        self.remove_old()?;
        atomic::sync_folder(self.folder);
        self.write_index(&self.names, json!({"total_size": self.total_size}))?;
        parts.iter().try_for_each(|part| remove(part))
    }

    fn write_index(&self, names: &[String], metadata: serde_json::Value) -> io::Result<()> {
        let shards = self.shard_of.iter().map(|(tensor, &number)| (tensor, &names[number]));
        let index = json!({"metadata": metadata, "weight_map": shards.collect::<BTreeMap<_, _>>()});
        let mut file = AtomicFile::create(self.index)?;
        writeln!(file, "{index:#}")?;
        file.finish()?.commit()
    }

    fn remove_old(&self) -> io::Result<()> {
        self.old.iter().try_for_each(|name| remove(&self.folder.join(name)))
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            let message = format!("the earlier {} could not be removed: {error}", path.display());
            Err(io::Error::new(error.kind(), message))
        }
        _ => Ok(()),
    }
}
