//! Finds the weights in a model's folder.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use crate::Result;
use crate::formats::{io_failed, malformed, unsupported};

const INDEX: &str = ".index.json";
/// Weights in other formats, which lie beside safetensors in many models, and may have an index too.
const FOREIGN: &[(&str, &str)] = &[
    (".bin", "a PyTorch pickle"),
    (".pt", "a PyTorch pickle"),
    (".pth", "a PyTorch pickle"),
    (".gguf", "a GGUF file"),
    (".h5", "an HDF5 file"),
    (".msgpack", "a Flax checkpoint"),
];
/// How many candidates an error names.
const SHOWN: usize = 4;

/// The name of the folder's one index, or else of its one safetensors file.
pub fn model_in(folder: &Path) -> Result<OsString> {
    let names = fs::read_dir(folder).and_then(|list| list.map(|it| Ok(it?.file_name())).collect());
    let mut names: Vec<OsString> = names.map_err(io_failed)?;
    // macOS leaves `._model.safetensors` beside a file on other file systems.
    names.retain(|name| !lower(name).starts_with('.'));
    names.sort();
    let having = |wanted: fn(&str) -> bool| -> Vec<_> {
        names.iter().filter(|name| wanted(&lower(name))).collect()
    };
    let indexes = having(is_index);
    let files = having(|name| name.ends_with(".safetensors"));
    match (&indexes[..], &files[..]) {
        ([index], _) => Ok((*index).clone()),
        ([], [first, ..]) if files.iter().all(|name| is_one_of_many(&lower(name))) => {
            Err(malformed(format_args!(
                "the folder has shards such as {first:?}, but their {INDEX} is missing"
            )))
        }
        ([], [file]) => Ok((*file).clone()),
        ([], []) => Err(match names.iter().find_map(|name| Some((name, foreign(&lower(name))?))) {
            Some((name, what)) => unsupported(format_args!(
                "the folder has no safetensors file, and {name:?} is likely {what}, which is not supported"
            )),
            None => malformed(format_args!("the folder has no safetensors file and no {INDEX}")),
        }),
        ([], several) | (several, _) => Err(malformed(format_args!(
            "the folder is ambiguous: name one of its {} models, such as {:?}",
            several.len(),
            &several[..several.len().min(SHOWN)]
        ))),
    }
}

fn lower(name: &OsString) -> String {
    name.to_string_lossy().to_lowercase()
}

fn foreign(name: &str) -> Option<&'static str> {
    FOREIGN.iter().find(|(extension, _)| name.ends_with(extension)).map(|(_, what)| *what)
}

/// A variant's index is named as `model.safetensors.index.fp16.json` is.
fn is_index(name: &str) -> bool {
    name.strip_suffix(INDEX).is_some_and(|indexed| foreign(indexed).is_none())
        || (name.contains(".safetensors.index.") && name.ends_with(".json"))
}

/// As `model-00001-of-00003.safetensors` is.
fn is_one_of_many(name: &str) -> bool {
    let count = name.rsplit_once("-of-").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
    count.is_some_and(|count: u32| count > 1)
}
