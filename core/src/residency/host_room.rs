//! Makes room on the host, by dropping copies that are elsewhere too and by spilling the others.

use super::{Backup, Key, Table};

/// So many copies are looked at in one step.
const PROBES: usize = 256;

/// One step towards more room on the host.
pub(crate) enum Relief {
    /// Look again: a copy has gone, or there are more to look at.
    Again,
    /// Write this copy of so many bytes to the disk, and let that [replace](super::Buffer::replace_host_copy) it.
    Spill(Key, Backup, u64),
    /// Moves have to end, which hold copies or make ones that can leave.
    Moves,
    /// Nothing can leave, but an operation will let go of tensors by itself.
    Releaser,
    Nothing,
}

/// A `newcomer` could do without the host, so only stale copies leave for it, and it waits for nothing.
/// `passed_over` counts the copies that could not leave. `queued` departures wait for room themselves.
pub(crate) fn relieve_host(
    table: &mut Table,
    newcomer: Option<Key>,
    passed_over: &mut usize,
    queued: u64,
    is_device_alive: bool,
) -> Relief {
    for _ in 0..PROBES {
        let victim = table.host_policy.victim(newcomer.map(|key| key.id));
        let Some(id) = victim.filter(|_| *passed_over < table.host_policy.len()) else {
            *passed_over = 0;
            let totals = table.totals();
            return match newcomer {
                None if totals.arrivals > 0 || totals.departures > queued => Relief::Moves,
                None if table.releasers > 0 => Relief::Releaser,
                _ => Relief::Nothing,
            };
        };
        let buffer = table.by_id(id);
        let key = buffer.key();
        // A buffer that is going needs its copy to go.
        let has_sound_block = buffer.is_on_device()
            && !buffer.is_going()
            && is_device_alive
            && buffer.last_write().is_none_or(|work| work.has_ended() && work.check().is_ok());
        match buffer.host_copy().filter(|copy| !copy.is_shared()) {
            Some(_) if buffer.has_cold_backup() || has_sound_block || buffer.is_dropped() => {
                table.update(key, |buffer, effects| buffer.drop_host_copy(effects));
                return Relief::Again;
            }
            Some(copy) if table.settings.spills => {
                return Relief::Spill(key, copy.clone(), buffer.size());
            }
            _ => {
                table.host_policy.postpone(id);
                *passed_over += 1;
            }
        }
    }
    Relief::Again
}
