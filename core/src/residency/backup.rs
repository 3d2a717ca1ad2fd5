//! A buffer's whole and current value, away from the device.

use std::sync::Arc;

use crate::error::Result;
use crate::memory::{HostBlock, Spilled};
use crate::transfer::{Input, Packed, ReadAt};

#[derive(Clone)]
pub(crate) enum Backup {
    Raw(Arc<HostBlock>),
    Packed(Arc<Packed>),
    Spilled(Arc<Spilled>),
    /// A checkpoint, or any other source that the user has attached.
    Source(Arc<dyn ReadAt>),
    /// What a buffer that was never written reads as.
    Zeros,
}

impl Backup {
    pub fn input(&self) -> Input<'_> {
        match self {
            Self::Raw(block) => Input::block(block),
            Self::Packed(packed) => Input::packed(packed),
            Self::Spilled(spilled) => Input::spilled(spilled),
            Self::Source(source) => Input::source(&**source),
            Self::Zeros => Input::source(&Zeros),
        }
    }

    pub fn host_block(&self) -> Option<&Arc<HostBlock>> {
        match self {
            Self::Raw(block) => Some(block),
            Self::Packed(packed) => Some(&packed.block),
            Self::Spilled(_) | Self::Source(_) | Self::Zeros => None,
        }
    }

    /// Whether reading it costs no more than copying.
    pub fn is_plain(&self) -> bool {
        matches!(self, Self::Raw(_) | Self::Zeros)
    }

    /// Whether reading it is slower than reading a host copy.
    pub fn is_cold(&self) -> bool {
        matches!(self, Self::Spilled(_) | Self::Source(_))
    }

    /// Whether dropping it would free no host memory.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Packed(packed) if Arc::strong_count(packed) > 1)
            || self.host_block().is_some_and(|block| Arc::strong_count(block) > 1)
    }
}

struct Zeros;

impl ReadAt for Zeros {
    fn read_at(&self, _: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.fill(0);
        Ok(())
    }
}
