//! The rows that time allocations and launches, which move no bytes.

use tensorferry::{ByteSize, Computation, DType, MIB, Result, Tensor, TensorMut};

use super::kernels::{Sums, WORDS};
use super::plain::Replacement;
use super::raw::Way;
use super::row::{Row, Time, sample_warm, time, timed};
use super::{Bench, ensure};

/// The tensors that `alloc_mixed` keeps alive.
const LIVE: usize = 64;
const STEPS: usize = 100;

pub fn alloc_free(bench: &Bench) -> Result<Row> {
    let all = vec![Replacement { slot: 0, size: MIB }; bench.count(20_000)];
    replacing(bench, &all, "a 1 MiB tensor")
}

pub fn alloc_mixed(bench: &Bench) -> Result<Row> {
    let largest = bench.tensor_size();
    let mut random = fastrand::Rng::with_seed(1);
    let draw = |_| {
        let size = 256.0 * (largest as f64 / 256.0).powf(random.f64());
        Replacement { slot: random.usize(..LIVE), size: (size as u64).next_multiple_of(4) }
    };
    let all: Vec<_> = (0..bench.count(5_000)).map(draw).collect();
    let work = format!("256 B to {}, in place of any of {LIVE}", ByteSize(largest));
    replacing(bench, &all, &work)
}

fn replacing(bench: &Bench, all: &[Replacement], work: &str) -> Result<Row> {
    let device = &bench.device;
    let [ours, plain] = sample_warm(bench.rounds, || {
        let before = device.stats().live;
        let mut live: [Option<TensorMut>; LIVE] = [const { None }; LIVE];
        let replace = |&Replacement { slot, size }| {
            live[slot] = None;
            live[slot] = Some(device.alloc(DType::U8, [size]).wait()?);
            Ok(())
        };
        let ours = time(|| all.iter().try_for_each(replace))?;
        let size: u64 = live.iter().flatten().map(TensorMut::byte_len).sum();
        ensure(device.stats().live >= before + size, "it has taken too little memory")?;
        let ours = ours + timed(|| Ok(live.map(drop)))?.1;
        Ok([ours, time(|| bench.plain().replace(LIVE, all))?])
    })?;
    Ok(Row::of_times("ns", all.len(), &ours, &plain, work))
}

pub fn launch(bench: &Bench) -> Result<Row> {
    let device = &bench.device;
    let kernel = Sums::Accumulated.kernel();
    let times = bench.count(2000);
    let work = "a small kernel with three resident tensors";
    launching(bench, Sums::Accumulated, times, times, work, |x, y, sums| {
        for _ in 0..times {
            let [] = device.launch(&kernel).input(x).input(y).donate(sums).wait()?;
        }
        Ok(())
    })
}

pub fn launch_output(bench: &Bench) -> Result<Row> {
    let device = &bench.device;
    let kernel = Sums::New.kernel();
    let times = bench.count(2000);
    launching(bench, Sums::New, times, times, "a small kernel with a new output", |_, y, sums| {
        for _ in 0..times {
            [*sums] =
                device.launch(&kernel).input(&*sums).input(y).output(DType::U32, [WORDS]).wait()?;
        }
        Ok(())
    })
}

pub fn replay(bench: &Bench) -> Result<Row> {
    let device = &bench.device;
    let kernel = Sums::Accumulated.kernel();
    let mut builder = Computation::builder();
    let slots = [builder.input(), builder.input(), builder.donated()];
    for _ in 0..STEPS {
        builder.step(&kernel, 1).input(slots[0]).input(slots[1]).update(slots[2]);
    }
    let computation = builder.build(slots[2])?;
    let runs = bench.count(50);
    let work = format!("a computation of {STEPS} small steps, run again");
    launching(bench, Sums::Accumulated, runs, runs * STEPS, &work, |x, y, sums| {
        let mut run = || device.run(&computation).input(x).input(y).donate(sums).wait();
        (0..runs).try_for_each(|_| run().map(drop))
    })
}

/// Times `ours`, which makes so many `calls` on `x`, `y` and `sums`, beside so many raw `launches`.
fn launching(
    bench: &Bench,
    kernel: Sums,
    calls: usize,
    launches: usize,
    work: &str,
    ours: impl Fn(&Tensor, &Tensor, &mut Tensor) -> Result<()> + Sync,
) -> Result<Row> {
    let device = &bench.device;
    let parts: Vec<_> = bench.bytes.chunks(4 * WORDS as usize).take(3).collect();
    let upload = |index: usize| device.upload_bytes(parts[index], DType::U32, [WORDS]).wait();
    let x = upload(0)?;
    let y = upload(1)?;
    let mut sums = upload(2)?;
    bench.plain().upload(&parts)?;
    let [ours, plain] = sample_warm(bench.rounds, || {
        let queue = || ours(&x, &y, &mut sums).and_then(|()| device.sync_all().wait());
        let (ours, _) = bench.crossing(Way::Up, 0, || on_a_new_thread(queue))?;
        let ((), plain) = timed(|| bench.plain().launch(kernel, launches))?;
        let actual = sums.to_bytes().wait()?;
        ensure(actual == bench.plain().download()?[2] && actual != parts[2], "the sums differ")?;
        Ok([ours, plain])
    })?;
    Ok(Row::of_times("us", calls, &ours, &plain, work))
}

/// The baseline has made CUDA's context current on this one, which a user's thread would not have.
fn on_a_new_thread(work: impl FnOnce() -> Result<()> + Send) -> Result<Time> {
    let ended = std::thread::scope(|scope| scope.spawn(|| time(work)).join());
    ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
