//! A browser has 32-bit addresses, no files, and does not tell how much memory there is.

use tensorferry::{Budget, DType, ErrorKind, GIB, MIB, Options, Result, Source};

use crate::support::{assert_fails, holds, noisy};

cases![
    sizes_and_offsets_do_not_wrap_at_4_gib,
    what_needs_the_system_is_refused,
    a_full_address_space_is_an_error,
];

/// Every byte is the same.
struct Repeated(u8);

impl Source for Repeated {
    fn read_at(&self, _offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.fill(self.0);
        Ok(())
    }
}

async fn sizes_and_offsets_do_not_wrap_at_4_gib(options: Options) -> Result<()> {
    let device = tensorferry::open(options).await?;
    let wraps_to_eight = 4 * GIB + 8;
    let (zeros, loaded) = (
        device.zeros(DType::U8, [wraps_to_eight]).await,
        device.load(Repeated(1), DType::U8, [wraps_to_eight]).await,
    );
    assert_fails(zeros, ErrorKind::NeverFits, "4.00 GiB");
    assert_fails(loaded, ErrorKind::OutOfMemory, "4.00 GiB");
    let upload = device.upload_bytes([0; 8], DType::U8, [wraps_to_eight]).await;
    assert_fails(upload, ErrorKind::InvalidInput, &wraps_to_eight.to_string());
    let mut tensor = device.alloc(DType::U8, [16]).await?;
    let write = tensor.write_bytes(wraps_to_eight, &[1; 8]).await;
    assert_fails(write, ErrorKind::OutOfBounds, &wraps_to_eight.to_string());
    holds(&tensor.freeze(), &[0; 16]).await
}

async fn what_needs_the_system_is_refused(options: Options) -> Result<()> {
    let spilling = tensorferry::open(options.clone().spill_dir("spill")).await;
    assert_fails(spilling, ErrorKind::InvalidInput, "WebAssembly has no files");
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
