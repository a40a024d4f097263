//! The commands, one to a file.

mod batch;
mod check;
mod completions;
mod deploy;
mod engine;
mod invoke;
mod logs;
mod pack;
mod plan;
mod run;
mod selftest;
mod serve;
mod settings;
mod status;
mod table;
mod undeploy;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};

use clap::ArgMatches;
use clap::error::{ContextKind, ContextValue};

use crate::secrets::mask_value;
use crate::settings::{Given, Group, Remark, Settings, Usage, environment, flags};

const COMMANDS: &[Command] = &[
    serve::COMMAND,
    run::COMMAND,
    plan::COMMAND,
    batch::COMMAND,
    pack::COMMAND,
    check::COMMAND,
    deploy::COMMAND,
    status::COMMAND,
    logs::COMMAND,
    invoke::COMMAND,
    undeploy::COMMAND,
    settings::COMMAND,
    selftest::COMMAND,
    completions::COMMAND,
    engine::COMMAND,
    batch::jobs::COMMAND,
];

struct Command {
    name: &'static str,
    about: &'static str,
    /// The groups of settings that the command takes. All others keep their defaults.
    groups: &'static [Group],
    /// Adds the command's arguments that are not settings.
    arguments: fn(clap::Command) -> clap::Command,
    run: fn(Invocation) -> anyhow::Result<()>,
}

pub struct Invocation {
    pub matches: ArgMatches,
    pub given: Given,
}

impl Invocation {
    /// Reads the settings and starts the log.
    pub fn settings(&self) -> Result<Settings, Usage> {
        let settings = Settings::read(&self.given)?;
        crate::logs::start(&settings.log_level, settings.json_output);
        settings.region.as_deref().inspect(|region| aws::choose_region(region));
        Ok(settings)
    }

    /// Reports each variable that is not obeyed, and fails on those that must not be ignored.
    pub fn review_variables(&self) -> anyhow::Result<()> {
        let mut refusals = Vec::new();
        for remark in self.given.remarks() {
            match remark {
                Remark::Warning(warning) => tracing::warn!("{warning}"),
                Remark::Refusal(refusal) => refusals.push(refusal),
            }
        }
        anyhow::ensure!(refusals.is_empty(), refusals.join(". "));
        Ok(())
    }
}

/// Runs the command that the process's arguments name. On wrong usage, clap exits with 2.
pub fn dispatch() -> anyhow::Result<()> {
    ::engine::helper::host::<::batch::ParquetWork>();
    let parsed = interface().try_get_matches_from(arguments());
    let matches = parsed.unwrap_or_else(|error| masked(error).exit()).remove_subcommand();
    let (name, matches) = matches.expect("a command is required");
    let command = COMMANDS.iter().find(|command| command.name == name).expect("it was offered");
    let given = Given::new(command.groups, &matches, environment());
    (command.run)(Invocation { matches, given })
}

/// Masks secrets in a usage error, since clap quotes the argument that it rejects.
fn masked(mut error: clap::Error) -> clap::Error {
    for part in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand]
    {
        if let Some(ContextValue::String(text)) = error.get(part) {
            error.insert(part, ContextValue::String(mask_value(text)));
        }
    }
    error
}

fn interface() -> clap::Command {
    let commands = COMMANDS.iter().map(|command| {
        let interface = clap::Command::new(command.name).about(command.about);
        (command.arguments)(interface).args(flags(command.groups)).args_override_self(true)
    });
    clap::Command::new("plimsoll")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands(commands)
}

/// The process's arguments. TGI's image is started with flags and no command, which means `serve`.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let first = arguments.get(1).and_then(|first| first.to_str());
    if first.is_some_and(|flag| flag.starts_with("--") && !["--help", "--version"].contains(&flag))
    {
        arguments.insert(1, serve::COMMAND.name.into());
    }
    arguments
}

/// Writes a result. A reader that has seen enough, such as `head`, is no failure.
fn print(text: &str) -> anyhow::Result<()> {
    let mut output = std::io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
