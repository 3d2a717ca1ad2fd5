//! PyTorch's files.

use proptest::prelude::*;
use serde_json::json;
use tensorferry::{Checkpoint, DType, ErrorKind, Format, MIB, MetadataValue, Result};

use crate::pickles::*;
use crate::remote::Server;
use crate::samples::*;
use crate::support::{assert_fails, assert_holds};

fn open(bytes: Vec<u8>) -> Result<Checkpoint> {
    Checkpoint::from_bytes("old.ckpt", bytes)
}

fn of(root: Object) -> Result<Checkpoint> {
    let mut saved = Saved::default();
    saved.root = root;
    open(saved.zip(false))
}

#[test]
fn keys_join_into_names_and_an_unknown_object_hides_nothing() {
    let names = ["state.0.exp_avg", "list.1", "model.fc.weight", "model.scale", "pair.0"];
    let members = names.map(|name| member(name, DType::F32, &[2, 3]));
    let mut saved = Saved::default();
    let [average, second, weight, scale, first] = members.each_ref().map(|it| saved.tensor(it));
    let weight = call("torch._utils._rebuild_parameter", &[weight, vec![0x88], dict(&[])]);
    let linear = instance("nn.Linear", &[("_parameters", dict(&[("weight", weight)]))]);
    let model = [("_modules", dict(&[("fc", linear)])), ("scale", scale), ("depth", int(2))];
    let folder = tempfile::tempdir().unwrap();
    let command = format!("touch {}/ran", folder.path().display());
    saved.root = dict(&[
        ("state", [b"}", &int(0)[..], &dict(&[("exp_avg", average)]), b"s"].concat()),
        ("epoch", int(7)),
        ("run", call("posix.system", &[text(&command)])),
        ("list", tuple(&[text("relu"), second, b"N".into()])),
        ("model", instance("mine.Net", &model)),
        ("pair", call("mine.Pair", &[first])),
        ("betas", tuple(&[int(1), int(2)])),
        ("sparse", call("torch._utils._rebuild_sparse_tensor", &[])),
    ]);
    for bytes in saved.in_every_form() {
        let checkpoint = open(bytes).unwrap();
        assert_eq!(read_all(&checkpoint).unwrap(), members);
        assert_eq!(skipped(&checkpoint), ["run", "model", "pair", "sparse"]);
        assert_fails(checkpoint.entry("run"), ErrorKind::Unsupported, &["posix.system"]);
        let metadata = json!({"epoch": "7", "list.0": "relu", "betas": "[1, 2]"});
        assert_eq!(json!(checkpoint.metadata()), metadata);
        assert_eq!(checkpoint.typed_metadata()["epoch"], MetadataValue::Int(7));
    }
    assert!(names_in(folder.path()).is_empty());
}

#[test]
fn every_tensor_in_an_object_is_listed_once_or_skipped_by_name() {
    let names = ["w", "w.scale", "both.item", "both.ema", "both.1", "holder.x.inner"];
    let members = names.map(|name| member(name, DType::U8, &[2]));
    let mut saved = Saved::default();
    let [w, scale, item, ema, argument, inner] = members.each_ref().map(|it| saved.tensor(it));
    let with_state = [w.clone(), vec![0x88], dict(&[]), dict(&[("scale", scale)])];
    let state = dict(&[("item", item.clone()), ("ema", ema)]);
    let both = [
        call("mine.Dict", &[item.clone(), argument]),
        text("item"),
        item.clone(),
        b"s".into(),
        state,
        b"b".into(),
    ];
    let shared = [instance("mine.Inner", &[("inner", inner)]), b"q\x01".into()].concat();
    saved.root = dict(&[
        ("w", call("torch._utils._rebuild_parameter_with_state", &with_state)),
        ("both", both.concat()),
        ("holder", instance("mine.Holder", &[("x", shared), ("y", b"h\x01".into())])),
        ("a.b", w),
        ("a", dict(&[("b", item)])),
    ]);
    let checkpoint = open(saved.zip(false)).unwrap();
    assert_eq!(read_all(&checkpoint).unwrap(), members);
    assert_eq!(skipped(&checkpoint), ["both", "holder", "holder.y", "a.b"]);
}

#[test]
fn a_long_history_is_cut_short_and_hides_no_tensor() {
    let members = [member("w", DType::U8, &[2])];
    let mut saved = Saved::default();
    let step = dict(&[("loss", int(1)), ("rate", int(2))]);
    saved.root =
        dict(&[("history", tuple(&vec![step; 300_000])), ("w", saved.tensor(&members[0]))]);
    let checkpoint = open(saved.legacy()).unwrap();
    assert_has(&checkpoint, &members);
    assert!(matches!(checkpoint.skipped(), [one] if one.reason().contains("32 MiB")));
}

