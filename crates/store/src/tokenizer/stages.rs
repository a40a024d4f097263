//! The stages around a tokenizer's vocabulary, in the form of `tokenizer.json`.
//!
//! transformers 4 takes them from that file, and builds them only when it converts a slow
//! tokenizer. 5 always builds them by class, whatever the file says.

use serde_json::{Value, json};

use super::class::Class;
use super::settings::Settings;
use crate::Major;

/// The pre-tokenizer's regex for Qwen, which splits a text into words.
const QWEN_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// The same for Qwen3.5, to which a combining mark is a letter.
const QWEN35_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// A tokenizer's stages, in the form of `tokenizer.json`. One that is absent is null.
#[derive(Default)]
pub struct Stages {
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub decoder: Value,
}

impl Stages {
    /// `charsmap` is the `Precompiled` normalizer of a SentencePiece model that has one.
    pub fn of_class(settings: &Settings, charsmap: Option<Value>) -> Self {
        let byte_level = |use_regex: bool| {
            let prefix =
                settings.class != Class::Byt5 && settings.flag("add_prefix_space").unwrap_or(false);
            json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true,
                   "use_regex": use_regex})
        };
        let bytes = |normalizer, pre_tokenizer| Self {
            normalizer,
            pre_tokenizer,
            decoder: byte_level(true),
        };
        match settings.class {
            Class::Roberta | Class::Gpt2 => bytes(Value::Null, byte_level(true)),
            Class::GptNeox => bytes(json!({"type": "NFC"}), byte_level(true)),
            Class::Cohere => {
                let digits = json!({"type": "Digits", "individual_digits": true});
                bytes(json!({"type": "NFC"}), sequence("pretokenizers", [digits, byte_level(true)]))
            }
            Class::Qwen | Class::Qwen35 => {
                let regex = if settings.class == Class::Qwen { QWEN_WORDS } else { QWEN35_WORDS };
                let words = split(json!({"Regex": regex}), "Isolated");
                bytes(json!({"type": "NFC"}), sequence("pretokenizers", [words, byte_level(false)]))
            }
            Class::Byt5 => bytes(Value::Null, byte_level(false)),
            Class::Bert | Class::DistilBert | Class::Mpnet => Self {
                normalizer: bert_normalizer(settings),
                pre_tokenizer: json!({"type": "BertPreTokenizer"}),
                decoder: json!({"type": "WordPiece", "prefix": "##", "cleanup": true}),
            },
            Class::Llama | Class::CodeLlama => llama(settings),
            Class::Gemma => Self {
                normalizer: replace(" ", "▁"),
                pre_tokenizer: split(json!({"String": " "}), "MergedWithPrevious"),
                decoder: piece_decoder(None),
            },
            Class::Nllb => {
                let steps = charsmap.map(|map| [map, replace_matches(" {2,}", " ")]);
                Self {
                    normalizer: steps.map_or(Value::Null, |steps| sequence("normalizers", steps)),
                    pre_tokenizer: metaspace("always", true),
                    decoder: metaspace("always", true),
                }
            }
            // These split and normalize for themselves.
            Class::Marian | Class::M2m100 => {
                Self { decoder: piece_decoder(None), ..Self::default() }
            }
            Class::T5
            | Class::XlmRoberta
            | Class::Camembert
            | Class::Mbart
            | Class::Mbart50
            | Class::Pegasus => unigram(settings, charsmap),
            Class::Albert => albert(settings, charsmap),
            Class::Deberta => deberta(settings, charsmap),
            Class::Siglip => siglip(settings, charsmap),
            Class::Bloom | Class::Plain => Self::default(),
        }
    }

    /// Makes the changes that transformers 4 makes to saved stages.
    pub fn amend(&mut self, settings: &Settings) {
        let prefix = settings.config.get("add_prefix_space").map_or(Some(false), Value::as_bool);
        if let Some(prefix) = prefix.filter(|_| self.pre_tokenizer["type"] == "ByteLevel") {
            self.pre_tokenizer["add_prefix_space"] = prefix.into();
        }
        // These two also turn it on inside a sequence.
        if matches!(settings.class, Class::Bloom | Class::Cohere) && prefix == Some(true) {
            let steps = self.pre_tokenizer.get_mut("pretokenizers").and_then(Value::as_array_mut);
            let flags = steps.into_iter().flatten().filter_map(|it| it.get_mut("add_prefix_space"));
            flags.for_each(|flag| *flag = true.into());
        }
        let keys: &[_] = match settings.class {
            Class::Bert | Class::DistilBert => {
                &["lowercase", "strip_accents", "handle_chinese_chars"]
            }
            Class::Mpnet => &["lowercase", "strip_accents"],
            _ => &[],
        };
        if self.normalizer["type"] == "BertNormalizer" {
            let mut wanted = bert_normalizer(settings);
            keys.iter().for_each(|key| self.normalizer[key] = wanted[key].take());
        }
    }

    /// The saved `Precompiled` normalizer, which is all that transformers 5 keeps of these stages.
    pub fn charsmap(&self) -> Option<Value> {
        steps(&self.normalizer, "normalizers").find(|step| step["type"] == "Precompiled").cloned()
    }
}

