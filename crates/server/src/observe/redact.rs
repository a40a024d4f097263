//! Takes the caller's text out of a problem or a notice, so that the log can hold the rest.

/// What follows a name that the caller may have made up.
const AFTER_NAME: [&str; 2] = ["` was ignored", "` is not a parameter"];
/// The most of a message that is logged.
const MESSAGE_BYTES: usize = 300;

/// Messages quote a value only after "Given:", and an unknown name only at their start. One that
/// holds a library's or a handler's words is not passed here, but logged as its summary.
pub fn redact(message: &str) -> String {
    let message = match message.split_once(". Given: ") {
        Some((rule, given)) if given.starts_with(['"', '[', '{']) => rule,
        _ => message,
    };
    let name_end = AFTER_NAME.iter().filter_map(|words| message.rfind(words)).max();
    let name = name_end.and_then(|end| message[..end].strip_prefix('`'));
    let mut kept = match name.filter(|name| !tasks::parameters::foreign::resembles_parameter(name))
    {
        Some(name) => format!("a key{}", &message[name.len() + 2..]),
        None => message.to_owned(),
    };
    kept.truncate(kept.floor_char_boundary(MESSAGE_BYTES));
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_and_unknown_names_are_left_out() {
        for (message, logged) in [
            ("`top_k` must be a number. Given: [\"hush\"]", "`top_k` must be a number"),
            ("`best_of` must be <= 2. Given: 3", "`best_of` must be <= 2. Given: 3"),
            ("`hush` is not a parameter of ner", "a key is not a parameter of ner"),
            (
                "`` was ignored: hush` was ignored: it is unknown",
                "a key was ignored: it is unknown",
            ),
            ("`num_beam` was ignored: unknown", "`num_beam` was ignored: unknown"),
        ] {
            assert_eq!(redact(message), logged);
        }
    }
}
