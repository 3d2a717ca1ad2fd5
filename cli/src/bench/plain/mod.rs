//! The calls that a user would write without this library. Each waits for its work to end.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "wgpu")]
mod wgpu;

use tensorferry::{Device, Error, ErrorKind, PlatformId, Result};

use super::kernels::Sums;

/// Frees what a slot has, and then allocates for it.
#[derive(Clone, Copy)]
pub struct Replacement {
    pub slot: usize,
    pub size: u64,
}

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

    fn replace(&mut self, slots: usize, all: &[Replacement]) -> Result<()>;

    /// Launches the kernel on the first three buffers. With a new output, it reads the third in place of the
    /// first, and the output then replaces that.
    fn launch(&mut self, kernel: Sums, times: usize) -> Result<()>;
}

/// The driver may keep `pooled` bytes of what is freed.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub fn open(device: &Device, pooled: u64) -> Result<Box<dyn Plain>> {
    Ok(match device.id().platform() {
        #[cfg(feature = "cuda")]
        PlatformId::CUDA => Box::new(cuda::PlainCuda::open(device.id().ordinal(), pooled)?),
        #[cfg(feature = "wgpu")]
        PlatformId::WGPU => Box::new(wgpu::PlainWgpu::open(device.info().name())?),
        PlatformId::CPU => Box::new(cpu::PlainCpu::default()),
        other => return Err(failed(format_args!("there is none for {other}"))),
    })
}

fn failed(error: impl std::fmt::Debug) -> Error {
    Error::new(ErrorKind::Backend, format!("the baseline failed: {error:?}"))
}
