//! CSV and TSV, in any encoding, as `batch` and the server read them.

use wire::table::{Edition, Header, Prompt, Rows, sample, write_row};
use wire::text::{Lines, decoded, detect};

pub fn seeds() -> Vec<Vec<u8>> {
    let tables: [&[u8]; _] = [
        b"id,text,parameters\n1,\"a \"\"b\"\"\nc\",{}\r\n2,=1+1,\n",
        b"Report;;\n\nquestion;context;\n\"Hi\" she said; caf\xe9 ;x\r",
        b"\xef\xbb\xbfid\tinputs\n1\t\"Great film\n2\tb\n3\t27\"\n",
        b"\xff\xfet\0e\0x\0t\0|\0|\0\n\0a\0|\0b\0",
    ];
    tables.map(Vec::from).into()
}

/// Rows come in the order of their lines, and none is wider than the header.
pub fn parse(input: &[u8]) -> bool {
    let encoding = detect(input).unwrap();
    let lines = || Lines::new(decoded(input, encoding));
    let sample = sample(lines(), None);
    let edition = [Edition::First, Edition::Second][input.len() % 2];
    let prompt = if input.len().is_multiple_of(3) { Prompt::Question } else { Prompt::Obvious };
    let found = Header::find(&sample, &prompt, edition);
    let found = found.or_else(|_| Header::find(&sample, &Prompt::Obvious, edition));
    let is_accepted = found.is_ok();
    let header = found.unwrap_or_else(|_| Header::none());
    let _ = prompt.settle(&header.names);
    let mut last = header.line;
    for row in Rows::new(lines(), &header, edition).map(Result::unwrap) {
        assert!(row.line > last);
        last = row.line;
        if let Ok(cells) = row.cells {
            assert!(cells.len() <= header.names.len());
            write_row(cells, b',', false);
        }
    }
    is_accepted
}
