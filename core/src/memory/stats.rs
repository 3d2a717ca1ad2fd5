/// A device's memory and traffic at one moment. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// The most that `reserved` can be. `None` where the device's memory is unknown and no budget
    /// was set.
    pub budget: Option<u64>,
    /// The same, or less while the driver refuses that much.
    pub effective_budget: Option<u64>,
    /// The logical size of the pooled tensors that are on the device.
    pub requested: u64,
    /// The same, rounded as the pool rounds it.
    pub live: u64,
    /// The part of `live` that is leased or kept resident.
    pub leased: u64,
    /// Unified memory.
    pub unified: u64,
    /// Device memory taken from the driver: live, cached, waiting to be freed, or unified.
    pub reserved: u64,
    /// The most that `reserved` has been.
    pub peak_reserved: u64,
    /// The most that `host_pinned` and `host_ordinary` can be together. `None` where the host's memory
    /// is unknown and no budget was set.
    pub host_budget: Option<u64>,
    /// Host memory that holds tensors: host tensors, and copies of device tensors.
    pub host_live: u64,
    /// Pinned memory taken for tensors, live or cached.
    pub host_pinned: u64,
    /// Ordinary memory taken for tensors, live or cached.
    pub host_ordinary: u64,
    /// The most that `host_pinned` and `host_ordinary` have been together.
    pub peak_host: u64,
    /// Tensor bytes in the spill file.
    pub spilled: u64,
    /// Host memory taken for staging transfers.
    pub staging: u64,
    /// How often ordinary memory was used because pinning failed or its budget was taken.
    pub pin_fallbacks: u64,
    /// Tensor bytes that crossed the link to the device. Packed ones count as they crossed.
    pub bytes_to_device: u64,
    /// Tensor bytes that crossed the link to the host.
    pub bytes_to_host: u64,
    /// Bytes written to the spill file.
    pub bytes_to_disk: u64,
    /// Bytes read from it.
    pub bytes_from_disk: u64,
    /// How often a tensor left the device to make room for another, or for a lower budget.
    pub evictions: u64,
    /// How often a tensor was brought in ahead of its use, because that use was forecast.
    pub prefetches: u64,
    /// How many of those left the device again, or were dropped, without having been used.
    pub wasted_prefetches: u64,
    /// How often a kernel was compiled.
    pub compilations: u64,
}
