//! The rows that load a model's file on a device that has just been opened.

use std::fs::File;
use std::path::Path;

use tensorferry::{ByteSize, Checkpoint, CheckpointWriter, DType, KIB, Result, crc32c};

use super::raw::Way;
use super::row::{Row, Time, sample_warm, time, timed};
use super::{Bench, ensure, file_failed};

/// The file is this many times a row's bytes.
const TIMES: u64 = 4;
const LAYERS: u64 = 16;

/// Its tensors have a transformer's proportions.
struct Model {
    folder: tempfile::TempDir,
    checksums: Vec<u32>,
    size: u64,
}

impl Model {
    fn write(bench: &Bench) -> Result<Self> {
        let unit = TIMES * bench.size / LAYERS / 16;
        let layer = [8 * KIB, unit, unit, unit, unit, 8 * KIB, 4 * unit, 4 * unit, 4 * unit];
        let mut writer = CheckpointWriter::new();
        let mut checksums = Vec::new();
        let mut size = 0;
        for (number, len) in layer.repeat(LAYERS as usize).into_iter().enumerate() {
            let bytes = &bench.bytes[8 * number..][..len as usize];
            let tensor = bench.device.load(bytes, DType::BF16, [len / 2]).wait()?;
            writer = writer.tensors([(format!("{number:03}"), &tensor)]);
            checksums.push(crc32c(bytes));
            size += len;
        }
        let model = Self { folder: tempfile::tempdir().map_err(file_failed)?, checksums, size };
        writer.save(model.path()).wait()?;
        bench.device.trim().wait().map(|()| model)
    }

    fn path(&self) -> std::path::PathBuf {
        self.folder.path().join("model.safetensors")
    }

    /// Opening the device is not timed, but all that its first load has to set up is.
    fn load(&self, bench: &Bench, budget: Option<u64>) -> Result<Time> {
        let options = budget.into_iter().fold(bench.options.clone(), |all, it| all.budget(it));
        let device = tensorferry::open(options).wait()?;
        let (tensors, taken) = timed(|| {
            let tensors = Checkpoint::open(self.path())?.load(&device).wait()?;
            device.sync_all().wait().map(|()| tensors)
        })?;
        let crossed = Way::Up.bytes(&device);
        let least = budget.map_or(self.size, |budget| budget / 2);
        ensure(crossed >= least, format!("only {crossed} bytes crossed the link"))?;
        for (number, &expected) in self.checksums.iter().enumerate() {
            let checksum = tensors[&*format!("{number:03}")].checksum().wait()?;
            ensure(checksum == expected, "a tensor's bytes are wrong")?;
        }
        drop(tensors);
        // Unpinning would otherwise run beside the next measurement.
        device.trim().wait().map(|()| taken)
    }

    /// The plain call on the mapped file. It is slow, so a part is timed.
    fn load_plainly(&self, bench: &Bench) -> Result<Time> {
        bench.plain().clear();
        let part = time(|| {
            let file = File::open(self.path()).map_err(file_failed)?;
            // SAFETY: nothing else knows the file, and it is not changed any more.
            let mapped = unsafe { memmap2::Mmap::map(&file) }.map_err(file_failed)?;
            let parts = mapped.chunks(bench.tensor_size() as usize).take(Bench::TENSORS as usize);
            bench.plain().upload(&parts.collect::<Vec<_>>())
        })?;
        Ok(part * (self.size as f64 / bench.size as f64))
    }
}

fn cached(bench: &Bench, budget: Option<u64>) -> Result<Row> {
    let model = Model::write(bench)?;
    let [ours, plain, link] = sample_warm(bench.rounds, || {
        let link = bench.link_time(Way::Up, model.size)?;
        Ok([model.load(bench, budget)?, model.load_plainly(bench)?, link])
    })?;
    let under = budget.map_or(String::new(), |budget| format!(" under {}", ByteSize(budget)));
    let work = format!("a cached file of {}{under}, on a new device", ByteSize(model.size));
    Ok(Row::of_rates(model.size, &ours, plain.median(), link.median(), work))
}

pub fn load_first(bench: &Bench) -> Result<Row> {
    cached(bench, None)
}

pub fn load_over_budget(bench: &Bench) -> Result<Row> {
    cached(bench, Some(bench.size))
}

