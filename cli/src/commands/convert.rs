use std::path::PathBuf;

use serde::Serialize;
use tensorferry::{ByteSize, Checkpoint, CheckpointWriter, DType, Entry, Format, Result};

use crate::Failure;
use crate::output::{Report, progress, table, warn};
use crate::selection::{Left, Selection, skipped, warn_of_skipped};

#[derive(Debug, clap::Args)]
pub struct Conversion {
    /// A tensor file, the .index.json of a sharded set, or a model's folder
    #[arg(value_name = "IN")]
    input: PathBuf,

    /// The file to write or replace: .safetensors, .npz, .npy or .pb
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

#[derive(Serialize)]
pub struct Converted {
    tensors: usize,
    bytes: u64,
    skipped: Vec<Left>,
    dropped_metadata: Vec<String>,
}

pub fn convert(conversion: &Conversion) -> Result<Converted, Failure> {
    let Conversion { input, output, selection, dtype, compress } = conversion;
    let format = Format::from_extension(output).map_err(Failure::Usage)?;
    if *compress && format != Format::Npz {
        return Err(Failure::usage("--compress works with .npz files"));
    }
    let chosen = selection.of(Checkpoint::open(input)?)?;
    let checkpoint = match *dtype {
        Some(dtype) => chosen.with_entries(chosen.entries().iter().map(|it| cast(it, dtype)))?,
        None => chosen.clone(),
    };
    let (kept, dropped): (Vec<_>, _) =
        checkpoint.metadata().iter().partition(|_| format.holds_metadata());

    let bar = progress("converting".into(), checkpoint.byte_len());
    let writer = CheckpointWriter::new().entries(checkpoint.entries()).metadata(kept);
    writer
        .compress(*compress)
        .on_progress(move |now| bar.set_position(now.done))
        .save(output)
        .wait()?;

    warn_of_skipped(&chosen);
    let dropped_metadata: Vec<_> = dropped.into_iter().map(|(key, _)| key.clone()).collect();
    if !dropped_metadata.is_empty() {
        warn(format_args!(
            "the {format} format holds no metadata, so it lacks {dropped_metadata:?}"
        ));
    }
    Ok(Converted {
        tensors: checkpoint.entries().len(),
        bytes: checkpoint.byte_len(),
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
