use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::backend::{DeviceId, MemoryInfo, PlatformId};
use crate::error::{Error, Result};
use crate::mover::MoverOptions;
use crate::residency::Pack;
use crate::transfer::LinkOptions;
use crate::units::ByteSize;

/// Which device to open, and how much of it and of the host to use.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(super) device: Selector,
    pub(super) budget: Option<Budget>,
    pub(super) no_pooling: bool,
    pub(super) link: LinkOptions,
    pub(super) mover: MoverOptions,
}

impl Options {
    /// The best device, with budgets that follow the machine.
    pub fn new() -> Self {
        Self::default()
    }

    /// The defaults, changed by `TENSORFERRY_DEVICE` and `TENSORFERRY_BUDGET` where they are set
    /// and not empty. No other call reads these.
    pub fn from_env() -> Result<Self> {
        fn variable<T: FromStr<Err = Error>>(name: &str) -> Result<Option<T>> {
            let value = std::env::var_os(name).filter(|value| !value.is_empty());
            value
                .map(|value| value.to_string_lossy().parse::<T>().map_err(|e| e.context(name)))
                .transpose()
        }
        let device = variable("TENSORFERRY_DEVICE")?.unwrap_or_default();
        Ok(Self { device, budget: variable("TENSORFERRY_BUDGET")?, ..Self::default() })
    }

    /// Chooses the device: a [`PlatformId`], a [`DeviceId`], or text such as `"wgpu:1"`.
    pub fn device(mut self, device: impl Into<Selector>) -> Self {
        self.device = device.into();
        self
    }

    /// Caps the device memory that is taken from the driver, cached and rounded bytes included.
    ///
    /// The default is 90% of what is free when the device is opened, or 50% where that is the
    /// host's own memory. Where the driver does not tell, there is no cap.
    pub fn budget(mut self, budget: impl Into<Budget>) -> Self {
        self.budget = Some(budget.into());
        self
    }

    /// Caps the host memory that holds tensors, pinned and ordinary, cached bytes included. Past it,
    /// tensors go to the [spill folder](Self::spill_dir), and without one that is an error.
    ///
    /// The default is 80% of what the host has available, within its control group, and follows
    /// that as it changes. A device in the host's memory shares those 80%.
    pub fn host_budget(mut self, bytes: u64) -> Self {
        self.mover.host_budget = Some(bytes);
        self
    }

    /// Lets tensors that the host has no room for go to a file in this folder, which must exist.
    /// The file has no name, only this user can read it, and it ends with the process.
    pub fn spill_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.mover.spill_dir = Some(folder.into());
        self
    }

    /// Sets whether evicted tensors are compressed.
    pub fn pack(mut self, pack: Pack) -> Self {
        self.mover.pack = pack;
        self
    }

    /// With `false`, a tensor comes onto the device only when it is used or
    /// [asked for](crate::Tensor::prefetch), not when a cycle foretells its use.
    pub fn prefetch(mut self, prefetch: bool) -> Self {
        self.mover.no_prefetch = !prefetch;
        self
    }

    /// Caps the host memory that transfers are staged through. It is at least 64 KiB, and by
    /// default 32 to 128 MiB, following the number of threads.
    pub fn staging_budget(mut self, bytes: u64) -> Self {
        self.link.staging_budget = Some(bytes);
        self
    }

    /// Caps pinned host memory, staging included. Past it, ordinary memory is used, which is
    /// slower. The default is half of the host's available memory.
    pub fn pinned_budget(mut self, bytes: u64) -> Self {
        self.link.pinned_budget = Some(bytes);
        self
    }

    /// With `false`, each tensor is a driver allocation of its own, rounded to 16 bytes. That is
    /// slow, and lets a memory checker see where tensors end.
    pub fn pooling(mut self, pooling: bool) -> Self {
        self.no_pooling = !pooling;
        self
    }

    /// Sets how many threads share a large copy, the caller's included. The default is one for
    /// each core, less one if there are more than four, and at most 15.
    pub fn copy_threads(mut self, threads: usize) -> Self {
        self.link.threads = Some(threads);
        self
    }
}

/// Names a device: `auto`, a platform such as `cuda`, or either with an ordinal, as in `cuda:1`.
///
/// Parsing checks the form at once. Converting with `From` leaves that to opening the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector(String);

impl Selector {
    /// The platform, unless it is `auto`, and the ordinal.
    pub(super) fn parts(&self) -> Result<(Option<&str>, Option<usize>)> {
        let (name, ordinal) =
            self.0.split_once(':').map_or((&*self.0, None), |(n, o)| (n, Some(o)));
        match ordinal.map(str::parse).transpose() {
            Ok(ordinal) if !name.is_empty() => {
                Ok((Some(name).filter(|&name| name != "auto"), ordinal))
            }
            _ => Err(Error::invalid(format!(
                "{:?} is not a device: write it like auto, cpu or cuda:0",
                self.0
            ))),
        }
    }

    /// The name of the platform, or `None` for `auto`.
    pub fn platform(&self) -> Option<&str> {
        self.parts().ok()?.0
    }
}

impl Default for Selector {
    fn default() -> Self {
        "auto".into()
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let selector = Self::from(text);
        selector.parts()?;
        Ok(selector)
    }
}

impl From<&str> for Selector {
    fn from(text: &str) -> Self {
        Self(text.trim().to_ascii_lowercase())
    }
}

impl From<PlatformId> for Selector {
    fn from(platform: PlatformId) -> Self {
        Self(platform.to_string())
    }
}

impl From<DeviceId> for Selector {
    fn from(device: DeviceId) -> Self {
        Self(device.to_string())
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// An amount of device memory. It parses from a [`ByteSize`] or from a share such as `50%`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Budget {
    /// This many bytes.
    Bytes(u64),
    /// This many percent, above 0 and up to 100, of what is free when the device is opened.
    Percent(f64),
}

impl Budget {
    pub(super) fn in_bytes(self, memory: Option<MemoryInfo>) -> Result<u64> {
        match (self.checked()?, memory) {
            (Self::Bytes(bytes), _) => Ok(bytes),
            (Self::Percent(percent), Some(memory)) => {
                Ok((memory.free as f64 * percent / 100.0) as u64)
            }
            (Self::Percent(percent), None) => Err(Error::invalid(format!(
                "this device does not tell its memory, so give the budget in bytes, not as {percent}%"
            ))),
        }
    }

    fn checked(self) -> Result<Self> {
        match self {
            Self::Bytes(0) => Err(Error::invalid("a budget of 0 bytes holds nothing")),
            Self::Percent(percent) if !(percent > 0.0 && percent <= 100.0) => Err(Error::invalid(
                format!("a budget of {percent}% is not above 0% and up to 100%"),
            )),
            _ => Ok(self),
        }
    }
}

impl From<u64> for Budget {
    fn from(bytes: u64) -> Self {
        Self::Bytes(bytes)
    }
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let budget = match text.trim().strip_suffix('%').map(|number| number.trim().parse()) {
            Some(Ok(percent)) => Self::Percent(percent),
            Some(Err(_)) => {
                return Err(Error::invalid(format!("{text:?} is not a share: write it like 50%")));
            }
            None => Self::Bytes(text.parse::<ByteSize>()?.0),
        };
        budget.checked()
    }
}
