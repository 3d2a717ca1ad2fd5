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

use super::names::index_beside;
use super::shards::{Shards, earlier_files, index_json};
use crate::Result;
use crate::formats::atomic::{self, AtomicFile, Finished};
use crate::formats::location::Location;
use crate::formats::outgoing::{Outgoing, Pump};
use crate::formats::{io_failed, safetensors};

pub async fn save(
    path: &Path,
    tensors: Vec<Outgoing<'_>>,
    max_size: u64,
    metadata: &BTreeMap<String, String>,
    pump: &mut Pump<'_>,
) -> Result<()> {
    let path = &std::path::absolute(path).map_err(io_failed)?;
    let Shards { name, index, names, tensors: shards, shard_of, total_size } =
        Shards::of(path, tensors, max_size, metadata)?;
    let folder = path.parent().expect("it is absolute, and has a name");
    fs::create_dir_all(folder).map_err(io_failed)?;
    let old = earlier_files(&Location::local(folder), &index, &name, &names)?;
    let index = folder.join(index);
    let mut permissions = None;
    for target in names.iter().map(|name| folder.join(name)).chain([index.clone(), path.clone()]) {
        let own = atomic::permissions_of(&target);
        permissions = own.map_err(|it| io_failed(it).context(target.display()))?.or(permissions);
    }

    let mut files = Vec::new();
    for (shard, name) in shards.into_iter().zip(&names) {
        let file =
            AtomicFile::create_part(&folder.join(name), path, files.len(), permissions.clone());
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
    if let Some(index) = index_beside(&Location::local(path)) {
        log::warn!("{} is saved beside the older set of {}", path.display(), index.path.display());
    }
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
        let mut file = AtomicFile::create_part(self.index, self.path, 0, self.permissions.clone())?;
        file.write_all(index_json(&self.shard_of, names, metadata).as_bytes())?;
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
