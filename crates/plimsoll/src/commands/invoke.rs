//! `plimsoll invoke`.

use std::io::{ErrorKind, IsTerminal, Read, Write, stdin, stdout};

use anyhow::Result;
use aws::Url;
use clap::{Arg, ArgAction, ArgMatches, value_parser};
use deploy::{Body, Name};
use serde_json::{Map, Value, json};

use super::{Command, Invocation, print};
use crate::settings::{Group, Usage};

pub const COMMAND: Command = Command {
    name: "invoke",
    about: "Send an endpoint one request, and print its answer",
    groups: &[Group::Aws, Group::Logs],
    arguments,
    run,
};

const JSON: &str = "application/json";
/// SageMaker's limit on a request to a real-time endpoint.
const MOST_BYTES: usize = 25 << 20;

fn arguments(command: clap::Command) -> clap::Command {
    let flag = |name: &'static str, value: &'static str, help: &'static str| {
        Arg::new(name).long(name).value_name(value).help(help)
    };
    let object = |text: &str| serde_json::from_str::<Map<String, Value>>(text);
    let text = "A text, or a JSON object that is the whole body [default: standard input]";
    command.args([
        Arg::new("name")
            .value_name("NAME")
            .value_parser(value_parser!(Name))
            .required(true)
            .help("The endpoint"),
        Arg::new("text").value_name("TEXT").help(text),
        flag("parameters", "JSON", "Such as {\"max_new_tokens\":50}").value_parser(object),
        flag("content-type", "TYPE", "Send the input as it is, with this type")
            .value_parser(media_type)
            .conflicts_with("parameters"),
        flag("accept", "TYPE", "That of the answer").value_parser(media_type).default_value(JSON),
        flag("input", "S3_URL", "An asynchronous endpoint's request, in place of TEXT")
            .value_parser(value_parser!(Url))
            .conflicts_with_all(["text", "parameters"]),
        Arg::new("dry-run")
            .long("dry-run")
            .action(ArgAction::SetTrue)
            .help("Only print the request"),
    ])
}

fn media_type(text: &str) -> Result<String, &'static str> {
    let is_header = text.len() <= 1024 && text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    if is_header && text.contains('/') {
        Ok(text.into())
    } else {
        Err("it takes a type such as text/csv")
    }
}

fn run(invocation: Invocation) -> Result<()> {
    invocation.settings()?;
    let matches = &invocation.matches;
    let content_type = matches.get_one::<String>("content-type");
    let body = match (matches.get_one::<Url>("input"), content_type) {
        (Some(url), _) => Body::OnS3(url.clone()),
        (None, Some(_)) => Body::Here(input(matches)?),
        (None, None) => Body::Here(as_json(&input(matches)?, matches.get_one("parameters"))?),
    };
    let request = deploy::Invocation {
        endpoint: matches.get_one::<Name>("name").expect("it is required").clone(),
        body,
        content_type: content_type.map_or(JSON, String::as_str).into(),
        accept: matches.get_one::<String>("accept").expect("it has a default").clone(),
    };
    if matches.get_flag("dry-run") {
        return print(&request.preview());
    }
    let mut answer = request.send()?;
    if str::from_utf8(&answer).is_ok_and(|text| !text.ends_with('\n')) {
        answer.push(b'\n');
    }
    match stdout().write_all(&answer).and_then(|()| stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn input(matches: &ArgMatches) -> Result<Vec<u8>> {
    if let Some(text) = matches.get_one::<String>("text").filter(|text| *text != "-") {
        return Ok(text.clone().into());
    }
    if stdin().is_terminal() {
        eprintln!("Type the text, then Ctrl-D on a line of its own.");
    }
    let mut bytes = Vec::new();
    stdin().take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    let problem = match bytes.len() {
        0 => "there is no text; give it as an argument or on standard input".into(),
        1..=MOST_BYTES => return Ok(bytes),
        _ => format!(
            "the input is over SageMaker's {MOST_BYTES} bytes; an asynchronous endpoint takes more, with --input"
        ),
    };
    Err(Usage(problem).into())
}

/// A JSON object is the body, and any other text its `inputs`.
fn as_json(input: &[u8], parameters: Option<&Map<String, Value>>) -> Result<Vec<u8>, Usage> {
    let text = std::io::read_to_string(wire::text::decoded(input, wire::text::UTF_8));
    let text = text.map_err(|_| Usage("the input is not UTF-8; give its --content-type".into()))?;
    let mut body = match serde_json::from_str(&text) {
        Ok(body @ Value::Object(_)) => body,
        // The line break that echo adds is no part of the text.
        _ => json!({"inputs": text.trim_end_matches(['\r', '\n'])}),
    };
    if let Some(parameters) = parameters {
        let own = body["parameters"].as_object().cloned().unwrap_or_default();
        body["parameters"] = wire::layered(parameters, own).into();
    }
    Ok(body.to_string().into())
}
