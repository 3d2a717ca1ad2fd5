use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use tensorferry_core::backend::{Argument, KernelSource, Program};
use tensorferry_core::{MaybeSend, MaybeSync, PlatformId, Result};

use crate::Call;

trait Body: Fn(&Call<'_>) -> Result<()> + MaybeSend + MaybeSync {}
impl<F: Fn(&Call<'_>) -> Result<()> + MaybeSend + MaybeSync> Body for F {}

/// A kernel for the CPU: a closure that does the whole launch, on its stream's thread.
///
/// An error or a panic fails the tensors that the launch writes. The closure holds up its stream, so
/// a completion that it waits for fails.
#[derive(Clone)]
pub struct Source(Arc<dyn Body>, &'static Location<'static>);

impl Source {
    /// Wraps the closure.
    #[track_caller]
    pub fn new(body: impl Fn(&Call<'_>) -> Result<()> + MaybeSend + MaybeSync + 'static) -> Self {
        Self(Arc::new(body), Location::caller())
    }

    /// Where it was made, which is all that a backend can call it by.
    pub(crate) fn origin(&self) -> &'static Location<'static> {
        self.1
    }

    /// # Safety
    ///
    /// As for [`Call::new`].
    pub(crate) unsafe fn run(&self, grid: [u32; 3], arguments: &[Argument]) -> Result<()> {
        // SAFETY: the same contract.
        (self.0)(&unsafe { Call::new(grid, arguments) })
    }
}

impl KernelSource for Source {
    fn platform(&self) -> PlatformId {
        PlatformId::CPU
    }
}

impl Program for Source {
    /// A closure declares nothing, so [`Call`] checks each argument when it is asked for.
    fn check(&self, _: [u32; 3], _: &[Argument]) -> Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({})", self.origin())
    }
}
