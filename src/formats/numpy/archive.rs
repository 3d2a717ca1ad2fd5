//! Lists the arrays of an `.npz` file.

use std::sync::Arc;

use rawzip::{CompressionMethod, ZipArchive, ZipFileHeaderRecord, ZipLocator};

use super::header::Header;
use super::member::{Member, Reading, unreadable};
use super::{bytes_after, entry};
use crate::formats::blob::Blob;
use crate::formats::content::{Content, Cursor};
use crate::formats::sniff::NPY_MAGIC;
use crate::formats::{CUT_OFF, Format, Listing, malformed, unsupported};
use crate::{ByteSize, Error, ErrorKind, GIB, Result};

pub(super) const SUFFIX: &str = ".npy";
pub(super) const MAX_INFLATED: u64 = 64 * GIB;
/// Deflate spends at least two bits on 258 bytes.
const MAX_RATIO: u64 = 1032;
/// A record has a name, extra fields and a comment, each of under 64 KiB.
const LARGEST_RECORD: usize = 4 << 16;
/// The end of the directory, and the longest comment after it.
const LARGEST_END: u64 = 22 + u16::MAX as u64;

pub fn list_archive(blob: &Blob) -> Result<Listing> {
    let mut buffer = vec![0; LARGEST_RECORD];
    let locator = ZipLocator::new().max_search_space(LARGEST_END);
    let archive = locator.locate_in_reader(blob.clone(), &mut buffer, blob.len);
    let archive = archive.map_err(|(_, error)| match damaged(error) {
        error if error.kind() == ErrorKind::Format => no_directory(),
        error => error,
    })?;

    let mut members = Vec::new();
    let mut listing = Listing::new(Format::Npz);
    let mut records = archive.entries(&mut buffer);
    let mut scratch = vec![0; LARGEST_RECORD];
    let mut count = 0;
    let mut start = archive.directory_offset();
    while let Some(record) = records.next_entry().map_err(damaged)? {
        (count, start) = (count + 1, start.min(record.local_header_offset()));
        let path = String::from_utf8_lossy(record.file_path().as_bytes());
        let name = path.strip_suffix(SUFFIX).unwrap_or(&path).to_owned();
        let member = locate(&archive, &record, &mut scratch).map_err(in_member(&name))?;
        match why_unreadable(&record) {
            _ if record.is_dir() && member.size == 0 => {}
            Some(reason) => listing.skip(name, reason),
            None => members.push((name, member, path.ends_with(SUFFIX))),
        }
    }
    // What is left of a file may end in another archive, which an array's bytes happened to be.
    if start > 0 {
        return Err(no_directory());
    }
    // Writers without ZIP64 let the count wrap or saturate.
    if count as u16 != archive.entries_hint() as u16 && count < u64::from(u16::MAX) {
        return Err(malformed(format_args!(
            "the archive is damaged: it lists {count} of its {} members",
            archive.entries_hint()
        )));
    }

    members.sort_by_key(|(_, member, _)| member.range.start);
    // Members that share bytes would expand without limit.
    if let Some([_, (name, ..)]) =
        members.array_windows().find(|[a, b]| a.1.range.end >= b.1.range.start)
    {
        return Err(in_member(name)(malformed(
            "the archive is damaged: it overlaps another member",
        )));
    }
    for (name, member, is_named_npy) in members {
        add(&mut listing, &name, is_named_npy, Arc::new(member)).map_err(in_member(&name))?;
    }
    let is_pickle = |name: &str| name.rsplit('/').next() == Some("data.pkl");
    if listing.entries.is_empty() && listing.skipped.iter().any(|it| is_pickle(it.name())) {
        return Err(unsupported(
            "it is a PyTorch checkpoint, a Python pickle in a ZIP archive, which is not supported",
        ));
    }
    Ok(listing)
}

fn locate(
    archive: &ZipArchive<Blob>,
    record: &ZipFileHeaderRecord<'_>,
    scratch: &mut [u8],
) -> Result<Member> {
    let local = archive.get_entry(record.wayfinder()).map_err(damaged)?;
    let (start, end) = local.compressed_data_range();
    // The name has no checksum, but it is there twice.
    if local.local_header(scratch).map_err(damaged)?.file_path().as_bytes()
        != record.file_path().as_bytes()
    {
        return Err(malformed("the archive is damaged: it has two names"));
    }
    if end > archive.directory_offset() {
        return Err(malformed("the archive is damaged: it runs past the end of the data"));
    }
    Ok(Member {
        archive: archive.get_ref().clone(),
        range: start..end,
        is_deflated: record.compression_method() == CompressionMethod::DEFLATE,
        size: record.uncompressed_size_hint(),
        crc: record.crc32(),
        is_verified: false.into(),
    })
}

fn why_unreadable(record: &ZipFileHeaderRecord<'_>) -> Option<String> {
    let method = record.compression_method();
    if record.flags().is_encrypted() {
        Some("it is encrypted".into())
    } else if ![CompressionMethod::STORE, CompressionMethod::DEFLATE].contains(&method) {
        Some(format!("it is compressed with method {method}, and only deflate is supported"))
    } else if str::from_utf8(record.file_path().as_bytes()).is_err() {
        Some("its name is not UTF-8".into())
    } else {
        None
    }
}

fn add(listing: &mut Listing, name: &str, is_named_npy: bool, member: Arc<Member>) -> Result<()> {
    check_size(&member)?;
    let mut reading = Reading::new(member.clone());
    let mut magic = [0; NPY_MAGIC.len()];
    reading.take(&mut magic[..member.size.min(NPY_MAGIC.len() as u64) as usize])?;
    // A damaged array must not pass for something else, and be left out.
    let mut skip = |reading: &mut Reading, reason| {
        futures_lite::future::block_on(reading.verify()).map(|()| listing.skip(name, reason))
    };
    if magic != NPY_MAGIC && !is_named_npy {
        listing.skip(name, "it is not a NumPy array");
        return Ok(());
    } else if magic != NPY_MAGIC {
        return skip(&mut reading, "it is not a NumPy array".into());
    }
    match Header::read(member.size, |_, part| reading.take(part))? {
        Header { array: Err(reason), .. } => skip(&mut reading, reason)?,
        Header { array: Ok(array), len } => {
            if let after @ 1.. = bytes_after(&array, len, member.size)? {
                return Err(malformed(format_args!("{after} bytes follow its array")));
            }
            let content = Content::Buffered(member.clone());
            listing.entries.push(entry(name.into(), array, &member.archive, content, len));
        }
    }
    Ok(())
}

fn check_size(member: &Member) -> Result<()> {
    let size = member.size;
    let stored = member.range.end - member.range.start;
    let is_possible =
        if member.is_deflated { size <= stored.saturating_mul(MAX_RATIO) } else { size == stored };
    if member.is_deflated && size > MAX_INFLATED {
        let limit = ByteSize(MAX_INFLATED);
        Err(unsupported(format_args!("it would expand to {size} bytes, and the limit is {limit}")))
    } else if !is_possible {
        Err(malformed(format_args!(
            "the archive is damaged: {stored} bytes cannot expand to {size}"
        )))
    } else {
        Ok(())
    }
}

fn in_member(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("member {name:?}"))
}

fn no_directory() -> Error {
    malformed(format_args!("{CUT_OFF}: it is a ZIP archive without its directory"))
}

fn damaged(error: rawzip::Error) -> Error {
    match error.into_kind() {
        rawzip::ErrorKind::IO(error) => unreadable(error),
        other => malformed(format_args!("the archive is damaged: {other}")),
    }
}
