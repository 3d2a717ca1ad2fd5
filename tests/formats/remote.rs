//! Files that are fetched in ranges.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tensorferry::{
    Checkpoint, CheckpointWriter, DType, Device, Entry, Error, ErrorKind, Format, GIB, KIB, MIB,
    Options, RangeReader, Result,
};

use crate::recognition::in_every_format;
use crate::samples::*;
use crate::support::{assert_fails, assert_holds};

type Answer = dyn Fn(Range<u64>) -> Result<Vec<u8>> + Send + Sync;

#[derive(Clone)]
pub struct Server {
    size: u64,
    answer: Arc<Answer>,
    requests: Arc<Mutex<Vec<Range<u64>>>>,
    /// The bytes that are being asked for now, and the most that ever were.
    in_flight: Arc<Mutex<(u64, u64)>>,
}

impl Server {
    fn new(
        size: u64,
        answer: impl Fn(Range<u64>) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self { size, answer: Arc::new(answer), requests: Arc::default(), in_flight: Arc::default() }
    }

    pub fn of(bytes: Vec<u8>) -> Self {
        Self::new(bytes.len() as u64, move |range| {
            Ok(bytes[range.start as usize..range.end as usize].into())
        })
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::from_range_reader("models/a.bin", self.clone()).wait()
    }

    fn most_in_flight(&self) -> u64 {
        std::mem::take(&mut self.in_flight.lock().unwrap().1)
    }

    /// The sizes of those since the last call.
    pub fn requests(&self) -> Vec<u64> {
        self.requests.lock().unwrap().drain(..).map(|range| range.end - range.start).collect()
    }
}

impl RangeReader for Server {
    async fn size(&self) -> Result<u64> {
        Ok(self.size)
    }

    async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        assert!(!range.is_empty() && range.end <= self.size && range.end - range.start <= 16 * MIB);
        self.requests.lock().unwrap().push(range.clone());
        {
            let (now, most) = &mut *self.in_flight.lock().unwrap();
            *now += range.end - range.start;
            *most = (*most).max(*now);
        }
        futures_lite::future::yield_now().await;
        self.in_flight.lock().unwrap().0 -= range.end - range.start;
        (self.answer)(range)
    }
}

fn with_staging(budget: u64) -> Device {
    let options = Options::new().device("cpu").budget(64 * MIB).staging_budget(budget);
    tensorferry::open(options).wait().unwrap()
}

#[test]
fn only_the_wanted_bytes_are_fetched_and_neighbours_together() {
    let shapes = [("a", 10), ("b", 0), ("c", 30), ("d", 40), ("e", 5 * MIB + 1)];
    let members = shapes.map(|(name, rows)| member(name, DType::U8, &[rows, 4]));
    let server = Server::of(safetensors(&members));
    let device = with_staging(256 * MIB);
    let checkpoint = server.open().unwrap();
    assert!(server.requests().iter().sum::<u64>() < 500);

    checkpoint.load(&device).wait().unwrap();
    assert_eq!(server.requests(), [8 * MIB, 8 * MIB, 4 * MIB + 324]);
    checkpoint.select(["a", "d"]).unwrap().load(&device).wait().unwrap();
    assert_eq!(server.requests(), [40, 160]);
    let part =
        checkpoint.entry("e").unwrap().rows(1000..1003).unwrap().load(&device).wait().unwrap();
    assert_holds(&part, &rows(&members[4], 1000..1003).bytes);
    assert_eq!(server.requests(), [12]);
    assert_has(&checkpoint, &members);
}

