use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;
use tensorferry::{ByteSize, Checkpoint, CheckpointWriter, DType, Entry, Format, Result};

use crate::Failure;
use crate::output::{Report, progress, table, warn};
use crate::selection::{Left, Selection, skipped, warn_of_skipped};

#[derive(Debug, clap::Args)]
pub struct Conversion {
    /// A tensor file, the .index.json of a sharded set, or a model's folder, by path or URL
    #[arg(value_name = "IN")]
    input: PathBuf,

    /// The file or object to write or replace: .safetensors, .npz, .npy or .pb
    #[arg(value_name = "OUT")]
    output: PathBuf,

    #[command(flatten)]
    selection: Selection,

    /// Cast the floating tensors to F64, F32, F16 or BF16, and leave the others
    #[arg(long, value_parser = parse_dtype)]
    dtype: Option<DType>,

    /// Deflate the members of an .npz file
    #[arg(long)]
    compress: bool,

    /// Write safetensors in shards of at most this size, such as 5GB, with an index. This replaces
    /// an earlier set of the same name
    #[arg(long, value_name = "SIZE")]
    max_shard_size: Option<ByteSize>,
}

fn parse_dtype(text: &str) -> Result<DType, &'static str> {
    let is_target = |it: &DType| matches!(it, DType::F64 | DType::F32 | DType::F16 | DType::BF16);
    text.parse().ok().filter(is_target).ok_or("choose F64, F32, F16 or BF16")
}

/// What has no cast stays as it is.
fn cast(entry: &Entry, dtype: DType) -> Entry {
    if matches!(entry.dtype(), DType::F4 | DType::F6E2M3 | DType::F6E3M2) {
        warn(format_args!("{:?} stays {}, which cannot be cast", entry.name(), entry.dtype()));
    }
    entry.cast(dtype).unwrap_or_else(|_| entry.clone())
}

/// The input's, and what else a reader of the new file has to know.
fn metadata(checkpoint: &Checkpoint) -> BTreeMap<String, String> {
    let mut metadata = checkpoint.metadata().clone();
    for entry in checkpoint.entries() {
        metadata
            .extend(entry.encoding().map(|it| (format!("encoding.{}", entry.name()), it.into())));
    }
    metadata
}

#[derive(Serialize)]
pub struct Converted {
    tensors: usize,
    bytes: u64,
    skipped: Vec<Left>,
    dropped_metadata: Vec<String>,
}

pub fn convert(conversion: &Conversion) -> Result<Converted, Failure> {
    let Conversion { input, output, selection, dtype, compress, max_shard_size } = conversion;
    let format = Format::from_extension(output).map_err(Failure::Usage)?;
    if *compress && format != Format::Npz {
        return Err(Failure::usage("--compress works with .npz files"));
    }
    if max_shard_size.is_some_and(|size| size.0 == 0 || format != Format::Safetensors) {
        return Err(Failure::usage("--max-shard-size works with .safetensors files, and above 0"));
    }
    let chosen = selection.of(Checkpoint::open(input)?)?;
    chosen.check_complete()?;
    let checkpoint = match *dtype {
        Some(dtype) => chosen.with_entries(chosen.entries().iter().map(|it| cast(it, dtype)))?,
        None => chosen.clone(),
    };
    let mut metadata = metadata(&checkpoint);
    if checkpoint.format() == Format::PyTorch && format.holds_metadata() {
        // transformers 4 refuses a file without it.
        metadata.entry("format".into()).or_insert_with(|| "pt".into());
    }
    let (kept, dropped): (Vec<_>, _) = metadata.into_iter().partition(|_| format.holds_metadata());

    let bytes = checkpoint.entries().iter().map(Entry::byte_len).sum();
    let bar = progress("converting".into(), bytes);
    let mut writer = CheckpointWriter::new().entries(checkpoint.entries()).metadata(kept);
    if let Some(size) = max_shard_size {
        writer = writer.max_shard_size(size.0);
    }
    writer
        .compress(*compress)
        .on_progress(move |now| bar.set_position(now.done))
        .save(output)
        .wait()?;

    let index = output.with_added_extension("index.json");
    if max_shard_size.is_none() && index.exists() {
        warn(format_args!(
            "the older set of {} stays; --max-shard-size would replace it",
            index.display()
        ));
    }
    if let count @ 1.. = checkpoint.entries().iter().filter_map(Entry::encoding).count() {
        warn(format_args!("{count} quantised tensors are written as their bytes, and not decoded"));
    }
    warn_of_skipped(&chosen);
    let dropped_metadata: Vec<_> = dropped.into_iter().map(|(key, _)| key).collect();
    if !dropped_metadata.is_empty() {
        warn(format_args!(
            "the {format} format holds no metadata, so it lacks {dropped_metadata:?}"
        ));
    }
    Ok(Converted {
        tensors: checkpoint.entries().len(),
        bytes,
        skipped: skipped(&chosen),
        dropped_metadata,
    })
}

impl Report for Converted {
    fn text(&self) -> String {
        let written = ["tensors".into(), format!("{} ({})", self.tensors, ByteSize(self.bytes))];
        let skipped = self.skipped.iter().map(|left| ["skipped".into(), left.name.clone()]);
        table([written].into_iter().chain(skipped))
    }
}
