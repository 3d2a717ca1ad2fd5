//! The arithmetic of slices, permutations, gathers and casts. It knows no device.
//!
//! A [`Plan`] says where each element of a result comes from, as [`Strides`] into its sources. Two
//! sets of strides make a [`StridedCopy`], which a backend or the host runs.

mod cast;
mod copy;
mod host;
mod plan;
mod strides;

pub(crate) use copy::End;
pub use copy::{StridedAxis, StridedCopy};
pub(crate) use plan::Part;
pub use plan::Plan;
pub(crate) use strides::{Strides, checked_rows, slabs};
