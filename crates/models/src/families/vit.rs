//! ViT (Dosovitskiy et al., 2021): an encoder with a norm before each sublayer, over the patches of an
//! image and a class token. DINOv2 (Oquab et al., 2024) scales each sublayer's result, and resamples
//! its positions to the image's size.

use ir::{Activation, Epilogue, Formula, Mean, Memory, Op, Piece, Value, Vector};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Norms};
use crate::config::{Config, most};
use crate::module::Module;
use crate::vision::Patches;
use crate::{Error, Purpose};

pub const FAMILY: Family = Family {
    name: "vit",
    model_types: &["vit"],
    architectures: &[],
    token_defaults: &[],
    other_purposes: &[Purpose::ImageFeatures, Purpose::Images],
    media: Some(|config| Ok(Patches::read(config, 16, true)?.media())),
    describe: vit,
};

pub const DINOV2: Family = Family {
    name: "dinov2",
    model_types: &["dinov2"],
    media: Some(|config| Ok(resized(config)?.media())),
    describe: dinov2,
    ..FAMILY
};

/// What the two have alike.
struct Encoder {
    model: Module,
    width: usize,
    layers: usize,
    attend: Attend,
    has_input_biases: bool,
    activation: Activation,
}

impl Encoder {
    fn read(config: &Config, name: &str) -> Result<Self, Error> {
        let width = config.size("hidden_size", 768, most::WIDTH)?;
        let heads = config.heads("num_attention_heads", 12, width)?;
        config.require("head_dim", heads.size)?;
        Ok(Self {
            model: Module::base(name).biased(true),
            width,
            layers: config.size("num_hidden_layers", 12, most::LAYERS)?,
            attend: Attend::scaled(heads, Memory::Source),
            has_input_biases: config.flag("qkv_bias", true)?,
            activation: config.activation("hidden_act", Activation::Gelu)?,
        })
    }

    /// The table of positions is for the patches of `trained`.
    fn embed(&self, net: &mut Builder, patches: Patches, trained: Patches) -> Value {
        let Self { model, width, .. } = self;
        let embeddings = model.at("embeddings");
        let table = embeddings.tensor("position_embeddings", &[1, trained.rows(), *width]);
        let is_same = patches.grid() == trained.grid();
        let formula = if is_same { Formula::Reshaped } else { Formula::Resampled(patches.grid()) };
        let positions = Piece::derived(table, [patches.rows(), *width], formula);
        let class = Some(embeddings.tensor("cls_token", &[1, 1, *width]));
        patches.embed(net, &embeddings.at("patch_embeddings.projection"), class, positions)
    }

    fn attend(&self, net: &mut Builder, input: Value, block: &Module) -> Value {
        let module = block.at("attention.attention").biased(self.has_input_biases);
        let fused = net.linear(input, &self.attend.projections(&module, ["query", "key", "value"]));
        net.self_attention(fused, self.attend)
    }
}

fn vit(config: &Config, purpose: Purpose) -> Described {
    let encoder = Encoder::read(config, "vit")?;
    let patches = Patches::read(config, 16, true)?;
    let inner = config.size("intermediate_size", 3072, most::WIDTH)?;

    let mut net = Builder::new(Norms::Layer, config.number("layer_norm_eps", 1e-12)?);
    let x = encoder.embed(&mut net, patches, patches);
    for layer in 0..encoder.layers {
        let block = encoder.model.at("encoder.layer").at(layer);
        let ends = ["layernorm_before", "attention.output.dense"].map(|name| block.at(name));
        net.sublayer(x, true, ends, |net, h| encoder.attend(net, h, &block));
        net.sublayer(
            x,
            true,
            ["layernorm_after", "output.dense"].map(|it| block.at(it)),
            |net, h| {
                net.activate(
                    h,
                    &[block.at("intermediate.dense").outputs(inner)],
                    encoder.activation,
                )
            },
        );
    }
    let labels = (purpose == Purpose::Images).then(|| config.labels(2)).transpose()?;
    let program = net.finish_with(x, |net, x| {
        let x = net.norm(x, encoder.model.at("layernorm"));
        let classifier = Module::top().biased(true).at("classifier");
        labels.map_or(x, |labels| net.scores(x, &[classifier.outputs(labels)]))
    });
    Ok((program, Some(patches.rows())))
}