/// The limit is the fastest of several ways to read the file past the page cache, into nothing.
pub fn load_uncached(bench: &Bench) -> Result<Row> {
    let model = Model::write(bench)?;
    let path: &Path = &model.path();
    let mut ways = Vec::new();
    for way in [(4, 4096 * KIB), (16, 256 * KIB), (16, 4096 * KIB), (64, 1024 * KIB)] {
        ways.push((disk::read_directly(path, way, bench.size)?.seconds, way));
    }
    let (_, best) = ways.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are ways");
    let [ours, plain, direct] = super::row::sample(bench.rounds, || {
        let ours = disk::uncached(path, model.size, || model.load(bench, None))?;
        let plain = disk::uncached(path, bench.size, || model.load_plainly(bench))?;
        Ok([ours, plain, disk::read_directly(path, best, model.size)?])
    })?;
    let [size, block] = [model.size, best.1].map(ByteSize);
    let work = format!("{size} from the disk; the limit has {} threads read {block}", best.0);
    Ok(Row::of_rates(model.size, &ours, plain.median(), direct.median(), work))
}

#[cfg(target_os = "linux")]
mod disk {
    use std::fs::File;
    use std::io;
    use std::os::unix::fs::{FileExt, OpenOptionsExt};
    use std::path::Path;
    use std::sync::atomic::{AtomicU64, Ordering};

    use rustix::fs::{Advice, OFlags, fadvise};
    use tensorferry::{Error, ErrorKind, Result};

    use super::{Time, file_failed, time};

    fn no_disk(cause: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Unsupported, format!("TMPDIR must be on a local disk: {cause}"))
    }

    /// What the process has had read from block devices.
    fn bytes_read() -> Result<u64> {
        let counts = std::fs::read_to_string("/proc/self/io").map_err(no_disk)?;
        let count = counts.lines().find_map(|line| line.strip_prefix("read_bytes: ")?.parse().ok());
        count.ok_or_else(|| no_disk("the kernel counts no reads"))
    }

    /// Drops the file from the page cache, and runs `work`, which must then read `size` bytes from the disk.
    pub fn uncached(path: &Path, size: u64, work: impl FnOnce() -> Result<Time>) -> Result<Time> {
        let file = File::open(path).map_err(file_failed)?;
        fadvise(file, 0, None, Advice::DontNeed).map_err(no_disk)?;
        let before = bytes_read()?;
        let taken = work()?;
        match bytes_read()? - before {
            read if read >= size / 10 * 9 => Ok(taken),
            read => Err(no_disk(format_args!("only {read} of {size} bytes came from one"))),
        }
    }

    /// Reads the first `size` bytes with so many threads, in blocks of this size.
    pub fn read_directly(path: &Path, (threads, block): (u32, u64), size: u64) -> Result<Time> {
        let direct = OFlags::DIRECT.bits() as i32;
        let file = File::options().read(true).custom_flags(direct).open(path).map_err(no_disk)?;
        let buffer = |_| memmap2::MmapOptions::new().len(block as usize).populate().map_anon();
        let mut buffers = (0..threads).map(buffer).collect::<io::Result<Vec<_>>>();
        let buffers = buffers.as_mut().map_err(|error| no_disk(&*error))?;
        let next = AtomicU64::new(0);
        let read = |buffer: &mut [u8]| {
            let starts = std::iter::repeat_with(|| next.fetch_add(block, Ordering::Relaxed));
            starts.take_while(|&at| at < size).try_for_each(|at| file.read_at(buffer, at).map(drop))
        };
        time(|| {
            std::thread::scope(|scope| {
                let all: Vec<_> = buffers.iter_mut().map(|it| scope.spawn(|| read(it))).collect();
                all.into_iter().try_for_each(|it| it.join().expect("a read does not panic"))
            })
            .map_err(no_disk)
        })
    }
}

#[cfg(not(target_os = "linux"))]
mod disk {
    use std::path::Path;

    use tensorferry::{Error, ErrorKind, Result};

    use super::Time;

    fn only_on_linux() -> Result<Time> {
        Err(Error::new(ErrorKind::Unsupported, "it can drop a file from Linux's cache alone"))
    }

    pub fn uncached(_: &Path, _: u64, _: impl FnOnce() -> Result<Time>) -> Result<Time> {
        only_on_linux()
    }

    pub fn read_directly(_: &Path, _: (u32, u64), _: u64) -> Result<Time> {
        only_on_linux()
    }
}
