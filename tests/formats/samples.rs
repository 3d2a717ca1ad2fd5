//! Files that the tests write by themselves, without the library's writer.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use rawzip::path::EntryPath;
use rawzip::{CompressionMethod, ZipArchiveWriter};
use serde_json::json;
use tempfile::TempDir;
use tensorferry::{Checkpoint, DType, Device, Entry, MIB, Options, PlatformId, Result, crc32c};

use crate::support::{assert_holds, noise};

pub fn cpu(budget: u64) -> Device {
    tensorferry::open(Options::new().device(PlatformId::CPU).budget(budget)).wait().unwrap()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub bytes: Vec<u8>,
}

pub fn member(name: &str, dtype: DType, shape: &[u64]) -> Member {
    let size = shape.iter().product::<u64>() * dtype.bits() / 8;
    let bytes = noise(size, size + u64::from(crc32c(name.as_bytes())));
    Member { name: name.into(), dtype, shape: shape.into(), bytes }
}

pub fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

pub fn safetensors(members: &[Member]) -> Vec<u8> {
    safetensors_with(members, json!({"format": "pt"}), 0)
}

pub fn safetensors_with(
    members: &[Member],
    metadata: serde_json::Value,
    padding: usize,
) -> Vec<u8> {
    let mut header = json!({"__metadata__": metadata});
    let mut data = Vec::new();
    for Member { name, dtype, shape, bytes } in members {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype.name(), "shape": shape, "data_offsets": offsets});
        data.extend(bytes);
    }
    with_header(&format!("{header}{}", " ".repeat(padding)), &data)
}

pub fn npy_with(version: u8, dict: &str, data: &[u8]) -> Vec<u8> {
    let len = (dict.len() as u32).to_le_bytes();
    let len = &len[..if version == 1 { 2 } else { 4 }];
    [b"\x93NUMPY", &[version, 0][..], len, dict.as_bytes(), data].concat()
}

pub fn npy(descr: &str, is_fortran: bool, shape: &[u64], data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let shape: String = shape.iter().map(|dim| format!("{dim},")).collect();
    npy_with(
        1,
        &format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape})}}\n"),
        data,
    )
}

/// The member's elements, with the first index running fastest.
pub fn in_fortran_order(member: &Member) -> Vec<u8> {
    let width = member.dtype.bits() as usize / 8;
    let mut index = vec![0; member.shape.len()];
    let mut bytes = Vec::new();
    while bytes.len() < member.bytes.len() {
        let at = index.iter().zip(&member.shape).fold(0, |at, (index, dim)| at * dim + index);
        bytes.extend(&member.bytes[at as usize * width..][..width]);
        for (index, dim) in index.iter_mut().zip(&member.shape) {
            *index = (*index + 1) % dim;
            if *index > 0 {
                break;
            }
        }
    }
    bytes
}

pub fn zip(files: &[(&str, &[u8])], deflate: bool) -> Vec<u8> {
    let mut archive = ZipArchiveWriter::new(Vec::new());
    for (name, bytes) in files {
        let method = if deflate { CompressionMethod::DEFLATE } else { CompressionMethod::STORE };
        let file = archive.new_file(EntryPath::verbatim(name.as_bytes()));
        let (mut file, counting) = file.compression_method(method).start().unwrap();
        let mut data = counting.wrap(match deflate {
            true => {
                Box::new(flate2::write::DeflateEncoder::new(&mut file, flate2::Compression::fast()))
            }
            false => Box::new(&mut file) as Box<dyn Write>,
        });
        data.write_all(bytes).unwrap();
        let (_, sizes) = data.finish().unwrap();
        file.finish(sizes).unwrap();
    }
    archive.finish().unwrap()
}

pub fn file(name: &str, bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    (folder, path)
}

pub const INDEX: &str = "model.safetensors.index.json";
pub const FIRST: &str = "model-00001-of-00002.safetensors";
pub const SECOND: &str = "model-00002-of-00002.safetensors";

pub fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

pub fn index(weight_map: serde_json::Value) -> Vec<u8> {
    json!({"metadata": {"total_size": 60}, "weight_map": weight_map}).to_string().into()
}

/// Sorted.
pub fn names_in(folder: &Path) -> Vec<String> {
    let name = |it: std::io::Result<fs::DirEntry>| it.unwrap().file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(name).collect();
    names.sort();
    names
}

/// Reads an entry on the host.
pub fn read(entry: &Entry) -> Result<Member> {
    let mut bytes = vec![0; entry.byte_len() as usize];
    entry.read_bytes(0, &mut bytes).wait()?;
    Ok(Member {
        name: entry.name().into(),
        dtype: entry.dtype(),
        shape: entry.shape().dims().into(),
        bytes,
    })
}

pub fn read_all(checkpoint: &Checkpoint) -> Result<Vec<Member>> {
    checkpoint.entries().iter().map(read).collect()
}

pub fn skipped(checkpoint: &Checkpoint) -> Vec<&str> {
    checkpoint.skipped().iter().map(|skipped| skipped.name()).collect()
}

/// On the host, and on a device whose budget most large members exceed.
#[track_caller]
pub fn assert_has(checkpoint: &Checkpoint, members: &[Member]) {
    let tensors = checkpoint.load(&cpu(MIB)).wait().unwrap();
    assert_eq!(tensors.len(), members.len(), "{tensors:?}");
    for member @ Member { name, dtype, shape, bytes } in members {
        let tensor = &tensors[name];
        let entry = checkpoint.entry(name).unwrap();
        assert_eq!((tensor.dtype(), tensor.shape().dims()), (*dtype, &shape[..]), "{name}");
        assert_holds(tensor, bytes);
        assert!(read(entry).unwrap() == *member, "{name} on the host");
        assert_eq!(entry.checksum().wait().unwrap(), crc32c(bytes), "{name} on the host");
    }
}

/// What a range of rows should give.
pub fn rows(whole: &Member, rows: std::ops::Range<u64>) -> Member {
    let mut part = whole.clone();
    let row = whole.bytes.len() / whole.shape[0] as usize;
    part.shape[0] = rows.end - rows.start;
    part.bytes = whole.bytes[rows.start as usize * row..rows.end as usize * row].into();
    part
}
