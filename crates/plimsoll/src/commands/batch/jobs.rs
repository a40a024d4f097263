//! `plimsoll jobs`, which the Python API runs as its child. It is not listed in the help.
//!
//! Each line of standard input is a JSON list of `batch`'s flags. The model stays loaded for as long as
//! they name the same one, and without `--input` it is only loaded. Standard output has lines of JSON:
//! `progress`, and then a `result` or an `error`. The process ends with its standard input or its
//! parent, whatever it is doing.

use std::io::stdin;
use std::os::unix::process::parent_id;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use batch::{Observer, Output};
use serde_json::{Value, json};

use super::loaded::Keeper;
use super::{flags, trial};
use crate::commands::{Command, Invocation, print, serve};
use crate::settings::{Given, Settings, environment};
use crate::{failure, logs};

pub const COMMAND: Command = Command {
    name: "jobs",
    about: "Run batch jobs for a parent process",
    groups: super::COMMAND.groups,
    arguments: |command| command.hide(true),
    run,
};

const PROGRESS_EVERY: Duration = Duration::from_millis(100);

fn run(invocation: Invocation) -> Result<()> {
    logs::never_block()?;
    let runtime = serve::runtime(&invocation.settings()?)?;
    invocation.review_variables()?;
    let (sender, lines) = mpsc::sync_channel(1);
    std::thread::spawn(move || {
        stdin().lines().map_while(Result::ok).for_each(|line| drop(sender.send(line)));
        end();
    });
    // A fork of the parent keeps standard input open.
    let parent = parent_id();
    std::thread::spawn(move || {
        while parent_id() == parent {
            std::thread::sleep(PROGRESS_EVERY);
        }
        end();
    });
    let mut keeper = Keeper::new(&runtime);
    for line in lines {
        let given = serde_json::from_str(&line)
            .map_err(Into::into)
            .and_then(|words| flags::parse(words, environment()));
        let reply = match given.and_then(|given| answer(&given, &mut keeper)) {
            Ok(result) => json!({"result": result}),
            Err(error) => {
                let (cause, code) = failure::explain(&error);
                json!({"error": cause, "code": code})
            }
        };
        print(&format!("{reply}\n"))?;
    }
    Ok(())
}

/// The engine and any Python end when their pipes to this process close.
fn end() -> ! {
    store::remove_unfinished();
    std::process::exit(0)
}

fn answer(given: &Given, keeper: &mut Keeper) -> Result<Value> {
    let settings = Settings::read(given)?;
    let mut progress = Progress(Instant::now());
    if settings.input.is_none() {
        return Ok(json!({"task": keeper.preload(given)?}));
    }
    if trial::is_asked(&settings) {
        let (report, _) = trial::run(&settings, given, keeper, &mut progress)?;
        return Ok(json!({"report": report, "text": report.to_string()}));
    }
    let destination =
        flags::destination(&settings, given)?.expect("only a trial may have no output");
    let (input, target, _) = keeper.open(&settings, given, Some(&destination))?;
    let output = Output::open(destination, &input, Value::Null)?;
    Ok(json!(batch::run(&input, output, target, keeper.runtime, &mut progress)?))
}

/// When it was last reported.
struct Progress(Instant);

impl Observer for Progress {
    fn progress(&mut self, done: u64, records: u64) {
        if done == records || self.0.elapsed() >= PROGRESS_EVERY {
            self.0 = Instant::now();
            // A parent that has gone is noticed on standard input.
            let _ = print(&format!("{}\n", json!({"progress": [done, records]})));
        }
    }
}
