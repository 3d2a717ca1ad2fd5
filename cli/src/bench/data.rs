//! The bytes that the rows move.

use std::path::Path;

use tensorferry::{Checkpoint, DType, Error, ErrorKind, Result, bf16};

pub fn random_bits(size: u64) -> Vec<u8> {
    let mut bytes = vec![0; size as usize];
    fastrand::fill(&mut bytes);
    bytes
}

fn normal() -> impl Iterator<Item = f32> {
    let mut random = fastrand::Rng::new();
    std::iter::repeat_with(move || {
        let radius = 1.0 - random.f32();
        let angle = random.f32() * std::f32::consts::TAU;
        (-2.0 * radius.ln()).sqrt() * angle.cos()
    })
}

/// `F32`s, of which half are zero.
pub fn relu_outputs(size: u64) -> Vec<u8> {
    let relu = |value: f32| if value > 0.0 { value } else { 0.0 };
    normal().flat_map(|value| relu(value).to_le_bytes()).take(size as usize).collect()
}

pub fn generated_weights(size: u64) -> Vec<u8> {
    normal()
        .flat_map(|value| bf16::from_f32(0.02 * value).to_le_bytes())
        .take(size as usize)
        .collect()
}

/// The file's `BF16` tensors, repeated as often as it takes.
pub fn weights_from(path: &Path, size: u64) -> Result<Vec<u8>> {
    let checkpoint = Checkpoint::open(path)?;
    let entries = checkpoint
        .entries()
        .iter()
        .filter(|entry| entry.dtype() == DType::BF16 && entry.byte_len() > 0);
    let mut entries = entries.cycle();
    let mut bytes = vec![0; size as usize];
    let mut filled = 0;
    while filled < size {
        let none =
            || Error::new(ErrorKind::Format, format!("{} has no BF16 tensor", path.display()));
        let entry = entries.next().ok_or_else(none)?;
        let len = entry.byte_len().min(size - filled);
        entry.read_bytes(0, &mut bytes[filled as usize..][..len as usize]).wait()?;
        filled += len;
    }
    Ok(bytes)
}
