//! Several models under one plan.

use fastrand::Rng;
use ir::Quantization;
use models::Model;
use plimsoll_plan::{
    Gpu, JointInputs, JointPlan, Machine, Member, MemoryBudget, Quantize, Requested,
};
use serde_json::json;

use crate::random::{self, MIB, for_seeds, spread};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// With the usual limits, and free to use every GPU.
fn joint<'a>(rng: &mut Rng, models: &'a [Model], machine: Machine) -> JointInputs<'a> {
    let member = |(model, name)| {
        let mut inputs = random::plan_inputs(rng, model);
        inputs.requested = Requested::default();
        (inputs.spec.beam_tokens, inputs.machine.threads) = (0, 2);
        Member { name, inputs, gpus: (0..machine.gpus.len()).collect() }
    };
    let models = models.iter().zip(NAMES).map(member).collect();
    JointInputs { models, machine, request_bytes: 30 * MIB..=80 * MIB, python_bytes: 7 * MIB }
}

fn machine(host: usize, gpus: &[usize]) -> Machine {
    let gpus = gpus.iter().map(|&bytes| Gpu::of(bytes)).collect();
    Machine { memory: MemoryBudget::of(host), threads: 2, gpus }
}

/// Each layer has about 16 million parameters.
fn llama(layers: usize) -> Model {
    let config = json!({"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096,
        "num_attention_heads": 8, "num_hidden_layers": layers, "vocab_size": 1000,
        "max_position_embeddings": 4096, "torch_dtype": "float16"});
    models::describe(&config).unwrap()
}

fn plan_for(models: &[Model], machine: Machine) -> JointPlan {
    joint(&mut Rng::with_seed(0), models, machine).plan().unwrap()
}

#[test]
fn the_shares_stay_within_the_host_and_every_gpu() {
    let mut verdicts = [0, 0];
    for_seeds(80, |rng| {
        let models: Vec<_> = (0..rng.usize(1..5)).map(|_| random::model(rng)).collect();
        let gpus: Vec<_> = (0..rng.usize(..4)).map(|_| spread(rng, 2000, 8000) * MIB).collect();
        let host = spread(rng, 300, 12_000) * MIB;
        let mut inputs = joint(rng, &models, machine(host, &gpus));
        for member in &mut inputs.models {
            member.gpus.retain(|_| rng.u8(..4) > 0);
            member.inputs.requested.quantize = random::requested(rng, 1).quantize;
        }
        let plan = inputs.plan_without_fixes().unwrap();
        let mut on_host = plan.request_bytes + 7 * MIB;
        let mut on_gpus = vec![0; gpus.len()];
        for (share, member) in plan.models.iter().zip(&inputs.models) {
            assert_eq!(
                (&*share.name, share.gpus.is_empty()),
                (member.name, member.gpus.is_empty())
            );
            assert_eq!(share.gpus.len(), share.plan.devices.len());
            on_host += share.plan.host.planned_bytes;
            for (gpu, device) in share.gpus.iter().zip(&share.plan.devices) {
                assert!(member.gpus.contains(gpu));
                on_gpus[*gpu] += device.planned_bytes;
            }
        }
        assert_eq!(plan.host.planned_bytes, on_host);
        assert!(inputs.request_bytes.contains(&plan.request_bytes));
        let holds = on_host <= host && on_gpus.iter().zip(&gpus).all(|(used, size)| used <= size);
        assert_eq!(plan.fits, holds);
        verdicts[usize::from(holds)] += 1;

        // Sharing out never turns models that fit into models that do not.
        inputs.machine.memory = MemoryBudget::of(0);
        inputs.models.retain(|member| member.inputs.requested.quantize != Quantize::IfNeeded);
        let least = inputs.plan_without_fixes().unwrap();
        inputs.machine.memory = MemoryBudget::of(least.host.planned_bytes + rng.usize(..MIB << 8));
        let gpus_hold = least.devices.iter().all(|device| device.shortfall() == 0);
        assert_eq!(inputs.plan_without_fixes().unwrap().fits, gpus_hold);
    });
    assert!(verdicts.iter().all(|&count| count >= 15), "{verdicts:?}");
}

#[test]
fn with_room_each_model_has_the_limits_that_it_would_have_alone() {
    for_seeds(20, |rng| {
        let models = [random::model(rng), random::model(rng), random::model(rng)];
        let inputs = joint(rng, &models, machine(1 << 44, &[]));
        let plan = inputs.plan().unwrap();
        assert_eq!(plan.request_bytes, 80 * MIB);
        for (share, member) in plan.models.iter().zip(&inputs.models) {
            let mut alone = member.inputs.clone();
            alone.machine = inputs.machine.clone();
            assert_eq!(share.plan.limits, alone.plan().unwrap().limits);
        }
    });
}

#[test]
fn twins_share_equally_and_leave_little() {
    let twins = [llama(8), llama(8)];
    let least = plan_for(&twins, machine(0, &[])).host.planned_bytes;
    let plan = plan_for(&twins, machine(least + 600 * MIB, &[]));
    let [first, second] = [0, 1].map(|index| plan.models[index].plan.host.planned_bytes);
    assert!(first.abs_diff(second) < 2 * MIB, "{plan}");
    assert!(plan.host.capacity_bytes - plan.host.planned_bytes < 2 * MIB, "{plan}");
}

#[test]
fn each_fix_makes_them_fit_and_auto_quantizes_only_the_largest() {
    let models = [llama(1), llama(16)];
    let least = plan_for(&models, machine(0, &[])).host.planned_bytes;
    let mut inputs = joint(&mut Rng::with_seed(0), &models, machine(least - 100 * MIB, &[]));
    let fixes = inputs.plan().unwrap().fixes;
    assert_eq!(fixes[0].summary, "set quantize = \"int8\" for b");
    assert_eq!(fixes[1].flags, ["--memory".to_owned(), format!("{}MiB", least.div_ceil(MIB))]);
    assert!(plan_for(&models, machine(least, &[])).fits);

    inputs.models.iter_mut().for_each(|it| it.inputs.requested.quantize = Quantize::IfNeeded);
    let plan = inputs.plan().unwrap();
    let formats: Vec<_> = plan.models.iter().map(|it| it.plan.precision.quantization).collect();
    assert_eq!((plan.fits, formats), (true, vec![None, Some(Quantization::Int8)]));
}

#[test]
fn models_spread_over_the_gpus() {
    let places = |models: &[Model], gpus: &[usize]| {
        let plan = plan_for(models, machine(1 << 36, gpus));
        assert!(plan.fits, "{plan}");
        let shards = |share: &plimsoll_plan::Share| share.plan.placement.unwrap().shards;
        plan.models.iter().map(|it| (it.gpus.clone(), shards(it))).collect::<Vec<_>>()
    };
    const CARD: usize = 8000 * MIB;
    let (small, large) = (|| llama(2), || llama(20));
    // A GPU that is left over takes a second replica of the largest.
    assert_eq!(places(&[small(), large()], &[CARD; 3]), [(vec![1], 1), (vec![0, 2], 1)]);
    assert_eq!(places(&[small(), large()], &[CARD]), [(vec![0], 1), (vec![0], 1)]);
    // 8 GiB of weights.
    assert_eq!(places(&[llama(256), small()], &[CARD; 2]), [(vec![0, 1], 2), (vec![0], 1)]);
}
