//! A tokenizer's special tokens, and how each version of transformers registers them.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::class::{Class, INFILLING, ROLES};
use super::settings::{ADDITIONAL, EXTRA, Settings, parse_as};
use crate::Major;

struct Special {
    /// The token's role, such as `eos_token`. `None` for an additional special token.
    role: Option<String>,
    token: AddedToken,
    /// Whether it was given as text with no flags. It then leaves a token that is already
    /// registered as it is.
    bare: bool,
}

impl Special {
    fn new(role: Option<&str>, value: &Value) -> Option<Self> {
        let token = parse_as(value, true).filter(|token| !token.content.is_empty())?;
        Some(Self { role: role.map(String::from), token, bare: value.is_string() })
    }
}

/// A tokenizer's special tokens, in the order in which new tokens get their ids.
pub struct Specials<'a> {
    settings: &'a Settings,
    tokens: Vec<Special>,
}

impl<'a> Specials<'a> {
    /// `reserved` holds a SentencePiece model's own tokens, if the vocabulary comes from one.
    pub fn new(settings: &'a Settings, reserved: Option<&[AddedToken]>) -> Self {
        let mut tokens: Vec<_> = ROLES.iter().filter_map(|role| named(settings, role)).collect();
        let own = own_roles(settings);
        let unnamed = unnamed(settings, reserved);
        tokens.extend(
            if settings.major == Major::Four { [unnamed, own] } else { [own, unnamed] }
                .into_iter()
                .flatten(),
        );
        Self { settings, tokens }
    }

    /// In transformers 4, a slow tokenizer gives each of its named tokens flags, which then replace
    /// any others.
    pub fn adopt_slow_flags(&mut self) {
        for special in &mut self.tokens {
            special.bare &= special.role.is_none();
        }
    }

    /// The tokens to register, in order, with a tokenizer that already has `registered`.
    pub fn to_add(&self, registered: &[AddedToken]) -> Vec<AddedToken> {
        let Settings { major, class, declared, .. } = self.settings;
        let registered: HashMap<_, _> = registered.iter().map(|it| (&*it.content, it)).collect();
        let new = declared.values().filter(|it| registered.get(&*it.content) != Some(it));
        let mut tokens: Vec<_> = new.cloned().collect();
        let declared = declared.values().map(|token| &*token.content);
        let present: HashSet<_> = declared.chain(registered.keys().copied()).collect();
        let mut special = HashSet::new();
        for Special { token, bare, .. } in &self.tokens {
            let is_first = special.insert(&*token.content);
            let replaces = !bare && *major == Major::Four && !class.is_slow();
            if is_first && (replaces || !present.contains(&*token.content)) {
                tokens.push(token.clone());
            }
        }
        if *major == Major::Five && !class.is_slow() {
            let named = self.tokens.iter().filter(|special| special.role.is_some());
            special = named.map(|special| &*special.token.content).collect();
        }
        for token in &mut tokens {
            // A slow tokenizer's decoding goes by the lists, and not by a token's own flag.
            token.special = special.contains(&*token.content) || token.special && !class.is_slow();
            // In 4, registering a token again cannot change whether it is matched before
            // normalizing if it is special, and otherwise can only make it so.
            if let (Major::Four, Some(old)) = (major, registered.get(&*token.content)) {
                token.normalized = old.normalized && (old.special || token.normalized);
            }
        }
        if (*major, *class) == (Major::Five, Class::Qwen) {
            tokens.extend(self.tokens.iter().map(|it| AddedToken::from(&it.token.content, true)));
        }
        if (*major, *class) == (Major::Five, Class::Cohere) {
            tokens.extend(self.tokens.iter().map(|it| it.token.clone().special(true)));
        }
        tokens
    }

