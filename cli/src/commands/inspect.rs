use std::path::Path;

use serde::Serialize;
use tensorferry::{Checkpoint, Device};

use crate::Failure;
use crate::arguments::{Arguments, open};
use crate::output::{Report, progress, table};
use crate::selection::{Left, Selection, skipped};

#[derive(Serialize)]
pub struct Inspection {
    device: String,
    tensors: Vec<Listed>,
    skipped: Vec<Left>,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    dtype: &'static str,
    shape: Vec<u64>,
    crc32c: String,
}

pub fn inspect(
    arguments: &Arguments,
    file: &Path,
    selection: &Selection,
) -> Result<Inspection, Failure> {
    let options = arguments.options()?;
    let checkpoint = selection.of(Checkpoint::open(file)?)?;
    let device = open(options)?;
    arguments.traced(&device, || list(&device, &checkpoint))
}

fn list(device: &Device, checkpoint: &Checkpoint) -> Result<Inspection, Failure> {
    let bar = progress("inspecting".into(), checkpoint.byte_len());
    let mut tensors = Vec::new();
    for entry in checkpoint.entries() {
        let checksum = entry.load(device).wait()?.checksum().wait()?;
        tensors.push(Listed {
            name: entry.name().to_owned(),
            dtype: entry.dtype().name(),
            shape: entry.shape().dims().to_vec(),
            crc32c: format!("{checksum:08x}"),
        });
        bar.inc(entry.byte_len());
    }
    Ok(Inspection { device: device.id().to_string(), tensors, skipped: skipped(checkpoint) })
}

impl Report for Inspection {
    fn text(&self) -> String {
        let row = |t: &Listed| {
            [t.name.clone(), t.dtype.into(), format!("{:?}", t.shape), t.crc32c.clone()]
        };
        let heading = ["name", "dtype", "shape", "crc32c"].map(String::from);
        let tensors = table([heading].into_iter().chain(self.tensors.iter().map(row)));
        let left = self
            .skipped
            .iter()
            .map(|left| ["skipped".into(), left.name.clone(), left.reason.clone()]);
        format!("{tensors}\n{}", table(left))
    }
}
