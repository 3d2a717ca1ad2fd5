//! Where bytes lie: pools that cut a backend's regions into blocks, within a budget.

mod anchored;
mod bins;
mod device_pool;
mod direct;
mod free_list;
mod host_pool;
mod mapped;
mod regions;
mod request;
mod spill;
mod stats;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use enum_dispatch::enum_dispatch;

pub(crate) use device_pool::{Allocation, DevicePool, Limits, Place, PoolSource, Wanted};
use direct::Unpooled;
pub(crate) use free_list::{FreeList, NodeId};
pub(crate) use host_pool::{HostBlock, HostPool, Pinning};
use mapped::MappedPool;
use regions::RegionPool;
pub(crate) use spill::{SpillFile, Spilled};
pub use stats::Stats;

use crate::backend::{ALIGNMENT, Signal, Span};
use crate::error::Error;
use crate::order::{Fence, Fences};

/// What a request for `size` bytes takes from a pool.
pub(crate) fn rounded(size: u64) -> u64 {
    size.next_multiple_of(ALIGNMENT)
}

/// A piece of a pool, which must be given back to it.
pub(crate) struct Block {
    pub span: Span,
    node: NodeId,
    /// Whether it is a whole region, made for one request.
    pub dedicated: bool,
    pub is_anchored: bool,
}

#[cfg(test)]
impl Block {
    pub fn of(span: Span) -> Self {
        Self { span, node: NodeId::MIN, dedicated: false, is_anchored: false }
    }
}

/// Why a pool could not grow.
pub(crate) enum NoRoom {
    /// The budget is taken.
    Full,
    /// Free memory must go back to the driver first, and queued work still uses it.
    Until(Fence),
    /// The driver said no.
    Refused(Error),
    /// The driver has yet to say.
    Unconfirmed(Arc<Signal>),
}

impl NoRoom {
    /// The driver's refusal, unless it is about to get memory back.
    fn refused(error: Error, held_up: Option<Fence>) -> Self {
        held_up.map_or(Self::Refused(error), Self::Until)
    }
}

/// Finds a fence that the device has not reached.
type Pending<'a> = &'a dyn Fn(&Fences) -> Option<Fence>;

/// A kind of pool. Sizes are rounded, and never zero.
#[enum_dispatch]
trait Backing {
    /// Takes a block from free memory in constant time, with the fences of its earlier uses.
    fn take(&mut self, size: u64) -> Option<(Block, Fences)>;

    /// As `take`, for a block that is a whole region, where the pool has regions.
    fn take_alone(&mut self, size: u64) -> Option<(Block, Fences)> {
        self.take(size)
    }

    /// Frees a block in constant time.
    fn give(&mut self, block: Block, uses: Fences);

    /// Gets memory from the driver, so that `take(size)` succeeds with at most `limit` bytes reserved.
    fn grow(&mut self, size: u64, limit: u64, pending: Pending<'_>) -> Result<(), NoRoom>;

    /// As `grow`, for `take_alone`.
    fn grow_alone(&mut self, size: u64, limit: u64, pending: Pending<'_>) -> Result<(), NoRoom> {
        self.grow(size, limit, pending)
    }

    /// Returns all the free memory that it can to the driver, and names what holds up the rest.
    fn trim(&mut self, pending: Pending<'_>) -> Option<Fence>;

    /// Returns the freed blocks that queued work has left by now, if it caches none.
    fn collect(&mut self, _pending: Pending<'_>) {}

    /// Bytes taken from the driver.
    fn reserved(&self) -> u64;

    /// What is reserved is a multiple of this.
    fn unit(&self) -> u64;

    /// Requests are multiples of this.
    fn rounding(&self) -> u64 {
        ALIGNMENT
    }

    /// Whether a freed block can serve another request.
    fn caches(&self) -> bool {
        true
    }

    /// Adapts to a new budget, as far as it can while it has blocks out.
    fn retune(&mut self, _budget: u64) {}

    /// Whether that was far enough.
    fn suits(&self, _budget: u64) -> bool {
        true
    }
}

#[enum_dispatch(Backing)]
#[expect(clippy::large_enum_variant, reason = "a device has one")]
enum AnyBacking {
    RegionPool,
    MappedPool,
    Unpooled,
}
