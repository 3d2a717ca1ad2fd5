use std::fs;
use std::io::{self, Write};
use std::sync::mpsc;

use futures_lite::future::{block_on, poll_once};
use tensorferry::{
    Checkpoint, CheckpointWriter, DType, Device, ErrorKind, Format, MIB, Result, Tensor,
};

use crate::samples::*;
use crate::support::assert_fails;

const FORMATS: [Format; 4] = [Format::Safetensors, Format::Npy, Format::Npz, Format::TensorProto];

fn upload(device: &Device, member: &Member) -> Tensor {
    device.upload_bytes(&member.bytes, member.dtype, &member.shape).wait().unwrap()
}

fn writer(device: &Device, members: &[Member]) -> CheckpointWriter {
    let add =
        |writer: CheckpointWriter, it: &Member| writer.tensors([(&it.name, &upload(device, it))]);
    members.iter().fold(CheckpointWriter::new(), add)
}

/// A refusal must come before the first byte.
fn bytes_of(writer: CheckpointWriter, format: Format) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let written = writer.write_to(&mut bytes, format).wait();
    assert!(written.is_ok() || bytes.is_empty());
    written.map(|()| bytes)
}

#[test]
fn every_dtype_and_shape_comes_back_or_is_refused_by_name() {
    let device = cpu(MIB);
    for (format, &dtype) in
        FORMATS.iter().flat_map(|&it| DType::ALL.iter().map(move |dtype| (it, dtype)))
    {
        let is_narrow_float = dtype.name().starts_with('F') && dtype.bits() <= 8;
        let is_lacking = match format {
            Format::Safetensors => dtype == DType::C128,
            Format::TensorProto => dtype.bits() == 6 || dtype == DType::F8E8M0,
            _ => is_narrow_float || dtype == DType::BF16,
        };
        let shapes = [&[3, 4][..], &[4], &[0], &[2, 1, 1, 0], &[], &[1; 64]];
        for shape in &shapes[..if dtype.bits() < 8 { 4 } else { 6 }] {
            let members = [member("a", dtype, shape)];
            let bytes = bytes_of(writer(&device, &members), format);
            if is_lacking {
                assert_fails(bytes, ErrorKind::Unsupported, &["\"a\"", dtype.name()]);
            } else {
                let back = Checkpoint::from_bytes("a", bytes.unwrap()).unwrap();
                assert_eq!((back.format(), read_all(&back).unwrap()), (format, members.into()));
            }
        }
    }
}

#[test]
fn the_reference_crate_reads_our_safetensors_with_every_tensor_aligned() {
    let members = [("\"é\"\n", DType::U8), ("h", DType::BF16), ("d", DType::F64), ("", DType::F32)];
    let members = members.map(|(name, dtype)| member(name, dtype, &[3]));
    let bytes =
        bytes_of(writer(&cpu(MIB), &members).metadata([("k", "v")]), Format::Safetensors).unwrap();
    let theirs = ::safetensors::SafeTensors::deserialize(&bytes).unwrap();
    for member in &members {
        let data = theirs.tensor(&member.name).unwrap().data();
        assert_eq!(data, member.bytes);
        assert_eq!(
            (data.as_ptr().addr() - bytes.as_ptr().addr()) as u64 % (member.dtype.bits() / 8),
            0
        );
    }
    let (_, header) = ::safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["k"], "v");
}

#[test]
fn an_npy_file_is_laid_out_as_numpy_does_it() {
    let members = [member("a", DType::I16, &[3])];
    let dict = format!("{:117}\n", "{'descr': '<i2', 'fortran_order': False, 'shape': (3,), }");
    let expected = npy_with(1, &dict, &members[0].bytes);
    assert_eq!(bytes_of(writer(&cpu(MIB), &members), Format::Npy).unwrap(), expected);
}

#[test]
fn saving_streams_from_any_tier_and_leaves_tensors_where_they_are() {
    let sizes = [("above", 41 * MIB + 1), ("evicted", 20 * MIB), ("resident", 21 * MIB + 2)];
    let members = sizes.map(|(name, size)| member(name, DType::U8, &[size]));
    let device = cpu(32 * MIB);
    let tensors = members.each_ref().map(|member| (&member.name, upload(&device, member)));
    let folder = tempfile::tempdir().unwrap();
    let before = device.stats();
    for name in ["model.safetensors", "model.NPZ"] {
        let (path, (sender, seen)) = (folder.path().join(name), mpsc::channel());
        let writer = CheckpointWriter::new().tensors(tensors.iter().map(|(name, it)| (*name, it)));
        writer.on_progress(move |now| sender.send(now.done).unwrap()).save(&path).wait().unwrap();
        let seen: Vec<_> = seen.iter().collect();
        assert!(seen.len() > 5 && seen.is_sorted() && seen.last() == Some(&(82 * MIB + 3)));
        assert_has(&Checkpoint::open(path).unwrap(), &members);
    }
    let after = device.stats();
    assert_eq!(
        (after.bytes_to_device, after.peak_host),
        (before.bytes_to_device, before.peak_host)
    );
    assert_eq!(tensors.map(|(_, tensor)| tensor.is_on_device()), [false, false, true]);
}

