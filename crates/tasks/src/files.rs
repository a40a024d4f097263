//! How a request gives an image or a recording, and how a model says what to make of it.

use std::sync::Arc;

use base64::Engine;
use base64::engine::DecodePaddingMode::Indifferent;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use engine::Bytes;
use serde_json::Value;
use store::Repository;

use crate::decoders::{File, FileSettings};
use crate::error::{Error, StartError};
use crate::input::Inputs;
use crate::parameters::value::{excerpt, kind, shorten};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(Indifferent),
);

/// The longest path that Linux takes.
const PATH_BYTES: usize = 4096;

/// What a request has for its inputs.
pub enum Given {
    Json(Value),
    /// The body itself, or a part of a form.
    File(File),
}

impl Given {
    /// One file, or a list of them.
    pub(crate) fn files(self, settings: FileSettings) -> Result<Inputs<File>, Error> {
        let read = |input| File::read(input, settings);
        match self {
            Self::File(file) => Ok(Inputs::one(file)),
            Self::Json(Value::Array(items)) => Inputs::read(items, read),
            Self::Json(input) => read(input).map(Inputs::one),
        }
    }
}

impl File {
    /// Reads base64, a `data:` URL, or where that is allowed a path.
    pub(crate) fn read(input: Value, settings: FileSettings) -> Result<Self, Error> {
        const FIX: &str = "Send the file itself as the body, or its bytes in base64.";
        let Value::String(mut text) = input else {
            let problem = format!("an input must be a file in base64. Given: {}", kind(&input));
            return Err(Error::invalid(problem).fix(FIX));
        };
        if text.starts_with("http://") || text.starts_with("https://") {
            return Err(Error::invalid("an input is a URL, which the engine does not fetch")
                .fix(format!("{FIX} With --allow-input-urls, the fallback serves the model.")));
        }
        let may_be_path = text.len() < PATH_BYTES;
        if settings.reads_paths && may_be_path && std::path::Path::new(&text).is_file() {
            return Ok(Self::Path(text.into()));
        }
        let start = shorten(&text).to_owned();
        // Many encoders break their lines.
        text.retain(|character| !character.is_ascii_whitespace());
        let of_url = text.strip_prefix("data:").and_then(|url| url.split_once(";base64,"));
        let bytes = BASE64.decode(of_url.map_or(&*text, |parts| parts.1)).map_err(|_| {
            let (what, fix) = match settings.reads_paths {
                true => ("a file's path, or its bytes in base64", String::new()),
                false => ("a file in base64", " A path needs --allow-input-paths.".into()),
            };
            Error::invalid(format!("an input must be {what}. Given: {start:?}"))
                .fix(format!("{FIX}{fix}"))
                .logged_as("an input is not a file")
        })?;
        Self::of_bytes(bytes, settings)
    }

    pub fn of_bytes(bytes: Vec<u8>, settings: FileSettings) -> Result<Self, Error> {
        if bytes.len() > settings.max_bytes {
            let (most, given) = (Bytes(settings.max_bytes), Bytes(bytes.len()));
            return Err(Error::invalid(format!("a file must have at most {most}. Given: {given}"))
                .fix("Compress it, or raise --payload-limit."));
        }
        Ok(Self::Bytes(Arc::new(bytes)))
    }
}

/// Reads the settings of a model's `image_processor` or `feature_extractor`, which has these keys.
pub(crate) fn read_processor<T>(
    repository: &Repository,
    part: &str,
    keys: &str,
    read: impl FnOnce(&Value) -> Result<T, media::Unsupported>,
) -> Result<T, StartError> {
    const FILE: &str = "preprocessor_config.json";
    let Some(json @ Value::Object(_)) = repository.processor(part)? else {
        return Err(StartError::Model(format!(
            "{} has no object in {FILE}, which says how a file becomes the model's input; save it \
             beside config.json, with processor.save_pretrained",
            repository.name()
        )));
    };
    let given = json.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let unused = given.map(|it| it.0).filter(|key| keys.split(' ').all(|known| known != *key));
    repository.account().add_unused(FILE, unused);
    read(&json).map_err(|media::Unsupported { key, expected }| {
        let given = excerpt(&json[key]);
        StartError::Lacking(format!(
            "`{key}` in {FILE} is {given}, but the engine needs {expected}"
        ))
    })
}
