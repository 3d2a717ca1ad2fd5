//! The memory and transfer layer that Rust programs put under their own GPU kernels. One binary
//! runs on CUDA, on anything wgpu reaches, and on the CPU, and keeps working when its data is larger
//! than the device.
//!
//! ```
//! use tensorferry::{MIB, Options};
//!
//! # #[cfg(feature = "cpu")]
//! # fn main() -> tensorferry::Result<()> {
//! let device = tensorferry::open(Options::new().budget(64 * MIB)).wait()?;
//! let tensor = device.upload([1.0f32, 2.0, 3.0, 4.0], [2, 2]).wait()?;
//! let second_row = tensor.rows(1..).wait()?;
//! assert_eq!(second_row.to_vec::<f32>().wait()?, [3.0, 4.0]);
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "cpu"))]
//! # fn main() {}
//! ```
//!
//! Everything that may wait returns a [`Completion`]: `.await` it on any executor, or `.wait()`.
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs, with a CUDA 12 or later driver. It does nothing on WebAssembly |
//! | `wgpu` | Vulkan, Metal, DX12, GL and WebGPU |
//! | `cpu` | the host |
//! | `safetensors` | safetensors files, sharded sets and model folders |
//! | `gguf` | reading GGUF files and split sets |
//! | `pytorch` | reading what `torch.save` writes, without running any of it |
//! | `npy`, `npz` | NumPy's arrays and archives |
//! | `tensorproto` | TensorFlow's `TensorProto`, as a file or a message |
//! | `dlpack` | exchanging tensors with NumPy, PyTorch and others. It does nothing on WebAssembly |
//! | `object-store` | `s3://`, `gs://`, `az://` and `http(s)://` wherever a checkpoint's path goes |
//! | `hub` | opening `hf://OWNER/MODEL` |
//! | `nccl` | `Group`, for ranks that exchange tensors. NCCL is loaded at run time |
//! | `wgpu-31` | `wgpu::wgpu_31`: an application's own device and buffers, as that version's types |
//! | `cudarc-0_19` | `cuda::cudarc_0_19`: its own context, streams and slices, as that version's types |
//! | `conformance` | each backend's kernels for the conformance suite |
//!
//! All but the last six are on by default, and `object-store`, `hub` and `nccl` do nothing on
//! WebAssembly. The features `wgpu` and `cuda` promise no version of
//! wgpu or cudarc. `half` 2 and `bytemuck` 1 are part of the interface.

#![cfg_attr(target_family = "wasm", allow(clippy::arc_with_non_send_sync))]

#[cfg(all(feature = "dlpack", not(target_family = "wasm")))]
pub mod dlpack;
#[cfg(feature = "_files")]
mod formats;
#[cfg(all(feature = "nccl", not(target_family = "wasm")))]
mod group;

#[cfg(feature = "tensorproto")]
pub use formats::tensor_proto;
#[cfg(feature = "_files")]
pub use formats::{
    BorrowingWriter, Checkpoint, CheckpointWriter, Entry, Format, MetadataValue, Progress,
    RangeReader, Skipped,
};
#[cfg(all(feature = "nccl", not(target_family = "wasm")))]
pub use group::{Group, Message};
#[cfg(feature = "cpu")]
pub use tensorferry_backend_cpu as cpu;
#[cfg(feature = "cuda")]
pub use tensorferry_backend_cuda as cuda;
#[cfg(feature = "wgpu")]
pub use tensorferry_backend_wgpu as wgpu;
#[doc(inline)]
pub use tensorferry_core::{
    Advice, Budget, ByteSize, Capabilities, Completion, Complex, Computation, ComputationBuilder,
    ComputeStream, DType, Device, DeviceBuffer, DeviceId, DeviceInfo, DeviceKind, DeviceSlice,
    Direction, Element, Error, ErrorKind, GIB, Holder, HostGuard, HostSlice, HostTensor, IntoGrid,
    IntoShape, KIB, Kernel, Launch, LaunchArgument, LaunchContext, Lease, Loan, MAX_TREE_DEPTH,
    MIB, MaybeSend, MaybeSync, MemoryInfo, Options, Pack, Parameter, PlatformId, ReadAt, Readable,
    Registry, Result, Scalar, ScalarSlot, Selection, Selector, Shape, Shortage, Side, Slot, Stats,
    StepBuilder, Survey, Tensor, TensorMut, Trace, Tree, Tuple, TupleElement, Unavailable,
    Variable, VariableSlot, backend, bf16, crc32c, crc32c_combine, f16, transfer,
};

/// Opens a device of one of the enabled backends. See [`Registry::open`] for how it is chosen.
pub fn open(options: Options) -> Completion<'static, Device> {
    registry().open(options)
}

/// Lists the devices of the enabled backends, and says why a backend has none.
pub fn devices() -> Completion<'static, Survey> {
    registry().devices()
}

/// A registry with the enabled backends, to which you can add your own.
pub fn registry() -> Registry {
    #[cfg(not(target_family = "wasm"))]
    {
        static BUILT_IN: std::sync::LazyLock<Registry> = std::sync::LazyLock::new(built_in);
        BUILT_IN.clone()
    }
    #[cfg(target_family = "wasm")]
    {
        thread_local!(static BUILT_IN: Registry = built_in());
        BUILT_IN.with(Registry::clone)
    }
}

fn built_in() -> Registry {
    let backends: &[fn(&mut Registry) -> Result<()>] = &[
        #[cfg(all(feature = "cuda", not(target_family = "wasm")))]
        tensorferry_backend_cuda::register,
        #[cfg(feature = "wgpu")]
        tensorferry_backend_wgpu::register,
        #[cfg(feature = "cpu")]
        tensorferry_backend_cpu::register,
    ];
    let mut registry = Registry::new();
    for register in backends {
        register(&mut registry).expect("the built-in platforms have distinct ids");
    }
    registry
}

/// The manual's examples are tests.
#[cfg(all(doctest, feature = "cpu", feature = "wgpu", feature = "cuda", feature = "safetensors"))]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/guide.md")]
    struct Guide;
    #[doc = include_str!("../docs/selections.md")]
    struct Selections;
    #[doc = include_str!("../docs/cluster.md")]
    struct Cluster;
}
