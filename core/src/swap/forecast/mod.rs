//! What will be used next, and what follows from that. Nothing here moves a byte.

mod history;
mod plan;
mod ranking;

pub(super) use history::History;
pub(super) use plan::{Member, choose_kept};
pub(super) use ranking::{Outlook, Rank, Ranking, Role, Stamp};
