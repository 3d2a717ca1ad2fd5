//! The rows that move one large tensor.

use std::fs::File;
use std::io::Write;

use tensorferry::{
    ByteSize, Checkpoint, CheckpointWriter, DType, Device, Entry, Result, Tensor, crc32c,
};

use super::raw::Way;
use super::row::{Row, Time, sample_warm, time, timed};
use super::swapping::Set;
use super::{Bench, crossing, ensure, file_failed};

fn work(bench: &Bench, what: &str) -> String {
    format!("{} {what}", ByteSize(bench.size))
}

/// Times `ours` until its tensor has arrived, beside `plain` and the link.
fn arriving(
    bench: &Bench,
    device: &Device,
    what: &str,
    ours: impl Fn() -> Result<Tensor>,
    plain: impl Fn() -> Result<()>,
) -> Result<Row> {
    let checksum = crc32c(&bench.bytes);
    let [ours, plain, link] = sample_warm(bench.rounds, || {
        let link = bench.raw.pinned(&[Way::Up])?;
        let arrived = || ours().and_then(|tensor| tensor.ready().wait().map(|()| tensor));
        let (tensor, ours) = crossing(device, Way::Up, bench.size, arrived)?;
        ensure(tensor.checksum().wait()? == checksum, "the bytes are wrong")?;
        bench.plain().clear();
        Ok([ours, time(&plain)?, link])
    })?;
    Ok(Row::of_rates(bench.size, &ours, plain.median(), link.median(), work(bench, what)))
}

pub fn upload(bench: &Bench) -> Result<Row> {
    uploading(bench, &bench.device, "from a borrowed slice")
}

pub fn upload_on<const THREADS: usize>(bench: &Bench) -> Result<Row> {
    let device = tensorferry::open(bench.options.clone().copy_threads(THREADS)).wait()?;
    uploading(bench, &device, &format!("from a borrowed slice, on {THREADS} threads"))
}

fn uploading(bench: &Bench, device: &Device, what: &str) -> Result<Row> {
    let ours = || device.upload(&bench.bytes, [bench.size]).wait();
    arriving(bench, device, what, ours, || bench.plain().upload(&[&bench.bytes]))
}

pub fn load_file(bench: &Bench) -> Result<Row> {
    let size = bench.size;
    let header = format!(r#"{{"t":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}}}}"#);
    let mut file = tempfile::NamedTempFile::new().map_err(file_failed)?;
    let parts = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &bench.bytes];
    parts.iter().try_for_each(|part| file.write_all(part)).map_err(file_failed)?;
    file.as_file().sync_all().map_err(file_failed)?;
    let ours = || Checkpoint::open(file.path())?.entries()[0].load(&bench.device).wait();
    arriving(bench, &bench.device, "from a cached safetensors file", ours, || {
        // SAFETY: nothing else knows the file, and it is not changed any more.
        let mapped = unsafe { memmap2::Mmap::map(file.as_file()) }.map_err(file_failed)?;
        bench.plain().upload(&[&mapped[8 + header.len()..]])
    })
}

/// The baseline downloads and then writes. The limit writes and syncs bytes that are on the host.
pub fn save_file(bench: &Bench) -> Result<Row> {
    let device = &bench.device;
    let parts = Set::of_parts(device, &bench.bytes, bench.tensor_size() as usize)?.tensors;
    bench.plain().upload(&[&bench.bytes])?;
    let [ours, plain, disk] = sample_warm(bench.rounds, || {
        let folder = tempfile::tempdir().map_err(file_failed)?;
        let path = folder.path().join("model.safetensors");
        let named = parts.iter().enumerate().map(|(index, part)| (index.to_string(), part));
        let writer = CheckpointWriter::new().tensors(named).max_shard_size(bench.size / 4);
        let ((), ours) = bench.crossing(Way::Down, bench.size, || writer.save(&path).wait())?;
        let saved = Checkpoint::open(&path)?;
        let whole = Entry::concat("whole", 0, saved.entries())?;
        ensure(whole.checksum().wait()? == crc32c(&bench.bytes), "the bytes are wrong")?;

        let write = || {
            let mut file = File::create(folder.path().join("plain"))?;
            file.write_all(&bench.bytes).and_then(|()| file.sync_all())
        };
        let disk = time(|| write().map_err(file_failed))?;
        Ok([ours, disk + timed(|| bench.plain().download())?.1, disk])
    })?;
    let work = work(bench, "into four safetensors shards, synced");
    Ok(Row::of_rates(bench.size, &ours, plain.median(), disk.median(), work))
}

