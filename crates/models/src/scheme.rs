//! How a checkpoint that is already quantized was saved: its `quantization_config`.

use std::collections::BTreeSet;

use ir::{Code, Format, GROUP, Origin, Program, Quantization, Quantized, Table, Tensor};
use regex::RegexSet;
use serde_json::Value;

use crate::config::{Config, most, names};
use crate::{Error, Saved};

#[derive(Clone, Debug, PartialEq)]
pub struct Scheme {
    pub method: Method,
    /// The outputs and the inputs that share a scale, where the configuration says.
    pub block: [Option<usize>; 2],
    /// What becomes of each matrix that is quantized.
    pub matrices: Quantized,
    /// The parts that a layer may lack under other settings, and must have under these.
    pub required: Vec<&'static str>,
    /// The layers that were left plain, and if not all others were quantized, those that were. See
    /// [`matcher`].
    skipped: Vec<String>,
    targets: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Gptq(Zeros),
    Awq,
    /// compressed-tensors, and FP8 in blocks.
    Scaled,
    Bitsandbytes,
    Mxfp4,
}

/// How GPTQ's zero points are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zeros {
    /// Version 2.
    Exact,
    /// Version 1, where 0 wraps round.
    LessOne,
    /// Version 1 as GPTQModel writes it, where 0 borrows from the next in its word.
    Borrowing,
}

/// What a quantized layer has beside its weights, or in their place.
const PARTS: &str = "
    qweight qzeros scales g_idx weight_packed weight_scale weight_scale_inv weight_zero_point weight_g_idx
    weight_shape SCB weight_format weight.absmax weight.quant_map weight.nested_absmax
    weight.nested_quant_map weight.quant_state.bitsandbytes__nf4 weight.quant_state.bitsandbytes__fp4";
/// These say how the library rounds inputs or the cache, which the engine does not.
const IDLE_PARTS: &str =
    "input_scale input_zero_point output_scale activation_scale k_scale v_scale";

type Read = fn(&Config) -> Result<Scheme, Error>;

impl Scheme {
    pub(crate) fn read(config: &Config) -> Result<Option<Self>, Error> {
        let Some(config) = config.object("quantization_config")? else { return Ok(None) };
        let methods: [(_, Read); 6] = [
            ("gptq", gptq),
            ("awq", awq),
            ("compressed-tensors", compressed_tensors),
            ("fp8", fp8),
            ("bitsandbytes", bitsandbytes),
            ("mxfp4", mxfp4),
        ];
        // bitsandbytes' first checkpoints name no method.
        let is_unnamed =
            !config.has("quant_method") && config.has(["load_in_8bit", "load_in_4bit"]);
        let read: Read = if is_unnamed {
            bitsandbytes
        } else {
            let method = config.choice("quant_method", &methods)?;
            method.ok_or_else(|| config.lacking("quant_method", names(&methods)))?
        };
        let lists = ["modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules"];
        let mut scheme = read(&config)?;
        scheme.skipped.extend(config.texts(lists)?.into_iter().map(String::from));
        Ok(Some(scheme))
    }

    fn new(method: Method, group: Option<usize>, format: Option<Format>) -> Self {
        let matrices = Quantized { format, is_reordered: false };
        let block = [Some(1), group];
        Self { method, block, matrices, required: Vec::new(), skipped: Vec::new(), targets: None }
    }

    /// The name of the layer whose weights are `tensor`, with what comes before the name of a part, if
    /// the checkpoint has that layer quantized.
    pub fn layer(&self, tensor: &Tensor, has: impl Fn(&str) -> bool) -> Option<String> {
        let marks: &[_] = match self.method {
            Method::Gptq(_) | Method::Awq => &["qweight"],
            Method::Scaled => &["weight_scale", "weight_scale_inv"],
            Method::Bitsandbytes => &["SCB", "weight.absmax"],
            Method::Mxfp4 => &["blocks"],
        };
        let layer =
            |name: &String| name.strip_suffix("weight").map_or(format!("{name}_"), String::from);
        tensor
            .names
            .iter()
            .map(layer)
            .find(|layer| marks.iter().any(|mark| has(&format!("{layer}{mark}"))))
    }

