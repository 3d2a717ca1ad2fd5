//! A browser has 32-bit addresses, no files, and does not tell how much memory there is.

use std::ops::Range;

use tensorferry::{
    Budget, Checkpoint, DType, ErrorKind, GIB, MIB, Options, RangeReader, ReadAt, Result,
};

use crate::support::{assert_fails, holds, noisy};

cases![
    sizes_and_offsets_do_not_wrap_at_4_gib,
    a_file_is_read_beyond_4_gib,
    what_needs_the_system_is_refused,
    a_full_address_space_is_an_error,
];

/// Every byte is the same.
struct Repeated(u8);

impl ReadAt for Repeated {
    fn read_at(&self, _offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.fill(self.0);
        Ok(())
    }
}

async fn sizes_and_offsets_do_not_wrap_at_4_gib(options: Options) -> Result<()> {
    let device = tensorferry::open(options).await?;
    let wraps_to_eight = 4 * GIB + 8;
    let zeros = device.zeros(DType::U8, [wraps_to_eight]).await;
    let loaded = device.load(Repeated(1), DType::U8, [wraps_to_eight]).await;
    assert_fails(zeros, ErrorKind::NeverFits, "4.00 GiB");
    assert_fails(loaded, ErrorKind::OutOfMemory, "4.00 GiB");
    let upload = device.upload_bytes([0; 8], DType::U8, [wraps_to_eight]).await;
    assert_fails(upload, ErrorKind::OutOfBounds, &wraps_to_eight.to_string());
    let mut tensor = device.alloc(DType::U8, [16]).await?;
    let write = tensor.write_bytes(wraps_to_eight, &[1; 8]).await;
    assert_fails(write, ErrorKind::OutOfBounds, &wraps_to_eight.to_string());
    holds(&tensor.freeze(), &[0; 16]).await
}

/// A safetensors file with one tensor of 5 GiB, whose bytes tell in which GiB of the file they lie.
struct HugeFile;

impl HugeFile {
    const HEADER: &str =
        r#"{"t":{"dtype":"U8","shape":[5368709120],"data_offsets":[0,5368709120]}}"#;

    fn head() -> Vec<u8> {
        [&(Self::HEADER.len() as u64).to_le_bytes(), Self::HEADER.as_bytes()].concat()
    }
}

impl RangeReader for HugeFile {
    async fn size(&self) -> Result<u64> {
        Ok(Self::head().len() as u64 + 5 * GIB)
    }

    async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let head = Self::head();
        let byte = |at| if at < head.len() as u64 { head[at as usize] } else { (at / GIB) as u8 };
        Ok(range.map(byte).collect())
    }
}

async fn a_file_is_read_beyond_4_gib(options: Options) -> Result<()> {
    let device = tensorferry::open(options).await?;
    let checkpoint = Checkpoint::from_range_reader("huge.safetensors", HugeFile).await?;
    assert_fails(checkpoint.load(&device).await, ErrorKind::OutOfMemory, "5 GiB");
    let part = checkpoint.entry("t")?.rows(4 * GIB..4 * GIB + 1000)?;
    holds(&part.load(&device).await?, &[4; 1000]).await
}

async fn what_needs_the_system_is_refused(options: Options) -> Result<()> {
    let spilling = tensorferry::open(options.clone().spill_dir("spill")).await;
    assert_fails(spilling, ErrorKind::InvalidInput, "WebAssembly has no files");
    assert_fails(Checkpoint::open("model.safetensors"), ErrorKind::Io, "not supported");
    let share = tensorferry::open(options.budget(Budget::Percent(50.0))).await;
    assert_fails(share, ErrorKind::InvalidInput, "give the budget in bytes");
    Ok(())
}

async fn a_full_address_space_is_an_error(options: Options) -> Result<()> {
    let device = tensorferry::open(options.budget(MIB)).await?;
    let (small, bytes) = noisy(&device, MIB, 1).await?;
    let mut tensors = Vec::new();
    for size in [256 * MIB, 16 * MIB, 2 * MIB] {
        let refusal = loop {
            match device.load(Repeated(tensors.len() as u8), DType::U8, [size]).await {
                Ok(tensor) => tensors.push(tensor),
                refusal => break refusal,
            }
        };
        assert_fails(refusal, ErrorKind::OutOfMemory, "the host has no memory");
    }
    assert!(device.stats().host_live > 3 * GIB, "{:?}", device.stats());
    // The application can still allocate, and addresses above 2 GiB are not negative.
    let spare = std::hint::black_box(vec![1u8; 32 << 20]);
    drop(spare);
    holds(&small, &bytes).await?;
    tensors.truncate(12);
    holds(&tensors[11].rows(..3 * MIB).await?, &vec![11; 3 << 20]).await
}