/// Times `ours` on a tensor that a kernel has just written. It says whether the bytes were right.
fn leaving(
    bench: &Bench,
    what: &str,
    mut ours: impl FnMut(&Tensor) -> Result<(bool, Time)>,
    mut plain: impl FnMut() -> Result<Time>,
) -> Result<Row> {
    // The kernel writes it in parts, since on wgpu it may not be able to bind it whole.
    let device = &bench.device;
    let part_size = bench.tensor_size() as usize;
    let mut parts = Set::of_parts(device, &bench.bytes, part_size)?;
    let add = bench.adding()?;
    bench.plain().upload(&[&bench.bytes])?;
    let [ours, plain, link] = sample_warm(bench.rounds, || {
        parts.rewrite(device, &add)?;
        let mut whole = device.alloc(DType::U32, [bench.size / 4]).wait()?;
        for (part, first) in parts.tensors.iter().zip((0..).step_by(part_size / 4)) {
            whole.copy_rows_from(first, part).wait()?;
        }
        device.sync_all().wait()?;
        let link = bench.raw.pinned(&[Way::Down])?;
        let (is_right, ours) = ours(&whole.freeze())?;
        ensure(is_right, "the bytes are wrong")?;
        Ok([ours, plain()?, link])
    })?;
    Ok(Row::of_rates(bench.size, &ours, plain.median(), link.median(), work(bench, what)))
}

fn plain_download_into(bench: &Bench) -> impl FnMut() -> Result<Time> {
    let mut target = vec![1; bench.size as usize];
    move || time(|| bench.plain().download_into(&mut target))
}

pub fn download(bench: &Bench) -> Result<Row> {
    let mut target = vec![1; bench.size as usize];
    let ours = |tensor: &Tensor| {
        target.fill(0);
        let ((), taken) =
            bench.crossing(Way::Down, bench.size, || tensor.read_bytes(0, &mut target).wait())?;
        Ok((target == bench.bytes, taken))
    };
    leaving(bench, "into a reused slice", ours, plain_download_into(bench))
}

pub fn download_new(bench: &Bench) -> Result<Row> {
    let ours = |tensor: &Tensor| {
        let (bytes, taken) = bench.crossing(Way::Down, bench.size, || tensor.to_bytes().wait())?;
        Ok((bytes == bench.bytes, taken))
    };
    leaving(bench, "into a new Vec", ours, || Ok(timed(|| bench.plain().download())?.1))
}

pub fn download_pinned(bench: &Bench) -> Result<Row> {
    let ours = |tensor: &Tensor| {
        let (host, taken) = bench.crossing(Way::Down, bench.size, || tensor.to_host().wait())?;
        Ok((host.as_bytes() == bench.bytes, taken))
    };
    leaving(bench, "into a pooled host tensor", ours, plain_download_into(bench))
}

/// The baseline is a checksum on the host, and the limit the device's own copy.
pub fn checksum(bench: &Bench) -> Result<Row> {
    let tensor = bench.device.upload(&bench.bytes, [bench.size]).wait()?;
    bench.plain().upload(&[&bench.bytes, &bench.bytes])?;
    let [ours, plain, copy] = sample_warm(bench.rounds, || {
        let (expected, plain) = timed(|| Ok(crc32c(&bench.bytes)))?;
        let copy = time(|| bench.plain().copy())?;
        let (checksum, ours) = bench.crossing(Way::Down, 0, || tensor.checksum().wait())?;
        ensure(checksum == expected, "the checksum is wrong").map(|()| [ours, plain, copy])
    })?;
    Ok(Row::of_rates(
        bench.size,
        &ours,
        plain.median(),
        copy.median(),
        work(bench, "on the device"),
    ))
}
