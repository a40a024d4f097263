//! `plimsoll batch`.

mod flags;
mod identity;
pub mod jobs;
mod loaded;
mod trial;

use std::sync::Arc;

use anyhow::Result;
use batch::{Location, Output, Target, Totals};
use clap::{Arg, ArgAction, ArgMatches, value_parser};
use handler::{Fallback, Files};
use tasks::Isolation;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use wire::table::Edition;

use self::loaded::{EDGE, Keeper};
use super::{Command, Invocation, print, serve};
use crate::failure::RecordsFailed;
use crate::logs;
use crate::model::ModelSettings;
use crate::settings::{Given, Group, Settings};
use crate::start::Prepared;
use crate::subject::Subject;

pub const COMMAND: Command = Command {
    name: "batch",
    about: "Answer a file of records; running the same command again resumes",
    groups: &[
        Group::Batch,
        Group::Prompts,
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
    let json = Arg::new("json")
        .long("json")
        .action(ArgAction::SetTrue)
        .help("Print a trial's report as JSON");
    command.arg(json).subcommand(merge).args_conflicts_with_subcommands(true)
}

fn run(invocation: Invocation) -> Result<()> {
    logs::never_block()?;
    let settings = invocation.settings()?;
    let runtime = serve::runtime(&settings)?;
    // Once caught, it is an error like a full disk, and not a core dump.
    runtime.block_on(async { signal(SignalKind::from_raw(SIGXFSZ)).map(drop) })?;
    let totals = match invocation.matches.subcommand_matches("merge") {
        Some(matches) => merge(matches)?,
        None => {
            if settings.url.is_none() && settings.endpoint.is_none() {
                invocation.review_variables()?;
            }
            let as_json = invocation.matches.get_flag("json");
            match trial::is_asked(&settings) {
                true => report_on_trial(&settings, &invocation.given, as_json, &runtime)?,
                false if as_json => {
                    return Err(crate::settings::Usage(
                        "--json is for the report of --limit or --compare".into(),
                    )
                    .into());
                }
                false => answer(&settings, &invocation.given, &runtime)?,
            }
        }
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

/// The report is the result, unless the answers have taken standard output.
fn report_on_trial(
    settings: &Settings,
    given: &Given,
    as_json: bool,
    runtime: &Runtime,
) -> Result<Totals> {
    let (report, totals) = trial::run(settings, given, &mut Keeper::new(runtime), &mut ())?;
    let text =
        if as_json { format!("{}\n", serde_json::json!(report)) } else { report.to_string() };
    logs::flush();
    match settings.output {
        Some(Location::Standard) => logs::print(&text),
        _ => print(&text)?,
    }
    Ok(totals)
}

fn answer(settings: &Settings, given: &Given, runtime: &Runtime) -> Result<Totals> {
    let destination =
        flags::destination(settings, given)?.expect("only a trial may have no output");
    // Then no record is left to answer, and the model does not matter.
    let is_retried = |output: &Output| settings.retry_errors && output.is_complete();
    if let Some(mut remote) = flags::remote(settings, given)? {
        let subject = Subject::of_remote(settings);
        let mut input = flags::input(settings, &subject, Some(&destination))?;
        let server = runtime.block_on(remote.describe())?;
        flags::suit(
            &mut input.defaults,
            settings,
            &subject.described(&server),
            Some(&destination),
        )?;
        let output = Output::open(destination, &input, server.identity)?;
        if is_retried(&output) {
            return Ok(output.finish()?);
        }
        return Ok(batch::run(&input, output, Target::Remote(Arc::new(remote)), runtime, &mut ())?);
    }

    let mut model_settings = ModelSettings::new(settings, given)?;
    model_settings.tasks.prefers_saved_task = destination.edition() != Edition::First;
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
    let input = flags::input(settings, &Subject::of_local(&prepared)?, Some(&destination))?;
    loaded::make_room(&mut prepared, &input);
    let mut blueprint = prepared.plan(&model_settings.options, &EDGE)?;
    if let Some((begun, planned)) = begun.zip(blueprint.as_ref())
        && let Some(options) = identity::as_begun(&begun, planned, &model_settings.options)
    {
        blueprint = prepared.plan(&options, &EDGE)?;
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
    let server::Model { served, id, .. } =
        prepared.start(blueprint.as_ref(), isolation, |_, _| {})?;
    let run = || {
        if needs_start {
            output.pin(details()?)?;
        }
        if output.is_complete() {
            return Ok(output.finish()?);
        }
        Ok(batch::run(&input, output, Target::Local(served.clone(), id.into()), runtime, &mut ())?)
    };
    let totals = run();
    runtime.block_on(served.stop());
    totals
}
