//! The page keeps running while the library works.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use gloo_timers::future::TimeoutFuture;
use tensorferry::backend::Instant;
use tensorferry::{DType, MIB, Options, ReadAt, Result};

use crate::support::holds;

cases![a_loop_that_never_waits_lets_timers_ring, a_long_load_lets_timers_ring];

fn has_rung(timer: &mut TimeoutFuture) -> bool {
    block_on(poll_once(timer)).is_some()
}

async fn a_loop_that_never_waits_lets_timers_ring(options: Options) -> Result<()> {
    let device = tensorferry::open(options).await?;
    // With its memory cached, a zeroed tensor is queued within one poll.
    device.zeros(DType::U32, [1]).await?;
    let mut alarm = TimeoutFuture::new(0);
    while !has_rung(&mut alarm) {
        device.zeros(DType::U32, [1]).await?;
    }
    Ok(())
}

/// Sevens, which come slowly until a timer that its first read has set rings.
#[derive(Default)]
struct Slow {
    alarm: RefCell<Option<TimeoutFuture>>,
    has_rung: Cell<bool>,
}

impl ReadAt for Slow {
    fn read_at(&self, _offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut alarm = self.alarm.borrow_mut();
        self.has_rung.set(
            self.has_rung.get() || has_rung(alarm.get_or_insert_with(|| TimeoutFuture::new(0))),
        );
        let start = Instant::now();
        while !self.has_rung.get() && start.elapsed() < Duration::from_millis(30) {}
        buffer.fill(7);
        Ok(())
    }
}

async fn a_long_load_lets_timers_ring(options: Options) -> Result<()> {
    // Onto the device, and onto the host.
    for budget in [64 * MIB, MIB] {
        let device = tensorferry::open(options.clone().budget(budget)).await?;
        let source = Slow::default();
        let tensor = device.load(&source, DType::U8, [24 * MIB]).await?;
        assert!(source.has_rung.get(), "the page was frozen for the whole load");
        holds(&tensor, &vec![7; 24 << 20]).await?;
    }
    Ok(())
}
