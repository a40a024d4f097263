//! How each family of models writes its calls and its reasoning.

use self::Step::{Arguments, Id, Mark, Name, Object, Optional, Space};

/// One way to write calls.
#[derive(Debug, PartialEq)]
pub struct Syntax {
    pub name: &'static str,
    /// The marks that may open a call, the usual one first. An empty one says that a call needs
    /// none, and is then the whole answer.
    pub opens: &'static [&'static str],
    /// What follows the opening mark.
    pub call: &'static [Step],
    pub several: Several,
    /// Whether the template takes only ids of nine letters and digits.
    pub has_short_ids: bool,
}

/// A part of a call. The parser takes any white space before each.
#[derive(Debug, PartialEq)]
pub enum Step {
    Mark(&'static str),
    /// The white space that the model was trained to write.
    Space(&'static str),
    Name,
    Id,
    Arguments(Notation),
    /// A JSON object with `name`, and the arguments under this key.
    Object(&'static str),
    /// Steps that may be left out, of which the first is a mark.
    Optional(&'static [Step]),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notation {
    Json,
    /// `<parameter=a>\nVALUE\n</parameter>` for each argument, with strings bare.
    Tags,
    /// `{a:<|"|>x<|"|>,n:1}`.
    Gemma,
    /// `{"_name": "f", "a": "x"}`, which has the tool's name too.
    Named,
}

/// How a turn holds more than one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Several {
    /// Each has its opening mark, after this text.
    Repeated(&'static str),
    /// One mark opens a JSON list of them.
    Listed,
    /// The template takes one call to a turn.
    Never,
}

const fn syntax(
    name: &'static str,
    opens: &'static [&'static str],
    call: &'static [Step],
    several: Several,
) -> Syntax {
    Syntax { name, opens, call, several, has_short_ids: false }
}

const LINE: Step = Space("\n");

/// Where a template's marks fit several of these, the first is taken.
pub static SYNTAXES: [Syntax; 8] = [
    syntax(
        "Qwen3-Coder",
        &["<tool_call>"],
        &[
            LINE,
            Mark("<function="),
            Name,
            Mark(">"),
            LINE,
            Arguments(Notation::Tags),
            LINE,
            Mark("</tool_call>"),
        ],
        Several::Repeated("\n"),
    ),
    syntax(
        "Hermes",
        &["<tool_call>"],
        &[LINE, Object("arguments"), LINE, Mark("</tool_call>")],
        Several::Repeated("\n"),
    ),
    syntax("Granite 3", &["<|tool_call|>", "<tool_call>"], &[Object("arguments")], Several::Listed),
    syntax("Granite 3", &["<tool_call>", "<|tool_call|>"], &[Object("arguments")], Several::Listed),
    Syntax {
        has_short_ids: true,
        ..syntax(
            "Mistral",
            &["[TOOL_CALLS]"],
            &[Name, Optional(&[Mark("[CALL_ID]"), Id]), Mark("[ARGS]"), Arguments(Notation::Json)],
            Several::Repeated(""),
        )
    },
    Syntax {
        has_short_ids: true,
        ..syntax("Mistral Nemo", &["[TOOL_CALLS]"], &[Object("arguments")], Several::Listed)
    },
    syntax(
        "Gemma 4",
        &["<|tool_call>"],
        &[Mark("call:"), Name, Arguments(Notation::Gemma), Mark("<tool_call|>")],
        Several::Repeated(""),
    ),
    syntax("Llama 3", &["", "<|python_tag|>"], &[Object("parameters")], Several::Never),
];

/// gpt-oss's calls are messages, which `harmony` reads. The steps are the usual one's header.
pub static HARMONY: Syntax = syntax(
    "Harmony",
    &["<|channel|>"],
    &[
        Mark("commentary to=functions."),
        Name,
        Optional(&[Mark(" "), Optional(&[Mark("<|constrain|>")]), Mark("json")]),
        Mark("<|message|>"),
        Arguments(Notation::Json),
    ],
    Several::Never,
);

/// What a grammar forces on a model whose own syntax, if it has one, is none of those.
pub static TGI: Syntax = syntax(
    "TGI",
    &[""],
    &[Mark("{\"function\":"), Space(" "), Arguments(Notation::Named), Mark("}")],
    Several::Never,
);
/// The tool by which TGI's method lets a model answer in words.
pub const NO_TOOL: &str = "no_tool";

impl Syntax {
    pub fn is_unmarked(&self) -> bool {
        self.opens[0].is_empty()
    }

    /// The marks that every call has.
    pub fn usual_marks(&self) -> impl Iterator<Item = &'static str> {
        let mark = |step: &Step| if let Mark(mark) = step { Some(*mark) } else { None };
        [self.opens[0]].into_iter().chain(self.call.iter().filter_map(mark))
    }

    /// Every mark that a call may have.
    pub fn marks(&self) -> Vec<&'static str> {
        let mut marks = self.opens.to_vec();
        let mut steps = Vec::from_iter(self.call);
        while let Some(step) = steps.pop() {
            match step {
                Mark(mark) => marks.push(mark),
                Optional(inner) => steps.extend(*inner),
                Arguments(Notation::Tags) => marks.extend([PARAMETER_END, FUNCTION_END]),
                Arguments(Notation::Gemma) => marks.push(GEMMA_QUOTE),
                Arguments(Notation::Json | Notation::Named) | Space(_) | Name | Id | Object(_) => {}
            }
        }
        marks
    }
}

pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";
pub const FUNCTION_END: &str = "</function>";
pub const GEMMA_QUOTE: &str = "<|\"|>";

/// How a model sets its reasoning apart from its answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reasoning {
    /// It comes first, between marks.
    Marked(&'static Marks),
    /// It is a message in gpt-oss's channel `analysis`.
    Harmony,
}

#[derive(Debug, PartialEq)]
pub struct Marks {
    pub open: &'static str,
    /// A word that follows the opening mark.
    pub label: &'static str,
    pub close: &'static str,
    /// Whether the template looks for earlier reasoning in a message's content.
    pub is_in_content: bool,
}

static MARKS: [Marks; 3] = [
    Marks { open: "<|channel>", label: "thought", close: "<channel|>", is_in_content: false },
    Marks { open: "[THINK]", label: "", close: "[/THINK]", is_in_content: true },
    Marks { open: "<think>", label: "", close: "</think>", is_in_content: false },
];

impl Reasoning {
    /// The way of a template whose source `mentions` its marks.
    pub fn of(mentions: &dyn Fn(&str) -> bool) -> Option<Self> {
        if HARMONY.opens.iter().all(|mark| mentions(mark)) && mentions("<|message|>") {
            return Some(Self::Harmony);
        }
        MARKS.iter().find(|it| mentions(it.open) || mentions(it.close)).map(Self::Marked)
    }
}
