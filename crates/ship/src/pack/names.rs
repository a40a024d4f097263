//! The names of the files that transformers, sentence-transformers, PEFT and diffusers load.
//!
//! The engine's readers keep to these too, since they must answer as those libraries do.

/// The files that libraries read beside a model's weights, or in the folder of one of its modules.
pub const USUAL: &str = "config.json generation_config.json \
    quantize_config.json quant_config.json quantization_config.json hf_quant_config.json \
    adapter_config.json adapter_model.safetensors adapter_model.bin \
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json \
    chat_template.jinja chat_template.json vocab.json vocab.txt merges.txt spiece.model \
    tokenizer.model sentencepiece.bpe.model sentencepiece.model spm.model spm_char.model \
    source.spm target.spm target_vocab.json tekken.json tiktoken.model bpe.codes dict.txt \
    vocab-src.json vocab-tgt.json entity_vocab.json normalizer.json \
    preprocessor_config.json processor_config.json video_preprocessor_config.json \
    modules.json config_sentence_transformers.json router_config.json sentence_bert_config.json \
    sentence_roberta_config.json sentence_distilbert_config.json sentence_camembert_config.json \
    sentence_albert_config.json sentence_xlm-roberta_config.json sentence_xlnet_config.json \
    LICENSE";
/// Further tokenizer files. Each belongs to one or two classes, so the Hub is not asked for them by
/// name.
const RARE: &str = "prophetnet.tokenizer byte_maps.json emoji.json word_shape.json \
    word_pronunciation.json artists.json genres.json lyrics.json vocab.bin vocab.pkl \
    audio_tokenizer_config.json alphabet.json spk_dict.pt speaker_embeddings_path.json \
    cnn_config.json lstm_config.json wordembedding_config.json whitespacetokenizer_config.json \
    phrasetokenizer_config.json idf.json model_index.json scheduler_config.json";
/// Folders that a tokenizer or a processor reads, each with how its files end.
const FOLDERS: [(&str, &str); 3] = [
    ("additional_chat_templates", ".jinja"),
    ("language_model", "attrs.json unigrams.txt .arpa .bin .binary"),
    ("speaker_embeddings", ".npy"),
];
const LICENCES: [&str; 5] = ["LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY"];

/// The formats in which a handler may keep a model of its own.
const MODEL_ENDINGS: &str = ".safetensors .bin .pt .pth .ckpt .onnx .onnx_data .gguf .tflite \
    .h5 .keras .pb .msgpack .joblib .pkl";
/// How the names begin of the folders and files that training leaves.
const OF_TRAINING: &str = "checkpoint- global_step runs/ logs/ wandb/ data/ datasets/ \
    optimizer. scheduler.pt scaler.pt rng_state training_args.";

/// A name's folder, with its last `/`, and its file.
pub fn split(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('/').map_or(0, |slash| slash + 1))
}

/// Whether a library that loads a folder reads `name`, which is below it. Weights do not count.
pub fn is_read(name: &str) -> bool {
    match name.split_once('/') {
        None => is_standard(name),
        // Adapters that are served beside the model.
        Some(("adapters", rest)) => {
            let (_, file) = split(rest);
            is_standard(file) && (file.starts_with("adapter_") || file == "config.json")
        }
        // Its weights are among the other files, since they are never converted.
        Some((store::DRAFT_FOLDER, file)) => is_standard(file) || is_weights(file, |_| false),
        // A processor's further tokenizers have folders such as `qformer_tokenizer`.
        Some((folder, file)) if folder.ends_with("_tokenizer") => is_read(file),
        Some((folder, file)) => {
            FOLDERS.iter().any(|&(it, ends)| it == folder && ends_in(file, ends))
        }
    }
}

fn is_standard(file: &str) -> bool {
    // Such as `tokenizer.4.0.0.json`, which is for transformers from that version on.
    let is_versioned = |stem: &str| {
        let rest = file.strip_prefix(stem).filter(|rest| rest.ends_with(".json"));
        rest.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
    };
    USUAL.split(' ').chain(RARE.split(' ')).any(|known| known == file)
        || ["config.", "tokenizer."].into_iter().any(is_versioned)
        || (file.starts_with("adapter") && ends_in(file, ".safetensors .bin .index.json"))
        || file.starts_with("tokenizer.model.v")
        || file.ends_with(".tiktoken")
        || is_licence(file)
}

/// Whether a file is a licence, such as `LICENSE-MODEL` or `notice.txt`, but not `LICENSE.key`.
fn is_licence(file: &str) -> bool {
    let upper = file.to_uppercase();
    let stem = upper.trim_end_matches(".TXT").trim_end_matches(".MD");
    // A dot may be that of a version, as in `LICENSE-APACHE-2.0`.
    let ending = stem.rsplit_once('.').map_or("", |(_, ending)| ending);
    let is_prose = ending.chars().all(|character| character.is_ascii_digit());
    let is_named =
        |&word: &&str| word == stem || file.starts_with(word) || stem == format!("MODEL_{word}");
    is_prose && LICENCES.iter().any(is_named) && !upper.contains("KEY")
}

fn ends_in(file: &str, endings: &str) -> bool {
    endings.split(' ').any(|ending| file.ends_with(ending))
}

/// Whether a module's file holds its weights, in the format that is preferred among those it `has`.
pub fn is_weights(file: &str, has: impl Fn(&str) -> bool) -> bool {
    let is_of = |stem, ending| file.starts_with(stem) && file.contains(ending);
    [("model", "pytorch_model"), ("diffusion_pytorch_model", "diffusion_pytorch_model")]
        .into_iter()
        .any(|(safe, pickled)| {
            let has_safe =
                ["", ".index.json"].iter().any(|it| has(&format!("{safe}.safetensors{it}")));
            is_of(safe, ".safetensors") || (is_of(pickled, ".bin") && !has_safe)
        })
}

/// Whether it could be part of a model that a handler loads in its own way.
pub fn may_be_a_model(name: &str) -> bool {
    let (_, file) = split(name);
    let is_of_training = |start| name.starts_with(start) || name.contains(&format!("/{start}"));
    (is_in_a_model(file) || ends_in(file, MODEL_ENDINGS))
        && !OF_TRAINING.split(' ').any(is_of_training)
}

/// Whether `save_pretrained` may have written it.
pub fn is_in_a_model(file: &str) -> bool {
    is_standard(file) || is_weights(file, |_| false)
}
