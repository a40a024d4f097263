//! Mixtral (Jiang et al., 2024), Qwen3-MoE and Granite MoE: a Llama with experts for its MLPs.

use ir::{Epilogue, Extent};

use super::llama::{self, Llama, Mlp, USUAL_MISTRAL, USUAL_QWEN};
use super::{Described, Family};
use crate::Error;
use crate::config::{Config, most};
use crate::decoder::{Usual, window};
use crate::mixture::Mixture;

pub const FAMILY: Family =
    Family::causal(&["mixtral"], &["MixtralForCausalLM"], llama::TOKENS, |config, _| {
        mixtral(config)
    });

pub const QWEN3: Family =
    Family::causal(&["qwen3_moe"], &["Qwen3MoeForCausalLM"], &[], |config, _| qwen3(config));

pub const GRANITE: Family =
    Family::causal(&["granitemoe"], &["GraniteMoeForCausalLM"], llama::TOKENS, |config, _| {
        granite(config)
    });

pub const QWEN_NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

fn mixtral(config: &Config) -> Described {
    let llama =
        Llama::read_with(config, USUAL_MISTRAL, 1e6, 1e-5)?.with_window(window(config, None)?);
    let mixture =
        Mixture::read(config, [8, 2], llama.shape.inner, Epilogue::Gate(llama.activation))?;
    llama.build_with(config, |net, Mlp { residual, input, block, .. }| {
        let module = block.at("block_sparse_moe").or(&block.at("mlp"));
        let weights = mixture.weights(config, &module.at("experts"), ["w1", "w3", "w2"]);
        mixture.add(net, residual, input, module.at("gate"), weights);
    })
}

fn qwen3(config: &Config) -> Described {
    let usual = Usual { width: 2048, inner: 6144, layers: 24, key_value: Some(4), ..USUAL_QWEN };
    let window = llama::window_if_used(config, Some(4096))?;
    let mut llama = Llama::read(config, usual)?.with_biases(config)?.with_window(window);
    llama.head_norm = Some(Extent::Shared);
    let inner = config.size("moe_intermediate_size", 768, most::WIDTH)?;
    let mut mixture = Mixture::read(config, [128, 8], inner, Epilogue::Gate(llama.activation))?;
    mixture.renormalizes = config.flag("norm_topk_prob", false)?;
    let has_experts = sparse_layers(config)?;
    llama.build_with(config, |net, mlp| {
        if !has_experts(mlp.layer) {
            return llama.add_dense(net, &mlp);
        }
        let weights = mixture.weights(config, &mlp.block.at("mlp.experts"), QWEN_NAMES);
        mixture.add(net, mlp.residual, mlp.input, mlp.block.at("mlp.gate"), weights);
    })
}

/// Which of Qwen's layers have experts.
pub fn sparse_layers(config: &Config) -> Result<impl Fn(usize) -> bool + use<>, Error> {
    let step = config.size("decoder_sparse_step", 1, most::LAYERS)?;
    let dense = config.numbers("mlp_only_layers")?;
    Ok(move |layer: usize| (layer + 1).is_multiple_of(step) && !dense.contains(&(layer as f64)))
}

fn granite(config: &Config) -> Described {
    let llama = llama::granite(config)?;
    let mixture =
        Mixture::read(config, [8, 2], llama.shape.inner, Epilogue::Gate(llama.activation))?;
    llama.build_with(config, |net, Mlp { residual, input, block, .. }| {
        // Each has the name that it is saved under, or the one that transformers 5 holds it under.
        let module = block.at("block_sparse_moe");
        let either = |saved, held| module.at(saved).or(&module.at(held));
        let gate_up = either("input_linear", "experts.gate_up_proj");
        let weights = mixture.stacked(gate_up, either("output_linear", "experts.down_proj"));
        mixture.add(net, residual, input, either("router.layer", "router"), weights);
    })
}
