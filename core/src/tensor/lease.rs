use std::fmt;

use super::Tensor;
use crate::swap::Held;

/// Holds a tensor still in device memory. A request that finds no room beside the leases fails as
/// [`FullNow`](crate::ErrorKind::FullNow).
#[must_use = "the lease ends when it is dropped"]
pub struct Lease {
    pub(super) _held: Held,
    pub(super) tensor: Tensor,
}

impl Lease {
    /// The leased tensor.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tensor.0.describe("Lease", f)
    }
}
