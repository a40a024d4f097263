//! `plimsoll logs`.

use std::io::Write;
use std::ops::ControlFlow;
use std::time::{Duration, UNIX_EPOCH};

use clap::{Arg, ArgAction, value_parser};
use deploy::{LogQuery, Name};

use super::{Command, Invocation, print};
use crate::settings::{Group, parse_time};

pub const COMMAND: Command = Command {
    name: "logs",
    about: "Print the log of an endpoint or a transform job",
    groups: &[Group::Aws, Group::Logs],
    arguments,
    run,
};

const MOST_LINES: i64 = 10_000;

fn arguments(command: clap::Command) -> clap::Command {
    let flag = |name: &'static str, help: &'static str| Arg::new(name).long(name).help(help);
    let lines = flag("lines", "How many of its last lines").short('n').value_name("N");
    command.args([
        Arg::new("name")
            .value_name("NAME")
            .value_parser(value_parser!(Name))
            .required(true)
            .help("The endpoint or job"),
        lines.value_parser(value_parser!(u16).range(1..=MOST_LINES)).default_value("100"),
        flag("since", "Only lines of the last 30s, 10m or 2h")
            .value_name("TIME")
            .value_parser(parse_time),
        flag("follow", "Go on with new lines, until Ctrl-C or the job's end")
            .short('f')
            .action(ArgAction::SetTrue),
        flag("dry-run", "Only print the calls").action(ArgAction::SetTrue),
    ])
}

fn run(invocation: Invocation) -> anyhow::Result<()> {
    invocation.settings()?;
    let matches = &invocation.matches;
    let start =
        UNIX_EPOCH.elapsed()?.saturating_sub(*matches.get_one("since").unwrap_or(&Duration::MAX));
    let query = LogQuery {
        name: matches.get_one::<Name>("name").expect("it is required").clone(),
        lines: usize::from(*matches.get_one::<u16>("lines").expect("it has a default")),
        start: start.as_millis() as u64,
        follows: matches.get_flag("follow"),
    };
    if matches.get_flag("dry-run") {
        return print(&query.preview());
    }
    // A reader that has seen enough, such as `head`, ends the following.
    let show = |line: &str| {
        writeln!(std::io::stdout(), "{line}").map_or(ControlFlow::Break(()), ControlFlow::Continue)
    };
    Ok(query.read(show)?)
}
