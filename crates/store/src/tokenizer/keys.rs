//! The keys of `tokenizer_config.json`: which count, which do not, and which we cannot honour.

use serde_json::{Map, Value};

use super::class::{Class, m2m100_languages};
use crate::error::Result;
use crate::{Major, Repository};

pub const CONFIG: &str = "tokenizer_config.json";

/// The keys that are used, besides those that end in `_token`. A class that does not take one
/// ignores it, as here.
const USED: &str = "add_prefix_space added_tokens_decoder additional_special_tokens backend \
    chat_template clean_up_tokenization_spaces \
    clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output do_lower_case \
    extra_ids extra_special_tokens fast_tokenizer_files from_slow keep_accents split_by_punct language_codes legacy \
    legacy_behaviour mask_token_sent max_len model_input_names model_max_length \
    model_specific_special_tokens offset sanitize_control_tokens separate_vocabs sp_model_kwargs \
    split_special_tokens src_lang strip_accents tokenize_chinese_chars tokenizer_class \
    trim_offsets truncation_side";

const HARMLESS: [&str; 4] = [
    // Padding and truncation, which each call decides anew.
    "max_length pad_to_multiple_of pad_token_type_id padding padding_side stride truncation \
     truncation_strategy",
    // Where and how the tokenizer was loaded before it was saved.
    "_commit_hash _from_auto fast full_tokenizer_file init_inputs is_local local_files_only \
     merges_file name_or_path processor_class revision special_tokens_map_file spm_file \
     target_vocab_file tokenizer_file trust_remote_code use_fast vocab_file",
    // For tokenizers that `AutoTokenizer` does not choose, or for methods that serving never calls.
    "chat_control_tokens do_basic_tokenize errors grounded_generation_template never_split \
     num_madeup_words response_schema response_template return_token_type_ids source_lang \
     spaces_between_special_tokens suffix_first target_lang tgt_lang tool_use_template \
     use_default_system_prompt \
     language normalizer_file predict_timestamps remove_space return_attention_mask task vocab_type",
    // What `tokenizer.json` holds already.
    "fix_mistral_regex pretokenize_regex unk_id vocab_size",
];

/// Vocabulary files that transformers may convert, for a class that we read from `tokenizer.json`
/// alone.
const OTHER_VOCABULARIES: &str = "tokenizer.model tekken.json tiktoken.model spiece.model spm.model sentencepiece.bpe.model \
     merges.txt";

/// Reports the keys of `file` that are neither used nor harmless.
pub fn report_unused(repository: &Repository, file: &str, keys: &Map<String, Value>) {
    let is_known = |key: &str| {
        let mut known = HARMLESS.iter().chain([&USED]).flat_map(|list| list.split(' '));
        key.ends_with("_token") || known.any(|name| name == key)
    };
    repository.account().add_unused(file, keys.keys().filter(|key| !is_known(key)));
}

/// Whether the tokenizer comes with Python, which transformers runs only if it is trusted.
pub fn has_code(repository: &Repository, config: &Map<String, Value>) -> bool {
    let map = config.get("auto_map").unwrap_or(&repository.config()["auto_map"]);
    map.is_array() || !map["AutoTokenizer"].is_null()
}

/// The tokenizer's class and version, or why only transformers can run it.
pub fn judge(
    repository: &Repository,
    config: &Map<String, Value>,
) -> Result<Result<(Class, Major), String>> {
    let major = Major::of_tokenizer(repository.config(), &config.clone().into());
    let class = match Class::of(config, repository.config(), major) {
        Ok(class) => class,
        // Such a class may split words in Python, whatever tokenizer.json says.
        Err(name) => return Ok(Err(format!("its tokenizer is a {name:.80}"))),
    };
    let get = |key| config.get(key).unwrap_or(&Value::Null);
    let unsupported = [
        ("fast_tokenizer_files", get("fast_tokenizer_files").is_array()),
        ("sanitize_control_tokens", major == Major::Five && get("sanitize_control_tokens") == true),
        (
            "sp_model_kwargs",
            matches!(class, Class::Marian | Class::M2m100)
                && get("sp_model_kwargs")["enable_sampling"] == true,
        ),
        ("language_codes", class == Class::M2m100 && m2m100_languages(config).is_none()),
    ];
    if let Some((key, _)) = unsupported.into_iter().find(|(_, is_set)| *is_set) {
        return Ok(Err(format!("its {CONFIG} sets `{key}`")));
    }
    if matches!(class, Class::Plain | Class::Gemma | Class::Qwen35 | Class::Nllb)
        && !repository.has("tokenizer.json")?
    {
        for file in OTHER_VOCABULARIES.split(' ') {
            if repository.has(file)? {
                return Ok(Err(format!("it has {file} in place of tokenizer.json")));
            }
        }
    }
    Ok(Ok((class, major)))
}
