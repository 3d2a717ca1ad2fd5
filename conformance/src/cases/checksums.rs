use tensorferry_core::{KIB, MIB, crc32c};

use crate::Subject;
use crate::check::*;

cases![it_is_the_standard_crc32c, it_downloads_nothing, it_sees_every_changed_byte];

/// The values are from RFC 3720, appendix B.4, and the CRC's check string.
async fn it_is_the_standard_crc32c(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let ascending: Vec<u8> = (0..32).collect();
    let known: [(&[u8], u32); 4] = [
        (b"123456789", 0xE306_9283),
        (&[0; 32], 0x8A91_36AA),
        (&[0xFF; 32], 0x62A8_AB43),
        (&ascending, 0x46DD_794E),
    ];
    for (bytes, expected) in known {
        let tensor = device.upload(bytes, [bytes.len()]).await?;
        ensure_eq!(tensor.checksum().await?, expected);
        ensure_eq!(tensor.to_host().await?.checksum(), expected);
    }
    Ok(())
}

async fn it_downloads_nothing(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    require(&device, Need::Checksum)?;
    for len in [4 * KIB + 1, 32 * KIB, 64 * KIB + 16, MIB - 15, 37 * MIB + 5] {
        let (tensor, bytes) = noisy(&device, len, len).await?;
        ensure_eq!(tensor.checksum().await?, crc32c(&bytes));
    }
    ensure_eq!(device.stats().bytes_to_host, 0);
    Ok(())
}

async fn it_sees_every_changed_byte(subject: &Subject) -> Verdict {
    let device = subject.open().await?;
    let (mut tensor, mut bytes) = noisy(&device, MIB + 3, 1).await?;
    for at in [0, 15, 16, 4095, 4096, bytes.len() / 2, bytes.len() - 1] {
        bytes[at] ^= 1;
        let mut writable = tensor.try_into_mut().map_err(|_| failure("it has one handle"))?;
        writable.write_bytes(at as u64, &bytes[at..=at]).await?;
        tensor = writable.freeze();
        ensure_eq!(tensor.checksum().await?, crc32c(&bytes));
    }
    Ok(())
}
