//! What `torch.save` writes: a pickle that describes tensors, and the storages that they view.
//!
//! Nothing in it is run or imported. `pickle` turns the opcodes into a graph of plain data, `walk`
//! goes through that, `catalog` names what it finds, and `view` knows the few calls by which PyTorch rebuilds a tensor.
//!
//! No crate is used. `pytorch-reader` gives no offsets, so its bytes cannot go straight into staging.
//! `ztensor-compat` loses transposed and tied tensors, and `serde-pickle` has no persistent ids, by
//! which a tensor names its storage.

mod catalog;
mod pickle;
mod view;
mod walk;

use std::collections::HashMap;
use std::sync::Arc;

use futures_lite::future::block_on;

use self::pickle::{Node, Pickle};
use self::view::{Reference, Storage, Storages};
use super::blob::Blob;
use super::content::{Content, Cursor};
use super::scanner::{MAX_HEADER, Scanner};
use super::zip::{Directory, Member, Reading};
use super::{CUT_OFF, Listing, malformed, room, unsupported};
use crate::{ByteSize, Result};

const LEGACY_MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;
/// In the legacy form, each storage's length comes before it.
const LENGTH: u64 = 8;

/// The form since PyTorch 1.6. As in `torch.load`, a stored storage's CRC-32 is not checked, since
/// that would take a pass over all of it before any part could be used.
pub(super) fn list_archive(directory: &Directory, folder: &[u8]) -> Result<Listing> {
    let blob = directory.blob();
    let mut storages = Storages::default();
    let mut pickle = None;
    let mut has_constants = false;
    for (record, member) in directory.records.iter().zip(directory.members()?) {
        let checked = || {
            let readable = record.why_unreadable.map_or(Ok(()), |why| Err(unsupported(why)));
            readable.and_then(|()| member.check_size()).map_err(|error| record.blame(error))?;
            Ok(member)
        };
        let contents = |member: Result<_>| contents(member?).map_err(|error| record.blame(error));
        let path = record.path.strip_prefix(folder).unwrap_or_default();
        match path {
            b"data.pkl" => pickle = Some(Blob::in_memory(blob.name.clone(), contents(checked())?)),
            b"byteorder" => storages.is_big_endian = contents(checked())? == b"big",
            _ if let Some(key) = path.strip_prefix(b"data/") => {
                let key = String::from_utf8_lossy(key).into();
                if storages.by_key.insert(key, storage(checked()?)?).is_some() {
                    return Err(
                        record.blame(malformed("it is ambiguous: two members have its name"))
                    );
                }
            }
            _ => has_constants |= path.starts_with(b"constants/"),
        }
    }
    let pickle = pickle.expect("that is how its folder was found");
    let mut listing = walk::list(&Pickle::read(&mut Scanner::new(&pickle))?, &storages, blob)?;
    if has_constants {
        listing.skip("constants", "they are part of TorchScript's code, and have no names");
    }
    Ok(listing)
}

fn storage(member: Member) -> Result<Storage> {
    let len = member.size;
    if !member.is_deflated {
        return Ok(Storage { content: member.archive.content(), start: member.range.start, len });
    }
    member.archive.whole()?;
    Ok(Storage { content: Content::Buffered(Arc::new(member)), start: 0, len })
}

fn contents(member: Member) -> Result<Vec<u8>> {
    let size = member.size;
    if size > MAX_HEADER {
        return Err(unsupported(format_args!("it is above the limit of {}", ByteSize(MAX_HEADER))));
    }
    member.archive.will_read(Some(member.range.clone()))?;
    // PyTorch can be told to leave the checksums out.
    let has_crc = member.crc != 0;
    let mut reading = Reading::new(Arc::new(member));
    let mut bytes = Vec::new();
    reading.take(room(&mut bytes, size)?)?;
    if has_crc {
        block_on(reading.verify())?;
    }
    Ok(bytes)
}

/// Five pickles, of which the last has the keys of the storages that follow, in their order.
pub(super) fn list_legacy(blob: &Blob) -> Result<Listing> {
    let scanner = &mut Scanner::new(blob);
    let is_magic = |it: Pickle| matches!(it[it.root], Node::Int(LEGACY_MAGIC));
    if !Pickle::read(scanner).map(is_magic)? {
        return Err(unsupported(
            "it is a Python pickle that PyTorch's torch.save did not write, which is not supported",
        ));
    }
    // The form's version, and the sizes of the writer's integers.
    Pickle::read(scanner)?;
    Pickle::read(scanner)?;
    let pickle = Pickle::read(scanner)?;
    let keys = Pickle::read(scanner)?;

    let references = pickle.ids().filter_map(|id| Reference::of(&pickle, id));
    let mut references: HashMap<_, _> = references.map(|it| (it.key, it)).collect();
    let mut storages = Storages::default();
    let mut lengths = Vec::new();
    let mut end = scanner.position();
    for &key in keys.sequence(keys.root).unwrap_or_default() {
        let reference = keys.text(key).and_then(|key| references.remove(key));
        let reference = reference.ok_or_else(|| malformed("its list of storages is damaged"))?;
        let len = reference.len.saturating_mul(reference.width()?);
        let start = end.saturating_add(LENGTH);
        lengths.push((end..start, reference.len));
        storages
            .by_key
            .insert(reference.key.into(), Storage { content: blob.content(), start, len });
        end = start.saturating_add(len);
    }
    let after = blob.len.checked_sub(end).ok_or_else(|| {
        malformed(format_args!("{CUT_OFF}: it has {} bytes, and describes {end}", blob.len))
    })?;
    blob.will_read(lengths.iter().map(|(place, _)| place.clone()))?;
    for (place, expected) in lengths {
        if blob.read(place)? != expected.to_le_bytes() {
            return Err(malformed("it is damaged: it gives a storage two lengths"));
        }
    }
    let mut listing = walk::list(&pickle, &storages, blob)?;
    if after > 0 {
        // `torch.save` can add to an open file, and `torch.load` gives the first.
        let reason = format!("{after} bytes follow the storages, perhaps further saves");
        listing.skip(format!("{} (rest)", blob.stem()), reason);
    }
    Ok(listing)
}
