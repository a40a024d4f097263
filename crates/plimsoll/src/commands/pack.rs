//! `plimsoll pack`.

pub mod joint;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail};
use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, value_parser};
use engine::{Draft, Facts, Float};
use handler::{Files, StartError};
use ship::{Output, Package, Packing};
use store::{Depth, Source};
use tokio::signal::unix::{SignalKind, signal};

use super::{Command, Invocation, print};
use crate::draft::DraftSettings;
use crate::models_file::ModelsFile;
use crate::settings::{Group, Usage};

pub const COMMAND: Command = Command {
    name: "pack",
    about: "Write a model as the model.tar.gz that SageMaker wants, here or on S3",
    groups: &[Group::Model, Group::Models, Group::Logs],
    arguments,
    run,
};

const FLOATS: [Float; 3] = [Float::Bfloat16, Float::Float16, Float::Float32];

static STOP: AtomicBool = AtomicBool::new(false);

fn arguments(command: clap::Command) -> clap::Command {
    let flag =
        |name: &'static str, value: &'static str| Arg::new(name).long(name).value_name(value);
    let output = "A file or s3://BUCKET/KEY. One that ends in / gets the files uncompressed";
    let code = "A handler's folder, or its one file, to become code/";
    let dtype = "Convert the weights, into safetensors [default: leave them as they are]";
    let keep =
        "A file or folder of the model to pack although serving does not read it. May be repeated";
    let threads = "Threads that compress [default: the CPUs that the container may use]";
    let trust = "Pack the Python that a Hub model comes with, which will then run as your own";
    let handler = "With none, leave out the handler that the model comes with";
    let force = "Replace an output that exists, unless it is an input";
    let floats = PossibleValuesParser::new(FLOATS.map(|float| float.to_string()));
    command.args([
        flag("output", "FILE")
            .short('o')
            .value_parser(value_parser!(Output))
            .default_value("model.tar.gz")
            .help(output),
        flag("code", "DIR").value_parser(value_parser!(PathBuf)).help(code),
        flag("dtype", "DTYPE").value_parser(floats).help(dtype),
        flag("keep", "NAME").action(ArgAction::Append).help(keep),
        Arg::new("trust").long("trust-remote-code").action(ArgAction::SetTrue).help(trust),
        flag("handler", "none").value_parser(["none"]).help(handler),
        Arg::new("force").long("force").action(ArgAction::SetTrue).help(force),
        flag("threads", "N").value_parser(value_parser!(usize)).help(threads),
    ])
}

fn run(invocation: Invocation) -> Result<()> {
    let settings = invocation.settings()?;
    let matches = &invocation.matches;
    let file = ModelsFile::find(&settings, &invocation.given, Depth::Whole)?;
    if settings.task.is_some() && file.is_none() {
        tracing::warn!("a task is no part of an archive; give it to the endpoint as HF_TASK");
    }
    let threads = matches.get_one("threads").copied();
    let threads = engine::Options { threads, ..Default::default() }.threads()?;
    let dtype = matches.get_one::<String>("dtype");
    let packing = Packing {
        code: matches.get_one("code").cloned(),
        dtype: FLOATS.into_iter().find(|float| Some(&float.to_string()) == dtype),
        keep: matches.get_many("keep").into_iter().flatten().cloned().collect(),
        trusts_remote_code: matches.get_flag("trust"),
        omits_handler: matches.contains_id("handler"),
        adapters: Vec::new(),
        draft: None,
    };
    let output: &Output = matches.get_one("output").expect("it has a default");
    let bundle = match &file {
        Some(file) => joint::bundle(file, &packing)?,
        None => {
            let adapters =
                crate::model::adapters(&settings, &invocation.given)?.open_named(Depth::Whole)?;
            let source = crate::model::source(&settings, &invocation.given)?;
            let draft =
                DraftSettings::new(&settings, &invocation.given)?.open_named(Depth::Whole)?;
            package(&source, &Packing { adapters, draft, ..packing })?.into()
        }
    };
    stop_on_signals()?;
    bundle.write(output, matches.get_flag("force"), threads, &STOP).map_err(classify)?;
    print(&format!("{output}\n"))
}

pub fn package(source: &Source, packing: &Packing) -> Result<Package> {
    let package = Package::new(source, packing).map_err(classify)?;
    if let Some(draft) = &packing.draft {
        let draft = Draft::new(draft.clone(), Facts::read(draft)?)?;
        draft.check_vocabulary(package.repository())?;
        let model = engine::describe(package.repository().config())?;
        plan::check_draft(&model.program, model.takes_prompts(), &draft.model.program)
            .map_err(engine::Error::from)?;
    }
    let files = Files(package.repository().clone());
    if files.commit().or(files.0.base().commit()).is_none() || packing.trusts_remote_code {
        return Ok(package);
    }
    // From a folder of this machine, sentence-transformers would import it without trust.
    match handler::own_module(&files, "sentence-embeddings") {
        Ok(Some(module)) => bail!(
            "{} has code of its own: {module}, which once packed would run as yours; read it and \
             give --trust-remote-code",
            files.name()
        ),
        // A file that does not parse is for `check` and `serve` to refuse.
        Ok(None) | Err(StartError::Store(store::Error::File { .. })) => Ok(package),
        Err(error) => Err(error.into()),
    }
}

fn classify(error: ship::Error) -> anyhow::Error {
    match error {
        ship::Error::Usage(problem) => Usage(problem).into(),
        other => other.into(),
    }
}

/// The first signal lets packing remove what it wrote. A second ends the process.
fn stop_on_signals() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let listen = |kind| runtime.block_on(async { signal(kind) });
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let wait = async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if STOP.swap(true, Relaxed) {
                std::process::exit(1);
            }
            tracing::warn!("stopping; a second signal ends this now, and leaves what was written");
        }
    };
    std::thread::Builder::new().spawn(move || runtime.block_on(wait))?;
    Ok(())
}
