use std::time::Duration;

use tensorferry_core::{Device, Kernel, Options, Registry, Result};

use crate::check::{Stop, Verdict};

/// The device under test. Each case opens it anew, with the options that the case needs.
#[derive(Clone, Debug)]
pub struct Subject {
    pub(crate) registry: Registry,
    /// Also keeps the driver started between cases.
    device: Device,
    kernels: Vec<Kernel>,
    pooling: bool,
    pub(crate) timeout: Duration,
}

impl Subject {
    /// Opens the device that `options` select.
    pub async fn new(registry: Registry, options: Options) -> Result<Self> {
        let device = registry.open(options).await?;
        let timeout = Duration::from_secs(120);
        Ok(Self { device, registry, kernels: Vec::new(), pooling: true, timeout })
    }

    /// Hands over the [kernels](crate#kernels) for the device's platform.
    #[must_use]
    pub fn kernels(mut self, kernels: Vec<Kernel>) -> Self {
        self.kernels = kernels;
        self
    }

    /// With `false`, no case has [`Options::pooling`], for running the suite under a memory checker.
    #[must_use]
    pub fn pooling(mut self, pooling: bool) -> Self {
        self.pooling = pooling;
        self
    }

    /// Sets when a case counts as hung. The default is two minutes, and an exhaustive case gets ten
    /// times as long.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The device that was selected.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn kernel(&self, name: &str) -> Verdict<&Kernel> {
        let found = self.kernels.iter().find(|kernel| kernel.name() == name);
        found.ok_or_else(|| {
            Stop::Failed(format!("the backend has handed over no kernel named {name:?}"))
        })
    }

    pub(crate) async fn open(&self) -> Result<Device> {
        self.open_with(Options::new()).await
    }

    pub(crate) async fn open_with_budget(&self, bytes: u64) -> Result<Device> {
        self.open_with(Options::new().budget(bytes)).await
    }

    pub(crate) async fn open_with(&self, options: Options) -> Result<Device> {
        let options = if self.pooling { options } else { options.pooling(false) };
        self.registry.open(options.device(self.device.id())).await
    }
}
