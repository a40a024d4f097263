//! `plimsoll run`.

use std::io::{IsTerminal, Read, stdin};

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgMatches};
use serde_json::json;
use tasks::{Route, Service};

use super::{Command, Invocation, print};
use crate::model::{Edge, Order};
use crate::settings::{Group, Usage};

pub const COMMAND: Command = Command {
    name: "run",
    about: "Answer one text, with no server",
    groups: &[Group::Model, Group::Hardware, Group::Limits, Group::Requests, Group::Logs],
    arguments,
    run,
};

const MAX_INPUT_BYTES: usize = 64 << 20;
/// For the answer, with its tokens.
const ANSWER_BYTES: usize = 4 << 20;

fn arguments(command: clap::Command) -> clap::Command {
    let json = "Print what /invocations would answer, instead of the new text alone";
    command
        .arg(Arg::new("text").value_name("TEXT").help("The input [default: standard input]"))
        .arg(Arg::new("json").long("json").action(ArgAction::SetTrue).help(json))
}

fn run(invocation: Invocation) -> Result<()> {
    let settings = invocation.settings()?;
    invocation.review_variables()?;
    let order = Order::new(&settings, &invocation.given)?;
    let text = input(&invocation.matches)?;
    let repository = order.open()?;
    let edge = 2 * text.len() + ANSWER_BYTES;
    let blueprint = order.plan(&repository, &Edge { wanted: edge, least: edge })?;
    let service = Service::start(&repository, &blueprint, order.tasks, |_, _| {})?;

    let body = json!({"inputs": text, "parameters": settings.parameters});
    let call = service.parse(body, Route::Invocations)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (answer, notices) = if invocation.matches.get_flag("json") {
        let answer = runtime.block_on(service.answer(call))?;
        (answer.json + "\n", answer.notices)
    } else {
        let generated = runtime.block_on(service.generate(call.request))?;
        let sequences = generated.outputs.into_iter().flat_map(|output| output.sequences);
        (sequences.map(|sequence| sequence.text + "\n").collect(), generated.notices)
    };
    notices.iter().for_each(|notice| tracing::warn!("{notice}"));
    print(&answer)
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
    let text = String::from_utf8(bytes).context("standard input is not UTF-8")?;
    // An editor's byte-order mark and echo's line break are no part of the text.
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        "" => {
            Err(Usage("there is no text; give it as an argument or on standard input".into())
                .into())
        }
        text => Ok(text.to_owned()),
    }
}
