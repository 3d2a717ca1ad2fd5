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

/// The share of the latest swap-ins that must have been the bottleneck. Kernels of uneven length let some
/// uploads queue up even while the link has time to spare.
const LEAST_LINK_BOUND: f32 = 0.8;
/// About so many swap-ins count as the latest.
const SAMPLES: f32 = 16.0;
/// For each byte that `Auto` repacks, so many are swapped in, which spreads the cost over as many passes.
const REPACKING_PACE: u64 = 3;

/// Whether swapped tensors are compressed, losslessly, on devices with
/// [`Capabilities::packing`](crate::Capabilities::packing). Elsewhere they always travel raw.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pack {
    /// Only where that is faster: tensors of 4 MiB or more that shrink by a fifth, on devices with
    /// [`Capabilities::fast_packing`](crate::Capabilities::fast_packing), unless it finds that
    /// kernels are the bottleneck and the link has time to spare.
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

/// What [`Pack::Auto`] has measured. Until it hears otherwise, the link is the bottleneck.
#[derive(Default)]
pub(crate) struct Gauge {
    /// The share of the latest swap-ins that found the link idle and kernels running.
    kernel_bound: f32,
    /// The bytes to swap in before the next repacking.
    debt: u64,
}

impl Gauge {
    /// Whether a swap-in of this size is to be [noted](Self::note_swap_in).
    pub fn samples(pack: Pack, size: u64) -> bool {
        pack == Pack::Auto && pack.suits(size)
    }

    pub fn note_swap_in(&mut self, size: u64, is_kernel_bound: bool) {
        self.kernel_bound += (f32::from(u8::from(is_kernel_bound)) - self.kernel_bound) / SAMPLES;
        self.debt = self.debt.saturating_sub(size);
    }

    pub fn is_link_bound(&self) -> bool {
        1.0 - self.kernel_bound >= LEAST_LINK_BOUND
    }

    /// Whether a raw copy of this size may be repacked now. If so, it counts as done.
    pub(super) fn admit_repacking(&mut self, pack: Pack, size: u64) -> bool {
        let is_admitted = pack != Pack::Auto || (self.debt == 0 && self.is_link_bound());
        self.debt += u64::from(is_admitted && pack == Pack::Auto) * size * REPACKING_PACE;
        is_admitted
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

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 30 tensors are repacked as they pass, if every `period`th finds kernels running.
    fn repacked(gauge: &mut Gauge, pack: Pack, period: usize) -> usize {
        let passes = |number: &usize| {
            gauge.note_swap_in(LEAST_AUTO_SIZE, number.is_multiple_of(period));
            gauge.admit_repacking(pack, LEAST_AUTO_SIZE)
        };
        (1..=30).filter(passes).count()
    }

    #[test]
    fn auto_repacks_a_third_of_a_pass_and_only_while_the_link_is_the_bottleneck() {
        let mut gauge = Gauge::default();
        assert_eq!(repacked(&mut gauge, Pack::Auto, 10), 10);
        repacked(&mut gauge, Pack::Auto, 2);
        assert_eq!(repacked(&mut gauge, Pack::Auto, 2), 0);
        assert_eq!(repacked(&mut gauge, Pack::On, 1), 30);
        repacked(&mut gauge, Pack::Auto, usize::MAX);
        assert_eq!(repacked(&mut gauge, Pack::Auto, usize::MAX), 10);
    }
}
