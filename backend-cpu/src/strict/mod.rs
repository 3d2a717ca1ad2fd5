//! A simulated card that finds the races and faults which a real one shows only sometimes.

mod accesses;
mod allocator;
mod faults;
mod latest;
mod memory;
mod options;
mod order;
mod platform;
mod schedule;
mod stream;
mod violation;
mod world;

use std::fmt;
use std::sync::Arc;

pub use faults::{Fault, Gate, Request};
pub use options::StrictOptions;
use tensorferry_core::{Completion, Device, Error, ErrorKind, Options, Registry, Result};
pub use violation::{Violation, ViolationKind};

use self::faults::Lever;
use self::world::World;

/// A simulated card for tests, which runs the CPU's kernels. Clones are the same card.
///
/// - Its streams and the library's background work advance in an order that a seed picks. A program
///   on one thread, without `on_done`, runs the same way each time.
/// - It knows which operations are ordered, so it reports a race whether or not the race was lost.
///   The later operation fails.
/// - Device memory that is new or freed holds [`POISON`](Self::POISON).
/// - It fails requests, holds them back, or loses its devices when it is told to.
///
/// ```
/// use tensorferry_backend_cpu::strict::{Fault, Request, Strict, StrictOptions};
/// use tensorferry_core::Options;
///
/// # fn main() -> tensorferry_core::Result<()> {
/// let card = Strict::new(StrictOptions::new().seed(7));
/// let device = card.open(Options::new()).wait()?;
/// let tensor = device.upload([1u32, 2, 3], [3]).wait()?;
///
/// card.fail(Request::CopyToHost, 0, Fault::Refuse);
/// assert!(tensor.to_vec::<u32>().wait().is_err());
/// assert_eq!(tensor.to_vec::<u32>().wait()?, [1, 2, 3]);
///
/// drop((tensor, device));
/// card.finish()
/// # }
/// ```
#[derive(Clone)]
pub struct Strict(Arc<World>);

impl Strict {
    /// Each byte of memory that holds no value. As a float of 16 bits or more, it is a NaN.
    pub const POISON: u8 = 0xff;

    /// Makes a card.
    pub fn new(options: StrictOptions) -> Self {
        Self(World::new(options))
    }

    /// Opens a device on the card. All of them share its memory.
    pub fn open(&self, options: Options) -> Completion<'static, Device> {
        let mut registry = Registry::new();
        self.register(&mut registry).expect("the registry is empty");
        registry.open(options)
    }

    /// Registers the card as [`PlatformId::CPU`](tensorferry_core::PlatformId::CPU), in place of
    /// the plain backend.
    pub fn register(&self, registry: &mut Registry) -> Result<()> {
        platform::register(&self.0, registry)
    }

    /// Lets `skip` such requests through, and makes the next one fail.
    pub fn fail(&self, request: Request, skip: u64, fault: Fault) {
        self.0.lock().faults.set(request, skip, Lever::Fail(fault));
    }

    /// Holds the next such operation back, and its stream with it, until the gate is dropped.
    /// Only a request that a stream queues can be held.
    pub fn hold(&self, request: Request) -> Gate {
        let gate = Gate::default();
        self.0.lock().faults.set(request, 0, Lever::Hold(gate.event()));
        gate
    }

    /// Loses every device that is open. One that is opened later works.
    pub fn lose_device(&self) {
        self.0.lock().losses += 1;
    }

    /// Changes how much memory the card has, as another program would by taking some.
    pub fn set_memory(&self, bytes: u64) {
        self.0.lock().heap.capacity = bytes;
    }

    /// How much of the card's memory is allocated.
    pub fn memory_in_use(&self) -> u64 {
        self.0.lock().heap.in_use
    }

    /// How many such requests there have been, failed ones included.
    pub fn count(&self, request: Request) -> u64 {
        self.0.lock().faults.count(request)
    }

    /// A digest of what has run so far, and in which order. A replay has the same.
    pub fn interleaving(&self) -> u64 {
        self.0.lock().schedule.digest()
    }

    /// Runs all queued and background work that no gate holds back.
    pub fn settle(&self) {
        self.0.run_until_idle();
    }

    /// The violations so far. Only the first 100 are kept.
    pub fn violations(&self) -> Vec<Violation> {
        self.0.lock().violations.list()
    }

    /// For the end of a test, when its devices and tensors are dropped: reports memory that is still
    /// allocated as leaked, and returns an error that lists every violation.
    pub fn finish(&self) -> Result<()> {
        self.settle();
        self.0.report_leaks();
        let listed: Vec<_> = self.violations().iter().map(Violation::to_string).collect();
        if listed.is_empty() {
            return Ok(());
        }
        let message = format!("with seed {}: {}", self.0.options.seed, listed.join("; "));
        Err(Error::new(ErrorKind::Backend, message))
    }
}

impl fmt::Debug for Strict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Strict").field(&self.0.options).finish()
    }
}
