//! A Llama model's `config.json`.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::Outcome;

#[derive(Deserialize)]
pub struct Config {
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    pub num_key_value_heads: u32,
    pub max_position_embeddings: u32,
    pub vocab_size: u32,
    pub rms_norm_eps: f32,
    model_type: String,
    /// One id, or a list.
    #[serde(default)]
    eos_token_id: Value,
    /// Older files have the base at the top, and newer ones among the parameters.
    rope_theta: Option<f64>,
    #[serde(default, alias = "rope_scaling")]
    rope_parameters: Value,
}

impl Config {
    pub fn read(path: &Path) -> Outcome<Self> {
        let read = || -> Outcome<Self> {
            let config: Self = serde_json::from_slice(&std::fs::read(path)?)?;
            let is_plain_rope = config.rope_parameters.is_null()
                || config.rope_parameters["rope_type"] == "default";
            if config.model_type != "llama" || !is_plain_rope {
                return Err("only Llama models with unscaled rotary positions are supported".into());
            }
            let divides =
                |part: u32, whole: u32| part > 0 && whole > 0 && whole.is_multiple_of(part);
            let is_even = divides(config.num_attention_heads.saturating_mul(2), config.hidden_size)
                && divides(2, config.intermediate_size);
            if !is_even || !divides(config.num_key_value_heads, config.num_attention_heads) {
                return Err("the sizes and the numbers of heads do not divide evenly".into());
            }
            Ok(config)
        };
        read().map_err(|error| format!("{}: {error}", path.display()).into())
    }

    pub fn head_size(&self) -> u32 {
        self.hidden_size / self.num_attention_heads
    }

    pub fn cache_width(&self) -> u32 {
        self.num_key_value_heads * self.head_size()
    }

    pub fn ends_text(&self, token: u32) -> bool {
        self.eos_token_id == token
            || self.eos_token_id.as_array().is_some_and(|ids| ids.iter().any(|id| *id == token))
    }

    /// The cosine and the sine by which each pair of a head's elements turns at `position`.
    pub fn turns(&self, position: u32) -> Vec<f32> {
        let base =
            self.rope_theta.or(self.rope_parameters["rope_theta"].as_f64()).unwrap_or(10_000.0);
        let pairs = self.head_size() / 2;
        let angle = |pair: u32| f64::from(position) / base.powf(f64::from(pair) / f64::from(pairs));
        (0..pairs).map(angle).flat_map(|angle| [angle.cos() as f32, angle.sin() as f32]).collect()
    }
}
