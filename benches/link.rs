//! Times 1 GiB transfers on an NVIDIA GPU, each beside a raw pinned CUDA copy.
//!
//! `cargo bench --bench link -- [DEVICE[,THREADS]]...`, by default for `cuda` and `wgpu`.

use std::error::Error;
use std::io::Write;
use std::time::Instant;

use cudarc::driver::CudaContext;
use tensorferry::{Checkpoint, GIB, Options, PlatformId, Tensor, crc32c};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const SIZE: usize = GIB as usize;
const ROUNDS: usize = 9;

fn main() -> Outcome {
    // This comes first because cudarc panics where there is no driver.
    tensorferry::open(Options::new().device(PlatformId::CUDA)).wait()?;
    let mut data = vec![0u8; SIZE];
    fastrand::fill(&mut data);
    let checksum = crc32c(&data);
    let file = write_checkpoint(&data)?;
    let checkpoint = Checkpoint::open(file.path())?;

    let context = CudaContext::new(0)?;
    let stream = context.default_stream();
    let mut raw = stream.alloc_zeros::<u8>(SIZE)?;
    // SAFETY: it is written before it is read.
    let mut pinned = unsafe { context.alloc_pinned::<u8>(SIZE) }?;
    pinned.as_mut_slice()?.copy_from_slice(&data);
    println!("{}, {} cores", context.name()?, std::thread::available_parallelism()?);
    let mut plain = stream.alloc_zeros::<u8>(SIZE)?;
    let mut link = || {
        seconds(|| Ok(stream.memcpy_htod(&pinned, &mut raw).and_then(|()| stream.synchronize())?))
    };
    row("plain driver call", &mut link, || {
        seconds(|| Ok(stream.memcpy_htod(&data, &mut plain).and_then(|()| stream.synchronize())?))
    })?;

    let mut targets: Vec<_> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if targets.is_empty() {
        targets = vec!["cuda".into(), "wgpu".into()];
    }
    for target in targets {
        let options = match target.split_once(',') {
            Some((device, threads)) => Options::new().device(device).copy_threads(threads.parse()?),
            None => Options::new().device(&*target),
        };
        let device = tensorferry::open(options).wait()?;
        let arrives = |make: &dyn Fn() -> tensorferry::Result<Tensor>| {
            let start = Instant::now();
            let tensor = make()?;
            tensor.ready().wait()?;
            let taken = start.elapsed().as_secs_f64();
            verify(tensor.checksum().wait()? == checksum).map(|()| taken)
        };
        let upload = || device.upload(&data, [SIZE]).wait();
        row(&format!("{target} upload"), &mut link, || arrives(&upload))?;
        let load = || checkpoint.entries()[0].load(&device).wait();
        row(&format!("{target} load_file"), &mut link, || arrives(&load))?;

        let (tensor, mut back) = (upload()?, vec![0u8; SIZE]);
        row(&format!("{target} download"), &mut link, || {
            back.fill(0);
            let taken = seconds(|| Ok(tensor.read_into(&mut back).wait()?))?;
            verify(back == data).map(|()| taken)
        })?;
        let host = tensor.swap_out().wait()?;
        row(&format!("{target} swap_in"), &mut link, || arrives(&|| device.swap_in(&host).wait()))?;
    }
    Ok(())
}

/// Alternates the two, and prints the medians. The first round warms up, and is left out.
fn row(
    name: &str,
    mut link: impl FnMut() -> Outcome<f64>,
    mut ours: impl FnMut() -> Outcome<f64>,
) -> Outcome {
    let rounds = (0..=ROUNDS).map(|_| Ok([link()?, ours()?])).collect::<Outcome<Vec<_>>>()?;
    let [link, ours] = [0, 1].map(|column| {
        let mut rates: Vec<_> =
            rounds[1..].iter().map(|round| SIZE as f64 / round[column] / 1e9).collect();
        rates.sort_by(f64::total_cmp);
        rates
    });
    let (median, limit) = (ours[ROUNDS / 2], link[ROUNDS / 2]);
    let (least, most, ratio) = (ours[0], ours[ROUNDS - 1], median / limit);
    println!(
        "{name:22} {median:5.1} GB/s ({least:.1} to {most:.1}), link {limit:.1}: {ratio:.2} x link"
    );
    Ok(())
}

fn seconds(work: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn verify(is_right: bool) -> Outcome {
    if is_right { Ok(()) } else { Err("the bytes are wrong".into()) }
}

fn write_checkpoint(data: &[u8]) -> Outcome<tempfile::NamedTempFile> {
    let header = format!(r#"{{"t":{{"dtype":"U8","shape":[{SIZE}],"data_offsets":[0,{SIZE}]}}}}"#);
    let mut file = tempfile::NamedTempFile::new()?;
    for part in [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data] {
        file.write_all(part)?;
    }
    file.as_file().sync_all()?;
    Ok(file)
}
