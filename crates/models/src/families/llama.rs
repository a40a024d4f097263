//! Llama (Touvron et al., 2023): RMS norms, rotary embeddings, grouped queries, gated layers.
//! The other families here each change a thing or two of it.

use ir::{Activation, Extent, Pairs, Value};

use super::{Described, Family};
use crate::Error;
use crate::builder::{Attend, Builder, Head, Norms};
use crate::config::{Config, most};
use crate::decoder::{SelfAttention, Shape, Usual, gated, window};
use crate::module::Module;
use crate::rope::{Rope, RopeKeys};

pub const TOKENS: &[(&str, u32)] = &[("bos_token_id", 1), ("eos_token_id", 2)];

pub const FAMILY: Family =
    Family::causal(&["llama"], &["LlamaForCausalLM", "LLaMAForCausalLM"], TOKENS, |config, _| {
        Llama::read(config, USUAL)?.with_biases(config)?.with_mlp_biases(config)?.build(config)
    });

/// Sliding-window attention: a token sees only the latest tokens before it.
pub const MISTRAL: Family =
    Family::causal(&["mistral"], &["MistralForCausalLM"], TOKENS, |config, _| {
        Llama::read(config, USUAL_MISTRAL)?.with_window(window(config, Some(4096))?).build(config)
    });

/// Queries, keys and values have biases.
pub const QWEN2: Family = Family::causal(&["qwen2"], &["Qwen2ForCausalLM"], &[], |config, _| {
    Llama { has_input_biases: true, ..qwen(config, USUAL_QWEN)? }.build(config)
});

/// Each head of the queries and the keys is normalized.
pub const QWEN3: Family = Family::causal(&["qwen3"], &["Qwen3ForCausalLM"], &[], |config, _| {
    let llama = qwen(config, Usual { head_size: Some(128), ..USUAL_QWEN })?.with_biases(config)?;
    Llama { head_norm: Some(Extent::Shared), ..llama }.build(config)
});

pub const GRANITE: Family =
    Family::causal(&["granite"], &["GraniteForCausalLM"], TOKENS, |config, _| {
        granite(config)?.with_mlp_biases(config)?.build(config)
    });

pub const SMOLLM3: Family = Family::causal(
    &["smollm3"],
    &["SmolLM3ForCausalLM"],
    &[("pad_token_id", 128_004), ("bos_token_id", 128_000), ("eos_token_id", 128_001)],
    |config, _| smollm3(config)?.build(config),
);

pub const USUAL: Usual = Usual {
    tokens: 32_000,
    width: 4096,
    inner: 11_008,
    layers: 32,
    heads: 32,
    key_value: None,
    head_size: None,
    positions: 2048,
    is_tied: false,
};
pub const USUAL_MISTRAL: Usual =
    Usual { inner: 14_336, key_value: Some(8), positions: 131_072, ..USUAL };
pub const USUAL_QWEN: Usual =
    Usual { tokens: 151_936, inner: 22_016, key_value: Some(32), positions: 32_768, ..USUAL };

pub struct Llama {
    pub shape: Shape,
    pub activation: Activation,
    pub head_norm: Option<Extent>,
    epsilon: f64,
    rope: Rope,
    attend: Attend,
    /// For each layer.
    windows: Vec<Option<usize>>,
    rotates: Vec<bool>,
    has_input_biases: bool,
    has_output_bias: bool,
    has_mlp_biases: bool,
    embedding_gain: f64,
    logit_gain: f64,
}

/// One layer's MLP, which adds what it makes of `input` to `residual`.
pub struct Mlp {
    pub residual: Value,
    pub input: Value,
    pub block: Module,
    pub layer: usize,
}

fn qwen(config: &Config, usual: Usual) -> Result<Llama, Error> {
    let llama = Llama::read(config, usual)?;
    let window = window_if_used(config, Some(4096))?;
    let first =
        if window.is_some() { config.index("max_window_layers", 28, usize::MAX)? } else { 0 };
    Ok(Llama { windows: llama.shape.windows(config, window, |layer| layer >= first)?, ..llama })
}

pub fn window_if_used(config: &Config, usual: Option<usize>) -> Result<Option<usize>, Error> {
    config.pass_over("sliding_window");
    if config.flag("use_sliding_window", false)? { window(config, usual) } else { Ok(None) }
}

/// Granite has four constants. One multiplies every sublayer's result, and here it divides the
/// residual stream instead. Only a norm reads that, so only the epsilon has to follow.
pub fn granite(config: &Config) -> Result<Llama, Error> {
    let mut llama = Llama::read(config, USUAL)?.with_biases(config)?;
    let residual = config.number("residual_multiplier", 1.0)?;
    llama.embedding_gain = config.number("embedding_multiplier", 1.0)? / residual;
    llama.epsilon /= residual * residual;
    llama.attend.scale = config.number("attention_multiplier", 1.0)? as f32;
    llama.logit_gain = config.number("logits_scaling", 1.0)?.recip();
    Ok(llama)
}

