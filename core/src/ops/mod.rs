//! What can be done with a tensor's bytes, each written once, whichever tier they are in.

mod checksum;
mod copy;
mod loan;
mod read;
mod runs;
mod select;
mod strided;
mod unified;
mod write;

pub(crate) use checksum::checksum;
pub(crate) use copy::{copy, copy_from_peer};
pub(crate) use loan::{Lent, begin_loan, count_as_access};
pub(crate) use read::{read, swap_in, swap_out, to_host};
pub(crate) use select::{Source, read_selected, selected_to_host, write_selected};
pub(crate) use strided::Scratch;
pub(crate) use unified::{advise, settle};
pub(crate) use write::{load, reserve, write};
