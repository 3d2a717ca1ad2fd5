//! The ZIP archives that NumPy and PyTorch write.

mod member;

use rawzip::{
    CompressionMethod, ZipArchive, ZipArchiveEntryWayfinder, ZipFileHeaderRecord, ZipLocator,
};

use self::member::unreadable;
pub(super) use self::member::{MAX_INFLATED, Member, Reading};
use super::blob::Blob;
use super::{CUT_OFF, malformed};
use crate::{Error, ErrorKind, Result};

/// A record has a name, extra fields and a comment, each of under 64 KiB.
const LARGEST_RECORD: usize = 4 << 16;
/// The end of the directory, and the longest comment after it.
const LARGEST_END: u64 = 22 + u16::MAX as u64;
/// The header in front of a member, less its name, with the extra fields that align it.
const USUAL_LOCAL_HEADER: u64 = 256;

/// The list of members at the end of an archive.
pub(super) struct Directory {
    archive: ZipArchive<Blob>,
    /// In the order of their bytes.
    pub records: Vec<Record>,
}

pub(super) struct Record {
    pub path: Vec<u8>,
    pub why_unreadable: Option<&'static str>,
    pub is_deflated: bool,
    crc: u32,
    offset: u64,
    place: ZipArchiveEntryWayfinder,
}

impl Directory {
    pub fn read(blob: &Blob) -> Result<Self> {
        let mut buffer = vec![0; LARGEST_RECORD];
        let locator = ZipLocator::new().max_search_space(LARGEST_END);
        let archive = locator.locate_in_reader(blob.clone(), &mut buffer, blob.len);
        let archive = archive.map_err(|(_, error)| match damaged(error) {
            error if error.kind() == ErrorKind::Format => no_directory(),
            error => error,
        })?;
        blob.will_read(Some(archive.directory_offset()..blob.len))?;

        let mut records = Vec::new();
        let mut entries = archive.entries(&mut buffer);
        while let Some(record) = entries.next_entry().map_err(damaged)? {
            records.push(Record::of(&record));
        }
        records.sort_by_key(|record| record.offset);
        // What is left of a file may end in another archive, which an array's bytes happened to be.
        if records.first().map_or(archive.directory_offset(), |first| first.offset) > 0 {
            return Err(no_directory());
        }
        // Writers without ZIP64 let the count wrap or saturate.
        let count = records.len();
        if count as u16 != archive.entries_hint() as u16 && count < usize::from(u16::MAX) {
            return Err(malformed(format_args!(
                "the archive is damaged: it lists {count} of its {} members",
                archive.entries_hint()
            )));
        }
        Ok(Self { archive, records })
    }

    pub fn blob(&self) -> &Blob {
        self.archive.get_ref()
    }

    /// The folder that `torch.save` puts everything in, with its slash, if it wrote this.
    pub fn pytorch_folder(&self) -> Option<&[u8]> {
        let paths = || self.records.iter().map(|record| &record.path);
        let folders = paths().filter_map(|path| path.strip_suffix(b"data.pkl"));
        let outermost = folders.filter(|it| it.is_empty() || it.ends_with(b"/"));
        outermost.min_by_key(|it| it.len()).filter(|_| !paths().any(|it| it.ends_with(b".npy")))
    }

    /// Finds the bytes of each record.
    pub fn members(&self) -> Result<Vec<Member>> {
        let header = |it: &Record| {
            it.offset..it.offset.saturating_add(it.path.len() as u64 + USUAL_LOCAL_HEADER)
        };
        self.blob().will_read(self.records.iter().map(header))?;
        let mut scratch = vec![0; LARGEST_RECORD];
        let mut end = 0;
        let locate = |record: &Record| {
            let member = self.locate(record, &mut scratch).map_err(|it| record.blame(it))?;
            // Members that share bytes would expand without limit.
            if std::mem::replace(&mut end, member.range.end) >= member.range.start {
                let cause = "the archive is damaged: it overlaps another member";
                return Err(record.blame(malformed(cause)));
            }
            Ok(member)
        };
        // It goes on after an error, so that all that a remote file still lacks is fetched at once.
        self.records.iter().map(locate).collect::<Vec<_>>().into_iter().collect()
    }

    fn locate(&self, record: &Record, scratch: &mut [u8]) -> Result<Member> {
        let local = self.archive.get_entry(record.place).map_err(damaged)?;
        let (start, end) = local.compressed_data_range();
        // The name has no checksum, but it is there twice.
        if local.local_header(scratch).map_err(damaged)?.file_path().as_bytes() != record.path {
            return Err(malformed("the archive is damaged: it has two names"));
        }
        if end > self.archive.directory_offset() {
            return Err(malformed("the archive is damaged: it runs past the end of the data"));
        }
        Ok(Member {
            archive: self.blob().clone(),
            range: start..end,
            is_deflated: record.is_deflated,
            size: record.place.uncompressed_size_hint(),
            crc: record.crc,
            is_verified: false.into(),
            paused: Default::default(),
        })
    }
}

impl Record {
    fn of(record: &ZipFileHeaderRecord<'_>) -> Self {
        let is_deflated = record.compression_method() == CompressionMethod::DEFLATE;
        let why_unreadable = if record.flags().is_encrypted() {
            Some("it is encrypted")
        } else if !is_deflated && record.compression_method() != CompressionMethod::STORE {
            Some("it is compressed with another method, and only deflate is supported")
        } else {
            None
        };
        Self {
            path: record.file_path().as_bytes().into(),
            why_unreadable,
            is_deflated,
            crc: record.crc32(),
            offset: record.local_header_offset(),
            place: record.wayfinder(),
        }
    }

    pub fn blame(&self, error: Error) -> Error {
        let path = String::from_utf8_lossy(&self.path);
        error.context(format_args!("member {:?}", path.strip_suffix(".npy").unwrap_or(&path)))
    }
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
