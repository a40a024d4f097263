//! `plimsoll settings`.

use clap::{Arg, ArgAction};

use super::{Command, Invocation, print};
use crate::settings::{Group, Remark, listing};

pub const COMMAND: Command = Command {
    name: "settings",
    about: "List every setting: flag, variables, default, meaning, and its value now",
    groups: Group::ALL,
    arguments,
    run,
};

fn arguments(command: clap::Command) -> clap::Command {
    let switch = |name| Arg::new(name).long(name).action(ArgAction::SetTrue);
    command
        .arg(switch("json").help("Print the list as JSON"))
        .arg(switch("markdown").conflicts_with("json").help("Print the page of the docs"))
}

/// Lists wrong values too, since finding one is a reason to ask.
fn run(invocation: Invocation) -> anyhow::Result<()> {
    let Invocation { matches, given } = &invocation;
    if matches.get_flag("markdown") {
        return print(&listing::markdown());
    }
    if matches.get_flag("json") {
        print(&format!("{:#}\n", listing::json(given)))?;
    } else {
        print(&listing::text(given))?;
    }
    invocation.settings()?;
    for Remark::Warning(text) | Remark::Refusal(text) in given.remarks() {
        tracing::warn!("{text}");
    }
    Ok(())
}
