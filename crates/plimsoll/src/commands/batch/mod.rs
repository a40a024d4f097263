//! `plimsoll batch`.

mod identity;

use std::sync::Arc;

use anyhow::Result;
use batch::{
    Address, Defaults, Destination, Input, Location, Output, ParquetMemory, Passing, Prompt,
    Reading, Remote, Shard, Target, Totals,
};
use clap::{Arg, ArgMatches, value_parser};
use handler::{Fallback, Files};
use serde_json::Value;
use tasks::{Isolation, Task};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::serve::{self, USUAL_CONCURRENT_REQUESTS};
use super::{Command, Invocation};
use crate::failure::RecordsFailed;
use crate::logs;
use crate::model::{BodyMemory, ModelSettings};
use crate::settings::{Given, Group, Settings, Usage};
use crate::start::Prepared;

pub const COMMAND: Command = Command {
    name: "batch",
    about: "Answer a file of records; running the same command again resumes",
    groups: &[
        Group::Batch,
        Group::Model,
        Group::Hardware,
        Group::Limits,
        Group::Requests,
        Group::Python,
        Group::Access,
        Group::Logs,
    ],
    arguments,
    run,
};

/// Sent when a file passes the size that a process may write.
const SIGXFSZ: i32 = 25;

fn arguments(command: clap::Command) -> clap::Command {
    let location = |name, help| Arg::new(name).value_parser(value_parser!(Location)).help(help);
    let shards = "The shards' outputs, or one name with {shard} in it that stands for all";
    let merge = clap::Command::new("merge")
        .about("Join the shards of a job, checking that every record is there once")
        .arg(location("into", "Where they go").long("output").value_name("OUT").required(true))
        .arg(location("shards", shards).value_name("SHARD").num_args(1..).required(true));
    command.subcommand(merge).args_conflicts_with_subcommands(true)
}

fn run(invocation: Invocation) -> Result<()> {
    logs::never_block()?;
    let settings = invocation.settings()?;
    let runtime = serve::runtime(&settings)?;
    // Once caught, it is an error like a full disk, and not a core dump.
    runtime.block_on(async { signal(SignalKind::from_raw(SIGXFSZ)).map(drop) })?;
    let totals = match invocation.matches.subcommand_matches("merge") {
        Some(matches) => merge(matches)?,
        None => answer(&settings, &invocation, &runtime)?,
    };
    if totals.errors > 0 {
        return Err(RecordsFailed(totals).into());
    }
    tracing::info!("done: {totals}");
    Ok(())
}

fn merge(matches: &ArgMatches) -> Result<Totals> {
    let shards: Vec<Location> = matches.get_many("shards").into_iter().flatten().cloned().collect();
    Ok(batch::merge(&shards, matches.get_one("into").expect("it is required"))?)
}

fn answer(settings: &Settings, invocation: &Invocation, runtime: &Runtime) -> Result<Totals> {
    let given = &invocation.given;
    let (Some(from), Some(to)) = (&settings.input, &settings.output) else {
        let problem = "a job needs --input and --output; - is standard input or output";
        return Err(Usage(problem.into()).into());
    };
    let mut destination =
        Destination::new(to, settings.output_format, shard(settings, given)?, from)?;
    if settings.retry_errors {
        destination = destination.for_retry()?;
    }
    let mut reading = Reading { edition: destination.edition(), ..reading(settings)? };
    let mut defaults = defaults(settings)?;
    let open = |task: Option<Task>, has_handler: bool, media: Option<Passing>| {
        reading.media = media;
        defaults.has_handler = has_handler;
        match (&reading.prompt, task) {
            (Prompt::Obvious, Some(task)) if task.answers_questions() => {
                reading.prompt = Prompt::Question;
            }
            (Prompt::Obvious, task) => defaults.task = task,
            (_, task) => defaults.task = task.filter(Task::embeds),
        }
        Input::open(from, reading, defaults)
    };
    // Then no record is left to answer, and the model does not matter.
    let is_retried = |output: &Output| settings.retry_errors && output.is_complete();
    if let Some(mut remote) = remote(settings, given)? {
        let mut input = open(
            named_task(settings),
            false,
            named_task(settings).filter(Task::takes_files).and(Some(Passing::Inline)),
        )?;
        let server = runtime.block_on(remote.describe())?;
        input.defaults.has_handler = server.has_handler;
        let output = Output::open(destination, &input, server.identity)?;
        if is_retried(&output) {
            return Ok(output.finish()?);
        }
        return Ok(batch::run(&input, output, Target::Remote(Arc::new(remote)), runtime)?);
    }

    invocation.review_variables()?;
    let mut model_settings = ModelSettings::new(settings, given)?;
    let mut prepared = Prepared::new(&model_settings, runtime.handle())?;
    let begun = destination.earlier_job();
    // The engine may have gained the model since, but a job's answers must all come from one place.
    if prepared.serving.is_planned()
        && settings.fallback == Fallback::Auto
        && begun.as_ref().is_some_and(identity::is_of_python)
    {
        tracing::info!("the job began in the fallback, and goes on there");
        model_settings.python.fallback = Fallback::Always;
        prepared = Prepared::new(&model_settings, runtime.handle())?;
    }
    let takes_files = engine::describe(prepared.files.config()).is_ok_and(|it| it.media.is_some());
    let media = (takes_files && prepared.serving.is_planned()).then_some(Passing::ByPath);
    let input = open(prepared.task(), prepared.serving.script.is_some(), media)?;
    prepared.tasks.files.reads_paths |= input.is_media();
    prepared.tasks.other_helper_bytes = input.helper_bytes();
    let edge = BodyMemory { wanted: batch::WORKING_BYTES, least: batch::WORKING_BYTES };
    let mut blueprint = prepared.plan(&model_settings.options, &edge)?;
    if let Some((begun, planned)) = begun.zip(blueprint.as_ref())
        && let Some(options) = identity::as_begun(&begun, planned, &model_settings.options)
    {
        blueprint = prepared.plan(&options, &edge)?;
    }
    let model = identity::identity(&prepared, blueprint.as_ref(), settings)?;
    let mut output = Output::open(destination, &input, model)?;
    if is_retried(&output) {
        return Ok(output.finish()?);
    }
    let files = Files(prepared.files.0.clone());
    let serving = prepared.serving.clone();
    let details = || identity::details(&files, &serving, &model_settings.tasks);
    let needs_start = identity::needs_start(&files, &serving);
    if !needs_start {
        output.pin(details()?)?;
        if output.is_complete() {
            return Ok(output.finish()?);
        }
    }
    blueprint.iter().for_each(|blueprint| logs::show_plan(&blueprint.plan));
    let isolation = Isolation::Process { step_timeout: settings.step_timeout };
    let served = prepared.start(blueprint.as_ref(), isolation, |_, _| {})?.served;
    let run = || {
        if needs_start {
            output.pin(details()?)?;
        }
        if output.is_complete() {
            return Ok(output.finish()?);
        }
        Ok(batch::run(&input, output, Target::Local(served.clone()), runtime)?)
    };
    let totals = run();
    runtime.block_on(served.stop());
    totals
}

