//! `plimsoll undeploy`.

use clap::{Arg, ArgAction, ArgGroup, value_parser};
use deploy::Name;

use super::{Command, Invocation, print};
use crate::settings::Group;

pub const COMMAND: Command = Command {
    name: "undeploy",
    about: "Remove an endpoint that `deploy` made, with its configuration and model",
    groups: &[Group::Aws, Group::Logs],
    arguments,
    run,
};

fn arguments(command: clap::Command) -> clap::Command {
    let name = |id| Arg::new(id).value_name("NAME").value_parser(value_parser!(Name));
    let dry_run = Arg::new("dry_run").long("dry-run").action(ArgAction::SetTrue);
    command
        .arg(name("plain").help("The endpoint, or a transform job to stop"))
        .arg(name("flagged").long("name").help("The same, as `deploy` takes it"))
        .group(ArgGroup::new("name").args(["plain", "flagged"]).required(true))
        .arg(dry_run.help("Only say what would be removed"))
}

fn run(invocation: Invocation) -> anyhow::Result<()> {
    invocation.settings()?;
    let matches = &invocation.matches;
    let name = matches.get_one("plain").or(matches.get_one("flagged")).expect("one is required");
    let dry_run = matches.get_flag("dry_run");
    let resources = deploy::undeploy(name, dry_run)?;
    if dry_run {
        resources.iter().try_for_each(|resource| print(&format!("would remove {resource}\n")))?;
    }
    Ok(())
}
