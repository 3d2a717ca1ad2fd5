//! Greedy text generation with a Llama model in candle, under any budget that holds its largest block.
//!
//! `cargo run --release --example llama -- --device cpu --dtype F32 --budget 160MiB`

mod model;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use candle_core::{DType, Device, Tensor};
use candle_transformers::models::llama::{Config, LlamaConfig, LlamaEosToks};
use clap::Parser;
use hf_hub::HFClientSync;
use serde_json::Value;
use tensorferry::{Budget, ByteSize, Checkpoint, Options};
use tensorferry_candle::Bridge;
use tokenizers::Tokenizer;

use crate::model::Llama;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Continues a text, and prints the continuation.
#[derive(Parser)]
struct Arguments {
    /// A folder, or a name on the Hugging Face hub, of a Llama model
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", value_parser = parse_device)]
    device: Device,
    /// The most device memory for the weights, such as 160MiB
    #[arg(long)]
    budget: Option<Budget>,
    /// F32, F16 or BF16 [default: BF16 on CUDA, and F32 on the CPU]
    #[arg(long, value_parser = parse_dtype)]
    dtype: Option<DType>,
    /// The text to continue
    #[arg(long, default_value = "The capital of France is")]
    prompt: String,
    /// The most tokens to generate
    #[arg(long, default_value_t = 16)]
    tokens: usize,
}

fn parse_device(text: &str) -> Outcome<Device> {
    Ok(match (text, text.strip_prefix("cuda:")) {
        ("cpu", _) => Device::Cpu,
        ("auto", _) => Device::new_cuda_with_stream(0).unwrap_or(Device::Cpu),
        ("cuda", _) => Device::new_cuda_with_stream(0)?,
        (_, Some(ordinal)) => Device::new_cuda_with_stream(ordinal.parse()?)?,
        _ => return Err("choose auto, cpu, cuda or cuda:N".into()),
    })
}

fn parse_dtype(text: &str) -> Result<DType, &'static str> {
    let is_offered = |dtype: &DType| matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
    text.to_lowercase().parse().ok().filter(is_offered).ok_or("choose F32, F16 or BF16")
}

fn main() -> ExitCode {
    let outcome = generate(Arguments::parse()).inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn generate(arguments: Arguments) -> Outcome<()> {
    let Arguments { model, device, budget, dtype, prompt, tokens } = arguments;
    let folder = fetch(&model).map_err(|error| format!("{model:?}: {error}"))?;
    let config = read(&folder.join("config.json"), configuration)?;
    let tokenizer = read(&folder.join("tokenizer.json"), |path| Tokenizer::from_file(path))?;
    let mut input = tokenizer.encode(prompt, true)?.get_ids().to_vec();
    let most = config.max_position_embeddings;
    if input.is_empty() || input.len().saturating_add(tokens) > most {
        return Err(
            format!("the prompt must have a token, and with --tokens at most {most}").into()
        );
    }

    // On the CPU, a cache on the host would be the very memory that the budget is to save.
    let options = if device.is_cpu() { Options::new().host_budget(0) } else { Options::new() };
    let bridge = Bridge::open(&device, budget.into_iter().fold(options, Options::budget))?;
    let checkpoint = Checkpoint::open(&folder)?;
    checkpoint.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    let dtype = dtype.unwrap_or(device.bf16_default_to_f32());
    let mut model = Llama::load(bridge.var_builder(&checkpoint, dtype), &config)?;

    let start = Instant::now();
    let mut text = tokenizer.decode_stream(true);
    let mut out = std::io::stdout();
    let mut position = 0;
    for _ in 0..tokens {
        let logits = model.forward(&Tensor::new(&*input, &device)?.unsqueeze(0)?, position)?;
        let token = logits.squeeze(0)?.argmax(0)?.to_scalar()?;
        match &config.eos_token_id {
            Some(LlamaEosToks::Single(end)) if *end == token => break,
            Some(LlamaEosToks::Multiple(ends)) if ends.contains(&token) => break,
            _ => write!(out, "{}", text.step(token)?.unwrap_or_default())?,
        }
        out.flush()?;
        position += std::mem::replace(&mut input, vec![token]).len();
    }
    writeln!(out)?;
    let stats = bridge.device().stats();
    let [peak, moved] = [stats.peak_reserved, stats.bytes_to_device].map(ByteSize);
    let name = bridge.device().info().name();
    eprintln!("{:.2?} on {name}: a peak of {peak}, and {moved} moved to it", start.elapsed());
    Ok(())
}

/// The model's folder, which is downloaded into the hub's cache if it is not one already.
fn fetch(model: &str) -> Outcome<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    } else if Path::new(model).exists() {
        return Err("it is a file, and its folder is wanted".into());
    }
    let (owner, name) = hf_hub::split_id(model);
    let files = ["config.json", "tokenizer.json", "model*.safetensors*"].map(String::from);
    let repository = HFClientSync::new()?.model(owner, name);
    let folder = repository.snapshot_download().allow_patterns(files.into()).send();
    Ok(folder.map_err(|error| format!("it is no folder, and the hub gave: {error}"))?)
}

fn read<T>(path: &Path, parse: impl FnOnce(&Path) -> Outcome<T>) -> Outcome<T> {
    parse(path).map_err(|error| format!("{}: {error}", path.display()).into())
}

fn configuration(path: &Path) -> Outcome<Config> {
    let json: Value = serde_json::from_slice(&std::fs::read(path)?)?;
    // Older files have the base at the top, and newer ones among the parameters.
    let rope =
        [&json["rope_parameters"], &json["rope_scaling"]].into_iter().find(|it| !it.is_null());
    let has_biases = json["attention_bias"] == true || json["mlp_bias"] == true;
    if json["model_type"] != "llama"
        || has_biases
        || json["hidden_act"].as_str().is_some_and(|it| it != "silu")
        || rope.is_some_and(|it| it["rope_type"] != "default")
    {
        return Err(
            "only Llama models with SiLU, no biases and unscaled rotary positions are supported"
                .into(),
        );
    }
    let base = rope.and_then(|it| it["rope_theta"].as_f64());
    let config = serde_json::from_value::<LlamaConfig>(json)?.into_config(false);
    if config.num_attention_heads == 0 || config.num_key_value_heads == 0 {
        return Err("a model needs heads".into());
    }
    Ok(Config { rope_theta: base.map_or(config.rope_theta, |it| it as f32), ..config })
}
