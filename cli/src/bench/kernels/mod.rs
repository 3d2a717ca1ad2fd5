//! The kernels that only the benchmark has, for each backend.

use tensorferry::Kernel;

/// Each kernel works on this many `u32`s.
pub const WORDS: u32 = 64;

#[cfg(feature = "cuda")]
pub const PTX: &str = include_str!("kernels.ptx");
#[cfg(feature = "wgpu")]
pub const SUMS_WGSL: &str = include_str!("sums.wgsl");

/// A kernel of one workgroup, on `x`, `y` and `sums`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sums {
    /// `sums[i] += x[i] + y[i]`
    Accumulated,
    /// `sums[i] = x[i] + y[i]`, into a new tensor.
    New,
}

impl Sums {
    pub fn entry(self) -> &'static str {
        if self == Self::New { "sum" } else { "accumulate" }
    }

    pub fn on_host(self, x: &[u8], y: &[u8], sums: &mut [u8]) {
        for (sum, (x, y)) in sums.as_chunks_mut().0.iter_mut().zip(words(x).zip(words(y))) {
            let old = if self == Self::New { 0 } else { u32::from_le_bytes(*sum) };
            *sum = old.wrapping_add(x).wrapping_add(y).to_le_bytes();
        }
    }

    pub fn kernel(self) -> Kernel {
        let kernel = Kernel::new(self.entry());
        #[cfg(feature = "cpu")]
        let kernel = kernel.with(tensorferry::cpu::Source::new(move |call| {
            self.on_host(call.input_bytes(0)?, call.input_bytes(1)?, call.output_bytes(2)?);
            Ok(())
        }));
        #[cfg(feature = "cuda")]
        // SAFETY: it is launched on tensors with a word for each thread.
        let kernel =
            kernel.with(unsafe { tensorferry::cuda::Source::ptx(PTX, self.entry(), WORDS) });
        #[cfg(feature = "wgpu")]
        let kernel = kernel.with(tensorferry::wgpu::Source::new(SUMS_WGSL, self.entry()));
        kernel
    }
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}

/// What [`churn`] makes of a tensor that starts with these bytes.
pub fn churned(bytes: &[u8], rounds: u32) -> Vec<u8> {
    // A permutation, so that a wrong input gives a wrong output.
    let round = |value: u32| value.wrapping_mul(value << 1 | 1).wrapping_add(1);
    let mut values: Vec<_> = words(bytes).take(WORDS as usize).collect();
    (0..rounds).for_each(|_| values.iter_mut().for_each(|value| *value = round(*value)));
    values.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// It takes a tensor, an output and the rounds, at least one. Each workgroup does the same arithmetic, so a
/// large grid fills the card, and whatever takes multiprocessors from it makes it longer.
pub fn churn() -> Kernel {
    let kernel = Kernel::new("churn");
    #[cfg(feature = "cpu")]
    let kernel = kernel.with(tensorferry::cpu::Source::new(|call| {
        call.output_bytes(1)?.copy_from_slice(&churned(call.input_bytes(0)?, call.scalar(2)?));
        Ok(())
    }));
    #[cfg(feature = "cuda")]
    // SAFETY: it is launched on tensors of at least `WORDS` words.
    let kernel = kernel.with(unsafe { tensorferry::cuda::Source::ptx(PTX, "churn", 256) });
    #[cfg(feature = "wgpu")]
    let kernel = kernel.with(tensorferry::wgpu::Source::new(include_str!("churn.wgsl"), "churn"));
    kernel
}
