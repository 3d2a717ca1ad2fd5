//! Chooses the weights in a model's folder, as the library that wrote it would.

use std::collections::HashSet;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::index::{is_plain_relative, read_json};
use super::names::{INDEX, Kind, ShardName, indexed_by};
use super::some_of;
use super::survey::{Form, Set, sets_in};
use crate::Result;
use crate::formats::location::Location;
use crate::formats::opening::list_file;
use crate::formats::{Listing, malformed, sniff, unsupported};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Library {
    Transformers,
    Diffusers,
    Peft,
}

/// The stem and the extension that each library looks for, and whether as an index, in its order.
const CONVENTIONS: &[(Library, &str, &str, bool)] = &[
    (Library::Transformers, "model", ".safetensors", false),
    (Library::Transformers, "model", ".safetensors", true),
    (Library::Transformers, "pytorch_model", ".bin", false),
    (Library::Transformers, "pytorch_model", ".bin", true),
    (Library::Diffusers, "diffusion_pytorch_model", ".safetensors", true),
    (Library::Diffusers, "diffusion_pytorch_model", ".safetensors", false),
    (Library::Diffusers, "diffusion_pytorch_model", ".bin", false),
    (Library::Diffusers, "diffusion_pytorch_model", ".bin", true),
    (Library::Peft, "adapter_model", ".safetensors", false),
    (Library::Peft, "adapter_model", ".bin", false),
];

/// The files that those libraries look for.
#[allow(dead_code, reason = "only a store is asked for them")]
pub fn conventional_names() -> Vec<String> {
    let name = |&(_, stem, extension, is_index): &(_, &str, &str, bool)| {
        [stem, extension, if is_index { INDEX } else { "" }].concat()
    };
    CONVENTIONS.iter().map(name).collect()
}

/// Sets of an earlier tier are taken before any of a later one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    /// What the library that wrote the configuration looks for.
    Configured,
    Conventional,
    /// As `model.fp16.safetensors` is.
    Variant,
    /// An index of another name, and the one file that has replaced its set.
    Indexed,
    Adapter,
    Safetensors,
    /// Without a configuration, no library would prefer it to safetensors.
    ConventionalPickle,
    Other,
    /// A pickle that cannot open, as when only the safetensors files were downloaded.
    Absent,
    Foreign,
}

/// Within a tier, the order decides among sets of one model. Between models there is a tie.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    tier: Tier,
    model: (Option<Library>, String),
    order: usize,
}

#[derive(Default, Deserialize)]
struct Config {
    transformers_weights: Option<String>,
    model_type: Option<IgnoredAny>,
    transformers_version: Option<IgnoredAny>,
    _diffusers_version: Option<IgnoredAny>,
}

impl Config {
    /// Any program may have written it, so one that cannot be read says nothing.
    fn of(folder: &Location) -> Self {
        let json = folder.join("config.json").open().and_then(|blob| read_json(&blob));
        let text = String::from_utf8_lossy(sniff::without_bom(json.as_deref().unwrap_or_default()));
        // Python writes these numbers, which JSON does not have.
        serde_json::from_str(&text.replace("Infinity", "0").replace("NaN", "0")).unwrap_or_default()
    }

    fn library(&self) -> Option<Library> {
        let transformers = self.model_type.or(self.transformers_version);
        self._diffusers_version
            .map(|_| Library::Diffusers)
            .or(transformers.map(|_| Library::Transformers))
    }
}

pub fn list_folder(folder: &Location) -> Result<Listing> {
    let sets = sets_in(folder)?;
    let config = Config::of(folder);
    let is_pipeline = folder.join("model_index.json").exists() && config.library().is_none();
    let peft = folder.join("adapter_config.json").exists().then_some(Library::Peft);
    let parts = if is_pipeline || sets.is_empty() { subfolders(folder) } else { Vec::new() };
    let file = match &config.transformers_weights {
        Some(file) if is_plain_relative(file) => file.as_ref(),
        Some(file) => {
            return Err(malformed(format_args!(
                "config.json's transformers_weights, {file:?}, is refused: it must be a relative path without `..`"
            )));
        }
        None if !parts.is_empty() && sets.len() != 1 => {
            return Err(malformed(format_args!(
                "the folder holds its models in other folders, as a pipeline does: name one of {}",
                some_of(parts.into_iter().chain(sets.iter().map(Set::to_string)))
            )));
        }
        None => choose(folder, &sets, config.library().or(peft))?.file.as_os_str(),
    };
    let mut listing = list_file(&folder.join(file)).map_err(|it| it.context(file.display()))?;
    let others: Vec<_> =
        sets.iter().filter(|set| set.file != file).map(Set::to_string).chain(parts).collect();
    if !others.is_empty() {
        let others = some_of(others);
        listing
            .warnings
            .push(format!("{file:?} is opened, and not the weights beside it: {others}"));
    }
    Ok(listing)
}

