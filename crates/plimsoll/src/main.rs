//! The `plimsoll` binary: settings and commands.

mod commands;
mod draft;
mod failure;
mod fingerprint;
mod gpus;
mod joint;
mod logs;
mod model;
mod models_dir;
mod models_file;
mod python;
mod secrets;
mod settings;
mod several;
mod start;
mod subject;

use std::process::ExitCode;

fn main() -> ExitCode {
    engine::os::bound_allocator();
    engine::helper::host::<tasks::TextWork>();
    engine::helper::host::<tasks::MediaWork>();
    let outcome = commands::dispatch();
    store::remove_unfinished();
    let code = match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => failure::report(&error),
    };
    logs::flush();
    code
}
