//! Times a random BF16 Llama of 7.5 GB on a GPU, with tensorferry and with candle alone.
//!
//! `cargo bench --features cuda [-- FOLDER]` runs each contender in a fresh process, in turns. The
//! model is written to the folder unless it is there, and is read from the page cache.

#[path = "../examples/llama/model.rs"]
mod model;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor};
use candle_nn::{VarBuilder, VarMap, embedding, linear_no_bias, rms_norm};
use candle_transformers::models::llama::{Cache, Config, Llama};
use tensorferry::{Checkpoint, GIB, Options, crc32c};
use tensorferry_candle::Bridge;

const DTYPE: DType = DType::BF16;
const ROUNDS: usize = 3;
const CONTENDERS: [&str; 8] = [
    "load: from_mmaped_safetensors",
    "load: var_builder",
    "token: candle-transformers",
    "token: no budget, whole model",
    "token: the example's blocks, resident",
    "token: no budget, each block",
    "token: 2 GiB, each block",
    "token: to_device for each block",
];

fn config() -> Config {
    Config {
        intermediate_size: 14336,
        num_hidden_layers: 16,
        num_key_value_heads: 8,
        ..Config::config_7b_v2(false)
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let temporary = tempfile::tempdir()?;
    let path = arguments.first().map_or(temporary.path(), Path::new).join("model.safetensors");
    if let [_, contender] = &arguments[..] {
        let (seconds, logits) = measure(contender, &path)?;
        let bytes: Vec<_> = logits
            .flatten_all()?
            .to_vec1::<f32>()?
            .into_iter()
            .flat_map(f32::to_le_bytes)
            .collect();
        println!("{:.2} {:08x}", seconds * 1e3, crc32c(&bytes));
        return Ok(());
    }
    if !path.exists() {
        let map = VarMap::new();
        Llama::load(VarBuilder::from_varmap(&map, DTYPE, &Device::new_cuda(0)?), &config())?;
        map.save(&path)?;
    }
    let mut results = BTreeMap::<_, Vec<_>>::new();
    for (index, contender) in
        CONTENDERS.into_iter().enumerate().cycle().take(ROUNDS * CONTENDERS.len())
    {
        let mut command = Command::new(std::env::current_exe()?);
        let output = command.arg(path.with_file_name("")).arg(contender).output()?;
        assert!(
            output.status.success(),
            "{contender}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        results
            .entry((index, contender))
            .or_default()
            .push(String::from_utf8_lossy(&output.stdout).trim().to_owned());
    }
    println!("Milliseconds, and the CRC-32C of the logits, in each round:");
    results
        .iter()
        .for_each(|((_, contender), rounds)| println!("{contender:40} {}", rounds.join("   ")));
    Ok(())
}

fn measure(contender: &str, path: &Path) -> Result<(f64, Tensor)> {
    let device = &Device::new_cuda(0)?;
    let config = &config();
    let token = &Tensor::new(&[[1234u32]], device)?;
    let cache = &mut Cache::new(false, DTYPE, config, device)?;
    // SAFETY: nothing changes the file.
    let mapped = |device| unsafe { VarBuilder::from_mmaped_safetensors(&[path], DTYPE, device) };
    let ours = |options| {
        let checkpoint = Checkpoint::open(path).map_err(candle_core::Error::wrap)?;
        Bridge::open(device, options).map(|bridge| bridge.var_builder(&checkpoint, DTYPE))
    };
    let blocks = |vb| {
        let mut model = model::Llama::load(vb, config)?;
        passes(device, 41, || model.forward(token, 0))
    };
    device.synchronize()?;
    match CONTENDERS.iter().position(|it| *it == contender) {
        Some(loader @ (0 | 1)) => {
            let start = Instant::now();
            let vb = if loader == 0 {
                mapped(device)
            } else {
                tensorferry_candle::var_builder(path, DTYPE, device)
            };
            let model = Llama::load(vb?, config)?;
            device.synchronize()?;
            Ok((start.elapsed().as_secs_f64(), model.forward(token, 0, cache)?))
        }
        Some(2) => {
            let model = Llama::load(mapped(device)?, config)?;
            passes(device, 41, || model.forward(token, 0, cache))
        }
        Some(3) => {
            let model = tensorferry_candle::Offloaded::new(ours(Options::new())?, |vb| {
                Llama::load(vb, config)
            })?;
            passes(device, 41, || model.run(|model| model.forward(token, 0, cache)))
        }
        Some(4) => blocks(mapped(device)?),
        Some(5) => blocks(ours(Options::new())?),
        Some(6) => blocks(ours(Options::new().budget(2 * GIB))?),
        Some(7) => by_hand(candle_core::safetensors::load(path, &Device::Cpu)?, token, config),
        _ => candle_core::bail!("choose one of {CONTENDERS:?}"),
    }
}

/// What candle offers: the weights lie on the CPU, and the builder moves each block's with
/// `to_device` in every pass. The embedding, the head and two blocks stay, as 2 GiB allows.
fn by_hand(
    host: HashMap<String, Tensor>,
    token: &Tensor,
    config: &Config,
) -> Result<(f64, Tensor)> {
    let vb = VarBuilder::from_tensors(host, DTYPE, token.device());
    let (tokens, width) = (config.vocab_size, config.hidden_size);
    let embedding = embedding(tokens, width, vb.pp("model.embed_tokens"))?;
    let norm = rms_norm(width, config.rms_norm_eps, vb.pp("model.norm"))?;
    let head = linear_no_bias(width, tokens, vb.pp("lm_head"))?;
    let step = model::Rotation::new(&vb, config)?.step(0, 1)?;
    let block = |index| model::Block::load(vb.pp("model.layers").pp(index), config);
    let mut resident = [block(0)?, block(1)?];
    passes(token.device(), 3, || {
        let mut x = embedding.forward(token)?;
        for index in 0..config.num_hidden_layers {
            x = match resident.get_mut(index) {
                Some(block) => block.forward(&x, &step)?,
                None => block(index)?.forward(&x, &step)?,
            };
        }
        head.forward(&norm.forward(&x)?.i((.., 0, ..))?)?.to_dtype(DType::F32)
    })
}

/// The median pass, and its logits.
fn passes(
    device: &Device,
    count: usize,
    mut pass: impl FnMut() -> Result<Tensor>,
) -> Result<(f64, Tensor)> {
    let mut timed = Vec::new();
    for _ in 0..count {
        let start = Instant::now();
        let logits = pass()?;
        device.synchronize()?;
        timed.push((start.elapsed().as_secs_f64(), logits));
    }
    timed.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(timed.swap_remove(count / 2))
}
