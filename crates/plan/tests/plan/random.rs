//! Seeded models, settings and machines.

use fastrand::Rng;
use ir::{Float, Quantization};
use models::Model;
use plimsoll_plan::{
    Conflict, Gpu, Machine, MemoryBudget, ModelSpec, PlanInputs, Quantize, RequestMemory, Requested,
};
use serde_json::json;

pub const MIB: usize = 1 << 20;

/// Calls `check` for each seed, and names the seed that fails.
pub fn for_seeds(count: u64, mut check: impl FnMut(&mut Rng)) {
    for seed in 0..count {
        println!("seed {seed}");
        check(&mut Rng::with_seed(seed));
    }
}

/// As [`for_seeds`], for a check that needs a plan. Random settings may contradict the model, but
/// nothing else may stop a plan, and most seeds must get one.
pub fn for_plans(count: u64, mut check: impl FnMut(&mut Rng) -> Result<(), Conflict>) {
    let mut refused = 0;
    for_seeds(count, |rng| {
        let Err(conflict) = check(rng) else { return };
        let Conflict::Setting { given, least, most, .. } = conflict else { panic!("{conflict}") };
        assert!(!(least..=most).contains(&given), "the fix allows what is refused: {conflict}");
        refused += 1;
    });
    println!("{refused} of {count} seeds had no plan");
    assert!(2 * refused < count, "too few seeds had a plan");
}

pub fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// As likely to be small as large.
pub fn spread(rng: &mut Rng, least: usize, most: usize) -> usize {
    let ratio = most as f64 / least as f64;
    ((least as f64 * ratio.powf(rng.f64())) as usize).clamp(least, most)
}

pub fn model(rng: &mut Rng) -> Model {
    let groups = one_of(rng, &[1, 2, 3, 4, 8]);
    let group = one_of(rng, &[1, 2, 4]);
    let heads = groups * group;
    let size = one_of(rng, &[8, 64, 80, 128]);
    let width = heads * size;
    let inner = spread(rng, 3, 20_000);
    let layers = rng.usize(1..7);
    let others = rng.usize(1..7);
    let positions = spread(rng, 2, 40_000);
    let mut config = match rng.u8(..10) {
        7 => json!({"model_type": "gemma2", "num_key_value_heads": groups, "head_dim": size,
            "intermediate_size": inner, "sliding_window": spread(rng, 1, 5000)}),
        8 => {
            json!({"model_type": "mixtral", "num_key_value_heads": groups, "intermediate_size": inner,
            "num_local_experts": 4, "quantization_config": rng.bool().then(|| json!({"quant_method": "awq"}))})
        }
        9 => json!({"model_type": "qwen3_5_text", "num_key_value_heads": groups, "head_dim": size,
            "intermediate_size": inner, "full_attention_interval": 2}),
        5 => json!({"model_type": "bert", "intermediate_size": inner,
            "architectures": [one_of(rng, &["BertModel", "BertForMaskedLM"])]}),
        6 => json!({"model_type": "bart", "encoder_layers": layers, "decoder_layers": others,
            "decoder_attention_heads": heads, "architectures": ["BartForSequenceClassification"]}),
        0 => json!({"model_type": "llama", "num_key_value_heads": groups,
            "intermediate_size": inner, "attention_bias": rng.bool(), "mlp_bias": rng.bool()}),
        1 => json!({"model_type": "gpt2", "n_inner": inner}),
        2 => json!({"model_type": "falcon", "new_decoder_architecture": true,
            "num_kv_heads": groups, "alibi": rng.bool(), "bias": rng.bool()}),
        3 => json!({"model_type": "t5", "d_kv": size, "d_ff": inner, "num_decoder_layers": others,
            "feed_forward_proj": one_of(rng, &["relu", "gated-gelu"])}),
        _ => json!({"model_type": "bart", "encoder_layers": layers, "decoder_layers": others,
            "decoder_attention_heads": one_of(rng, &[heads, 2 * heads]), "encoder_ffn_dim": inner}),
    };
    let shared = json!({"hidden_size": width, "num_attention_heads": heads,
        "num_hidden_layers": layers, "max_position_embeddings": positions,
        "vocab_size": spread(rng, 5, 100_000), "tie_word_embeddings": rng.bool(),
        "torch_dtype": one_of(rng, &["float32", "bfloat16", "float16"])});
    config.as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
    models::describe(&config).unwrap()
}

/// Counts go up to `most`.
pub fn requested(rng: &mut Rng, most: usize) -> Requested {
    let mut count = || (rng.u8(..5) == 0).then(|| spread(rng, 1, most));
    let limits = Requested {
        max_input_tokens: count(),
        max_total_tokens: count(),
        max_batch_total_tokens: count(),
        max_batch_prefill_tokens: count(),
        max_batch_size: count(),
        max_concurrent_requests: count(),
        ..Requested::default()
    };
    let [int8, int4] = [Quantization::Int8, Quantization::Int4].map(Quantize::To);
    Requested {
        dtype: one_of(rng, &[None, None, Some(Float::Float32), Some(Float::Float16)]),
        quantize: one_of(rng, &[Quantize::Never, Quantize::Never, Quantize::IfNeeded, int8, int4]),
        shards: (rng.u8(..3) == 0).then(|| rng.usize(1..5)),
        ..limits
    }
}

pub fn machine(rng: &mut Rng) -> Machine {
    let count = one_of(rng, &[0, 0, 1, 2, 3, 4]);
    let usual = 1000 * MIB + spread(rng, MIB, 4000 * MIB);
    let gpus = (0..count).map(|_| Gpu::of(usual + one_of(rng, &[0, 0, 200 * MIB]))).collect();
    let memory = MemoryBudget::of(count * 1000 * MIB + spread(rng, 100 * MIB, 8000 * MIB));
    Machine { memory, threads: rng.usize(1..9), gpus }
}

pub fn plan_inputs<'a>(rng: &mut Rng, model: &'a Model) -> PlanInputs<'a> {
    let spec = ModelSpec {
        program: &model.program,
        positions: model.positions,
        float: model.float,
        is_encoder_task: model.is_encoder_task(),
        beam_tokens: if model.is_encoder_task() { 0 } else { one_of(rng, &[0, 0, 576]) },
        config_values: 40,
        draft: None,
        media_rows: None,
        reads_every_row: false,
    };
    let edge = RequestMemory {
        wanted: 80 * MIB,
        least: 20 * MIB,
        tokenizing: &|it| 2000 * it.max_input_tokens,
        helpers: &|spec, limits| {
            (100 << usize::from(limits.has_quick_helper)) * spec.program.vocabulary()
        },
    };
    PlanInputs { spec, requested: requested(rng, 100_000), machine: machine(rng), edge }
}