#[test]
fn many_ranges_are_fetched_at_once_within_the_staging_budget() {
    let members: Vec<_> =
        (0..40).map(|n| member(&format!("{n:02}"), DType::F32, &[n * n, 256])).collect();
    let server = Server::of(safetensors(&members));
    let checkpoint = server.open().unwrap();
    server.requests();
    for budget in [64 * KIB, MIB, 8 * MIB] {
        let tensors = checkpoint.load(&with_staging(budget)).wait().unwrap();
        members.iter().for_each(|it| assert_holds(&tensors[&it.name], &it.bytes));
        assert_eq!(server.most_in_flight(), budget);
        assert_eq!(server.requests().iter().sum::<u64>(), checkpoint.byte_len());
    }

    let halves = checkpoint.entries().iter().map(|entry| entry.cast(DType::F16).unwrap());
    let halves = checkpoint.with_entries(halves).unwrap();
    halves.load(&with_staging(8 * MIB)).wait().unwrap();
    assert!((2 * MIB..=8 * MIB).contains(&server.most_in_flight()));
    let writer = CheckpointWriter::new().entries(checkpoint.entries());
    writer.write_to(std::io::sink(), Format::Safetensors).wait().unwrap();
    assert_eq!(server.most_in_flight(), checkpoint.byte_len());
}

#[test]
fn entries_that_are_read_ahead_can_be_read_in_any_order() {
    let members: Vec<_> =
        (0..30).map(|n| member(&format!("{n:02}"), DType::F64, &[n, 999])).collect();
    let server = Server::of(safetensors(&members));
    let checkpoint = server.open().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let mut chosen: Vec<_> = (0..30).filter(|_| random.u8(..4) > 0).collect();
        chosen.rotate_left(random.usize(..10));
        let entries: Vec<_> = chosen.iter().map(|&n| checkpoint.entries()[n].clone()).collect();
        let ahead = Entry::read_ahead(&entries, &with_staging(random.u64(64 * KIB..MIB)));
        for at in (0..40).map(|_| random.usize(..chosen.len())) {
            let expected = members.iter().find(|it| it.name == ahead[at].name()).unwrap();
            assert!(read(&ahead[at]).unwrap() == *expected);
        }
    }
}

#[test]
fn an_entry_loads_into_the_start_of_a_tensor() {
    let odd = member("a", DType::U8, &[MIB + 1]);
    let bytes = safetensors(std::slice::from_ref(&odd));
    let device = with_staging(MIB);
    for checkpoint in [Server::of(bytes.clone()).open(), Checkpoint::from_bytes("a", bytes)] {
        let entry = checkpoint.unwrap().entries()[0].clone();
        let mut target = device.alloc(DType::U8, [MIB + 8]).wait().unwrap();
        target.write_bytes(MIB, &[7; 8]).wait().unwrap();
        entry.load_into(&mut target).wait().unwrap();
        assert_holds(&target.freeze(), &[&odd.bytes[..], &[7; 7]].concat());
        let mut small = device.alloc(DType::U8, [MIB]).wait().unwrap();
        assert_fails(entry.load_into(&mut small).wait(), ErrorKind::OutOfBounds, &["do not fit"]);
    }
}

#[test]
fn a_reader_that_is_not_polled_holds_up_no_other() {
    let members = ["a", "b", "c"].map(|name| member(name, DType::U8, &[300, 2000]));
    let device = with_staging(MIB);
    let checkpoint = Server::of(safetensors(&members)).open().unwrap();
    let ahead = Entry::read_ahead(checkpoint.entries(), &device);
    let mut stalled = ahead[0].checksum();
    assert!(pollster::block_on(futures_lite::future::poll_once(&mut stalled)).is_none());
    assert!(read(&ahead[1]).unwrap() == members[1]);

    let turned = ahead[1].permute(&[1, 0]).unwrap();
    let mixed = checkpoint.with_entries([ahead[0].clone(), turned, ahead[2].clone()]).unwrap();
    assert_holds(&mixed.load(&device).wait().unwrap()["c"], &members[2].bytes);
    assert_eq!(stalled.wait().unwrap(), tensorferry::crc32c(&members[0].bytes));
}

