//! Tensor files and messages.

#[cfg(feature = "safetensors")]
mod checkpoint;
#[cfg(feature = "safetensors")]
mod file;
#[cfg(feature = "safetensors")]
mod safetensors;
#[cfg(feature = "safetensors")]
mod sniff;
#[cfg(feature = "tensorproto")]
pub mod tensor_proto;

#[cfg(feature = "safetensors")]
pub use checkpoint::{Checkpoint, Entry};
