//! What `tokenizer_config.json` and its companions say, with each tokenizer class's defaults.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::Side;
use super::class::Class;
use crate::error::{Error, Result};
use crate::{Major, Repository};

pub const CONFIG: &str = "tokenizer_config.json";
const ADDITIONAL: &str = "additional_special_tokens";
/// In the order in which new tokens get their ids.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const MAX_EXTRA_IDS: u64 = 100_000;

/// A special token as the settings give it.
struct Special {
    /// One of [`ROLES`], a role of the model's own, or [`ADDITIONAL`].
    role: String,
    token: AddedToken,
    /// Given as text alone, so it leaves a token that is already registered as it is.
    bare: bool,
}

pub struct Settings {
    pub major: Major,
    pub class: Class,
    pub config: Map<String, Value>,
    /// Added tokens by the id they were saved with.
    pub declared: BTreeMap<u32, AddedToken>,
    /// Saved before `added_tokens_decoder` existed, so the companion files count.
    older_format: bool,
    specials: Vec<Special>,
}

impl Settings {
    pub fn read(repository: &Repository) -> Result<Self> {
        let mut config: Map<_, _> = repository.parse(CONFIG)?.unwrap_or_default();
        let class = Class::of(&config, repository.config()).unwrap_or_else(|name| {
            tracing::warn!("unknown tokenizer class {name}: using tokenizer.json as it is");
            Class::Plain
        });
        let major = Major::of_tokenizer(repository.config(), &config.clone().into());
        let decoder = config.remove("added_tokens_decoder");
        let older_format = decoder.is_none();
        let mut settings = Self {
            major,
            class,
            config,
            declared: BTreeMap::new(),
            older_format,
            specials: Vec::new(),
        };
        let invalid =
            |problem| Error::Model(format!("{CONFIG} of {}: {problem}", repository.name()));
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
        if settings.extra_ids() > MAX_EXTRA_IDS {
            let count = settings.extra_ids();
            return Err(invalid(format!("extra_ids is {count}; the limit is {MAX_EXTRA_IDS}")));
        }
        Ok(settings)
    }

    fn read_companions(&mut self, repository: &Repository) -> Result<()> {
        let map: Map<_, _> = repository.parse("special_tokens_map.json")?.unwrap_or_default();
        for (key, mut value) in map {
            if let (ADDITIONAL, Value::Array(tokens)) = (&*key, &mut value) {
                tokens.splice(..0, self.additional().iter().cloned());
            }
            self.config.insert(key, value);
        }
        let named = ROLES.iter().filter_map(|&role| self.config.get(role));
        let specials: Vec<_> = named.chain(self.additional()).filter_map(parse).collect();
        let added: BTreeMap<String, u32> =
            repository.parse("added_tokens.json")?.unwrap_or_default();
        for (content, id) in added {
            let special = specials.iter().any(|token| token.content == content);
            self.declared.insert(id, AddedToken::from(content, special));
        }
        Ok(())
    }

    /// Settles the special tokens, now that those of `tokenizer.json` are known.
    pub fn settle(&mut self, in_file: impl Iterator<Item = (u32, AddedToken)>) {
        if self.older_format {
            self.declared.extend(in_file);
        }
        let named = ROLES.into_iter().zip(self.class.default_tokens());
        let named = named.filter_map(|(role, default)| self.named(role, default));
        let mut specials: Vec<_> = named.collect();
        specials
            .extend(self.additional().iter().filter_map(|token| Special::new(ADDITIONAL, token)));
        specials.extend(
            self.class.languages().filter_map(|code| Special::new(ADDITIONAL, &code.into())),
        );
        if !specials.iter().any(|special| special.token.content.contains("<extra_id_")) {
            let sentinels = (0..self.extra_ids()).map(|n| json!(format!("<extra_id_{n}>")));
            specials.extend(sentinels.filter_map(|token| Special::new(ADDITIONAL, &token)));
        }
        let own = self.config.get("extra_special_tokens").and_then(Value::as_object);
        specials.extend(
            own.into_iter().flatten().filter_map(|(role, token)| Special::new(role, token)),
        );
        self.specials = specials;
    }

    fn named(&self, role: &str, default: &str) -> Option<Special> {
        let given = self.config.get(role);
        let mut special = Special::new(role, given.unwrap_or(&default.into()))?;
        let declared = self.declared.values().rfind(|token| token.content == special.token.content);
        if let Some(token) = declared.filter(|_| given.is_some()) {
            (special.token, special.bare) = (token.clone(), false);
        } else if special.bare && role == "mask_token" && self.class.mask_takes_space() {
            let is_normalized = !matches!(self.class, Class::XlmRoberta | Class::Mbart);
            special.token = special.token.lstrip(true).normalized(is_normalized);
            special.bare = false;
        }
        Some(special)
    }

