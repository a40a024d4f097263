use plimsoll_store::{Chat, Error, Repository};
use serde_json::{Value, json};

use crate::{Folder, cases, fails, source};

fn folder(template: &Value) -> Folder {
    let config = json!({
        "chat_template": template, "additional_special_tokens": ["<tool>"], "image_token": "<image>",
        "tokenizer_class": "LlamaTokenizer",
    });
    let folder = Folder::new("llama").copy("tokenizer.json", "tokenizers/llama.json");
    folder.json("tokenizer_config.json", &config)
}

fn render(repository: &Repository, chat: &Chat) -> Result<String, Error> {
    repository.tokenizer().unwrap().chat_template().unwrap().compile().render(chat)
}

fn greet(folder: &Folder) -> Result<String, Error> {
    let messages = [json!({"role": "user", "content": "Hi"})];
    render(&folder.open(), &Chat { messages: &messages, max_bytes: 1000, ..Chat::default() })
}

#[test]
fn templates_equal_version_4() {
    compare(4);
}

#[test]
fn templates_equal_version_5() {
    compare(5);
}

fn compare(major: u32) {
    let cases = cases(&format!("tokenizers/chats-{major}.jsonl"));
    let config = json!({"model_type": "llama", "transformers_version": format!("{major}.0.0")});
    let mut differences = Vec::new();
    for case in &cases {
        let mut folder = folder(&case["template"]).json("config.json", &config);
        for (key, file) in [
            ("jinja", "chat_template.jinja"),
            ("tool_use", "additional_chat_templates/tool_use.jinja"),
        ] {
            if let Some(text) = case[key].as_str() {
                folder = folder.write(file, text);
            }
        }
        let repository = match case["model"].as_str() {
            Some(model) => Repository::open(&source(model)).unwrap(),
            None => folder.open(),
        };
        let options = &case["options"];
        let chat = Chat {
            messages: case["messages"].as_array().unwrap(),
            tools: options["tools"].as_array().map(Vec::as_slice),
            add_generation_prompt: options["add_generation_prompt"] == true,
            continue_final_message: options["continue_final_message"] == true,
            variables: options.as_object(),
            ..Chat::default()
        };
        let ours = render(&repository, &chat);
        let theirs = case["prompt"].as_str();
        if ours.as_deref().ok() != theirs {
            differences.push(format!("{}\n  {ours:?}\n  {theirs:?}", case["template"]));
        }
    }
    assert!(!cases.is_empty());
    assert!(differences.is_empty(), "ours, then the reference's:\n{}", differences.join("\n"));
}

#[test]
fn the_template_may_be_in_its_own_json_file() {
    let without = folder(&Value::Null);
    assert!(without.open().tokenizer().unwrap().chat_template().is_none());
    let with = without.json("chat_template.json", &json!({"chat_template": "{{ bos_token }}!"}));
    assert_eq!(greet(&with).unwrap(), "<s>!");
}

#[test]
fn failures_say_why() {
    let spin = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, words) in [
        ("{{ raise_exception('No ' ~ messages[0].role) }}", "No user"),
        (spin, "2000000"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for a in range(9999) %}long{% endfor %}", "over 1000 bytes"),
        ("{% include 'config.json' %}", "not found"),
        ("{% if %}", "does not compile"),
    ] {
        fails(greet(&folder(&template.into())), &[words]);
    }
    fails(render(&folder(&"x".into()).open(), &Chat::default()), &["messages is empty"]);
}
