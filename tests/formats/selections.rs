//! Entries that are sliced, permuted, cast or concatenated.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tensorferry::{
    Checkpoint, CheckpointWriter, DType, Entry, ErrorKind, Format, HostSlice, MIB, Options, ReadAt,
    Result, Selection, crc32c,
};

use crate::remote::Server;
use crate::samples::*;
use crate::support::{assert_fails, assert_holds};

/// The same array, in each way that its bytes can be had.
fn in_every_form(array: &Member) -> Vec<Checkpoint> {
    let swapped = array.bytes.chunks(4).flat_map(|number| number.iter().rev()).copied().collect();
    let swapped = Member { bytes: swapped, ..array.clone() };
    let plain = npy("<f4", false, &array.shape, &array.bytes);
    let fortran = npy(">f4", true, &array.shape, &in_fortran_order(&swapped));
    let safetensors = safetensors(std::slice::from_ref(array));
    let files = [
        ("w.safetensors", safetensors.clone()),
        ("w.npy", npy("<f4", true, &array.shape, &in_fortran_order(array))),
        ("w.npz", zip(&[("w.npy", &plain)], false)),
        ("w.npz", zip(&[("w.npy", &fortran)], true)),
    ];
    let local = files.map(|(name, bytes)| Checkpoint::from_bytes(name, bytes).unwrap());
    local.into_iter().chain([Server::of(safetensors).open().unwrap()]).collect()
}

/// Takes the same steps with an entry, and with a selection, which the conformance suite checks.
macro_rules! both {
    ($entry:expr, $selection:expr, $(.$step:ident $arguments:tt)*) => {
        ($entry$(.$step $arguments.unwrap())*, $selection.clone()$(.$step $arguments.unwrap())*)
    };
}

#[test]
fn every_step_works_on_every_form_of_file() {
    let array = member("w", DType::F32, &[70, 50, 41]);
    let all = HostSlice::from_bytes(&array.bytes, array.dtype, &array.shape).unwrap().select();
    for checkpoint in in_every_form(&array) {
        let whole = checkpoint.entry("w").unwrap();
        let (left, its_left) = both!(whole, all, .slice(1, 40..).cast(DType::F16));
        let (right, its_right) = both!(whole, all, .step_by(1, -9).cast(DType::F16));
        let joined = Entry::concat("w", 1, [&left, &right]).unwrap();
        let its_joined = Selection::concat(1, [its_left, its_right]).unwrap();
        for (entry, selection) in [
            both!(whole, all, .slice(2, 8..24)),
            both!(whole, all, .slice(0, 1..).step_by(1, 4).step_by(0, -3).cast(DType::BF16)),
            both!(whole, all, .permute(&[2, 0, 1]).cast(DType::F64)),
            both!(whole, all, .permute(&[2, 1, 0])),
            both!(whole, all, .gather_rows(&[69, 3, 3, 20]).cast(DType::F64)),
            both!(whole, all, .slice(1, 5..5)),
            both!(whole, all, .slice(1, 5..5).cast(DType::F64)),
            both!(joined, its_joined, .permute(&[1, 0, 2]).slice(0, 7..)),
        ] {
            let expected = selection.to_bytes().wait().unwrap();
            let part = checkpoint.with_entries([entry.clone()]).unwrap();
            assert_eq!(entry.checksum().wait().unwrap(), crc32c(&expected), "{entry:?}");
            for device in [cpu(64 * MIB), cpu(MIB / 4)] {
                assert_holds(&entry.load(&device).wait().unwrap(), &expected);
                assert_holds(&part.attach(&device).wait().unwrap()["w"], &expected);
            }
            let mut saved = Vec::new();
            let writer = CheckpointWriter::new().entries([&entry]);
            writer.write_to(&mut saved, Format::Safetensors).wait().unwrap();
            assert!(saved.ends_with(&expected), "{entry:?}");
        }
    }
}