/// A server's task is known only if the user names it.
fn named_task(settings: &Settings) -> Option<Task> {
    Task::named(settings.task.as_ref()?, &Value::Null).ok()
}

fn both(first: &str, second: &str) -> Usage {
    Usage(format!("{first} and {second} cannot both be given"))
}

fn shard(settings: &Settings, given: &Given) -> Result<Shard, Usage> {
    const INDEX: &str = "JOB_COMPLETION_INDEX";
    match (settings.shard, settings.shards, given.environment.get(INDEX)) {
        (Some(_), Some(_), _) => Err(both("--shard", "--shards")),
        (Some(shard), None, _) => Ok(shard),
        (None, None, None) => Ok(Shard::WHOLE),
        (None, Some(count), Some(index)) => format!("{index}/{count}")
            .parse()
            .map_err(|reason| Usage(format!("{INDEX} is {index} of --shards {count}: {reason}"))),
        (None, Some(_), None) => Err(Usage(format!(
            "--shards needs {INDEX}, which a Kubernetes indexed Job sets; elsewhere use --shard I/N"
        ))),
        (None, None, Some(_)) => Err(Usage(format!(
            "{INDEX} is set, so this is one pod of several; give their number as --shards, or \
             --shard 0/1 for every record"
        ))),
    }
}

fn reading(settings: &Settings) -> Result<Reading> {
    let prompt = match (&settings.column, &settings.template) {
        (Some(_), Some(_)) => return Err(both("--column", "--template").into()),
        (Some(name), None) => Prompt::Column(name.clone()),
        (None, Some(template)) => Prompt::Template(template.clone()),
        (None, None) => Prompt::Obvious,
    };
    let Settings { input_format: format, encoding, header_line, .. } = *settings;
    let host = engine::Options { memory: settings.memory, ..Default::default() }.machine()?;
    let parquet_memory =
        ParquetMemory::new(settings.parquet_memory.unwrap_or(host.memory.bytes / 4));
    Ok(Reading { prompt, format, encoding, header_line, parquet_memory, ..Reading::default() })
}

/// A `seed` among the parameters is the job's, since the same seed for every record would tie
/// their samples together.
fn defaults(settings: &Settings) -> Result<Defaults, Usage> {
    let mut parameters = settings.parameters.clone();
    let listed = parameters.shift_remove("seed").and_then(|seed| seed.as_u64());
    parameters.sort_keys();
    match (settings.seed, listed) {
        (Some(_), Some(_)) => Err(both("--seed", "`seed` in --parameters")),
        (seed, listed) => {
            Ok(Defaults { parameters, seed: seed.or(listed).unwrap_or(0), ..Defaults::default() })
        }
    }
}

fn remote(settings: &Settings, given: &Given) -> Result<Option<Remote>> {
    let address = match (settings.url.clone(), settings.endpoint.clone()) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => return Err(both("--url", "--endpoint").into()),
        (Some(url), None) => Address::Server { url, api_key: api_key(settings, given) },
        (None, Some(name)) => Address::Endpoint(name),
    };
    let servers = [Group::Model, Group::Hardware, Group::Limits, Group::Requests, Group::Python];
    for (field, origin) in given.origins(&servers) {
        let names_columns = field == "task"
            && named_task(settings)
                .is_some_and(|task| task.takes_files() || task.part_names().next().is_some());
        if !(names_columns || ["parameters", "max_concurrent_requests"].contains(&field)) {
            tracing::warn!("{origin} has no effect: the server's own settings apply");
        }
    }
    let most = settings.max_concurrent_requests.unwrap_or(USUAL_CONCURRENT_REQUESTS);
    Ok(Some(Remote::new(address, most, settings.patience)?))
}

/// A server takes TGI's `API_KEY`. In a caller's shell, that may well be another service's secret.
fn api_key(settings: &Settings, given: &Given) -> Option<String> {
    let origin = &given.choice("api_key")?.origin;
    if origin.starts_with("--") || origin.starts_with("PLIMSOLL_") {
        return settings.api_key.clone();
    }
    tracing::warn!("{origin} is not sent; if the server needs a key, set PLIMSOLL_API_KEY");
    None
}
