//! What the operator chooses in place of a model's modules, with TEI's names, and the task that those imply.

use std::str::FromStr;

use store::Repository;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SentenceSettings {
    pub pooling: Option<Pool>,
    pub default_prompt: Option<String>,
    pub default_prompt_name: Option<String>,
}

impl SentenceSettings {
    /// What they change of the model's answers, if anything, for a fingerprint.
    pub fn describe(&self) -> Option<String> {
        let Self { pooling, default_prompt, default_prompt_name } = self;
        let pooling = pooling.map(|pooling| format!("{pooling:?}").to_lowercase());
        let all = [&pooling, default_prompt, default_prompt_name];
        all.iter().any(|it| it.is_some()).then(|| serde_json::json!(all).to_string())
    }
}

/// `--pooling`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    Cls,
    Mean,
    LastToken,
    Splade,
}

impl FromStr for Pool {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_lowercase().replace('_', "-").as_str() {
            "cls" => Ok(Self::Cls),
            "mean" => Ok(Self::Mean),
            "last-token" => Ok(Self::LastToken),
            "splade" => Ok(Self::Splade),
            _ => Err(format!("`{name}` is not one of cls, mean, last-token and splade")),
        }
    }
}

/// The task that sentence-transformers saved a model for, if it did.
pub fn saved_task(repository: &Repository) -> Option<&'static str> {
    repository.json("modules.json").ok()??;
    Some(match repository.json("config_sentence_transformers.json").ok()?.unwrap_or_default()["model_type"].as_str() {
        Some("CrossEncoder") => "sentence-ranking",
        Some("SparseEncoder") => "sparse-embeddings",
        _ => "sentence-embeddings",
    })
}
