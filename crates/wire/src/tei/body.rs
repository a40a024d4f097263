//! A body of TEI's, whose keys are taken by name until only those that nothing uses are left.

use serde_json::{Map, Value};
use tasks::parameters::value::{self, FromJson, kind, shorten};
use tasks::{Compat, Encode, EncoderTask, Given, LongInput, Notices, Request, Task};

use super::write::{Shape, Tei};
use crate::adapter;
use crate::call::{Call, Context};
use crate::error::{ApiError, Kind};
use crate::layering::layered;
use crate::toolkit::write::Pipeline;

/// TEI's limit on the inputs of one request.
pub const MAX_CLIENT_BATCH_SIZE: usize = 32;

pub fn check_count(context: &Context, count: usize) -> Result<(), ApiError> {
    let usual = (context.model.settings.compat == Compat::Tei).then_some(MAX_CLIENT_BATCH_SIZE);
    match context.max_client_batch_size.or(usual) {
        Some(most) if count > most => Err(ApiError::invalid(format!(
            "batch size {count} > maximum allowed batch size {most}"
        ))
        .fix("Send it as several requests, or raise --max-client-batch-size.")),
        _ => Ok(()),
    }
}

pub struct Body<'a> {
    context: &'a Context<'a>,
    task: EncoderTask,
    keys: Map<String, Value>,
    /// The task's, in its own words.
    pub parameters: Map<String, Value>,
    notices: Notices,
}

impl<'a> Body<'a> {
    pub fn for_tokens(context: &'a Context, body: Value) -> Result<Self, ApiError> {
        let Value::Object(mut keys) = body else {
            return Err(ApiError::invalid(format!(
                "the body must be a JSON object. Given: {}",
                kind(&body)
            )));
        };
        keys.retain(|_, value| !value.is_null());
        Ok(Self {
            context,
            task: EncoderTask::Features,
            keys,
            parameters: Map::new(),
            notices: Notices::default(),
        })
    }

    pub fn new(context: &'a Context, body: Value, task: EncoderTask) -> Result<Self, ApiError> {
        let suits = context.model.check_does(&Task::Encoder(task));
        suits.map_err(|error| ApiError::new(Kind::Unsuited, error.to_string()))?;
        let mut body = Self { task, ..Self::for_tokens(context, body)? };
        // /similarity has its options here, and InferenceClient has those of a classifier.
        let mut own = value::object("parameters", body.keys.shift_remove("parameters"))?;
        body.keys.extend(own.shift_remove_entry("truncate").filter(|it| !it.1.is_null()));
        body.parameters = layered(context.defaults, own);
        body.pass(&["truncation_direction"]);
        let usual = context.model.settings.long_input != LongInput::Refuse;
        let cuts = body
            .take("truncate")?
            .or((!body.parameters.contains_key("long_input")).then_some(usual));
        let policy = cuts.map(|cuts| if cuts { "truncate" } else { "refuse" });
        body.parameters.extend(policy.map(|policy| ("long_input".into(), policy.into())));
        Ok(body)
    }

    pub fn has(&self, name: &str) -> bool {
        self.keys.contains_key(name)
    }

    pub fn take<T: FromJson>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        Ok(value::read(name, &self.keys.shift_remove(name).unwrap_or_default())?)
    }

    pub fn required(&mut self, name: &str) -> Result<Value, ApiError> {
        self.keys.shift_remove(name).ok_or_else(|| {
            ApiError::invalid(format!("`{name}` is missing")).fix("/docs lists each route's body.")
        })
    }

    /// Hands on the keys that the task knows by the same names.
    pub fn pass(&mut self, names: &[&str]) {
        self.parameters.extend(names.iter().filter_map(|&name| self.keys.shift_remove_entry(name)));
    }

    /// Has logits go through this function, unless `raw_scores` is set.
    pub fn score_with(&mut self, function: &str) -> Result<(), ApiError> {
        if self.take("raw_scores")? == Some(true) {
            self.parameters.insert("function_to_apply".into(), "none".into());
        }
        self.parameters.entry("function_to_apply").or_insert(function.into());
        Ok(())
    }

    /// One input is a list of one. A list of numbers is one input's token ids.
    pub fn list(&mut self, name: &str) -> Result<Vec<Value>, ApiError> {
        let items = match self.required(name)? {
            Value::Array(items) if !items.first().is_some_and(Value::is_number) => items,
            one => vec![one],
        };
        self.check(name, &items).map(|()| items)
    }

    /// Refuses too few or too many inputs, and one that is empty.
    pub fn check(&self, name: &str, items: &[Value]) -> Result<(), ApiError> {
        let empty = |kind| Err(ApiError::new(kind, format!("`{name}` cannot be empty")));
        match items {
            [] => empty(Kind::Empty),
            _ if items.iter().any(|item| item == "") => empty(Kind::Invalid),
            _ => check_count(self.context, items.len()),
        }
    }

    pub fn call(mut self, inputs: Value, shape: Shape) -> Result<Call, ApiError> {
        let model = self.context.model;
        let own = adapter::take(model, &mut self.keys)?;
        let usual = self.parameters.shift_remove("adapter_id").map(adapter::text).transpose()?;
        let mut chosen = model.choose(own.or(usual).as_deref())?;
        let parameters = std::mem::take(&mut self.parameters);
        let mut request = Encode::read(
            model,
            &mut chosen,
            self.task,
            Given::Json(inputs),
            parameters,
            &mut self.notices,
        )?;
        request.pool_as_tei();
        Ok(self.finish(Request::Encode(request, chosen), shape))
    }

    pub fn finish(mut self, request: Request, shape: Shape) -> Call {
        for name in self.keys.keys().filter(|name| *name != "model") {
            self.notices.ignored(shorten(name), "this route has no such key");
        }
        let mut pipeline =
            Pipeline::new(&Task::Encoder(self.task), &request, self.context.format, false);
        pipeline.key = None;
        Call::new(request, self.notices, Tei { shape, pipeline, format: self.context.format })
    }
}
