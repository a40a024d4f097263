//! The settings as variables, for a server that will run elsewhere.

use super::declaration::{Declaration, Group, SECRET, SWITCH};
use super::given::{Given, declarations};
use super::table::DECLARATIONS;

pub struct Exported {
    pub field: &'static str,
    pub name: String,
    pub value: String,
    pub is_secret: bool,
}

impl Given {
    /// The given settings as variables. A flag becomes our own variable. A variable keeps its name,
    /// since some choose a dialect.
    pub fn export(&self, groups: &[Group]) -> Vec<Exported> {
        let mut exported = Vec::new();
        for setting in declarations(groups) {
            let Some(choice) = self.choice(setting.field) else { continue };
            let flag = choice.origin.starts_with("--").then_some(&choice.text);
            for name in setting.variables() {
                let own = flag.filter(|_| name == setting.own_variable());
                if let Some(value) = own.or(self.environment.get(&name)).cloned() {
                    let is_secret = is_secret(setting, &value);
                    exported.push(Exported { field: setting.field, name, value, is_secret });
                }
            }
        }
        exported
    }

    /// The given settings of these groups and `fields` as flags, less those that are among `replaced`.
    pub fn as_flags(&self, groups: &[Group], fields: &[&str], replaced: &[&str]) -> Vec<String> {
        let words = |setting: &Declaration| {
            let flag = format!("--{}", setting.flag());
            let text = &self.choice(setting.field).filter(|_| !replaced.contains(&&*flag))?.text;
            Some(match setting.placeholder {
                SWITCH => vec![format!("{flag}={text}")],
                _ if setting.field == "choices" => vec![flag, text.clone()],
                _ => vec![flag, text.replace(' ', "")],
            })
        };
        let others = DECLARATIONS.iter().filter(|setting| fields.contains(&setting.field));
        declarations(groups).chain(others).filter_map(words).flatten().collect()
    }
}

fn is_secret(setting: &Declaration, value: &str) -> bool {
    setting.placeholder == SECRET || crate::secrets::mask_value(value) != value
}

/// The field that a variable sets.
pub fn field_of(variable: &str) -> Option<&'static str> {
    let is_its = |setting: &&Declaration| setting.variables().iter().any(|name| name == variable);
    DECLARATIONS.iter().find(is_its).map(|setting| setting.field)
}
