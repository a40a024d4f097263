//! Tells how a file is laid out, from its name and its first lines.

use wire::table::{self, Edition, Header, NoHeader, Prompt};
use wire::text::{self, Encoding, Line, Lines, UTF_8};

use super::file::{InputFile, head};
use super::media::Passing;
use super::names::{Format, inner_extension, is_media};
use super::{first_edition, frame, json, parquet};
use crate::error::{Error, Result};

/// Files that people try, by their first bytes, with what to do instead.
const FOREIGN: &[(&[u8], &str)] = &[
    (b"PK\x03\x04", "a ZIP archive or a workbook; unpack it, or save the sheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "an old Excel workbook; save the sheet as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with Zstandard; unpack it, or use gzip"),
    (b"\xfd7zXZ", "compressed with xz; unpack it, or use gzip"),
    (b"BZh91AY&SY", "compressed with bzip2; unpack it, or use gzip"),
    (b"\x1f\x8b", "compressed twice; unpack it once"),
    (b"ARROW1", "an Arrow file; save it as Parquet"),
    (b"\xff\xff\xff\xff", "an Arrow stream; save it as Parquet"),
    (b"\xff\xfe\0\0", "UTF-32; save it as UTF-8"),
    (b"%PDF", "a PDF; extract its text first"),
];
const PARQUET: &[u8] = b"PAR1";
const TAR_MARK_AT: usize = 257;

/// How to read the input. What is unset is found out.
#[derive(Clone, Default)]
pub struct Reading {
    pub prompt: Prompt,
    pub format: Option<Format>,
    pub encoding: Option<&'static Encoding>,
    /// From 1.
    pub header_line: Option<usize>,
    pub edition: Edition,
    /// Set if the model takes images or recordings, each of which is then a record.
    pub media: Option<Passing>,
    pub parquet_memory: parquet::ParquetMemory,
}

pub enum Layout {
    Media(Passing),
    Parquet,
    Text(&'static Encoding, TextLayout),
}

pub enum TextLayout {
    Lines,
    JsonLines,
    /// An array, or values that span lines.
    JsonValues,
    /// A DataFrame, one column after another.
    Frame(frame::Shape),
    /// With a column or a template, never a guess.
    Table(Header, Prompt),
}

impl Layout {
    /// Also tells whether the first edition would read other records, as many as these.
    pub fn of(file: &InputFile, reading: &Reading) -> Result<(Self, bool)> {
        if let Some(passing) = reading.media.filter(|_| is_media(&file.name)) {
            return Ok((Self::Media(passing), false));
        }
        let is_first = reading.edition == Edition::First;
        let start = head(file.unpacked()?, 2 * TAR_MARK_AT)?;
        let is_tar = start.get(TAR_MARK_AT..).is_some_and(|rest| rest.starts_with(b"ustar"));
        let foreign = FOREIGN.iter().find(|(mark, _)| start.starts_with(mark)).map(|kind| kind.1);
        if let Some(kind) = foreign.or(is_tar.then_some("a tar archive; unpack it")) {
            return Err(Error::Failed(format!("this is {kind}")));
        }
        let named = reading.format.or(inner_extension(&file.name).parse().ok());
        if named == Some(Format::Parquet) || start.starts_with(PARQUET) && start.contains(&0) {
            return Ok((
                Self::Parquet,
                !is_first
                    && (parquet::has_respelt_column(file, &reading.parquet_memory)
                        || !parquet::partitions(&file.name).is_empty()),
            ));
        }

        let encoding = encoding(file, &start, reading)?;
        let start = head(text::decoded(file.unpacked()?, encoding), table::SAMPLE_BYTES)?;
        let sample = table::sample(Lines::new(&start[..]), reading.header_line);
        let sniffed = named.unwrap_or_else(|| sniff(&sample, reading));
        let is_txt = named.is_none() && inner_extension(&file.name) == "txt";
        let is_overruled =
            is_txt && !is_first && sniffed != Format::Lines && is_plain(&sample, reading);
        if is_overruled {
            let name = &file.name;
            tracing::warn!("{name} is read as a prompt on each line; --input-format overrides");
        }
        if sniffed == Format::Json
            && !(is_first || is_overruled || inner_extension(&file.name) == "jsonl")
            && let Some(shape) = frame::shape(Box::new(text::decoded(file.unpacked()?, encoding)))?
        {
            return Ok((Self::Text(encoding, TextLayout::Frame(shape)), true));
        }
        let layout = match if is_overruled { Format::Lines } else { sniffed } {
            // Nothing but white space so far, which any reader of lines skips.
            Format::Json if sample.is_empty() => TextLayout::JsonLines,
            _ if sample.is_empty() => TextLayout::Lines,
            Format::Json if json::spans_lines(&sample) => TextLayout::JsonValues,
            Format::Json => TextLayout::JsonLines,
            Format::Table => find_table(&sample, reading)?,
            Format::Lines | Format::Parquet => TextLayout::Lines,
        };
        let is_recoded = reading.encoding.is_none()
            && encoding != UTF_8
            && first_edition::encoding(file)? != encoding;
        Ok((Self::Text(encoding, layout), is_overruled || is_recoded))
    }

    /// Describes the layout, for the log.
    pub fn describe(&self) -> String {
        match self {
            Self::Media(_) => "one input".into(),
            Self::Parquet => "Parquet".into(),
            Self::Text(_, TextLayout::Lines) => "a prompt on each line".into(),
            Self::Text(_, TextLayout::JsonLines) => "JSON Lines".into(),
            Self::Text(_, TextLayout::JsonValues) => "JSON".into(),
            Self::Text(_, TextLayout::Frame(_)) => "a DataFrame's JSON".into(),
            Self::Text(_, TextLayout::Table(_, Prompt::Column(name))) => {
                format!("a table whose prompts are in `{name}`")
            }
            Self::Text(_, TextLayout::Table(..)) => "a table".into(),
        }
    }
}

fn encoding(file: &InputFile, start: &[u8], reading: &Reading) -> Result<&'static Encoding> {
    let encoding = match reading.encoding {
        // The decoder follows the mark.
        _ if Encoding::for_bom(start).is_some() => return Ok(UTF_8),
        Some(given) => return Ok(given),
        None if reading.edition == Edition::First => return Ok(first_edition::encoding(file)?),
        None => text::detect(file.unpacked()?)?,
    };
    // An export may leave a zero after a text, but not after every letter.
    let zeros = start.iter().filter(|&&byte| byte == 0).count();
    if zeros > 0 && (encoding != UTF_8 || 4 * zeros > start.len()) {
        let problem = "it has zero bytes, as UTF-16 has, but no byte-order mark";
        return Err(Error::Usage(format!(
            "{problem}; give --encoding utf-16le, or whichever it is"
        )));
    }
    if encoding != UTF_8 {
        let name = &file.name;
        let read_as = encoding.name();
        tracing::warn!("{name} is not UTF-8, and is read as {read_as}; --encoding overrides");
    }
    Ok(encoding)
}

fn find_table(sample: &[Line], reading: &Reading) -> Result<TextLayout> {
    let Reading { prompt, header_line, edition, .. } = reading;
    let given = header_line.map(|number| {
        let at = sample.iter().position(|line| line.number == number);
        let missing = format!("--header-line is {number}, but that line is blank or absent");
        at.map(|at| &sample[at..=at]).ok_or(Error::Usage(missing))
    });
    let header = Header::find(given.transpose()?.unwrap_or(sample), prompt, *edition);
    let header = header.map_err(|why| {
        let (problem, line) = match why {
            NoHeader::Absent(problem) => (problem, ""),
            NoHeader::Doubtful(problem) => {
                (problem, ", say where the header is with --header-line")
            }
        };
        let otherwise = "or if there is no header, give --input-format lines";
        Error::Usage(format!("{problem}. {}{line}, {otherwise}", prompt.remedy()))
    })?;
    let settled = prompt.settle(&header.cells).map_err(Error::Usage)?;
    prompt.doubt(&settled).into_iter().for_each(|doubt| tracing::warn!("{doubt}"));
    Ok(TextLayout::Table(header, settled))
}

/// A `.txt` holds lines, unless a flag asks for more, or it is a sheet that Excel saved with tabs.
fn is_plain(sample: &[Line], reading: &Reading) -> bool {
    let header = Header::find(sample, &reading.prompt, reading.edition);
    let is_sheet = header.is_ok_and(|header| header.delimiter == Some(b'\t'));
    reading.header_line.is_none() && reading.prompt.suits_plain_text() && !is_sheet
}

fn sniff(sample: &[Line], reading: &Reading) -> Format {
    if json::starts(sample) {
        Format::Json
    } else if reading.header_line.is_some() || table::is_table(sample, &reading.prompt) {
        Format::Table
    } else if json::mostly_values(sample) {
        Format::Json
    } else {
        Format::Lines
    }
}