/// DINOv2 takes images of whatever size its processor makes.
fn resized(config: &Config) -> Result<Patches, Error> {
    let trained = Patches::read(config, 14, true)?;
    let patches = Patches { size: config.image_size().unwrap_or(trained.size), ..trained };
    let [height, width] = trained.grid();
    if height != width && patches.grid() != trained.grid() {
        return Err(config.lacking("image_size", "square, for images of another size"));
    }
    patches.checked(config)
}

fn dinov2(config: &Config, purpose: Purpose) -> Described {
    let encoder = Encoder::read(config, "dinov2")?;
    let width = encoder.width;
    let patches = resized(config)?;
    let is_gated = config.flag("use_swiglu_ffn", false)?;
    let inner = (width as f64 * config.number("mlp_ratio", 4.0)?) as usize;
    if !(2..=most::WIDTH).contains(&inner) {
        return Err(
            config.refuse("mlp_ratio", format!("such that an MLP is 2 to {} wide", most::WIDTH))
        );
    }

    let mut net = Builder::new(Norms::Layer, config.number("layer_norm_eps", 1e-6)?);
    let x = encoder.embed(&mut net, patches, Patches::read(config, 14, true)?);
    for layer in 0..encoder.layers {
        let block = encoder.model.at("encoder.layer").at(layer);

        let h = net.norm(x, block.at("norm1"));
        let h = encoder.attend(&mut net, h, &block);
        add_scaled(
            &mut net,
            x,
            h,
            ["attention.output.dense", "layer_scale1"].map(|it| block.at(it)),
        );

        let h = net.norm(x, block.at("norm2"));
        let (h, down) = if is_gated {
            let gate_up =
                block.at("mlp.weights_in").interleaved(1, [(inner * 2 / 3).next_multiple_of(8); 2]);
            (net.gate(h, gate_up, Activation::Silu), "mlp.weights_out")
        } else {
            (net.activate(h, &[block.at("mlp.fc1").outputs(inner)], encoder.activation), "mlp.fc2")
        };
        add_scaled(&mut net, x, h, [down, "layer_scale2"].map(|it| block.at(it)));
    }
    let mut x = net.norm(x, encoder.model.at("layernorm"));
    if purpose == Purpose::Images {
        x = classify(&mut net, x, config.labels(2)?);
    }
    Ok((net.finish_with(x, |_, x| x), Some(patches.rows())))
}

/// LayerScale is folded into the projection before it.
fn add_scaled(net: &mut Builder, residual: Value, input: Value, [down, scale]: [Module; 2]) {
    let [width, inputs] = [residual, input].map(|value| net.width(value));
    let scaled = |name, shape: &[usize], columns| {
        let formula = Formula::Scaled(scale.tensor("lambda1", &[width]));
        vec![Piece::derived(down.tensor(name, shape), [width, columns], formula)]
    };
    let bias = Vector::Rows(scaled("bias", &[width], 1));
    net.add_product(residual, input, scaled("weight", &[width, inputs], inputs), Some(bias));
}

/// One half of the classifier reads the class token, and the other the mean of the patches.
fn classify(net: &mut Builder, x: Value, labels: usize) -> Value {
    let width = net.width(x);
    let classifier = Module::top().at("classifier");
    let whole = Piece::derived(
        classifier.tensor("weight", &[labels, 2 * width]),
        [labels, 2 * width],
        Formula::Reshaped,
    );
    let half = |first| vec![Piece { inputs: first..first + width, ..whole.clone() }];
    let mean = net.value(width);
    net.push(Op::Mean(Mean { input: x, skipped: 1, output: mean }));
    let logits = net.product(x, half(0), Some(classifier.bias(labels)), Epilogue::None, None);
    net.keep_last_unquantized();
    net.product(mean, half(width), None, Epilogue::Add, Some(logits));
    net.keep_last_unquantized();
    logits
}
