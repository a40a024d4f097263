//! Tool calls and reasoning: what a template is given, what the model may write, and how that is
//! read. Nothing here needs a tokenizer or an engine.
//!
//! A [`syntax::Syntax`] is data. The parser, the grammar and the writer of earlier calls all follow
//! it, and a template is recognised by parsing a call that it has rendered.

mod grammar;
mod harmony;
mod history;
mod lark;
mod message;
mod notation;
mod offer;
mod parser;
mod protocol;
mod reader;
mod schema;
mod syntax;
mod template;
#[cfg(test)]
mod tests;

pub use self::grammar::grammar;
pub use self::history::{append_tool_prompt, prepare_history};
pub use self::message::{Delta, Message, ToolCall};
pub use self::offer::Offer;
pub use self::parser::Parser;
pub use self::protocol::{Protocol, Start};
pub use self::syntax::Reasoning;
pub use self::template::{Chat, Template};