#[test]
fn a_fingerprint_tells_selections_and_deflated_files_apart() {
    let fingerprint =
        |checkpoint: Result<Checkpoint>| checkpoint.unwrap().fingerprint().wait().unwrap();
    let zeros = Member { bytes: vec![0; 64], ..member("a", DType::U8, &[8, 8]) };
    let bytes = safetensors(&[zeros]);
    let all = Checkpoint::from_bytes("a", bytes.clone()).unwrap();
    assert_eq!(fingerprint(Server::of(bytes).open()), fingerprint(Ok(all.clone())));
    for axis in [0, 1] {
        let half = |range| all.with_entries([all.entries()[0].slice(axis, range)?]);
        assert_ne!(fingerprint(half(0..4)), fingerprint(half(4..8)));
    }
    let mut many: Vec<_> = (0..100).map(|n| member(&n.to_string(), DType::U8, &[999])).collect();
    let before = fingerprint(Checkpoint::from_bytes("a", safetensors(&many)));
    many[37].bytes.reverse();
    assert_ne!(before, fingerprint(Checkpoint::from_bytes("a", safetensors(&many))));
    let npz = |byte| zip(&[("a.npy", &npy("|u1", false, &[1], &[byte]))], true);
    let [one, two] = [1, 2].map(|byte| fingerprint(Checkpoint::from_bytes("a", npz(byte))));
    assert_ne!(one, two);
}

#[test]
fn offsets_past_4_gib_are_exact() {
    let header = json!({"a": {"dtype": "U64", "shape": [GIB], "data_offsets": [0, 8 * GIB]}});
    let start = with_header(&format!("{:120}", header.to_string()), &[]);
    // Each element is its own index.
    let byte = move |at: u64| match at.checked_sub(128) {
        Some(at) => (at / 8).to_le_bytes()[at as usize % 8],
        None => start[at as usize],
    };
    let checkpoint = Server::new(128 + 8 * GIB, move |range| Ok(range.map(&byte).collect())).open();
    let last = checkpoint.unwrap().entries()[0].rows(GIB - 2..).unwrap().load(&cpu(MIB)).wait();
    assert_eq!(last.unwrap().to_vec::<u64>().wait().unwrap(), [GIB - 2, GIB - 1]);
}

#[test]
fn every_format_and_a_sharded_set_open() {
    let (tensor, files) = in_every_format();
    for (_, bytes) in files {
        assert_has(&Server::of(bytes).open().unwrap(), std::slice::from_ref(&tensor));
    }
    let index = json!({"weight_map": {"a": "a.shard", "b": "b.shard"}}).to_string();
    let shard = |path: &str| Server::of(safetensors(&[member(&path[..1], DType::U8, &[3])]));
    let set = Checkpoint::from_index("index", index.as_bytes(), shard).wait().unwrap();
    assert_has(&set, &["a", "b"].map(|name| member(name, DType::U8, &[3])));
    let page = |_: &str| Server::of(b"<html>Not Found</html>".into());
    let failed = Checkpoint::from_index("index", index.as_bytes(), page).wait();
    assert_fails(failed, ErrorKind::Format, &["index", "a.shard", "HTML"]);
}

#[test]
fn a_bad_answer_is_an_error_and_never_a_tensor() {
    let bytes = safetensors(&[member("a", DType::U8, &[100])]);
    let good = Server::of(bytes.clone());
    let data_start = bytes.len() as u64 - 100;
    let cases = [
        (Ok(bytes), "ignores ranges"),
        (Ok(vec![0; 99]), "cut off"),
        (Err(Error::new(ErrorKind::Io, "status 503")), "status 503"),
    ];
    for (bad, cause) in cases {
        let answer = good.answer.clone();
        let server = Server::new(good.size, move |range| {
            if range.start < data_start { answer(range) } else { bad.clone() }
        });
        let loaded = server.open().unwrap().load(&cpu(MIB)).wait();
        assert_fails(loaded, ErrorKind::Io, &["models/a.bin", "\"a\"", cause]);
    }
    assert_fails(Server::of(Vec::new()).open(), ErrorKind::Format, &["empty"]);
    let zeros = Server::new(8 * GIB, |range| Ok(range.map(|_| 0).collect()));
    assert_fails(zeros.open(), ErrorKind::Format, &["zeros"]);
    assert_eq!(zeros.requests().len(), 1);
}
