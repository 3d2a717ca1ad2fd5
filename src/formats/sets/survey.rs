//! The sets of weights that a folder holds.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fmt;

use super::Index;
use super::names::{Kind, ShardName, indexed_by, kind_of};
use crate::Result;
use crate::formats::location::Location;

pub(super) struct Set {
    /// Its one file, its index, or else its first shard.
    pub file: OsString,
    pub kind: Kind,
    pub form: Form,
}

pub(super) enum Form {
    File,
    /// The shards are those that it lists, if it can be read.
    Index {
        shards: Vec<String>,
    },
    /// Numbered files that no index lists.
    Shards {
        found: u32,
        count: u32,
    },
}

pub(super) fn sets_in(folder: &Location) -> Result<Vec<Set>> {
    let mut sets = Vec::new();
    let mut files = Vec::new();
    for file in folder.names()? {
        let name = file.to_string_lossy().into_owned();
        let Some(kind) = kind_of(&name).filter(|_| !folder.join(&file).is_dir()) else { continue };
        if indexed_by(&name).is_some() {
            let shards = Index::open(&folder.join(&file)).map(|index| index.shards().collect());
            sets.push(Set { file, kind, form: Form::Index { shards: shards.unwrap_or_default() } });
        } else {
            files.push((name, Set { file, kind, form: Form::File }));
        }
    }
    // transformers opens this file alone, though an index may make it one shard of several.
    let is_shard =
        |name: &&String, set: &Set| *name != "model.safetensors" || set.listed().len() == 1;
    let listed =
        sets.iter().flat_map(|set| set.listed().iter().filter(move |it| is_shard(it, set)));
    let listed: HashSet<_> = listed.cloned().collect();
    let (names, files): (Vec<_>, Vec<_>) = files.into_iter().unzip();
    let mut numbered = BTreeMap::new();
    for (name, mut set) in names.iter().zip(files) {
        match ShardName::parse(name).filter(|shard| shard.count > 1) {
            _ if listed.contains(name) => {}
            Some(shard) => {
                set.form = Form::Shards { found: 0, count: shard.count };
                if let Form::Shards { found, .. } = &mut numbered.entry(shard).or_insert(set).form {
                    *found += 1;
                }
            }
            None => sets.push(set),
        }
    }
    sets.extend(numbered.into_values());
    sets.sort_by(|a, b| a.file.cmp(&b.file));
    Ok(sets)
}

impl Set {
    pub fn listed(&self) -> &[String] {
        if let Form::Index { shards } = &self.form { shards } else { &[] }
    }

    pub fn is_index(&self) -> bool {
        matches!(self.form, Form::Index { .. })
    }
}

impl fmt::Display for Set {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.file)?;
        match self.form {
            Form::Shards { found, count } => write!(f, " (a set with {found} of {count} shards)"),
            _ => Ok(()),
        }
    }
}
