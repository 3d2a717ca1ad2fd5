//! Read once, load everywhere.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use tensorferry::{Checkpoint, DType, Error, ErrorKind, MIB, RangeReader, Result};

use crate::assert_holds;
use crate::launch::{PATIENT, on_ranks};
use crate::samples::{Member, member, safetensors};
use crate::support::assert_fails;

/// More than the budget, most of it in one tensor.
fn members() -> Vec<Member> {
    let small = (0..50).map(|n| member(&format!("small.{n}"), DType::U8, &[n, 7]));
    let large = [
        member("embedding", DType::BF16, &[13 * 1024, 1025]),
        member("six bits", DType::F6E3M2, &[4, MIB + 1]),
        member("scalar", DType::C64, &[]),
        member("layer", DType::F32, &[1000, 1000]),
    ];
    large.into_iter().chain(small).collect()
}

#[derive(Clone)]
struct Counted {
    bytes: Arc<Vec<u8>>,
    reads: Arc<Mutex<Vec<Range<u64>>>>,
    /// A longer read fails.
    longest: u64,
}

impl Counted {
    fn open(members: &[Member], longest: u64) -> (Self, Checkpoint) {
        let reader = Self { bytes: safetensors(members).into(), reads: Arc::default(), longest };
        let checkpoint = Checkpoint::from_range_reader("model", reader.clone()).wait().unwrap();
        reader.reads.lock().unwrap().clear();
        (reader, checkpoint)
    }
}

impl RangeReader for Counted {
    async fn size(&self) -> Result<u64> {
        Ok(self.bytes.len() as u64)
    }

    async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        if range.end - range.start > self.longest {
            return Err(Error::new(ErrorKind::Io, "status 503"));
        }
        self.reads.lock().unwrap().push(range.clone());
        Ok(self.bytes[range.start as usize..range.end as usize].into())
    }
}

fn each_rank_reads_its_share(size: u32) {
    on_ranks(size, |it| {
        let group = it.join(PATIENT);
        let members = members();
        let (reader, remote) = Counted::open(&members, u64::MAX);
        let local = Checkpoint::open(it.shared("model", || safetensors(&members))).unwrap();
        for checkpoint in [&remote, &local] {
            let tensors = group.load(checkpoint).wait().unwrap();
            assert_eq!(tensors.len(), members.len());
            for Member { name, dtype, shape, bytes } in &members {
                let tensor = &tensors[name];
                assert_eq!((tensor.dtype(), tensor.shape().dims()), (*dtype, &shape[..]));
                assert_holds(tensor, bytes);
            }
        }
        let read: u64 = reader.reads.lock().unwrap().iter().map(|it| it.end - it.start).sum();
        // The fingerprint takes up to 2 KiB, and the padding between tensors shifts the shares.
        assert!(read.abs_diff(remote.byte_len() / u64::from(size)) < 4096, "{read}");
        assert!(it.device.stats().peak_reserved <= 16 * MIB);
    });
}

#[test]
fn one_rank_reads_all() {
    each_rank_reads_its_share(1);
}

#[test]
fn two_ranks_read_half_each() {
    each_rank_reads_its_share(2);
}

#[test]
fn four_ranks_read_a_quarter_each() {
    each_rank_reads_its_share(4);
}

#[test]
fn a_selection_and_fewer_bytes_than_ranks_load() {
    on_ranks(3, |it| {
        let group = it.join(PATIENT);
        let all = Checkpoint::from_bytes("model", safetensors(&members())).unwrap();
        let layer = all.entry("layer").unwrap();
        let turned = layer.permute(&[1, 0]).unwrap().with_name("turned");
        let wide = layer.slice(1, 1..333).unwrap().cast(DType::F64).unwrap();
        for entries in [vec![turned, wide], vec![all.entry("small.1").unwrap().clone()], vec![]] {
            let tensors = group.load(&all.with_entries(entries.clone()).unwrap()).wait().unwrap();
            assert_eq!(tensors.len(), entries.len());
            for entry in entries {
                assert_holds(&tensors[entry.name()], &crate::samples::read(&entry).unwrap().bytes);
            }
        }
    });
}

#[test]
fn another_checkpoint_or_a_failed_read_fails_every_rank() {
    on_ranks(3, |it| {
        let group = it.join(PATIENT);
        let mut members = members();
        let (_, flaky) = Counted::open(&members, if it.rank == 1 { 64 << 10 } else { u64::MAX });
        let cause: &[_] = if it.rank == 1 { &["503"] } else { &["503", "rank 1"] };
        assert_fails(group.load(&flaky).wait(), ErrorKind::Io, cause);

        let (_, good) = Counted::open(&members, u64::MAX);
        if it.rank == 2 {
            members.iter_mut().for_each(|member| member.bytes.reverse());
        }
        let (_, other) = Counted::open(&members, u64::MAX);
        assert_fails(group.load(&other).wait(), ErrorKind::InvalidInput, &["fingerprint"]);
        assert_eq!(group.load(&good).wait().unwrap().len(), members.len());
    });
}