    /// Whether a tensor of this name is a part of a quantized layer, or has no use here.
    pub(crate) fn owns(&self, name: &str, used: &BTreeSet<String>) -> bool {
        let is_part = |part: &str| {
            name.strip_suffix(part).is_some_and(|it| used.contains(&format!("{it}weight")))
        };
        let is_stacked = |part| name.strip_suffix(part).is_some_and(|it| used.contains(it));
        PARTS.split_whitespace().any(is_part)
            || ["_blocks", "_scales"].into_iter().any(is_stacked)
            || IDLE_PARTS.split(' ').any(|part| name.ends_with(part))
            // AutoGPTQ gives every layer a bias, of zeros where the model has none.
            || (matches!(self.method, Method::Gptq(_)) && is_part("bias"))
    }

    /// Marks the matrices that are quantized. Without the tensors' names, that is every layer's which
    /// the configuration does not except.
    pub(crate) fn mark(&self, program: &mut Program, saved: Saved) {
        // In doubt a layer counts as plain, so that the plan is not too small.
        let is_skipped = matcher(&self.skipped, true);
        let is_target = self.targets.as_ref().map(|targets| matcher(targets, false));
        for matrix in &mut program.matrices {
            let is_layer = matrix.coarsest == Some(Quantization::Int4);
            let is_due = is_layer && (self.method != Method::Mxfp4 || matrix.experts > 1);
            let is_packed = |tensor: &Tensor| match saved.tensors {
                Some(all) => {
                    self.layer(&tensor.of_expert(0).0, |name| all.contains(name)).is_some()
                }
                None => {
                    is_due && !is_skipped(tensor) && is_target.as_ref().is_none_or(|it| it(tensor))
                }
            };
            let mut packed = 0;
            // What is computed from a tensor has none of its levels.
            let sections = matrix.sections.iter_mut().filter(|pieces| pieces[0].derived.is_none());
            for pieces in sections.filter(|pieces| is_packed(&pieces[0].tensor)) {
                packed += 1;
                // Every method has a row for each output, whatever the plain layer has.
                for piece in pieces.iter_mut().filter(|piece| piece.origin == Origin::Transposed) {
                    let rank = piece.tensor.shape.len();
                    piece.tensor.shape.swap(rank - 2, rank - 1);
                    piece.origin = Origin::Stored;
                }
            }
            if packed > 0 {
                let is_decoded = saved.decoded.is_some_and(|names| {
                    matrix
                        .tensors()
                        .any(|tensor| tensor.names.iter().any(|name| names.contains(name)))
                });
                // bitsandbytes' blocks run on from one row into the next.
                let has_rows =
                    self.method != Method::Bitsandbytes || matrix.inputs().is_multiple_of(GROUP);
                let is_kept =
                    is_layer && packed == matrix.sections.len() && !is_decoded && has_rows;
                let format = self.matrices.format.filter(|_| is_kept);
                matrix.quantized = Some(Quantized { format, ..self.matrices });
            }
        }
    }
}

/// Whether a tensor's layer has one of `patterns` in its name, or matches one that starts with `re:`.
/// If those cannot be compiled, as Python's lookarounds cannot, every layer gets the answer `in_doubt`.
fn matcher(patterns: &[String], in_doubt: bool) -> impl Fn(&Tensor) -> bool {
    let expressions = patterns.iter().filter_map(|it| it.strip_prefix("re:"));
    let expressions = RegexSet::new(expressions.map(|it| format!("^(?:{it})")));
    move |tensor| {
        tensor.of_expert(0).0.names.iter().any(|name| {
            let layer = name.strip_suffix(".weight").unwrap_or(name);
            patterns.iter().any(|part| name.contains(part))
                || expressions.as_ref().map_or(in_doubt, |it| it.is_match(layer))
        })
    }
}

