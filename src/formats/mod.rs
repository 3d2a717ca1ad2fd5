//! Tensor files.

mod checkpoint;
mod file;
mod safetensors;
mod sniff;

pub use checkpoint::{Checkpoint, Entry};
