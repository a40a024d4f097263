//! The parameters of the encoder tasks and of speech, each with its type, meaning and default. A
//! task reads only those that are declared here.

use serde_json::{Map, Value, json};

use super::Parameters;
use super::meaning::{described, or_null};
use super::value::{FromJson, list_of, one_or_list_of, typed};
use crate::input::LongInput;
use crate::task::{EncoderTask, Task};

pub(crate) struct Declared {
    pub name: &'static str,
    schema: fn() -> Value,
    meaning: &'static str,
}

/// Each `name: schema` follows its meaning, which is as [`described`] takes it.
macro_rules! declare {
    ($($(#[doc = $doc:literal])+ $name:ident: $schema:expr,)*) => {
        &[$(Declared { name: stringify!($name), schema: || $schema, meaning: concat!($($doc),+) }),*]
    };
}

fn words(words: &[&str]) -> Value {
    json!({"enum": words})
}

fn count() -> Value {
    json!({"type": "integer", "minimum": 1})
}

const EVERY_ENCODER: &[Declared] = declare! {
    /// `left` keeps the end of an input that is cut. Default: the tokenizer's side.
    truncation_direction: words(&["left", "right"]),
};

const LONG_INPUT: &[Declared] = declare! {
    /// What becomes of an input over the limit. Default: that of `--long-input`.
    long_input: LongInput::schema(),
};

const TOKENIZER: &[Declared] = declare! {
    /// Cuts a long input to `max_length`, or else to the tokenizer's limit. Default: false, unless
    /// `max_length` is given.
    truncation: json!({"enum": [true, false, "longest_first", "only_first", "only_second", "do_not_truncate"]}),
    /// The tokens to cut to, special ones included. `feature-extraction` takes it only inside
    /// `tokenize_kwargs`.
    max_length: count(),
    /// False is refused. Default: true.
    add_special_tokens: bool::schema(),
};

const SQUASH: &[Declared] = declare! {
    /// What turns logits into scores. Default: the model's own.
    function_to_apply: words(&["softmax", "sigmoid", "none"]),
};

const CLASSIFY: &[Declared] = declare! {
    /// How many labels to give, best first. Null gives all. Default: only the best.
    top_k: count(),
    /// Gives all labels, in the model's order. Default: false.
    return_all_scores: bool::schema(),
};

const CANDIDATES: &[Declared] = declare! {
    /// The labels to choose among: a list, or one string with commas. Default: none; it is required.
    candidate_labels: json!({"anyOf": [typed("string"), list_of(json!({"type": ["string", "number"]}))]}),
};

const ZERO_SHOT: &[Declared] = declare! {
    /// The claim to test, where `{}` stands for the label. Default: "This example is {}.".
    hypothesis_template: String::schema(),
    /// Scores each label alone. Otherwise the scores sum to 1. Default: false.
    multi_label: bool::schema(),
    /// An older name of `multi_label`.
    multi_class: bool::schema(),
};

const ENTITIES: &[Declared] = declare! {
    /// `simple` groups tokens into entities. `first`, `average` and `max` settle on a label for each
    /// word, and group words. Default: "none".
    aggregation_strategy: words(&["none", "simple", "first", "average", "max"]),
    /// An older way to ask for the strategy `simple`.
    grouped_entities: bool::schema(),
    /// With `grouped_entities`, an older way to ask for the strategy `first`.
    ignore_subwords: bool::schema(),
    /// Labels that are left out of the answer. Default: ["O"].
    ignore_labels: <Vec<String>>::schema(),
    /// The tokens that the windows of a long text share. Default: 128, or half a window.
    stride: usize::schema(),
};

const QUESTIONS: &[Declared] = declare! {
    /// How many answers to give, best first. Default: 1.
    top_k: count(),
    /// An older name of `top_k`.
    topk: count(),
    /// The most tokens in an answer. Default: 15.
    max_answer_len: count(),
    /// The tokens of a window, the question's included. Default: 384, or the model's limit.
    max_seq_len: count(),
    /// The tokens that windows share. Default: 128, or half a window.
    doc_stride: usize::schema(),
    /// Lets the empty answer compete too. Default: false.
    handle_impossible_answer: bool::schema(),
    /// Widens an answer to whole words. Default: true.
    align_to_words: bool::schema(),
    /// Ignored, since transformers never cuts a question.
    max_question_len: usize::schema(),
};

const FILL_MASK: &[Declared] = declare! {
    /// How many guesses to give for each mask. Default: 5.
    top_k: count(),
    /// The only words to consider. Default: every token.
    targets: <Vec<String>>::schema(),
    /// May hold `truncation` and `max_length`.
    tokenizer_kwargs: typed("object"),
};

const FEATURES: &[Declared] = declare! {
    /// May hold `truncation` and `max_length`.
    tokenize_kwargs: typed("object"),
};

const PROMPTS: &[Declared] = declare! {
    /// The name of one of the model's prompts, to go before each text. Default: the model's choice.
    prompt_name: String::schema(),
    /// A text to go before each text, in place of the model's prompt.
    prompt: String::schema(),
};

const EMBED: &[Declared] = declare! {
    /// Whether a vector has the length 1. Default: as the model's modules say.
    normalize: bool::schema(),
    /// Another name of `normalize`.
    normalize_embeddings: bool::schema(),
    /// How many of a vector's first numbers are kept. Default: all.
    dimensions: count(),
    /// `token_embeddings` gives a vector for each token. Default: "sentence_embedding".
    output_value: words(&["sentence_embedding", "token_embeddings"]),
};

const RANK: &[Declared] = declare! {
    /// How many of a query's texts to give, best first. Default: all.
    top_k: count(),
};

const CLASSIFY_IMAGE: &[Declared] = declare! {
    /// How many labels to give, best first. Default: 5.
    top_k: count(),
};

const IMAGE_FEATURES: &[Declared] = declare! {
    /// Gives one vector for the image, and not one for each patch. Default: false.
    pool: bool::schema(),
    /// Refused unless it is empty.
    image_processor_kwargs: typed("object"),
};

const ZERO_SHOT_IMAGE: &[Declared] = declare! {
    /// The caption to test, where `{}` stands for the label. Default: "This is a photo of {}.".
    hypothesis_template: String::schema(),
};

pub(crate) const SPEECH: &[Declared] = declare! {
    /// The language that is spoken, as a code or an English name. Default: it is detected.
    language: String::schema(),
    /// `translate` gives English. Default: it transcribes.
    task: words(&["transcribe", "translate"]),
    /// A text that the recording is taken to follow, for its spelling and style.
    prompt: String::schema(),
    /// Above 0 it samples. Of a list, the next is tried on a window that fails a threshold.
    /// Default: 0, unless the model's files set it.
    temperature: one_or_list_of(f32::schema()),
    /// Adds `chunks`, each with its text and its times. Default: false.
    return_timestamps: bool::schema(),
    /// Adds `chunks`, each with its text and its language. Default: false.
    return_language: bool::schema(),
    /// Has each window follow the text before it. Default: false.
    condition_on_prev_tokens: bool::schema(),
    /// A window fails if its text compresses more than this, as when it repeats itself.
    compression_ratio_threshold: f32::schema(),
    /// A window fails if its mean log-probability is below this.
    logprob_threshold: f32::schema(),
    /// A window that is unlikely is left out if silence is likelier than this.
    no_speech_threshold: f32::schema(),
};

/// The parameters of generation that apply to speech too.
pub(crate) const SPEECH_SEARCH: &str = "bad_words_ids begin_suppress_tokens early_stopping \
    epsilon_cutoff eta_cutoff length_penalty max_length max_new_tokens min_new_tokens min_p \
    no_repeat_ngram_size num_beams renormalize_logits repetition_penalty seed sequence_bias \
    suppress_tokens top_k top_p typical_p";

pub(crate) fn of(task: EncoderTask) -> impl Iterator<Item = &'static Declared> {
    let groups: &[&[Declared]] = match task {
        EncoderTask::Classify => &[CLASSIFY, SQUASH, TOKENIZER, LONG_INPUT],
        EncoderTask::ZeroShot => &[CANDIDATES, ZERO_SHOT, LONG_INPUT],
        EncoderTask::Entities => &[ENTITIES, LONG_INPUT],
        EncoderTask::Questions => &[QUESTIONS, LONG_INPUT],
        EncoderTask::FillMask => &[FILL_MASK, TOKENIZER, LONG_INPUT],
        EncoderTask::Features => &[FEATURES, TOKENIZER, LONG_INPUT],
        EncoderTask::Embed => &[EMBED, PROMPTS, LONG_INPUT],
        EncoderTask::Similarity | EncoderTask::Sparse => &[PROMPTS, LONG_INPUT],
        EncoderTask::Rank => &[RANK, SQUASH, PROMPTS, LONG_INPUT],
        EncoderTask::ClassifyImage => &[CLASSIFY_IMAGE, SQUASH],
        EncoderTask::ImageFeatures => &[IMAGE_FEATURES],
        EncoderTask::ZeroShotImage => &[CANDIDATES, ZERO_SHOT_IMAGE],
    };
    groups.iter().copied().flatten().chain(EVERY_ENCODER)
}

/// The JSON schema of each parameter that a task takes.
pub fn schemas(task: &Task) -> Map<String, Value> {
    let own = |it: &Declared| (it.name.to_owned(), described(or_null((it.schema)()), it.meaning));
    let shared = |name: &str| (name.to_owned(), Value::from(Parameters::schema(name)));
    match task {
        Task::Encoder(task) => of(*task).map(own).chain([shared("adapter_id")]).collect(),
        Task::Transcription => {
            SPEECH.iter().map(own).chain(SPEECH_SEARCH.split(' ').map(shared)).collect()
        }
        _ => Parameters::NAMES.iter().copied().map(shared).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_parameter_has_a_meaning_and_a_default() {
        for (name, schema) in Task::all().flat_map(|task| schemas(&task)) {
            let description = schema["description"].as_str().unwrap();
            let (meaning, _) = description.split_once("Default: ").unwrap();
            assert!(meaning.ends_with(". "), "`{name}` needs a doc comment: {description}");
        }
    }

    #[test]
    fn only_a_default_that_always_holds_is_a_value() {
        let zero_shot = schemas(&Task::Encoder(EncoderTask::ZeroShot));
        assert_eq!(zero_shot["hypothesis_template"]["default"], "This example is {}.");
        let generation = schemas(&Task::TextGeneration);
        assert_eq!(generation["details"]["default"], false);
        assert_eq!(generation["num_beams"].get("default"), None);
    }
}
