//! Saves a sharded set to an object store, over whatever was saved under its name before.
//!
//! A store has no links and no renaming. So the shards get names that no object has, the index
//! replaces the old one in one step, and the old shards go last.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use serde_json::json;

use super::shards::{Shards, earlier_files, index_json};
use crate::Result;
use crate::formats::location::{Location, Volume};
use crate::formats::network::{Pipe, Upload};
use crate::formats::outgoing::{Outgoing, Pump};
use crate::formats::{Format, Listing, io_failed, safetensors};

pub async fn upload(
    upload: &Upload,
    tensors: Vec<Outgoing<'_>>,
    max_size: u64,
    metadata: &BTreeMap<String, String>,
    pump: &mut Pump<'_>,
) -> Result<()> {
    let Shards { name, index, mut names, tensors, shard_of, total_size } =
        Shards::of(&upload.path, tensors, max_size, metadata)?;
    let store = upload.store.clone();
    let folder = Location::on(store.clone(), upload.path.clone()).parent();
    let path_of = |name: &str| folder.path.join(name);
    let is_single = names.len() == 1;
    let survey = {
        let (folder, index, name, usual) =
            (folder.clone(), index.clone(), name.clone(), names.clone());
        move || {
            let mut old = earlier_files(&folder, &index, &name, &[])?;
            old.retain(|name| folder.join(name).exists());
            let has_index = folder.join(&index).exists();
            let are_taken = folder.lacks(&usual).len() < usual.len();
            store.conclude(&mut Listing::new(Format::Safetensors))?;
            Ok((old, has_index, are_taken))
        }
    };
    let (old, has_index, are_taken): (BTreeSet<_>, _, _) = upload.unblocked(survey).await?;
    if !is_single && (has_index || are_taken) {
        let stem = names[0].rsplitn(4, '-').last().unwrap_or_default().to_owned();
        // A generator that the program can seed, or that a fork copies, would repeat the old names.
        let tag = RandomState::new().hash_one((SystemTime::now(), &old)) as u32;
        let tagged = format!("{stem}-{tag:08x}");
        names.iter_mut().for_each(|name| *name = name.replacen(&stem, &tagged, 1));
    }

    for (count, (shard, name)) in tensors.into_iter().zip(&names).enumerate() {
        let pump = &mut *pump;
        let write =
            |mut sink| async move { safetensors::write(shard, metadata, pump, &mut sink).await };
        if let Err(error) = upload.put(&path_of(name), write).await {
            // The last may be there too, if only the answer was lost.
            for name in names[..=count].iter().filter(|_| !is_single) {
                // If the store is gone, each would take all of its retries.
                if remove(upload, &path_of(name))
                    .await
                    .inspect_err(|it| log::warn!("{it}"))
                    .is_err()
                {
                    break;
                }
            }
            return Err(error);
        }
    }
    if !is_single {
        let json = index_json(&shard_of, &names, json!({"total_size": total_size}));
        let write =
            |mut sink: Pipe| async move { sink.write_all(json.as_bytes()).map_err(io_failed) };
        upload.put(&path_of(&index), write).await?;
    }
    // What a library might prefer to the new files goes first.
    let rival = if is_single { has_index.then_some(&index) } else { old.get(&name) };
    for name in rival.into_iter().chain(old.iter().filter(|it| **it != name && !names.contains(it)))
    {
        remove(upload, &path_of(name))
            .await
            .map_err(|it| it.context("the new files are in place"))?;
    }
    Ok(())
}

async fn remove(upload: &Upload, path: &Path) -> Result<()> {
    let removed = upload.store.remove(path).await;
    removed.map_err(|error| error.context(format_args!("{} could not be removed", path.display())))
}
