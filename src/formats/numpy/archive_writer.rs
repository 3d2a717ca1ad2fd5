//! Writes an `.npz` file.

use std::collections::HashSet;
use std::io;

use flate2::Compression;
use flate2::write::DeflateEncoder;
use rawzip::path::{EntryPath, ZipFilePath};
use rawzip::{CompressionMethod, ZipArchiveWriter};

use super::archive::SUFFIX;
use super::{header, write};
use crate::formats::io_failed;
use crate::formats::outgoing::{Outgoing, Pump, Sink};
use crate::formats::zip::MAX_INFLATED;
use crate::{ByteSize, Error, Result};

pub async fn write_archive(
    tensors: Vec<Outgoing<'_>>,
    compress: bool,
    pump: &mut Pump<'_>,
    sink: &mut dyn Sink,
) -> Result<()> {
    let names: HashSet<_> = tensors.iter().map(Outgoing::name).collect();
    let paths = tensors.iter().map(|tensor| {
        let size = header::encode(tensor)?.len() as u64 + tensor.size();
        if compress && size > MAX_INFLATED {
            let limit = ByteSize(MAX_INFLATED);
            return Err(tensor.refuse(format_args!("a deflated member's limit is {limit}")));
        }
        path_for(tensor.name(), &names).map_err(|cause| tensor.refuse(cause))
    });
    let paths = paths.collect::<Result<Vec<_>>>()?;

    let mut archive = ZipArchiveWriter::new(sink);
    let method = if compress { CompressionMethod::DEFLATE } else { CompressionMethod::STORE };
    for (tensor, path) in tensors.into_iter().zip(paths) {
        let started = archive.new_file(path).compression_method(method).start();
        let (mut member, counting) = started.map_err(failed)?;
        let sizes = if compress {
            let mut data = counting.wrap(DeflateEncoder::new(&mut member, Compression::default()));
            write(tensor, pump, &mut data).await?;
            let (deflater, sizes) = data.finish().map_err(failed)?;
            deflater.finish().map_err(io_failed)?;
            sizes
        } else {
            let mut data = counting.wrap(&mut member);
            write(tensor, pump, &mut data).await?;
            data.finish().map_err(failed)?.1
        };
        member.finish(sizes).map_err(failed)?;
    }
    archive.finish().map(drop).map_err(failed)
}

/// A member's name from which NumPy gets the tensor's name back exactly.
fn path_for(name: &str, names: &HashSet<&str>) -> Result<EntryPath<'static>, String> {
    let path = format!("{name}{SUFFIX}");
    if names.contains(&*path) {
        Err(format!("in an npz file, NumPy would give it in place of the tensor {path:?}"))
    } else if name.contains('\0') || path.len() > u16::MAX.into() {
        Err("a name in an npz file has under 64 KiB, and no NUL".into())
    } else if path.is_ascii() {
        Ok(EntryPath::verbatim(path.into_bytes()))
    } else if ZipFilePath::from_str(&path).as_str() == path {
        // Only this way marks a name as UTF-8, and it would tidy one up as a path.
        Ok(EntryPath::conformant(path))
    } else {
        Err("a name in an npz file must be ASCII, or a plain relative path".into())
    }
}

fn failed(error: rawzip::Error) -> Error {
    io_failed(match error.into_kind() {
        rawzip::ErrorKind::IO(error) => error,
        other => io::Error::other(other.to_string()),
    })
}