#[test]
fn views_of_one_deflated_storage_read_in_any_order() {
    let flat = member("flat", DType::U8, &[40, 50_000]);
    let order = (0..40).chain([3, 39, 0, 30, 35]);
    let mut saved = Saved::default();
    let storage = saved.storage(DType::U8, &flat.bytes);
    let views: Vec<_> =
        order.clone().map(|row| view(&storage, row * 50_000, &[50_000], &[1])).collect();
    saved.root = tuple(&views);
    let read = read_all(&open(saved.zip(true)).unwrap()).unwrap();
    assert!(
        read.into_iter().map(|it| it.bytes).eq(order.map(|row| rows(&flat, row..row + 1).bytes))
    );
}

#[test]
fn a_tie_is_named_after_an_entry_that_the_index_takes() {
    let [old, new] = [1, 2].map(|len| member("x", DType::U8, &[len]));
    let mut second = Saved::default();
    let tensor = second.tensor(&new);
    second.root = dict(&[("x", tensor.clone()), ("y", tensor)]);
    let shards = [state_dict(&[old]).zip(false), second.zip(false)];
    let server = |name: &str| Server::of(shards[usize::from(name == "1")].clone());
    let set = Checkpoint::from_index("index", &index(json!({"x": "0", "y": "1"})), server)
        .wait()
        .unwrap();
    assert_eq!(set.entry("y").unwrap().tie(), Some("y"));
}

#[test]
fn a_bare_tensor_takes_the_stem_in_either_byte_order() {
    let tensor = member("old", DType::I16, &[5]);
    let mut saved = Saved::default();
    saved.root = saved.tensor(&tensor);
    assert_has(&open(saved.legacy()).unwrap(), std::slice::from_ref(&tensor));
    let bytes = tensor.bytes.chunks(2).flat_map(|pair| [pair[1], pair[0]]).collect();
    let turned = [Member { bytes, ..tensor }];
    assert_has(&open(saved.zip_in(b"big", false)).unwrap(), &turned);
    assert_has(
        &Server::of(saved.zip_in(b"big", false)).open().unwrap(),
        &[Member { name: "a".into(), ..turned[0].clone() }],
    );
}

#[test]
fn tied_names_load_as_one_tensor() {
    let whole = member("embed", DType::F32, &[64, 4]);
    let mut saved = Saved::default();
    let storage = saved.storage(DType::F32, &whole.bytes);
    let [all, half] = [64, 32].map(|rows| view(&storage, 0, &[rows, 4], &[4, 1]));
    saved.root = dict(&[("embed", all.clone()), ("half", half), ("head", all)]);
    let checkpoint = open(saved.zip(false)).unwrap();
    let ties: Vec<_> = checkpoint.entries().iter().map(|entry| entry.tie()).collect();
    assert_eq!((ties, checkpoint.byte_len()), (vec![Some("embed"), None, Some("embed")], 1536));
    for attach in [false, true] {
        let device = cpu(MIB);
        let tensors = if attach { checkpoint.attach(&device) } else { checkpoint.load(&device) };
        let tensors = tensors.wait().unwrap();
        tensors.values().for_each(|tensor| tensor.prefetch().wait().unwrap());
        assert_eq!(device.stats().bytes_to_device, 1536);
        assert_holds(&tensors["head"], &whole.bytes);
    }
    let head = checkpoint.entry("head").unwrap();
    let alone = checkpoint.select(["head"]).unwrap();
    assert_eq!(alone.entries()[0].tie(), Some("head"));
    let cut = checkpoint.with_entries([checkpoint.entries()[0].clone(), head.rows(1..).unwrap()]);
    assert_has(&cut.unwrap(), &[Member { name: "head".into(), ..rows(&whole, 1..64) }, whole]);
}

#[test]
fn a_sharded_set_opens_by_its_folder_and_by_ranges() {
    let members = ["a", "b"].map(|name| member(name, DType::F32, &[3]));
    let shards = [state_dict(&members[..1]).zip(false), state_dict(&members[1..]).legacy()];
    let index = index(json!({"a": "0.bin", "b": "1.bin"}));
    let files =
        [("pytorch_model.bin.index.json", &*index), ("0.bin", &shards[0]), ("1.bin", &shards[1])];
    let checkpoint = Checkpoint::open(folder(&files).path()).unwrap();
    assert_eq!((checkpoint.format(), checkpoint.warnings()), (Format::PyTorch, &[][..]));
    assert_has(&checkpoint, &members);
    let server = |name: &str| Server::of(shards[usize::from(name == "1.bin")].clone());
    assert_has(&Checkpoint::from_index("index", &index, server).wait().unwrap(), &members);
}

#[test]
fn a_range_reader_fetches_the_headers_and_then_only_what_is_chosen() {
    let members = ["a", "b", "c"].map(|name| member(name, DType::U8, &[4096, 1024]));
    let saved = state_dict(&members);
    for bytes in [saved.zip(false), saved.legacy()] {
        let server = Server::of(bytes);
        let checkpoint = server.open().unwrap();
        let opening = server.requests();
        assert!(opening.len() < 10 && opening.iter().sum::<u64>() < MIB / 2, "{opening:?}");
        let part = checkpoint.entry("b").unwrap().rows(7..9).unwrap();
        assert_eq!(
            (read(&part).unwrap(), server.requests()),
            (rows(&members[1], 7..9), vec![2048])
        );
    }
    assert_has(&Server::of(saved.zip(true)).open().unwrap(), &members);
}

