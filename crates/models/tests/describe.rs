//! What configurations turn into. The answers of whole programs are tested in `plain`.

use std::fs;
use std::path::Path;

use ir::{Float, Matrix, Op, Program, Stage, Vector};
use plimsoll_models::{Model, Saved, describe, describe_for};
use serde::Deserialize;
use serde_json::{Value, json};

fn config(model_type: &str, mut keys: Value) -> Value {
    keys["model_type"] = model_type.into();
    keys
}

fn model(model_type: &str, keys: Value) -> Model {
    describe(&config(model_type, keys)).unwrap()
}

fn recorded(group: &str) -> Vec<Value> {
    let all: Value = serde_json::from_str(include_str!("positions.json")).unwrap();
    let cases = all[group].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    cases
}

/// The vector that tells a stage where its tokens are.
fn position_vector<'a>(program: &'a Program, stage: &Stage) -> &'a Vector {
    let id = stage.ops.iter().find_map(|op| match op {
        Op::Angles(op) => Some(op.frequencies),
        Op::Attention(attention) => attention.bias.vector(),
        _ => None,
    });
    &program.vectors[id.unwrap().0]
}

fn constants(model_type: &str, keys: Value) -> Vec<f32> {
    let program = model(model_type, keys).program;
    let Vector::Constant(values) = position_vector(&program, &program.decoder) else { panic!() };
    values.clone()
}

#[test]
fn large_models_have_their_published_sizes() {
    let t5 = json!({"d_model": 4096, "d_ff": 16384, "d_kv": 256, "num_heads": 16, "num_layers": 32,
        "feed_forward_proj": "gated-silu"});
    let xxl = json!({"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24,
        "feed_forward_proj": "gated-gelu", "tie_word_embeddings": false});
    let llama = json!({"hidden_size": 5120, "intermediate_size": 13824, "num_attention_heads": 40,
        "num_hidden_layers": 40});
    let falcon = json!({"hidden_size": 8192, "n_head": 128, "n_head_kv": 8, "n_layer": 60});
    for (model_type, keys, parameters) in [
        ("t5", t5, 19_459_613_696usize),
        ("t5", xxl, 11_135_332_352),
        ("llama", llama, 13_015_864_320),
        ("RefinedWeb", falcon, 41_303_293_952),
        ("falcon", json!({}), 6_921_720_704),
        ("gpt2", json!({}), 124_439_808),
    ] {
        let program = model(model_type, keys).program;
        let matrices = program.matrices.iter().map(Matrix::weights);
        let vectors = program.vectors.iter().map(|vector| match vector {
            Vector::Stored(_) => vector.elements(),
            _ => vector.tensors().iter().map(|tensor| tensor.elements()).sum(),
        });
        assert_eq!(matrices.chain(vectors).sum::<usize>(), parameters, "{model_type}");
    }
}

#[test]
fn buckets_are_those_of_transformers() {
    for case in recorded("buckets") {
        let keys = json!({"num_heads": 1, "relative_attention_num_buckets": case["count"],
            "relative_attention_max_distance": case["reach"]});
        let program = model("t5", keys).program;
        let reach = case["reach"].as_i64().unwrap();
        for (name, stage) in ["encoder", "decoder"].into_iter().zip(program.stages()) {
            let Vector::Gathered { indices, .. } = position_vector(&program, stage) else {
                panic!()
            };
            let steps = Vec::<(i64, usize)>::deserialize(&case[name]).unwrap();
            for offset in -2 * reach..2 * reach {
                let expected = steps.iter().rfind(|(first, _)| *first <= offset).unwrap().1;
                let bucket = indices[(reach + offset.clamp(-reach, reach)) as usize];
                assert_eq!(bucket, expected, "{name}, offset {offset}, reach {reach}");
            }
        }
    }
}

#[test]
fn alibi_slopes_are_those_of_transformers() {
    for case in recorded("alibi") {
        let slopes = Vec::<f32>::deserialize(&case["slopes"]).unwrap();
        let heads = slopes.len();
        let keys = json!({"alibi": true, "num_attention_heads": heads, "hidden_size": 3 * heads});
        assert_eq!(constants("falcon", keys), slopes);
    }
}

#[test]
fn rotary_frequencies_are_those_of_transformers() {
    for case in recorded("rope") {
        let expected = Vec::<f32>::deserialize(&case["frequencies"]).unwrap();
        assert_eq!(constants("llama", case["config"].clone()), expected);
    }
}

