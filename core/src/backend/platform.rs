use std::fmt;
use std::sync::Arc;

use super::Executor;
use crate::error::Result;
use crate::portable::{BoxFuture, MaybeSend, MaybeSync};

/// The name under which a platform and its parts are registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PlatformId(&'static str);

impl PlatformId {
    /// NVIDIA GPUs, through their driver.
    pub const CUDA: Self = Self("cuda");
    /// Vulkan, Metal, DX12, GL and WebGPU.
    pub const WGPU: Self = Self("wgpu");
    /// The host's own memory and cores.
    pub const CPU: Self = Self("cpu");
    /// The platforms that ship with tensorferry, best first. Each has a Cargo feature of its name.
    pub const BUILT_IN: &[Self] = &[Self::CUDA, Self::WGPU, Self::CPU];

    /// Names a platform. Users type the name, so keep it to lower-case letters, digits and `-`.
    pub const fn new(name: &'static str) -> Self {
        Self(name)
    }

    /// The name.
    pub const fn name(self) -> &'static str {
        self.0
    }
}

impl fmt::Display for PlatformId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

/// One device of one platform. It prints as `cuda:0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId {
    platform: PlatformId,
    ordinal: usize,
}

impl DeviceId {
    /// Names the device at `ordinal` in the platform's list.
    pub const fn new(platform: PlatformId, ordinal: usize) -> Self {
        Self { platform, ordinal }
    }

    /// The platform.
    pub const fn platform(self) -> PlatformId {
        self.platform
    }

    /// The place in the platform's list.
    pub const fn ordinal(self) -> usize {
        self.ordinal
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.platform, self.ordinal))
    }
}

/// What stands behind a device, which decides whether `auto` takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU or another accelerator.
    Hardware,
    /// An imitation of a GPU, which is only opened by name.
    Software,
    /// The host itself, which `auto` takes last.
    Cpu,
}

/// A device as its platform lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    id: DeviceId,
    name: String,
    kind: DeviceKind,
}

impl DeviceInfo {
    /// Describes a device.
    pub fn new(id: DeviceId, name: impl Into<String>, kind: DeviceKind) -> Self {
        Self { id, name: name.into(), kind }
    }

    /// What to pass to [`Options::device`](crate::Options::device) to open it.
    pub fn id(&self) -> DeviceId {
        self.id
    }

    /// The name that its driver gives it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What stands behind it.
    pub fn kind(&self) -> DeviceKind {
        self.kind
    }
}

/// A family of devices behind one driver or API.
pub trait Platform: MaybeSend + MaybeSync + 'static {
    /// The id to register under.
    fn id(&self) -> PlatformId;

    /// Lists the devices.
    ///
    /// - List the best first, with ordinals that count from 0.
    /// - With none to list, return an [`Unavailable`](crate::ErrorKind::Unavailable) error that
    ///   says why. A missing driver must not panic.
    fn devices(&self) -> BoxFuture<'_, Result<Vec<DeviceInfo>>>;

    /// Opens a listed device. Each call gives an executor of its own.
    fn open(&self, ordinal: usize) -> BoxFuture<'_, Result<Arc<dyn Executor>>>;
}
