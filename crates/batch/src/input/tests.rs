//! Files as people save them give the records of a clean one, or a message.

use std::io::Write;

use wire::table::Template;
use wire::text::MAX_RECORD_BYTES;

use super::*;

const CLEAN: [&str; 2] = ["Café, s'il vous plaît", "second"];

/// Each record's input, or `!` and its place. `Err` if the whole file is refused.
fn read_as(name: &str, bytes: impl AsRef<[u8]>, reading: Reading) -> Result<Vec<String>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    let input = Input::open(&Location::Path(path), reading, Defaults::default())?;
    let show = |(record, request): Entry| match request {
        Ok(request) => wire::table::cell(&request.body["inputs"]),
        Err(_) => format!("!{}", record.place),
    };
    input.records(|_| true).map(|entry| entry.map(show)).collect()
}

#[track_caller]
fn read(name: &str, bytes: impl AsRef<[u8]>) -> Vec<String> {
    read_as(name, bytes, Reading::default()).unwrap()
}

#[track_caller]
fn refusal(name: &str, bytes: impl AsRef<[u8]>) -> String {
    read_as(name, bytes, Reading::default()).unwrap_err().to_string()
}

fn with_prompt(prompt: Prompt) -> Reading {
    Reading { prompt, ..Reading::default() }
}

