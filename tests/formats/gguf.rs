//! GGUF files, and split sets of them.

use std::fs;

use proptest::prelude::*;
use tensorferry::{Checkpoint, DType, Entry, ErrorKind, MIB, MetadataValue, Result};

use crate::remote::Server;
use crate::samples::*;
use crate::support::assert_fails;

const Q4_K: u32 = 12;

#[derive(Clone, Default)]
pub struct Gguf {
    is_big_endian: bool,
    is_version_2: bool,
    alignment: Option<u32>,
    /// Each with its type, and the bytes of its value.
    keys: Vec<(String, u32, Vec<u8>)>,
    /// Each with its type, and its shape in elements.
    tensors: Vec<(Member, u32, Vec<u64>)>,
}

impl Gguf {
    pub fn plain(self, member: &Member) -> Self {
        let numbers = [(DType::F32, 0), (DType::I8, 24), (DType::I64, 27), (DType::BF16, 30)];
        let mut stored = member.clone();
        if self.is_big_endian {
            stored.bytes.chunks_mut(member.dtype.bits() as usize / 8).for_each(<[u8]>::reverse);
        }
        let (_, number) = numbers.into_iter().find(|(dtype, _)| *dtype == member.dtype).unwrap();
        self.tensor(&stored, number, &member.shape)
    }

    fn tensor(mut self, member: &Member, number: u32, shape: &[u64]) -> Self {
        self.tensors.push((member.clone(), number, shape.into()));
        self
    }

    fn key(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.keys.push((key.into(), kind, value.into()));
        self
    }

    fn part(self, index: u16, count: u16, tensors: u32) -> Self {
        let part = self.key("split.no", 2, &index.to_le_bytes());
        part.key("split.count", 2, &count.to_le_bytes()).key(
            "split.tensors.count",
            5,
            &tensors.to_le_bytes(),
        )
    }

    fn number(&self, value: impl TryInto<u64>, width: usize) -> Vec<u8> {
        let mut bytes = value.try_into().ok().unwrap().to_le_bytes()[..width].to_vec();
        if self.is_big_endian {
            bytes.reverse();
        }
        bytes
    }

    fn string(&self, text: impl AsRef<[u8]>) -> Vec<u8> {
        [&self.number(text.as_ref().len(), 8), text.as_ref()].concat()
    }

    fn array(&self, kind: u32, values: &[Vec<u8>]) -> Vec<u8> {
        [self.number(kind, 4), self.number(values.len(), 8), values.concat()].concat()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut keys = self.keys.clone();
        keys.extend(self.alignment.map(|it| ("general.alignment".into(), 4, self.number(it, 4))));
        let alignment = self.alignment.unwrap_or(32) as usize;
        let version = self.number(if self.is_version_2 { 2 } else { 3 }, 4);
        let counts = [self.tensors.len(), keys.len()].map(|count| self.number(count, 8));
        let mut file = [b"GGUF", &version[..], &counts.concat()].concat();
        for (key, kind, value) in keys {
            file.extend([self.string(key), self.number(kind, 4), value].concat());
        }
        let mut data = Vec::new();
        for (member, number, shape) in &self.tensors {
            data.resize(data.len().next_multiple_of(alignment), 0xEE);
            file.extend([self.string(&member.name), self.number(shape.len(), 4)].concat());
            file.extend(shape.iter().rev().flat_map(|&dim| self.number(dim, 8)));
            file.extend([self.number(*number, 4), self.number(data.len(), 8)].concat());
            data.extend(&member.bytes);
        }
        file.resize(file.len().next_multiple_of(alignment), 0);
        [file, data].concat()
    }

    fn open(&self) -> Result<Checkpoint> {
        Checkpoint::from_bytes("model.gguf", self.bytes())
    }
}

