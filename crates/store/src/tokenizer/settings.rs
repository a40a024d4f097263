//! What `tokenizer_config.json` and its companions say, with each tokenizer class's defaults.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::Side;
use super::class::{Class, ROLES, m2m100_languages};
use super::keys::{self, CONFIG};
use crate::error::{Error, Result};
use crate::{Major, Repository};

/// In transformers 4, the key for the list of special tokens that have no role.
pub const ADDITIONAL: &str = "additional_special_tokens";
/// In transformers 5, the key for the list of special tokens that have no role. In both versions it
/// may instead hold an object of tokens with model-specific roles.
pub const EXTRA: &str = "extra_special_tokens";
const MAP: &str = "special_tokens_map.json";
/// The most tokens that a number in the settings may ask for.
const MAX_NUMBERED_TOKENS: u64 = 100_000;

pub struct Settings {
    pub major: Major,
    pub class: Class,
    pub config: Map<String, Value>,
    /// Added tokens by the id they were saved with.
    pub declared: BTreeMap<u32, AddedToken>,
    /// Whether there is an `added_tokens_decoder`. Without one, the other files declare the added
    /// tokens.
    has_decoder: bool,
}

impl Settings {
    pub fn read(repository: &Repository) -> Result<Self> {
        let name = repository.name();
        let mut config: Map<_, _> = repository.parse(CONFIG)?.unwrap_or_default();
        keys::report_unused(repository, CONFIG, &config);
        let decoder = config.remove("added_tokens_decoder");
        let (class, major) = keys::judge(repository, &config)?.map_err(|why| {
            Error::Model(format!("only the Python fallback can serve {name}: {why}"))
        })?;
        let has_extra = config.get(EXTRA).is_some_and(|extra| {
            extra.get(0).is_some() || extra.as_object().is_some_and(|roles| !roles.is_empty())
        });
        if major == Major::Five
            && !has_extra
            && let Some(tokens) = config.remove(ADDITIONAL)
        {
            config.insert(EXTRA.into(), tokens);
        }
        let has_decoder = decoder.is_some();
        let mut settings = Self { major, class, config, declared: BTreeMap::new(), has_decoder };
        let invalid = |problem| Error::Model(format!("{CONFIG} of {name}: {problem}"));
        match decoder {
            None => settings.read_companions(repository)?,
            Some(decoder) => {
                let declared = decoder.as_object().and_then(|tokens| {
                    tokens.iter().map(|(id, token)| id.parse().ok().zip(parse(token))).collect()
                });
                let problem = "added_tokens_decoder must map ids to tokens";
                settings.declared = declared.ok_or_else(|| invalid(problem.to_owned()))?;
            }
        }
        for (key, count) in [("extra_ids", settings.extra_ids()), ("offset", settings.offset())] {
            if count > MAX_NUMBERED_TOKENS {
                return Err(invalid(format!(
                    "{key} is {count}; the limit is {MAX_NUMBERED_TOKENS}"
                )));
            }
        }
        Ok(settings)
    }

    pub fn empty() -> Self {
        let (major, class) = (Major::Five, Class::Plain);
        Self { major, class, config: Map::new(), declared: BTreeMap::new(), has_decoder: false }
    }

    fn read_companions(&mut self, repository: &Repository) -> Result<()> {
        let map: Map<_, _> = repository.parse(MAP)?.unwrap_or_default();
        keys::report_unused(repository, MAP, &map);
        let list = if self.major == Major::Four { ADDITIONAL } else { EXTRA };
        for (key, mut value) in map {
            if let (true, Value::Array(tokens)) = (key == list, &mut value) {
                tokens.splice(..0, self.list(list).iter().cloned());
            }
            self.config.insert(key, value);
        }
        let named = ROLES.iter().filter_map(|&role| self.config.get(role));
        let specials: Vec<_> = named.chain(self.list(list)).filter_map(parse).collect();
        let added: BTreeMap<String, u32> =
            repository.parse("added_tokens.json")?.unwrap_or_default();
        for (content, id) in added {
            let special = specials.iter().any(|token| token.content == content);
            self.declared.insert(id, AddedToken::from(content, special));
        }
        Ok(())
    }

