//! Limits, and the fixes when there are none that fit.

use ir::{Float, Quantization};
use plimsoll_plan::{Gpu, Instance, Limits, MemoryBudget, PlanInputs, Quantize};
use sched::Job;
use serde_json::json;

use crate::random::{self, MIB, for_plans, for_seeds, one_of, spread};

fn values(limits: &Limits) -> [usize; 6] {
    [
        limits.max_input_tokens,
        limits.max_output_tokens,
        limits.max_total_tokens,
        limits.max_batch_total_tokens,
        limits.max_batch_prefill_tokens,
        limits.edge_bytes,
    ]
}

#[test]
fn more_memory_never_lowers_a_limit() {
    let mut rises = 0;
    for_plans(150, |rng| {
        let model = random::model(rng);
        let mut inputs = random::plan_inputs(rng, &model);
        // A finer precision or fewer shards are other ways to spend memory.
        if inputs.requested.quantize == Quantize::IfNeeded {
            inputs.requested.quantize = Quantize::Never;
        }
        inputs.machine.gpus.truncate(1);
        inputs.machine.gpus.iter_mut().for_each(|gpu| gpu.memory = MemoryBudget::of(1));
        inputs.machine.memory = MemoryBudget::of(1);
        let least = inputs.plan_without_fixes()?;
        let mut before = least.limits;
        let mut spare = [0, 0];
        for _ in 0..12 {
            inputs.machine.memory = MemoryBudget::of(least.host.planned_bytes + spare[0]);
            for (gpu, least) in inputs.machine.gpus.iter_mut().zip(&least.devices) {
                gpu.memory = MemoryBudget::of(least.planned_bytes + spare[1]);
            }
            let plan = inputs.plan_without_fixes().unwrap();
            assert!(plan.fits);
            let pairs = values(&before).into_iter().zip(values(&plan.limits));
            assert!(pairs.clone().all(|(a, b)| a <= b), "{before:?} fell to {:?}", plan.limits);
            rises += usize::from(before != plan.limits);
            before = plan.limits;
            spare = spare.map(|bytes| bytes + spread(rng, 1000, 200 * MIB));
        }
        Ok(())
    });
    assert!(rises > 300, "limits rose only {rises} times");
}

#[test]
fn a_plan_keeps_what_was_asked_and_holds_its_longest_request() {
    for_plans(600, |rng| {
        let model = random::model(rng);
        let inputs = random::plan_inputs(rng, &model);
        let plan = inputs.plan_without_fixes()?;
        let requested = &inputs.requested;
        let limits = plan.limits;
        assert!(requested.max_input_tokens.is_none_or(|asked| asked == limits.max_input_tokens));
        // An encoder and a decoder together can use only so many positions, and an encoder task
        // has no output.
        let is_kept = |asked| {
            asked == limits.max_total_tokens
                || model.is_encoder_decoder()
                || model.is_encoder_task()
        };
        assert!(requested.max_total_tokens.is_none_or(is_kept));
        let shards = plan.placement.map(|placement| placement.shards);
        assert!(requested.shards.zip(shards).is_none_or(|(asked, shards)| asked == shards));
        for input in [1, limits.max_input_tokens] {
            if model.is_encoder_task() {
                let mut job = plan.bounds.shortest_job();
                let prompt = vec![0; input];
                job.source.resize(input * job.source.len(), 0);
                job.encode.as_mut().unwrap().rows = sched::Rows::At(vec![input - 1]);
                plan.bounds.check(&Job { prompt, ..job }).unwrap();
                sched::Scheduler::new(plan.bounds);
                continue;
            }
            let max_new_tokens = limits.max_output_tokens.min(limits.max_total_tokens - input);
            let (source, prompt) = if model.is_encoder_decoder() { (input, 1) } else { (0, input) };
            let source = vec![0; source];
            let prompt = vec![0; prompt];
            plan.bounds.check(&Job { source, prompt, max_new_tokens, ..Job::default() }).unwrap();
        }
        Ok(())
    });
}

#[test]
fn memory_equal_to_a_plan_gives_that_plan() {
    for_plans(200, |rng| {
        let model = random::model(rng);
        let mut inputs = random::plan_inputs(rng, &model);
        inputs.machine.gpus.clear();
        let plan = inputs.plan_without_fixes()?;
        inputs.machine.memory = MemoryBudget::of(plan.host.planned_bytes);
        let again = inputs.plan_without_fixes().unwrap();
        assert!(again.fits);
        assert_eq!((again.limits, again.precision), (plan.limits, plan.precision));
        Ok(())
    });
}

