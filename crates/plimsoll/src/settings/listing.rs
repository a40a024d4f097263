//! The list of settings, for a terminal, for programs and for the docs.

use serde_json::{Value, json};

use super::declaration::{Declaration, Group, SECRET, SWITCH};
use super::foreign::{self, Foreign, Treatment};
use super::given::{Given, declarations};
use crate::secrets::mask_value;

const INTRODUCTION: &str = "\
Every setting is a flag and a variable: `--max-total-tokens` is also `PLIMSOLL_MAX_TOTAL_TOKENS`.
A flag beats a variable, a repeated flag takes its last value, and ours beats the old containers'
variables, which are listed strongest first. An empty variable counts as unset. The start-up log
names each variable that is set and not obeyed, and suggests a name for one that is misspelt.
";

pub fn text(given: &Given) -> String {
    let mut page = INTRODUCTION.to_owned();
    for &group in Group::ALL {
        page += &format!("\n{}\n", group.title());
        for setting in declarations(&[group]) {
            let now = match value(setting, given) {
                Some((value, origin)) => format!("{value}, from {origin}"),
                None => "the default".to_owned(),
            };
            let usage = usage(setting);
            let meaning = setting.meaning();
            let variables = setting.variables().join(", ");
            let default = setting.default;
            page += &format!("\n  {usage}\n      {meaning}\n      variables: {variables}\n");
            page += &format!("      default:   {default}\n      now:       {now}\n");
        }
    }
    page += "\nOther variables of the old containers\n";
    for foreign in foreign::all() {
        page += &format!("\n  {}\n      {}\n", foreign.names.join(", "), fate(foreign));
    }
    page
}

pub fn json(given: &Given) -> Value {
    let settings = declarations(Group::ALL).map(|setting| {
        let (value, origin) = value(setting, given).unzip();
        json!({
            "flag": format!("--{}", setting.flag()),
            "variables": setting.variables(),
            "default": setting.default,
            "meaning": setting.meaning(),
            "value": value,
            "from": origin,
        })
    });
    let others = foreign::all().map(|other| json!({"variables": other.names, "fate": fate(other)}));
    json!({"settings": Value::from_iter(settings), "others": Value::from_iter(others)})
}

/// The text of docs/settings.md.
pub fn markdown() -> String {
    let mut page = format!(
        "# Settings\n\n{INTRODUCTION}\n`plimsoll settings` prints this list with each value as it \
         is now, and `--json` prints it for\nprograms. This page is the output of `plimsoll \
         settings --markdown`.\n"
    );
    for &group in Group::ALL {
        page += &format!("\n## {}\n\n", group.title());
        if group == Group::Server {
            page += "These are for `serve` only.\n\n";
        }
        if group == Group::Prompts {
            page += "These are for `run` and `batch`; see [Prompts](prompts.md).\n\n";
        }
        if group == Group::Batch {
            page += "These are for `batch` only; [batch.md](batch.md) describes them.\n\n";
        }
        if group == Group::Deploy {
            page += "These are for `deploy` only; [deploy.md](deploy.md) has its other flags.\n\n";
        }
        page += "| Flag | Variables | Default | Meaning |\n|---|---|---|---|\n";
        for setting in declarations(&[group]) {
            let usage = usage(setting);
            let variables = code_list(&setting.variables());
            let default = setting.default;
            let meaning = setting.meaning();
            page += &format!("| `{usage}` | {variables} | {default} | {meaning} |\n");
        }
    }
    page += "\n## Other variables of the old containers\n\n| Variables | Treatment |\n|---|---|\n";
    for foreign in foreign::all() {
        page += &format!("| {} | {} |\n", code_list(foreign.names), fate(foreign));
    }
    page
}

fn usage(setting: &Declaration) -> String {
    match setting.placeholder {
        SWITCH => format!("--{}", setting.flag()),
        placeholder => format!("--{} {placeholder}", setting.flag()),
    }
}

/// A setting's text as it may be shown, and where it came from.
fn value<'a>(setting: &Declaration, given: &'a Given) -> Option<(String, &'a str)> {
    let choice = given.choice(setting.field)?;
    let hidden = setting.placeholder == SECRET;
    Some((if hidden { "(hidden)".into() } else { mask_value(&choice.text) }, &choice.origin))
}

fn fate(foreign: &Foreign) -> String {
    let verdict = match foreign.treatment {
        Treatment::Honoured => "Honoured",
        Treatment::NoEffect => "No effect",
        Treatment::Refused => "Stops the start",
    };
    format!("{verdict}: {}.", foreign.reason)
}

fn code_list(names: &[impl AsRef<str>]) -> String {
    names.iter().map(|name| format!("`{}`", name.as_ref())).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_docs_page_is_current() {
        let current = super::markdown() == include_str!("../../../../docs/settings.md");
        assert!(current, "run `cargo run -- settings --markdown > docs/settings.md`");
    }
}
