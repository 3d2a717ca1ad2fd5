//! The errors that say why the device has no room.

use std::cmp::Reverse;

use super::{Buffer, Key, Table};
use crate::error::{Error, ErrorKind, Holder, Shortage};

const HOLDERS_SHOWN: usize = 5;
/// The largest holders are looked for among this many, none of which is under half the size of one
/// that is left out.
const HOLDERS_SEEN: usize = 1024;

pub(crate) fn short_of(
    table: &Table,
    kind: ErrorKind,
    cause: &str,
    requested: u64,
    capacity: u64,
) -> Error {
    let totals = table.totals();
    let charged = table.limits().charged;
    let shortage = Shortage {
        requested,
        capacity,
        leased: totals.leased + charged,
        live: totals.used + charged,
        cached: table.limits().reserved.saturating_sub(totals.used),
    };
    Error::short_of(kind, cause, shortage, largest_holders(table))
}

/// Why the buffers cannot be on the device together. `refusal` is the driver's.
pub(super) fn refuse(
    table: &Table,
    keys: impl Iterator<Item = Key>,
    refusal: Option<Error>,
) -> Error {
    let limits = table.limits();
    let pooled = keys.map(|key| &table[key]).filter(|buffer| !buffer.is_fixed());
    let sizes: Vec<_> = pooled.map(|buffer| limits.rounded(buffer.size())).collect();
    let requested = sizes.iter().copied().fold(0, u64::saturating_add);
    let mut capacity = limits.whole;
    let (kind, cause) = if requested > capacity {
        (ErrorKind::NeverFits, "this can never fit the device's budget".into())
    } else if sizes.iter().any(|&size| size > limits.largest_block) {
        capacity = limits.largest_block;
        (ErrorKind::NeverFits, "this can never fit the device's largest allocation".into())
    } else if let Some(refusal) = refusal {
        (refusal.kind(), format!("the driver refused memory within the budget ({refusal})"))
    } else if table.totals().leased + limits.charged > 0 {
        (ErrorKind::FullNow, "the device is full now, until leases end".into())
    } else {
        let cause = "rounded to whole regions, this can never fit the device's budget";
        (ErrorKind::NeverFits, cause.into())
    };
    short_of(table, kind, &cause, requested, capacity)
}

fn largest_holders(table: &Table) -> Vec<Holder> {
    let is_leased = |buffer: &Buffer| buffer.is_leased() || buffer.is_fixed();
    let mut holders: Vec<_> = table.residents().take(HOLDERS_SEEN).collect();
    holders.sort_by_key(|buffer| Reverse((buffer.block_size(), is_leased(buffer))));
    let holder = |buffer: &Buffer| Holder {
        description: buffer.describe(),
        bytes: buffer.block_size(),
        leased: is_leased(buffer),
    };
    holders.into_iter().take(HOLDERS_SHOWN).map(holder).collect()
}
