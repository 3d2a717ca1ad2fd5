//! [candle](https://github.com/huggingface/candle) on tensorferry: checkpoints load at the speed of
//! the link, and models run that are larger than the GPU.
//!
//! To load any model, change the line that makes its [`VarBuilder`]:
//!
//! ```no_run
//! # fn main() -> candle_core::Result<()> {
//! # let device = candle_core::Device::Cpu;
//! let vb = tensorferry_candle::var_builder("models/llama", candle_core::DType::BF16, &device)?;
//! # Ok(())
//! # }
//! ```
//!
//! To run one under a budget, open a [`Bridge`] with that budget, and build each block as an
//! [`Offloaded`]. The feature `cuda` goes with candle's.

mod bridge;
mod builder;
#[cfg(feature = "cuda")]
mod cuda;
mod dtype;
mod host;
mod offloaded;
mod weights;

use std::path::Path;

pub use bridge::Bridge;
pub use builder::ShardedSource;
use candle_core::{DType, Device, Error, Result};
use candle_nn::VarBuilder;
pub use offloaded::Offloaded;
pub use tensorferry;
use tensorferry::{Checkpoint, Options};

/// A builder over whatever [`Checkpoint::open`] opens: a file in any format, an index or a folder.
///
/// It stands in for `VarBuilder::from_mmaped_safetensors`. Its tensors are candle's own. To offload
/// them under a budget of your choice, take the builder of a [`Bridge`].
pub fn var_builder(
    path: impl AsRef<Path>,
    dtype: DType,
    device: &Device,
) -> Result<VarBuilder<'static>> {
    let checkpoint = Checkpoint::open(path).map_err(Error::wrap)?;
    Ok(Bridge::open(device, Options::new())?.var_builder(&checkpoint, dtype))
}

/// The manual's examples are tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Manual;
