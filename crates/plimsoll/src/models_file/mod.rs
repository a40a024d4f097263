//! The file of `--models`: a table of settings for each model's name.

mod table;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use store::{Collection, Depth, MODELS_FILE};
use toml::{Table, Value};

use crate::secrets::mask_value;
use crate::settings::{Choice, Given, Settings, Usage};
pub use table::Entry;

const VERSION: (&str, i64) = ("version", 1);
const MOST_BYTES: u64 = 1 << 20;
const MOST_MODELS: usize = 32;
/// The settings that say which model is meant. Any other is a default for every table.
const IDENTITY: [&str; 6] =
    ["model", "revision", "base_model", "lora_adapters", "draft_model", "task"];

pub struct ModelsFile {
    /// The server's settings. Their `model` is the file, or the folder or archive that holds it.
    pub settings: Settings,
    pub given: Given,
    pub entries: Vec<Entry>,
    /// The archive or prefix that it came in, if it did. This holds the unpacked copy.
    packed: Option<Collection>,
}

impl ModelsFile {
    /// The file of `--models`, or else the one that `--model` holds in place of a model, if any.
    /// `depth` is for an archive.
    pub fn find(settings: &Settings, given: &Given, depth: Depth) -> Result<Option<Self>> {
        let is_implied = || !settings.multi_model && Collection::is_at(settings.model.as_ref());
        let (field, location) = match &settings.models {
            Some(location) => ("models", location),
            None if is_implied() => ("model", &settings.model),
            None => return Ok(None),
        };
        refuse_rivals(settings, given, field)?;
        let choice = || Choice { origin: given.origin(field), text: location.clone() };
        let given = given.without(&IDENTITY).with([("model", choice()), ("models", choice())]);
        let settings = Settings::read(&given)?;

        let source = crate::model::source(&settings, &given)?;
        let path = Path::new(location);
        let is_packed = !path.is_dir()
            && (location.starts_with("s3://")
                || store::is_archive_name(location)
                || Collection::is_at(path));
        let packed = is_packed.then(|| Collection::open(depth, &source)).transpose()?;
        let (file, name) = match &packed {
            None if !path.is_dir() => (path.to_owned(), location.clone()),
            None => (path.join(MODELS_FILE), path.join(MODELS_FILE).display().to_string()),
            Some(collection) => (collection.file(), format!("{MODELS_FILE} of {location}")),
        };
        let tables = read(&file).map_err(|problem| Usage(format!("{name}: {problem}")))?;
        let file = std::path::absolute(file)?;
        let folder = file.parent().context("the file lies in no folder")?;
        let entries = entries(tables, folder, &given);
        let entries = entries.map_err(|Usage(problem)| Usage(format!("{name}: {problem}")))?;
        Ok(Some(Self { settings, given, entries, packed }))
    }

    /// The file, or the folder or archive that holds it, as the user named it.
    pub fn location(&self) -> &str {
        &self.settings.model
    }

    /// Where its archive or prefix is unpacked, if it came in one.
    pub fn unpacked_folder(&self) -> Option<std::path::PathBuf> {
        std::path::absolute(self.packed.as_ref()?.file().parent()?).ok()
    }

    /// The same file for models that are packed beside it, each into [`Entry::folder`].
    pub fn text_when_packed(&self) -> String {
        let mut file = Table::from_iter([(VERSION.0.into(), VERSION.1.into())]);
        file.extend(self.entries.iter().map(|it| (it.name.clone(), it.table_when_packed().into())));
        file.to_string()
    }
}

/// `field` is the setting that led to the file. A variable that would name one model may be left
/// over from elsewhere, but a flag is a mistake.
fn refuse_rivals(settings: &Settings, given: &Given, field: &str) -> Result<(), Usage> {
    let origin = given.origin(field);
    if settings.multi_model {
        let other = given.origin("multi_model");
        return Err(Usage(format!("{origin} lists the models, and {other} has none; unset one")));
    }
    let rivals = IDENTITY.iter().filter(|&&it| it != field).filter_map(|it| given.choice(it));
    for Choice { origin: rival, .. } in rivals.filter(|it| it.origin != "SAGEMAKER_BASE_DIR") {
        let reason = format!("{origin} has several models; set it in the table of one");
        if rival.starts_with("--") {
            return Err(Usage(format!("{rival} is for one model, and {reason}")));
        }
        tracing::warn!("{rival} has no effect: {reason}");
    }
    Ok(())
}

fn read(path: &Path) -> Result<Table, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| format!("it cannot be read: {error}"))?;
    if bytes.len() as u64 > MOST_BYTES {
        return Err(format!("it has over {MOST_BYTES} bytes, which is the limit; is it TOML?"));
    }
    let text = wire::text::decode(bytes, wire::text::UTF_8).ok();
    let text = text.and_then(|bytes| String::from_utf8(bytes).ok());
    let text = text.ok_or("it is not UTF-8; save it so")?;
    // The parser's own words would show the line, which may hold a secret.
    text.parse().map_err(|error: toml::de::Error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
        format!("line {line} is not TOML: {}", mask_value(error.message()))
    })
}

fn entries(mut tables: Table, folder: &Path, defaults: &Given) -> Result<Vec<Entry>, Usage> {
    let (key, version) = VERSION;
    if tables.remove(key).is_some_and(|given| given != version.into()) {
        return Err(Usage(format!(
            "`{key}` must be {version}, the only one that this release reads; upgrade Plimsoll"
        )));
    }
    if !(1..=MOST_MODELS).contains(&tables.len()) {
        return Err(Usage(format!(
            "it lists {} models, not 1 to {MOST_MODELS}; write [NAME], and model = \"...\" below it",
            tables.len()
        )));
    }
    let mut entries: Vec<Entry> = Vec::new();
    for (name, table) in tables {
        let Value::Table(table) = table else {
            return Err(Usage(format!(
                "{name:?} is no model's table; put it below a [NAME], or for all models give it as \
                 a flag"
            )));
        };
        let entry = Entry::new(name, table, folder, defaults)?;
        if let Some(twin) =
            entries.iter().find(|it| it.folder().eq_ignore_ascii_case(&entry.folder()))
        {
            let [one, other] = [&twin.name, &entry.name];
            return Err(Usage(format!(
                "the names `{one}` and `{other}` are too alike; change one"
            )));
        }
        entries.push(entry);
    }
    Ok(entries)
}
