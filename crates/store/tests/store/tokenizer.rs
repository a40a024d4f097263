use std::collections::HashMap;
use std::fs;
use std::sync::OnceLock;

use plimsoll_store::{Decoding, Repository, Side, Tokenizer};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::{Folder, LFS_POINTER, cases, fails, fixture, source};

const TIDY: Decoding = Decoding { skip_special_tokens: true, clean_up_tokenization_spaces: true };

/// By the major version of transformers that they were recorded from.
fn recorded(major: u32) -> &'static [Value] {
    static CASES: [OnceLock<Vec<Value>>; 2] = [OnceLock::new(), OnceLock::new()];
    CASES[major as usize - 4].get_or_init(|| cases(&format!("tokenizers/cases-{major}.jsonl.gz")))
}

/// A fixture, or `OWNER/MODEL:FILE` from the Hub.
fn read(from: &Value) -> Vec<u8> {
    let path = match from.as_str().unwrap().split_once(':') {
        Some((model, file)) => Repository::open(&source(model)).unwrap().file(file).unwrap(),
        None => Some(fixture("tokenizers").join(from.as_str().unwrap())),
    };
    fs::read(path.unwrap()).unwrap()
}

fn folder(case: &Value) -> Folder {
    let mut folder = Folder::new("");
    for (name, from) in case["copy"].as_object().unwrap() {
        folder = folder.write(name, read(from));
    }
    for (name, content) in case["write"].as_object().unwrap() {
        let text = match content {
            Value::String(text) => text.clone(),
            _ if name == "tokenizer.json" && content["model"].is_string() => {
                let whole = read(&content["model"]);
                let parts: HashMap<&str, &RawValue> = serde_json::from_slice(&whole).unwrap();
                content.to_string().replace(&content["model"].to_string(), parts["model"].get())
            }
            _ => content.to_string(),
        };
        folder = folder.write(name, text);
    }
    folder
}

fn case(major: u32, name: &str) -> Folder {
    folder(recorded(major).iter().find(|case| case["name"] == name).unwrap())
}

fn named(name: &str) -> Tokenizer {
    case(4, name).open().tokenizer().unwrap()
}

fn facts(tokenizer: &Tokenizer) -> Value {
    let ids = 0..tokenizer.vocab_size() as u32 + 2;
    let frame = tokenizer.pair_frame().unwrap();
    let [first, second] = ["a", "b"].map(|text| tokenizer.encode(text, false).unwrap().ids);
    let second_segment = frame.second_segment.map(|more| more + second.len() + frame.after.len());
    json!({
        "pair": ([frame.before, first, frame.between, second, frame.after].concat()),
        "second_segment": second_segment.unwrap_or(0),
        "languages": tokenizer.languages().map(|code| (code, tokenizer.language_id(code)))
            .collect::<HashMap<_, _>>(),
        "language": tokenizer.language_token_id(),
        "size": tokenizer.vocab_size(),
        "bos": tokenizer.bos_token_id(),
        "eos": tokenizer.eos_token_id(),
        "pad": tokenizer.pad_token_id(),
        "special": ids.filter(|&id| tokenizer.is_special(id)).collect::<Vec<_>>(),
        "model_max_length": tokenizer.model_max_length(),
        "truncates_left": tokenizer.truncation_side() == Side::Left,
        "cleans_up": tokenizer.clean_up_tokenization_spaces(),
    })
}

fn encoding(tokenizer: &Tokenizer, text: &str, truncate_to: usize) -> Value {
    let full = tokenizer.encode(text, true).unwrap();
    let mut truncated = full.clone();
    truncated.truncate(truncate_to, tokenizer.truncation_side());
    json!({
        "text": text,
        "ids": full.ids,
        "offsets": full.offsets.iter().map(|span| [span.start, span.end]).collect::<Vec<_>>(),
        "added": (0..full.ids.len()).filter(|&at| full.special_tokens_mask[at]).collect::<Vec<_>>(),
        "bare": tokenizer.encode(text, false).unwrap().ids,
        "truncated": truncated.ids,
    })
}

