//! Hears of uses, and answers what leaves the device and what comes next. It knows only ids, sizes
//! and costs.
//!
//! Until memory is first short, it only notes each use. From then on a [shadow cache](shadow) plays
//! each [order](order) of eviction, and real evictions follow the one that has lately cost least.
//! Prefetching follows the [history](history)'s forecast under any order, while [that pays](guesses).

mod device;
mod guesses;
mod history;
mod host;
mod order;
mod partition;
mod plan;
mod ranking;
mod record;
mod shadow;
#[cfg(test)]
mod tests;

pub(crate) use device::{Move, Policy};
pub(crate) use host::HostPolicy;
pub(crate) use record::{Id, Standing, Touch};
