//! Budgets that change while the device is open.

use std::sync::Arc;
use std::time::Duration;

use web_time::Instant;

use super::Swap;
use super::placement::Obstacle;
use super::saving::Departure;
use super::table::Table;
use crate::backend::host_memory;
use crate::error::{Error, ErrorKind, Result};
use crate::units::ByteSize;

/// How long a reading of the host's available memory is trusted.
const FRESH_FOR: Duration = Duration::from_millis(250);

/// Where the host's budget comes from.
#[derive(Clone, Copy)]
pub(super) enum HostLimit {
    Given,
    /// It follows the available memory, which was last read then.
    Following(Option<Instant>),
}

/// The default budget of a host on which we have `ours` bytes and could get `available` more.
/// `device` is what a device in the same memory has reserved, and its budget.
fn default_host_budget(available: u64, ours: u64, device: Option<(u64, u64)>) -> u64 {
    let (reserved, budget) = device.unwrap_or_default();
    let all = available + ours + reserved;
    (all / 5 * 4).saturating_sub(budget.min(all / 2).max(reserved))
}

impl Table {
    /// Evicts and trims until the pool has reserved at most `target`. With no obstacle, leases are
    /// all that stands in the way.
    pub fn shrink_to(
        &mut self,
        target: u64,
        reason: &'static str,
        victims: &mut Vec<Departure>,
    ) -> Result<(), Option<Obstacle>> {
        while self.pool.reserved() > target {
            let held_up = self.pool.trim(&self.streams);
            let excess = self.pool.reserved().saturating_sub(target);
            if excess == 0 {
                break;
            } else if let Some(fence) = held_up {
                return Err(Some(Obstacle::Fence(fence)));
            }
            let live = self.pool.live;
            while live - self.pool.live + self.totals.leaving < excess
                && let Some((id, _)) = self.victim(false)
            {
                self.evictions += 1;
                victims.extend(self.evict(id, reason));
            }
            if self.pool.live == live {
                return Err(self.passing_obstacle());
            }
        }
        Ok(())
    }

    /// What ends by itself and may leave more room, if anything does.
    pub fn passing_obstacle(&self) -> Option<Obstacle> {
        (self.totals.pins > 0 || self.retiring > 0).then_some(Obstacle::Pins(self.epoch))
    }

    fn try_set_budget(
        &mut self,
        budget: u64,
        victims: &mut Vec<Departure>,
    ) -> Result<Result<(), Obstacle>> {
        let held = |table: &Self| {
            let cause = "the budget cannot be that low now, until leases end";
            table.short_of(
                ErrorKind::FullNow,
                cause,
                table.pool.reserved().min(table.totals.leased),
                budget,
            )
        };
        if self.totals.leased + self.pool.charged > budget {
            return Err(held(self));
        }
        self.discard_plan();
        self.is_draining = !self.pool.suits(budget) && self.totals.leased == 0;
        if self.is_draining {
            match self.shrink_to(0, "lower budget", victims) {
                Ok(()) => self.pool.rebuild(budget),
                Err(Some(obstacle)) => return Ok(Err(obstacle)),
                Err(None) => {}
            }
        }
        self.pool.set_budget(budget);
        match self.shrink_to(self.pool.capacity(), "lower budget", victims) {
            Ok(()) => Ok(Ok(())),
            Err(obstacle) => obstacle.map(Err).ok_or_else(|| held(self)),
        }
    }
}

impl Swap {
    /// On a failure, the earlier budget holds again.
    pub async fn set_budget(self: &Arc<Self>, budget: u64) -> Result<()> {
        let earlier = self.lock().pool.budget();
        let outcome = self.find_room(|table, victims| table.try_set_budget(budget, victims)).await;
        let mut table = self.lock();
        if outcome.is_err() {
            table.pool.set_budget(earlier);
        }
        table.is_draining = false;
        table.announce_release();
        drop(table);
        if let HostLimit::Following(read_at) = &mut *self.host_limit.lock() {
            *read_at = None;
        }
        outcome
    }

    /// On a failure, the earlier budget holds again.
    pub async fn set_host_budget(self: &Arc<Self>, budget: u64) -> Result<()> {
        let (host, earlier_budget) = (&self.link.host, self.link.host.usage().budget);
        let earlier = self.replace_host_limit(HostLimit::Given, budget);
        let shrinking = async {
            let mut can_relieve = true;
            while host.usage().reserved() > budget {
                host.trim();
                if host.usage().reserved() > budget && !can_relieve {
                    let [budget, live] = [budget, host.live()].map(ByteSize);
                    let message = format!(
                        "a host budget of {budget} cannot hold the {live} that cannot be spilled"
                    );
                    return Err(Error::new(ErrorKind::FullNow, message));
                }
                can_relieve = host.usage().reserved() <= budget || self.relieve_host(false).await?;
            }
            Ok(())
        };
        shrinking.await.inspect_err(|_| _ = self.replace_host_limit(earlier, earlier_budget))
    }

    fn replace_host_limit(&self, limit: HostLimit, budget: u64) -> HostLimit {
        let mut current = self.host_limit.lock();
        self.link.host.set_budget(budget);
        std::mem::replace(&mut current, limit)
    }

    pub(super) fn follow_available_memory(self: &Arc<Self>) {
        let is_stale = |limit: &HostLimit| matches!(limit, HostLimit::Following(at) if at.is_none_or(|at| at.elapsed() > FRESH_FOR));
        if !is_stale(&self.host_limit.lock()) {
            return;
        }
        let device = self.capabilities.shares_host_memory.then(|| {
            let table = self.lock();
            (table.pool.reserved() + table.pool.charged, table.pool.budget())
        });
        let (host, mut limit) = (&self.link.host, self.host_limit.lock());
        if is_stale(&limit) {
            let budget =
                |available| default_host_budget(available, host.usage().reserved(), device);
            host.set_budget(host_memory().map_or(u64::MAX, |memory| budget(memory.free)));
            *limit = HostLimit::Following(Some(Instant::now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::default_host_budget;

    #[test]
    fn the_default_follows_what_others_leave_and_not_what_we_take() {
        assert_eq!(default_host_budget(1000, 0, None), 800);
        assert_eq!(default_host_budget(400, 600, None), 800);
        assert_eq!(default_host_budget(100, 400, None), 400);
    }

    #[test]
    fn a_device_in_the_same_memory_shares_the_limit() {
        assert_eq!(default_host_budget(1000, 0, Some((0, 500))), 300);
        assert_eq!(default_host_budget(700, 200, Some((100, 100))), 700);
        assert_eq!(default_host_budget(300, 0, Some((700, u64::MAX))), 100);
    }
}
