//! The rows that swap a set of tensors out and in.

use tensorferry::{ByteSize, Completion, DType, Device, Kernel, Result, Tensor, crc32c};

use super::raw::Way;
use super::row::{Row, Samples, Time, sample_warm, time};
use super::{Bench, data, ensure};

/// Tensors, and what they should hold.
pub struct Set {
    pub tensors: Vec<Tensor>,
    checksums: Vec<u32>,
}

impl Set {
    /// Each holds the same bytes, but for its number in the first.
    pub fn load(device: &Device, mut bytes: Vec<u8>, dtype: DType, count: u64) -> Result<Self> {
        let mut tensors = Vec::new();
        let mut checksums = Vec::new();
        for number in 0..count {
            bytes[0] = number as u8;
            let elements = bytes.len() as u64 * 8 / dtype.bits();
            tensors.push(device.load(&bytes[..], dtype, [elements]).wait()?);
            checksums.push(crc32c(&bytes));
        }
        Ok(Self { tensors, checksums })
    }

    /// A `U32` tensor for each `size` of the bytes.
    pub fn of_parts(device: &Device, bytes: &[u8], size: usize) -> Result<Self> {
        let upload = |part: &[u8]| device.upload_bytes(part, DType::U32, [part.len() / 4]).wait();
        let tensors = bytes.chunks(size).map(upload).collect::<Result<_>>()?;
        Ok(Self { tensors, checksums: bytes.chunks(size).map(crc32c).collect() })
    }

    pub fn verify(&self) -> Result<()> {
        self.tensors.iter().zip(&self.checksums).try_for_each(|(tensor, &expected)| {
            ensure(tensor.checksum().wait()? == expected, "a tensor's bytes are wrong")
        })
    }

    /// Has a kernel write each tensor's own values, which leaves it without a host copy.
    pub fn rewrite(&mut self, device: &Device, add: &Kernel) -> Result<()> {
        for tensor in &mut self.tensors {
            let words = (tensor.byte_len() / 4) as u32;
            let [] = device
                .launch(add)
                .donate(tensor)
                .scalar(0u32)
                .scalar(words)
                .grid(words.div_ceil(64).min(4096))
                .wait()?;
        }
        device.sync_all().wait()
    }

    fn start(&self, way: Way) -> Vec<Completion<'static, ()>> {
        self.tensors
            .iter()
            .map(if way == Way::Up { Tensor::prefetch } else { Tensor::evict })
            .collect()
    }
}

/// The time that moving the sets takes, all at once, and the most bytes that crossed one way.
fn swap(device: &Device, moves: &[(&Set, Way)]) -> Result<(Time, u64)> {
    let before = device.stats();
    let taken = time(|| {
        let started: Vec<_> = moves.iter().flat_map(|(set, way)| set.start(*way)).collect();
        started.into_iter().try_for_each(Completion::wait)
    })?;
    let after = device.stats();
    let mut most = 0;
    for &(set, way) in moves {
        let crossed = match way {
            Way::Up => after.bytes_to_device - before.bytes_to_device,
            Way::Down => after.bytes_to_host - before.bytes_to_host,
        };
        let size: u64 = set.tensors.iter().map(Tensor::byte_len).sum();
        ensure(
            (size / 3..=size).contains(&crossed),
            format!("{crossed} of {size} bytes crossed the link"),
        )?;
        let is_moved = |tensor: &Tensor| tensor.is_on_device() == (way == Way::Up);
        ensure(set.tensors.iter().all(is_moved), "a tensor has not moved")?;
        most = most.max(crossed);
    }
    Ok((taken, most))
}

/// Swaps freshly written tensors out and in again. The row is the slower of the `ways`.
fn round_trips(
    bench: &Bench,
    bytes: Vec<u8>,
    dtype: DType,
    ways: &[Way],
    what: &str,
) -> Result<Row> {
    let device = bench.open(2 * bench.size)?;
    let add = bench.adding()?;
    let mut set = Set::load(&device, bytes, dtype, Bench::TENSORS)?;
    let mut crossed = 0;
    let raw = &bench.raw;
    let size = bench.size;
    let beside = |ours, way| -> Result<_> {
        Ok([ours, raw.plain(&[way])?, raw.each_tensor(&[way])?, raw.pinned(&[way])?])
    };
    let all: [_; 8] = sample_warm(bench.rounds, || {
        set.rewrite(&device, &add)?;
        let down = beside(swap(&device, &[(&set, Way::Down)])?.0, Way::Down)?;
        let up;
        (up, crossed) = swap(&device, &[(&set, Way::Up)])?;
        set.verify()?;
        Ok([down, beside(up, Way::Up)?].as_flattened().try_into().expect("there are eight"))
    })?;
    let (down, up) = all.split_at(4);
    let work = format!(
        "{} of {what}, {} on the link; out {:.1}, in {:.1}",
        ByteSize(size),
        ByteSize(crossed),
        down[0].median().rate(size),
        up[0].median().rate(size)
    );
    let is_down = ways.contains(&Way::Down) && down[0].median() > up[0].median();
    Ok(row(size, if is_down { down } else { up }, work))
}

/// `samples` are ours, the plain call's, the expert's and the link's.
fn row(bytes: u64, samples: &[Samples], work: String) -> Row {
    let row = Row::of_rates(bytes, &samples[0], samples[1].median(), samples[3].median(), work);
    Row { expert: Some(samples[2].median().rate(bytes)), ..row }
}

pub fn swap_packed(bench: &Bench) -> Result<Row> {
    let (bytes, what) = bench.weights()?;
    round_trips(bench, bytes, DType::BF16, &[Way::Up], what)
}

pub fn swap_sparse(bench: &Bench) -> Result<Row> {
    let bytes = data::relu_outputs(bench.tensor_size());
    round_trips(bench, bytes, DType::F32, &[Way::Down, Way::Up], "F32 ReLU outputs")
}

pub fn swap_random(bench: &Bench) -> Result<Row> {
    let bytes = data::random_bits(bench.tensor_size());
    round_trips(bench, bytes, DType::BF16, &[Way::Down, Way::Up], "random BF16 bits")
}

pub fn swap_duplex(bench: &Bench) -> Result<Row> {
    let device = bench.open(3 * bench.size)?;
    let add = bench.adding()?;
    let load =
        || Set::load(&device, data::random_bits(bench.tensor_size()), DType::U32, Bench::TENSORS);
    let mut leaving = load()?;
    let mut arriving = load()?;
    swap(&device, &[(&arriving, Way::Down)])?;
    let both = [Way::Up, Way::Down];
    let all = sample_warm(bench.rounds, || {
        leaving.rewrite(&device, &add)?;
        let link = bench.raw.pinned(&both)?;
        let (ours, _) = swap(&device, &[(&leaving, Way::Down), (&arriving, Way::Up)])?;
        arriving.verify()?;
        std::mem::swap(&mut leaving, &mut arriving);
        Ok([ours, bench.raw.plain(&both)?, bench.raw.each_tensor(&both)?, link])
    })?;
    let work = format!("{} each way at once", ByteSize(bench.size));
    Ok(row(2 * bench.size, &all, work))
}