#[test]
fn names_stay_text_in_an_archive() {
    let names =
        ["../up", "/root", r"a\b", "C:x", "a//b", "folder/", "", "é/日本", "x.npy", "\u{1b}[2J"];
    let members = names.map(|name| member(name, DType::U8, &[300]));
    let device = cpu(MIB);
    let folder = tempfile::tempdir().unwrap();
    for compress in [false, true] {
        let path = folder.path().join("out.npz");
        writer(&device, &members).compress(compress).save(&path).wait().unwrap();
        assert_eq!(read_all(&Checkpoint::open(path).unwrap()).unwrap(), members);
        assert_eq!(names_in(folder.path()), ["out.npz"]);
    }
}

#[test]
fn what_a_format_cannot_hold_is_refused() {
    let device = cpu(MIB);
    let named = |names: &[&str]| {
        writer(&device, &names.iter().map(|name| member(name, DType::U8, &[1])).collect::<Vec<_>>())
    };
    let odd = Member { bytes: vec![0x21, 0x03], ..member("a", DType::F4, &[3]) };
    let cases = [
        (named(&["a", "b"]), Format::Npy, "exactly one tensor, and there are 2"),
        (named(&[]), Format::TensorProto, "there are 0"),
        (named(&["a"]).metadata([("k", "v")]), Format::Npz, "no metadata"),
        (named(&["a"]).compress(true), Format::Safetensors, "compressed"),
        (named(&["__metadata__"]), Format::Safetensors, "keeps that name"),
        (writer(&device, std::slice::from_ref(&odd)), Format::Safetensors, "inside a byte"),
        (named(&["z", "a", "a.npy"]), Format::Npz, "in place of"),
        (named(&["z", "a\0b"]), Format::Npz, "NUL"),
        (named(&["z", "../é"]), Format::Npz, "ASCII"),
    ];
    for (writer, format, cause) in cases {
        assert_fails(bytes_of(writer, format), ErrorKind::Unsupported, &[cause]);
    }
    assert_fails(bytes_of(named(&["a", "a"]), Format::Npz), ErrorKind::InvalidInput, &["\"a\""]);
    assert_fails(named(&["a"]).save("a.gguf").wait(), ErrorKind::InvalidInput, &["a.gguf", ".npz"]);
    let message =
        bytes_of(writer(&device, std::slice::from_ref(&odd)), Format::TensorProto).unwrap();
    assert_has(&Checkpoint::from_bytes("a.pb", message).unwrap(), &[odd]);
}

#[test]
fn a_save_that_fails_or_is_dropped_leaves_the_old_file_and_nothing_else() {
    let mut archive = zip(&[("a.npy", &npy("|u1", false, &[20 * MIB], &vec![0; 20 << 20]))], false);
    let good = Checkpoint::from_bytes("in.npz", archive.clone()).unwrap();
    archive[19 << 20] = 1;
    let damaged = Checkpoint::from_bytes("in.npz", archive).unwrap();
    for format in FORMATS {
        let name = format!("out.{}", format.extension());
        let (folder, path) = file(&name, b"old");
        let is_as_it_was =
            || fs::read(&path).unwrap() == b"old" && names_in(folder.path()) == [&*name];

        let failed = CheckpointWriter::new().entries(damaged.entries()).save(&path).wait();
        assert_fails(failed, ErrorKind::Format, &[&name, "in.npz", "damaged"]);
        assert!(is_as_it_was());

        let (sender, seen) = mpsc::channel();
        let writer = CheckpointWriter::new().entries(good.entries());
        let mut saving = writer.on_progress(move |now| sender.send(now.done).unwrap()).save(&path);
        while !seen.try_iter().any(|done| done > 2 * MIB) {
            assert!(block_on(poll_once(&mut saving)).is_none());
        }
        drop(saving);
        assert!(is_as_it_was());
    }
}