fn decoding(tokenizer: &Tokenizer, ids: &Value) -> Value {
    let ids: Vec<u32> = serde_json::from_value(ids.clone()).unwrap();
    let decode = |how| tokenizer.decode(&ids, how).unwrap();
    json!({
        "ids": ids,
        "whole": decode(Decoding::default()),
        "plain": decode(Decoding { skip_special_tokens: true, ..Decoding::default() }),
        "tidy": decode(TIDY),
    })
}

fn compare(major: u32, from_hub: bool) {
    let mut differences = Vec::new();
    let mut compared = 0;
    for case in recorded(major) {
        if case["name"].as_str().unwrap().contains('/') != from_hub {
            continue;
        }
        let folder = folder(case);
        let repository = folder.open();
        let tokenizer = repository.tokenizer();
        let tokenizer = tokenizer.unwrap_or_else(|error| panic!("{}: {error}", case["name"]));
        differences.extend(repository.account().unused());
        let mut check = |ours: Value, theirs: &Value| {
            compared += 1;
            for (key, value) in theirs.as_object().unwrap() {
                if ours[key] != *value {
                    differences
                        .push(format!("{} {key}:\n  {}\n  {value}", case["name"], ours[key]));
                }
            }
        };
        check(facts(&tokenizer), &case["facts"]);
        let length = case["truncate_to"].as_u64().unwrap() as usize;
        for theirs in case["encodings"].as_array().unwrap() {
            check(encoding(&tokenizer, theirs["text"].as_str().unwrap(), length), theirs);
        }
        for theirs in case["decodings"].as_array().unwrap() {
            check(decoding(&tokenizer, &theirs["ids"]), theirs);
        }
    }
    assert!(compared > 0);
    assert!(differences.is_empty(), "ours, then the reference's:\n{}", differences.join("\n"));
}

#[test]
fn tiny_vocabularies_equal_version_4() {
    compare(4, false);
}

#[test]
fn tiny_vocabularies_equal_version_5() {
    compare(5, false);
}

#[test]
fn hub_models_equal_version_4() {
    compare(4, true);
}

#[test]
fn hub_models_saved_again_equal_version_5() {
    compare(5, true);
}

fn streamed(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32], how: Decoding) -> Vec<String> {
    let mut stream = tokenizer.stream(prompt, how);
    let mut pieces: Vec<_> = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
    pieces.push(stream.rest().unwrap());
    pieces
}

#[test]
fn a_stream_joins_to_the_whole_text() {
    let mut random = fastrand::Rng::with_seed(1);
    let older = ["t5", "llama declared", "llama no prefix", "gpt2", "bart", "marian", "byt5 added"];
    let newer = ["gpt2", "llama", "byt5", "m2m100"];
    for (major, name) in older.map(|it| (4, it)).into_iter().chain(newer.map(|it| (5, it))) {
        let tokenizer = case(major, name).open().tokenizer().unwrap();
        let text = tokenizer.encode("🙂 é日 it 's , n't ' \u{fffd}\n </s> x", true).unwrap().ids;
        for _ in 0..250 {
            let mut ids = Vec::new();
            for _ in 0..4 {
                ids.extend(text.iter().skip(random.usize(..text.len())).take(random.usize(..9)));
                ids.extend(random.bool().then(|| random.u32(..tokenizer.vocab_size() as u32 + 30)));
            }
            let how = Decoding {
                skip_special_tokens: random.bool(),
                clean_up_tokenization_spaces: random.bool(),
            };
            let whole = tokenizer.decode(&ids, how).unwrap();
            assert_eq!(streamed(&tokenizer, &[], &ids, how).concat(), whole, "{name} {ids:?}");
        }
    }
}

