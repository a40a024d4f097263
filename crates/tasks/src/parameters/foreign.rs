//! Parameters that one of the containers knows and that the engine does not act on.

use serde_json::Value;

use crate::parameters::{Parameters, STOP_NAMES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// It only tuned how the old container computed the same answer, or it is switched off.
    Harmless,
    /// It has no effect, for this reason.
    Idle(&'static str),
    /// It asks for this, which would change the answer.
    Unsupported(&'static str),
}

use Treatment::{Harmless, Idle, Unsupported};

const NOT_RETURNED: Treatment = Idle("the answer has no place for it; `details` gives scores");
const PYTHON_OBJECT: Treatment = Unsupported("a Python object");

const FOREIGN: &[(&str, Treatment)] = &[
    ("batch_size", Harmless),
    ("num_workers", Harmless),
    ("padding", Harmless),
    ("return_text", Harmless),
    ("use_cache", Harmless),
    ("cache_implementation", Harmless),
    ("cache_config", Harmless),
    ("return_legacy_cache", Harmless),
    ("compile_config", Harmless),
    ("disable_compile", Harmless),
    ("low_memory", Harmless),
    ("prefill_chunk_size", Harmless),
    ("synced_gpus", Harmless),
    ("prompt_lookup_num_tokens", Harmless),
    ("max_matching_ngram_size", Harmless),
    ("num_assistant_tokens", Harmless),
    ("num_assistant_tokens_schedule", Harmless),
    ("assistant_confidence_threshold", Harmless),
    ("assistant_early_exit", Harmless),
    ("assistant_lookbehind", Harmless),
    ("target_lookbehind", Harmless),
    ("assistant_ensemble_weight", Unsupported("mixing in a draft model's scores")),
    ("speculation_type", Harmless),
    ("use_mtp", Harmless),
    ("is_assistant", Harmless),
    ("max_cache_len", Harmless),
    ("continuous_batching_config", Harmless),
    ("output_scores", NOT_RETURNED),
    ("output_logits", NOT_RETURNED),
    ("output_attentions", NOT_RETURNED),
    ("output_hidden_states", NOT_RETURNED),
    ("return_dict_in_generate", NOT_RETURNED),
    ("remove_invalid_values", Idle("a request whose scores are not finite fails instead")),
    ("return_type", Unsupported("a Python enumeration (use `return_full_text`)")),
    ("generation_config", PYTHON_OBJECT),
    ("logits_processor", PYTHON_OBJECT),
    ("stopping_criteria", PYTHON_OBJECT),
    ("prefix_allowed_tokens_fn", PYTHON_OBJECT),
    ("custom_generate", Unsupported("a decoding loop in Python")),
    ("negative_prompt_ids", Unsupported("classifier-free guidance")),
    ("decoder_input_ids", Unsupported("forcing a decoder prefix")),
    ("top_h", Unsupported("top-H sampling")),
    ("skip_special_tokens", Unsupported("special tokens in the text (use `details`)")),
    ("tokenizer_encode_kwargs", Unsupported("a Python tokenizer's options")),
    ("documents", Unsupported("documents in a chat template")),
    ("force_words_ids", Unsupported("constrained beam search")),
    ("constraints", Unsupported("constrained beam search")),
    ("forced_decoder_ids", Unsupported("forcing a decoder prefix")),
    ("dola_layers", Unsupported("DoLa decoding")),
    ("guidance_scale", Unsupported("classifier-free guidance")),
    ("token_healing", Unsupported("token healing")),
    ("watermarking_config", Unsupported("transformers' own watermark (use `watermark`)")),
];

/// `None` if the name is not foreign.
pub fn treatment(name: &str, value: &Value) -> Option<Treatment> {
    let &(_, treatment) = FOREIGN.iter().find(|(known, _)| *known == name)?;
    let off = match value {
        Value::Null => true,
        Value::Bool(on) => *on == (name == "skip_special_tokens"),
        Value::Object(entries) => entries.is_empty() && name != "watermarking_config",
        Value::Array(items) => items.is_empty(),
        Value::String(text) => text.is_empty(),
        _ => name == "guidance_scale" && value.as_f64() == Some(1.0),
    };
    Some(if off { Harmless } else { treatment })
}

/// A kind of search that the engine lacks.
pub struct LackingSearch {
    pub parameter: &'static str,
    pub name: &'static str,
    /// Whether transformers would use it, and not pass the parameter over.
    pub applies: bool,
}

/// Those that `asked` sets a parameter of. `merged` is `asked` over the model's defaults.
pub fn lacking_searches(
    asked: &Parameters,
    merged: &Parameters,
) -> impl Iterator<Item = LackingSearch> + use<> {
    let searches = merged.num_beams > Some(1);
    let contrasts =
        !searches && merged.do_sample != Some(true) && merged.top_k.is_none_or(|k| k > 1);
    let diverse = "diverse beam search";
    [
        (asked.num_beam_groups > Some(1), "num_beam_groups", diverse, searches),
        (asked.diversity_penalty > Some(0.0), "diversity_penalty", diverse, searches),
        (asked.penalty_alpha > Some(0.0), "penalty_alpha", "contrastive search", contrasts),
    ]
    .into_iter()
    .filter(|&(is_set, ..)| is_set)
    .map(|(_, parameter, name, applies)| LackingSearch { parameter, name, applies })
}

/// Every name that a request may use.
pub fn known_names() -> impl Iterator<Item = &'static str> {
    Parameters::NAMES.iter().copied().chain(STOP_NAMES).chain(FOREIGN.iter().map(|&(name, _)| name))
}

/// Whether a name is a known one or a slip of the pen for one, and so says nothing private.
pub fn resembles_parameter(name: &str) -> bool {
    known_names().any(|known| strsim::osa_distance(known, name) <= (known.len() / 5).min(2))
}
