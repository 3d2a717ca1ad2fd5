//! What the integration tests share.

#![allow(dead_code, reason = "each test file uses a part")]

pub mod rigged;
pub mod server;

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

/// Runs `child` in a forked process, and gives `inherited` back. A panic or a hang there fails the test.
#[cfg(unix)]
#[track_caller]
pub fn in_child<T>(inherited: T, child: impl FnOnce(T)) -> T {
    // SAFETY: the child runs only the closure, and leaves without the parent's exit handlers.
    unsafe {
        let process = libc::fork();
        if process == 0 {
            libc::alarm(60);
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| child(inherited)));
            if let Some(text) = outcome.as_ref().err().and_then(|it| it.downcast_ref::<String>()) {
                // The test harness would keep what the panic has printed.
                libc::write(2, text.as_ptr().cast(), text.len());
            }
            libc::_exit(outcome.is_err().into());
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(process, &mut status, 0), process);
        assert_eq!(status, 0, "the child has failed, or has hung if this is {}", libc::SIGALRM);
    }
    inherited
}