/// The steps of a `Sequence`, whose list is called `list`, or else the stage itself.
pub fn steps<'a>(stage: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    stage[list].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice).iter()
}

fn bert_normalizer(settings: &Settings) -> Value {
    json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "lowercase": settings.flag("do_lower_case").unwrap_or(true),
        "strip_accents": settings.flag("strip_accents"),
        "handle_chinese_chars": settings.flag("tokenize_chinese_chars").unwrap_or(true),
    })
}

/// Where a space is put in front of text: before each stretch between special tokens, before the
/// first, or nowhere.
fn prepend_scheme(settings: &Settings) -> &'static str {
    // For most classes a null means no, though saying nothing means yes.
    let is_stated = settings.config.get("add_prefix_space").is_none_or(|value| value == true);
    let is_allowed = settings.flag("add_prefix_space") != Some(false);
    let legacy = settings.flag("legacy");
    let (is_wanted, is_everywhere) = match (settings.major, settings.class) {
        (Major::Four, Class::T5 | Class::Llama) => (is_stated, legacy.unwrap_or(true)),
        (Major::Five, Class::Llama) => (is_allowed, legacy.unwrap_or(false)),
        (Major::Five, Class::CodeLlama) => (is_allowed, false),
        (Major::Five, Class::XlmRoberta | Class::Camembert) => (is_stated, true),
        _ => (true, true),
    };
    match (is_wanted, is_everywhere) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    }
}

fn unigram(settings: &Settings, charsmap: Option<Value>) -> Stages {
    let strip = strip(false);
    let squeeze = |space| replace_matches(" {2,}", space);
    let (spaces, splits_words) = match (settings.major, settings.class) {
        (Major::Four, class) => (vec![strip, squeeze("▁")], class == Class::Pegasus),
        (_, Class::Mbart) => (vec![strip, squeeze("▁")], true),
        (_, Class::Mbart50) => (vec![strip, squeeze(" ")], false),
        (_, Class::Pegasus) if charsmap.is_some() => (vec![squeeze(" ")], false),
        (_, Class::Pegasus) => (vec![replace("\n", " "), squeeze(" ")], false),
        _ => (Vec::new(), true),
    };
    let metaspace = metaspace(prepend_scheme(settings), true);
    let words = splits_words.then(|| json!({"type": "WhitespaceSplit"}));
    Stages {
        normalizer: sequence("normalizers", charsmap.into_iter().chain(spaces)),
        pre_tokenizer: sequence("pretokenizers", words.into_iter().chain([metaspace.clone()])),
        decoder: metaspace,
    }
}

