//! `plimsoll selftest`.

mod cases;
mod compare;
mod compile;
mod decoding;
mod figures;
mod speed;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, value_parser};
use store::{Depth, Repository};

use super::{Command, Invocation, print};
use crate::model;
use crate::settings::{Group, Usage};

pub const COMMAND: Command = Command {
    name: "selftest",
    about: "Compare a device's kernels and models with the plain interpreter, and time them",
    groups: &[Group::Model, Group::Hardware, Group::Limits, Group::Logs],
    arguments,
    run,
};

fn arguments(command: clap::Command) -> clap::Command {
    let switch = |name| Arg::new(name).long(name).action(ArgAction::SetTrue);
    let compile = "Only compile the CUDA kernels for every architecture, which needs no GPU";
    let json = "Check no tiny model, and print the timings as JSON";
    command
        .arg(
            switch("quick")
                .help("Try one precision for each model and placement, and time nothing"),
        )
        .arg(switch("compile").conflicts_with("quick").help(compile))
        .arg(
            Arg::new("only")
                .long("only")
                .value_name("TARGETS")
                .value_delimiter(',')
                .requires("compile")
                .help("Compile only these, such as sm_75-pick,sm_90-matrix-int8"),
        )
        .arg(
            Arg::new("keep")
                .long("keep")
                .value_name("FOLDER")
                .value_parser(value_parser!(PathBuf))
                .requires("compile")
                .help("Write each compiled module's source and machine code there"),
        )
        .arg(switch("json").conflicts_with_all(["quick", "compile"]).help(json))
        .arg(switch("untimed").conflicts_with("json").help("Check every tiny model, but time nothing"))
        .arg(switch("sanitized").requires("quick").help("For compute-sanitizer: give each buffer its own allocation, and wait for a GPU however long it takes"))
        .arg(
            Arg::new("case")
                .long("case")
                .value_name("TEXT")
                .conflicts_with_all(["compile", "json"])
                .help(
                    "Run only the checks that have TEXT as a word of their name, and time nothing",
                ),
        )
        .after_help(
            "With --model, it runs that model on random weights instead, from its config.json.",
        )
}

fn run(invocation: Invocation) -> Result<()> {
    let Invocation { matches, given } = &invocation;
    let settings = invocation.settings()?;
    if matches.get_flag("compile") {
        let only: Vec<_> = matches.get_many("only").into_iter().flatten().collect();
        return compile::run(&only, matches.get_one("keep"));
    }
    let mut options = model::options(&settings, given)?;
    options.gpus = crate::gpus::of_this_machine(&settings, given)?;
    let as_json = matches.get_flag("json");
    let usual_model = speed::usual_model(!options.gpus.described.is_empty());
    if given.choice("model").is_some() {
        let repository = Repository::open(&model::source(&settings, given)?)?;
        let mut adapters = model::adapters(&settings, given)?;
        adapters.open(&repository, true, Depth::Outline)?;
        options.slots = adapters.slots;
        return speed::report(repository.config(), &options, as_json);
    } else if as_json {
        return speed::report(&usual_model, &options, true);
    }

    let is_quick = matches.get_flag("quick");
    options.gpus.are_sanitized = matches.get_flag("sanitized");
    let names: Vec<_> = options.gpus.described.iter().map(|gpu| &*gpu.name).collect();
    print(&format!(
        "On: {}\n",
        if names.is_empty() { "the CPU".into() } else { names.join(", ") }
    ))?;
    let mut cases = cases::all(&options, is_quick);
    let chosen = matches.get_one::<String>("case");
    if let Some(chosen) = chosen {
        cases.retain(|case| case.name.split(' ').any(|word| word == chosen));
        let examples = "llama, float16 or whole";
        ensure!(
            !cases.is_empty(),
            Usage(format!("--case is `{chosen}`, which names no check; try {examples}"))
        );
    }
    // While the GPUs are open, no check has to wait for their contexts to be made.
    let held = options.gpus.described.first().map(|_| options.gpus.open(&options.gpus.numbers));
    let held = held.transpose()?;
    let mut failures = 0;
    for case in &cases {
        let verdict = match compare::check(case) {
            Ok(error) => format!("ok, off by at most {error:.1e}"),
            Err(error) => {
                failures += 1;
                format!("FAILED: {error:#}")
            }
        };
        print(&format!("{}  {verdict}\n", case.name))?;
    }
    ensure!(failures == 0, "{failures} of {} checks failed", cases.len());
    print(&format!("All {} checks passed.\n", cases.len()))?;
    drop(held);
    let is_untimed = is_quick || chosen.is_some() || matches.get_flag("untimed");
    if is_untimed || options.gpus.are_emulated {
        return Ok(());
    }
    speed::report(&usual_model, &options, false)
}
