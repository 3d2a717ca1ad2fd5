//! What the browser's own cases share.

use std::fmt::Debug;

use tensorferry::{DType, Device, ErrorKind, Result, Tensor, crc32c};

pub fn noise(len: u64, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A tensor of noise, and its bytes.
pub async fn noisy(device: &Device, len: u64, seed: u64) -> Result<(Tensor, Vec<u8>)> {
    let bytes = noise(len, seed);
    Ok((device.upload_bytes(&bytes, DType::U8, [len]).await?, bytes))
}

pub async fn holds(tensor: &Tensor, expected: &[u8]) -> Result<()> {
    assert_eq!(tensor.checksum().await?, crc32c(expected), "{tensor:?} on the device");
    assert!(tensor.to_bytes().await? == expected, "{tensor:?} as downloaded");
    Ok(())
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}
