//! A chat becomes a prompt in a helper, since a template can build a string of any size.

use std::sync::Arc;

use engine::helper::Failure;
use store::{ChatTemplate, Tokenizer};

use crate::budget::{Lease, Leased};
use crate::cost;
use crate::error::{Error, ErrorKind};
pub use crate::helper::work::Rendering;
use crate::helper::work::{Reply, Request};
use crate::helper::{Caps, Helpers, Session, Subject};

/// What an ordinary template may add to a chat. A longer prompt is rendered twice: the first time
/// shows how much memory to lease.
const ADDED_BYTES: usize = 8 << 10;

/// Blocks. Warns of a template that does not compile, from a helper that ends at once.
pub fn review(template: &ChatTemplate, caps: Caps) {
    let problems = match prepare(&mut Session::new(caps.bytes, false, caps.time), template) {
        Ok(Reply::Done(problems)) => problems,
        Ok(reply) => vec![reply.into_problem()],
        Err(Failure::Lost(cause)) => vec![cause],
        Err(_) => vec!["it needs more than --helper-memory or --helper-timeout".into()],
    };
    for problem in problems {
        tracing::warn!("the chat template does not compile, so chat will fail: {problem}");
    }
}

/// Blocks. Renders short chats of our own, in a helper that ends at once.
pub fn render_now<const N: usize>(
    template: &ChatTemplate,
    caps: Caps,
    chats: [Rendering; N],
) -> Result<[String; N], String> {
    let mut session = Session::new(caps.bytes, false, caps.time);
    let died = |_| "it needs more than --helper-memory or --helper-timeout".to_owned();
    prepare(&mut session, template).map_err(died)?;
    let mut prompts = [const { String::new() }; N];
    for (chat, prompt) in chats.iter().zip(&mut prompts) {
        let chat = serde_json::to_string(chat).expect("every key is a string").into();
        match session
            .prepare(&Request::Render { chat, max_bytes: 4 * ADDED_BYTES })
            .map_err(died)?
        {
            Reply::Prompt(text) => *prompt = text,
            Reply::Longer(bytes) => {
                return Err(format!("it adds {bytes} bytes, which is over {}", 4 * ADDED_BYTES));
            }
            reply => return Err(reply.into_problem()),
        }
    }
    Ok(prompts)
}

/// A chat as a helper reads it. Blocks.
pub fn write(chat: &Rendering, lease: &mut Lease) -> Result<Arc<String>, Error> {
    let mut counter = Counter(0);
    serde_json::to_writer(&mut counter, chat).expect("every key is a string");
    lease.grow(cost::rendering(counter.0))?;
    let mut json = Vec::with_capacity(counter.0);
    serde_json::to_writer(&mut json, chat).expect("every key is a string");
    Ok(Arc::new(String::from_utf8(json).expect("JSON is UTF-8")))
}

/// The prompt for a chat from [`write`]. Its lease covers what the template has added.
pub async fn render(
    helpers: &Helpers,
    tokenizer: &Tokenizer,
    Leased { value: chat, mut lease }: Leased<Arc<String>>,
) -> Result<Leased<String>, Error> {
    let Some(template) = tokenizer.chat_template() else {
        return Err(Error::new(ErrorKind::Template, "the model has no chat template")
            .fix("Send the prompt as a string, or add `chat_template` to tokenizer_config.json."));
    };
    let subject = Subject::new("the chat template", "Shorten the chat");
    let mut max_bytes = chat.len() + ADDED_BYTES;
    loop {
        let request = Request::Render { chat: Arc::clone(&chat), max_bytes };
        let template = Arc::clone(template);
        let job = move |session: &mut Session| match session.ask(&request)? {
            Reply::Unprepared => prepare(session, &template).and_then(|_| session.ask(&request)),
            reply => Ok(reply),
        };
        match helpers.run_new(&subject, chat.len(), job).await? {
            Reply::Prompt(prompt) => {
                lease.settle(prompt.len().saturating_sub(chat.len()));
                return Ok(lease.hold(prompt));
            }
            Reply::Longer(bytes) => {
                lease.grow(cost::rendering(bytes - max_bytes))?;
                max_bytes = bytes;
            }
            reply => {
                return Err(Error::new(ErrorKind::Template, reply.into_problem())
                    .logged_as("the chat template refused the messages"));
            }
        }
    }
}

fn prepare(session: &mut Session, template: &ChatTemplate) -> Result<Reply, Failure> {
    let json = serde_json::to_string(template).expect("every key is a string");
    session.prepare(&Request::Template(json))
}

/// Counts the bytes that are written to it.
struct Counter(usize);

impl std::io::Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
