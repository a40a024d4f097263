//! An assistant's message, and the pieces that it arrives in.

/// A piece of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
    Reasoning(String),
    Content(String),
    /// A call begins. `index` counts those before it, broken ones too.
    Call {
        index: usize,
        id: String,
        name: String,
    },
    /// More of the JSON of the latest call.
    Arguments {
        index: usize,
        text: String,
    },
    /// A call is malformed or cut off, and its text follows as content. If it `had_begun`, it is
    /// the latest call, whose arguments are then not valid JSON.
    Broken {
        had_begun: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

/// What an assistant's message has besides its content.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub reasoning: String,
    /// The tokens up to the end of the reasoning, its marks included.
    pub reasoning_tokens: usize,
    /// Only those that are whole, once the message is.
    pub calls: Vec<ToolCall>,
    /// Whether the content holds the text of a call that is not.
    pub has_broken_call: bool,
}

impl Delta {
    pub fn text(&self) -> &str {
        match self {
            Self::Reasoning(text) | Self::Content(text) | Self::Arguments { text, .. } => text,
            Self::Call { name, .. } => name,
            Self::Broken { .. } => "",
        }
    }
}

impl Message {
    pub(super) fn add(&mut self, delta: &Delta) {
        match delta.clone() {
            Delta::Reasoning(text) => self.reasoning += &text,
            Delta::Content(_) => {}
            Delta::Call { id, name, .. } => {
                self.calls.push(ToolCall { id, name, arguments: String::new() })
            }
            Delta::Arguments { text, .. } => {
                self.calls.last_mut().into_iter().for_each(|call| call.arguments += &text)
            }
            Delta::Broken { had_begun } => {
                self.calls.pop_if(|_| had_begun);
                self.has_broken_call = true;
            }
        }
    }

    /// The length of its texts.
    pub fn bytes(&self) -> usize {
        let call = |call: &ToolCall| size_of::<ToolCall>() + call.name.len() + call.arguments.len();
        self.reasoning.len() + self.calls.iter().map(call).sum::<usize>()
    }
}
