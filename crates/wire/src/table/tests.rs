use super::*;
use crate::text::Lines;

fn header(text: &str) -> Result<Header, NoHeader> {
    Header::find(&sample(Lines::new(text.as_bytes()), None), &Prompt::Obvious, Edition::default())
}

fn rows(text: &str) -> Vec<Row> {
    let header = header(text).unwrap();
    Rows::new(Lines::new(text.as_bytes()), &header, Edition::default()).flatten().collect()
}

/// Each row's cells between bars, or `!` if it cannot be read.
fn read(text: &str) -> Vec<String> {
    let show = |row: Row| row.cells.map_or("!".into(), |cells| cells.join("|"));
    rows(text).into_iter().map(show).collect()
}

#[test]
fn the_header_is_the_first_line_that_names_the_prompt() {
    for (text, line) in [
        ("text\na\ninputs\nb\n", 1),
        ("id,prompt\n1,inputs\n", 1),
        ("Report\n\nprompt\na\n", 3),
        ("Report,,\nn,question,note\n1,a,b\n", 2),
        ("Exported,2024\n\nid,text\n1,a\n", 3),
        ("Prompts\nInputs;id\na;1\n", 2),
        ("Where do you live,question\nOslo,Is it cold?\n", 1),
        ("Date of order,text\n2024-01-02,很好用。\n", 1),
        ("Name of protein,text\nP01308,MALWMRLLPLLALLALWGPDPAAAFVNQHLCGSHLVEAL\n", 1),
    ] {
        assert_eq!(header(text).unwrap().line, line, "{text:?}");
    }
}

#[test]
fn a_record_that_holds_a_columns_name_is_not_taken_for_the_header() {
    for text in [
        ",body,type\n0,Where is my order,question\n1,It broke,complaint\n",
        ",type\n0,question\n1,complaint\n",
        ";body;type\nx;Where is my order;question\n",
        "body,type\n\nWhere is my order,question\n\nIt broke,complaint\n",
        "a\ninputs\nb\n",
        "Where is my order,question\nIt broke,complaint\n",
        "Hello?\tquestion\nIt broke\tcomplaint\nWhy?\tquestion\n",
        "1,Where is my order,question\n2,It broke,complaint\n",
    ] {
        assert!(matches!(header(text), Err(NoHeader::Doubtful(_))), "{text:?}");
    }
}

#[test]
fn stray_quotes_do_not_merge_rows_in_silence() {
    let tsv = "id\ttext\n1\t\"Great film\n2\tb\n3\tc\n4\t27\"\n";
    assert_eq!(read(tsv), ["!", "2|b", "3|c", "4|27\""]);
    assert!(rows(&tsv.replace('\t', ","))[0].notice.as_ref().unwrap().contains("line 5"));
    let one_column = rows("text\n\"Great film\nb\nc\n27\"\n");
    assert!(one_column[0].notice.as_ref().unwrap().contains("line 5"));
    assert_eq!(read("id\ttext\n1\t\"if a:\n\tb\"\n"), ["1|if a:\n\tb"]);
}

#[test]
fn the_last_columns_need_no_name() {
    assert_eq!(read("text,,\na,,\nb,c,\nd, e,,\n"), ["a", "b|c", "!"]);
}

#[test]
fn many_columns_and_many_open_quotes_take_linear_time() {
    let names = header(&format!("column_3{}text\n", ",".repeat(50_000))).unwrap().names;
    assert_eq!(names[..4], ["column_3", "column", "column_2", "column_4"]);
    let text = format!("id,text\n{}", format!("{}\",\"b\n", "a".repeat(100)).repeat(20_000));
    assert_eq!(rows(&text).iter().filter(|row| row.cells.is_err()).count(), 20_000);
}

#[test]
fn a_number_stays_and_a_formula_does_not() {
    for (cell, written) in [
        ("-12,50", "\"-12,50\",x\n"),
        ("-5e3", "-5e3,x\n"),
        ("-5+cmd", "'-5+cmd,x\n"),
        ("-", "'-,x\n"),
        ("a;=1+1;", "\"a;=1+1;\",\"x\"\n"),
        ("a\t@b", "\"a\t@b\",\"x\"\n"),
    ] {
        assert_eq!(write_row(vec![cell.into(), "x".into()], b',', false), written);
    }
}

#[test]
fn what_a_csv_library_writes_is_read_back() {
    let pieces = ["\"", "\"\"", ",", ";", "|", "\n", "a b", "é", "text", "inputs", "7", "\\"];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut table = vec![["id", "text", "note"].map(String::from).to_vec()];
        for id in 0..rng.usize(1..5) {
            let mut cell =
                || (0..rng.usize(..6)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            table.push(vec![id.to_string(), cell(), cell()]);
        }
        let (delimiter, crlf) = (b",;\t"[rng.usize(..3)], rng.bool());
        let text: String =
            table.iter().map(|row| write_row(row.clone(), delimiter, crlf)).collect();
        let cells: Vec<_> = rows(&text).into_iter().map(|row| row.cells.unwrap()).collect();
        assert_eq!(cells, table[1..], "{text:?}");
    }
}
