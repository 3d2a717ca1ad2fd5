use tensorferry::{Kernel, PlatformId};

/// The kernels that a built-in backend has for the conformance suite.
pub fn test_kernels(platform: PlatformId) -> Vec<Kernel> {
    match platform {
        #[cfg(feature = "cpu")]
        PlatformId::CPU => tensorferry::cpu::test_kernels(),
        #[cfg(feature = "wgpu")]
        PlatformId::WGPU => tensorferry::wgpu::test_kernels(),
        #[cfg(feature = "cuda")]
        // SAFETY: only the suite and the benchmarks get the kernels, and keep within their tensors.
        PlatformId::CUDA => unsafe { tensorferry::cuda::test_kernels() },
        _ => Vec::new(),
    }
}
