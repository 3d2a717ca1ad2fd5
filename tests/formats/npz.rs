use tensorferry::{Checkpoint, DType, ErrorKind, MIB, Result};

use crate::samples::*;
use crate::support::assert_fails;

fn open(bytes: Vec<u8>) -> Result<Checkpoint> {
    Checkpoint::from_bytes("arrays.npz", bytes)
}

fn bytes_array(len: u64) -> Vec<u8> {
    npy("|u1", false, &[len], &member("a", DType::U8, &[len]).bytes)
}

/// Overwrites a field of the directory's last record.
fn patched(mut archive: Vec<u8>, offset: usize, field: &[u8]) -> Vec<u8> {
    let record = archive.windows(4).rposition(|bytes| bytes == b"PK\x01\x02").unwrap();
    archive[record + offset..][..field.len()].copy_from_slice(field);
    archive
}

#[test]
fn members_that_are_no_numeric_arrays_do_not_block_the_others() {
    let array = bytes_array(5);
    let pickled = npy("|O", false, &[1], b"\x80\x04N.");
    let files: [(&str, &[u8]); 6] = [
        ("objects.npy", &pickled),
        ("../a.npy", &array),
        ("folder/", b""),
        ("notes.txt", b"hi"),
        ("bare", &array),
        ("bzip2.npy", &array),
    ];
    for deflate in [false, true] {
        let checkpoint = open(patched(zip(&files, deflate), 10, &[12])).unwrap();
        let named = |name: &str| Member { name: name.into(), ..member("a", DType::U8, &[5]) };
        assert_has(&checkpoint, &["../a", "bare"].map(named));
        assert_eq!(skipped(&checkpoint), ["bzip2", "objects", "notes.txt"]);
        assert_fails(checkpoint.select(["objects"]), ErrorKind::Unsupported, &["pickled"]);
    }
    assert_has(&open(zip(&[], false)).unwrap(), &[]);
    let encrypted = patched(zip(&files[1..2], false), 8, &[9]);
    assert_fails(open(encrypted), ErrorKind::Unsupported, &["no numeric array", "encrypted"]);
}

#[test]
fn a_damaged_array_is_not_skipped_as_something_else() {
    let damaged = npy("<f8", false, &[1], &[0; 8]);
    let sound = bytes_array(5);
    for (text, changed) in [(b"NUMPY", b"NUMPX"), (b"'<f8'", b"'<f9'")] {
        let mut archive = zip(&[("a.npy", &damaged), ("b.npy", &sound)], false);
        let at = archive.windows(5).position(|found| found == text).unwrap();
        archive[at..at + 5].copy_from_slice(changed);
        assert_fails(open(archive), ErrorKind::Format, &["member \"a\"", "CRC-32"]);
    }
}

#[test]
fn a_changed_bit_fails_every_way_of_reading_even_far_from_it() {
    for (len, deflate) in [(1000, false), (1000, true), (17 * MIB, false)] {
        let mut archive = zip(&[("a.npy", &bytes_array(len))], deflate);
        archive[len as usize - 100] ^= 1;
        let checkpoint = open(archive).unwrap();
        let entry = &checkpoint.entries()[0];
        let device = cpu(32 * MIB);
        let outcomes = [
            checkpoint.load(&device).wait().map(drop),
            entry.rows(0..1).unwrap().load(&device).wait().map(drop),
            entry.read_bytes(0, &mut [0]).wait(),
            entry.checksum().wait().map(drop),
        ];
        for outcome in outcomes {
            assert_fails(outcome, ErrorKind::Format, &["arrays.npz", "\"a\"", "damaged"]);
        }
        assert_eq!(device.stats().live, 0);
    }
}

#[test]
fn an_ambiguous_or_impossible_archive_is_refused_when_it_is_opened() {
    let array = bytes_array(5);
    let twice = zip(&[("a.npy", &array), ("a.npy", &array)], true);
    let one = |deflate| zip(&[("a.npy", &array)], deflate);
    let nested =
        zip(&[("bytes.npy", &npy("|u1", false, &[one(false).len() as u64], &one(false)))], false);
    let cases = [
        (nested[..nested.len() - 30].into(), "cut off"),
        (twice.clone(), "\"a\" is ambiguous"),
        (zip(&[("a.npy", &array), ("a", &array)], false), "\"a\" is ambiguous"),
        (patched(twice, 42, &[0; 4]), "overlaps"),
        (patched(one(true), 24, &4_000_000_000u32.to_le_bytes()), "cannot expand to 4000000000"),
        (patched(one(false), 24, &[200]), "cannot expand"),
        (patched(one(false), 20, &[0, 0, 1]), "past the end"),
        (patched(one(false), 46, b"b"), "two names"),
        (zip(&[("a.npy", &npy("<f8", false, &[1 << 40], &[]))], true), "cut off"),
        (zip(&[("a.npy", &npy("|u1", false, &[1], &[0; 3]))], true), "2 bytes follow"),
    ];
    for (bytes, cause) in cases {
        assert_fails(open(bytes), ErrorKind::Format, &["arrays.npz", cause]);
    }
}

#[test]
fn zeros_may_expand_as_far_as_deflate_takes_them_up_to_the_limit() {
    let zeros = Member { bytes: vec![0; 20 * MIB as usize], ..member("a", DType::U8, &[20 * MIB]) };
    let archive = zip(&[("a.npy", &npy("|u1", false, &zeros.shape, &zeros.bytes))], true);
    assert_has(&open(archive.clone()).unwrap(), &[zeros]);

    // A ZIP64 field, put after the record's name, gives the size.
    let mut huge = patched(patched(archive, 24, &[0xFF; 4]), 30, &[12]);
    let end = huge.len() - 22;
    huge[end + 12] += 12;
    huge.splice(end..end, [&[1, 0, 8, 0], &(1u64 << 40).to_le_bytes()[..]].concat());
    assert_fails(open(huge), ErrorKind::Unsupported, &["1099511627776", "limit is 64"]);
}