#[test]
fn a_view_that_leaves_its_storage_is_damage() {
    let cases: [(u64, &[u64], &[u64]); 4] =
        [(1, &[4], &[1]), (0, &[2, 2], &[3, 1]), (u64::MAX, &[], &[]), (0, &[3], &[1 << 63])];
    for (offset, shape, strides) in cases {
        let mut saved = Saved::default();
        let storage = saved.storage(DType::F32, &[0; 16]);
        saved.storage(DType::F32, &[0; 16]);
        saved.root = dict(&[("w", view(&storage, offset, shape, strides))]);
        assert_fails(open(saved.zip(false)), ErrorKind::Format, &["old.ckpt", "\"w\"", "damaged"]);
    }
    let elsewhere = Saved::default().tensor(&member("w", DType::U8, &[1]));
    assert_fails(of(elsewhere), ErrorKind::Format, &["storage \"0\" is missing"]);
}

#[test]
fn depth_and_expansion_have_limits() {
    let small = member("small", DType::U8, &[1]);
    let mut saved = Saved::default();
    let storage = saved.storage(DType::U8, &small.bytes);
    saved.root = dict(&[
        ("deep", [&b"]".repeat(100_000)[..], &b"a".repeat(99_999)].concat()),
        ("cycle", b"]q\x01h\x01a".into()),
        ("expanded", view(&storage, 0, &[1 << 40], &[0])),
        ("small", view(&storage, 0, &[1], &[1])),
    ]);
    let checkpoint = open(saved.zip(false)).unwrap();
    assert_eq!(read_all(&checkpoint).unwrap(), [small]);
    let reasons = checkpoint.skipped().iter().map(|it| it.reason());
    let causes = ["nested deeper", "contains itself", "1024 times"];
    assert!(
        reasons.len() == 3 && reasons.zip(causes).all(|(reason, cause)| reason.contains(cause))
    );

    assert_fails(of(b"c\n\n".repeat(3 << 20)), ErrorKind::Unsupported, &["objects", "512 MiB"]);
    // Each tuple holds the one before it twice.
    let doubling = [b"N", &b"2\x86".repeat(60)[..]].concat();
    assert_fails(of(doubling), ErrorKind::Unsupported, &["limit of 512 MiB"]);
    assert_fails(
        of(b"\x8e\xff\xff\xff\xff\xff\xff\xff\x7f".into()),
        ErrorKind::Format,
        &["damaged"],
    );
}

/// Each has its length, and its stride. Some are large enough to be read in slabs.
fn axes() -> impl Strategy<Value = Vec<(u64, u64)>> {
    prop_oneof![
        8 => prop::collection::vec((0..5u64, 0..9u64), 0..5),
        1 => prop::collection::vec((200..400u64, prop::sample::select(vec![0, 1, 3, 400])), 2),
    ]
}

proptest! {
    #[test]
    fn any_view_reads_as_its_strides_say(
        axes in axes(),
        offset in 0..7u64,
        dtype in prop::sample::select(vec![DType::U8, DType::I16, DType::F32, DType::C128]),
        form in 0..3usize,
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
        let reach: u64 = axes.iter().map(|(len, stride)| len.saturating_sub(1) * stride).sum();
        let stored = member("storage", dtype, &[offset + reach + 1]).bytes;
        let width = dtype.bits() as usize / 8;
        let element = |position: u64| {
            let step = |(left, at), &(len, stride): &(u64, u64)| (left / len, at + left % len * stride);
            &stored[axes.iter().rev().fold((position, offset), step).1 as usize * width..][..width]
        };
        let bytes = (0..shape.iter().product()).flat_map(element).copied().collect();
        let expected = Member { name: "old".into(), dtype, shape, bytes };

        let mut saved = Saved::default();
        saved.root = view(&saved.storage(dtype, &stored), offset, &expected.shape, &strides);
        let checkpoint = open(saved.in_every_form()[form].clone()).unwrap();
        assert_has(&checkpoint, std::slice::from_ref(&expected));
        assert_holds(&checkpoint.attach(&cpu(8 * MIB)).wait().unwrap()["old"], &expected.bytes);
        if let Some(&len @ 2..) = expected.shape.first() {
            let part = checkpoint.entries()[0].rows(1..).unwrap();
            prop_assert!(read(&part).unwrap() == rows(&expected, 1..len));
        }
    }

    #[test]
    fn any_opcodes_give_a_listing_or_an_error(
        opcodes in prop::collection::vec(prop::sample::select(&b"N\x88K\x01()]}tldaesub02qh\x94\x85\x86RQ\x81\x92\x93o"[..]), 0..40),
    ) {
        if let Err(error) = of([b"NNN", &opcodes[..]].concat()) {
            prop_assert!(matches!(error.kind(), ErrorKind::Format | ErrorKind::Unsupported), "{error:?}");
        }
    }
}
