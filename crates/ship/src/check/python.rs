//! A handler, as far as it can be judged without running it.

use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};

use super::Report;

/// A Python script that compiles a handler and prints a list of its problems.
const COMPILE: &str = include_str!("compile.py");

impl Report {
    /// Compiles a handler, and the modules beside it that it imports.
    pub fn handler(&mut self, python: &str, name: &str, path: &Path) {
        match compile(python, name, path) {
            Ok(problems) => {
                problems.iter().for_each(|problem| self.problem("handler", problem, ""))
            }
            Err(cause) => {
                let message = format!("{name} was not compiled: {python} {cause}");
                let fix = "check it where Python is installed, or name one with --python";
                match self.is_for_here {
                    true => self.problem("handler", message, fix),
                    false => self.note("handler", message, Some(fix)),
                }
            }
        }
    }
}

fn compile(python: &str, name: &str, path: &Path) -> Result<Vec<String>, String> {
    let mut python = Command::new(python);
    // Isolated, so that nothing in this folder or the handler's is imported.
    python.args(["-I", "-S", "-W", "ignore", "-c", COMPILE, name]).arg(path).stdin(Stdio::null());
    let output = python.output().map_err(|error| match error.kind() {
        ErrorKind::NotFound => "is not installed".into(),
        _ => format!("does not start ({error})"),
    })?;
    serde_json::from_slice(&output.stdout).map_err(|_| {
        let log = String::from_utf8_lossy(&output.stderr);
        format!("failed ({})", log.lines().last().unwrap_or("silently"))
    })
}
