//! What a file's name says of its contents.

use std::str::FromStr;

use crate::location::extension;

/// What a data set comes with, under a name that could also be data's.
const NOTES: &str =
    "authors changelog citation copying copyright licence license makefile manifest notice readme";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Table,
    Lines,
    Parquet,
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        match name {
            "json" | "jsonl" | "ndjson" | "jsonlines" => Ok(Self::Json),
            "csv" | "tsv" | "tab" => Ok(Self::Table),
            "lines" => Ok(Self::Lines),
            "parquet" | "pq" => Ok(Self::Parquet),
            _ => Err("it takes one of jsonl, json, csv, tsv, lines, parquet"),
        }
    }
}

pub fn inner_extension(name: &str) -> String {
    extension(name.to_lowercase().trim_end_matches(".gz"))
}

/// Whether this is an image or a recording. Some that the engine cannot decode count too, so that each
/// gets an error of its own and none is left out in silence.
pub fn is_media(name: &str) -> bool {
    const ENDINGS: &str = "avif bmp gif heic jfif jpeg jpg png tif tiff webp \
        aac aif aiff flac m4a m4b mp3 mp4 mpga oga ogg opus wav wave webm wma";
    let ending = extension(&name.to_lowercase());
    ENDINGS.split(' ').any(|known| known == ending)
}

pub fn is_data(name: &str) -> bool {
    let extension = inner_extension(name);
    ["", "txt"].contains(&extension.as_str()) || extension.parse::<Format>().is_ok()
}

/// Whether this is `LICENSE`, `README.txt`, `LICENSE-MIT` or the like.
pub fn is_note(name: &str) -> bool {
    let base = name.rsplit('/').next().unwrap_or(name);
    let stem = base.split(['.', '-', '_']).next().unwrap_or(base);
    let is_whole = base.split('.').next() == Some(stem);
    let is_named =
        |note: &str| stem == note.to_uppercase() || is_whole && stem.eq_ignore_ascii_case(note);
    inner_extension(name).parse::<Format>().is_err() && NOTES.split(' ').any(is_named)
}
