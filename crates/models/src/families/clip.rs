//! CLIP (Radford et al., 2021) and SigLIP (Zhai et al., 2023): a tower for texts and a ViT for images,
//! whose embeddings can be compared. CLIP's texts are causal, and its images have a class token.
//! SigLIP pools an image by attention.

use ir::{Activation, Formula, Index, Mean, Memory, Op, Piece, Value};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Norms};
use crate::config::{Config, most};
use crate::module::Module;
use crate::vision::Patches;
use crate::{Error, Purpose};

pub const FAMILY: Family = Family {
    name: "clip",
    model_types: &["clip"],
    architectures: &[],
    token_defaults: &[],
    other_purposes: &[Purpose::Contrastive, Purpose::Images],
    media: Some(|config| Ok(Patches::read(&vision_config(config)?, 32, true)?.media())),
    describe: |config, purpose| describe(config, purpose, true),
};

pub const SIGLIP: Family = Family {
    name: "siglip",
    model_types: &["siglip"],
    media: Some(|config| Ok(Patches::read(&vision_config(config)?, 16, false)?.media())),
    describe: |config, purpose| describe(config, purpose, false),
    ..FAMILY
};

/// The first checkpoints have a second object for each tower, which wins.
fn vision_config<'a>(config: &Config<'a>) -> Result<Config<'a>, Error> {
    config.first_object(["vision_config_dict", "vision_config"])
}

struct Tower {
    module: Module,
    width: usize,
    inner: usize,
    layers: usize,
    attend: Attend,
    activation: Activation,
    epsilon: f64,
}

impl Tower {
    fn read(config: &Config, name: &str, is_clip: bool, memory: Memory) -> Result<Self, Error> {
        let width = if memory == Memory::Own { 512 } else { 768 };
        let (activation, epsilon) =
            if is_clip { (Activation::QuickGelu, 1e-5) } else { (Activation::GeluTanh, 1e-6) };
        let (inner, heads) = (4 * width, width / 64);
        let width = config.size("hidden_size", width, most::WIDTH)?;
        Ok(Self {
            module: Module::top().biased(true).at(name),
            width,
            inner: config.size("intermediate_size", inner, most::WIDTH)?,
            layers: config.size("num_hidden_layers", 12, most::LAYERS)?,
            attend: Attend::scaled(config.heads("num_attention_heads", heads, width)?, memory),
            activation: config.activation("hidden_act", activation)?,
            epsilon: config.number("layer_norm_eps", epsilon)?,
        })
    }

    fn run(&self, net: &mut Builder, x: Value) {
        for layer in 0..self.layers {
            let block = self.module.at("encoder.layers").at(layer);
            let module = block.at("self_attn");
            net.sublayer(x, true, [block.at("layer_norm1"), module.at("out_proj")], |net, h| {
                let h = net
                    .linear(h, &self.attend.projections(&module, ["q_proj", "k_proj", "v_proj"]));
                net.self_attention(h, self.attend)
            });
            self.add_mlp(net, x, &block, "layer_norm2");
        }
    }

    fn add_mlp(&self, net: &mut Builder, x: Value, block: &Module, norm: &str) {
        net.sublayer(x, true, [norm, "mlp.fc2"].map(|name| block.at(name)), |net, h| {
            net.activate(h, &[block.at("mlp.fc1").outputs(self.inner)], self.activation)
        });
    }

    /// The tower for images, up to its last norm.
    fn see(&self, net: &mut Builder, patches: Patches) -> Value {
        net.set_epsilon(self.epsilon);
        let embeddings = self.module.at("embeddings");
        let shape = [patches.rows(), self.width];
        let table = embeddings.at("position_embedding").tensor("weight", &shape);
        let class = patches.has_class.then(|| embeddings.tensor("class_embedding", &[self.width]));
        let convolution = embeddings.at("patch_embedding").biased(!patches.has_class);
        let positions = Piece::derived(table, shape, Formula::Reshaped);
        let mut x = patches.embed(net, &convolution, class, positions);
        if patches.has_class {
            x = net.norm(x, self.module.at("pre_layrnorm"));
        }
        self.run(net, x);
        x
    }

    /// SigLIP's pooling: a learned query attends to the patches. Every row gets the same result.
    fn pool(&self, net: &mut Builder, x: Value, output: Value) {
        let head = self.module.at("head");
        let probe = head.tensor("probe", &[1, 1, self.width]);
        let probe = Piece::derived(probe, [1, self.width], Formula::Reshaped);
        let [query, key, value] =
            head.at("attention").prefixed("in_proj_").interleaved(1, [self.width; 3]);
        let probe = net.look_up(vec![probe; 2], Index::Segment, None);
        let query = net.linear(probe, &[query]);
        let pairs = net.linear(x, &[key, value]);
        net.store(pairs, self.attend, 0);
        let h = net.attention(query, self.attend, 0);
        net.replace(output, h, head.at("attention.out_proj"), true);
        self.add_mlp(net, output, &head, "layernorm");
    }
}

fn describe(config: &Config, purpose: Purpose, is_clip: bool) -> Described {
    let of_images = vision_config(config)?;
    let vision = Tower::read(&of_images, "vision_model", is_clip, Memory::Source)?;
    let patches = Patches::read(&of_images, if is_clip { 32 } else { 16 }, is_clip)?;
    let last_norm = vision.module.at("post_layernorm");
    let of_texts = config.first_object(["text_config_dict", "text_config"])?;
    let projection = config.size("projection_dim", 512, most::WIDTH)?;
    let top = Module::top();
    let mut net = Builder::new(Norms::Layer, vision.epsilon);

    if purpose == Purpose::Images {
        let x = vision.see(&mut net, patches);
        let input = if is_clip { x } else { net.norm(x, last_norm) };
        let output = net.value(vision.width);
        net.push(Op::Mean(Mean { input, skipped: is_clip.into(), output }));
        let classifier = top.biased(true).at("classifier").outputs(config.labels(2)?);
        let program = net.finish_with(output, |net, x| net.scores(x, &[classifier]));
        return Ok((program, Some(patches.rows())));
    }

    let memory = if is_clip { Memory::Own } else { Memory::Source };
    let text = Tower::read(&of_texts, "text_model", is_clip, memory)?;
    let (tokens, positions) = if is_clip { (49_408, 77) } else { (32_000, 64) };
    let tokens = of_texts.size("vocab_size", tokens, most::VOCABULARY)?;
    let positions = of_texts.size("max_position_embeddings", positions, most::MEDIA_ROWS)?;
    if !is_clip {
        of_images.require("vision_use_head", true)?;
        if of_texts.size("projection_size", text.width, most::WIDTH)? != vision.width {
            let expected = format!("{}, the width of the tower for images", vision.width);
            return Err(of_texts.refuse("projection_size", expected));
        }
    }

    let output = net.value(if is_clip { projection } else { vision.width });
    net.set_epsilon(text.epsilon);
    let words = net.table(text.module.at("embeddings.token_embedding"), tokens, text.width);
    let x = net.embed(words, 1.0);
    net.add_positions(x, text.module.at("embeddings.position_embedding"), positions, 0);
    text.run(&mut net, x);
    let x = net.norm(x, text.module.at("final_layer_norm"));
    let head = if is_clip { top.at("text_projection") } else { text.module.at("head") };
    net.replace(output, x, head, false);

    let x = vision.see(&mut net, patches);
    let x = net.norm(x, last_norm);
    match is_clip {
        true => net.replace(output, x, top.at("visual_projection"), false),
        false => vision.pool(&mut net, x, output),
    }
    Ok((net.finish_with(output, |_, x| x), Some(positions)))
}
