use std::path::Path;

use serde::Serialize;
use tensorferry::{Checkpoint, Device, Entry};

use crate::Failure;
use crate::arguments::{Arguments, open};
use crate::output::{Report, progress, table};
use crate::selection::{Left, Selection, skipped};

#[derive(Serialize)]
pub struct Inspection {
    device: String,
    tensors: Vec<Listed>,
    skipped: Vec<Left>,
    #[serde(skip)]
    incomplete: Option<String>,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    dtype: &'static str,
    shape: Vec<u64>,
    crc32c: String,
    #[serde(flatten)]
    quantised: Option<Quantised>,
}

#[derive(Serialize)]
struct Quantised {
    encoding: String,
    logical_shape: Vec<u64>,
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
    for entry in Entry::read_ahead(checkpoint.entries(), device) {
        let checksum = entry.load(device).wait()?.checksum().wait()?;
        tensors.push(Listed {
            name: entry.name().to_owned(),
            dtype: entry.dtype().name(),
            shape: entry.shape().dims().to_vec(),
            crc32c: format!("{checksum:08x}"),
            quantised: entry.encoding().map(|encoding| Quantised {
                encoding: encoding.into(),
                logical_shape: entry.logical_shape().dims().to_vec(),
            }),
        });
        bar.inc(entry.byte_len());
    }
    Ok(Inspection {
        device: device.id().to_string(),
        tensors,
        skipped: skipped(checkpoint),
        incomplete: checkpoint.check_complete().err().map(|error| error.to_string()),
    })
}

impl Report for Inspection {
    fn text(&self) -> String {
        let row = |t: &Listed| {
            let encoding =
                t.quantised.iter().map(|it| format!("{} {:?}", it.encoding, it.logical_shape));
            [
                t.name.clone(),
                t.dtype.into(),
                format!("{:?}", t.shape),
                t.crc32c.clone(),
                encoding.collect(),
            ]
        };
        let last =
            if self.tensors.iter().any(|it| it.quantised.is_some()) { "encoding" } else { "" };
        let heading = ["name", "dtype", "shape", "crc32c", last].map(String::from);
        let tensors = table([heading].into_iter().chain(self.tensors.iter().map(row)));
        let left = self
            .skipped
            .iter()
            .map(|left| ["skipped".into(), left.name.clone(), left.reason.clone()]);
        format!("{tensors}\n{}", table(left))
    }

    fn failure(&self) -> Option<String> {
        self.incomplete.clone()
    }
}
