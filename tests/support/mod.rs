//! What the integration tests share.

#![allow(dead_code, reason = "each test file uses a part")]

pub mod rigged;

use std::fmt::Debug;

use tensorferry::{Device, Error, ErrorKind, Result, Tensor, crc32c};

pub fn noise(len: u64, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A tensor of noise that has arrived, and its bytes.
pub fn noisy(device: &Device, len: u64, seed: u64) -> (Tensor, Vec<u8>) {
    let bytes = noise(len, seed);
    let tensor = device.upload(&bytes, [len]).wait().unwrap();
    tensor.ready().wait().unwrap();
    (tensor, bytes)
}

#[track_caller]
pub fn assert_holds(tensor: &Tensor, expected: &[u8]) {
    assert_eq!(tensor.checksum().wait().unwrap(), crc32c(expected), "{tensor:?} on the device");
    assert!(tensor.to_bytes().wait().unwrap() == expected, "{tensor:?} as downloaded");
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
    error
}
