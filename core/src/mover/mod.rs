//! Holds the table's lock and the queues of waiting requests, and carries out what
//! [residency](crate::residency) decides.
//!
//! Three rules keep it from hanging:
//!
//! - Unlocking is the one place that carries out effects and wakes waiters.
//! - Only tasks, which always run on, keep a hold or a turn across a wait. An operation
//!   [acquires](acquire()) its buffers, queues its work and releases them within one poll.
//! - The device's turn may wait for the host's, and never the other way round.

mod acquire;
mod backups;
mod budgets;
mod claim;
mod effects;
mod filling;
mod handover;
mod hints;
mod holds;
mod host;
mod lock;
mod packing;
mod placement;
mod promise;
mod releaser;
mod room;
mod saving;
mod stats;
mod storage;
#[cfg(test)]
mod tests;
mod turn;

pub(crate) use acquire::{
    acquire, acquire_for_upload, acquire_in_place, acquire_one, check_acquirable, request,
};
pub(crate) use backups::{backup, host_copies};
pub(crate) use budgets::{charge, fixed_storage, set_budget, set_host_budget};
pub(crate) use claim::{storage_with_free_block, upload_batch};
pub(crate) use effects::open;
pub(crate) use hints::{evict, keep_address, keep_resident, prefetch, sleep, wake};
pub(crate) use holds::{Holds, Leased};
pub(crate) use host::{allocate_host, try_allocate_host, write_to_disk};
pub(crate) use lock::{Mover, MoverOptions};
pub(crate) use packing::pack_if_swept;
pub(crate) use placement::place_if_free;
pub(crate) use promise::{Promise, promises_settled, write_backs_settled};
pub(crate) use releaser::releasing;
pub(crate) use stats::{stats, trim};
pub(crate) use storage::{Readable, Storage};
