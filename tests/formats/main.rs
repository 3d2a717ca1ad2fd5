//! Tensor files, good and bad.

#[path = "../support/mod.rs"]
mod support;

mod attaching;
mod damage;
mod folders;
mod gguf;
mod loading;
mod npy;
mod npz;
mod pickles;
mod pytorch;
mod recognition;
mod remote;
mod safetensors;
mod samples;
mod saving;
mod selections;
mod sharding;
mod shards;
mod tensor_proto;
#[cfg(feature = "object-store")]
mod web;
