//! The `Transformer` module's settings: what is done to a text before the model gets it.

use engine::Limits;
use serde_json::{Map, Value};
use store::{Major, PairFrame, Repository};

use super::Template;
use super::keys::Keys;
use crate::error::StartError;
use crate::text::WindowedTokenizer;

/// The settings are in the first of the files `sentence_NAME_config.json` that has any.
const FAMILIES: [&str; 7] =
    ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];
/// These serve only `encode_query` and `encode_document`, or only the library's speed.
const HARMLESS: [&str; 6] =
    ["query_length", "document_length", "query_expansion", "unpad_inputs", "backend", "cache_dir"];
/// Arguments of any `from_pretrained` that sentence-transformers replaces with its own.
const REPLACED: [&str; 6] =
    ["trust_remote_code", "token", "revision", "local_files_only", "cache_dir", "subfolder"];
/// Arguments that say how and where a model runs, which is the operator's to choose.
const PLACEMENT: [&str; 8] = [
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "device_map",
    "low_cpu_mem_usage",
    "use_safetensors",
    "use_cache",
    "add_pooling_layer",
];

/// The class of sentence-transformers that serves a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// `SentenceTransformer`.
    Embedder,
    /// `CrossEncoder`.
    Ranker,
    /// A `CrossEncoder` that asks a decoder for yes or no.
    Judge,
    /// `SparseEncoder`.
    Sparse,
}

#[derive(Default)]
pub struct Preprocessing {
    pub strips: bool,
    lowercases: bool,
    /// The tokens that an input is cut to, if the tokenizer's own limit is not the one.
    pub max_length: Option<usize>,
    tokenizer_arguments: Map<String, Value>,
}

pub fn settings(repository: &Repository) -> Result<Keys<'_>, StartError> {
    let [usual, older @ ..] =
        FAMILIES.map(|name| format!("{}sentence_{name}_config.json", repository.subfolder()));
    let mut keys = Keys::read(repository, usual)?;
    // Looking for a file of a Hub model costs a request.
    if keys.left.is_empty() && repository.has("modules.json")? {
        for file in older {
            if keys.left.is_empty() {
                keys = Keys::read(repository, file)?;
            }
        }
    }
    Ok(keys)
}

impl Preprocessing {
    pub fn read(
        repository: &Repository,
        mut keys: Keys,
        kind: Kind,
        major: Major,
    ) -> Result<(Self, Option<Template>), StartError> {
        let mut template = check_output(&mut keys, kind)?;
        check_model_arguments(&mut keys, repository.config())?;
        keys.allow("tokenizer_name_or_path", &[])?;

        let mut tokenizer = keys.object(&["tokenizer_args", "processor_kwargs"])?;
        tokenizer.left.retain(|name, _| !REPLACED.contains(&name.as_str()));
        tokenizer.allow("use_fast", &[true.into()])?;
        let of_tokenizer = tokenizer.count("model_max_length")?;
        let of_module = keys.count("max_seq_length")?;
        let max_length = match major {
            Major::Four => of_module.or(of_tokenizer),
            Major::Five => of_tokenizer.or(of_module),
        };
        let max_length = length_of_call(&mut keys, template.as_mut())?.or(max_length);
        let lowercases = keys.take("do_lower_case")?.unwrap_or(false);
        keys.report_rest(&HARMLESS);
        Ok((
            Self { lowercases, max_length, tokenizer_arguments: tokenizer.left, strips: false },
            template,
        ))
    }

    /// A text as the tokenizer gets it. Of a pair, only the first has the prompt.
    pub fn apply(&self, mut text: String, prompt: Option<&str>) -> String {
        text.insert_str(0, prompt.unwrap_or_default());
        if self.strips {
            // Python also takes four control characters for white space.
            let is_space = |it: char| it.is_whitespace() || ('\x1c'..='\x1f').contains(&it);
            text = text.trim_matches(is_space).into();
        }
        if self.lowercases { text.to_lowercase() } else { text }
    }

