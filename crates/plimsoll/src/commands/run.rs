//! `plimsoll run`.

use std::io::{IsTerminal, Read, stdin};

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgMatches};
use handler::Served;
use serde_json::{Map, Value, json};
use tasks::{Answer, Isolation, Notices, Priority, Task};
use tokio::runtime::Builder;

use super::{Command, Invocation, print};
use crate::logs;
use crate::model::{BodyMemory, ModelSettings};
use crate::settings::{Group, Usage};
use crate::start::Prepared;
use crate::subject::Subject;

pub const COMMAND: Command = Command {
    name: "run",
    about: "Answer one text, with no server",
    groups: &[
        Group::Prompts,
        Group::Model,
        Group::Hardware,
        Group::Limits,
        Group::Requests,
        Group::Python,
        Group::Logs,
    ],
    arguments,
    run,
};

const MAX_INPUT_BYTES: usize = 64 << 20;
/// The memory to plan for the answer and its tokens.
const ANSWER_BYTES: usize = 4 << 20;

fn arguments(command: clap::Command) -> clap::Command {
    let text = "The input: a text, the path of an image or a recording, or JSON for a chat or a task such as question-answering [default: standard input]";
    let json = "Print what /invocations would answer, instead of the new text alone";
    command
        .arg(Arg::new("text").value_name("TEXT").help(text))
        .arg(Arg::new("json").long("json").action(ArgAction::SetTrue).help(json))
}

fn run(invocation: Invocation) -> Result<()> {
    logs::never_block()?;
    let settings = invocation.settings()?;
    invocation.review_variables()?;
    let mut model_settings = ModelSettings::new(&settings, &invocation.given)?;
    model_settings.tasks.files.reads_paths = true;
    model_settings.tasks.prefers_saved_task = true;
    let text = input(&invocation.matches)?;
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let prepared = Prepared::new(&model_settings, runtime.handle())?;
    let edge = 2 * text.len() + ANSWER_BYTES;
    let mut body = body(text, prepared.task(), settings.parameters.clone())?;
    if let Some(direct) = Subject::of_local(&prepared)?.direct(&settings)?
        && let Value::Object(mut parameters) = body["parameters"].take()
    {
        direct
            .adapt(&mut body["inputs"], &mut parameters, None)
            .inspect(|it| tracing::warn!("{it}"));
        body["parameters"] = parameters.into();
    }
    let blueprint =
        prepared.plan(&model_settings.options, &BodyMemory { wanted: edge, least: edge })?;
    let served = prepared.start(blueprint.as_ref(), Isolation::Thread, |_, _| {})?.served;

    let (answer, notices) = runtime.block_on(async {
        let answer = answer(&served, body, invocation.matches.get_flag("json")).await;
        served.stop().await;
        answer
    })?;
    notices.iter().for_each(|notice| tracing::warn!("{notice}"));
    // On a terminal, the answer comes last.
    logs::flush();
    print(&answer)
}

/// For a task whose input can have several parts, the text may be those in JSON, or a whole body.
fn body(text: String, task: Option<Task>, mut parameters: Map<String, Value>) -> Result<Value> {
    if let Some(mut chat) = chat(&text).filter(|_| task.as_ref().is_some_and(Task::is_text_to_text))
    {
        let revised =
            wire::table::revise(&chat, &wire::table::Prompt::Obvious, false).map_err(Usage)?;
        let own =
            wire::table::own_parameters(revised.fields.as_ref().unwrap_or(&chat)).map_err(Usage)?;
        let read = Vec::from_iter(wire::table::beside_messages(&chat).map(|it| it.0.clone()));
        let messages = chat.shift_remove("messages");
        // Its other keys choose an adapter, or draw a notice.
        chat.retain(|name, _| !read.contains(name));
        chat.insert("inputs".into(), messages.into());
        chat.insert("parameters".into(), wire::layered(&parameters, own).into());
        return Ok(chat.into());
    }
    let Some(task) = task.filter(|task| task.part_names().next().is_some()) else {
        return Ok(json!({"inputs": text, "parameters": parameters}));
    };
    let inputs = match tasks::python_json::from_slice(text.as_bytes()) {
        Ok(Value::Object(mut whole)) if whole.contains_key("inputs") => {
            if let Some(Value::Object(own)) = whole.shift_remove("parameters") {
                parameters = wire::layered(&parameters, own);
            }
            whole.insert("parameters".into(), parameters.into());
            return Ok(whole.into());
        }
        Ok(parts @ (Value::Object(_) | Value::Array(_))) if task.takes_objects() => parts,
        Ok(parts) if task.part_names().any(|name| parts.get(name).is_some()) => parts,
        Err(error) if task.takes_objects() && text.starts_with('{') => {
            return Err(Usage(format!("the input is not JSON: {error}")).into());
        }
        _ => text.into(),
    };
    Ok(json!({"inputs": inputs, "parameters": parameters}))
}

/// A text that is a chat: its messages, or a record of `batch` that has them.
fn chat(text: &str) -> Option<Map<String, Value>> {
    let record = match tasks::python_json::from_slice(text.as_bytes()).ok()? {
        messages @ Value::Array(_) => json!({"messages": messages}),
        record => record,
    };
    record.as_object().filter(|_| record["messages"][0]["role"].is_string()).cloned()
}

/// A handler's answer may have any shape, so it is always shown whole.
async fn answer(served: &Served, body: Value, as_json: bool) -> Result<(String, Notices)> {
    let gives_text = |task: &Task| task.is_text_to_text() || *task == Task::Transcription;
    let service = match served {
        Served::Engine(service) if !as_json && gives_text(&service.model.task) => service,
        _ => {
            return Ok(served
                .answer(body, None)
                .await
                .map(|(json, it)| (json + "\n", it.notices))?);
        }
    };
    let (mut call, _) = wire::toolkit::read(&service.model, body, wire::Format::Json)?;
    let mut texts = String::new();
    let mut print = |_, answer: &Answer| {
        if let Answer::Texts(output) = answer {
            texts.extend(output.sequences.iter().map(|sequence| sequence.as_text() + "\n"));
        } else if let Answer::Transcript(transcript) = answer {
            texts.extend([transcript.text.trim(), "\n"]);
        }
        Ok(())
    };
    call.notices.merge(
        tasks::answer(service, call.request, Priority::Interactive, &mut print).await?.notices,
    );
    Ok((texts, call.notices))
}

fn input(matches: &ArgMatches) -> Result<String> {
    if let Some(text) = matches.get_one::<String>("text").filter(|text| *text != "-") {
        return Ok(text.clone());
    }
    if stdin().is_terminal() {
        eprintln!("Type the text, then Ctrl-D on a line of its own.");
    }
    let mut bytes = Vec::new();
    stdin().take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    anyhow::ensure!(bytes.len() <= MAX_INPUT_BYTES, "the input is over {MAX_INPUT_BYTES} bytes");
    let text = std::io::read_to_string(wire::text::decoded(&bytes[..], wire::text::UTF_8));
    let text = text.context("standard input is not UTF-8")?;
    // The line break that echo adds is no part of the text.
    match text.trim_end_matches(['\r', '\n']) {
        "" => {
            Err(Usage("there is no text; give it as an argument or on standard input".into())
                .into())
        }
        text => Ok(text.to_owned()),
    }
}
