//! Telling what a file is.

use tensorferry::{Checkpoint, DType, ErrorKind, Format};

use crate::gguf::Gguf;
use crate::pickles::state_dict;
use crate::samples::*;
use crate::support::{assert_fails, noise};

/// The same tensor in each format.
pub fn in_every_format() -> (Member, [(Format, Vec<u8>); 8]) {
    let tensor = member("a", DType::F32, &[2, 3]);
    let array = npy("<f4", false, &[2, 3], &tensor.bytes);
    let preamble = [0x08, 1, 0x12, 8, 0x12, 2, 0x08, 2, 0x12, 2, 0x08, 3, 0x22, 24];
    let files = [
        (Format::Safetensors, safetensors(std::slice::from_ref(&tensor))),
        (Format::Npz, zip(&[("a.npy", &array)], false)),
        (Format::Npz, zip(&[("a.npy", &array)], true)),
        (Format::Npy, array),
        (Format::Gguf, Gguf::default().plain(&tensor).bytes()),
        (Format::PyTorch, state_dict(std::slice::from_ref(&tensor)).zip(false)),
        (Format::PyTorch, state_dict(std::slice::from_ref(&tensor)).legacy()),
        (Format::TensorProto, [&preamble, &tensor.bytes[..]].concat()),
    ];
    (tensor, files)
}

#[test]
fn the_content_tells_the_format_whatever_the_name() {
    let (tensor, files) = in_every_format();
    for (format, bytes) in files {
        for name in ["a", "a.NPY", "a.SafeTensors", "a.npz", "a.pb", "a.bin"] {
            let (_folder, path) = file(name, &bytes);
            let checkpoint = Checkpoint::open(path).unwrap();
            assert_eq!(
                (checkpoint.format(), read_all(&checkpoint).unwrap()),
                (format, vec![tensor.clone()])
            );
        }
    }
}

#[test]
fn a_header_length_that_looks_like_a_signature_is_still_safetensors() {
    for start in [b"\x80\x02", b"\x1f\x8b", b"{\"", b"<h", b"\x08\x01", b"PK"] {
        let header = format!("{{{}}}", " ".repeat(usize::from(u16::from_le_bytes(*start)) - 2));
        let bytes = with_header(&header, &[]);
        assert_eq!(
            Checkpoint::from_bytes("model", bytes.clone()).unwrap().format(),
            Format::Safetensors
        );
        for len in 1..=9 {
            let cut = Checkpoint::from_bytes("model", bytes[..len].to_vec());
            assert_fails(cut, ErrorKind::Format, &["cut off"]);
        }
    }
}

#[test]
fn what_is_no_tensor_file_is_named_with_the_likely_cause() {
    use ErrorKind::{Format, Unsupported};
    let torch = zip(&[("model/data.pkl", b"\x80\x02}."), ("model/data/0", &[0; 8])], false);
    let cases: [(&[u8], _, _); 13] = [
        (b"", Format, "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", Format, "Git LFS"),
        (b"\n<!DOCTYPE html><title>404</title>", Format, "HTML page"),
        (b"\xef\xbb\xbf<HTML><body>Forbidden</body>", Format, "HTML page"),
        (b"<?xml version=\"1.0\"?><Error>AccessDenied</Error>", Format, "XML"),
        (b"{\"error\":\"Invalid credentials\"}", Format, "Invalid credentials"),
        (b"Entry not found", Format, "text, which begins \"Entry not found\""),
        (b"GGUF\x01\0\0\0\x23\x01\0\0\0\0\0\0", Unsupported, "version 1 of GGUF"),
        (b"././@PaxHeader\0\0\0", Unsupported, "tar archive"),
        (b"\x80\x04\x95\x05\0\0\0\0\0\0\0}\x94.", Unsupported, "pickle"),
        (&torch[..50], Format, "cut off"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03", Unsupported, "gzip"),
        (&[0; 4096], Format, "zeros"),
    ];
    for name in ["model.safetensors", "model.npy", "model.npz", "model.pb"] {
        for (bytes, kind, cause) in cases {
            let (_folder, path) = file(name, bytes);
            assert_fails(Checkpoint::open(path), kind, &[name, cause]);
        }
    }
    let (folder, path) = file("noise", &noise(999, 0));
    assert_fails(Checkpoint::open(path), Format, &["noise", "not a tensor file"]);
    assert_fails(Checkpoint::open(folder.path().join("absent")), ErrorKind::Io, &["absent"]);
}

#[test]
fn an_onnx_model_is_called_so_whatever_its_version_and_producer() {
    let rest = b"\x3a\x03\x12\x01g\x42\x02\x10\x11";
    for (version, producer) in (3..=13).flat_map(|it| [(it, &b""[..]), (it, b"\x12\x07pytorch")]) {
        for name in ["model.onnx", "model.pb"] {
            let opened = Checkpoint::from_bytes(name, [&[0x08, version], producer, rest].concat());
            assert_fails(opened, ErrorKind::Format, &[name, "but an ONNX model"]);
        }
    }
}

#[test]
fn a_download_that_stops_anywhere_is_called_cut_off() {
    for (format, bytes) in in_every_format().1 {
        let name = format!("a.{}", format.extension());
        // A message that ends between two fields is a whole one.
        let can_tell = |len: &usize| format != Format::TensorProto || ![2, 12].contains(len);
        for len in (1..bytes.len()).filter(can_tell) {
            let cut = Checkpoint::from_bytes(&name, bytes[..len].to_vec());
            assert_fails(cut, ErrorKind::Format, &[&name, "cut off"]);
        }
    }
}

#[test]
fn an_io_error_keeps_its_source() {
    let error = tensorferry::Checkpoint::open("absent.safetensors").unwrap_err();
    let source = std::error::Error::source(&error)
        .and_then(|source| source.downcast_ref::<std::io::Error>());
    assert_eq!(source.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound));
}