#[test]
fn a_character_is_given_out_when_its_last_byte_arrives() {
    let tokenizer = named("gpt2");
    let ids = tokenizer.encode("a🙂", false).unwrap().ids;
    assert_eq!(streamed(&tokenizer, &[], &ids, Decoding::default()), ["a", "", "", "", "🙂", ""]);
}

#[test]
fn a_primed_stream_keeps_its_leading_space() {
    for name in ["t5", "llama"] {
        let tokenizer = named(name);
        let ids = tokenizer.encode("the Work", false).unwrap().ids;
        assert_eq!(streamed(&tokenizer, &[], &ids, TIDY).concat(), "the Work");
        for prompt in ["of", "of 🙂"] {
            let prompt = tokenizer.encode(prompt, true).unwrap().ids;
            assert_eq!(streamed(&tokenizer, &prompt, &ids, TIDY).concat(), " the Work");
        }
    }
}

#[test]
fn token_bytes_spell_the_text() {
    let text: String = (0..0x180).filter_map(char::from_u32).chain(" the 日🙂".chars()).collect();
    for name in ["gpt2", "llama no prefix"] {
        let tokenizer = named(name);
        let ids = tokenizer.encode(&text, false).unwrap().ids;
        let bytes: Vec<_> = ids.iter().flat_map(|&id| tokenizer.token_bytes(id).unwrap()).collect();
        assert_eq!(bytes, text.as_bytes());
        assert_eq!(tokenizer.token_bytes(u32::MAX), None);
    }
}

#[test]
fn truncation_never_drops_the_added_tokens() {
    let tokenizer = named("bart");
    let mut encoding = tokenizer.encode("the Work", true).unwrap();
    encoding.truncate(0, Side::Right);
    assert_eq!(encoding, tokenizer.encode("", true).unwrap());
}

#[test]
fn a_panic_in_the_library_fails_one_text() {
    // The library indexes into this empty table for any character.
    let mut saved = cases("tokenizers/padded.json").remove(0);
    saved["added_tokens"] = json!([{"id": 2, "content": "</s>", "special": true}]);
    saved["normalizer"] = json!({"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="});
    let tokenizer =
        Folder::new("falcon").json("tokenizer.json", &saved).open().tokenizer().unwrap();
    fails(tokenizer.encode("a", true), &["cannot be tokenized", "out of bounds"]);
    assert_eq!(tokenizer.encode("</s>", true).unwrap().ids, [2]);
}

#[test]
fn a_text_may_have_one_gap() {
    fails(named("code llama").encode("a<FILL_ME>b<FILL_ME>", true), &["<FILL_ME> 2 times"]);
}

#[test]
fn only_a_language_has_a_languages_id() {
    for (name, token) in [("m2m100", "__fr__"), ("nllb saved", "<mask>"), ("t5", "</s>")] {
        assert_eq!(named(name).language_id(token), None);
    }
}

#[test]
fn m2m100_refuses_a_language_that_it_lacks_and_a_token_in_a_languages_place() {
    let load =
        |config| case(4, "m2m100 wmt21").json("tokenizer_config.json", &config).open().tokenizer();
    fails(load(json!({"src_lang": "en_XX"})), &["src_lang", "en_XX"]);
    fails(load(json!({"additional_special_tokens": ["<new>"]})), &["<new>", "__af__"]);
}

fn configured(config: Value) -> Folder {
    let folder = Folder::new("llama").copy("tokenizer.json", "tokenizers/llama.json");
    folder.json("tokenizer_config.json", &config)
}

