//! The rows that gather, slice or transpose on the way.

use tensorferry::{ByteSize, DType, HostSlice, KIB, Result, Tensor, crc32c};

use super::raw::Way;
use super::row::{Row, sample_warm, time, timed};
use super::{Bench, ensure};

const BLOCK: u64 = 16 * KIB;

fn arrived(tensor: Tensor) -> Result<Tensor> {
    tensor.ready().wait().map(|()| tensor)
}

/// The baseline is one copy from or to pinned memory for each block.
pub fn swap_blocks(bench: &Bench) -> Result<Row> {
    let device = &bench.device;
    let size = bench.tensor_size();
    let count = (size / BLOCK) as usize;
    let mut cache = device.alloc(DType::U8, [bench.size / BLOCK, BLOCK]).wait()?;
    cache.write(&bench.bytes).wait()?;
    let mut model: Vec<_> = bench.bytes.chunks(BLOCK as usize).collect();
    let mut blocks: Vec<_> = (0..model.len()).collect();
    let [out, back, plain_out, plain_back, down, up] = sample_warm(bench.rounds, || {
        fastrand::shuffle(&mut blocks);
        let (old, new) = (&blocks[..count], &blocks[count..2 * count]);
        let [down, up] = [Way::Down, Way::Up].map(|way| bench.link_time(way, size));
        let [plain_out, plain_back] =
            [Way::Down, Way::Up].map(|way| bench.raw.blocks(way, old, BLOCK));
        device.sync_all().wait()?;
        let swap_out = || cache.select().gather_rows(old)?.to_host(device).wait();
        let (host, out) = bench.crossing(Way::Down, size, swap_out)?;
        let swap_in = || {
            cache.scatter_rows(new, host.select()).wait().and_then(|()| device.sync_all().wait())
        };
        let ((), back) = bench.crossing(Way::Up, size, swap_in)?;
        old.iter().zip(new).for_each(|(&old, &new)| model[new] = model[old]);
        Ok([out, back, plain_out?, plain_back?, down?, up?])
    })?;
    ensure(cache.freeze().checksum().wait()? == crc32c(&model.concat()), "the bytes are wrong")?;
    let (ours, plain, link) = match out.median() > back.median() {
        true => (out, plain_out, down),
        false => (back, plain_back, up),
    };
    let work = format!("{count} scattered rows of {}, the slower direction", ByteSize(BLOCK));
    Ok(Row::of_rates(size, &ours, plain.median(), link.median(), work))
}

/// The baseline packs the columns on one thread, and makes the plain call.
pub fn upload_columns(bench: &Bench) -> Result<Row> {
    let shape = [bench.size / BLOCK, BLOCK / 2];
    let whole = HostSlice::from_bytes(&bench.bytes, DType::BF16, shape)?;
    let size = bench.size / 8;
    let mut packed = vec![1; size as usize];
    let [ours, plain, link] = sample_warm(bench.rounds, || {
        let shard = fastrand::u64(..8);
        let columns = shard * shape[1] / 8..(shard + 1) * shape[1] / 8;
        let link = bench.link_time(Way::Up, size)?;
        let upload =
            || arrived(whole.select().slice(1, columns.clone())?.to_device(&bench.device).wait()?);
        let (tensor, ours) = bench.crossing(Way::Up, size, upload)?;
        bench.plain().clear();
        let plain = time(|| {
            for (to, row) in
                packed.chunks_mut(BLOCK as usize / 8).zip(bench.bytes.chunks(BLOCK as usize))
            {
                to.copy_from_slice(&row[2 * columns.start as usize..2 * columns.end as usize]);
            }
            bench.plain().upload(&[&packed])
        })?;
        ensure(tensor.checksum().wait()? == crc32c(&packed), "the bytes are wrong")?;
        Ok([ours, plain, link])
    })?;
    let work = format!("an eighth of the columns of BF16 {shape:?}");
    Ok(Row::of_rates(size, &ours, plain.median(), link.median(), work))
}

/// The baseline is a transposition on one host thread, and the limit the device's own copy.
pub fn transpose(bench: &Bench) -> Result<Row> {
    let side = 1 << ((bench.size / 4).ilog2() / 2);
    let bytes = &bench.bytes[..2 * side * side];
    let size = bytes.len() as u64;
    let host = HostSlice::from_bytes(bytes, DType::BF16, [side, side])?.select();
    let (expected, plain) = timed(|| host.clone().permute(&[1, 0])?.to_bytes().wait())?;
    let expected = crc32c(&expected);
    let tensor = arrived(host.to_device(&bench.device).wait()?)?;
    bench.plain().upload(&[bytes, bytes])?;
    let [ours, copy] = sample_warm(bench.rounds, || {
        let copy = time(|| bench.plain().copy())?;
        let turn = || arrived(tensor.select().permute(&[1, 0])?.to_device(&bench.device).wait()?);
        let (turned, ours) = bench.crossing(Way::Down, 0, turn)?;
        ensure(turned.checksum().wait()? == expected, "the bytes are wrong").map(|()| [ours, copy])
    })?;
    Ok(Row::of_rates(
        size,
        &ours,
        plain,
        copy.median(),
        format!("BF16 [{side}, {side}] on the device"),
    ))
}