/// Reads flags as the command line would.
pub fn apply(inputs: &mut PlanInputs, flags: &[String]) {
    let size = |text: &str| {
        let digits = text.trim_end_matches(char::is_alphabetic);
        let unit = ["", "KiB", "MiB", "GiB"].iter().position(|it| *it == &text[digits.len()..]);
        digits.parse::<usize>().unwrap() << (10 * unit.unwrap())
    };
    let PlanInputs { requested, machine, .. } = inputs;
    for pair in flags.chunks(2) {
        let value = &pair[1];
        let count = pair[1].parse().ok();
        match &*pair[0] {
            "--dtype" => requested.dtype = serde_json::from_value(json!(value)).unwrap(),
            "--quantize" => {
                requested.quantize = Quantize::To(serde_json::from_value(json!(value)).unwrap());
            }
            "--max-input-tokens" => requested.max_input_tokens = count,
            "--max-total-tokens" => requested.max_total_tokens = count,
            "--max-batch-total-tokens" => requested.max_batch_total_tokens = count,
            "--max-batch-size" => requested.max_batch_size = count,
            "--max-concurrent-requests" => requested.max_concurrent_requests = count,
            "--num-shard" => requested.shards = count,
            "--memory" => machine.memory = MemoryBudget::of(size(value)),
            "--gpu-memory" => machine.gpus = value.split(',').map(size).map(Gpu::of).collect(),
            flag => panic!("{flag} is not a flag"),
        }
    }
}

#[test]
fn the_flags_of_every_fix_make_it_fit() {
    let mut seen = std::collections::BTreeSet::new();
    for_plans(600, |rng| {
        let model = random::model(rng);
        let inputs = random::plan_inputs(rng, &model);
        let plan = inputs.plan()?;
        assert_eq!(plan.fits, plan.fixes.is_empty(), "{plan}");
        for fix in &plan.fixes {
            let mut fixed = inputs.clone();
            apply(&mut fixed, &fix.flags);
            assert!(fixed.plan_without_fixes().unwrap().fits, "{fix:?}");
            seen.extend(fix.flags.iter().step_by(2).cloned());
        }
        Ok(())
    });
    assert_eq!(seen.len(), 9, "only {seen:?} were ever suggested");
}

#[test]
fn no_setting_panics_or_overflows() {
    // The largest model that a configuration may describe, but for its depth.
    let huge = json!({"model_type": "t5", "d_model": 1 << 18, "d_ff": 1 << 18, "num_heads": 256,
        "d_kv": 256, "num_layers": 8, "vocab_size": 1 << 22});
    let odd =
        [1, 2, 1 << 24].map(|n| json!({"model_type": "gpt2", "n_layer": 1, "n_positions": n}));
    let configs: Vec<_> = odd.into_iter().chain([huge]).collect();
    for_seeds(300, |rng| {
        let model = match configs.get(rng.usize(..8)) {
            Some(config) => models::describe(config).unwrap(),
            None => random::model(rng),
        };
        let mut inputs = random::plan_inputs(rng, &model);
        let mut extreme = || one_of(rng, &[None, None, None, None, Some(1 << 24), Some(2)]);
        let requested = &mut inputs.requested;
        for count in [
            &mut requested.max_input_tokens,
            &mut requested.max_total_tokens,
            &mut requested.max_batch_total_tokens,
            &mut requested.max_batch_prefill_tokens,
            &mut requested.max_batch_size,
            &mut requested.max_concurrent_requests,
        ] {
            *count = extreme();
        }
        let mut size = || spread(rng, 1, 1_000_000_000_000_000);
        inputs.requested.edge_bytes = Some(size()).filter(|bytes| bytes % 4 == 0);
        inputs.machine.memory = MemoryBudget::of(size());
        inputs.machine.gpus.iter_mut().for_each(|gpu| gpu.memory = MemoryBudget::of(size()));
        inputs.machine.threads = one_of(rng, &[1, 1024]);
        match inputs.plan() {
            Ok(plan) => assert!(plan.to_string().contains("fit") && !plan.refusal().is_empty()),
            Err(conflict) => assert!(!conflict.to_string().is_empty()),
        }
    });
}

#[test]
fn auto_takes_the_finest_weights_that_fit() {
    let model =
        models::describe(&json!({"model_type": "llama", "torch_dtype": "bfloat16"})).unwrap();
    let mut inputs = random::plan_inputs(&mut fastrand::Rng::with_seed(0), &model);
    inputs.requested =
        plimsoll_plan::Requested { quantize: Quantize::IfNeeded, ..Default::default() };
    inputs.machine = Instance::named("g4dn.xlarge").unwrap().machine.clone();
    // Llama-7B is 12.6 GiB at 16 bits, and the T4 has no bfloat16.
    for (gib, expected) in
        [(14, None), (9, Some(Quantization::Int8)), (6, Some(Quantization::Int4))]
    {
        inputs.machine.gpus[0].memory.bytes = (gib << 30) + 512 * MIB;
        let plan = inputs.plan().unwrap();
        assert!(plan.fits);
        assert_eq!((plan.precision.float, plan.precision.quantization), (Float::Float16, expected));
    }
}