#[test]
fn q_k_and_v_load_into_one_tensor_and_each_byte_crosses_once() {
    let members = [("q", 512), ("k", 128), ("v", 128)]
        .map(|(name, rows)| member(name, DType::BF16, &[rows, 512]));
    let checkpoint = Checkpoint::from_bytes("model", safetensors(&members)).unwrap();
    let qkv = Entry::concat("qkv", 0, checkpoint.entries()).unwrap();
    let device = tensorferry::open(Options::new().device("cpu").pooling(false)).wait().unwrap();
    let tensor = qkv.load(&device).wait().unwrap();
    let stats = device.stats();
    assert_eq!(
        (stats.bytes_to_device, stats.peak_reserved),
        (qkv.byte_len(), tensor.allocated_size())
    );
    assert_holds(&tensor, &members.map(|it| it.bytes).concat());
}

#[test]
fn the_narrower_form_of_an_entry_crosses_the_link() {
    // It is more than one piece of a file that is decoded.
    let array = member("w", DType::F32, &[2100, 2048]);
    let host = HostSlice::from_bytes(&array.bytes, array.dtype, &array.shape).unwrap();
    let bytes = safetensors(std::slice::from_ref(&array));
    for checkpoint in [Server::of(bytes.clone()).open(), Checkpoint::from_bytes("w", bytes)] {
        let whole = checkpoint.unwrap().entry("w").unwrap().clone();
        for (dtype, width) in [(DType::BF16, 2), (DType::F64, 4)] {
            let device = cpu(128 * MIB);
            let entry = whole.cast(dtype).unwrap().reshape([2048, 2100]).unwrap();
            let tensor = entry.load(&device).wait().unwrap();
            assert_eq!(device.stats().bytes_to_device, 2100 * 2048 * width);
            assert_holds(&tensor, &host.select().cast(dtype).unwrap().to_bytes().wait().unwrap());
        }
    }
}

#[test]
fn a_remote_slice_fetches_close_rows_together_and_skips_far_ones() {
    let server = Server::of(safetensors(&[member("w", DType::U8, &[8, 1024, 1024])]));
    let whole = server.open().unwrap().entry("w").unwrap().clone();
    server.requests();
    whole.slice(1, 2..4).unwrap().slice(2, ..128).unwrap().checksum().wait().unwrap();
    assert_eq!(server.requests(), [1024 + 128; 8]);
}

#[test]
fn a_deflated_member_is_inflated_once_in_whatever_order_its_rows_are_taken() {
    struct Counted(Vec<u8>, Arc<AtomicU64>);

    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            self.1.fetch_add(1, Ordering::Relaxed);
            &self.0
        }
    }

    let array = member("w", DType::U8, &[2200, 16_000]);
    let all = HostSlice::new(&array.bytes, &array.shape).unwrap().select();
    let archive = zip(&[("w.npy", &npy("|u1", false, &array.shape, &array.bytes))], true);
    let reads = Arc::new(AtomicU64::new(0));
    let checkpoint = Checkpoint::from_bytes("w.npz", Counted(archive, reads.clone())).unwrap();
    let whole = &checkpoint.entries()[0];
    let repeated: Vec<_> = (0..3000).map(|n| n * n % 2200).collect();
    whole.checksum().wait().unwrap();
    let one_pass = reads.swap(0, Ordering::Relaxed);
    for (entry, selection) in [
        both!(whole, all, .step_by(0, -1)),
        both!(whole, all, .gather_rows(&repeated)),
        both!(whole, all, .slice(1, 1..).step_by(1, -1)),
    ] {
        assert_eq!(entry.checksum().wait().unwrap(), crc32c(&selection.to_bytes().wait().unwrap()));
        assert!(reads.swap(0, Ordering::Relaxed) <= one_pass);
    }
}

#[test]
fn a_lookup_in_an_attached_array_reads_no_further_than_its_rows() {
    /// It has only so many of its bytes.
    struct Shrinking(Vec<u8>, Arc<AtomicU64>);

    impl AsRef<[u8]> for Shrinking {
        fn as_ref(&self) -> &[u8] {
            &self.0[..self.1.load(Ordering::Relaxed) as usize]
        }
    }

    let array = member("w", DType::F32, &[64, 4096]);
    let swapped: Vec<_> = array.bytes.chunks(4).flat_map(|it| it.iter().rev()).copied().collect();
    let big_endian = npy(">f4", false, &array.shape, &swapped);
    let stored = zip(&[("w.npy", &npy("<f4", false, &array.shape, &array.bytes))], false);
    for file in [zip(&[("w.npy", &big_endian)], false), big_endian, stored] {
        let len = Arc::new(AtomicU64::new(file.len() as u64));
        let checkpoint = Checkpoint::from_bytes("w", Shrinking(file, len.clone())).unwrap();
        checkpoint.entries()[0].checksum().wait().unwrap();
        let table = checkpoint.attach(&cpu(MIB)).wait().unwrap().remove("w").unwrap();
        len.store(MIB / 2, Ordering::Relaxed);
        let found = table.select().gather_rows(&[20, 3]).unwrap().to_bytes().wait().unwrap();
        assert!(found == [rows(&array, 20..21).bytes, rows(&array, 3..4).bytes].concat());
    }
}

