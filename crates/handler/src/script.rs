//! Finding a model's script, and reading what it defines.

use std::path::{Path, PathBuf};

use crate::{Files, Settings, StartError, trust};

const TOOLKITS: &str = "inference";
const ENDPOINTS: &str = "handler";
const ENDPOINT_CLASS: &str = "EndpointHandler";
const HOOKS: [&str; 6] =
    ["model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn", ENDPOINT_CLASS];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Script {
    /// Such as `code/inference.py`.
    pub name: String,
    /// From its text, until importing it has shown what it defines.
    pub hooks: Vec<String>,
    /// If it lies outside the model.
    pub(crate) outside: Option<PathBuf>,
}

impl Script {
    fn among(files: &Files, settings: &Settings) -> Result<Option<Self>, StartError> {
        let read = |name: &str| match trust::covers(files, settings) {
            true => files.file(name)?.as_deref().map(text_of).transpose(),
            // It is not even fetched, so it is taken for what its name suggests.
            false => Ok(files.0.has(name)?.then(|| ENDPOINT_CLASS.to_owned())),
        };
        let given = settings.script.as_deref();
        if given.is_some_and(|name| name.eq_ignore_ascii_case("none")) {
            return Ok(None);
        }
        if let Some(path) = given.map(Path::new).filter(|path| is_path(path, settings)) {
            let outside = std::path::absolute(path).ok();
            return Ok(Some(Self { outside, ..Self::new(given.unwrap_or(""), &text_of(path)?) }));
        }
        let stem = given.map(|name| name.trim_start_matches("code/").trim_end_matches(".py"));
        let module = stem.unwrap_or(TOOLKITS);
        let in_code = [format!("code/{module}.py"), format!("code/{module}/__init__.py")];
        for name in in_code {
            if let Some(text) = read(&name)? {
                return Ok(Some(Self::new(&name, &text)));
            }
        }
        // Other servers have files of that name too.
        let at_root = format!("{}.py", stem.unwrap_or(ENDPOINTS));
        if let Some(text) = read(&at_root)?.filter(|text| text.contains(ENDPOINT_CLASS)) {
            return Ok(Some(Self::new(&at_root, &text)));
        }
        let Some(given) = given else { return Ok(None) };
        let problem = format!("the handler is {given}, but the model has no code/{module}.py");
        if !settings.script_is_optional {
            return Err(StartError::Setting(format!("{problem}; add it, or give a file's path")));
        }
        tracing::warn!("{problem}, so there is none");
        Ok(None)
    }

    /// The script that would run. It is an error if that is from the Hub, and not trusted.
    pub fn find(files: &Files, settings: &Settings) -> Result<Option<Self>, StartError> {
        let Some(script) = Self::among(files, settings)? else { return Ok(None) };
        if trust::covers(files, settings) || script.outside.is_some() {
            return Ok(Some(script));
        }
        let (model, name) = (files.name(), &script.name);
        // Neither of SageMaker's containers ran this one.
        if settings.script.is_none() && !name.starts_with("code/") {
            tracing::warn!("{name} of {model} is not run; --trust-remote-code would run it");
            return Ok(None);
        }
        Err(StartError::Failed(format!(
            "{model} has the handler {name}, and code from the Hub runs only with trust; read it \
             and set --trust-remote-code (HF_TRUST_REMOTE_CODE), or serve the model without it, \
             with --handler none"
        )))
    }

    /// For a model with no script, a file that has hooks but lies where none is looked for.
    pub fn misplaced(files: &Files, settings: &Settings) -> Option<String> {
        let is_local = files.commit().is_none() && settings.script.is_none();
        let names = is_local.then(|| files.0.names().ok())??;
        names.iter().filter(|name| name.ends_with(".py")).find_map(|name| {
            let text = text_of(&files.file(name).ok()??).ok()?;
            let hook = Self::new(name, &text).hooks.into_iter().next()?;
            Some(format!(
                "{name} defines {hook}, but is not run; move it to code/inference.py, or name it \
                 with --handler (SAGEMAKER_PROGRAM)"
            ))
        })
    }

    fn new(name: &str, text: &str) -> Self {
        let code = without_strings_and_comments(text);
        let names = top_level_names(&code);
        let mut hooks: Vec<_> = HOOKS.into_iter().filter(|hook| names.contains(hook)).collect();
        if hooks.len() > 1 {
            hooks.retain(|&hook| hook != ENDPOINT_CLASS);
        }
        Self {
            name: name.into(),
            hooks: hooks.into_iter().map(Into::into).collect(),
            outside: None,
        }
    }

