//! Which version of transformers a checkpoint must answer as.
//!
//! Versions 4 and 5 read the same files differently. The reference is the one that wrote them,
//! since its answers are those that the checkpoint's author saw. Nothing else decides this.

use std::fmt;

use serde_json::Value;

/// A major version of transformers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Major {
    /// And every version before it.
    Four,
    /// And every version after it.
    Five,
}

impl Major {
    /// The version that saved this `config.json`. Where it names none, its keys tell.
    pub fn of_config(config: &Value) -> Self {
        let version = config["transformers_version"].as_str();
        let major = version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        let config =
            if config["text_config"].is_object() { &config["text_config"] } else { config };
        let has_newer_keys =
            config["rope_parameters"].is_object() || config["scale_decoder_outputs"].is_boolean();
        let is_five = match major {
            Some(5..) => true,
            // Every release of 4 writes `rope_theta`. Early builds of 5 still called themselves 4.
            Some(_) => config["rope_parameters"].is_object() && config["rope_theta"].is_null(),
            None => has_newer_keys,
        };
        if is_five { Self::Five } else { Self::Four }
    }

    /// The version for a model's tokenizer, given its `tokenizer_config.json` too. That file names
    /// no version, but only 5 writes a `backend` or these classes, which 4 cannot load.
    pub fn of_tokenizer(config: &Value, tokenizer_config: &Value) -> Self {
        let class = tokenizer_config["tokenizer_class"].as_str().unwrap_or_default();
        match tokenizer_config["backend"].is_string() || class.ends_with("Backend") {
            true => Self::Five,
            false => Self::of_config(config),
        }
    }

    /// The version for the sentence tasks: sentence-transformers 4 goes with transformers 4, and 6
    /// with 5. `model` is `config_sentence_transformers.json`, and `transformer` the settings of
    /// the first module. A release in between is like 6 if it writes a `modality_config`.
    pub fn of_sentences(config: &Value, model: &Value, transformer: &Value) -> Self {
        let version = model["__version__"]["sentence_transformers"].as_str();
        match version.and_then(|version| version.split('.').next()?.parse::<u32>().ok()) {
            _ if transformer["modality_config"].is_object() => Self::Five,
            Some(6..) => Self::Five,
            Some(_) => Self::Four,
            None if transformer["max_seq_length"].is_number() => Self::Four,
            None => Self::of_config(config),
        }
    }
}

impl fmt::Display for Major {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Four => "4",
            Self::Five => "5",
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Major::{self, Five, Four};

    #[test]
    fn the_stated_version_decides_and_then_the_keys() {
        for (config, major) in [
            (json!({"transformers_version": "4.57.1", "scale_decoder_outputs": false}), Four),
            (json!({"transformers_version": "4.1", "rope_parameters": {}, "rope_theta": 1}), Four),
            (json!({"transformers_version": "4.57.0.dev0", "rope_parameters": {}}), Five),
            (json!({"transformers_version": "5.0.0.dev0"}), Five),
            (json!({"transformers_version": "10.1"}), Five),
            (json!({"transformers_version": null, "rope_parameters": {}}), Five),
            (json!({"transformers_version": "unknown"}), Four),
            (json!(null), Four),
        ] {
            assert_eq!(Major::of_config(&config), major, "{config}");
        }
    }

    #[test]
    fn a_tokenizer_may_be_newer_than_its_model() {
        let old = json!({"transformers_version": "4.51.3"});
        let new = json!({"transformers_version": "5.1.0"});
        assert_eq!(Major::of_tokenizer(&old, &json!({})), Four);
        assert_eq!(Major::of_tokenizer(&old, &json!({"backend": "tokenizers"})), Five);
        assert_eq!(Major::of_tokenizer(&new, &json!({})), Five);
    }
}
