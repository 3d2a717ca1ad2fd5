//! Llama, with the arithmetic of candle-transformers' own, whose blocks are private.

use candle_core::{DType, IndexOp, Module, Result, Tensor};
use candle_nn::rotary_emb::rope;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, ops, rms_norm};
use candle_transformers::models::llama::Config;
use candle_transformers::utils::repeat_kv;
use tensorferry_candle::Offloaded;

pub struct Llama {
    embedding: Offloaded<Embedding>,
    blocks: Vec<Offloaded<Block>>,
    norm: RmsNorm,
    head: Offloaded<Linear>,
    rotation: Rotation,
}

impl Llama {
    pub fn load(vb: VarBuilder, config: &Config) -> Result<Self> {
        let (tokens, width) = (config.vocab_size, config.hidden_size);
        let head = if config.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" };
        let block =
            |index| Offloaded::new(vb.pp("model.layers").pp(index), |vb| Block::load(vb, config));
        Ok(Self {
            embedding: Offloaded::new(vb.pp("model.embed_tokens"), |vb| {
                embedding(tokens, width, vb)
            })?,
            blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: rms_norm(width, config.rms_norm_eps, vb.pp("model.norm"))?,
            head: Offloaded::new(vb.pp(head), |vb| linear_no_bias(width, tokens, vb))?,
            rotation: Rotation::new(&vb, config)?,
        })
    }

    /// The logits after the last of `tokens`. At position 0 it starts a new text.
    pub fn forward(&mut self, tokens: &Tensor, position: usize) -> Result<Tensor> {
        let (_, len) = tokens.dims2()?;
        let mut x = self.embedding.forward(tokens)?;
        let step = self.rotation.step(position, len)?;
        for block in &mut self.blocks {
            x = block.run_mut(|block| block.forward(&x, &step))?;
        }
        let last = self.norm.forward(&x)?.i((.., len - 1, ..))?.contiguous()?;
        self.head.forward(&last)?.to_dtype(DType::F32)
    }
}

/// The cosines and sines of every position.
pub struct Rotation(Tensor, Tensor);

/// What the blocks need to know of the positions in one call.
pub struct Step {
    position: usize,
    cos: Tensor,
    sin: Tensor,
    /// Added to the scores, so that no token sees a later one.
    mask: Option<Tensor>,
}

impl Rotation {
    pub fn new(vb: &VarBuilder, config: &Config) -> Result<Self> {
        let size = config.hidden_size / config.num_attention_heads;
        let rates =
            (0..size).step_by(2).map(|it| 1.0 / config.rope_theta.powf(it as f32 / size as f32));
        let rates = Tensor::from_iter(rates, vb.device())?.unsqueeze(0)?;
        let positions = Tensor::arange(0, config.max_position_embeddings as u32, vb.device())?;
        let angles = positions.to_dtype(DType::F32)?.unsqueeze(1)?.matmul(&rates)?;
        Ok(Self(angles.cos()?.to_dtype(vb.dtype())?, angles.sin()?.to_dtype(vb.dtype())?))
    }

    pub fn step(&self, position: usize, len: usize) -> Result<Step> {
        let end = position + len;
        let row =
            |own| (0..end).map(move |other| if other > own { f32::NEG_INFINITY } else { 0.0 });
        let mask = || {
            Tensor::from_iter((position..end).flat_map(row), self.0.device())?.reshape((len, end))
        };
        Ok(Step {
            position,
            cos: self.0.narrow(0, position, len)?,
            sin: self.1.narrow(0, position, len)?,
            mask: (len > 1).then(mask).transpose()?,
        })
    }
}

/// Ordinary layers, which know nothing of offloading.
pub struct Block {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
    head_size: usize,
    cache: Option<(Tensor, Tensor)>,
}

impl Block {
    pub fn load(vb: VarBuilder, config: &Config) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let head_size = width / config.num_attention_heads;
        let shared = head_size * config.num_key_value_heads;
        let linear = |from, to, name| linear_no_bias(from, to, vb.pp(name));
        let norm = |name| rms_norm(width, config.rms_norm_eps, vb.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            query: linear(width, width, "self_attn.q_proj")?,
            key: linear(width, shared, "self_attn.k_proj")?,
            value: linear(width, shared, "self_attn.v_proj")?,
            output: linear(width, width, "self_attn.o_proj")?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear(width, inner, "mlp.gate_proj")?,
            up: linear(width, inner, "mlp.up_proj")?,
            down: linear(inner, width, "mlp.down_proj")?,
            head_size,
            cache: None,
        })
    }

    pub fn forward(&mut self, x: &Tensor, step: &Step) -> Result<Tensor> {
        let x = (self.attend(&self.attention_norm.forward(x)?, step)? + x)?;
        let normed = self.mlp_norm.forward(&x)?;
        let gated = (ops::silu(&self.gate.forward(&normed)?)? * self.up.forward(&normed)?)?;
        self.down.forward(&gated)? + x
    }

    fn attend(&mut self, x: &Tensor, step: &Step) -> Result<Tensor> {
        let (batch, len, width) = x.dims3()?;
        let heads = |layer: &Linear| {
            layer
                .forward(x)?
                .reshape((batch, len, (), self.head_size))?
                .transpose(1, 2)?
                .contiguous()
        };
        let query = rope(&heads(&self.query)?, &step.cos, &step.sin)?;
        let mut key = rope(&heads(&self.key)?, &step.cos, &step.sin)?;
        let mut value = heads(&self.value)?;
        if let Some((keys, values)) = self.cache.as_ref().filter(|_| step.position > 0) {
            key = Tensor::cat(&[keys, &key], 2)?;
            value = Tensor::cat(&[values, &value], 2)?;
        }
        self.cache = Some((key.clone(), value.clone()));

        let sharing = query.dim(1)? / key.dim(1)?;
        let key = repeat_kv(key, sharing)?.to_dtype(DType::F32)?;
        let value = repeat_kv(value, sharing)?.to_dtype(DType::F32)?;
        let mut scores =
            (query.to_dtype(DType::F32)?.matmul(&key.t()?)? / (self.head_size as f64).sqrt())?;
        if let Some(mask) = &step.mask {
            scores = scores.broadcast_add(mask)?;
        }
        let mixed = ops::softmax_last_dim(&scores)?.matmul(&value)?.to_dtype(x.dtype())?;
        self.output.forward(&mixed.transpose(1, 2)?.reshape((batch, len, width))?)
    }
}
