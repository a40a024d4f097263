//! The toolkit's `conversational` task: earlier turns go in, and come back with one more.

use serde_json::{Map, Value, json};

use crate::answer::Answer;
use crate::budget::Lease;
use crate::error::Error;
use crate::json::FromJson;
use crate::output::Generated;
use crate::parameters::Parameters;
use crate::request::{Input, LongInput, Request};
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
        .ok_or_else(|| Error::invalid(format!("`minimum_tokens` must be {}", usize::expected())))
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
}

impl Service {
    /// A model with no chat template gets each turn followed by the end token, as DialoGPT does.
    pub(crate) fn conversation_input(
        &self,
        conversation: &Conversation,
        p: &mut Parameters,
    ) -> Input {
        let (tokenizer, defaults) = (self.text().tokenizer(), self.defaults().of(self.dialect()));
        let longest = p.max_length.or(defaults.max_length).filter(|_| p.max_new_tokens.is_none());
        let kept = longest.map(|length| length.saturating_sub(conversation.minimum_tokens));
        let kept = kept.filter(|_| self.long_input(p) != LongInput::Refuse);
        p.truncate = p.truncate.or(kept.map(|kept| kept.clamp(1, self.limits().max_input_tokens)));
        p.clean_up_tokenization_spaces.get_or_insert(true);
        if tokenizer.chat_template().is_some() {
            return Input::Chat(
                conversation
                    .turns()
                    .map(|(role, text)| json!({"role": role, "content": text}))
                    .collect(),
            );
        }
        p.add_special_tokens = Some(false);
        let end =
            tokenizer.eos_token_id().and_then(|id| tokenizer.id_to_token(id)).unwrap_or_default();
        Input::Text(conversation.turns().flat_map(|(_, text)| [text.as_str(), &end]).collect())
    }

    pub(crate) async fn converse(
        &self,
        request: Request,
        conversation: Conversation,
    ) -> Result<(Answer, Lease), Error> {
        let mut lease = self.budget().lease();
        lease.grow(2 * conversation.turns().map(|(_, text)| text.len()).sum::<usize>())?;
        let Generated { outputs, usage, notices } = self.generate(request).await?;
        let sequence = outputs.into_iter().flat_map(|output| output.sequences).next();
        let (Conversation { inputs, mut responses, .. }, text) =
            (conversation, sequence.map(|it| it.text).unwrap_or_default());
        responses.push(text.clone());
        let conversation = json!({"past_user_inputs": inputs, "generated_responses": responses});
        let json = json!({"generated_text": text, "conversation": conversation}).to_string();
        lease.settle(json.len());
        Ok((Answer { json, usage, notices }, lease))
    }
}