    /// transformers' `special_tokens_map`, which chat templates see.
    pub fn template_variables(&self) -> Map<String, Value> {
        let mut variables = Map::new();
        let mut unnamed = Vec::new();
        for Special { role, token, .. } in &self.tokens {
            match role {
                Some(role) => drop(variables.insert(role.clone(), token.content.clone().into())),
                None => unnamed.push(token.content.clone()),
            }
        }
        if self.settings.major == Major::Four && !unnamed.is_empty() {
            variables.insert(ADDITIONAL.into(), unnamed.into());
        }
        variables
    }
}

fn named(settings: &Settings, role: &str) -> Option<Special> {
    let given = settings.config.get(role);
    let mut special = Special::new(Some(role), given.unwrap_or(&settings.token(role).into()))?;
    let declared = settings.declared.values().rfind(|it| it.content == special.token.content);
    let token = special.token.clone();
    let flagged = match (settings.class, settings.major, role) {
        _ if declared.is_some() && given.is_some() => declared.cloned(),
        _ if !special.bare => None,
        (Class::Byt5, ..) => Some(token.lstrip(true).rstrip(true)),
        // The mask takes in the space before it, as fairseq's does.
        (Class::Roberta | Class::Mbart50, Major::Four, "mask_token")
        | (Class::Nllb, _, "mask_token") => Some(token.lstrip(true).normalized(true)),
        (Class::XlmRoberta | Class::Albert, Major::Four, "mask_token")
        | (Class::Camembert | Class::Mbart | Class::Mbart50 | Class::Mpnet, _, "mask_token") => {
            Some(token.lstrip(true))
        }
        _ => None,
    };
    if let Some(token) = flagged {
        special.token = token;
        special.bare = false;
    }
    Some(special)
}

/// The tokens that have roles of the model's own, such as `image_token`.
fn own_roles(settings: &Settings) -> Vec<Special> {
    let config = &settings.config;
    let object = |key| config.get(key).and_then(Value::as_object).into_iter().flatten();
    let special = |(role, token): (&String, &Value)| Special::new(Some(role), token);
    let mut tokens = Vec::new();
    if settings.major == Major::Five {
        tokens.extend(INFILLING.iter().filter_map(|(role, _)| named(settings, role)));
        let is_own = |key: &str| key.ends_with("_token") && !ROLES.contains(&key);
        tokens.extend(config.iter().filter(|(key, _)| is_own(key)).filter_map(special));
        tokens.extend(object("model_specific_special_tokens").filter_map(special));
    }
    tokens.extend(object(EXTRA).filter_map(special));
    tokens
}

/// The tokens that have no role: those that the settings list, and then the class's.
fn unnamed(settings: &Settings, reserved: Option<&[AddedToken]>) -> Vec<Special> {
    let listed = |key| settings.list(key).iter().filter_map(|token| Special::new(None, token));
    let is_five = settings.major == Major::Five;
    if is_five && settings.config.get(EXTRA).is_some_and(|extra| !extra.is_object()) {
        return listed(EXTRA).collect();
    }
    let mut tokens: Vec<_> = match reserved.filter(|_| is_five) {
        Some(reserved) => {
            let special = |token| Special { role: None, token, bare: false };
            reserved.iter().cloned().map(special).collect()
        }
        None => listed(ADDITIONAL).collect(),
    };
    let has_sentinels = tokens.iter().any(|it| it.token.content.contains("<extra_id_"));
    let token = |role| settings.token(role).map(String::from);
    let more: Vec<String> = match settings.class {
        Class::T5 | Class::Byt5 if !has_sentinels => {
            (0..settings.extra_ids()).map(|n| format!("<extra_id_{n}>")).collect()
        }
        Class::Pegasus => {
            let spare = (2..settings.offset()).map(|n| format!("<unk_{n}>"));
            token("mask_token_sent").into_iter().chain(spare).collect()
        }
        Class::CodeLlama => INFILLING[..4].iter().filter_map(|(role, _)| token(role)).collect(),
        Class::Camembert if tokens.is_empty() => {
            ["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"].map(String::from).into()
        }
        class => class.languages().map(String::from).collect(),
    };
    tokens.extend(more.into_iter().filter_map(|token| Special::new(None, &token.into())));
    tokens
}
