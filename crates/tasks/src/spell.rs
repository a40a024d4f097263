//! TEI's way from texts to tokens and back, which needs no engine.

use std::sync::Arc;

use store::Decoding;

use crate::answer::{Answer, Sink, Spelled, Summary};
use crate::cost;
use crate::error::Error;
use crate::model::ModelInfo;
use crate::service::Service;

pub enum Spell {
    Tokenize { texts: Vec<String>, adds_special_tokens: bool, prompt_name: Option<String> },
    Decode { lists: Vec<Vec<u32>>, skips_special_tokens: bool },
}

impl Spell {
    pub(crate) async fn answer(self, service: &Service, sink: Sink<'_>) -> Result<Summary, Error> {
        let model = &service.model;
        let most = model.tokenizer.window();
        let check = |index, given: usize, unit| match given <= most {
            true => Ok(()),
            false => {
                let problem = format!("an input must have at most {most} {unit}. Given: {given}");
                Err(Error::invalid(problem).at(index).fix("Send it in parts."))
            }
        };
        match self {
            Self::Tokenize { texts, adds_special_tokens, prompt_name } => {
                model.check_count(texts.len())?;
                let prompt: Arc<str> = match (model.modules(), prompt_name) {
                    (Err(_), None) => "".into(),
                    (modules, name) => {
                        modules?.prompt_named(name.as_deref())?.unwrap_or_default().into()
                    }
                };
                for (index, text) in texts.into_iter().enumerate() {
                    check(index, text.len(), "bytes")?;
                    let (text, mut lease) = ([&*prompt, &text].concat(), service.budget.lease());
                    lease.grow(2 * cost::listed_tokens(text.len()))?;
                    let bytes = text.len();
                    let spell =
                        move |model: &ModelInfo| tokenize(model, &text, adds_special_tokens);
                    sink(Some(index), &Answer::Spelled(service.work_on(bytes, spell).await?))?;
                }
            }
            Self::Decode { lists, skips_special_tokens } => {
                model.check_count(lists.len())?;
                let how =
                    Decoding { skip_special_tokens: skips_special_tokens, ..Decoding::default() };
                for (index, ids) in lists.into_iter().enumerate() {
                    check(index, ids.len(), "ids")?;
                    let size = model.tokenizer.vocab_size();
                    if let Some(id) = ids.iter().find(|&&id| id as usize >= size) {
                        return Err(Error::invalid(format!(
                            "a token id must be below {size}. Given: {id}"
                        )));
                    }
                    let text = service
                        .work_on(ids.len(), move |model| Ok(model.tokenizer.decode(&ids, how)?))
                        .await?;
                    sink(Some(index), &Answer::Text(text))?;
                }
            }
        }
        Ok(Summary::default())
    }
}

fn tokenize(
    model: &ModelInfo,
    text: &str,
    adds_special_tokens: bool,
) -> Result<Vec<Spelled>, Error> {
    let store::Encoding { ids, offsets, special_tokens_mask, .. } =
        model.tokenizer.encode(text, adds_special_tokens)?;
    let token = |((id, bytes), special): ((u32, std::ops::Range<usize>), bool)| {
        let bytes = (!special).then_some(bytes);
        let own = bytes.clone().and_then(|bytes| text.get(bytes)).map(String::from);
        let (start, stop) = bytes.map(|bytes| (bytes.start, bytes.end)).unzip();
        Spelled {
            id,
            text: own.or_else(|| model.tokenizer.id_to_token(id)).unwrap_or_default(),
            special,
            start,
            stop,
        }
    };
    Ok(ids.into_iter().zip(offsets).zip(special_tokens_mask).map(token).collect())
}
