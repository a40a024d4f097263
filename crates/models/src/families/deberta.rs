//! DeBERTa-v2 and v3 (He et al., 2021): BERT with disentangled attention, where queries and keys are
//! each also multiplied by a vector for their distance. v2 has a convolution beside its first layer.

use ir::{
    Activation, Bias, Epilogue, Formula, Heads, LayerNorm, Memory, PAGE_TOKENS, Piece, Tensor,
    Value, Vector,
};

use super::{Described, Family, bert};
use crate::builder::{Attend, Builder, Norms};
use crate::config::{ACTIVATIONS, Config, most};
use crate::heads::{EncoderHeads, output_bias};
use crate::module::Module;
use crate::tying::Vocabulary;
use crate::{Error, Purpose};

pub const FAMILY: Family =
    Family { name: "deberta-v2", model_types: &["deberta-v2"], describe, ..bert::FAMILY };

const MOST_TAPS: usize = 15;

/// The embeddings of distances, which all layers share.
struct Distances {
    table: Tensor,
    norm: Option<LayerNorm>,
    /// The entry for each distance of a key from its query, from `-reach` to `reach`.
    entries: Vec<usize>,
    /// The projections that make keys of them, and queries.
    projections: [&'static str; 2],
}

fn describe(config: &Config, purpose: Purpose) -> Described {
    let tokens = config.size("vocab_size", 128_100, most::VOCABULARY)?;
    let width = config.size("hidden_size", 1536, most::WIDTH)?;
    let narrow = config.size("embedding_size", width, most::WIDTH)?;
    let inner = config.size("intermediate_size", 6144, most::WIDTH)?;
    let layers = config.size("num_hidden_layers", 24, most::LAYERS)?;
    let heads = config.heads("num_attention_heads", 24, width)?;
    config.require("attention_head_size", heads.size)?;
    config.require("pooler_hidden_size", width)?;
    let activation = config.activation("hidden_act", Activation::Gelu)?;
    let positions = config.size("max_position_embeddings", 512, most::DISTANCE)?;
    let epsilon = config.number("layer_norm_eps", 1e-7)?;

    let model = Module::base("deberta").biased(true);
    let embeddings = model.at("embeddings");
    let words = embeddings.at("word_embeddings");
    let task_heads = task_heads(config, activation, &words)?;
    let kinds = attention_kinds(config)?;
    let distances = Distances::read(config, &model, [positions, width], epsilon, kinds)?;
    let mut attend = Attend::scaled(heads, Memory::Source);
    attend.scale /= (1.0 + kinds as f32).sqrt();

    let mut net = Builder::new(Norms::Layer, epsilon);
    let tied = config.flag("tie_word_embeddings", true)?;
    let vocabulary = Vocabulary::new(config, [tokens, narrow], tied, words, &task_heads.output);
    let words = vocabulary.embeddings(&mut net);
    let mut x = net.embed(words, 1.0);
    if config.flag("position_biased_input", true)? {
        net.add_positions(x, embeddings.at("position_embeddings"), positions, 0);
    }
    if let types @ 1.. = config.index("type_vocab_size", 0, most::VOCABULARY)? {
        net.add_segments(x, embeddings.at("token_type_embeddings"), types);
    }
    if narrow != width {
        x = net.linear(x, &[embeddings.at("embed_proj").biased(false).outputs(width)]);
    }
    x = net.norm(x, embeddings.at("LayerNorm"));
    let mut convolved = convolve(&mut net, config, x, &model.at("encoder.conv.conv"))?;
    for layer in 0..layers {
        let block = model.at("encoder.layer").at(layer);
        let module = block.at("attention.self");
        if let Some(distances) = &distances {
            attend.bias = distances.bias(&mut net, &module, heads);
        }
        let ends = ["attention.output.LayerNorm", "attention.output.dense"].map(|it| block.at(it));
        x = net.sublayer(x, false, ends, |net, h| {
            let h = net
                .linear(h, &attend.projections(&module, ["query_proj", "key_proj", "value_proj"]));
            net.self_attention(h, attend)
        });
        let ends = ["output.LayerNorm", "output.dense"].map(|it| block.at(it));
        x = net.sublayer(x, false, ends, |net, h| {
            net.activate(h, &[block.at("intermediate.dense").outputs(inner)], activation)
        });
        if let Some(convolved) = convolved.take() {
            net.add_value(x, convolved);
            x = net.norm(x, model.at("encoder.conv.LayerNorm"));
        }
    }
    Ok((task_heads.finish(net, x, config, purpose, &vocabulary)?, Some(positions)))
}

fn task_heads(
    config: &Config,
    activation: Activation,
    words: &Module,
) -> Result<EncoderHeads, Error> {
    let top = Module::top().biased(true);
    let pool = (top.at("pooler.dense"), config.activation("pooler_hidden_act", Activation::Gelu)?);
    let (head, transform, output) = match config.flag("legacy", true)? {
        true => ["cls.predictions", "cls.predictions.transform", "cls.predictions.decoder"]
            .map(|it| top.at(it))
            .into(),
        false => {
            (top.at("lm_predictions.lm_head"), top.at("lm_predictions.lm_head"), words.clone())
        }
    };
    Ok(EncoderHeads {
        pool,
        labels: top.at("classifier"),
        transform: (transform.at("dense"), activation),
        norm: transform.at("LayerNorm"),
        output_bias: output_bias(config, &output, head),
        output,
    })
}

/// How many products with a distance `pos_att_type` asks for: none, or both.
fn attention_kinds(config: &Config) -> Result<usize, Error> {
    const KEY: &str = "pos_att_type";
    let kinds = match config.value(KEY).and_then(|it| it.as_str()) {
        Some(joined) => joined.split('|').map(str::trim).collect(),
        None => config.texts(KEY)?,
    };
    match ["c2p", "p2c"].map(|kind| kinds.iter().any(|it| it.eq_ignore_ascii_case(kind))) {
        [true, true] => Ok(2),
        [false, false] => Ok(0),
        _ => Err(config.lacking(KEY, "both c2p and p2c, or neither")),
    }
}

fn convolve(
    net: &mut Builder,
    config: &Config,
    x: Value,
    module: &Module,
) -> Result<Option<Value>, Error> {
    const KEY: &str = "conv_kernel_size";
    let among = [ACTIVATIONS, &[("tanh", Activation::Tanh)]].concat();
    let activation = config.choice("conv_act", &among)?.unwrap_or(Activation::Tanh);
    config.require("conv_groups", 1)?;
    let taps = config.index(KEY, 0, MOST_TAPS + 1)?;
    if taps == 0 {
        return Ok(None);
    } else if taps.is_multiple_of(2) {
        return Err(config.refuse(KEY, "odd"));
    }
    let width = net.width(x);
    let window = net.unfold(x, taps / 2 * width, taps * width);
    let weight = module.tensor("weight", &[width, width, taps]);
    let pieces = vec![Piece::derived(weight, [width, taps * width], Formula::Taps { shift: 0 })];
    let bias = Some(module.bias(width));
    Ok(Some(net.product(window, pieces, bias, Epilogue::Activate(activation), None)))
}

impl Distances {
    fn read(
        config: &Config,
        model: &Module,
        [positions, width]: [usize; 2],
        epsilon: f64,
        kinds: usize,
    ) -> Result<Option<Self>, Error> {
        // Any number below one stands for the default.
        let positive = |key| match config.value(key).and_then(|it| it.as_i64()) {
            Some(..1) => Ok(None),
            _ => config.has(key).then(|| config.size(key, 1, most::DISTANCE)).transpose(),
        };
        let farthest = positive("max_relative_positions")?.unwrap_or(positions);
        let buckets = positive("position_buckets")?;
        let norms = config.text("norm_rel_ebd")?.unwrap_or_default().to_lowercase();
        let is_shared = config.flag("share_att_key", false)?;
        if !config.flag("relative_attention", false)? || kinds == 0 {
            return Ok(None);
        } else if buckets.is_some_and(|buckets| !(2..2 * farthest - 2).contains(&buckets)) {
            return Err(
                config.refuse("position_buckets", format!("from 2 to twice {farthest}, less 3"))
            );
        }
        let span = buckets.unwrap_or(farthest) as isize;
        let reach = positions.next_multiple_of(PAGE_TOKENS) as isize;
        let entry = |distance: isize| {
            let bucket = buckets.map_or(distance, |count| bucket(distance, count, farthest));
            (span - bucket).clamp(0, 2 * span - 1) as usize
        };
        let norm = model.at("encoder.LayerNorm");
        let [scale, shift] = ["weight", "bias"].map(|name| norm.tensor(name, &[width]));
        let is_normed = norms.split('|').any(|it| it.trim() == "layer_norm");
        Ok(Some(Self {
            table: model.at("encoder.rel_embeddings").tensor("weight", &[2 * span as usize, width]),
            norm: is_normed.then_some(LayerNorm { scale, shift, epsilon: epsilon as f32 }),
            entries: (-reach..=reach).map(entry).collect(),
            projections: match is_shared {
                true => ["key_proj", "query_proj"],
                false => ["pos_key_proj", "pos_query_proj"],
            },
        }))
    }

    fn bias(&self, net: &mut Builder, attention: &Module, heads: Heads) -> Bias {
        let Self { table, norm, entries, projections } = self;
        let width = heads.query * heads.size;
        let project = |name| {
            let layer = attention.at(name);
            let formula = Formula::Projected {
                bias: layer.tensor("bias", &[width]),
                table: table.clone(),
                norm: norm.clone(),
                entries: entries.clone(),
            };
            Piece::derived(layer.tensor("weight", &[width, width]), [width, entries.len()], formula)
        };
        let table = net.vector(Vector::Rows(projections.map(project).into()));
        Bias::Disentangled { table, reach: entries.len() / 2 }
    }
}

/// Near distances have a bucket each, and far ones share ever wider ones. It is rounded where
/// PyTorch rounds it.
fn bucket(distance: isize, count: usize, farthest: usize) -> isize {
    let half = (count / 2) as f32;
    if distance.abs() as f32 <= half {
        return distance;
    }
    let log = |ratio: f32| f64::from(ratio).ln() as f32;
    let share =
        log(distance.abs() as f32 / half) / log(((farthest - 1) as f64 / f64::from(half)) as f32);
    distance.signum() * ((share * (half - 1.0)).ceil() + half) as isize
}
