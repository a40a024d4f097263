//! The log, on standard error: plain lines or JSON.

use std::io::{self, IsTerminal, Write, stderr};
use std::sync::OnceLock;

use server::LogQueue;
use tracing::Level;
use tracing_subscriber::EnvFilter;

use crate::secrets::mask_urls;

/// Libraries that chatter at `info`, or that would log requests' text or tokens below it.
const QUIET: &[&str] =
    &["aws_", "h2", "hf_hub", "hf_xet", "hyper", "reqwest", "rustls", "tokenizers", "xet"];

static JSON: OnceLock<bool> = OnceLock::new();

pub fn start(level: &str, json: bool) {
    JSON.get_or_init(|| {
        let quiet: String = QUIET.iter().map(|library| format!("{library}=error,")).collect();
        // A filter that names only another program's modules leaves ours at `info`.
        let has_level = level.split(',').any(|directive| !directive.contains('='));
        let usual = if has_level { "" } else { "info," };
        let filter = EnvFilter::new(format!("{usual}{quiet}{level}"));
        let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Masked);
        if json {
            log.json().flatten_event(true).init();
        } else {
            log.with_target(false).with_ansi(stderr().is_terminal()).init();
        }
        json
    });
}

/// From here on, nothing waits for whoever reads standard error. A file has no reader to wait for,
/// and is written at once, so that it lacks no line if the process is killed.
pub fn never_block() -> io::Result<()> {
    if std::fs::metadata("/dev/fd/2").is_ok_and(|it| it.is_file()) {
        return Ok(());
    }
    std::panic::set_hook(Box::new(|panic| {
        print(&format!("{panic}\n"));
        // It may end the process.
        flush();
    }));
    LogQueue::start()
}

/// Writes whole lines, with the secrets in URLs masked.
pub fn print(text: &str) {
    let text = mask_urls(text);
    match LogQueue::get() {
        Some(queue) => queue.push(&text),
        None => drop(stderr().write_all(text.as_bytes())),
    }
}

/// Gives the lines so far a little time to be written.
pub fn flush() {
    if let Some(queue) = LogQueue::get() {
        queue.flush();
    }
}

/// The log writes each line in one piece.
struct Masked;

impl Write for Masked {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        print(&String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn is_json() -> bool {
    JSON.get() == Some(&true)
}

/// Logs the plan: as a picture, or as one line of a JSON log.
pub fn show_plan(plan: &engine::Plan) {
    show(plan, serde_json::json!(plan), plan.fits);
}

pub fn show_joint_plan(plan: &plan::JointPlan) {
    show(plan, serde_json::json!(plan), plan.fits);
}

fn show(plan: &dyn std::fmt::Display, json: serde_json::Value, fits: bool) {
    if is_json() {
        tracing::info!(plan = %json, "{plan}");
    } else if !fits || tracing::enabled!(Level::INFO) {
        print(&format!("{}\n", plan.to_string().trim_end()));
    }
}
