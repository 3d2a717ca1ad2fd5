//! A Llama model as one computation for each token, with its key-value cache in variables.

use std::collections::BTreeMap;
use std::path::Path;

use tensorferry::{
    Checkpoint, Computation, ComputationBuilder, DType, Device, Kernel, Scalar, ScalarSlot, Slot,
    Tensor, Tree, Variable,
};

use crate::Outcome;
use crate::config::Config;
use crate::kernels::{Kernels, THREADS};

/// The output layer is multiplied in pieces of this many rows, so that small budgets hold one.
const VOCABULARY_PIECE: u32 = 4096;

pub struct Model {
    pub config: Config,
    device: Device,
    embeddings: Tensor,
    caches: Vec<Variable>,
    cache_length: u32,
    forward: Computation,
    position: u32,
}

impl Model {
    /// Loads a model, with room for `cache_length` tokens.
    pub fn load(
        device: &Device,
        config: Config,
        weights: &Path,
        cache_length: u32,
    ) -> Outcome<Self> {
        let scores = config.num_attention_heads.max(config.cache_width()).checked_mul(cache_length);
        if cache_length > config.max_position_embeddings || scores.is_none() {
            return Err(format!(
                "{cache_length} tokens are more than the model's {}",
                config.max_position_embeddings
            )
            .into());
        }
        let weights = Checkpoint::open(weights)?.load(device).wait()?;
        let mut builder = Computation::builder();
        let embedding = builder.input();
        let turns = builder.input();
        let position = builder.scalar();
        // SAFETY: `Graph::weight` checks each weight against the sizes that the launches pass, and
        // `next` keeps the position within the caches.
        let kernels = &unsafe { Kernels::new() };
        let mut graph =
            Graph { builder, config: &config, kernels, weights, turns, position, cache_length };
        let embeddings =
            graph.weight("model.embed_tokens", &[config.vocab_size, config.hidden_size])?;

        let x = graph.map(&kernels.widen, &[embedding], config.hidden_size, &[]);
        for layer in 0..config.num_hidden_layers {
            graph.attention(x, &format!("model.layers.{layer}"))?;
            graph.feed_forward(x, &format!("model.layers.{layer}"))?;
        }
        let logits = graph.logits(x, &embeddings)?;
        let forward = graph.builder.build(Tree::tuple(logits))?;

        let cache = |_| {
            device.zeros(DType::F32, [cache_length, config.cache_width()]).wait().map(Variable::new)
        };
        let caches = (0..2 * config.num_hidden_layers).map(cache).collect::<Result<_, _>>()?;
        Ok(Self {
            config,
            device: device.clone(),
            embeddings,
            caches,
            cache_length,
            forward,
            position: 0,
        })
    }

    /// Feeds one token, and returns the logits for the next.
    pub fn next(&mut self, token: u32) -> Outcome<Vec<f32>> {
        if self.position == self.cache_length {
            return Err("the key-value cache is full".into());
        }
        let embedding = self.embeddings.rows(u64::from(token)..=token.into()).wait()?;
        let turns = self
            .device
            .upload(self.config.turns(self.position), [self.config.head_size()])
            .wait()?;
        let run =
            self.device.run(&self.forward).input(&embedding).input(&turns).scalar(self.position);
        // Strict, so that a cache that would be copied, not updated in place, is an error.
        let pieces =
            self.caches.iter().fold(run, |run, cache| run.variable(cache)).no_copy().wait()?;
        self.position += 1;
        let pieces = pieces.leaves().map(|piece| piece.to_vec::<f32>().wait());
        Ok(pieces.collect::<Result<Vec<_>, _>>()?.concat())
    }
}

struct Graph<'a> {
    builder: ComputationBuilder,
    config: &'a Config,
    kernels: &'a Kernels,
    weights: BTreeMap<String, Tensor>,
    turns: Slot,
    position: ScalarSlot,
    cache_length: u32,
}

