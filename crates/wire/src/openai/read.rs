//! From OpenAI's request bodies to ours, with OpenAI's meaning of each parameter.

use serde_json::{Map, Value};
use tasks::{Dialect, FrequencyPenalty, Generate, Input, Inputs, LongInput, Notices, Parameters};

use super::api::Api;
use crate::call::Context;
use crate::error::{ApiError, Kind};
use crate::toolkit::read::generation_parameters;

/// OpenAI's limit on the prompts of one request.
const MAX_PROMPTS: usize = 2048;
/// Parameters that mean the same in the containers' `parameters`, OpenAI's name first.
pub const RENAMED: &[(&str, &str)] = &[
    ("max_tokens", "max_new_tokens"),
    ("max_completion_tokens", "max_new_tokens"),
    ("n", "num_return_sequences"),
    ("top_logprobs", "top_n_tokens"),
    ("response_format", "grammar"),
    ("min_tokens", "min_new_tokens"),
    ("truncate_prompt_tokens", "truncate"),
];
/// OpenAI's others, and then those of ours that callers can add through `extra_body`.
pub const SAME_NAME: &[&str] = &[
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "stop",
    "stop_strings",
    "stop_sequences",
    "stop_token_ids",
    "seed",
    "best_of",
    "top_k",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "truncate",
    "long_input",
    "add_special_tokens",
    "continue_final_message",
    "chat_template_kwargs",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "tool_prompt",
    "reasoning_effort",
    "include_reasoning",
    "cache_salt",
    "choices",
];
/// Keys that say nothing about the answer.
const HARMLESS: &[&str] = &[
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
];

/// vLLM's, which would change the answer.
const UNSUPPORTED: &[&str] =
    &["structural_tag", "allowed_token_ids", "bad_words", "use_beam_search"];

/// A request, and how its answer is to be written.
pub struct Ask {
    pub request: Generate,
    pub notices: Notices,
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
}

impl Api {
    pub(super) fn parse(self, body: Value, context: &Context) -> Result<Ask, ApiError> {
        let Value::Object(mut body) = body else {
            return Err(ApiError::invalid("the body must be a JSON object"));
        };
        body.retain(|_, value| !value.is_null());
        refuse_unsupported(&mut body)?;
        let inputs = match self {
            Self::Chat => vec![messages(body.shift_remove("messages"))?],
            Self::Completions => prompts(body.shift_remove("prompt"), context)?,
        };
        let request = Generate::new(Dialect::Tgi, Inputs::list(inputs), Parameters::default());
        let request = Generate { keep_stop: false, openai: true, ..request };
        let mut ask = Ask {
            request,
            stream: false,
            include_usage: false,
            logprobs: false,
            notices: Notices::default(),
        };
        for (name, value) in &body {
            ask.set(self, name, value)?;
        }
        let mut defaults = generation_parameters(context.defaults);
        defaults.do_sample.get_or_insert(true);
        defaults.top_n_tokens.take_if(|_| !ask.logprobs);
        defaults.grammar.take_if(|_| body.contains_key("response_format"));
        if self == Self::Completions {
            defaults.tools = None;
            defaults.tool_choice = None;
        }
        let parameters = &mut ask.request.parameters;
        *parameters = std::mem::take(parameters).or(&defaults);
        if let Some(FrequencyPenalty::Share(amount)) = parameters.frequency_penalty {
            parameters.frequency_penalty = Some(FrequencyPenalty::Count(amount));
        }
        if parameters.top_n_tokens > Some(0) && !ask.logprobs {
            parameters.top_n_tokens = None;
            ask.notices.ignored("top_logprobs", "`logprobs` is not set");
        }
        // A grammar that is complete allows only an end token, whatever `ignore_eos` says.
        if parameters.grammar.is_some() || parameters.tools.is_some() {
            parameters.eos_token_id.take_if(|tokens| tokens.is_empty());
        }
        parameters.details = Some(ask.logprobs);
        parameters.decoder_input_details = Some(ask.request.echo && ask.logprobs);
        Ok(ask)
    }
}

