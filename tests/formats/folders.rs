//! Which weights a model's folder opens as.

use serde_json::json;
use tensorferry::{Checkpoint, DType, ErrorKind, Result};

use crate::gguf::Gguf;
use crate::pickles::state_dict;
use crate::samples::*;
use crate::support::assert_fails;

const TRANSFORMERS: &str = r#"config.json={"model_type": "llama"}"#;
const DIFFUSERS: &str = r#"config.json={"_diffusers_version": "0.43.0"}"#;
const DIFFUSION: &str = "diffusion_pytorch_model.safetensors";
const DIFFUSION_INDEX: &str = "diffusion_pytorch_model.safetensors.index.json";

/// Each set's one tensor is named after its file or index. An index comes with a shard of its own,
/// `NAME>SHARD` is an index that only lists its shards, and `NAME=TEXT` is any other file.
fn open(names: &[&str]) -> Result<Checkpoint> {
    let weights = |name: &str| {
        let members = [member(name, DType::F32, &[2])];
        match name.to_lowercase() {
            name if name.contains(".safetensors") => safetensors(&members),
            name if name.ends_with(".gguf") => Gguf::default().plain(&members[0]).bytes(),
            _ => state_dict(&members).zip(false),
        }
    };
    let mut files = Vec::new();
    for (number, &name) in names.iter().enumerate() {
        if let Some((name, text)) = name.split_once('=') {
            files.push((name.to_owned(), text.into()));
        } else if let Some((name, shard)) = name.split_once('>') {
            let shards = shard.split('>').map(|shard| (shard, shard));
            files.push((name.into(), index(shards.collect())));
        } else if name.ends_with(".json") {
            let shard = format!("set{number}-00001-of-00001.safetensors");
            files.extend([(name.into(), index(json!({name: shard}))), (shard, weights(name))]);
        } else {
            files.push((name.into(), weights(name)));
        }
    }
    let files: Vec<_> = files.iter().map(|(name, bytes)| (&**name, &**bytes)).collect();
    Checkpoint::open(folder(&files).path())
}

#[test]
fn the_first_of_these_opens_and_a_warning_names_the_others() {
    let stale = format!("{INDEX}>{FIRST}");
    let stale_diffusion = format!("{DIFFUSION_INDEX}>{FIRST}");
    let overlapping = format!("{INDEX}>model.safetensors>gone.safetensors");
    let explicit = r#"config.json={"transformers_weights": "best.safetensors"}"#;
    let cases: &[&[&str]] = &[
        &["model.safetensors", INDEX, "pytorch_model.bin", "tf_model.h5"],
        &["model.safetensors", &stale],
        &[INDEX, "pytorch_model.bin", "consolidated.safetensors", TRANSFORMERS],
        &[INDEX, "model.safetensors.index.fp16.json", "model.fp16.safetensors"],
        &["pytorch_model.bin", "pytorch_model.bin.index.json", "last.ckpt", "model-Q4.gguf"],
        &["pytorch_model.bin", "model.fp16.safetensors", "lora.safetensors", FIRST, TRANSFORMERS],
        &["model.fp16.safetensors", "model.safetensors.index.fp16.json"],
        &["model.safetensors", "adapter_model.safetensors", DIFFUSION, TRANSFORMERS],
        &["adapter_model.safetensors", "adapter_model.bin"],
        &[DIFFUSION_INDEX, DIFFUSION, "diffusion_pytorch_model.fp16.safetensors"],
        &[DIFFUSION, &stale_diffusion, "diffusion_pytorch_model.bin"],
        &[DIFFUSION, "model.safetensors", DIFFUSERS],
        &["best.safetensors", "model.safetensors", explicit],
        &["mine.safetensors", "mine.safetensors.index.json", "other.safetensors"],
        &["mine.safetensors.index.json", "other.safetensors"],
        &["mine.safetensors", "mine-00001-of-00002.safetensors", "pytorch_model.bin"],
        &["Model.SAFETENSORS", "model.bin", "._Model.safetensors=", "config.json=not JSON"],
        &["model.safetensors", "training_args.bin=", "optimizer.pt=", "rng_state_0.pth="],
        &["model.safetensors", "checkpoint-500/model.safetensors="],
        &["consolidated.00.pth", "params.json={}"],
        &["model-Q4.gguf"],
        &["adapter_model.bin", "head.safetensors", "adapter_config.json={}"],
        &["gptq.safetensors", "pytorch_model.bin.index.json>gone.bin", TRANSFORMERS],
        &["model.safetensors", &overlapping],
        &["consolidated.safetensors.index.json", "adapter_model.safetensors"],
        &[
            "pytorch_model.bin",
            "head.safetensors",
            r#"config.json={"model_type": "mamba2", "limit": -Infinity}"#,
        ],
    ];
    for names in cases {
        let checkpoint = open(names).unwrap_or_else(|error| panic!("{names:?}: {error}"));
        assert_has(&checkpoint, &[member(names[0], DType::F32, &[2])]);
        let warned = checkpoint.warnings().concat();
        let (_, beside) = warned.split_once("beside it").unwrap_or_default();
        for name in names.iter().skip(1) {
            let quoted = format!("{:?}", name.split(['=', '>']).next().unwrap());
            assert_eq!(beside.contains(&quoted), !name.contains('='), "{name} in {warned:?}");
        }
        assert!(!warned.contains("set0-") && !warned.contains("set1-"), "{warned}");
    }
}

