//! What shows that a text is already in a chat template's form.

/// How templates with no bracketed marks open the assistant's turn.
const PLAIN: [&str; 5] =
    ["\nAssistant:", "\nassistant:", "ASSISTANT:", "### Response", "### Assistant"];
/// For templates that put these together from a message's role.
const OF_ROLES: [&str; 2] = ["<|user|>", "<|assistant|>"];
const LONGEST: usize = 40;

/// The marks of turns that a template's source spells out, such as `<|im_start|>` or `[INST]`.
/// `<s>` and `<think>` are left out, since ordinary texts have them too.
pub fn of(source: &str) -> Vec<String> {
    let bracketed = source.match_indices(['<', '[']).filter_map(|(at, open)| {
        let rest = &source[at..source.floor_char_boundary(at + LONGEST)];
        let end = rest.find(if open == "<" { '>' } else { ']' })?;
        let name = &rest[1..end];
        let is_mark = match open {
            "<" => name.contains(['|', '｜']) || name.ends_with("_turn"),
            _ => {
                name.len() > 3
                    && name.chars().all(|it| it.is_ascii_uppercase() || "/_".contains(it))
            }
        };
        (is_mark && !name.contains([' ', '\'', '"', '<'])).then_some(&rest[..=end])
    });
    let of_roles = OF_ROLES.into_iter().filter(|_| source.contains("<|"));
    let mut all: Vec<_> = bracketed.chain(of_roles).map(String::from).collect();
    if all.is_empty() {
        all.extend(
            PLAIN.into_iter().filter(|it| source.contains(it.trim_start())).map(String::from),
        );
    }
    all.sort();
    all.dedup();
    all
}

#[cfg(test)]
mod tests {
    use super::of;

    #[test]
    fn marks_are_told_from_the_templates_own_brackets() {
        let source = "{% if a < b %}{{ '<s>[INST] ' + m['content'] + messages[0] + ' [/INST]' }}";
        assert_eq!(of(source), ["[/INST]", "[INST]"]);
        assert_eq!(of("<start_of_turn>user <think>"), ["<start_of_turn>"]);
        assert_eq!(of("{{ '<|' + role + '|>' }}"), ["<|assistant|>", "<|user|>"]);
        assert_eq!(of("<｜User｜>{{ x }} Assistant:"), ["<｜User｜>"]);
        assert_eq!(of("User: {{ x }} Assistant:"), ["\nAssistant:"]);
    }
}
