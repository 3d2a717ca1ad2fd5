//! Starts a process for each rank. They load a checkpoint together, each reading only its share, and
//! then time a broadcast against NCCL's own.
//!
//! `cargo run --release --features nccl --example ranks -- 4 s3://bucket/model`

use std::error::Error;
use std::ffi::c_void;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use clap::Parser;
use tensorferry::{ByteSize, Checkpoint, DType, Device, GIB, Group, Options, PlatformId, cuda};

type Outcome<T> = Result<T, Box<dyn Error>>;

const TIMEOUT: Duration = Duration::from_secs(60);
const RUNS: usize = 7;

#[derive(Parser)]
struct Arguments {
    /// How many ranks to start
    ranks: u32,
    /// A path or a URL
    checkpoint: String,
    /// Set in the processes that this one starts, which get NCCL's ids on their standard input
    #[arg(long, hide = true)]
    rank: Option<u32>,
}

fn main() -> Outcome<()> {
    let arguments = Arguments::parse();
    let survey = tensorferry::devices().wait()?;
    let cards = survey.devices().iter().filter(|it| it.id().platform() == PlatformId::CUDA).count();
    match arguments.rank {
        None => launch(arguments.ranks, cards),
        Some(rank) => run(rank, &arguments, rank as usize % cards.max(1)),
    }
}

fn launch(ranks: u32, cards: usize) -> Outcome<()> {
    let ids = [Group::unique_id()?, Group::unique_id()?];
    let mut children = Vec::new();
    for rank in 0..ranks {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).arg(format!("--rank={rank}"));
        if ranks as usize > cards {
            // NCCL lets ranks share a card if it takes them for different hosts.
            command.env("NCCL_HOSTID", rank.to_string());
        }
        let mut child = command.stdin(Stdio::piped()).spawn()?;
        child.stdin.take().expect("it is piped").write_all(ids.as_flattened())?;
        children.push(child);
    }
    let ends = children.iter_mut().map(|child| child.wait()).collect::<Result<Vec<_>, _>>()?;
    if ends.iter().all(|end| end.success()) { Ok(()) } else { Err("a rank has failed".into()) }
}

fn run(rank: u32, arguments: &Arguments, card: usize) -> Outcome<()> {
    let mut ids = [[0; 128]; 2];
    std::io::stdin().read_exact(ids.as_flattened_mut())?;
    let device = tensorferry::open(Options::new().device(&*format!("cuda:{card}"))).wait()?;
    let group = Group::join(&device, rank, arguments.ranks, ids[0], TIMEOUT).wait()?;

    let checkpoint = Checkpoint::open(&arguments.checkpoint)?;
    let start = Instant::now();
    let tensors = group.load(&checkpoint).wait()?;
    let seconds = start.elapsed().as_secs_f64();
    let mut all = 0;
    for tensor in tensors.into_values() {
        all = tensorferry::crc32c_combine(all, tensor.checksum().wait()?, tensor.byte_len());
    }
    let size = ByteSize(checkpoint.byte_len());
    println!("rank {rank}: {size} in {seconds:.3} s, with the checksum {all:08x}");
    compare_broadcasts(&device, &group, ids[1])
}

/// NCCL's own has a communicator with the default settings, and memory that is there already.
fn compare_broadcasts(device: &Device, group: &Group, id: [u8; 128]) -> Outcome<()> {
    #[repr(C)]
    struct Id([u8; 128]);
    type Handle = *mut c_void;
    type Init = unsafe extern "C" fn(*mut Handle, u32, Id, u32) -> u32;
    type Broadcast = unsafe extern "C" fn(u64, u64, u64, u32, u32, Handle, Handle) -> u32;
    let check = |status| if status == 0 { Ok(()) } else { Err(format!("NCCL's error {status}")) };

    let stream = device.create_stream()?;
    let ours = device.zeros(DType::U8, [GIB]).wait()?;
    let mut theirs = device.alloc(DType::U8, [GIB]).wait()?;
    let mut communicator = std::ptr::null_mut();
    // SAFETY: these are NCCL's types, and the context is the card's primary one, which stays alive.
    let broadcast = unsafe {
        let context = cuda::raw::context(device)?;
        cudarc::driver::result::ctx::set_current(context.cast())?;
        let nccl = Box::leak(Box::new(libloading::Library::new("libnccl.so.2")?));
        let init = nccl.get::<Init>("ncclCommInitRank")?;
        check(init(&mut communicator, group.size(), Id(id), group.rank()))?;
        nccl.get::<Broadcast>("ncclBroadcast")?
    };
    let raw_stream = cuda::raw::stream(&stream)?;
    let barrier = || group.all_gather(device.zeros(DType::U8, [0]).wait()?).wait();

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..=RUNS {
        barrier()?;
        let start = Instant::now();
        group.broadcast(0, (group.rank() == 0).then(|| ours.clone().into())).wait()?;
        times[0].push(start.elapsed());

        barrier()?;
        let start = Instant::now();
        let loan = theirs.lend_mut(&stream).wait()?;
        let data = loan.address().expect("it is not empty");
        // SAFETY: the memory is lent to that stream.
        check(unsafe { broadcast(data, data, GIB, 1, 0, communicator, raw_stream) })?;
        drop(loan);
        stream.sync().wait()?;
        times[1].push(start.elapsed());
    }
    // The first run connects. The last rank is the last to have the bytes.
    let [ours, theirs] = times.map(|mut times| {
        times[1..].sort();
        GIB as f64 / times[1 + RUNS / 2].as_secs_f64() / 1e9
    });
    if group.rank() + 1 == group.size() {
        let ratio = ours / theirs;
        println!("a broadcast of 1 GiB: {ours:.2} GB/s, raw NCCL {theirs:.2}, ratio {ratio:.2}");
    }
    Ok(barrier().map(drop)?)
}