#[test]
fn the_spellings_of_transformers_5_mean_the_same() {
    let old = json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2},
        "torch_dtype": "float16"});
    let new = json!({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5e5},
        "dtype": "float16"});
    assert_eq!(model("llama", new.clone()), model("llama", old));
    assert_eq!(model("llama", new).float, Float::Float16);
}

#[test]
fn a_head_takes_memory_of_its_own_only_where_its_version_keeps_it_apart() {
    let tables = |model_type, version: &str, mut keys: Value, stored: Option<&[&str]>| {
        keys["transformers_version"] = version.into();
        let config = &config(model_type, keys);
        let tensors = stored.map(|names| names.iter().map(|it| format!("{it}.weight")).collect());
        let model = describe_for(
            Saved {
                config,
                tensors: tensors.as_ref(),
                decoded: None,
                slots: None,
                image_size: None,
            },
            None,
        )
        .unwrap();
        let tokens = model.program.outputs();
        model.program.matrices.iter().filter(|matrix| matrix.outputs() == tokens).count()
    };
    let tied = || json!({"tie_word_embeddings": true});
    let both = ["model.embed_tokens", "lm_head"];
    assert_eq!(tables("llama", "4.51.3", tied(), Some(&both)), 1);
    assert_eq!(tables("llama", "5.0.0", tied(), Some(&both)), 2);
    assert_eq!(tables("llama", "5.0.0", tied(), Some(&both[..1])), 1);
    assert_eq!(tables("llama", "5.0.0", tied(), Some(&both[1..])), 1);
    assert_eq!(tables("llama", "5.0.0", tied(), None), 1);
    let flan = || json!({"tie_word_embeddings": true, "scale_decoder_outputs": false});
    assert_eq!(tables("t5", "5.0.0", flan(), Some(&["shared"])), 1);
    assert_eq!(tables("t5", "5.0.0", flan(), None), 2);
}

#[test]
fn keys_that_change_nothing_are_told_from_those_that_may() {
    let keys = json!({"attention_dropout": 0.1, "_name_or_path": "a", "is_causal": true,
        "layer_types": ["full_attention"], "mine": 1, "unset": null, "embedding_multiplier": 12});
    assert_eq!(model("llama", keys).unused_keys, ["mine", "embedding_multiplier"]);
    let keys = json!({"layer_norm_eps": 0.1});
    assert_eq!(model("distilbert", keys.clone()).program, model("distilbert", json!({})).program);
    assert_eq!(model("distilbert", keys).unused_keys, ["layer_norm_eps"]);
}

#[test]
fn a_class_that_a_trainer_renamed_is_the_same_model() {
    for (model_type, class) in [
        ("llama", "FSDPLlamaForCausalLM"),
        ("qwen2", "MyForCausalLM"),
        ("t5", "FSDPT5ForConditionalGeneration"),
    ] {
        let renamed = model(model_type, json!({"architectures": [class]}));
        assert_eq!(renamed, model(model_type, json!({})));
    }
}

#[test]
fn position_limits_follow_the_scaling() {
    let scaled = |scaling| json!({"max_position_embeddings": 4096, "rope_scaling": scaling});
    let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 512});
    let stated = json!({"type": "linear", "factor": 4, "original_max_position_embeddings": 1024});
    for (model_type, keys, positions) in [
        ("t5", json!({"n_positions": 512}), None),
        ("bart", json!({}), Some(1024)),
        ("falcon", json!({}), Some(2048)),
        ("llama", scaled(json!(null)), Some(4096)),
        ("llama", scaled(json!({"type": "linear", "factor": 4})), Some(16_384)),
        ("llama", scaled(stated), Some(4096)),
        ("llama", scaled(llama3), Some(4096)),
    ] {
        assert_eq!(model(model_type, keys).positions, positions, "{model_type}");
    }
}

