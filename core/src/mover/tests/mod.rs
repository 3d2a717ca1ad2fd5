//! The mover under shuttle, which switches threads wherever the table is locked or unlocked.
//!
//! The futures are polled only when they are woken, so a lost wake-up is a deadlock, which shuttle
//! reports. So it does a loop that never ends. `SCHEDULES` sets how many are tried.

mod device;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use fastrand::Rng;
use futures_lite::future::poll_once;
use shuttle::future::block_on;
use shuttle::rand::{Rng as _, thread_rng};
use shuttle::scheduler::RandomScheduler;

use super::{Mover, Storage};
use crate::residency::{Access, Topic, Wait};
use crate::shape::Layout;
use crate::transfer::{Input, Target};
use crate::{DType, ErrorKind, KIB, Options, Result, mover, ops};

const SIZE: u64 = 64 * KIB;

/// A tensor whose bytes are all this number.
type Known = (Storage, u8);

async fn upload(mover: &Arc<Mover>, value: u8, size: u64) -> Result<Known> {
    let storage = Storage::blank(mover, &Layout::new(DType::U8, [size])?);
    ops::write(&storage, 0, size, Input::slice(&vec![value; size as usize])).await?;
    Ok((storage, value))
}

async fn verify((storage, value): &Known) -> Result<()> {
    let mut bytes = vec![0; storage.size as usize];
    ops::read(storage, 0, Target::new(&mut bytes)).await?;
    assert!(bytes == vec![*value; bytes.len()], "wrong bytes");
    Ok(())
}

async fn step(mover: &Arc<Mover>, shared: &[Known], own: &mut Vec<Known>, seed: u64) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let all: Vec<_> = shared.iter().chain(&*own).collect();
    let some @ (storage, value) = all[random.usize(..all.len())];
    let keys: Vec<_> = all.iter().filter(|_| random.bool()).map(|(it, _)| it.key).collect();
    let owned = mover.clone();
    let budget = random.u64(1..6) * SIZE;
    match random.u8(..14) {
        0 | 1 => own.push(upload(mover, random.u8(..), SIZE << random.u8(..2)).await?),
        2 => drop(own.pop()),
        3 => verify(some).await?,
        4 => {
            let copy = Storage::blank(mover, &Layout::new(DType::U8, [storage.size])?);
            ops::copy(storage, 0..storage.size, &copy, 0).await?;
            own.push((copy, *value));
        }
        5 => {
            for (storage, _) in shared.iter().cycle().take(3 * shared.len()) {
                mover::acquire_one(storage, Access::Read, mover.link.streams.compute).await?;
            }
        }
        6 => {
            let Some((storage, value)) = own.last() else { return Ok(()) };
            ops::write(storage, 4, 8, Input::slice(&[*value; 8])).await?;
        }
        7 => {
            Storage::send_away(mover, &keys, true);
            mover.tasks.spawn(async move { mover::evict(&owned, keys, "test").await }).await?;
        }
        8 => {
            Storage::send_away(mover, &keys, false);
            mover.tasks.spawn(async move { mover::prefetch(&owned, keys).await }).await?;
        }
        9 => mover.tasks.spawn(async move { mover::set_budget(&owned, budget).await }).await?,
        10 => {
            mover
                .tasks
                .spawn(async move { mover::set_host_budget(&owned, 2 * budget).await })
                .await?
        }
        11 => mover.tasks.spawn(async move { mover::sleep(&owned).await }).await?,
        12 if storage.is_leased() => storage.allow_eviction(),
        12 => mover::keep_resident(storage).await?,
        _ => drop(ops::swap_out(storage).await?),
    }
    Ok(())
}

fn program() {
    let mut random = Rng::with_seed(thread_rng().r#gen());
    let mut options = Options::new().budget(3 * SIZE).host_budget(random.u64(2..12) * SIZE);
    if random.u8(..4) == 0 {
        options = options.spill_dir(std::env::temp_dir());
    }
    let options = options.staging_budget(8 * SIZE).pooling(random.u8(..4) > 0);
    let (device, world) = device::open(options, random.bool());
    let mover = device.mover();
    let shared: Vec<_> =
        (0..4).map(|value| block_on(upload(mover, value, SIZE)).unwrap()).collect();
    world.copies_left.store(random.u32(..60), Ordering::Relaxed);

    shuttle::thread::scope(|scope| {
        for mut random in [(); 3].map(|()| random.fork()) {
            let shared = &shared;
            let world = &world;
            scope.spawn(move || {
                let mut own = Vec::new();
                for _ in 0..6 {
                    let mut step = Box::pin(step(mover, shared, &mut own, random.u64(..)));
                    let outcome = match random.u8(..6) {
                        0 => block_on(poll_once(&mut step)).unwrap_or(Ok(())),
                        _ => block_on(step),
                    };
                    match outcome.map_err(|error| (error.kind(), error)) {
                        Ok(()) | Err((ErrorKind::FullNow | ErrorKind::NeverFits, _)) => {}
                        Err((_, error)) => {
                            assert!(world.has_refused.load(Ordering::Relaxed), "{error}");
                            assert_eq!(error.to_string().rsplit(": ").next(), Some("refused"));
                        }
                    }
                }
                for known in own.iter().chain(shared) {
                    // The one refusal may hit this very read.
                    block_on(verify(known)).or_else(|_| block_on(verify(known))).unwrap();
                }
            });
        }
    });
    drop(shared);
    let left = || {
        let stats = mover::stats(mover);
        [stats.live, stats.leased, stats.host_live, stats.spilled, mover.lock().totals().used]
    };
    while left() != [0; 5] || Arc::strong_count(mover) > 1 {
        shuttle::thread::yield_now();
    }
    block_on(mover.link.streams.wait_for_all());
}

#[test]
fn every_schedule_ends_with_the_right_bytes_and_nothing_left() {
    let schedules = std::env::var("SCHEDULES").map_or(3000, |count| count.parse().unwrap());
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    config.max_steps = shuttle::MaxSteps::FailAfter(200_000);
    config.failure_persistence = shuttle::FailurePersistence::None;
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, schedules), config).run(program);
}

#[test]
fn a_waiter_is_woken_by_later_changes_and_not_by_its_own() {
    let run = || {
        let (device, _world) = device::open(Options::new(), false);
        let mover = device.mover();
        let change_and_wait = || {
            let mut table = mover.lock();
            table.announce();
            Box::pin(table.subscribe(Wait::Change(Topic::Anything)).end(mover))
        };
        let earlier = change_and_wait();
        let mut later = change_and_wait();
        block_on(earlier);
        assert!(block_on(poll_once(&mut later)).is_none());
        mover.lock().announce();
        block_on(later);
    };
    shuttle::check_random(run, 1);
}
