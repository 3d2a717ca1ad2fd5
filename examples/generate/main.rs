//! Greedy text generation with SmolLM2, on any backend and under any budget that holds a layer.
//!
//! `cargo run --release --example generate -- --device wgpu --budget 96MiB --prompt "The capital of France is"`

mod config;
mod hub;
mod kernels;
mod model;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use tensorferry::{Budget, ByteSize, Options, Selector};
use tokenizers::Tokenizer;

use crate::config::Config;
use crate::model::Model;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Continues a text, and prints the continuation.
#[derive(Parser)]
struct Arguments {
    /// A folder, or a name on the Hugging Face hub, of a Llama model with BF16 weights
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// auto, cpu, wgpu or cuda, with an optional :N
    #[arg(long)]
    device: Option<Selector>,
    /// The most device memory to use, such as 96MiB
    #[arg(long)]
    budget: Option<Budget>,
    /// The most tokens to generate
    #[arg(long, default_value_t = 16)]
    tokens: u32,
    /// The text to continue
    #[arg(long, default_value = "The capital of France is")]
    prompt: String,
    /// Write the logits behind each generated token to this file, as little-endian F32
    #[arg(long)]
    logits: Option<PathBuf>,
}

fn main() -> ExitCode {
    let outcome = generate(Arguments::parse()).inspect_err(|error| eprintln!("error: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn generate(arguments: Arguments) -> Outcome<()> {
    let options = arguments.device.into_iter().fold(Options::from_env()?, Options::device);
    let device =
        tensorferry::open(arguments.budget.into_iter().fold(options, Options::budget)).wait()?;
    let file = |name| hub::file(&arguments.model, name);
    let config = Config::read(&file("config.json")?)?;
    let tokenizer = file("tokenizer.json")?;
    let tokenizer = Tokenizer::from_file(&tokenizer)
        .map_err(|error| format!("{}: {error}", tokenizer.display()))?;
    let prompt = tokenizer.encode(arguments.prompt, true)?;
    let (&last, earlier) = prompt.get_ids().split_last().ok_or("the prompt is empty")?;
    let cache_length = arguments.tokens.saturating_add(prompt.len() as u32);
    let mut model = Model::load(&device, config, &file("model.safetensors")?, cache_length)?;

    let start = Instant::now();
    earlier.iter().try_for_each(|&token| model.next(token).map(drop))?;
    let mut logits_file = arguments.logits.map(std::fs::File::create).transpose()?;
    let mut token = last;
    let mut text = tokenizer.decode_stream(true);
    let mut out = std::io::stdout();
    for _ in 0..arguments.tokens {
        let logits = model.next(token)?;
        if let Some(file) = &mut logits_file {
            file.write_all(
                &logits.iter().flat_map(|logit| logit.to_le_bytes()).collect::<Vec<_>>(),
            )?;
        }
        token = (0..logits.len())
            .reduce(|best, id| if logits[id] > logits[best] { id } else { best })
            .unwrap_or(0) as u32;
        if model.config.ends_text(token) {
            break;
        }
        write!(out, "{}", text.step(token)?.unwrap_or_default())?;
        out.flush()?;
    }
    writeln!(out)?;
    let stats = device.stats();
    let [peak, moved] = [stats.peak_reserved, stats.bytes_to_device].map(ByteSize);
    eprintln!(
        "{:.2?} on {}: a peak of {peak}, and {moved} moved to it",
        start.elapsed(),
        device.info().name()
    );
    Ok(())
}