/// The same text as several programs would save it.
fn savings(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{text}");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(marked.as_bytes()).unwrap();
    vec![
        text.into(),
        text.trim_end().into(),
        format!("\n{text}\n \n").into(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        encoding_rs::WINDOWS_1252.encode(text).0.into(),
        gzip.finish().unwrap(),
        marked.into(),
    ]
}

#[test]
fn every_layout_in_every_saving_gives_the_same_records_with_or_without_its_name() {
    for (name, text) in [
        ("a.txt", "@\nsecond \n"),
        ("a.jsonl", "\"@\"\n\"second\"\n"),
        ("a.JSONL", "{\"inputs\": \"@\", \"text\": 1}\n\n{\"Prompt\": \"second\"}\n"),
        ("a.json", "{\"inputs\": \"@\"}\n{\"inputs\": \"second\"}\n"),
        ("a.json", "[\"@\", {\"inputs\": \"second\", \"note\": \"]\\\"}\"}]\n"),
        ("a.json", "[\n  {\n    \"text\": \"@\"\n  },\n  \"second\",\n]\n"),
        ("a.json", "{\n  \"text\": \"@\"\n}\n{\n  \"text\": \"second\"\n}\n"),
        ("a.csv", "inputs\n@\nsecond\n"),
        ("a.csv", "\"prompt\"\n\"@\"\n\"second\"\n"),
        ("a.csv", "id, Prompt ,\n1, \"@\" ,\n,,\n2, second,\n"),
        ("a.csv", "ID;review\n1;@\n2;second\n"),
        ("a.csv", "Prompts for May\n\nn;TEXT;note\n1;@;a\n2;second;b\n"),
        ("a.csv", "sep=|\nn|question\n1|@\n2|second\n"),
        ("a.txt", "n\tprompt\n1\t@\n2\tsecond\n"),
        ("a.tsv", "\tn\tinput\n0\t\t@\n1\t\tsecond\n"),
    ] {
        for bytes in savings(&text.replace('@', CLEAN[0])) {
            for name in [name, "unnamed"] {
                let records = read_as(name, &bytes, Reading::default());
                assert_eq!(records.unwrap(), CLEAN, "{name}: {}", bytes.escape_ascii());
            }
        }
    }
}

#[test]
fn prose_is_not_taken_for_a_table_or_for_json() {
    for text in ["Hello, text\nOne, two\n", "[INST] a\n[INST] b\n", "{name} is\n\"so\" he said\n"] {
        assert_eq!(read("a.txt", text), text.lines().collect::<Vec<_>>());
    }
}

#[test]
fn a_txt_is_lines_unless_a_flag_or_a_begun_job_says_otherwise() {
    for (text, first_edition) in [
        ("Question\nWhy?\n", &["Why?"][..]),
        ("\"C:\\new\"\n\"D:\\table\"\n", &["C:\new", "D:\table"]),
    ] {
        assert_eq!(read("a.txt", text), text.lines().collect::<Vec<_>>());
        let begun = Reading { edition: Edition::First, ..Reading::default() };
        assert_eq!(read_as("a.txt", text, begun).unwrap(), first_edition);
    }
    let column = with_prompt(Prompt::Column("body".into()));
    assert_eq!(read_as("a.txt", "n,body\n1,a\n", column).unwrap(), ["a"]);
}

#[test]
fn a_data_sets_notes_are_known_by_name() {
    let notes = ["LICENSE", "a/README.txt", "readme", "LICENSE-MIT", "License.txt"];
    let data = ["license.csv", "notice_1.txt", "part-0", "readme/a.txt"];
    assert!(notes.into_iter().all(names::is_note) && !data.into_iter().any(names::is_note));
}

#[test]
fn quotes_in_a_table_mean_what_their_writer_meant() {
    let text =
        "id,text\r\n1,\"two\r\n\r\nlines\"\r\n2,\"Hi\" she said\r\n3,5\" nail\r\n4,\"a \"\"b\"\"\"";
    assert_eq!(read("a.csv", text), ["two\n\nlines", "\"Hi\" she said", "5\" nail", "a \"b\""]);
}

#[test]
fn a_bad_record_spoils_only_itself() {
    let text = "id,text\n1,\"open\n2,b\n3,\"c\"\n4,d,e\n5\n6,\n7,\"open\n8,h\n";
    let expected = ["!line 2", "b", "c", "!line 5", "!line 6", "!line 7", "!line 8", "h"];
    assert_eq!(read("a.csv", text), expected);

    let huge = format!("\"{}\"", "x".repeat(MAX_RECORD_BYTES));
    let swelling = format!("{{\"inputs\": [{}0]}}", "0,".repeat(200_000));
    let deep = "[".repeat(5000);
    let lines = ["[1,", "\"é\"", "{\"id\": 1}", "7", &huge, &swelling, &deep, "\"z\""].join("\n");
    let bytes = [lines.as_bytes(), b"\n\"\xff\"\n\"a\"\n\"b\"\n\"c\"\n\"d\"\n\"e\""].concat();
    let records = read("a.jsonl", bytes);
    let bad: Vec<_> = records.iter().filter_map(|record| record.strip_prefix("!line ")).collect();
    assert_eq!((records.len(), bad), (14, vec!["1", "3", "4", "5", "6", "7", "9"]));

    assert_eq!(
        read("a.json", "[\n \"a\",\n {\"inputs\": b},\n null,\n \"c\"]"),
        ["a", "!line 3", "!line 4", "c"]
    );
}

#[test]
fn what_is_ambiguous_or_broken_is_refused_with_its_cause() {
    for (name, text, words) in [
        ("a.csv", "first\nsecond\n", "--input-format lines"),
        ("unnamed", "review,stars\ngood,5\n", "--column"),
        ("a.csv", "instruction,input\na,b\n", "any of `instruction`, `input`"),
        ("a.csv", "text,Text\na,b\n", "any of `text`, `Text`"),
        ("a.csv", "1,cat\n2,text\n3,dog\n", "--header-line"),
        ("a.csv", "Prompts\nid,text\n1,a\n", "--header-line"),
        ("a.csv", ",body,type\n0,Where is it,question\n1,It broke,complaint\n", "--column"),
        ("a.jsonl", "{\"question\": \"a\", \"context\": \"b\"}\n", "--template"),
        ("a.json", "{\"data\": [\"a\"]}", "missing among `data`"),
        ("a.json", "[\"a\",\n\"b\"", "line 2: the JSON array is not closed"),
        ("a.csv", "id,text\n", "no records"),
        ("a.jsonl", "", "no records"),
        ("a.csv", "PK\x03\x04", "save the sheet as CSV"),
        ("a.parquet", "PAR1 and no more", "a.parquet"),
    ] {
        let message = refusal(name, text);
        assert!(message.contains(words), "{text:?}: {message}");
    }
    let unmarked: Vec<_> = "a\nb\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(refusal("a.txt", &unmarked).contains("--encoding"));
    let reading = Reading { encoding: Some(encoding_rs::UTF_16LE), ..Reading::default() };
    assert_eq!(read_as("a.txt", unmarked, reading).unwrap(), ["a", "b"]);

    let gzip = savings(&"a\n".repeat(1000)).swap_remove(8);
    assert!(refusal("a.gz", &gzip[..gzip.len() - 4]).contains("a.gz"));
}

#[test]
fn a_column_or_a_template_chooses_the_prompt() {
    let table = "Report\nTitle,Body,text\nT,B,x\n";
    let template = |source: &str| with_prompt(Prompt::Template(source.parse().unwrap()));
    assert_eq!(read_as("a", table, with_prompt(Prompt::Column("body".into()))).unwrap(), ["B"]);
    assert_eq!(read_as("a", table, template("{{{title}}}: {Body}")).unwrap(), ["{T}: B"]);
    assert_eq!(read_as("a", "x\n", template("Say {text}.")).unwrap(), ["Say x."]);
    let records = "{\"n\": 1.5}\n{\"n\": null}\n{}\n";
    assert_eq!(read_as("a", records, template("{n}")).unwrap(), ["1.5", "!line 2", "!line 3"]);
    let reading = Reading { header_line: Some(2), ..Reading::default() };
    assert_eq!(read_as("a.csv", "Prompts\nid,text\n1,a\n", reading).unwrap(), ["a"]);
    for source in ["no column", "{open", "close}", "{}"] {
        assert!(source.parse::<Template>().is_err(), "{source}");
    }
}

#[test]
fn no_bytes_make_a_reader_panic() {
    let pieces = [
        "\"", "\"\"", ",", ";", "\n", "\r", "{", "}", "[", "]", "\\", " ", "é", "text", "id", "\0",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut readable = 0;
    for _ in 0..1500 {
        let text: String =
            (0..rng.usize(..24)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
        let (name, start) =
            [("a", ""), ("a.csv", "id,text\n"), ("a.json", "[\"a\",")][rng.usize(..3)];
        readable +=
            usize::from(read_as(name, format!("{start}{text}"), Reading::default()).is_ok());
    }
    assert!(readable > 300, "{readable}");
}
