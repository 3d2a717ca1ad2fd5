//! The checkpoint that `stream` uses when it is given none.

use std::io::{self, Write};

use serde_json::{Map, json};
use tensorferry::{Checkpoint, DType, MIB};

use crate::Failure;

/// Less than the checkpoint, so that the default run shows swapping.
pub const BUDGET: u64 = 96 * MIB;
const WIDTH: u64 = 768;
const LAYERS: usize = 8;

/// Random bits in the shapes of a small language model, 156 MiB in all.
pub fn checkpoint() -> Result<Checkpoint, Failure> {
    let write = || -> io::Result<_> {
        let mut file = tempfile::NamedTempFile::new()?;
        write_tensors(&mut file)?;
        Ok(file)
    };
    let file = write().map_err(|error| {
        Failure::Io("could not write a sample checkpoint to the temporary folder", error)
    })?;
    // The name goes when `file` is dropped, and the open checkpoint keeps the bytes.
    Ok(Checkpoint::open(file.path())?)
}

fn write_tensors(file: &mut impl Write) -> io::Result<()> {
    let layer = [
        ("norm", DType::F32, vec![WIDTH]),
        ("attention", DType::BF16, vec![4 * WIDTH, WIDTH]),
        ("up", DType::BF16, vec![4 * WIDTH, WIDTH]),
        ("down", DType::BF16, vec![WIDTH, 4 * WIDTH]),
    ];
    let mut tensors = vec![("embedding".to_owned(), DType::BF16, vec![32_768, WIDTH])];
    for index in 0..LAYERS {
        tensors.extend(
            layer
                .clone()
                .map(|(name, dtype, shape)| (format!("layers.{index}.{name}"), dtype, shape)),
        );
    }
    let mut header = Map::new();
    let mut end = 0;
    for (name, dtype, shape) in tensors {
        let start = end;
        end += shape.iter().product::<u64>() * dtype.bits() / 8;
        header.insert(
            name,
            json!({"dtype": dtype.name(), "shape": shape, "data_offsets": [start, end]}),
        );
    }
    let header = serde_json::to_vec(&header)?;
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    let mut random = fastrand::Rng::with_seed(0);
    let mut buffer = vec![0; 1 << 20];
    for start in (0..end).step_by(buffer.len()) {
        random.fill(&mut buffer);
        file.write_all(&buffer[..buffer.len().min((end - start) as usize)])?;
    }
    Ok(())
}
