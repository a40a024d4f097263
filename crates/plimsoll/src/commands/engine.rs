//! `plimsoll engine`, which other commands run as their child. It is not listed in the help.

use super::Command;

pub const COMMAND: Command = Command {
    name: engine::CHILD_COMMAND,
    about: "Run the engine for a parent process",
    groups: &[],
    arguments: |command| command.hide(true),
    run: |_| Ok(engine::serve_parent()?),
};