#[test]
fn a_sink_that_fills_up_fails_the_write_wherever_that_is() {
    struct Full(usize);
    impl Write for Full {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 = self.0.checked_sub(bytes.len()).ok_or(io::Error::other("no space left"))?;
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let device = cpu(MIB);
    let members = [member("a", DType::U8, &[200_000])];
    for (format, compress) in FORMATS.map(|it| (it, false)).into_iter().chain([(Format::Npz, true)])
    {
        let writer = || writer(&device, &members).compress(compress);
        for room in [0, 100_000, bytes_of(writer(), format).unwrap().len() - 1] {
            assert_fails(
                writer().write_to(Full(room), format).wait(),
                ErrorKind::Io,
                &["no space"],
            );
        }
    }
}

#[cfg(unix)]
#[test]
fn a_file_is_replaced_even_by_its_own_tensors_and_a_link_is_not_followed() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let members = [member("a", DType::U8, &[9]), member("b", DType::U8, &[9])];
    let (folder, path) = file("model.safetensors", &safetensors(&members));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    let old = Checkpoint::open(&path).unwrap();
    let link = folder.path().join("link.npz");
    let save = |path| CheckpointWriter::new().entries(&old.entries()[1..]).save(path).wait();

    save(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    symlink(&path, &link).unwrap();
    save(&link).unwrap();
    for (path, format) in [(&path, Format::Safetensors), (&link, Format::Npz)] {
        let new = Checkpoint::open(path).unwrap();
        assert_eq!((new.format(), &read_all(&new).unwrap()[..]), (format, &members[1..]));
    }
    let taken = folder.path().join("folder.npy");
    let nowhere = folder.path().join("absent/a.npy");
    fs::create_dir(&taken).unwrap();
    assert_fails(save(&taken), ErrorKind::Io, &["folder.npy", "a folder"]);
    assert_fails(save(&nowhere), ErrorKind::Io, &["absent/a.npy"]);
}

/// A host that holds the weights once and a little more, and those weights.
fn training() -> (Device, Vec<Tensor>, CheckpointWriter) {
    let options = tensorferry::Options::new().device("cpu").budget(4 * MIB).host_budget(16 * MIB);
    let device = tensorferry::open(options).wait().unwrap();
    let weights: Vec<_> = (0..16).map(|seed| crate::support::noisy(&device, MIB, seed).0).collect();
    let named = weights.iter().enumerate().map(|(index, weight)| (index.to_string(), weight));
    let writer = CheckpointWriter::new().tensors(named);
    (device, weights, writer)
}

#[test]
fn a_step_waits_for_a_slow_save_to_let_go_of_the_old_weights() {
    for name in ["model.safetensors", "model.npz"] {
        let (device, mut weights, writer) = training();
        let folder = tempfile::tempdir().unwrap();
        let (sender, receiver) = mpsc::channel();
        let slow = writer.on_progress(|_| std::thread::sleep(std::time::Duration::from_millis(10)));
        let saving = slow.save(folder.path().join(name)).label("checkpoint");
        saving.on_done(move |saved| sender.send(saved).unwrap());
        for weight in &mut weights {
            *weight = device.upload(vec![1u8; MIB as usize], [MIB]).wait().unwrap();
        }
        receiver.recv().unwrap().unwrap();
        let saved = read_all(&Checkpoint::open(folder.path().join(name)).unwrap()).unwrap();
        assert!(
            saved.iter().zip(0..).all(|(it, seed)| it.bytes == crate::support::noise(MIB, seed))
        );
    }
}

#[test]
fn nothing_waits_for_a_save_that_may_not_go_on() {
    let step = |device: &Device| {
        let upload = |_| device.upload(vec![1u8; MIB as usize], [MIB]).wait();
        assert_fails(
            (0..16).map(upload).collect::<Result<Vec<_>>>(),
            ErrorKind::FullNow,
            &["host"],
        );
    };
    let (device, _, writer) = training();
    let mut awaited = writer.write_to(io::sink(), Format::Safetensors);
    assert!(block_on(poll_once(&mut awaited)).is_none());
    step(&device);

    let (device, _weights, writer) = training();
    let writer = writer.on_progress(move |_| step(&device));
    writer.write_to(io::sink(), Format::Safetensors).wait().unwrap();
}

#[test]
fn a_step_gives_up_on_a_save_whose_sink_waits_for_that_step() {
    let (device, _weights, writer) = training();
    let (mut reader, sink) = io::pipe().unwrap();
    let (sender, receiver) = mpsc::channel();
    writer.write_to(sink, Format::Safetensors).on_done(move |saved| sender.send(saved).unwrap());
    let upload = |_| device.upload(vec![1u8; MIB as usize], [MIB]).wait();
    assert_fails((0..16).map(upload).collect::<Result<Vec<_>>>(), ErrorKind::FullNow, &["host"]);
    assert!(io::copy(&mut reader, &mut io::sink()).unwrap() > 16 * MIB);
    receiver.recv().unwrap().unwrap();
}

#[test]
fn a_format_that_is_given_overrides_the_extension() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.tmp");
    let tensor = cpu(MIB).upload([1u8, 2], [2]).wait().unwrap();
    let writer = || CheckpointWriter::new().tensors([("a", &tensor)]);
    assert_fails(writer().save(&path).wait(), ErrorKind::InvalidInput, &["extension"]);
    writer().save_as(&path, Format::Npz).wait().unwrap();
    assert_eq!(Checkpoint::open(&path).unwrap().format(), Format::Npz);
}
