//! Tensor files, good and bad.

#[path = "../support/mod.rs"]
mod support;

mod attaching;
mod damage;
mod loading;
mod npy;
mod npz;
mod recognition;
mod remote;
mod safetensors;
mod samples;
mod saving;
mod selections;
mod shards;
mod tensor_proto;
