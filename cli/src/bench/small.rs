//! The rows that move so little that the cost of a call counts, and not the link.

use tensorferry::{ByteSize, HostSlice, KIB, MIB, Result, crc32c};

use super::raw::Way;
use super::row::{Row, sample_warm, time, timed};
use super::swapping::Set;
use super::{Bench, ensure};

const SMALL: usize = 4 * KIB as usize;

pub fn upload_small(bench: &Bench) -> Result<Row> {
    let parts: Vec<_> = bench.bytes.chunks(SMALL).take(bench.count(10_000)).collect();
    let device = &bench.device;
    let bytes = parts.len() * SMALL;
    let slices =
        parts.iter().map(|part| HostSlice::new(part, [SMALL])).collect::<Result<Vec<_>>>()?;
    let [ours, plain, link] = sample_warm(bench.rounds, || {
        let arrived = || {
            device
                .upload_many(&slices)
                .wait()
                .and_then(|all| device.sync_all().wait().map(|()| all))
        };
        let (tensors, ours) = bench.crossing(Way::Up, bytes as u64, arrived)?;
        let hosts = device.download_many(&tensors).wait()?;
        ensure(
            hosts.iter().map(|host| host.as_bytes()).eq(parts.iter().copied()),
            "the bytes are wrong",
        )?;
        bench.plain().clear();
        Ok([ours, time(|| bench.plain().upload(&parts))?, bench.link_time(Way::Up, bytes as u64)?])
    })?;
    let work = format!("{} separate tensors of 4 KiB", parts.len());
    Ok(Row::of_rates(bytes as u64, &ours, plain.median(), link.median(), work))
}

pub fn download_small(bench: &Bench) -> Result<Row> {
    let parts: Vec<_> = bench.bytes.chunks(SMALL).take(2 * bench.count(1000)).collect();
    let device = &bench.device;
    let add = bench.adding()?;
    // Every other one, so that no two lie side by side.
    let mut set = Set::of_parts(device, &bench.bytes[..parts.len() * SMALL], SMALL)?;
    let wanted: Vec<_> = parts.into_iter().step_by(2).collect();
    let bytes = wanted.len() * SMALL;
    bench.plain().upload(&wanted)?;
    let [ours, plain, link] = sample_warm(bench.rounds, || {
        set.rewrite(device, &add)?;
        let download = || device.download_many(set.tensors.iter().step_by(2)).wait();
        let (hosts, ours) = bench.crossing(Way::Down, bytes as u64, download)?;
        ensure(
            hosts.iter().map(|host| host.as_bytes()).eq(wanted.iter().copied()),
            "the bytes are wrong",
        )?;
        Ok([ours, timed(|| bench.plain().download())?.1, bench.link_time(Way::Down, bytes as u64)?])
    })?;
    let work = format!("{} scattered tensors of 4 KiB", wanted.len());
    Ok(Row::of_rates(bytes as u64, &ours, plain.median(), link.median(), work))
}

pub fn round_trip(bench: &Bench) -> Result<Row> {
    let words = || bench.bytes.chunks(4).take(bench.count(1000));
    let each = |trip: &mut dyn FnMut(&[u8]) -> Result<Vec<u8>>| {
        words().try_for_each(|word| ensure(trip(word)? == word, "the bytes are wrong"))
    };
    let [ours, plain] = sample_warm(bench.rounds, || {
        let trips = || each(&mut |word| bench.device.upload(word, [4]).wait()?.to_bytes().wait());
        let ((), ours) = bench.crossing(Way::Down, 4 * words().len() as u64, trips)?;
        Ok([ours, time(|| each(&mut |word| bench.plain().round_trip(word)))?])
    })?;
    Ok(Row::of_times("us", words().len(), &ours, &plain, "4 bytes up into a new buffer, and down"))
}

/// The least speed-up of an upload over the plain call, from 4 bytes on in steps of 4 times.
pub fn upload_sizes(bench: &Bench) -> Result<Row> {
    let mut speed_ups = Vec::new();
    for size in
        std::iter::successors(Some(4), |size| Some(size * 4)).take_while(|&size| size <= bench.size)
    {
        let bytes = &bench.bytes[..size as usize];
        let times = (4 * MIB / size).clamp(1, bench.count(200) as u64);
        let upload = || {
            bench
                .device
                .upload(bytes, [size])
                .wait()
                .and_then(|tensor| tensor.ready().wait().map(|()| tensor))
        };
        ensure(upload()?.checksum().wait()? == crc32c(bytes), "the bytes are wrong")?;
        let [speed_up] = sample_warm(if size > 16 * MIB { 1 } else { bench.rounds }, || {
            let ((), ours) = bench.crossing(Way::Up, times * size, || {
                (0..times).try_for_each(|_| upload().map(drop))
            })?;
            let plain = |_| {
                bench.plain().clear();
                bench.plain().upload(&[bytes])
            };
            bench.plain().clear();
            Ok([time(|| (0..times).try_for_each(plain))?.seconds / ours.seconds])
        })?;
        log::info!("{}: {:.2} x the plain call", ByteSize(size), speed_up.median());
        speed_ups.push((speed_up, size));
    }
    let (worst, size) = speed_ups
        .iter()
        .min_by(|a, b| a.0.median().total_cmp(&b.0.median()))
        .expect("4 bytes are measured");
    let work =
        format!("the least speed-up from 4 B to {}, at {}", ByteSize(bench.size), ByteSize(*size));
    Ok(Row { baseline: Some(1.0), ..Row::of_figures("x", worst, work) })
}

/// The driver's context exists already, so this is what the library adds to it.
pub fn open(bench: &Bench) -> Result<Row> {
    let [ours] = sample_warm(3, || {
        Ok([timed(|| tensorferry::open(bench.options.clone()).wait())?.1.seconds * 1e3])
    })?;
    Ok(Row::of_figures("ms", &ours, "opening the device once more".into()))
}
