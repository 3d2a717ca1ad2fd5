//! NumPy's `.npy` arrays, and `.npz` archives of them.

#[cfg(feature = "npz")]
mod archive;
#[cfg(feature = "npz")]
mod archive_writer;
mod descr;
mod header;
mod literal;

#[cfg(feature = "npz")]
pub(super) use archive::list_archive;
#[cfg(feature = "npz")]
pub(super) use archive_writer::write_archive;

use self::header::{Array, Header};
use super::blob::Blob;
use super::content::Content;
use super::outgoing::{Outgoing, Pump, Sink};
use super::{CUT_OFF, Entry, Format, Listing, io_failed, malformed};
use crate::{ReadAt, Result};

pub(super) fn list(blob: &Blob) -> Result<Listing> {
    let name = blob.stem();
    let mut listing = Listing::new(Format::Npy);
    let Header { len, array } = Header::read(blob.len, |offset, part| blob.read_at(offset, part))?;
    match array {
        Ok(array) => {
            let after = bytes_after(&array, len, blob.len)?;
            if after > 0 {
                // `numpy.save` can add arrays to an open file, and `numpy.load` gives the first.
                let reason = format!("{after} bytes follow the array, perhaps further arrays");
                listing.skip(format!("{name} (rest)"), reason);
            }
            listing.entries.push(entry(name, array, blob, blob.content(), len));
        }
        Err(reason) => listing.skip(name, reason),
    }
    Ok(listing)
}

pub(super) async fn write(
    tensor: Outgoing<'_>,
    pump: &mut Pump<'_>,
    sink: &mut dyn Sink,
) -> Result<()> {
    sink.write_all(&header::encode(&tensor)?).map_err(io_failed)?;
    pump.copy(tensor, sink).await
}

/// How many bytes a file of `len` has after an array that begins at `start`.
fn bytes_after(array: &Array, start: u64, len: u64) -> Result<u64> {
    let end = start + array.shape.byte_len_as(array.element.dtype);
    len.checked_sub(end).ok_or_else(|| {
        malformed(format_args!("{CUT_OFF}: it has {len} bytes, and its header describes {end}"))
    })
}

/// The entry for an array whose bytes are in `content` from `offset` on.
fn entry(name: String, array: Array, file: &Blob, mut content: Content, offset: u64) -> Entry {
    let Array { element, shape, is_fortran } = array;
    if element.is_big_endian {
        content = super::big_endian::swapped(content, element.dtype);
    }
    let entry = Entry::new(name, element.dtype, shape, file.name.clone(), content, offset);
    if !is_fortran {
        return entry;
    }
    // Fortran order is the row-major order of the reversed dimensions.
    let axes: Vec<_> = (0..entry.shape.rank()).rev().collect();
    let reversed: Vec<_> = axes.iter().map(|&axis| entry.shape.dims()[axis]).collect();
    entry
        .reshape(reversed)
        .and_then(|it| it.permute(&axes))
        .expect("NumPy's elements are whole bytes")
}
