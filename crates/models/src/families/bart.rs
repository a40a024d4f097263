//! BART (Lewis et al., 2019): the original Transformer, with a layer norm after each sublayer,
//! and learned positions.

use ir::{Activation, Heads, MatrixId, Memory, NormKind, Value, Vector};

use super::{Described, Family};
use crate::builder::{Attend, Builder, Head};
use crate::config::{Config, most};
use crate::module::Module;

pub const FAMILY: Family = Family {
    name: "bart",
    model_types: &["bart"],
    architectures: &["BartForConditionalGeneration", "BartModel"],
    token_defaults: &[
        ("bos_token_id", 0),
        ("pad_token_id", 1),
        ("eos_token_id", 2),
        ("decoder_start_token_id", 2),
        ("forced_eos_token_id", 2),
    ],
    describe,
};

const PROJECTIONS: [&str; 3] = ["q_proj", "k_proj", "v_proj"];
/// Entries that a table of positions starts with and never uses.
const POSITION_OFFSET: usize = 2;

/// The encoder or the decoder.
struct Stack {
    module: Module,
    layers: usize,
    heads: Heads,
    inner: usize,
    activation: Activation,
    positions: usize,
    embedding_scale: f32,
}

fn describe(config: &Config) -> Described {
    let tokens = config.size("vocab_size", 50_265, most::VOCABULARY)?;
    let width = config.size(["hidden_size", "d_model"], 1024, most::WIDTH)?;
    let scaled = config.flag("scale_embedding", false)?;
    let tied = config.flag("tie_word_embeddings", true)?;
    let model = Module::base("model").biased(true);
    let encoder = Stack {
        module: model.at("encoder"),
        layers: config.size("encoder_layers", 12, most::LAYERS)?,
        heads: config.heads(["num_attention_heads", "encoder_attention_heads"], 16, width)?,
        inner: config.size("encoder_ffn_dim", 4096, most::WIDTH)?,
        activation: config.activation("activation_function", Activation::Gelu)?,
        positions: config.size("max_position_embeddings", 1024, most::POSITIONS)?,
        embedding_scale: if scaled { (width as f32).sqrt() } else { 1.0 },
    };
    let decoder = Stack {
        module: model.at("decoder"),
        layers: config.size("decoder_layers", 12, most::LAYERS)?,
        heads: config.heads("decoder_attention_heads", 16, width)?,
        inner: config.size("decoder_ffn_dim", 4096, most::WIDTH)?,
        ..encoder
    };
    let cross = Attend::scaled(decoder.heads, Memory::Source);

    let mut net = Builder::new(NormKind::Layer, 1e-5);
    let shared = model.at("shared");
    let [source, target] = [&encoder, &decoder].map(|stack| stack.module.at("embed_tokens"));
    let (source, (target, matrix)) = if tied {
        let tables = net.vocabulary(shared.or(&source).or(&target), [tokens, width], true);
        (tables.0, tables)
    } else {
        let source = net.table(source.or(&shared), tokens, width);
        (source, net.vocabulary(target.or(&shared), [tokens, width], false))
    };

    let mut x = encoder.embed(&mut net, source);
    for layer in 0..encoder.layers {
        x = encoder.self_attention(&mut net, x, Memory::Source, layer);
        x = encoder.feed_forward(&mut net, x, layer);
    }
    for layer in 0..decoder.layers {
        let attention = decoder.block(layer).at("encoder_attn");
        let h = net.linear(x, &cross.projections(&attention, PROJECTIONS)[1..]);
        net.store(h, 0, cross, layer);
    }
    net.end_encoder(x);

    let mut x = decoder.embed(&mut net, target);
    for layer in 0..decoder.layers {
        x = decoder.self_attention(&mut net, x, Memory::Own, layer);
        x = decoder.cross_attention(&mut net, x, cross, layer);
        x = decoder.feed_forward(&mut net, x, layer);
    }
    let bias = Some(Vector::Optional(Module::top().tensor("final_logits_bias", &[1, tokens])));
    Ok((net.finish(x, Head { norm: None, matrix, bias }), Some(encoder.positions)))
}

impl Stack {
    fn block(&self, layer: usize) -> Module {
        self.module.at("layers").at(layer)
    }

    fn embed(&self, net: &mut Builder, table: MatrixId) -> Value {
        let x = net.embed(table, self.embedding_scale);
        net.add_positions(x, self.module.at("embed_positions"), self.positions, POSITION_OFFSET);
        net.norm(x, self.module.at("layernorm_embedding"))
    }

    fn self_attention(&self, net: &mut Builder, x: Value, memory: Memory, layer: usize) -> Value {
        let (block, attend) = (self.block(layer), Attend::scaled(self.heads, memory));
        let h = net.linear(x, &attend.projections(&block.at("self_attn"), PROJECTIONS));
        let h = net.self_attention(h, attend, layer);
        net.add(x, h, block.at("self_attn.out_proj"));
        net.norm(x, block.at("self_attn_layer_norm"))
    }

    fn cross_attention(&self, net: &mut Builder, x: Value, attend: Attend, layer: usize) -> Value {
        let block = self.block(layer);
        let h = net.linear(x, &attend.projections(&block.at("encoder_attn"), PROJECTIONS)[..1]);
        let h = net.attention(h, attend, layer);
        net.add(x, h, block.at("encoder_attn.out_proj"));
        net.norm(x, block.at("encoder_attn_layer_norm"))
    }

    fn feed_forward(&self, net: &mut Builder, x: Value, layer: usize) -> Value {
        let block = self.block(layer);
        let h = net.activate(x, block.at("fc1").outputs(self.inner), self.activation);
        net.add(x, h, block.at("fc2"));
        net.norm(x, block.at("final_layer_norm"))
    }
}