impl Ask {
    /// TGI makes one call, and has one grammar for either that or the content.
    pub(super) fn call_as_tgi(&mut self) -> Result<(), ApiError> {
        let parameters = &mut self.request.parameters;
        parameters.parallel_tool_calls.get_or_insert(false);
        if parameters.tools.is_some() && parameters.grammar.is_some() {
            let problem = "`tools` and `response_format` are mutually exclusive";
            return Err(ApiError::new(Kind::TOOL, problem).fix("Send one of them."));
        }
        Ok(())
    }

    fn set(&mut self, api: Api, name: &str, value: &Value) -> Result<(), ApiError> {
        match (name, value) {
            ("stream", _) => self.stream = flag(name, value)?,
            ("stream_options", Value::Object(options)) => {
                let usage = options.get("include_usage").filter(|usage| !usage.is_null());
                self.include_usage =
                    usage.map_or(Ok(false), |usage| flag("include_usage", usage))?;
            }
            ("stream_options", _) => {
                return Err(ApiError::invalid("`stream_options` must be an object"));
            }
            ("echo", _) if api == Api::Completions => self.request.echo = flag(name, value)?,
            ("logprobs", Value::Number(_)) if api == Api::Completions => {
                self.logprobs = true;
                self.set_ours(name, "top_n_tokens", value)?;
            }
            ("logprobs", _) => self.logprobs = flag(name, value)?,
            ("response_format", _) if value["type"] == "text" => {}
            ("response_format", _) => self.set_grammar(name, "grammar", value)?,
            _ if tasks::parameters::is_guided(name) => self.set_grammar(name, name, value)?,
            ("max_tokens", _) if api == Api::Completions && value == 0 => {
                self.request.prompt_only = true
            }
            // vLLM's word for no limit.
            ("top_k", _) if value == -1 => self.request.parameters.top_k = Some(0),
            // vLLM's word for as many as fit.
            ("truncate_prompt_tokens", _) if value == -1 => {
                self.request.parameters.long_input = Some(LongInput::Truncate)
            }
            ("ignore_eos", _) => {
                self.request.parameters.eos_token_id = flag(name, value)?.then(Vec::new)
            }
            ("include_stop_str_in_output", _) => self.request.keep_stop = flag(name, value)?,
            ("seed", Value::Number(seed)) if seed.is_i64() => {
                self.request.parameters.seed = seed.as_i64().map(i64::cast_unsigned);
            }
            // TGI's clients type it so.
            ("logit_bias", Value::Array(_)) => {
                self.notices.ignored(name, "it must be an object, not a list");
            }
            _ if SAME_NAME.contains(&name) => self.set_ours(name, name, value)?,
            _ if HARMLESS.contains(&name) => {}
            _ => match RENAMED.iter().find(|(theirs, _)| *theirs == name) {
                Some((_, ours)) => self.set_ours(name, ours, value)?,
                None => {
                    let name = &name[..name.floor_char_boundary(40)];
                    self.notices.ignored(name, "this route does not take it");
                }
            },
        }
        Ok(())
    }

    fn set_grammar(&mut self, theirs: &str, ours: &str, value: &Value) -> Result<(), ApiError> {
        let earlier = self.request.parameters.grammar.take();
        self.set_ours(theirs, ours, value)?;
        let grammar = &mut self.request.parameters.grammar;
        if grammar.is_none() {
            *grammar = earlier;
        } else if earlier.is_some() && earlier != *grammar {
            return Err(ApiError::invalid(format!("`{theirs}` is a second grammar"))
                .fix("Send only one of `response_format`, `structured_outputs` and `guided_*`."));
        }
        Ok(())
    }

    fn set_ours(&mut self, theirs: &str, ours: &str, value: &Value) -> Result<(), ApiError> {
        let rename = |error: tasks::Error| {
            tasks::Error { problem: error.problem.replacen(ours, theirs, 1), ..error }.into()
        };
        self.request.parameters.set(ours, value).map(drop).map_err(rename)
    }
}

