//! With the feature `cuda`, every test also runs on the GPU, on both kinds of stream.

#[path = "../../examples/llama/model.rs"]
mod model;

mod converting;
mod llama;
mod loading;
mod offloading;
mod support;
