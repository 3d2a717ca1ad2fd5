//! The calls that a user would write without this library. Each waits for its work to end.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "wgpu")]
mod wgpu;

use tensorferry::{Device, Error, ErrorKind, PlatformId, Result};

/// The `u32`s in each tensor of the kernel that the `launch` row runs, `sum[i] += x[i] + y[i]`.
pub const LAUNCH_WORDS: u32 = 64;

pub trait Plain {
    /// Copies each part into a new buffer, and keeps those in place of the earlier ones.
    fn upload(&mut self, parts: &[&[u8]]) -> Result<()>;

    /// Drops the buffers.
    fn clear(&mut self);

    /// Copies the first buffer into `target`.
    fn download_into(&mut self, target: &mut [u8]) -> Result<()>;

    /// Copies each buffer into a new `Vec`.
    fn download(&mut self) -> Result<Vec<Vec<u8>>>;

    /// Copies the first buffer over the second.
    fn copy(&mut self) -> Result<()>;

    /// Up into a new buffer and down again, with one wait.
    fn round_trip(&mut self, bytes: &[u8]) -> Result<Vec<u8>>;

    fn alloc_free(&mut self, size: u64, times: usize) -> Result<()>;

    /// Launches the kernel on the first three buffers.
    fn launch(&mut self, times: usize) -> Result<()>;
}

pub fn open(device: &Device) -> Result<Box<dyn Plain>> {
    Ok(match device.id().platform() {
        #[cfg(feature = "cuda")]
        PlatformId::CUDA => Box::new(cuda::PlainCuda::open(device.id().ordinal())?),
        #[cfg(feature = "wgpu")]
        PlatformId::WGPU => Box::new(wgpu::PlainWgpu::open(device.info().name())?),
        PlatformId::CPU => Box::new(cpu::PlainCpu::default()),
        other => return Err(failed(format_args!("there is none for {other}"))),
    })
}

/// The same kernel, for this library.
pub fn kernel() -> tensorferry::Kernel {
    let kernel = tensorferry::Kernel::new("accumulate");
    #[cfg(feature = "cpu")]
    let kernel = kernel.with(tensorferry::cpu::Source::new(|call| {
        cpu::accumulate(call.input_bytes(0)?, call.input_bytes(1)?, call.output_bytes(2)?);
        Ok(())
    }));
    #[cfg(feature = "cuda")]
    // SAFETY: it is launched as one block, on tensors with a word for each thread.
    let kernel = kernel
        .with(unsafe { tensorferry::cuda::Source::ptx(cuda::PTX, "accumulate", LAUNCH_WORDS) });
    #[cfg(feature = "wgpu")]
    let kernel = kernel.with(tensorferry::wgpu::Source::new(wgpu::WGSL, "accumulate"));
    kernel
}

fn failed(error: impl std::fmt::Debug) -> Error {
    Error::new(ErrorKind::Backend, format!("the baseline failed: {error:?}"))
}
