//! The requests that are to fail or wait.

use std::collections::HashMap;
use std::sync::Arc;

use tensorferry_core::backend::Signal;
use tensorferry_core::{Error, ErrorKind};

/// Something that the library asks of a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Request {
    /// Any of the others.
    Any,
    /// Device or unified memory, or a page of it. Pools ask seldom: with
    /// [`Options::pooling`](tensorferry_core::Options::pooling) off, each tensor is a request.
    Allocate,
    /// Pinned memory.
    Pin,
    /// Any of the three copies.
    Copy,
    /// A copy from the host.
    CopyToDevice,
    /// A copy to the host.
    CopyToHost,
    /// A copy within the card.
    CopyOnDevice,
    /// Filling with zeros.
    Zero,
    /// A checksum.
    Checksum,
    /// Measuring, packing or unpacking a swapped tensor.
    Pack,
    /// Compiling a kernel.
    Compile,
    /// Launching a kernel.
    Launch,
    /// Making a stream.
    CreateStream,
    /// Making one stream wait for another.
    Wait,
}

impl Request {
    fn covers(self, made: Self) -> bool {
        let is_copy = matches!(made, Self::CopyToDevice | Self::CopyToHost | Self::CopyOnDevice);
        self == made || self == Self::Any || (self == Self::Copy && is_copy)
    }

    pub(super) fn refusal(self) -> Error {
        let is_memory = matches!(self, Self::Allocate | Self::Pin);
        let kind = if is_memory { ErrorKind::OutOfMemory } else { ErrorKind::Backend };
        Error::new(kind, format!("injected fault in {self:?}"))
    }
}

/// How a request fails. Memory fails as `OutOfMemory`, and the rest as `Backend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// The call returns an error.
    Refuse,
    /// So do all later such calls.
    RefuseFromThenOn,
    /// The operation is queued, fills what it should write with poison, and fails when its turn
    /// comes. A request that queues no work is refused.
    FailLater,
    /// Every open device is lost at this call.
    LoseDevice,
}

/// Holds an operation back until this is dropped.
#[derive(Debug, Default)]
#[must_use = "dropping the gate opens it"]
pub struct Gate(Arc<Signal>);

impl Gate {
    pub(super) fn event(&self) -> Arc<Signal> {
        self.0.clone()
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.finish(Ok(()));
    }
}

#[derive(Clone)]
pub(super) enum Lever {
    Fail(Fault),
    Hold(Arc<Signal>),
}

#[derive(Default)]
pub(super) struct Faults {
    counts: HashMap<Request, u64>,
    /// Each with the number of requests that it has yet to let through.
    levers: Vec<(Request, u64, Lever)>,
}

impl Faults {
    pub fn set(&mut self, request: Request, skip: u64, lever: Lever) {
        self.levers.push((request, skip, lever));
    }

    pub fn count(&self, request: Request) -> u64 {
        self.counts.iter().filter(|(made, _)| request.covers(**made)).map(|(_, count)| count).sum()
    }

    /// Counts a request, and returns the first lever that it pulls.
    pub fn pull(&mut self, made: Request) -> Option<Lever> {
        *self.counts.entry(made).or_default() += 1;
        let mut pulled = None;
        self.levers.retain_mut(|(request, skip, lever)| {
            if !request.covers(made) || (*skip == 0 && pulled.is_some()) {
                return true;
            }
            if *skip > 0 {
                *skip -= 1;
                return true;
            }
            matches!(pulled.insert(lever.clone()), Lever::Fail(Fault::RefuseFromThenOn))
        });
        pulled
    }
}