    pub fn defines(&self, hook: &str) -> bool {
        self.hooks.iter().any(|name| name == hook)
    }

    /// The hook with which it loads a model of its own, if any.
    pub fn loader(&self) -> Option<&'static str> {
        ["model_fn", ENDPOINT_CLASS].into_iter().find(|hook| self.defines(hook))
    }

    pub fn path(&self, files: &Files) -> PathBuf {
        self.outside.clone().unwrap_or_else(|| files.folder().join(&self.name))
    }

    /// Its own file, and the model's others that it may import.
    pub fn sources(&self, files: &Files) -> Result<Vec<PathBuf>, store::Error> {
        let names = files.0.names()?;
        let others = names.iter().filter(|name| name.ends_with(".py") && self.outside.is_none());
        let others = others.filter_map(|name| files.file(name).transpose());
        std::iter::once(Ok(self.path(files))).chain(others).collect()
    }

    /// Where the packages that it needs would be listed.
    pub(crate) fn requirements(script: Option<&Self>) -> &'static str {
        match script {
            Some(Self { name, outside: None, .. }) if !name.starts_with("code/") => {
                "requirements.txt"
            }
            _ => "code/requirements.txt",
        }
    }
}

/// A variable of the toolkit's names a module, never a file in the working folder.
fn is_path(given: &Path, settings: &Settings) -> bool {
    !settings.script_is_optional && (given.is_absolute() || given.is_file())
}

fn text_of(path: &Path) -> Result<String, StartError> {
    let unreadable = |error| StartError::Failed(format!("cannot read {}: {error}", path.display()));
    Ok(String::from_utf8_lossy(&std::fs::read(path).map_err(unreadable)?).into_owned())
}

fn without_strings_and_comments(text: &str) -> String {
    let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(text.as_bytes());
    let mut code = String::new();
    let mut rest = &*text;
    while let Some(start) = rest.find(['#', '"', '\'']) {
        code += &rest[..start];
        let opened =
            ["\"\"\"", "'''", "\"", "'"].into_iter().find(|it| rest[start..].starts_with(it));
        rest = &rest[start + opened.map_or(1, str::len)..];
        let spans_lines = opened.is_some_and(|quote| quote.len() == 3);
        while let Some(next) = rest.chars().next().filter(|&next| spans_lines || next != '\n') {
            if let Some(after) = opened.and_then(|quote| rest.strip_prefix(quote)) {
                rest = after;
                break;
            }
            let mut after = rest.chars();
            after.nth(usize::from(next == '\\' && opened.is_some()));
            rest = after.as_str();
        }
    }
    code + rest
}

/// What unindented definitions, assignments and imports bind.
fn top_level_names(code: &str) -> Vec<&str> {
    let is_in_name = |character: char| character.is_alphanumeric() || character == '_';
    let words = |line| str::split(line, move |c| !is_in_name(c)).filter(|word| !word.is_empty());
    let (mut names, mut in_import) = (Vec::new(), false);
    for line in code.lines() {
        if in_import || line.starts_with("from ") {
            names.extend(words(line.split_once(" import ").map_or(line, |(_, names)| names)));
            in_import = (in_import || line.contains('(')) && !line.contains(')');
        } else if let Some(rest) = line.strip_prefix("def ").or(line.strip_prefix("class ")) {
            names.extend(words(rest).next());
        } else if line.starts_with(is_in_name) && line.contains('=') {
            names.extend(words(line).next());
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hooks_are_read_from_the_text() {
        for (text, hooks) in [
            ("def model_fn(d):\n  pass\ndef predict_fn (d, m): 1", "model_fn predict_fn"),
            ("from lib import (\n    model_fn,  # output_fn\n)\n", "model_fn"),
            ("input_fn = make()\nclass A:\n    def model_fn(self): pass", "input_fn"),
            ("\"\"\"\ndef model_fn(d):\n\"\"\"\n# def input_fn(a, b):\ndef my_model_fn(): 1", ""),
            ("s = '\"\"\"' # it's\nt = \"\\\"#\"\ndef model_fn(d): 'é'", "model_fn"),
            ("\u{feff}class EndpointHandler():\r\n  pass", "EndpointHandler"),
        ] {
            assert_eq!(Script::new("a.py", text).hooks.join(" "), hooks, "{text}");
        }
    }
}
