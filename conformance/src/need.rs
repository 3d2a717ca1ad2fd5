//! The only way for a case to end as unsupported: the device itself reports what it lacks.

use tensorferry_core::{ByteSize, Device};

use crate::check::{Stop, Verdict};

#[derive(Clone, Copy)]
pub(crate) enum Need {
    Addresses,
    Checksum,
    Compiler,
    FastPacking,
    Packing,
    Pooling,
    StableAddresses,
    StridedCopies,
    UnifiedMemory,
    /// Room for one tensor of this many bytes.
    Room(u64),
}

/// What a device lacks. Only [`require`] makes one.
pub(crate) struct Lack(String);

impl From<Lack> for String {
    fn from(lack: Lack) -> Self {
        lack.0
    }
}

pub(crate) fn require(device: &Device, need: Need) -> Verdict {
    let capabilities = device.capabilities();
    let (has, what) = match need {
        Need::Addresses => (capabilities.addresses, "addresses".into()),
        Need::Checksum => (capabilities.checksum, "checksums".into()),
        Need::Compiler => (device.has_compiler(), "a compiler".into()),
        Need::FastPacking => (capabilities.fast_packing, "fast packing".into()),
        Need::Packing => (capabilities.packing, "packing".into()),
        Need::Pooling => (capabilities.pooling, "pooling".into()),
        Need::StableAddresses => (capabilities.stable_addresses, "stable addresses".into()),
        Need::StridedCopies => (capabilities.strided_copies, "strided copies".into()),
        Need::UnifiedMemory => (capabilities.unified_memory, "unified memory".into()),
        Need::Room(bytes) => {
            let most = capabilities.max_allocation.min(device.stats().budget.unwrap_or(u64::MAX));
            (bytes <= most, format!("room for a tensor of {}", ByteSize(bytes)))
        }
    };
    if has { Ok(()) } else { Err(Stop::Unsupported(Lack(what))) }
}
