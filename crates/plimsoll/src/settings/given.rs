//! What the user gave, by flag or by variable, and which of them wins.

use std::collections::BTreeMap;

use clap::{Arg, ArgMatches};

use super::declaration::{Declaration, FLAGS, Field, Group, Kind, SECRET, SWITCH, flag_for};
use super::foreign;
use super::table::DECLARATIONS;
use crate::secrets::mask_value;

/// A mistake in the command line or the environment.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// The variables that are set. An empty one is not, as in both containers.
pub type Environment = BTreeMap<String, String>;

pub fn environment() -> Environment {
    let variables = std::env::vars_os().map(|(name, value)| {
        let (name, value) = (name.to_string_lossy().trim().to_owned(), value.to_string_lossy());
        // A prompt such as `query: ` ends in a space that the model needs.
        let value = if name.ends_with("DEFAULT_PROMPT") { &value } else { value.trim() };
        (name, value.to_owned())
    });
    // Kubernetes sets PLIMSOLL_PORT=tcp://… in every pod beside a service named plimsoll.
    let is_link =
        |name: &str, value: &str| name.starts_with("PLIMSOLL_PORT") && value.starts_with("tcp://");
    variables.filter(|(name, value)| !value.is_empty() && !is_link(name, value)).collect()
}

/// One value for a setting.
#[derive(Clone)]
pub struct Choice {
    /// The name of the flag or variable that gave the value.
    pub origin: String,
    pub text: String,
}

#[derive(Clone)]
pub struct Given {
    /// The values that were given for each field, strongest first.
    choices: BTreeMap<&'static str, Vec<Choice>>,
    /// The environment, plus TGI's flags that are not our settings, each under the name of its
    /// variable.
    pub environment: Environment,
}

impl Given {
    /// `matches` comes from a command that has the [`flags`] of `groups`.
    pub fn new(groups: &[Group], matches: &ArgMatches, mut environment: Environment) -> Self {
        let choices = declarations(groups)
            .map(|setting| (setting.field, choices(setting, matches, &environment)))
            .collect();
        for name in launcher_flags(groups) {
            environment.extend(matches.get_one(name).cloned().map(|text| (name.to_owned(), text)));
        }
        Self { choices, environment }
    }

    /// The same, with these values in place of any others for their fields.
    pub fn with(&self, values: impl IntoIterator<Item = (&'static str, Choice)>) -> Self {
        let mut given = self.clone();
        given.choices.extend(values.into_iter().map(|(field, choice)| (field, vec![choice])));
        given
    }

    pub fn without(&self, fields: &[&str]) -> Self {
        let mut given = self.clone();
        given.choices.retain(|field, _| !fields.contains(field));
        given
    }

    pub fn choice(&self, field: &str) -> Option<&Choice> {
        self.choices.get(field)?.first()
    }

    /// The flag or variable that set a field, to name it in a message.
    pub fn origin(&self, field: &str) -> String {
        self.choice(field).map_or_else(|| format!("--{}", flag_for(field)), |c| c.origin.clone())
    }

    /// The fields of `groups` that are set, each with its origin.
    pub fn origins(&self, groups: &[Group]) -> impl Iterator<Item = (&'static str, &str)> {
        declarations(groups).filter_map(|s| Some((s.field, self.choice(s.field)?.origin.as_str())))
    }

    pub fn read<T, F: Field<T>>(
        &self,
        field: &str,
        default: &str,
        kind: &Kind<T>,
    ) -> Result<F, Usage> {
        let Some(Choice { origin, text }) = self.choice(field) else {
            return Ok(F::unset(default, kind));
        };
        let shown =
            if kind.placeholder == SECRET { "this" } else { &format!("`{}`", mask_value(text)) };
        let invalid = |reason: String| {
            let reason = reason.replace(text, &mask_value(text));
            Usage(format!("{origin} cannot be {shown}: {reason}"))
        };
        (kind.parse)(text).map(F::given).map_err(invalid)
    }

    /// A line for each variable that loses to a different value.
    pub fn overridden(&self) -> impl Iterator<Item = String> {
        let contests = self.choices.values().filter_map(|choices| choices.split_first());
        contests.flat_map(|(winner, others)| {
            let losers = others.iter().filter(|other| other.text != winner.text);
            losers.map(|loser| {
                format!("{} has no effect: {} takes precedence", loser.origin, winner.origin)
            })
        })
    }
}

pub fn declarations(groups: &[Group]) -> impl Iterator<Item = &'static Declaration> {
    DECLARATIONS.iter().filter(|setting| groups.contains(&setting.group))
}

fn choices(setting: &Declaration, matches: &ArgMatches, environment: &Environment) -> Vec<Choice> {
    let flag = (format!("--{}", setting.flag()), matches.get_one(setting.field).cloned());
    let own = (setting.own_variable(), environment.get(&setting.own_variable()).cloned());
    let inherited = setting.inherited.iter().map(|variable| {
        let text = environment.get(variable.name).and_then(|text| (variable.translate)(text));
        (variable.name.to_owned(), text)
    });
    let all = [flag, own].into_iter().chain(inherited);
    all.filter_map(|(origin, text)| Some(Choice { origin, text: text? })).collect()
}

/// The flags of `groups`. A server also takes the rest of TGI's, unlisted.
pub fn flags(groups: &[Group]) -> impl Iterator<Item = Arg> {
    let unlisted = launcher_flags(groups).map(|name| {
        Arg::new(name).long(flag_for(name)).num_args(0..=1).default_missing_value("true").hide(true)
    });
    declarations(groups).map(flag).chain(unlisted)
}

fn launcher_flags(groups: &[Group]) -> impl Iterator<Item = &'static str> {
    foreign::launcher_variables().filter(|_| groups.contains(&Group::Server))
}

fn flag(setting: &Declaration) -> Arg {
    let meaning = setting.meaning().replace('`', "");
    let variables = setting.variables().join(", ");
    let help = format!("{meaning} [default: {}]", setting.default);
    // TGI spells these flags as it does their variables.
    let aliases = ["MODEL_ID", "MAX_INPUT_LENGTH", "HOSTNAME", "HUGGINGFACE_HUB_CACHE"];
    let inherited = setting.inherited.iter().map(|variable| variable.name);
    let flag = Arg::new(setting.field)
        .long(setting.flag())
        .short((setting.field == "port").then_some('p'))
        .aliases(inherited.filter(|name| aliases.contains(name)).map(flag_for))
        .value_name(setting.placeholder)
        .help_heading(setting.group.title())
        .long_help(format!("{help}\n[variables: {variables}]"))
        .help(help);
    match setting.placeholder {
        SWITCH => flag.num_args(0..=1).require_equals(true).default_missing_value("true"),
        FLAGS => flag.allow_hyphen_values(true),
        _ => flag.allow_negative_numbers(true),
    }
}