#[test]
fn a_folder_with_one_safetensors_file_that_can_be_read_opens_as_that() {
    let pointer = "pytorch_model.bin=version https://git-lfs.github.com/spec/v1";
    let part = format!("unet/{DIFFUSION}");
    for (others, named) in
        [([pointer, TRANSFORMERS], "pytorch_model.bin"), ([&part, "model_index.json={}"], "unet/")]
    {
        let checkpoint = open(&[&["one.safetensors"], &others[..]].concat()).unwrap();
        assert_eq!(checkpoint.entries()[0].name(), "one.safetensors");
        assert!(checkpoint.warnings()[0].contains(named));
    }
    assert_fails(open(&[pointer]), ErrorKind::Format, &["Git LFS"]);
}

#[test]
fn a_tie_is_an_error_that_lists_the_choices() {
    let cases: &[&[&str]] = &[
        &["a.safetensors", "b.safetensors"],
        &["a.safetensors", FIRST],
        &["model.safetensors", DIFFUSION],
        &["model.fp16.safetensors", "model.safetensors.index.bf16.json"],
        &["a.safetensors.index.json", "b.safetensors.index.json"],
        &["Q4_K_M.gguf", "Q8_0.gguf", "last.ckpt"],
        &["model_best.pth.tar", "optimizer_net.pth"],
    ];
    for names in cases {
        assert_fails(open(names), ErrorKind::Format, &[&["ambiguous"], *names].concat());
    }
}

#[test]
fn a_folder_that_does_not_open_says_what_it_holds() {
    let stale = format!("{INDEX}>model-00001-of-00003.safetensors");
    let parts =
        [&*format!("unet/{DIFFUSION}"), "vae/diffusion_pytorch_model.bin"].map(String::from);
    let outside = r#"config.json={"transformers_weights": "../x.safetensors"}"#;
    let cases: &[(&[&str], &[&str])] = &[
        (&[TRANSFORMERS], &["no safetensors file"]),
        (&[FIRST], &[FIRST, ".index.json is missing"]),
        (&["model.safetensors="], &["model.safetensors", "empty"]),
        (&[&stale, FIRST, SECOND], &["stale", FIRST, "2 of 2 shards"]),
        (&[&parts[0], &parts[1], "scheduler/config.json={}"], &[r#"one of "unet/", "vae/""#]),
        (
            &[&parts[0], "a.ckpt", "lora.safetensors", "model_index.json={}"],
            &["unet/", "lora.safetensors"],
        ),
        (
            &[
                "w.safetensors.index.json>x.safetensors",
                "w-1-of-2.safetensors",
                "w-2-of-2.safetensors",
            ],
            &["stale"],
        ),
        (&["model.safetensors", outside], &["transformers_weights", "relative path"]),
    ];
    for (names, words) in cases {
        assert_fails(open(names), ErrorKind::Format, words);
    }
    assert_fails(open(&[&stale, FIRST]), ErrorKind::Io, &["unfinished download"]);
    assert_fails(open(&["tf_model.h5"]), ErrorKind::Unsupported, &["tf_model.h5"]);
}