fn albert(settings: &Settings, charsmap: Option<Value>) -> Stages {
    let mut steps = vec![replace("``", "\""), replace("''", "\"")];
    if settings.flag("keep_accents") != Some(true) {
        steps.extend([json!({"type": "NFKD"}), json!({"type": "StripAccents"})]);
    }
    steps.extend(lowercase(settings, true).into_iter().chain(charsmap));
    match settings.major {
        Major::Four => {
            around_pieces(steps.into_iter().chain([replace_matches(" {2,}", " ")]), None)
        }
        Major::Five => around_pieces(steps, Some(json!({"type": "WhitespaceSplit"}))),
    }
}

fn deberta(settings: &Settings, charsmap: Option<Value>) -> Stages {
    let squeeze = replace_matches(" {2,}", " ");
    let steps = match (settings.major, charsmap) {
        (Major::Four, charsmap) => {
            [strip(true)].into_iter().chain(charsmap).chain([squeeze]).collect()
        }
        (Major::Five, Some(charsmap)) => vec![charsmap, strip(false), squeeze],
        (Major::Five, None) => {
            vec![replace_matches(r"\s{2,}|[\n\r\t]", " "), json!({"type": "NFC"}), strip(false)]
        }
    };
    let splits = settings.flag("split_by_punct") == Some(true);
    let punctuation = splits.then(|| json!({"type": "Punctuation", "behavior": "Isolated"}));
    around_pieces(lowercase(settings, false).into_iter().chain(steps), punctuation)
}

/// SigLIP was trained on texts that had lost their ASCII punctuation.
fn siglip(settings: &Settings, charsmap: Option<Value>) -> Stages {
    let lowercase = lowercase(settings, true);
    let steps =
        lowercase.into_iter().chain([replace_matches(r"[!-/:-@\[-`{-~]", "")]).chain(charsmap);
    around_pieces(steps.chain([replace_matches(r"\s+", " "), strip(true)]), None)
}

/// The stages of a vocabulary whose words begin with `▁`. A text is first cut as `split` says.
fn around_pieces(normalizers: impl IntoIterator<Item = Value>, split: Option<Value>) -> Stages {
    let metaspace = metaspace("always", true);
    Stages {
        normalizer: sequence("normalizers", normalizers),
        pre_tokenizer: sequence("pretokenizers", split.into_iter().chain([metaspace.clone()])),
        decoder: metaspace,
    }
}

fn lowercase(settings: &Settings, by_default: bool) -> Option<Value> {
    settings.flag("do_lower_case").unwrap_or(by_default).then(|| json!({"type": "Lowercase"}))
}

fn strip(at_start_too: bool) -> Value {
    json!({"type": "Strip", "strip_left": at_start_too, "strip_right": true})
}

fn llama(settings: &Settings) -> Stages {
    let scheme = prepend_scheme(settings);
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let strips = scheme != "never" || settings.class == Class::CodeLlama;
    let decoder = piece_decoder(strips.then_some(strip));
    let is_legacy = settings.class == Class::CodeLlama || settings.flag("legacy").unwrap_or(true);
    if settings.major == Major::Four && is_legacy {
        let prepend = (scheme != "never").then(|| json!({"type": "Prepend", "prepend": "▁"}));
        let normalizer = sequence("normalizers", prepend.into_iter().chain([replace(" ", "▁")]));
        return Stages { normalizer, pre_tokenizer: Value::Null, decoder };
    }
    Stages { normalizer: Value::Null, pre_tokenizer: metaspace(scheme, false), decoder }
}

/// Spells out spaces and bytes, and then takes a `last` step on the whole text.
fn piece_decoder(last: Option<Value>) -> Value {
    let steps = [replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    sequence("decoders", steps.into_iter().chain(last))
}

fn sequence(list: &str, steps: impl IntoIterator<Item = Value>) -> Value {
    json!({"type": "Sequence", list: Value::from_iter(steps)})
}

fn metaspace(scheme: &str, split: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split})
}

fn split(pattern: Value, behavior: &str) -> Value {
    json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": false})
}

fn replace(old: &str, new: &str) -> Value {
    json!({"type": "Replace", "pattern": {"String": old}, "content": new})
}

fn replace_matches(regex: &str, new: &str) -> Value {
    json!({"type": "Replace", "pattern": {"Regex": regex}, "content": new})
}
