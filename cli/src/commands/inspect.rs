use std::path::Path;

use serde::Serialize;
use tensorferry::{Checkpoint, Device, Entry};

use crate::Failure;
use crate::arguments::{Arguments, open};
use crate::output::{Report, progress, table};

#[derive(Serialize)]
pub struct Inspection {
    device: String,
    tensors: Vec<Listed>,
    /// Every member of a safetensors file is a tensor, so none is skipped.
    skipped: [(); 0],
}

#[derive(Serialize)]
struct Listed {
    name: String,
    dtype: &'static str,
    shape: Vec<u64>,
    crc32c: String,
}

pub fn inspect(arguments: &Arguments, file: &Path) -> Result<Inspection, Failure> {
    let options = arguments.options()?;
    let checkpoint = Checkpoint::open(file)?;
    let device = open(options)?;
    arguments.traced(&device, || list(&device, &checkpoint))
}

fn list(device: &Device, checkpoint: &Checkpoint) -> Result<Inspection, Failure> {
    let bar = progress("inspecting".into(), checkpoint.entries().iter().map(Entry::size).sum());
    let mut tensors = Vec::new();
    for entry in checkpoint.entries() {
        let checksum = entry.load(device).wait()?.checksum().wait()?;
        tensors.push(Listed {
            name: entry.name().to_owned(),
            dtype: entry.dtype().name(),
            shape: entry.shape().dims().to_vec(),
            crc32c: format!("{checksum:08x}"),
        });
        bar.inc(entry.size());
    }
    Ok(Inspection { device: device.id().to_string(), tensors, skipped: [] })
}

impl Report for Inspection {
    fn text(&self) -> String {
        let row = |t: &Listed| {
            [t.name.clone(), t.dtype.into(), format!("{:?}", t.shape), t.crc32c.clone()]
        };
        let heading = ["name", "dtype", "shape", "crc32c"].map(String::from);
        table([heading].into_iter().chain(self.tensors.iter().map(row)))
    }
}