fn flag(name: &str, value: &Value) -> Result<bool, ApiError> {
    value.as_bool().ok_or_else(|| ApiError::invalid(format!("`{name}` must be true or false")))
}

/// Takes out the keys that ask for what we lack, and refuses them unless they ask for nothing.
fn refuse_unsupported(body: &mut Map<String, Value>) -> Result<(), ApiError> {
    let mut take = |name| body.shift_remove(name).unwrap_or_default();
    let is_empty = |list: &Value| list.is_null() || list.as_array().is_some_and(Vec::is_empty);
    let (functions, choice) = (take("functions"), take("function_call"));
    if choice != "none" && !((choice.is_null() || choice == "auto") && is_empty(&functions)) {
        return Err(ApiError::new(Kind::TOOL, "`functions` and `function_call` are not supported")
            .fix("Send `tools` and `tool_choice`, which have replaced them."));
    }
    for name in UNSUPPORTED {
        let value = take(name);
        if !is_empty(&value) && value != false {
            return Err(ApiError::invalid(format!("`{name}` is not supported")).fix("Remove it."));
        }
    }
    let suffix = take("suffix");
    if !suffix.is_null() && suffix != "" {
        let kind = Kind::Named("suffix not supported");
        return Err(ApiError::new(kind, "`suffix` is not supported").fix("Remove it."));
    }
    let modalities = take("modalities");
    if !take("audio").is_null() || !(is_empty(&modalities) || modalities == Value::from(["text"])) {
        let problem = "`audio` and `modalities` other than text are not supported";
        return Err(ApiError::invalid(problem).fix("Remove them."));
    }
    Ok(())
}

fn messages(messages: Option<Value>) -> Result<Input, ApiError> {
    let Some(Value::Array(mut messages)) = messages else {
        return Err(ApiError::invalid("`messages` must be a list")
            .fix(r#"Send {"messages": [{"role": "user", "content": "TEXT"}]}."#));
    };
    for (index, message) in messages.iter_mut().enumerate() {
        let mut kinds = message["content"].as_array().into_iter().flatten().map(|p| &p["type"]);
        if kinds.any(|kind| kind.is_string() && kind != "text") {
            let problem = "images, audio and files are not supported";
            return Err(ApiError::invalid(format!("message {index} is not all text; {problem}")));
        }
        if message["content"].is_null()
            && (message["role"] == "assistant" || message.get("content").is_some())
        {
            message["content"] = "".into();
        }
        // OpenAI's newer name, which no chat template knows.
        if message["role"] == "developer" {
            message["role"] = "system".into();
        }
    }
    Ok(Input::Chat(messages))
}

fn prompts(prompt: Option<Value>, context: &Context) -> Result<Vec<Input>, ApiError> {
    let prompts = match prompt {
        Some(Value::Array(prompts)) if prompts.first().is_some_and(|it| !it.is_number()) => prompts,
        other => vec![other.unwrap_or_default()],
    };
    let input = |prompt| match prompt {
        Value::String(text) => Some(Input::Text(text)),
        ids => serde_json::from_value(ids)
            .ok()
            .filter(|ids: &Vec<u32>| !ids.is_empty())
            .map(Input::Tokens),
    };
    let prompts: Vec<_> =
        prompts.into_iter().map(input).collect::<Option<_>>().ok_or_else(|| {
            ApiError::invalid(
                "`prompt` must be a string, a non-empty list of token ids, or a list of either",
            )
        })?;
    let (count, most) = (prompts.len(), context.max_client_batch_size.unwrap_or(MAX_PROMPTS));
    if count > most {
        let problem = format!("`prompt` must have at most {most} items. Given: {count}");
        return Err(ApiError::new(Kind::Named("batch size exceeded"), problem)
            .fix("Send fewer, or raise --max-client-batch-size."));
    }
    Ok(prompts)
}