    /// Takes in the `added_tokens` of `tokenizer.json`, if they count.
    pub fn declare(&mut self, tokens: &[Value]) {
        let numbered = |token: &Value| u32::try_from(token["id"].as_u64()?).ok().zip(parse(token));
        if !self.has_decoder {
            self.declared.extend(tokens.iter().filter_map(numbered));
        }
    }

    /// The text of the token that has a role, such as `eos_token`.
    pub fn token(&self, role: &str) -> Option<&str> {
        match self.config.get(role) {
            Some(given) => content(given).filter(|text| !text.is_empty()),
            None => self.class.default_token(role, self.major),
        }
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.config.get(key)?.as_bool()
    }

    /// The list under `key`. Empty if the key holds anything else.
    pub fn list(&self, key: &str) -> &[Value] {
        self.config.get(key).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// The token of the language that texts are taken to be in, if the class has such tokens.
    pub fn language(&self) -> Option<String> {
        let english = match self.class {
            Class::Mbart | Class::Mbart50 => "en_XX",
            Class::Nllb => "eng_Latn",
            Class::M2m100 => "en",
            _ => return None,
        };
        let code = self.config.get("src_lang").and_then(Value::as_str).unwrap_or(english);
        Some(self.class.language_token(code))
    }

    /// The codes of the languages that have a token each, in the order of their ids.
    pub fn languages(&self) -> Vec<&str> {
        match self.class {
            Class::M2m100 => {
                m2m100_languages(&self.config).unwrap_or_default().split_whitespace().collect()
            }
            // Checkpoints add languages of their own, so any added token like `fra_Latn` counts.
            Class::Nllb => {
                let is_code = |text: &&str| {
                    text.contains('_')
                        && text.chars().all(|it| it == '_' || it.is_ascii_alphanumeric())
                };
                self.declared.values().map(|token| token.content.as_str()).filter(is_code).collect()
            }
            class => class.languages().collect(),
        }
    }

    /// Whether the model takes `token_type_ids`, which tell the two texts of a pair apart.
    pub fn has_segments(&self) -> bool {
        self.gives("token_type_ids").unwrap_or(matches!(
            (self.class, self.major),
            (Class::Bert | Class::Deberta, _) | (Class::Albert | Class::Plain, Major::Four)
        ))
    }

    /// Whether the model gets this input from the tokenizer, if the settings list those.
    pub fn gives(&self, input: &str) -> Option<bool> {
        Some(self.config.get("model_input_names")?.as_array()?.iter().any(|name| name == input))
    }

    /// How many sentinels T5 and ByT5 add to their vocabularies.
    pub fn extra_ids(&self) -> u64 {
        let given = self.config.get("extra_ids").and_then(Value::as_u64);
        match self.class {
            Class::T5 => given.unwrap_or(100),
            Class::Byt5 => given.unwrap_or(125),
            _ => 0,
        }
    }

    /// How many tokens Pegasus puts after its first two.
    pub fn offset(&self) -> u64 {
        match self.class {
            Class::Pegasus => self.config.get("offset").and_then(Value::as_u64).unwrap_or(103),
            _ => 0,
        }
    }

    pub fn model_max_length(&self) -> Option<usize> {
        let length = match self.config.get("model_max_length") {
            None if self.class == Class::Marian => return Some(512),
            length => length.or(self.config.get("max_len"))?.as_f64()?,
        };
        // transformers writes 1e30 for "no limit".
        (1.0..1e15).contains(&length).then_some(length as usize)
    }

    pub fn truncation_side(&self) -> Side {
        match self.config.get("truncation_side").and_then(Value::as_str) {
            Some(side) if side.eq_ignore_ascii_case("left") => Side::Left,
            _ => Side::Right,
        }
    }
}

pub fn parse(value: &Value) -> Option<AddedToken> {
    parse_as(value, value["special"] == true)
}

/// A token saved as text, or as an object with any of its flags.
pub fn parse_as(value: &Value, special: bool) -> Option<AddedToken> {
    let token = AddedToken::from(content(value)?, special)
        .single_word(value["single_word"] == true)
        .lstrip(value["lstrip"] == true)
        .rstrip(value["rstrip"] == true);
    Some(token.normalized(value["normalized"].as_bool().unwrap_or(!special)))
}

pub fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}
