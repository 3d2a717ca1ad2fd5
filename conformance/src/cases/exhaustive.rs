//! The cases of a full run, which take long or much memory.

use tensorferry_core::{DType, GIB, KIB, MIB, Options, ReadAt, Result, crc32c, crc32c_combine};

use super::directions::{OFFSETS, check_download, check_range, check_upload};
use crate::Subject;
use crate::check::*;

cases![
    every_length_below_2048_is_exact_each_way,
    the_sizes_around_each_chunk_boundary_are_exact_each_way,
    a_tensor_above_4_gib_is_exact,
];

async fn every_length_below_2048_is_exact_each_way(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    for len in 0..2048 {
        let (tensor, bytes) = noisy(&device, len, len).await?;
        holds(&tensor, &bytes).await?;
        holds(&tensor.copy().await?.freeze(), &bytes).await?;
        // Each length modulo 16 meets each offset.
        let skew = OFFSETS[(len / 16) as usize % OFFSETS.len()];
        check_upload(&device, len, skew).await?;
        check_download(&device, len, skew).await?;
        for offset in OFFSETS {
            check_range(&device, len, offset).await?;
        }
    }
    Ok(())
}

/// Tiles, slots, pieces, chunks and batches are powers of two from 32 KiB to 64 MiB.
async fn the_sizes_around_each_chunk_boundary_are_exact_each_way(subject: &Subject) -> Verdict {
    let cramped = Options::new().copy_threads(3).staging_budget(512 * KIB);
    for (options, largest) in [(Options::new(), 64 * MIB), (cramped, 2 * MIB)] {
        let device = subject.open_with(options).await?;
        for edge in (15..27).map(|power| 1u64 << power).filter(|&edge| edge <= largest) {
            let steps: &[i64] =
                if edge <= 4 * MIB { &[-17, -16, -4, -1, 0, 1, 3, 4, 16, 17] } else { &[-1, 0, 1] };
            for (&step, offset) in steps.iter().zip(OFFSETS.into_iter().cycle()) {
                let len = edge.saturating_add_signed(step);
                check_upload(&device, len, 0).await?;
                check_download(&device, len, 0).await?;
                check_range(&device, len, offset).await?;
            }
        }
    }
    Ok(())
}

/// Each 8 bytes hold a scramble of their position, so an offset that wraps round shows.
struct Numbered;

impl Numbered {
    fn bytes(offset: u64, len: u64) -> Vec<u8> {
        let words = offset / 8..(offset + len).div_ceil(8);
        let words: Vec<_> = words.map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
        bytemuck::cast_slice(&words)[(offset % 8) as usize..][..len as usize].to_vec()
    }
}

impl ReadAt for Numbered {
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&Self::bytes(offset, buffer.len() as u64));
        Ok(())
    }
}

async fn a_tensor_above_4_gib_is_exact(subject: &Subject) -> Verdict {
    const PIECE: u64 = 16 * MIB;
    let device = subject.open().await?;
    let size = 4 * GIB + 3 * MIB + 5;
    require(&device, Need::Room(size + 128 * MIB))?;
    let tensor = device.load(Numbered, DType::U8, [size]).await?;
    ensure!(tensor.is_on_device());
    let mut crc = 0;
    let mut buffer = vec![0; PIECE as usize];
    for start in (0..size).step_by(PIECE as usize) {
        let expected = Numbered::bytes(start, PIECE.min(size - start));
        tensor.read_bytes(start, &mut buffer[..expected.len()]).await?;
        same_bytes(&buffer[..expected.len()], &expected)?;
        crc = crc32c_combine(crc, crc32c(&expected), expected.len() as u64);
    }
    ensure_eq!(tensor.checksum().await?, crc);

    let mut tensor = tensor.try_into_mut().map_err(|_| failure("it has one handle"))?;
    let start = 4 * GIB - MIB - 1;
    let patch = noise(2 * MIB, 1);
    tensor.write_bytes(start, &patch).await?;
    let tensor = tensor.freeze();
    let mut expected = Numbered::bytes(start - 7, size - start + 7);
    expected[7..][..patch.len()].copy_from_slice(&patch);
    holds(&tensor.rows(start - 7..).await?, &expected).await?;
    holds(&tensor.rows(..2 * MIB).await?, &Numbered::bytes(0, 2 * MIB)).await
}
