//! `plimsoll check --models`.

use anyhow::{Result, bail};
use handler::Serving;
use plan::Instance;
use serde_json::json;
use ship::{Finding, Report};

use super::{Examined, Invocation, inspect, print, serve};
use crate::commands::plan::JointPlanner;
use crate::failure::DoesNotFit;
use crate::models_file::ModelsFile;

/// Checks each model as if it were alone, and then, if a machine is described, that all fit it.
pub fn run(file: &ModelsFile, invocation: &Invocation, instance: Option<&Instance>) -> Result<()> {
    let ModelsFile { settings, given, entries, .. } = file;
    let config = serve::config_of(settings, given, entries.iter().map(|it| &it.settings))?;
    let mut report = Report::default();
    let mut models = Vec::new();
    let mut verdicts = String::new();
    for entry in entries {
        let name = &entry.name;
        let Examined { report: own, serving, served_as, .. } =
            entry.within(|| Ok(inspect(&entry.model_settings()?, &config, true)))?;
        if own.problems.is_empty() {
            verdicts += &match &served_as {
                Some(how) => format!("ok: {name} can be served, as {how}\n"),
                None => format!("ok: nothing was found wrong with {name}\n"),
            };
        }
        let serving = serving.as_ref().map(Serving::json);
        let is_ok = own.problems.is_empty();
        models.push(json!({"name": name, "ok": is_ok, "served_as": served_as, "serving": serving}));
        let named = |it: Finding| Finding { message: format!("{name}: {}", it.message), ..it };
        report.problems.extend(own.problems.into_iter().map(named));
        report.notes.extend(own.notes.into_iter().map(named));
    }
    report.expect("settings", invocation.review_variables(), "unset it");

    let is_sized = instance.is_some() || settings.memory.is_some() || settings.gpu_memory.is_some();
    let plan = (is_sized && report.problems.is_empty()).then(|| {
        JointPlanner::new(file).and_then(|it| it.plan_on(instance)).map_err(|it| format!("{it:#}"))
    });
    let plan = plan.and_then(|plan| report.expect("plan", plan, "change the settings"));
    let refusal = plan.as_ref().filter(|plan| !plan.fits).map(|plan| plan.refusal());
    refusal.iter().for_each(|refusal| report.problem("plan", refusal, "see the plan's fixes"));

    let Report { problems, notes, .. } = &report;
    print(&if invocation.matches.get_flag("json") {
        let found = json!({
            "model": file.location(), "ok": problems.is_empty(), "models": models,
            "problems": problems, "notes": notes, "plan": plan,
        });
        format!("{found:#}\n")
    } else {
        let plan = plan.map(|plan| format!("{plan}\n")).unwrap_or_default();
        format!("{plan}{report}{verdicts}")
    })?;
    match (refusal, &problems[..]) {
        (Some(refusal), _) => Err(DoesNotFit(refusal).into()),
        (_, []) => Ok(()),
        (_, [only]) => bail!("{only}"),
        (_, [first, ..]) => bail!("there are {} problems. The first: {first}", problems.len()),
    }
}
