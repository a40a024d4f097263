//! `adapter_config.json`. Which modules an adapter changes is left to its tensors.

use regex::Regex;
use serde_json::{Map, Value};

use super::MERGE;

/// Keys that are read, or that change no answer once the tensors are known. PEFT keeps adding
/// variants, so any other key that is set is refused.
const KNOWN_KEYS: &str = "
    peft_type task_type base_model_name_or_path revision auto_mapping peft_version inference_mode
    r lora_alpha use_rslora rank_pattern alpha_pattern use_dora lora_bias bias modules_to_save
    trainable_token_indices ensure_weight_tying modules_to_tie target_modules_to_tie
    target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out lora_dropout
    init_lora_weights eva_config loftq_config corda_config megatron_config megatron_core
    qalora_group_size runtime_config merge_weights";
/// The values of `init_lora_weights` that leave the base as it is. With the others, PEFT rewrites
/// the base as it loads the adapter.
const PLAIN_INITIALIZATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
const MAX_PATTERNS: usize = 4096;
/// PEFT's default for both `r` and `lora_alpha`.
const USUAL: f64 = 8.0;

#[derive(Debug)]
pub struct Config {
    json: Value,
    rank: PerModule,
    alpha: PerModule,
    is_rank_stabilized: bool,
    pub is_dora: bool,
    ties_weights: bool,
}

/// A number, and those that take its place in the modules that a pattern matches.
#[derive(Debug)]
struct PerModule {
    usual: f64,
    patterns: Vec<(Regex, f64)>,
}

impl Config {
    /// Fails, with a clause that names the key, on anything but plain LoRA, rsLoRA and DoRA.
    pub fn new(json: Value) -> Result<Self, String> {
        let keys = json.as_object().ok_or("it must hold a JSON object")?;
        refuse_variants(keys)?;
        let flag = |key: &str| match &json[key] {
            Value::Null => Ok(false),
            value => value.as_bool().ok_or_else(|| must_be(key, value, "true or false")),
        };
        Ok(Self {
            rank: PerModule::read(&json, "r", "rank_pattern")?,
            alpha: PerModule::read(&json, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilized: flag("use_rslora")?,
            is_dora: flag("use_dora")?,
            ties_weights: flag("ensure_weight_tying")?,
            json,
        })
    }

    pub fn rank(&self, module: &str) -> usize {
        self.rank.of(module) as usize
    }

    /// What `B·A` is multiplied by.
    pub fn scale(&self, module: &str) -> f32 {
        let rank = self.rank.of(module);
        (self.alpha.of(module) / if self.is_rank_stabilized { rank.sqrt() } else { rank }) as f32
    }

    /// Whether PEFT trained a copy of a table, which those that were tied to it do not see.
    pub fn has_own_copy(&self, module: &str) -> bool {
        let saved = self.json["modules_to_save"].as_array().into_iter().flatten();
        let paths = module.match_indices('.').map(|(dot, _)| &module[..dot]).chain([module]);
        let is_saved = |ending| paths.clone().any(|path| path.ends_with(ending));
        !self.ties_weights && saved.filter_map(Value::as_str).any(is_saved)
    }

    /// The tokens whose rows were trained in a table.
    pub fn trained_tokens(&self, module: &str) -> Option<Vec<usize>> {
        let list = match &self.json["trainable_token_indices"] {
            // A head that is tied to the embeddings need not be listed.
            Value::Object(lists) => {
                let own = lists.iter().find(|(ending, _)| module.ends_with(ending.as_str()));
                own.or(lists.iter().next())?.1
            }
            list => list,
        };
        list.as_array()?.iter().map(|token| Some(token.as_u64()? as usize)).collect()
    }
}

impl PerModule {
    fn read(json: &Value, key: &str, patterns_key: &str) -> Result<Self, String> {
        let number = |key, value: &Value| value.as_f64().ok_or(must_be(key, value, "a number"));
        let usual = json.get(key).map_or(Ok(USUAL), |value| number(key, value))?;
        let entries = match &json[patterns_key] {
            Value::Null => &Map::new(),
            Value::Object(entries) if entries.len() <= MAX_PATTERNS => entries,
            other => {
                let expected = format!("an object of at most {MAX_PATTERNS} patterns");
                return Err(must_be(patterns_key, other, &expected));
            }
        };
        let compile = |(pattern, value): (&String, &Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|_| {
                format!(
                    "`{patterns_key}` has `{pattern:.200}`, which is no plain regular expression"
                )
            });
            Ok((regex?, number(patterns_key, value)?))
        };
        Ok(Self { usual, patterns: entries.iter().map(compile).collect::<Result<_, String>>()? })
    }

    fn of(&self, module: &str) -> f64 {
        let matched = self.patterns.iter().find(|(pattern, _)| pattern.is_match(module));
        matched.map_or(self.usual, |&(_, number)| number)
    }
}

fn refuse_variants(keys: &Map<String, Value>) -> Result<(), String> {
    let kind = keys.get("peft_type").unwrap_or(&Value::Null);
    if kind != "LORA" {
        return Err(format!("{}; {MERGE}", must_be("peft_type", kind, "\"LORA\"")));
    }
    if let Some(Value::String(name)) = keys.get("init_lora_weights")
        && !PLAIN_INITIALIZATIONS.contains(&name.to_lowercase().as_str())
    {
        return Err(format!(
            "`init_lora_weights` is \"{name:.80}\", which may change the base's own weights; {MERGE}"
        ));
    }
    let is_set = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    };
    let is_known = |key: &str| KNOWN_KEYS.split_whitespace().any(|known| known == key);
    match keys.iter().find(|(key, value)| is_set(value) && !is_known(key)) {
        Some((key, _)) => Err(format!("`{key:.80}` is set, and is not supported; {MERGE}")),
        None => Ok(()),
    }
}

fn must_be(key: &str, value: &Value, expected: &str) -> String {
    format!("`{key}` is {:.80}, but must be {expected}", value.to_string())
}
