//! Where each buffer's value is, and who holds it: a synchronous state machine.
//!
//! Nothing here does I/O, calls a driver, reads a clock or awaits. A transition that needs any of
//! that leaves an [`Effect`], which the mover carries out after unlocking. An effect that moves bytes
//! carries a [`Hold`], and reports back by releasing it, whether it has worked or not.
//!
//! [`Buffer`] has the states and their transitions. [`Table`] holds all buffers, and keeps the sums,
//! the indexes and the policy in step with them. These invariants hold between any two calls:
//!
//! - A valid value is in the buffer's block, in a backup, or in both, and every backup is current.
//! - A block is freed only while nobody holds it, and only if a backup or nothing is left to lose.
//! - A hold ends without the user, and a lease does not. So a request waits for holds, and is refused
//!   for leases.
//! - Whoever is told to wait for a [`Topic`] is woken by the next change to it.
//!
//! Room is counted in bytes. The pool turns bytes into blocks after unlocking, and where they lie too
//! scattered for that, the [`Evictor`] makes more room.

mod backup;
mod buffer;
mod effect;
mod evictor;
mod hold;
mod host_room;
mod members;
mod packing;
mod refusal;
mod request;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use backup::Backup;
pub(crate) use buffer::Buffer;
pub(crate) use effect::{Effect, Effects, Topic, Wait};
pub(crate) use evictor::{BATCH, Evictor, Progress};
pub(crate) use hold::{Access, Fixed, Hold, Key, Purpose};
pub(crate) use host_room::{Relief, relieve_host};
pub(crate) use packing::Gauge;
pub use packing::Pack;
pub(crate) use refusal::short_of;
pub(crate) use request::{Outcome, Request};
pub(crate) use table::{Occasion, Settings, Table};