proptest! {
    #[test]
    fn plain_tensors_read_in_any_version_alignment_and_byte_order(
        is_big_endian: bool,
        is_version_2: bool,
        alignment in prop::option::of(1..300u32),
        tensors in prop::collection::vec(
            (prop::sample::select(vec![DType::F32, DType::I8, DType::I64, DType::BF16]), prop::collection::vec(0..6u64, 0..5)),
            0..5,
        ),
    ) {
        let named = |(index, (dtype, shape)): (usize, &(_, Vec<_>))| member(&format!("é{index}"), *dtype, shape);
        let members: Vec<_> = tensors.iter().enumerate().map(named).collect();
        let empty = Gguf { is_big_endian, is_version_2, alignment, ..Gguf::default() };
        let file = members.iter().fold(empty, Gguf::plain);
        assert_has(&file.open().unwrap(), &members);
        assert_has(&Server::of(file.bytes()).open().unwrap(), &members);
    }
}

#[test]
fn metadata_keeps_its_types() {
    use MetadataValue::*;
    let file = Gguf::default();
    let tokens = file.array(8, &[file.string("\"é"), file.string([0xFF])]);
    let nested =
        file.array(9, &[file.array(3, &[(-2i16).to_le_bytes().into()]), file.array(7, &[])]);
    let file = file.key("tokens", 9, &tokens).key("nested", 9, &nested).key("on", 7, &[1]);
    let file =
        file.key("huge", 10, &[0xFF; 8]).key("half", 6, &0.5f32.to_le_bytes()).key("on", 7, &[1]);
    let checkpoint = file.open().unwrap();
    let expected = [
        ("half", Float(0.5), "0.5"),
        ("huge", Int(u64::MAX.into()), "18446744073709551615"),
        ("nested", List(vec![List(vec![Int(-2)]), List(vec![])]), "[[-2], []]"),
        ("on", Bool(true), "true"),
        ("tokens", List(vec![Text("\"é".into()), Bytes(vec![0xFF])]), r#"["\"é", [255]]"#),
    ];
    let typed = checkpoint.typed_metadata().iter();
    let actual = typed.map(|(key, value)| (&**key, value.clone(), &*checkpoint.metadata()[key]));
    assert_eq!(actual.collect::<Vec<_>>(), expected);
    assert_fails(file.key("on", 7, &[0]).open(), ErrorKind::Format, &["\"on\" is ambiguous"]);
}

#[test]
fn a_quantised_tensor_is_its_bytes_and_keeps_its_encoding_while_its_blocks_are_whole() {
    let members = [member("q", DType::U8, &[6, 288]), member("f", DType::F32, &[3])];
    let file = Gguf::default().tensor(&members[0], Q4_K, &[6, 512]);
    let file = file.tensor(&member("new", DType::U8, &[9]), 999, &[64]).plain(&members[1]);
    let checkpoint = file.open().unwrap();
    assert_has(&checkpoint, &members);
    assert_fails(checkpoint.entry("new"), ErrorKind::Unsupported, &["type 999"]);

    let q = checkpoint.entry("q").unwrap();
    let cases: [(_, &[u64], _); 11] = [
        (Ok(q.clone()), &[6, 512], true),
        (q.rows(2..4), &[2, 512], true),
        (q.gather_rows(&[5, 0, 0]), &[3, 512], true),
        (q.slice(1, 144..), &[6, 256], true),
        (q.reshape([12, 144]), &[12, 256], true),
        (Entry::concat("qq", 1, [q, q]), &[6, 1024], true),
        (q.slice(1, 1..145), &[6, 144], false),
        (q.slice(1, ..100), &[6, 100], false),
        (q.step_by(1, -1), &[6, 288], false),
        (q.reshape([144, 12]).and_then(|it| it.permute(&[1, 0])), &[12, 144], false),
        (checkpoint.entry("f").cloned(), &[3], false),
    ];
    for (entry, shape, is_encoded) in cases {
        let entry = entry.unwrap();
        assert_eq!(
            (entry.logical_shape().dims(), entry.encoding()),
            (shape, is_encoded.then_some("Q4_K"))
        );
    }
    assert!(q.cast(DType::F32).is_err());
}

#[test]
fn a_header_that_cannot_be_right_is_refused_at_once() {
    use ErrorKind::{Format, Unsupported};
    let file = Gguf::default;
    let bytes = member("w", DType::U8, &[32]);
    let deep = (0..100).fold(file().array(0, &[]), |inner, _| file().array(9, &[inner]));
    let many = file().array(0, &[vec![0; 17 << 20]]);
    let many = [&many[..4], &(17u64 << 20).to_le_bytes(), &many[12..]].concat();
    let cases = [
        (file().tensor(&bytes, Q4_K, &[100]), Format, "whole blocks of Q4_K"),
        (file().tensor(&bytes, 0, &[9]).tensor(&bytes, 0, &[1]), Format, "overlaps"),
        (file().tensor(&bytes, 0, &[1]).tensor(&bytes, 0, &[1]), Format, "ambiguous"),
        (file().tensor(&bytes, 0, &[1; 65]), Format, "rank 65"),
        (file().tensor(&bytes, 0, &[1 << 40, 1 << 40]), Format, "\"w\""),
        (file().key("general.alignment", 4, &[0; 4]), Format, "general.alignment"),
        (file().key("k", 13, &[]), Format, "type 13"),
        (file().key("k", 8, &[0xFF; 8]), Format, "damaged"),
        (file().key("k", 9, &deep), Unsupported, "16 deep"),
        (file().key("k", 9, &many), Unsupported, "16777216 values"),
    ];
    for (file, kind, cause) in cases {
        assert_fails(file.open(), kind, &["model.gguf", cause]);
    }
    let countless = Checkpoint::from_bytes("a", [&b"GGUF\x03\0\0\0"[..], &[0xFF; 16]].concat());
    assert_fails(countless, Unsupported, &["tensors, and the limit is"]);
}

#[test]
fn a_split_set_opens_by_any_part_or_by_its_folder() {
    let members = ["a", "b"].map(|name| member(name, DType::F32, &[4]));
    let names = [1, 2, 3].map(|number| format!("m-Q4-0000{number}-of-00003.gguf"));
    let parts = [
        Gguf::default().key("layers", 0, &[9]).part(0, 3, 2).bytes(),
        Gguf::default().plain(&members[0]).part(1, 3, 2).bytes(),
        Gguf { alignment: Some(8), ..Gguf::default() }.plain(&members[1]).part(2, 3, 2).bytes(),
    ];
    let folder = folder(&[0, 1, 2].map(|index| (&*names[index], &*parts[index])));
    let [first, second, third] = names.each_ref().map(|name| folder.path().join(name));
    for path in [&*first, &second, &third, folder.path()] {
        let checkpoint = Checkpoint::open(path).unwrap();
        assert_has(&checkpoint, &members);
        assert_eq!((&*checkpoint.metadata()["layers"], checkpoint.warnings()), ("9", &[][..]));
    }
    let alone = Checkpoint::from_bytes("part", parts[1].clone()).unwrap();
    assert!(alone.warnings()[0].contains("part 2 of 3"));

    fs::write(&third, Gguf::default().part(2, 3, 2).bytes()).unwrap();
    assert_fails(Checkpoint::open(&first), ErrorKind::Format, &["should have 2 tensors"]);
    fs::write(&third, &parts[1]).unwrap();
    assert_fails(Checkpoint::open(&first), ErrorKind::Format, &[&names[2], "another part"]);
    let renamed = folder.path().join("renamed.gguf");
    fs::rename(third, &renamed).unwrap();
    assert_fails(Checkpoint::open(&first), ErrorKind::Io, &[&names[2], "missing"]);
    assert_fails(Checkpoint::open(renamed), ErrorKind::Format, &["-00002-of-00003.gguf"]);
}

#[test]
fn a_long_header_takes_few_requests_and_a_load_only_its_bytes() {
    let file = Gguf::default();
    let tokens: Vec<_> = (0..200_000).map(|token| file.string(token.to_string())).collect();
    let members = [member("a", DType::I8, &[16 * MIB]), member("b", DType::F32, &[10])];
    let tokens = file.array(8, &tokens);
    let server =
        Server::of(members.iter().fold(file.key("tokens", 9, &tokens), Gguf::plain).bytes());
    let checkpoint = server.open().unwrap();
    let opening = server.requests();
    assert!(opening.len() < 10 && opening.iter().sum::<u64>() < 6 * MIB, "{opening:?}");
    assert_eq!(
        (&read(&checkpoint.entries()[1]).unwrap(), server.requests()),
        (&members[1], vec![40])
    );
}
