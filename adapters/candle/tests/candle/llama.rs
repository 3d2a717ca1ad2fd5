//! Logits, against those of candle-transformers' Llama under candle's own builder.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use candle_transformers::models::llama::{self, Cache, Config};
use tensorferry_candle::{Offloaded, var_builder};

use crate::model;
use crate::support::*;

fn random_llama(device: &Device, is_tied: bool) -> (Config, Saved) {
    let width = width(device) / 2;
    let config = Config {
        hidden_size: width,
        intermediate_size: 2 * width,
        vocab_size: 300,
        num_hidden_layers: 6,
        num_attention_heads: 4,
        num_key_value_heads: 2,
        max_position_embeddings: 32,
        tie_word_embeddings: is_tied,
        ..Config::config_7b_v2(false)
    };
    let map = VarMap::new();
    llama::Llama::load(VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu), &config).unwrap();
    let variables = map.data().lock().unwrap();
    let stored = variables.iter().map(|(name, it)| (name, it.to_dtype(DType::BF16).unwrap()));
    (config, save(stored))
}

/// After a prompt, and after each of some further tokens.
fn logits(
    device: &Device,
    mut forward: impl FnMut(&Tensor, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let tokens = Tensor::new(&[[5u32, 299, 17, 0, 42, 8, 8, 120]], device)?;
    let steps = [(0, 3), (3, 1), (4, 1), (5, 2), (7, 1)];
    let all = steps.map(|(position, len)| forward(&tokens.narrow(1, position, len)?, position));
    Tensor::cat(&all.into_iter().collect::<Result<Vec<_>>>()?, 0)
}

fn unmodified(vb: VarBuilder, config: &Config) -> Result<Tensor> {
    let device = vb.device().clone();
    let mut cache = Cache::new(true, vb.dtype(), config, &device)?;
    let model = llama::Llama::load(vb, config)?;
    logits(&device, |tokens, position| model.forward(tokens, position, &mut cache))
}

#[test]
fn loaded_offloaded_or_taking_turns_it_gives_the_same_logits() -> Result<()> {
    for (device, is_tied) in devices().iter().flat_map(|it| [(it, false), (it, true)]) {
        let (config, saved) = random_llama(device, is_tied);
        let dtype = device.bf16_default_to_f32();
        let size = saved.checkpoint.byte_len() as usize / 2 * dtype.size_in_bytes();
        // SAFETY: nothing changes the file.
        let theirs = unsafe { VarBuilder::from_mmaped_safetensors(&[&saved.path], dtype, device) }?;
        let expected = unmodified(theirs, &config)?;
        assert_same(&unmodified(var_builder(&saved.path, dtype, device)?, &config)?, &expected);

        let small = bridge(device, size / 2);
        let mut blocks = model::Llama::load(small.var_builder(&saved.checkpoint, dtype), &config)?;
        for _ in 0..2 {
            assert_same(&logits(device, |tokens, at| blocks.forward(tokens, at))?, &expected);
        }
        assert_has_swapped(&small);

        let shared = bridge(device, size * 3 / 2);
        let whole = || {
            Offloaded::new(shared.var_builder(&saved.checkpoint, dtype), |vb| {
                llama::Llama::load(vb, &config)
            })
        };
        for model in [whole()?, whole()?] {
            let mut cache = Cache::new(true, dtype, &config, device)?;
            let forward = |tokens: &_, at| model.run(|model| model.forward(tokens, at, &mut cache));
            assert_same(&logits(device, forward)?, &expected);
        }
        assert_has_swapped(&shared);
    }
    Ok(())
}
