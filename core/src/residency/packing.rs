//! When a tensor is packed.

use std::str::FromStr;

use crate::backend::Capabilities;
use crate::error::{Error, Result};
use crate::pack::UNIT;
use crate::units::MIB;

/// A smaller tensor has too few tiles to fill the link, and crosses it raw in the time it takes to
/// measure it.
const LEAST_AUTO_SIZE: u64 = 4 * MIB;
/// The kernels reach about 0.9 of the link, so `Auto` asks for more than makes up for that.
const LEAST_AUTO_RATIO: f64 = 1.25;

/// Whether swapped tensors are compressed, losslessly, on devices with
/// [`Capabilities::packing`](crate::Capabilities::packing). Elsewhere they always travel raw.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pack {
    /// Only where that is faster: tensors of 4 MiB or more that shrink by a fifth, on devices with
    /// [`Capabilities::fast_packing`](crate::Capabilities::fast_packing).
    #[default]
    Auto,
    /// Whatever shrinks at all.
    On,
    /// Never.
    Off,
}

impl Pack {
    /// What it comes to on a device.
    pub(crate) fn on(self, capabilities: &Capabilities) -> Self {
        let is_possible =
            capabilities.packing && (capabilities.pinned_memory || !capabilities.separate_streams);
        if is_possible && (self == Self::On || capabilities.fast_packing) {
            self
        } else {
            Self::Off
        }
    }

    /// Whether a tensor of this size is worth a try.
    pub(super) fn suits(self, size: u64) -> bool {
        match self {
            Self::Auto => size >= LEAST_AUTO_SIZE,
            Self::On => size >= 8 * UNIT,
            Self::Off => false,
        }
    }

    /// How often a raw host copy goes to the device before a packed one replaces it.
    pub(super) fn raw_trips(self) -> u64 {
        if self == Self::On { 1 } else { 2 }
    }

    pub(crate) fn is_worth(self, raw: u64, packed: u64) -> bool {
        raw as f64 > packed as f64 * if self == Self::On { 1.0 } else { LEAST_AUTO_RATIO }
    }
}

impl FromStr for Pack {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "on" => Ok(Self::On),
            "off" => Ok(Self::Off),
            _ => Err(Error::invalid(format!("{text:?} is not one of auto, on and off"))),
        }
    }
}