impl Graph<'_> {
    fn attention(&mut self, x: Slot, layer: &str) -> Outcome<()> {
        let config = self.config;
        let kernels = self.kernels;
        let width = config.hidden_size;
        let cache_width = config.cache_width();
        let head_size = config.head_size();
        let normed = self.norm(x, &format!("{layer}.input_layernorm"))?;
        let mut project = |name, rows| {
            self.linear(normed, &format!("{layer}.self_attn.{name}_proj"), [rows, width])
        };
        let query = project("q", width)?;
        let key = project("k", cache_width)?;
        let value = project("v", cache_width)?;
        let query = self.map(&kernels.rotate, &[self.turns, query], width, &[head_size.into()]);
        let key = self.map(&kernels.rotate, &[self.turns, key], cache_width, &[head_size.into()]);
        let [keys, values] = [key, value].map(|row| {
            let variable = self.builder.variable();
            let cache = self.builder.value_of(variable);
            let mut step = self.builder.step(&kernels.append, cache_width.div_ceil(THREADS));
            step.input(row).update(cache).scalar(cache_width).scalar_parameter(self.position);
            cache
        });

        let group = config.num_attention_heads / config.num_key_value_heads;
        let mut over_cache = |kernel, first, cache, count: u32| {
            let mut step = self.builder.step(kernel, count.div_ceil(THREADS));
            let out = step.input(first).input(cache).output(DType::F32, [count]);
            step.scalar(count).scalar(head_size).scalar(group).scalar(cache_width);
            step.scalar(self.cache_length).scalar_parameter(self.position);
            out
        };
        let scores =
            over_cache(&kernels.score, query, keys, config.num_attention_heads * self.cache_length);
        let attended = over_cache(&kernels.attend, scores, values, width);
        let change = self.linear(attended, &format!("{layer}.self_attn.o_proj"), [width, width])?;
        self.update(&kernels.add, change, x, width);
        Ok(())
    }

    fn feed_forward(&mut self, x: Slot, layer: &str) -> Outcome<()> {
        let width = self.config.hidden_size;
        let inner = self.config.intermediate_size;
        let normed = self.norm(x, &format!("{layer}.post_attention_layernorm"))?;
        let gates = self.linear(normed, &format!("{layer}.mlp.gate_proj"), [inner, width])?;
        let hidden = self.linear(normed, &format!("{layer}.mlp.up_proj"), [inner, width])?;
        self.update(&self.kernels.gate, gates, hidden, inner);
        let change = self.linear(hidden, &format!("{layer}.mlp.down_proj"), [width, inner])?;
        self.update(&self.kernels.add, change, x, width);
        Ok(())
    }

    fn logits(&mut self, x: Slot, embeddings: &Tensor) -> Outcome<Vec<Slot>> {
        let vocabulary = self.config.vocab_size;
        let width = self.config.hidden_size;
        let is_tied = !self.weights.contains_key("lm_head.weight");
        let head = if is_tied {
            embeddings.clone()
        } else {
            self.weight("lm_head", &[vocabulary, width])?
        };
        let normed = self.norm(x, "model.norm")?;
        let piece = |start: u32| {
            let rows = VOCABULARY_PIECE.min(vocabulary - start);
            let piece = self
                .builder
                .constant(&head.rows(u64::from(start)..u64::from(start + rows)).wait()?);
            Ok(self.map(&self.kernels.matvec, &[piece, normed], rows, &[width.into()]))
        };
        (0..vocabulary).step_by(VOCABULARY_PIECE as usize).map(piece).collect()
    }

    fn norm(&mut self, x: Slot, name: &str) -> Outcome<Slot> {
        let width = self.config.hidden_size;
        let weight = self.builder.constant(&self.weight(name, &[width])?);
        Ok(self.map(
            &self.kernels.rms_norm,
            &[weight, x],
            width,
            &[self.config.rms_norm_eps.into()],
        ))
    }

    fn linear(&mut self, x: Slot, name: &str, [rows, columns]: [u32; 2]) -> Outcome<Slot> {
        let weight = self.builder.constant(&self.weight(name, &[rows, columns])?);
        Ok(self.map(&self.kernels.matvec, &[weight, x], rows, &[columns.into()]))
    }

    /// A step that makes `count` new elements.
    fn map(&mut self, kernel: &Kernel, inputs: &[Slot], count: u32, scalars: &[Scalar]) -> Slot {
        let mut step = self.builder.step(kernel, count.div_ceil(THREADS));
        let out = inputs
            .iter()
            .fold(&mut step, |step, &input| step.input(input))
            .output(DType::F32, [count]);
        scalars.iter().fold(step.scalar(count), |step, &scalar| step.scalar(scalar));
        out
    }

    /// A step that changes the `count` elements of `x`.
    fn update(&mut self, kernel: &Kernel, input: Slot, x: Slot, count: u32) {
        self.builder.step(kernel, count.div_ceil(THREADS)).input(input).update(x).scalar(count);
    }

    fn weight(&self, name: &str, dims: &[u32]) -> Outcome<Tensor> {
        let weight = self
            .weights
            .get(&format!("{name}.weight"))
            .ok_or(format!("the checkpoint lacks {name}.weight"))?;
        if weight.dtype() != DType::BF16
            || !weight.shape().dims().iter().copied().eq(dims.iter().map(|&dim| u64::from(dim)))
        {
            return Err(format!("{name}.weight should be BF16{dims:?}, but is {weight:?}").into());
        }
        if self.weights.contains_key(&format!("{name}.bias")) {
            return Err(format!("{name} has a bias, which is not supported").into());
        }
        Ok(weight.clone())
    }
}
