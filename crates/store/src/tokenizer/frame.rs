//! The special tokens that go around a text or a pair, which the library calls a post-processor.

use serde_json::{Map, Value, json};

use super::class::Class;
use super::settings::Settings;
use super::splitter::Backend;
use crate::Major::{Five, Four};

/// The post-processor, in the form of `tokenizer.json`. `saved` is that file's, unless the
/// tokenizer was converted.
pub fn post_processor(
    settings: &Settings,
    backend: &Backend,
    saved: Option<Value>,
) -> Result<Value, String> {
    let frame = Frame { settings, backend };
    match (settings.class, settings.major, saved) {
        (Class::Mbart, ..) => frame.template("A eos lang", "A B eos lang"),
        (Class::Nllb, ..) if settings.flag("legacy_behaviour") == Some(true) => {
            frame.template("A eos lang", "A B eos lang")
        }
        (Class::Mbart50 | Class::Nllb | Class::M2m100, ..) => {
            frame.template("lang A eos", "lang A B eos")
        }
        (Class::Llama | Class::CodeLlama | Class::Gemma | Class::Cohere, Four, _) => {
            frame.flagged(true)
        }
        (Class::GptNeox, Four, _) => frame.flagged(false),
        (Class::Roberta, Four, Some(mut saved)) => {
            for (key, value) in frame.roberta_flags() {
                saved.get_mut(key).into_iter().for_each(|flag| *flag = value.into());
            }
            Ok(saved)
        }
        (_, Four, Some(saved)) => Ok(saved),

        // Beside a tokenizer.json, 5 drops `add_bos_token` and `add_eos_token`.
        (Class::CodeLlama, Five, Some(_)) => frame.template("bos A", "bos A bos:1 B:1"),
        (Class::GptNeox, Five, Some(_)) => Ok(Value::Null),
        (
            Class::Llama
            | Class::Gemma
            | Class::Gpt2
            | Class::Qwen
            | Class::Qwen35
            | Class::Cohere
            | Class::Plain,
            _,
            Some(it),
        ) => Ok(it),

        (Class::Gpt2, Four, None) if settings.flag("add_bos_token") == Some(true) => {
            frame.template("bos A", "bos A B:1")
        }
        (Class::Gpt2 | Class::Qwen, Four, None) => Ok(Value::Null),
        (Class::CodeLlama, ..) => frame.flagged(true),
        (
            Class::Llama
            | Class::Gemma
            | Class::Gpt2
            | Class::GptNeox
            | Class::Qwen
            | Class::Qwen35
            | Class::Cohere
            | Class::Bloom
            | Class::Plain,
            ..,
        ) => frame.flagged(false),
        (Class::T5 | Class::Byt5, ..) => frame.template("A eos", "A eos B eos"),
        (Class::Pegasus | Class::Marian | Class::Siglip, ..) => frame.template("A eos", "A B eos"),
        (Class::Bert | Class::DistilBert | Class::Albert | Class::Deberta, ..) => {
            frame.template("cls A sep", "cls A sep B:1 sep:1")
        }
        (Class::XlmRoberta | Class::Camembert, ..) => {
            frame.template("bos A eos", "bos A eos eos B eos")
        }
        (Class::Mpnet, Four, _) => frame.template("cls A sep", "cls A sep sep B:1 sep:1"),
        (Class::Mpnet, Five, _) => {
            frame.roberta([("add_prefix_space", false), ("trim_offsets", true)])
        }
        (Class::Roberta, ..) => frame.roberta(frame.roberta_flags()),
    }
}

/// Whether a post-processor takes spaces out of the tokens' offsets.
pub fn trims_offsets(post_processor: &Value) -> bool {
    super::stages::steps(post_processor, "processors").any(|step| step["trim_offsets"] == true)
}

struct Frame<'a> {
    settings: &'a Settings,
    backend: &'a Backend,
}

impl Frame<'_> {
    /// The text and id of the token that has a role, such as `eos`, or of the source's `lang`.
    fn token(&self, role: &str) -> Result<(String, u32), String> {
        let (key, text) = match role {
            "lang" => ("src_lang".into(), self.settings.language()),
            _ => (
                format!("{role}_token"),
                self.settings.token(&format!("{role}_token")).map(String::from),
            ),
        };
        let text = text.ok_or_else(|| format!("it adds its `{key}` to a text, but has none"))?;
        let id = self.backend.token_to_id(&text);
        let id = id.ok_or_else(|| format!("it has no token for its `{key}`, {text}"))?;
        Ok((text, id))
    }

    /// Builds a template post-processor. Each word is the text `A` or `B`, or a token's role. `:1`
    /// puts it in the second segment.
    fn template(&self, single: &str, pair: &str) -> Result<Value, String> {
        let mut tokens = Map::new();
        let mut piece = |word: &str| -> Result<Value, String> {
            let (name, segment) = word.strip_suffix(":1").map_or((word, 0), |name| (name, 1));
            if matches!(name, "A" | "B") {
                return Ok(json!({"Sequence": {"id": name, "type_id": segment}}));
            }
            let (text, id) = self.token(name)?;
            tokens.insert(name.into(), json!({"id": name, "ids": [id], "tokens": [text]}));
            Ok(json!({"SpecialToken": {"id": name, "type_id": segment}}))
        };
        let single: Vec<_> = single.split_whitespace().map(&mut piece).collect::<Result<_, _>>()?;
        let pair: Vec<_> = pair.split_whitespace().map(&mut piece).collect::<Result<_, _>>()?;
        Ok(json!({
            "type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens,
        }))
    }

    /// The post-processor that `add_bos_token` and `add_eos_token` ask for.
    fn flagged(&self, adds_bos_by_default: bool) -> Result<Value, String> {
        let adds = |role: &str, default| {
            // Where there is no such token, transformers 4 fails and 5 does without.
            let exists = self.settings.major == Four || self.token(role).is_ok();
            exists && self.settings.flag(&format!("add_{role}_token")).unwrap_or(default)
        };
        let bos = adds("bos", adds_bos_by_default).then_some("bos");
        let eos = adds("eos", false).then_some("eos");
        let around = |text| bos.into_iter().chain([text]).chain(eos);
        let single = around("A").collect::<Vec<_>>().join(" ");
        let second = around("B").collect::<Vec<_>>().join(":1 ");
        self.template(&single, &format!("{single} {second}:1"))
    }

    fn roberta_flags(&self) -> [(&'static str, bool); 2] {
        [("add_prefix_space", false), ("trim_offsets", true)]
            .map(|(key, default)| (key, self.settings.flag(key).unwrap_or(default)))
    }

    fn roberta(&self, flags: [(&str, bool); 2]) -> Result<Value, String> {
        let mut stage = json!({"type": "RobertaProcessing", "sep": self.token("sep")?, "cls": self.token("cls")?});
        flags.into_iter().for_each(|(key, value)| stage[key] = value.into());
        Ok(stage)
    }
}
