//! How the libraries name the files of a model.

use crate::formats::location::Location;

pub(super) const INDEX: &str = ".index.json";

/// What a file's name says that it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Safetensors,
    PyTorch,
    Gguf,
    /// Weights in a format that is not read.
    Foreign,
}

const EXTENSIONS: &[(&str, Kind)] = &[
    ("safetensors", Kind::Safetensors),
    ("bin", Kind::PyTorch),
    ("pt", Kind::PyTorch),
    ("pth", Kind::PyTorch),
    ("ckpt", Kind::PyTorch),
    ("th", Kind::PyTorch),
    ("gguf", Kind::Gguf),
    ("h5", Kind::Foreign),
    ("msgpack", Kind::Foreign),
    ("onnx", Kind::Foreign),
];

/// What trainers save beside the weights, under PyTorch's extensions.
const TRAINING_STATE: &[&str] =
    &["optimizer", "scheduler", "scaler", "sampler", "rng_state", "training_args"];

/// The kind of weights that a file has, or that an index lists.
pub(super) fn kind_of(name: &str) -> Option<Kind> {
    let name = name.to_lowercase();
    let indexed = indexed_by(&name);
    let file = indexed.as_deref().unwrap_or(&name);
    // PyTorch's own examples save as `model_best.pth.tar`, which is no archive.
    let (stem, extension) = file.trim_end_matches(".tar").rsplit_once('.').unwrap_or_default();
    let unnumbered = stem.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
    match EXTENSIONS.iter().find(|(known, _)| *known == extension) {
        Some((_, Kind::PyTorch)) if TRAINING_STATE.contains(&unnumbered) => None,
        Some(&(_, kind)) => Some(kind),
        None => indexed.map(|_| Kind::Safetensors),
    }
}

/// If this is an index, the name that its set would have as one file.
pub(super) fn indexed_by(name: &str) -> Option<String> {
    let name = name.to_lowercase();
    if let Some(file) = name.strip_suffix(INDEX) {
        return Some(file.into());
    }
    // A variant's index is named as `model.safetensors.index.fp16.json` is.
    let (file, variant) = name.strip_suffix(".json")?.rsplit_once(".index.")?;
    let (stem, extension) = file.rsplit_once('.')?;
    matches!(extension, "safetensors" | "bin").then(|| format!("{stem}.{variant}.{extension}"))
}

/// The index of a set that is saved under this name.
pub(super) fn index_for(name: &str) -> String {
    match name.splitn(3, '.').collect::<Vec<_>>()[..] {
        [stem @ ("model" | "diffusion_pytorch_model"), variant, "safetensors"] => {
            format!("{stem}.safetensors.index.{variant}.json")
        }
        _ => format!("{name}{INDEX}"),
    }
}

/// The index of a set that was saved as `file`, if there is one.
pub(super) fn index_beside(file: &Location) -> Option<Location> {
    Some(file.parent().join(index_for(file.file_name()?))).filter(Location::exists)
}

/// The same, if there is no such file.
pub fn index_in_place_of(file: &Location) -> Option<Location> {
    let is_there = file.exists() || (file.is_local() && file.path.is_symlink());
    if is_there { None } else { index_beside(file) }
}

/// A name such as `model-00001-of-00003.safetensors`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShardName<'a> {
    pub stem: &'a str,
    pub count: u32,
    pub extension: &'a str,
    pub digits: usize,
}

impl<'a> ShardName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (start, end) = name.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let (count, extension) = end.split_once('.')?;
        let count = count.parse().ok().filter(|&count| count < 100_000)?;
        number.parse::<u32>().ok().map(|_| Self { stem, count, extension, digits: number.len() })
    }

    /// The names of its whole set.
    pub fn all(self) -> impl Iterator<Item = String> {
        let Self { stem, count, extension, digits } = self;
        (1..=count).map(move |it| format!("{stem}-{it:0digits$}-of-{count:0digits$}.{extension}"))
    }
}
