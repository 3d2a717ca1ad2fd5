//! Lists the arrays of an `.npz` file.

use std::sync::Arc;

use super::header::Header;
use super::{bytes_after, entry};
use crate::Result;
use crate::formats::content::{Content, Cursor};
use crate::formats::sniff::NPY_MAGIC;
use crate::formats::zip::{Directory, Member, Reading};
use crate::formats::{Format, Listing, malformed};

pub(super) const SUFFIX: &str = ".npy";

pub fn list_archive(directory: &Directory) -> Result<Listing> {
    directory.blob().whole()?;
    let mut listing = Listing::new(Format::Npz);
    let mut readable = Vec::new();
    for (record, member) in directory.records.iter().zip(directory.members()?) {
        let path = String::from_utf8_lossy(&record.path);
        let name = path.strip_suffix(SUFFIX).unwrap_or(&path).to_owned();
        match record.why_unreadable {
            _ if path.ends_with('/') && member.size == 0 => {}
            Some(reason) => listing.skip(name, reason),
            None if path.as_bytes() != record.path => listing.skip(name, "its name is not UTF-8"),
            None => readable.push((record, name, path.ends_with(SUFFIX), Arc::new(member))),
        }
    }
    for (record, name, is_named_npy, member) in readable {
        add(&mut listing, &name, is_named_npy, member).map_err(|error| record.blame(error))?;
    }
    Ok(listing)
}

fn add(listing: &mut Listing, name: &str, is_named_npy: bool, member: Arc<Member>) -> Result<()> {
    member.check_size()?;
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