/// The format for integers of so many bits. With no `group`, each channel has one scale.
fn integers(bits: usize, group: Option<usize>, is_symmetric: bool) -> Option<Format> {
    let divides = |size| group.is_none_or(|group| group.is_multiple_of(size));
    match (bits, is_symmetric) {
        (..=4, _) if divides(2 * GROUP) => Some(Format::Int4 { has_zeros: !is_symmetric }),
        (..=4, true) if divides(GROUP) => Some(Format::Grouped(Code::Table(Table::Int4))),
        (8, true) if group.is_none() => Some(Format::Int8),
        // Here a level has its zero point taken off, which takes one more bit.
        (..=4, false) | (8, true) if divides(GROUP) => Some(Format::Grouped(Code::Int8)),
        _ => None,
    }
}

fn bits(config: &Config, key: [&'static str; 2], among: &[usize]) -> Result<usize, Error> {
    let bits = config.size(key, 4, 64)?;
    if among.contains(&bits) {
        Ok(bits)
    } else {
        Err(config.lacking(key, format!("one of {among:?}")))
    }
}

/// A size of -1 stands for all of a channel's inputs.
fn group(config: &Config, usual: Option<usize>) -> Result<Option<usize>, Error> {
    const KEY: [&str; 2] = ["group_size", "q_group_size"];
    match config.value(KEY) {
        None => Ok(usual),
        Some(size) if *size == -1 => Ok(None),
        Some(_) => config.size(KEY, 1, most::WIDTH).map(Some),
    }
}

fn gptq(config: &Config) -> Result<Scheme, Error> {
    config.require("is_marlin_format", false)?;
    config.require("pack_dtype", "int32")?;
    config.require_unset("adapter", "serve the adapter by itself")?;
    config.require_unset("rotation", "it is not supported")?;
    let borrows = config
        .value("meta")
        .is_some_and(|meta| meta["quantizer"].to_string().contains("gptqmodel"));
    let first = if borrows { Zeros::Borrowing } else { Zeros::LessOne };
    let versions = [("gptq", first), ("gptq_v2", Zeros::Exact)];
    let zeros = config.choice(["checkpoint_format", "format"], &versions)?.unwrap_or(first);
    let bits = bits(config, ["bits", "w_bit"], &[2, 3, 4, 8])?;
    let group = group(config, Some(128))?;
    // GPTQModel may give some layers other settings. Those that it leaves plain have none.
    let rules = config.value("dynamic").and_then(Value::as_object).into_iter().flatten();
    let is_mixed = rules.clone().any(|(_, rule)| rule.as_object().is_some_and(|it| !it.is_empty()));
    let format = integers(bits, group, config.flag("sym", true)?).filter(|_| !is_mixed);
    let mut scheme = Scheme::new(Method::Gptq(zeros), group, format);
    let is_static = config.flag("static_groups", false)?;
    scheme.matrices.is_reordered = config.flag("desc_act", false)? && group.is_some() && !is_static;
    scheme.required.extend((scheme.matrices.is_reordered && !is_mixed).then_some("g_idx"));
    scheme
        .skipped
        .extend(rules.filter_map(|(key, _)| Some(format!("re:{}", key.strip_prefix("-:")?))));
    Ok(scheme)
}

fn awq(config: &Config) -> Result<Scheme, Error> {
    config.choice(["version", "format"], &[("gemm", ()), ("GEMM", ())])?;
    config.require("zero_point", true)?;
    if config.text("backend")? == Some("llm-awq") {
        return Err(config.lacking("backend", "autoawq"));
    }
    let group = group(config, Some(128))?;
    Ok(Scheme::new(
        Method::Awq,
        group,
        integers(bits(config, ["bits", "w_bit"], &[4])?, group, false),
    ))
}

fn block(config: &Config, key: &'static str) -> Result<Option<[usize; 2]>, Error> {
    match config.numbers(key)?[..] {
        [] => Ok(None),
        [outputs, inputs] if outputs >= 1.0 && inputs >= 1.0 => {
            Ok(Some([outputs as usize, inputs as usize]))
        }
        _ => Err(config.refuse(key, "two positive numbers")),
    }
}

fn in_blocks(block: [Option<usize>; 2], format: Option<Format>) -> Scheme {
    Scheme { block, ..Scheme::new(Method::Scaled, None, format) }
}

fn fp8_format(group: Option<usize>) -> Option<Format> {
    group.is_none_or(|it| it.is_multiple_of(GROUP)).then_some(Format::Grouped(Code::Fp8))
}

fn fp8(config: &Config) -> Result<Scheme, Error> {
    config.choice("fmt", &[("e4m3", ())])?;
    config.choice("expert_dtype", &[("fp8", ())])?;
    let block = block(config, "weight_block_size")?.map_or([None; 2], |sizes| sizes.map(Some));
    Ok(in_blocks(block, fp8_format(block[1])))
}

fn compressed_tensors(config: &Config) -> Result<Scheme, Error> {
    const FORMATS: [(&str, ()); 4] = [
        ("pack-quantized", ()),
        ("int-quantized", ()),
        ("float-quantized", ()),
        ("naive-quantized", ()),
    ];
    // Pruned weights may be stored like any others.
    if config.value("sparsity_config").is_none_or(|it| it["format"] != "dense") {
        config.require_unset("sparsity_config", "it is not supported")?;
    }
    config.require_unset("transform_config", "it is not supported")?;
    config
        .require("quantization_status", "compressed")
        .or_else(|_| config.require("quantization_status", "frozen"))?;
    if config.text("format")? != Some("mixed-precision") {
        config.required_choice("format", &FORMATS)?;
    }
    let groups = config.object("config_groups")?;
    let mut found: Option<Scheme> = None;
    let mut named = Vec::new();
    for targets in groups.iter().flat_map(Config::objects) {
        targets.choice("format", &FORMATS)?;
        let Some(weights) = targets.object("weights")? else { continue };
        let strategies = [("tensor", false), ("channel", false), ("block", false), ("group", true)];
        let has_groups =
            weights.choice("strategy", &strategies)?.unwrap_or(weights.has("group_size"));
        let block = match block(&weights, "block_structure")? {
            _ if has_groups => [Some(1), group(&weights, None)?],
            sizes => sizes.map_or([None; 2], |sizes| sizes.map(Some)),
        };
        let is_float = weights.choice("type", &[("int", false), ("float", true)])?.unwrap_or(false);
        let bits = bits(&weights, ["num_bits"; 2], if is_float { &[8] } else { &[4, 8] })?;
        let is_symmetric = is_float || weights.flag("symmetric", true)?;
        let format = match is_float {
            true => fp8_format(block[1]),
            false => integers(bits, block[1], is_symmetric),
        };
        let mut scheme = in_blocks(block, format);
        scheme.matrices.is_reordered = weights
            .value("actorder")
            .is_some_and(|it| *it == true || *it == "group" || *it == "dynamic");
        scheme.required.extend((!is_symmetric).then_some("weight_zero_point"));
        scheme.required.extend(scheme.matrices.is_reordered.then_some("weight_g_idx"));
        if let Some(other) = found {
            scheme.required.retain(|part| other.required.contains(part));
            // Layers that differ are all decoded, since only their tensors tell which is which.
            if other.matrices != scheme.matrices {
                scheme.matrices.format = None;
            }
        }
        named.extend(targets.texts("targets")?.into_iter().map(String::from));
        found = Some(scheme);
    }
    let found = found
        .ok_or_else(|| config.lacking("config_groups", "groups of which one has `weights`"))?;
    // A class, such as `Linear`, stands for every layer.
    let is_all = named.is_empty() || named.iter().any(|it| it.starts_with(char::is_uppercase));
    Ok(Scheme { targets: (!is_all).then_some(named), ..found })
}

fn bitsandbytes(config: &Config) -> Result<Scheme, Error> {
    config.require("llm_int8_has_fp16_weight", false)?;
    let format = if config.flag(["load_in_4bit", "_load_in_4bit"], false)? {
        let table =
            config.choice("bnb_4bit_quant_type", &[("nf4", Table::Nf4), ("fp4", Table::Fp4)])?;
        Format::Grouped(Code::Table(table.unwrap_or(Table::Fp4)))
    } else {
        Format::Int8
    };
    Ok(Scheme::new(Method::Bitsandbytes, None, Some(format)))
}

fn mxfp4(_: &Config) -> Result<Scheme, Error> {
    Ok(Scheme::new(Method::Mxfp4, Some(GROUP), Some(Format::Grouped(Code::Table(Table::E2m1)))))
}
