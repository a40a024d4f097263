//! The assistant's turn in a chat that has tools or reasoning: how it is prompted, held to a
//! grammar, and read.

use std::sync::Arc;

use serde_json::{Map, Value};
use tokio::sync::OnceCell;

use crate::budget::{Lease, Leased};
use crate::chat::{self, Chat, Offer, Protocol, Reasoning, Start, Template};
use crate::cost;
use crate::error::{Error, ErrorKind};
use crate::input::{Grammar, Input, Notices};
use crate::model::ModelInfo;
use crate::parameters::Parameters;
use crate::parameters::tools::refusal;
use crate::service::Service;
use crate::text::chat::{Rendering, render, write};
use crate::text::grammar::Constraint;

/// What is the same for every chat of a request.
pub struct Turn {
    pub protocol: Arc<Protocol>,
    /// Probed only for a request that has tools, calls or results.
    template: Option<Template>,
    tool_prompt: Option<String>,
    /// What the request asks of the content.
    format: Option<Arc<Grammar>>,
    /// One for each [`Start`], made when a prompt first ends there.
    constraints: [OnceCell<(Option<Constraint>, Notices)>; 3],
    /// The turn without tools, if the model may decline them all.
    pub otherwise: Option<Arc<Turn>>,
    /// The memory of the tools, and of their grammar while it is built.
    lease: Lease,
}

/// How the answers to one prompt are made.
#[derive(Clone)]
pub struct Reading {
    pub protocol: Arc<Protocol>,
    pub start: Start,
    pub constraint: Option<Constraint>,
}

impl Turn {
    /// `None` leaves a text as the model wrote it, as the containers' own routes do unless asked.
    pub async fn new(
        service: &Service,
        inputs: &[Input],
        p: &mut Parameters,
        is_openai: bool,
        notices: &mut Notices,
    ) -> Result<Option<Arc<Self>>, Error> {
        let model = &*service.model;
        model.check_generates()?;
        let offer = Offer::of(p)?;
        let reasoning = Reasoning::of(&|text| mentions(model, text));
        pass_effort(model, p, notices);
        if !inputs.iter().all(|input| matches!(input, Input::Chat(_))) {
            let problem = refusal("`tools` are for a chat, and the input is a text");
            let fix = r#"Send messages such as [{"role": "user", "content": "TEXT"}]."#;
            return if offer.is_some() { Err(problem.fix(fix)) } else { Ok(None) };
        }
        if !is_openai && p.tools.is_none() && p.include_reasoning.is_none() {
            return Ok(None);
        }
        let has_calls = |input: &Input| {
            let is_call = |it: &Value| it["role"] == "tool" || it.get("tool_calls").is_some();
            matches!(input, Input::Chat(messages) if messages.iter().any(is_call))
        };
        let template = match offer.is_some() || inputs.iter().any(has_calls) {
            true => Some(*service.template.get_or_try_init(|| probe(service)).await?),
            false if reasoning.is_none() => return Ok(None),
            false => None,
        };
        let tokenizer = &model.tokenizer;
        let special =
            |mark: &str| tokenizer.token_to_id(mark).filter(|&id| tokenizer.is_special(id));
        let format = p.grammar.clone().map(Arc::new);
        let turn = |tools| Self {
            protocol: Arc::new(Protocol::new(reasoning, tools, special)),
            template,
            tool_prompt: p.tool_prompt.clone(),
            format: format.clone(),
            constraints: Default::default(),
            otherwise: None,
            lease: service.budget.lease(),
        };
        let mut first = turn(offer.zip(template.map(|it| it.syntax)));
        first.lease.grow(first.tools_bytes())?;
        first.otherwise = first.protocol.may_decline().then(|| Arc::new(turn(None)));
        Ok(Some(Arc::new(first)))
    }

    /// One copy of the tools.
    pub fn tools_bytes(&self) -> usize {
        let tools = self.protocol.tools.iter().flat_map(|(offer, _)| offer.tools.0.iter());
        tools.map(|tool| cost::value(&tool.declaration)).sum()
    }