fn choose<'a>(folder: &Location, sets: &'a [Set], library: Option<Library>) -> Result<&'a Set> {
    let indexed = sets.iter().filter_map(|set| indexed_by(set.file.to_str()?)).collect();
    let mut ranked: Vec<_> = sets.iter().map(|set| (rank(set, library, &indexed), set)).collect();
    for (rank, set) in &mut ranked {
        if set.kind == Kind::PyTorch && !can_open(folder, set) {
            rank.tier = Tier::Absent;
        }
    }
    ranked.sort_by(|a, b| a.0.cmp(&b.0));
    // A save that replaced shards with one file has often left their index behind.
    let is_left_over = |set: &Set| {
        !set.listed().is_empty() && !set.listed().iter().any(|shard| folder.join(shard).exists())
    };
    if let [(first, index), (second, file), ..] = &ranked[..]
        && (first.model == second.model
            && is_left_over(index)
            && matches!(file.form, Form::File)
            && file.kind == index.kind)
    {
        ranked.remove(0);
    }
    let best = ranked.first().map(|(rank, _)| rank.tier);
    ranked.retain(|(rank, _)| Some(rank.tier) == best);
    ranked.dedup_by(|a, b| a.0.model == b.0.model && a.0.order != b.0.order);
    match &ranked[..] {
        [] => Err(malformed(format_args!(
            "the folder has no safetensors file, no PyTorch or GGUF file, and no {INDEX}"
        ))),
        [(Rank { tier: Tier::Foreign, .. }, set), ..] => Err(unsupported(format_args!(
            "the folder has no safetensors file, and the format of {set} is not supported"
        ))),
        [(_, set @ Set { form: Form::Shards { .. }, kind, .. })] if *kind != Kind::Gguf => {
            Err(malformed(format_args!(
                "the folder has shards such as {set}, but their {INDEX} is missing"
            )))
        }
        [(_, set)] => Ok(set),
        several => Err(malformed(format_args!(
            "the folder is ambiguous: name one of its {} models, {}",
            several.len(),
            some_of(several.iter().map(|(_, set)| set))
        ))),
    }
}

/// `indexed` has the names that the folder's indexes stand for.
fn rank(set: &Set, configured: Option<Library>, indexed: &HashSet<String>) -> Rank {
    let name = set.file.to_string_lossy().to_lowercase();
    let name = indexed_by(&name).unwrap_or(name);
    let convention =
        |(order, &(library, stem, extension, is_index)): (_, &(_, &str, &str, bool))| {
            let variant = name.strip_prefix(stem)?.strip_suffix(extension)?;
            let is_named_so = variant.is_empty() || variant.starts_with('.');
            let has_form = is_index == set.is_index() && !matches!(set.form, Form::Shards { .. });
            (is_named_so && has_form).then_some((order, library, variant))
        };
    let Some((order, library, variant)) = CONVENTIONS.iter().enumerate().find_map(convention)
    else {
        let (name, order) = match (&set.form, ShardName::parse(&name)) {
            (Form::Shards { .. }, Some(it)) => (format!("{}.{}", it.stem, it.extension), 2),
            _ => (name.clone(), usize::from(set.is_index())),
        };
        let tier = match set.kind {
            Kind::Safetensors if order < 2 && indexed.contains(&name) => Tier::Indexed,
            Kind::Safetensors => Tier::Safetensors,
            Kind::PyTorch | Kind::Gguf => Tier::Other,
            Kind::Foreign => Tier::Foreign,
        };
        return Rank { tier, model: (None, name), order };
    };
    let tier = match variant {
        "" if Some(library) == configured => Tier::Configured,
        _ if set.kind == Kind::PyTorch => Tier::ConventionalPickle,
        _ if library == Library::Peft => Tier::Adapter,
        "" => Tier::Conventional,
        _ => Tier::Variant,
    };
    Rank { tier, model: (Some(library), variant.into()), order }
}

/// Whether PyTorch's files can be read, and this set has one, rather than none or a Git LFS pointer.
fn can_open(folder: &Location, set: &Set) -> bool {
    let is_there = |file: &Path| {
        let file = folder.join(file);
        let head = || file.open().and_then(|blob| blob.read(0..sniff::HEAD));
        // Opening a file of the hub would download all of it.
        if file.is_local() {
            head().and_then(|it| sniff::identify(&it)).is_ok()
        } else {
            file.exists()
        }
    };
    let mut files = set.listed().iter().map(Path::new);
    cfg!(feature = "pytorch")
        && if set.is_index() { files.any(is_there) } else { is_there(set.file.as_ref()) }
}

/// Those that hold weights, as a pipeline's do.
fn subfolders(folder: &Location) -> Vec<String> {
    let mut names = folder.names().unwrap_or_default();
    names.retain(|name| folder.join(name).is_dir());
    names.retain(|name| sets_in(&folder.join(name)).is_ok_and(|sets| !sets.is_empty()));
    names.iter().map(|name| format!("{:?}", format!("{}/", name.display()))).collect()
}