#[test]
fn a_fused_tensor_is_split_under_new_names() {
    let fused = member("qk", DType::F32, &[6, 4]);
    let file = Checkpoint::from_bytes("model", safetensors(std::slice::from_ref(&fused))).unwrap();
    let halves = [("k", 3..6), ("q", 0..3)];
    let parts =
        halves.clone().map(|(name, at)| file.entries()[0].rows(at).unwrap().with_name(name));
    let expected = halves.map(|(name, at)| Member { name: name.into(), ..rows(&fused, at) });
    assert_has(&file.with_entries(parts).unwrap(), &expected);
}

#[test]
fn a_damaged_member_fails_a_slice_that_leaves_the_damage_out() {
    let array = member("w", DType::F32, &[64, 64]);
    let mut archive = zip(&[("w.npy", &npy("<f4", false, &array.shape, &array.bytes))], false);
    archive[16_000] ^= 1;
    let whole = Checkpoint::from_bytes("w.npz", archive).unwrap().entries()[0].clone();
    let corner = whole.slice(0, ..8).unwrap().slice(1, ..8).unwrap();
    assert_fails(corner.load(&cpu(MIB)).wait(), ErrorKind::Format, &["w.npz", "CRC-32"]);
}

#[test]
fn an_entry_is_a_source_and_a_source_may_read_one() {
    struct Reading(Entry);

    impl ReadAt for Reading {
        fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
            self.0.read_bytes(offset, buffer).label("a source").wait()
        }
    }

    let array = member("w", DType::F32, &[300, 1001]);
    let device = cpu(64 * MIB);
    let mut forms = in_every_form(&array);
    let remote = forms.pop().unwrap().entries()[0].clone();
    for entry in forms.iter().map(|checkpoint| &checkpoint.entries()[0]) {
        assert_holds(
            &device.load(entry, entry.dtype(), entry.shape()).wait().unwrap(),
            &array.bytes,
        );
        let attached = device.attach(Reading(entry.clone()), entry.dtype(), entry.shape());
        assert_holds(&attached.unwrap(), &array.bytes);
        let past_the_end = entry.read_at(entry.byte_len() - 1, &mut [0; 2]);
        assert_fails(past_the_end, ErrorKind::OutOfBounds, &["\"w\"", "do not fit"]);
    }
    let loaded = device.load(&remote, remote.dtype(), remote.shape()).wait();
    assert_fails(loaded, ErrorKind::Unsupported, &["fetched in ranges"]);
}

#[test]
fn a_bad_step_names_the_file_and_the_tensor() {
    let members = [member("a", DType::F4, &[4, 6]), member("b", DType::I32, &[4, 6])];
    let checkpoint = Checkpoint::from_bytes("model", safetensors(&members)).unwrap();
    let [a, b] = checkpoint.entries() else { panic!("it has two") };
    assert_fails(a.slice(1, 1..3), ErrorKind::InvalidInput, &["model", "\"a\"", "split a byte"]);
    assert_fails(b.slice(1, 1..7), ErrorKind::OutOfBounds, &["model", "\"b\"", "1..7"]);
    assert_fails(b.cast(DType::F32), ErrorKind::Unsupported, &["model", "\"b\"", "I32"]);
    assert_fails(b.reshape([5, 5]), ErrorKind::InvalidInput, &["model", "\"b\"", "25"]);
    assert_fails(Entry::concat("c", 0, [a, b]), ErrorKind::DTypeMismatch, &["\"c\"", "I32"]);
    assert_fails(Entry::concat("c", 0, []), ErrorKind::InvalidInput, &["\"c\"", "nothing"]);
}