/// Some layers have no rotation.
fn smollm3(config: &Config) -> Result<Llama, Error> {
    let usual = Usual {
        tokens: 128_256,
        width: 2048,
        layers: 36,
        heads: 16,
        key_value: Some(4),
        positions: 32_768,
        is_tied: true,
        ..USUAL
    };
    let llama =
        Llama::read_with(config, usual, 2e6, 1e-6)?.with_biases(config)?.with_mlp_biases(config)?;
    let layers = llama.shape.layers;
    let interval = config.size("no_rope_layer_interval", 4, most::LAYERS)?;
    let rotates: Vec<_> = match &config.numbers("no_rope_layers")?[..] {
        [] => (1..=layers).map(|layer| !layer.is_multiple_of(interval)).collect(),
        flags if flags.len() >= layers => flags.iter().map(|&flag| flag != 0.0).collect(),
        _ => return Err(config.refuse("no_rope_layers", "0 or 1 for every layer")),
    };
    let windows =
        llama.shape.windows(config, window_if_used(config, None)?, |layer| !rotates[layer])?;
    Ok(Llama { rotates, windows, ..llama })
}

impl Llama {
    pub fn read(config: &Config, usual: Usual) -> Result<Self, Error> {
        Self::read_with(config, usual, 10_000.0, 1e-6)
    }

    /// With other defaults for the rotation's base and the norms' epsilon.
    pub fn read_with(
        config: &Config,
        usual: Usual,
        base: f64,
        epsilon: f64,
    ) -> Result<Self, Error> {
        let shape = Shape::read(config, usual)?;
        Ok(Self {
            shape,
            activation: config.activation("hidden_act", Activation::Silu)?,
            head_norm: None,
            epsilon: config.number("rms_norm_eps", epsilon)?,
            rope: shape.rope(config, RopeKeys::with_base(base))?,
            attend: shape.attend(),
            windows: vec![None; shape.layers],
            rotates: vec![true; shape.layers],
            has_input_biases: false,
            has_output_bias: false,
            has_mlp_biases: false,
            embedding_gain: 1.0,
            logit_gain: 1.0,
        })
    }

    pub fn with_biases(self, config: &Config) -> Result<Self, Error> {
        let biased = config.flag("attention_bias", false)?;
        Ok(Self { has_input_biases: biased, has_output_bias: biased, ..self })
    }

    fn with_mlp_biases(self, config: &Config) -> Result<Self, Error> {
        Ok(Self { has_mlp_biases: config.flag("mlp_bias", false)?, ..self })
    }

    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { windows: vec![window; self.shape.layers], ..self }
    }

    fn build(&self, config: &Config) -> Described {
        self.build_with(config, |net, mlp| self.add_dense(net, &mlp))
    }

    pub fn add_dense(&self, net: &mut Builder, mlp: &Mlp) {
        let module = mlp.block.at("mlp").biased(self.has_mlp_biases);
        let h = gated(net, mlp.input, &module, self.shape.inner, self.activation);
        net.add(mlp.residual, h, module.at("down_proj"));
    }

    pub fn build_with(&self, config: &Config, add_mlp: impl Fn(&mut Builder, Mlp)) -> Described {
        let Self { shape, attend, head_norm, .. } = *self;
        // The classes that answer questions have the second name.
        let model = Module::base("model").or(&Module::top().at("transformer"));
        let mut net = Builder::new(Norms::Rms, self.epsilon);
        let (x, head) =
            shape.embed(&mut net, config, model.at("embed_tokens"), self.embedding_gain as f32);
        let rotation = net.rotation(&self.rope, Pairs::Halves);
        for layer in 0..shape.layers {
            let block = model.at("layers").at(layer);

            let rotation = self.rotates[layer].then_some(rotation);
            let attention =
                SelfAttention { attend, head_norm, rotation }.with_window(self.windows[layer]);
            let h = net.norm(x, block.at("input_layernorm"));
            let h =
                attention.run(&mut net, h, &block.at("self_attn").biased(self.has_input_biases));
            net.add(x, h, block.at("self_attn.o_proj").biased(self.has_output_bias));

            let input = net.norm(x, block.at("post_attention_layernorm"));
            add_mlp(&mut net, Mlp { residual: x, input, block, layer });
        }
        let norm = Some((model.at("norm"), self.logit_gain as f32));
        let head = Head { norm, matrix: head, bias: None, softcap: None };
        Ok((net.finish(x, head), Some(self.rope.positions)))
    }
}
