//! Groups of real processes.

#![cfg(all(target_os = "linux", feature = "nccl", feature = "safetensors"))]

mod faults;
mod launch;
mod loading;
mod messages;
#[allow(dead_code, reason = "the ranks start their own processes")]
#[path = "../mock_driver/mock.rs"]
mod mock;
#[allow(dead_code, reason = "only safetensors is written here")]
#[path = "../formats/samples.rs"]
mod samples;
#[path = "../support/mod.rs"]
mod support;

use tensorferry::Tensor;

/// The mock driver runs no kernels, so only a real card gives a checksum.
#[track_caller]
fn assert_holds(tensor: &Tensor, expected: &[u8]) {
    match launch::is_real() {
        true => support::assert_holds(tensor, expected),
        false => assert!(tensor.to_bytes().wait().unwrap() == expected, "{tensor:?}"),
    }
}
