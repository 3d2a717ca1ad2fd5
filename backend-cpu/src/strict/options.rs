use std::time::Duration;

use tensorferry_core::GIB;

/// What a [`Strict`](super::Strict) card is like.
#[derive(Clone, Debug)]
#[must_use]
pub struct StrictOptions {
    pub(super) seed: u64,
    pub(super) memory: u64,
    pub(super) tells_memory: bool,
    pub(super) maps_pages: bool,
    pub(super) is_like_wgpu: bool,
    pub(super) patience: Duration,
}

impl Default for StrictOptions {
    fn default() -> Self {
        Self {
            seed: 0,
            memory: 8 * GIB,
            tells_memory: true,
            maps_pages: false,
            is_like_wgpu: false,
            patience: Duration::from_millis(250),
        }
    }
}

impl StrictOptions {
    /// A discrete card of 8 GiB with separate streams, pinned memory and unified memory, and seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Picks the interleaving.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Sets the card's memory, past which allocations are refused.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = bytes;
        self
    }

    /// With `false` the card keeps its size to itself, so a device has no budget by default.
    pub fn tells_memory(mut self, tells: bool) -> Self {
        self.tells_memory = tells;
        self
    }

    /// With `true` the pool maps pages into one range of addresses, as it does on CUDA.
    pub fn maps_pages(mut self, maps: bool) -> Self {
        self.maps_pages = maps;
        self
    }

    /// Imitates WebGPU's default limits: one queue, buffers of 256 MiB, 8 bindings of 128 MiB,
    /// 65,535 workgroups a dimension, and no addresses, pinned memory, unified memory or packing.
    /// The card does not tell its memory.
    pub fn wgpu_limits(self) -> Self {
        Self { is_like_wgpu: true, tells_memory: false, maps_pages: false, ..self }
    }

    /// Work advances while completions are polled. After this long without that, by default 250 ms,
    /// a thread runs what is left, since the program may be waiting in some other way. A program that
    /// pauses for longer does not replay.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }
}
