//! Tensors whose bytes stay in a source.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use tensorferry_core::{
    DType, Device, Error, ErrorKind, MIB, Options, Pack, ReadAt, Result, Tensor, crc32c,
};

use crate::Subject;
use crate::check::*;

cases![
    a_source_is_read_on_first_use_and_let_go_when_written,
    a_loop_reads_only_what_the_host_cannot_cache,
    a_source_that_fails_fails_only_that_use,
    a_kept_tensor_whose_source_fails_fails_no_other_request,
    a_tensor_that_is_copied_whole_is_read_once,
    a_tensor_above_both_budgets_is_read_in_pieces,
];

#[derive(Default)]
struct Disk {
    bytes_read: AtomicU64,
    is_broken: AtomicBool,
}

impl Disk {
    fn take_count(&self) -> u64 {
        self.bytes_read.swap(0, Ordering::Relaxed)
    }

    fn attach(self: &Arc<Self>, device: &Device, len: u64, seed: u64) -> Result<(Tensor, Vec<u8>)> {
        let bytes = noise(len, seed);
        Ok((device.attach(File(self.clone(), bytes.clone()), DType::U8, [len])?, bytes))
    }
}

struct File(Arc<Disk>, Vec<u8>);

impl ReadAt for File {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if self.0.is_broken.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Io, "the disk is unplugged"));
        }
        self.0.bytes_read.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        self.1.read_at(offset, buffer)
    }
}

async fn a_source_is_read_on_first_use_and_let_go_when_written(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let disk = Arc::new(Disk::default());
    let (tensor, mut bytes) = disk.attach(&device, MIB + 3, 1)?;
    device.sync_all().await?;
    ensure_eq!((disk.take_count(), device.stats().live), (0, 0));
    drop(tensor.lease().await?);
    holds(&tensor, &bytes).await?;
    ensure_eq!((disk.take_count(), device.stats().host_live), (MIB + 3, 0));
    let downloaded = device.stats().bytes_to_host;
    tensor.evict().await?;
    ensure_eq!(device.stats().bytes_to_host, downloaded);

    let mut tensor = tensor.try_into_mut().map_err(|_| failure("it has another handle"))?;
    tensor.write_bytes(5, &[7; 9]).await?;
    bytes[5..14].fill(7);
    ensure_eq!(Arc::strong_count(&disk), 1);
    holds(&tensor.freeze(), &bytes).await
}

async fn a_loop_reads_only_what_the_host_cannot_cache(subject: &Subject) -> Verdict {
    let mut options = Options::new().budget(16 * MIB).host_budget(24 * MIB).pack(Pack::Off);
    if tensorferry_core::backend::HAS_THREADS {
        options = options.spill_dir(std::env::temp_dir());
    }
    let device = subject.open_with(options).await?;
    let disk = Arc::new(Disk::default());
    let tensors =
        (0..64).map(|seed| disk.attach(&device, MIB, seed)).collect::<Result<Vec<_>>>()?;
    for pass in 1..=7 {
        for (tensor, bytes) in &tensors {
            // Without a kernel for it, a checksum alone would be a download, and no use.
            ensure_eq!(tensor.lease().await?.tensor().checksum().await?, crc32c(bytes));
        }
        // The excess is 24, and a few on the device are the buffer that the others pass through.
        let read = disk.take_count();
        ensure!(pass < 5 || read <= 30 * MIB, pass, read);
    }
    let stats = device.stats();
    ensure!(stats.bytes_to_disk == 0 && stats.peak_host <= 24 * MIB, stats);
    Ok(())
}

async fn a_source_that_fails_fails_only_that_use(subject: &Subject) -> Verdict {
    let device = subject.open_with(Options::new().budget(2 * MIB).host_budget(0)).await?;
    let disk = Arc::new(Disk::default());
    let tensors = (0..8).map(|seed| disk.attach(&device, MIB, seed)).collect::<Result<Vec<_>>>()?;
    for is_broken in [false, false, true, false] {
        disk.is_broken.store(is_broken, Ordering::Relaxed);
        let mut failures = 0;
        for (tensor, bytes) in &tensors {
            match tensor.checksum().await {
                Ok(checksum) => ensure_eq!(checksum, crc32c(bytes)),
                failed => failures += refused(failed, ErrorKind::Io, &["unplugged"]).map(|_| 1)?,
            }
        }
        ensure!(if is_broken { failures >= 6 } else { failures == 0 }, failures);
    }
    Ok(())
}

async fn a_kept_tensor_whose_source_fails_fails_no_other_request(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(16 * MIB).await?;
    let disk = Arc::new(Disk::default());
    let attach = |seed| disk.attach(&device, MIB / 16, seed);
    let tensors = (0..250).map(attach).collect::<Result<Vec<_>>>()?;
    device.prefetch_many(tensors.iter().map(|(tensor, _)| tensor)).await?;
    for (tensor, _) in tensors.iter().step_by(10) {
        tensor.keep_resident().await?;
    }
    disk.is_broken.store(true, Ordering::Relaxed);
    let _large = device.alloc(DType::U8, [8 * MIB]).await?;
    disk.is_broken.store(false, Ordering::Relaxed);
    for (tensor, bytes) in tensors.iter().step_by(10) {
        holds(tensor, bytes).await?;
    }
    Ok(())
}

async fn a_tensor_that_is_copied_whole_is_read_once(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let disk = Arc::new(Disk::default());
    let (tensor, bytes) = disk.attach(&device, MIB, 1)?;
    holds(&tensor.rows(..1000).await?, &bytes[..1000]).await?;
    ensure_eq!(disk.take_count(), 1000);
    for _ in 0..3 {
        holds(&tensor.copy().await?.freeze(), &bytes).await?;
    }
    ensure_eq!(disk.take_count(), MIB);
    Ok(())
}

async fn a_tensor_above_both_budgets_is_read_in_pieces(subject: &Subject) -> Verdict {
    let device = subject.open_with(Options::new().budget(2 * MIB).host_budget(MIB)).await?;
    let (tensor, bytes) = Arc::new(Disk::default()).attach(&device, 9 * MIB + 1, 1)?;
    holds(&tensor, &bytes).await?;
    holds(&tensor.rows(MIB + 1..2 * MIB).await?, &bytes[MIB as usize + 1..2 * MIB as usize]).await
}
