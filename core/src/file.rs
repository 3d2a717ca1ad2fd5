//! Reads and writes at an offset, so that threads can share a file.

use std::fs::File;
use std::io;

/// Fills `buffer` from `offset` on.
pub fn read_exact_at(file: &File, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
    while !buffer.is_empty() {
        let read = progress(read_at(file, buffer, offset), io::ErrorKind::UnexpectedEof)?;
        (offset, buffer) = (offset + read as u64, &mut buffer[read..]);
    }
    Ok(())
}

pub(crate) fn write_all_at(file: &File, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = progress(write_at(file, bytes, offset), io::ErrorKind::WriteZero)?;
        (offset, bytes) = (offset + written as u64, &bytes[written..]);
    }
    Ok(())
}

fn progress(moved: io::Result<usize>, if_none: io::ErrorKind) -> io::Result<usize> {
    match moved {
        Ok(0) => Err(if_none.into()),
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
        other => other,
    }
}

fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, buffer, offset);
    #[cfg(not(any(unix, windows)))]
    io::Read::read(&mut moved_to(file, offset)?, buffer)
}

fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::write_at(file, bytes, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_write(file, bytes, offset);
    #[cfg(not(any(unix, windows)))]
    io::Write::write(&mut moved_to(file, offset)?, bytes)
}

/// These targets have one thread, so the file's position is not contended.
#[cfg(not(any(unix, windows)))]
fn moved_to(mut file: &File, offset: u64) -> io::Result<&File> {
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset)).map(|_| file)
}
