//! What is behind the builders: a checkpoint's entries, by name.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Device, Error, Result, Shape, Tensor};
use candle_nn::Init;
use candle_nn::var_builder::{Backend, Shard, SimpleBackend};
use tensorferry::{Checkpoint, Entry};

use crate::offloaded::block_being_built;
use crate::weights::lock;
use crate::{Bridge, dtype, host};

pub(crate) struct Source {
    bridge: Bridge,
    checkpoint: Checkpoint,
    /// Blocks that name one tensor, as an embedding and a head may, share it.
    attached: Mutex<HashMap<(String, DType), Weak<tensorferry::Tensor>>>,
}

impl Source {
    pub fn new(bridge: &Bridge, checkpoint: &Checkpoint) -> Self {
        Self { bridge: bridge.clone(), checkpoint: checkpoint.clone(), attached: Mutex::default() }
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        let entry = self.checkpoint.entry(name).map_err(|error| match error.kind() {
            tensorferry::ErrorKind::InvalidInput => {
                Error::CannotFindTensor { path: name.into() }.bt()
            }
            _ => Error::wrap(error),
        })?;
        match entry.encoding() {
            Some(encoding) => candle_core::bail!(
                "{name} is quantised as {encoding}, which only candle's `quantized_var_builder` loads"
            ),
            None => Ok(entry),
        }
    }

    fn shaped(&self, name: &str, expected: Shape) -> Result<&Entry> {
        let entry = self.entry(name)?;
        let got = Shape::from_dims(
            &entry.shape().dims().iter().map(|&it| it as usize).collect::<Vec<_>>(),
        );
        if got != expected {
            let msg = format!("shape mismatch for {name}");
            return Err(Error::UnexpectedShape { msg, expected, got }.bt());
        }
        Ok(entry)
    }

    fn load(&self, entry: &Entry, dtype: DType, device: &Device) -> Result<Tensor> {
        let loaded = match entry.cast(dtype::from_candle(dtype)?) {
            Ok(cast) => self.bridge.load(&cast),
            // The library casts between floating dtypes, and candle has all the others only on the CPU.
            Err(_) => host::read(entry).and_then(|tensor| tensor.to_dtype(dtype)),
        };
        loaded
            .map_err(|error| error.context(format!("loading {}", entry.name())))?
            .to_device(device)
    }

    /// As `load`, or as a weight of the block that is being built.
    fn get(&self, entry: &Entry, dtype: DType, device: &Device) -> Result<Tensor> {
        let lender = &self.bridge.lender;
        let can_offload =
            device.same_device(&lender.device) && !device.is_metal() && entry.byte_len() > 0;
        let Some(block) = block_being_built().filter(|_| can_offload) else {
            return self.load(entry, dtype, device);
        };
        let Ok(cast) = entry.cast(dtype::from_candle(dtype)?) else {
            return self.load(entry, dtype, device);
        };
        let key = (entry.tie().unwrap_or(entry.name()).into(), dtype);
        let mut attached = lock(&self.attached);
        let tensor = match attached.get(&key).and_then(Weak::upgrade) {
            Some(tensor) => tensor,
            None => Arc::new(cast.attach(self.bridge.device()).wait().map_err(Error::wrap)?),
        };
        attached.insert(key, Arc::downgrade(&tensor));
        drop(attached);
        block
            .add(lender, tensor)
            .map_err(|error| error.context(format!("loading {}", entry.name())))
    }
}

impl SimpleBackend for Source {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        Source::get(self, self.shaped(name, shape)?, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        Source::get(self, self.entry(name)?, dtype, device)
    }

    /// One that cannot be loaded counts, so that a model fails on it and does not go without.
    fn contains_tensor(&self, name: &str) -> bool {
        let is_absent =
            |error: tensorferry::Error| error.kind() == tensorferry::ErrorKind::InvalidInput;
        !self.checkpoint.entry(name).is_err_and(is_absent)
    }
}

/// The backend of [`Bridge::sharded_var_builder`].
pub struct ShardedSource(pub(crate) Source);

impl Backend for ShardedSource {
    type Hints = Shard;

    /// As in candle, only a whole tensor's shape is checked.
    fn get(
        &self,
        shape: Shape,
        name: &str,
        shard: Shard,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let Shard { dim, rank, world_size } = shard;
        if (rank, world_size) == (0, 1) {
            return self.0.load(self.0.shaped(name, shape)?, dtype, device);
        }
        let entry = self.0.entry(name)?;
        let len = entry.shape().dims().get(dim);
        let Some(len) =
            len.filter(|len| rank < world_size && len.is_multiple_of(world_size as u64))
        else {
            candle_core::bail!("{name} has the shape {}, and so no {shard:?}", entry.shape());
        };
        let size = len / world_size as u64;
        let start = size * rank as u64;
        self.0.load(&entry.slice(dim, start..start + size).map_err(Error::wrap)?, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.0.load(self.0.entry(name)?, dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}

impl fmt::Debug for ShardedSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ShardedSource({:?})", self.0.checkpoint)
    }
}