#[test]
fn a_tied_table_is_one_matrix_with_all_its_names() {
    let program = model("bart", json!({})).program;
    let (Op::Embed(embed), Op::Linear(head)) = (&program.decoder.ops[0], &program.head.ops[0])
    else {
        panic!()
    };
    assert_eq!(embed.table, head.matrix);
    let names = &program.matrix(head.matrix).pieces().next().unwrap().tensor.names;
    for name in ["model.shared", "shared", "model.decoder.embed_tokens", "lm_head"] {
        assert!(names.contains(&format!("{name}.weight")), "{name}");
    }
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (model_type, key, value, named) in [
        ("llama", "architectures", json!(["LlamaForImageClassification"]), "Classification"),
        ("t5", "architectures", json!(["T5EncoderModel"]), "T5EncoderModel"),
        ("llama", "quantization_config", json!({"quant_method": "exl2"}), "exl2"),
        ("llama", "quantization_config", json!({"quant_method": "awq", "version": "gemv"}), "gemv"),
        (
            "llama",
            "quantization_config",
            json!({"quant_method": "gptq", "checkpoint_format": "marlin"}),
            "marlin",
        ),
        (
            "llama",
            "quantization_config",
            json!({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}),
            "nvfp4",
        ),
        ("llama", "torch_dtype", json!("int8"), "int8"),
        ("llama", "hidden_act", json!("mish"), "mish"),
        ("llama", "rope_scaling", json!({"type": "dynamic", "factor": 2}), "dynamic"),
        ("llama", "rope_scaling", json!({"rope_type": "llama3", "factor": 2}), "low_freq_factor"),
        ("llama", "partial_rotary_factor", json!(0.5), "0.5"),
        ("llama", "num_key_value_heads", json!(5), "divisor of 32"),
        ("llama", "head_dim", json!(7), "even"),
        ("llama", "num_hidden_layers", json!(1_000_000), "1 to 256"),
        ("t5", "feed_forward_proj", json!("gated-mish"), "gated-mish"),
        ("t5", "relative_attention_max_distance", json!(16), "half"),
        ("bart", "decoder_attention_heads", json!(7), "divisor of 1024"),
        ("gpt2", "add_cross_attention", json!(true), "not supported"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true), "false"),
        ("bart", "architectures", json!(["BartForCausalLM"]), "BartForCausalLM"),
        ("llama", "is_causal", json!(false), "mask"),
        ("bert", "is_causal", json!(true), "mask"),
        ("qwen3", "layer_types", json!(["full_attention", "sliding_attention"]), "every layer"),
        ("mistral", "layer_types", json!(["full_attention"]), "sliding_attention"),
        ("llama", "per_layer_config", json!({"0": {"head_dim": 2}}), "not supported"),
        ("llama", "rope_parameters", json!({"full_attention": {"rope_theta": 2}}), "alike"),
        ("mpnet", "relative_attention_num_buckets", json!(64), "32"),
        ("gpt2", "pruned_heads", json!({"0": [1]}), "not supported"),
        ("falcon", "num_ln_in_parallel_attn", json!(2), "new_decoder_architecture"),
    ] {
        let message = describe(&config(model_type, json!({key: value}))).unwrap_err().to_string();
        assert!(message.contains(key) && message.contains(named), "{message}");
    }
    let message = describe(&json!({"model_type": "mamba"})).unwrap_err().to_string();
    assert!(message.contains("mamba") && message.contains("t5, mt5, bart"), "{message}");
    assert_eq!(describe(&json!([1])).unwrap_err().key, "model_type");
}

#[test]
fn any_value_of_any_key_gives_an_error_or_a_program_that_holds_together() {
    let odd = json!([null, true, -1, 0, 1, 3, 0.5, 1e300, u64::MAX, 1 << 18, "", "x", [], [0], {}]);
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    let mut accepted = 0;
    for folder in ["tiny", "tiny-5", "tasks", "quantized"]
        .iter()
        .flat_map(|it| fs::read_dir(fixtures.join(it)).unwrap())
    {
        let text = fs::read(folder.unwrap().path().join("config.json")).unwrap();
        let original: Value = serde_json::from_slice(&text).unwrap();
        for key in original.as_object().unwrap().keys() {
            for value in odd.as_array().unwrap() {
                let mut config = original.clone();
                config[key] = value.clone();
                if let Ok(model) = describe(&config) {
                    assert!(holds_together(&model.program), "{config}");
                    accepted += 1;
                }
            }
        }
    }
    assert!(accepted > 0);
}

fn holds_together(program: &Program) -> bool {
    let fits = |stage: &Stage, op: &Op| match op {
        Op::Linear(linear) => program.matrix(linear.matrix).inputs() == stage.width(linear.input),
        Op::Rotate(op) => {
            stage.width(op.angles) <= op.size && op.heads * op.size < stage.width(op.value)
        }
        Op::Experts(op) => (1..=stage.width(op.logits)).contains(&op.chosen),
        Op::Store(store) => {
            let heads = store.heads;
            heads.group() * heads.key_value == heads.query
                && store.column + 2 * heads.key_value * heads.size == stage.width(store.input)
        }
        _ => true,
    };
    let is_sound = |stage: &Stage| stage.ops.iter().all(|op| fits(stage, op));
    program.stages().all(|stage| !stage.widths.contains(&0) && is_sound(stage))
}
