//! `plimsoll selftest --compile`.

use std::path::PathBuf;
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use cuda::{Module, Nvrtc};

use super::print;
use crate::settings::Usage;

/// Compiles the sample modules for each architecture, or `only` some. It may `keep` them in a folder.
pub fn run(only: &[&String], keep: Option<&PathBuf>) -> Result<()> {
    let name = |capability, module| format!("sm_{capability}-{module}");
    let names =
        |capability| Module::samples(capability).into_iter().map(move |it| name(capability, it));
    let all: Vec<_> = Nvrtc::CAPABILITIES.into_iter().flat_map(names).collect();
    if let Some(unknown) = only.iter().find(|target| !all.contains(target)) {
        bail!(Usage(format!("--only has `{unknown}`, which is not one of {}", all.join(", "))));
    }
    if let Some(folder) = keep {
        fs::create_dir_all(folder)
            .with_context(|| format!("--keep cannot make {}", folder.display()))?;
    }
    let nvrtc @ Nvrtc { version: (major, minor), .. } = &Nvrtc::load(None)?;
    let compile = |capability| -> Result<String> {
        let mut modules = Module::samples(capability);
        modules.retain(|&module| only.is_empty() || only.contains(&&name(capability, module)));
        let mut bytes = 0;
        for &module in &modules {
            let code = nvrtc.compile(module, capability)?;
            bytes += code.len();
            if let Some(path) = keep.map(|folder| folder.join(name(capability, module))) {
                fs::write(path.with_extension("cu"), module.cuda_source())
                    .and_then(|()| fs::write(path.with_extension("cubin"), code))
                    .with_context(|| format!("--keep cannot write {}", path.display()))?;
            }
        }
        Ok(match modules.len() {
            0 => String::new(),
            count => format!(
                "sm_{capability}: NVRTC {major}.{minor} compiled {count} modules to {bytes} bytes\n"
            ),
        })
    };
    thread::scope(|scope| {
        let threads =
            Nvrtc::CAPABILITIES.map(|capability| scope.spawn(move || compile(capability)));
        threads.into_iter().try_for_each(|it| print(&it.join().expect("compiling does not panic")?))
    })
}
