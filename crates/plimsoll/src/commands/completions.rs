//! `plimsoll completions`.

use clap::{Arg, value_parser};
use clap_complete::Shell;

use super::{Command, Invocation, interface, print};

pub const COMMAND: Command = Command {
    name: "completions",
    about: "Print a script that completes commands and flags in a shell",
    groups: &[],
    arguments,
    run,
};

fn arguments(command: clap::Command) -> clap::Command {
    let shell = Arg::new("shell").value_name("SHELL").value_parser(value_parser!(Shell));
    command.arg(shell.required(true))
}

fn run(invocation: Invocation) -> anyhow::Result<()> {
    let shell: Shell = *invocation.matches.get_one("shell").expect("it is required");
    let mut script = Vec::new();
    let mut offered = listed(&interface()).version(env!("CARGO_PKG_VERSION"));
    clap_complete::generate(shell, &mut offered, "plimsoll", &mut script);
    print(&String::from_utf8_lossy(&script))
}

/// The command without its hidden parts, since clap's generators would also offer what `--help`
/// hides.
fn listed(command: &clap::Command) -> clap::Command {
    let commands = command.get_subcommands().filter(|command| !command.is_hide_set());
    clap::Command::new(command.get_name().to_owned())
        .about(command.get_about().cloned().unwrap_or_default())
        .args(command.get_arguments().filter(|argument| !argument.is_hide_set()).cloned())
        .groups(command.get_groups().cloned())
        .subcommands(commands.map(listed))
}
