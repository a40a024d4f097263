//! What the decoders that follow Llama have in common: the keys of their sizes, and the names of their
//! sublayers' tensors.

use ir::{Activation, Extent, Heads, MatrixId, Memory, Value};

use crate::Error;
use crate::builder::{Attend, Builder, Rotation};
use crate::config::{Config, most};
use crate::module::Module;
use crate::rope::{Rope, RopeKeys};
use crate::tying::embeddings_and_head;

/// The defaults of a family's configuration class in transformers.
#[derive(Clone, Copy)]
pub struct Usual {
    pub tokens: usize,
    pub width: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: usize,
    /// If unset, each query head has its own keys and values.
    pub key_value: Option<usize>,
    /// If unset, the heads divide the width.
    pub head_size: Option<usize>,
    pub positions: usize,
    pub is_tied: bool,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub tokens: usize,
    pub width: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: Heads,
    pub positions: usize,
    pub is_tied: bool,
}

impl Shape {
    pub fn read(config: &Config, usual: Usual) -> Result<Self, Error> {
        const KEY_VALUE: &str = "num_key_value_heads";
        const TIED: &str = "tie_word_embeddings";
        let width = config.size("hidden_size", usual.width, most::WIDTH)?;
        let query = config.size("num_attention_heads", usual.heads, most::HEADS)?;
        let key_value = usual.key_value.filter(|_| !config.is_null(KEY_VALUE)).unwrap_or(query);
        let key_value = config.divisor(KEY_VALUE, key_value, query)?;
        let size =
            config.size("head_dim", usual.head_size.unwrap_or(width / query), most::HEAD_SIZE)?;
        Ok(Self {
            tokens: config.size("vocab_size", usual.tokens, most::VOCABULARY)?,
            width,
            inner: config.size("intermediate_size", usual.inner, most::WIDTH)?,
            layers: config.size("num_hidden_layers", usual.layers, most::LAYERS)?,
            heads: Heads { query, key_value, size },
            positions: config.size("max_position_embeddings", usual.positions, most::POSITIONS)?,
            // A model that also sees images may say so only outside its `text_config`.
            is_tied: config.root().flag(TIED, config.flag(TIED, usual.is_tied)?)?,
        })
    }

    pub fn rope(&self, config: &Config, keys: RopeKeys) -> Result<Rope, Error> {
        Rope::read(config, keys, self.heads.size, self.positions)
    }

    /// The rotations of the layers that see everything, and of those with a window, given the keys of
    /// their bases with their defaults.
    pub fn two_ropes(
        &self,
        config: &Config,
        global: (&'static str, f64),
        local: (&'static str, f64),
    ) -> Result<[Rope; 2], Error> {
        let by_kind = config.object("rope_parameters")?;
        let of_kind = |kind| {
            Ok::<_, Error>(by_kind.as_ref().map(|it| it.object(kind)).transpose()?.flatten())
        };
        let read = |parameters, base| {
            // LongRoPE, the last, would give the two kinds of layer different lengths to change at.
            let scalings =
                RopeKeys::USUAL.scalings.split_last().map_or(&[][..], |(_, others)| others);
            let keys = RopeKeys { base, scalings, ..RopeKeys::USUAL };
            Rope::read_from(config, parameters, keys, self.heads.size, self.positions)
        };
        let of_global = match (of_kind("full_attention")?, config.object("rope_scaling")?) {
            (Some(_), Some(_)) => {
                return Err(config.lacking("rope_scaling", "left out beside `rope_parameters`"));
            }
            (newer, older) => newer.or(older),
        };
        Ok([read(of_global, global)?, read(of_kind("sliding_attention")?, local)?])
    }

    pub fn attend(&self) -> Attend {
        Attend::scaled(self.heads, Memory::Own)
    }

    /// Starts the residual stream from the embeddings, times `scale`. It also gives the head's matrix.
    pub fn embed(
        &self,
        net: &mut Builder,
        config: &Config,
        table: Module,
        scale: f32,
    ) -> (Value, MatrixId) {
        let shape = [self.tokens, self.width];
        let (embeddings, head) = embeddings_and_head(net, config, table, shape, self.is_tied);
        (net.embed(embeddings, scale), head)
    }

    /// Each layer's window. `layer_types` says which have one, or else `is_usual` does.
    pub fn windows(
        &self,
        config: &Config,
        window: Option<usize>,
        is_usual: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>, Error> {
        let are_sliding = self.layer_types(config, "sliding_attention", is_usual)?;
        if window.is_none() && are_sliding.contains(&true) && config.has("layer_types") {
            return Err(config
                .refuse("layer_types", "full_attention for every layer, as there is no window"));
        }
        Ok(are_sliding.into_iter().map(|is_sliding| window.filter(|_| is_sliding)).collect())
    }

    /// Whether each layer is of this `kind`, and not of `full_attention`.
    pub fn layer_types(
        &self,
        config: &Config,
        kind: &str,
        is_usual: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>, Error> {
        let kinds = config.texts("layer_types")?;
        let expected = format!("{kind} or full_attention, for every layer");
        if kinds.is_empty() {
            Ok((0..self.layers).map(is_usual).collect())
        } else if kinds.len() != self.layers {
            Err(config.refuse("layer_types", expected))
        } else if kinds.iter().any(|&it| it != kind && it != "full_attention") {
            Err(config.lacking("layer_types", expected))
        } else {
            Ok(kinds.into_iter().map(|it| it == kind).collect())
        }
    }
}

/// The size of the sliding window. A null means that there is none.
pub fn window(config: &Config, usual: Option<usize>) -> Result<Option<usize>, Error> {
    const KEY: &str = "sliding_window";
    let is_set = config.has(KEY) || (usual.is_some() && !config.is_null(KEY));
    is_set.then(|| config.size(KEY, usual.unwrap_or(1), most::POSITIONS)).transpose()
}

/// The base model of a checkpoint that may also see images, or answer questions.
pub fn language_model() -> Module {
    let places = ["model.language_model", "language_model.model", "language_model", "transformer"];
    places.iter().fold(Module::base("model"), |module, place| module.or(&Module::top().at(place)))
}

/// Self-attention through `q_proj`, `k_proj` and `v_proj`, up to its last projection.
#[derive(Clone, Copy)]
pub struct SelfAttention {
    pub attend: Attend,
    pub head_norm: Option<Extent>,
    pub rotation: Option<Rotation>,
}

impl SelfAttention {
    pub fn run(&self, net: &mut Builder, input: Value, module: &Module) -> Value {
        let fused =
            net.linear(input, &self.attend.projections(module, ["q_proj", "k_proj", "v_proj"]));
        self.run_projected(net, fused, module)
    }

    /// From the queries, keys and values on.
    pub fn run_projected(&self, net: &mut Builder, fused: Value, module: &Module) -> Value {
        if let Some(extent) = self.head_norm {
            net.norm_heads(fused, self.attend.heads, extent, module);
        }
        if let Some(rotation) = self.rotation {
            net.rotate(fused, self.attend.heads, rotation);
        }
        net.self_attention(fused, self.attend)
    }

    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { attend: Attend { window, ..self.attend }, ..self }
    }
}

/// A gated MLP through `gate_proj` and `up_proj`, up to its last projection.
pub fn gated(
    net: &mut Builder,
    input: Value,
    mlp: &Module,
    inner: usize,
    how: Activation,
) -> Value {
    net.gate(input, ["gate_proj", "up_proj"].map(|name| mlp.at(name).outputs(inner)), how)
}