    /// A slow tokenizer gives each of its named tokens flags, which then replace any others.
    pub fn adopt_slow_tokens(&mut self) {
        for special in &mut self.specials {
            special.bare &= special.role == ADDITIONAL;
        }
    }

    /// The tokens to register, in order, with a tokenizer that already has `registered`.
    pub fn tokens_to_add(&self, registered: &[AddedToken]) -> Vec<AddedToken> {
        let new = self.declared.values().filter(|token| !registered.contains(token));
        let mut tokens: Vec<_> = new.cloned().collect();
        for (index, Special { token, bare, .. }) in self.specials.iter().enumerate() {
            let same = |other: &AddedToken| other.content == token.content;
            let repeated = self.specials[..index].iter().any(|earlier| same(&earlier.token));
            if !(repeated || *bare && registered.iter().chain(&tokens).any(same)) {
                tokens.push(token.clone());
            }
        }
        for token in &mut tokens {
            token.special |=
                self.specials.iter().any(|special| special.token.content == token.content);
            // In the reference, registering a token again cannot change whether it is matched
            // before normalizing if it is special, and otherwise can only make it so.
            if let Some(old) = registered.iter().find(|old| old.content == token.content) {
                token.normalized = old.normalized && (old.special || token.normalized);
            }
        }
        tokens
    }

    /// The text of the token that has a role, such as `eos_token`.
    pub fn special(&self, role: &str) -> Option<&str> {
        let special = self.specials.iter().find(|special| special.role == role)?;
        Some(&special.token.content)
    }

    /// transformers' `special_tokens_map`, which chat templates see.
    pub fn template_variables(&self) -> Map<String, Value> {
        let (additional, named): (Vec<_>, Vec<_>) =
            self.specials.iter().partition(|special| special.role == ADDITIONAL);
        let text = |special: &Special| Value::from(&*special.token.content);
        let mut variables: Map<_, _> =
            named.into_iter().map(|special| (special.role.clone(), text(special))).collect();
        if !additional.is_empty() {
            variables.insert(ADDITIONAL.into(), additional.into_iter().map(text).collect());
        }
        variables
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.config.get(key)?.as_bool()
    }

    /// The code of the language that texts are taken to be in, if the class has such codes.
    pub fn language(&self) -> Option<&str> {
        self.class.languages().next()?;
        Some(self.config.get("src_lang").and_then(Value::as_str).unwrap_or("en_XX"))
    }

    /// Whether the model is told which text of a pair each token is from.
    pub fn has_segments(&self) -> bool {
        match self.config.get("model_input_names").and_then(Value::as_array) {
            Some(names) => names.iter().any(|name| name == "token_type_ids"),
            None => {
                self.class == Class::Bert || (self.class, self.major) == (Class::Plain, Major::Four)
            }
        }
    }

    /// How many sentinels T5 adds to its vocabulary.
    pub fn extra_ids(&self) -> u64 {
        match self.class {
            Class::T5 => self.config.get("extra_ids").and_then(Value::as_u64).unwrap_or(100),
            _ => 0,
        }
    }

    pub fn model_max_length(&self) -> Option<usize> {
        let length =
            self.config.get("model_max_length").or(self.config.get("max_len"))?.as_f64()?;
        // transformers writes 1e30 for "no limit".
        (1.0..1e15).contains(&length).then_some(length as usize)
    }

    pub fn truncation_side(&self) -> Side {
        match self.config.get("truncation_side").and_then(Value::as_str) {
            Some(side) if side.eq_ignore_ascii_case("left") => Side::Left,
            _ => Side::Right,
        }
    }

    fn additional(&self) -> &[Value] {
        self.config.get(ADDITIONAL).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }
}

impl Special {
    fn new(role: &str, value: &Value) -> Option<Self> {
        let token = parse_as(value, true).filter(|token| !token.content.is_empty())?;
        Some(Self { role: role.into(), token, bare: value.is_string() })
    }
}

pub fn parse(value: &Value) -> Option<AddedToken> {
    parse_as(value, value["special"] == true)
}

/// A token saved as text, or as an object with any of its flags.
fn parse_as(value: &Value, special: bool) -> Option<AddedToken> {
    let token = AddedToken::from(value.as_str().or(value["content"].as_str())?, special)
        .single_word(value["single_word"] == true)
        .lstrip(value["lstrip"] == true)
        .rstrip(value["rstrip"] == true);
    Some(token.normalized(value["normalized"].as_bool().unwrap_or(!special)))
}