    /// The messages and the tools for the template. Blocks.
    pub fn prepare(&self, messages: Vec<Value>) -> Result<Leased<Chat>, Error> {
        let Self { protocol, template, tool_prompt, .. } = self;
        let mut lease = self.lease.sibling();
        lease.grow(2 * self.tools_bytes() + messages.iter().map(cost::fitting).sum::<usize>())?;
        let mut messages = chat::prepare_history(messages, protocol, template.as_ref())?;
        let tools = template.as_ref().and_then(|template| {
            chat::append_tool_prompt(&mut messages, protocol, template, tool_prompt.as_deref())
        });
        Ok(lease.hold((messages, tools)))
    }

    pub async fn reading(
        self: &Arc<Self>,
        service: &Service,
        start: Start,
        notices: &mut Notices,
    ) -> Result<Reading, Error> {
        let compile = || self.compile(service, start);
        let (constraint, remarks) =
            self.constraints[start as usize].get_or_try_init(compile).await?;
        notices.merge(remarks.clone());
        Ok(Reading { protocol: Arc::clone(&self.protocol), start, constraint: constraint.clone() })
    }

    async fn compile(
        self: &Arc<Self>,
        service: &Service,
        start: Start,
    ) -> Result<(Option<Constraint>, Notices), Error> {
        if self.format.is_none() && !self.protocol.needs_grammar() {
            return Ok((None, Notices::default()));
        }
        let turn = Arc::clone(self);
        // What building it takes shows only afterwards, so it borrows the memory for tokenizing.
        let built = service.work_on(self.tools_bytes(), move |_| {
            let mut notices = Notices::default();
            let grammar =
                chat::grammar(&turn.protocol, start, turn.format.as_deref(), &mut notices)?;
            let mut lease = turn.lease.sibling();
            lease.grow(grammar.iter().map(cost::rules).sum())?;
            Ok((lease.hold(grammar), notices))
        });
        let (Leased { value: grammar, lease }, mut notices) = built.await?;
        let Some(grammar) = grammar else { return Ok((None, notices)) };
        let (constraint, later) = service.compile(grammar, lease.sibling()).await?;
        notices.merge(later);
        Ok((Some(constraint), notices))
    }
}

fn mentions(model: &ModelInfo, text: &str) -> bool {
    model.tokenizer.chat_template().is_some_and(|template| template.mentions(text))
}

/// Gives `reasoning_effort` to the template, under its own name and as Qwen's switch.
fn pass_effort(model: &ModelInfo, p: &mut Parameters, notices: &mut Notices) {
    let Some(effort) = p.reasoning_effort.take() else { return };
    let given =
        [("enable_thinking", Value::from(effort != "none")), ("reasoning_effort", effort.into())];
    if !given.iter().any(|(name, _)| mentions(model, name)) {
        return notices.ignored("reasoning_effort", "the chat template has no switch for it");
    }
    let variables = p.chat_template_kwargs.get_or_insert_with(Map::new);
    given.into_iter().for_each(|(name, value)| _ = variables.entry(name).or_insert(value));
}

async fn probe(service: &Service) -> Result<Template, Error> {
    let mut renderings: [String; 5] = Default::default();
    for (rendering, (messages, tools)) in renderings.iter_mut().zip(Template::probes()) {
        let mut lease = service.budget.lease();
        let chat = Rendering { messages, tools, ..Rendering::default() };
        let chat = Leased { value: write(&chat, &mut lease)?, lease };
        match render(&service.helpers, &service.model.tokenizer, chat).await {
            Ok(prompt) => *rendering = prompt.value,
            Err(error) if error.kind == ErrorKind::Template => {}
            Err(error) => return Err(error),
        }
    }
    let template = Template::read(&renderings, &|text| mentions(&service.model, text));
    tracing::info!("tool calls are in the syntax of {}", template.syntax.name);
    Ok(template)
}