#[test]
fn what_only_transformers_can_do_is_refused_by_name() {
    let sampled = json!({"enable_sampling": true});
    let plain = json!({"tokenizer_class": "TokenizersBackend"});
    for (folder, name) in [
        (configured(json!({"tokenizer_class": "BertweetTokenizer"})), "BertweetTokenizer"),
        (configured(json!({"tokenizer_class": "XLNetTokenizerFast"})), "XLNetTokenizerFast"),
        (
            configured(json!({"tokenizer_class": "M2M100Tokenizer", "language_codes": "all"})),
            "language_codes",
        ),
        (
            Folder::new("m2m_100")
                .json("tokenizer_config.json", &json!({"tokenizer_class": "NllbTokenizer"}))
                .write("sentencepiece.bpe.model", ""),
            "sentencepiece.bpe.model",
        ),
        (configured(json!({"fast_tokenizer_files": ["tokenizer.4.0.json"]})), "fast_tokenizer"),
        (configured(json!({"backend": "tokenizers", "sanitize_control_tokens": true})), "sanitize"),
        (
            configured(json!({"tokenizer_class": "MarianTokenizer", "sp_model_kwargs": sampled})),
            "sp_model_kwargs",
        ),
        (
            Folder::new("mistral").json("tokenizer_config.json", &plain).write("tekken.json", "{}"),
            "tekken.json",
        ),
    ] {
        let repository = folder.open();
        assert!(Tokenizer::lack(&repository, false).unwrap().unwrap().contains(name));
        fails(repository.tokenizer(), &[name, "fallback"]);
    }
}

#[test]
fn a_tokenizers_own_code_is_run_if_trusted_and_else_reported() {
    let folder = configured(json!({"auto_map": {"AutoTokenizer": ["own.Tokenizer", null]}}));
    let repository = folder.open();
    assert!(Tokenizer::lack(&repository, true).unwrap().unwrap().contains("code of its own"));
    assert_eq!(Tokenizer::lack(&repository, false).unwrap(), None);
    repository.tokenizer().unwrap();
    assert_eq!(repository.account().unused(), ["nothing uses `auto_map` in tokenizer_config.json"]);
}

#[test]
fn every_file_and_unknown_key_is_accounted_for() {
    let mut saved = cases("tokenizers/llama.json").remove(0);
    saved["notes"] = json!("");
    let folder = configured(json!({"add_bos": true, "padding_side": "left"}))
        .json("tokenizer.json", &saved)
        .json("special_tokens_map.json", &json!({"eos": "</s>"}))
        .json("added_tokens.json", &json!({}))
        .write("chat_template.jinja", "")
        .write("additional_chat_templates/tool_use.jinja", "");
    let repository = folder.open();
    repository.tokenizer().unwrap();
    assert_eq!(repository.account().files(), repository.names().unwrap());
    assert_eq!(
        repository.account().unused(),
        [
            "nothing uses `eos` in special_tokens_map.json",
            "nothing uses `notes` in tokenizer.json",
            "nothing uses `add_bos` in tokenizer_config.json",
        ]
    );
}

#[test]
fn missing_and_damaged_files_are_named() {
    let load = |folder: Folder| folder.open().tokenizer();
    fails(load(Folder::new("t5")), &["tokenizer.json", "spiece.model"]);
    fails(load(Folder::new("gpt2").copy("vocab.json", "tokenizers/vocab.json")), &["merges.txt"]);
    for (model_type, file) in [("t5", "spiece.model"), ("llama", "tokenizer.json")] {
        fails(load(Folder::new(model_type).write(file, LFS_POINTER)), &[file, "git lfs pull"]);
    }
    for (file, from) in [("tokenizer.model", "bpe.model"), ("tokenizer.json", "llama.json")] {
        let bytes = fs::read(fixture("tokenizers").join(from)).unwrap();
        for length in (0..bytes.len() / 2).step_by(97) {
            fails(load(Folder::new("llama").write(file, &bytes[..length])), &[file]);
        }
    }
    let vocab = || Folder::new("gpt2").copy("vocab.json", "tokenizers/vocab.json");
    fails(load(vocab().write("merges.txt", "#\na b c\n")), &["merges.txt", "line 2"]);
    fails(load(vocab().write("merges.txt", "#\nzzz qqq\n")), &["merges.txt", "zzz"]);
    let config = json!({"extra_ids": 1u64 << 40});
    fails(load(Folder::new("t5").json("tokenizer_config.json", &config)), &["extra_ids", "limit"]);
}