    /// The tokenizer of the sentence tasks, if it differs from the one that the pipelines load.
    pub fn own_tokenizer(
        &self,
        repository: &Repository,
        limits: &Limits,
    ) -> Result<Option<(WindowedTokenizer, PairFrame)>, StartError> {
        let saved = repository.transformer().json("tokenizer_config.json")?.unwrap_or_default();
        if self.tokenizer_arguments.iter().all(|(name, value)| saved.get(name) == Some(value)) {
            return Ok(None);
        }
        let tokenizer = repository.tokenizer_with(self.tokenizer_arguments.clone())?;
        let pair = tokenizer.pair_frame()?;
        Ok(Some((WindowedTokenizer::new(tokenizer, limits)?, pair)))
    }
}

/// The module must give the next one what the engine computes. Its input is plain text, or what this
/// template makes of that.
fn check_output(keys: &mut Keys, kind: Kind) -> Result<Option<Template>, StartError> {
    let [task, output, name] = match kind {
        Kind::Embedder => ["feature-extraction", "last_hidden_state", "token_embeddings"],
        Kind::Ranker => ["sequence-classification", "logits", "scores"],
        Kind::Judge => ["text-generation", "logits", "causal_logits"],
        Kind::Sparse => ["fill-mask", "logits", "token_embeddings"],
    };
    keys.allow("transformer_task", &[task.into()])?;
    keys.allow("module_output_name", &[name.into()])?;
    let mut modalities = keys.object(&["modality_config"])?;
    // With this one, every text goes through the chat template.
    let mut template =
        modalities.left.get("message").is_some_and(|it| !it.is_null()).then(Template::default);
    for modality in ["text", "message"] {
        let mut keys = modalities.object(&[modality])?;
        keys.allow("method", &["forward".into()])?;
        keys.allow("method_output_name", &[output.into(), [output].into()])?;
        if let Some((template, format)) = template.as_mut().zip(keys.take::<String>("format")?) {
            template.has_parts = Some(format == "structured");
        }
        keys.report_rest(&[]);
    }
    modalities.report_rest(&[]);
    Ok(template)
}

/// The model is built from `config.json` alone, so arguments may only repeat it.
fn check_model_arguments(keys: &mut Keys, config: &Value) -> Result<(), StartError> {
    for names in [["model_args", "model_kwargs"], ["config_args", "config_kwargs"]] {
        let mut arguments = keys.object(&names)?;
        arguments.left.retain(|name, value| config[name] != *value && !name.contains("dropout"));
        arguments.refuse_rest(&[&REPLACED[..], &PLACEMENT].concat())?;
    }
    Ok(())
}

/// The `max_length` among the arguments of each call of the tokenizer. The template gets its own.
fn length_of_call(
    keys: &mut Keys,
    template: Option<&mut Template>,
) -> Result<Option<usize>, StartError> {
    let mut groups = keys.object(&["processing_kwargs"])?;
    let mut max_length = None;
    for group in ["text", "common"] {
        let mut arguments = groups.object(&[group])?;
        max_length = arguments.count("max_length")?.or(max_length);
        arguments.allow("truncation", &[true.into(), "longest_first".into()])?;
        arguments.allow("add_special_tokens", &[true.into()])?;
        arguments.allow(
            "padding_side",
            &["right".into(), "left".into()][..1 + usize::from(template.is_some())],
        )?;
        arguments.refuse_rest(&["padding", "pad_to_multiple_of", "return_tensors"])?;
    }
    if let Some(template) = template {
        let mut arguments = groups.object(&["chat_template"])?;
        arguments.allow("restore_suffix", &[true.into()])?;
        ["chat_template", "continue_final_message", "max_length", "tools", "truncation"]
            .iter()
            .try_for_each(|name| arguments.allow(name, &[]))?;
        template.variables = arguments.left;
    }
    groups.report_rest(&["audio", "image", "video", "chat_template"]);
    Ok(max_length)
}
