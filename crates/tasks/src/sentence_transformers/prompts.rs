//! The texts that a model wants before its inputs, such as `query: `.

use store::Major;

use super::keys::Keys;
use crate::error::{Error, StartError};
use crate::parameters::value::shorten;
use crate::sentence_settings::SentenceSettings;

/// sentence-transformers gives every model these two, empty unless the model says more.
const ALWAYS: [&str; 2] = ["query", "document"];

/// The prompt of one request.
#[derive(Default)]
pub struct Prompt {
    pub text: Option<String>,
    /// How many of an input's first tokens the pooling leaves out for its sake.
    pub skipped: usize,
}

pub struct Prompts {
    named: Vec<(String, Option<String>)>,
    default_name: Option<String>,
    default_text: Option<String>,
}

impl Prompts {
    pub fn of_operator(settings: &SentenceSettings) -> Self {
        let SentenceSettings { default_prompt, default_prompt_name, .. } = settings.clone();
        Self { named: Vec::new(), default_name: default_prompt_name, default_text: default_prompt }
    }

    pub fn read(
        model: &mut Keys,
        major: Major,
        settings: &SentenceSettings,
    ) -> Result<Self, StartError> {
        let mut prompts = Self::of_operator(settings);
        let mut given = model.object(&["prompts"])?;
        for name in Vec::from_iter(given.left.keys().cloned()) {
            // To version 4 an empty one is still a prompt, which pooling may skip.
            let text =
                given.take::<String>(&name)?.filter(|it| major == Major::Four || !it.is_empty());
            prompts.named.push((name, text));
        }
        let own = model.take::<String>("default_prompt_name")?;
        if let Some(name) = own.as_deref().filter(|name| prompts.named(Some(name)).is_err()) {
            return Err(model.invalid("default_prompt_name", "a key of `prompts`", &name.into()));
        }
        prompts.default_name = prompts.default_name.or(own);
        Ok(prompts)
    }

    pub fn check_default(&self) -> Result<(), StartError> {
        let refusal = |error: Error| {
            StartError::Setting(error.problem.replace("`prompt_name`", "--default-prompt-name"))
        };
        self.named(None).map(drop).map_err(refusal)
    }

    pub fn named(&self, name: Option<&str>) -> Result<Option<&str>, Error> {
        let name = match (name, &self.default_text, &self.default_name) {
            (Some(name), ..) => name,
            (None, None, Some(name)) => name,
            (None, text, _) => return Ok(text.as_deref()),
        };
        match self.named.iter().find(|prompt| prompt.0 == name) {
            Some((_, text)) => Ok(text.as_deref()),
            None if ALWAYS.contains(&name) => Ok(None),
            None => {
                let own =
                    self.named.iter().map(|it| shorten(&it.0)).filter(|it| !ALWAYS.contains(it));
                let names = Vec::from_iter(ALWAYS.into_iter().chain(own.take(32))).join(", ");
                let given = shorten(name);
                Err(Error::invalid(format!(
                    "`prompt_name` must be one of {names}. Given: {given:?}"
                )))
            }
        }
    }
}
