//! The toolkit's `conversational` task: earlier turns go in, and come back with one more.

use engine::client::Priority;
use serde_json::{Map, Value, json};

use super::Generate;
use crate::answer::{Answer, Sink, Summary};
use crate::error::Error;
use crate::input::{Input, LongInput};
use crate::model::ModelInfo;
use crate::parameters::Parameters;
use crate::parameters::value::FromJson;
use crate::service::Service;

const EXAMPLE: &str =
    r#"Send {"inputs": {"text": "TEXT", "past_user_inputs": [], "generated_responses": []}}."#;

#[derive(Clone, Debug)]
pub struct Conversation {
    /// One more than there are responses.
    inputs: Vec<String>,
    responses: Vec<String>,
    /// The room that `max_length` must leave for the answer, by forgetting the oldest tokens.
    minimum_tokens: usize,
}

/// Takes the task's own parameters out, and gives the one that counts.
pub fn minimum_tokens(parameters: &mut Value) -> Result<usize, Error> {
    let mut take = |name| parameters.as_object_mut()?.shift_remove(name).filter(|it| !it.is_null());
    // The pipeline takes this one, and never uses it.
    take("min_length_for_response");
    take("minimum_tokens")
        .map_or(Some(10), |it| usize::from_json(&it))
        .ok_or_else(|| Error::invalid(format!("`minimum_tokens` must be {}", usize::EXPECTED)))
}

impl Conversation {
    pub fn read(inputs: Value, body: &mut Map<String, Value>) -> Result<Self, Error> {
        let minimum_tokens =
            minimum_tokens(body.get_mut("parameters").unwrap_or(&mut Value::Null))?;
        let turns = |name: &str| match &inputs[name] {
            Value::Null => Ok(Vec::new()),
            turns => Vec::<String>::from_json(turns).ok_or_else(|| {
                Error::invalid(format!("`{name}` must be a list of strings")).fix(EXAMPLE)
            }),
        };
        let (mut past, responses) = (turns("past_user_inputs")?, turns("generated_responses")?);
        if past.len() != responses.len() {
            return Err(Error::invalid(format!(
                "`past_user_inputs` and `generated_responses` must be of one length. \
                 Given: {} and {}",
                past.len(),
                responses.len()
            )));
        }
        let text = inputs.as_str().or(inputs["text"].as_str());
        past.push(
            text.ok_or_else(|| Error::invalid("`inputs.text` must be a string").fix(EXAMPLE))?
                .into(),
        );
        Ok(Self { inputs: past, responses, minimum_tokens })
    }

    fn turns(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let responses = self.responses.iter().map(|text| Some(("assistant", text))).chain([None]);
        let pairs = self.inputs.iter().zip(responses);
        pairs.flat_map(|(input, response)| [Some(("user", input)), response]).flatten()
    }

    /// The prompt for the next response. A model with no chat template gets each turn followed by the end token, as DialoGPT does.
    pub fn input(&self, model: &ModelInfo, p: &mut Parameters) -> Input {
        let tokenizer = &model.tokenizer;
        let defaults = model.defaults.of(model.dialect);
        let longest = p.max_length.or(defaults.max_length).filter(|_| p.max_new_tokens.is_none());
        let kept = longest.map(|length| length.saturating_sub(self.minimum_tokens));
        let kept = kept.filter(|_| model.long_input(p.long_input) != LongInput::Refuse);
        p.truncate = p.truncate.or(kept.map(|kept| kept.clamp(1, model.limits.max_input_tokens)));
        p.clean_up_tokenization_spaces.get_or_insert(true);
        if tokenizer.chat_template().is_some() {
            return Input::Chat(
                self.turns().map(|(role, text)| json!({"role": role, "content": text})).collect(),
            );
        }
        p.add_special_tokens = Some(false);
        let end =
            tokenizer.eos_token_id().and_then(|id| tokenizer.id_to_token(id)).unwrap_or_default();
        Input::Text(self.turns().flat_map(|(_, text)| [text.as_str(), &end]).collect())
    }

    pub async fn answer(
        self,
        service: &Service,
        request: Generate,
        priority: Priority,
        sink: Sink<'_>,
    ) -> Result<Summary, Error> {
        let mut lease = service.budget.lease();
        // The request's lease covers the turns. They are in the prompt too, and in the answer.
        lease.grow(2 * self.turns().map(|(_, text)| text.len()).sum::<usize>())?;
        let Self { inputs, mut responses, .. } = self;
        let mut keep = |_, answer: &Answer| {
            if let Answer::Texts(output) = answer {
                responses
                    .push(output.sequences.first().map(|it| it.text.clone()).unwrap_or_default());
            }
            Ok(())
        };
        let summary =
            super::answer(service, Generate { echo: false, ..request }, priority, &mut keep)
                .await?;
        sink(None, &Answer::Conversation { inputs, responses })?;
        Ok(summary)
    }
}
