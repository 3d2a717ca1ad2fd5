//! Saves a sharded set over whatever was saved under its name before.
//!
//! A set has many files, and its new shards may have the names of the old ones. So the new shards get
//! temporary names first, and an interim index that lists those replaces the old index in one step.
//! Then each is linked to its lasting name, and a second index lists these. At every moment, the
//! index on the disk leads to one whole set. Only on a file system without hard links do the shards
//! have to be renamed, and the interim index is refused meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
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
    let stem = name.rsplit_once('.').filter(|(_, it)| it.eq_ignore_ascii_case(EXTENSION));
    let stem = stem.map_or(name, |(stem, _)| stem);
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
    let old = earlier_files(folder, &index, name, &names)?;
    let mut permissions = None;
    for target in names.iter().map(|name| folder.join(name)).chain([index.clone(), path.clone()]) {
        let own = atomic::permissions_of(&target);
        permissions = own.map_err(|it| io_failed(it).context(target.display()))?.or(permissions);
    }

    let mut files = Vec::new();
    for (shard, name) in shards.into_iter().zip(&names) {
        let file = AtomicFile::create_part(&folder.join(name), path, permissions.clone());
        let mut file = file.map_err(io_failed)?;
        safetensors::write(shard, metadata, pump, &mut file).await?;
        files.push(file.finish().map_err(io_failed)?);
    }
    let commit =
        Commit { path, folder, index: &index, names, shard_of, total_size, old, permissions };
    commit.run(files).map(|()| atomic::sweep(path)).map_err(io_failed)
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

/// What is to go once the `new` files are in place: the `single` file, and the safetensors files in the
/// folder that this index lists and no other does.
fn earlier_files(
    folder: &Path,
    index: &Path,
    single: &str,
    new: &[String],
) -> Result<BTreeSet<String>> {
    let listed = Index::open(index).map(|old| {
        let own = old.shards().filter(|shard| old.takes_all_of(folder, shard));
        own.chain(old.pending.clone()).collect()
    });
    let mut old: BTreeSet<String> = listed.unwrap_or_default();
    old.retain(|name| !name.contains(['/', '\\']) && name.ends_with(EXTENSION));
    old.insert(single.into());
    let replaced: BTreeSet<_> = new.iter().map(|name| &**name).chain([single]).collect();
    for other in sets_in(folder)?.iter().filter(|set| Some(&*set.file) != index.file_name()) {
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

struct Commit<'a> {
    path: &'a Path,
    folder: &'a Path,
    index: &'a Path,
    /// The lasting names of the new files.
    names: Vec<String>,
    shard_of: BTreeMap<String, usize>,
    total_size: u64,
    /// The files of the earlier set that none of the new ones replaces.
    old: BTreeSet<String>,
    permissions: Option<Permissions>,
}

impl Commit<'_> {
    fn run(&self, mut files: Vec<Finished>) -> io::Result<()> {
        let is_single = files.len() == 1;
        if is_single && !self.index.exists() {
            return files.remove(0).commit();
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
        remove(self.path)?;
        for (part, name) in parts.iter().zip(&self.names) {
            atomic::link_or_rename(part, &self.folder.join(name), self.path)?;
        }
        self.old.iter().try_for_each(|name| remove(&self.folder.join(name)))?;
        atomic::sync_folder(self.folder);
        match is_single {
            true => remove(self.index),
            false => self.write_index(&self.names, json!({"total_size": self.total_size})),
        }
    }

    fn write_index(&self, names: &[String], metadata: serde_json::Value) -> io::Result<()> {
        let shards = self.shard_of.iter().map(|(tensor, &number)| (tensor, &names[number]));
        let index = json!({"metadata": metadata, "weight_map": shards.collect::<BTreeMap<_, _>>()});
        let mut file = AtomicFile::create_part(self.index, self.path, self.permissions.clone())?;
        writeln!(file, "{index:#}")?;
        file.finish()?.commit()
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
