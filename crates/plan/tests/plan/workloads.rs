//! What a plan serves, and what is recommended for a workload.

use fastrand::Rng;
use ir::Split;
use plimsoll_plan::{
    Demand, Gpu, Instance, MemoryBudget, Plan, PlanInputs, Quantize, Rates, RequestSize, Requested,
    Sizer, Workload,
};

use crate::limits::apply;
use crate::random::{self, MIB, for_plans, one_of, spread};

/// Inputs that leave every limit to the planner, on GPUs that are alike and often only just enough.
fn unlimited<'a>(rng: &mut Rng, model: &'a models::Model) -> PlanInputs<'a> {
    let mut inputs = random::plan_inputs(rng, model);
    let quantize = if inputs.requested.quantize == Quantize::IfNeeded {
        Quantize::Never
    } else {
        inputs.requested.quantize
    };
    inputs.requested = Requested { quantize, ..Requested::default() };
    let gpu = Gpu::of(768 * MIB + spread(rng, 20 * MIB, 1000 * MIB));
    inputs.machine.gpus = vec![gpu; one_of(rng, &[0, 1, 2, 4, 4])];
    if !inputs.machine.gpus.is_empty() {
        inputs.machine.memory = MemoryBudget::of(16_000 * MIB);
    }
    inputs
}

fn workload(rng: &mut Rng, inputs: &PlanInputs, least_speed: f64) -> Workload {
    let context = spread(rng, 2, inputs.spec.positions.unwrap_or(8000).max(2));
    let demand = Demand::Users { count: spread(rng, 1, 400), least_speed };
    Workload { demand, size: RequestSize::of_context(inputs, context, 1) }
}

fn sizer<'a>(inputs: &PlanInputs<'a>, workload: Workload, rates: Option<Rates>) -> Sizer<'a> {
    Sizer { inputs: inputs.clone(), workload, rates, edge_for: &|_| Some(Default::default()) }
}

fn more_memory(rng: &mut Rng, inputs: &mut PlanInputs) {
    let more = spread(rng, MIB, 500 * MIB);
    inputs.machine.memory = MemoryBudget::of(inputs.machine.memory.bytes + more);
    inputs
        .machine
        .gpus
        .iter_mut()
        .for_each(|gpu| gpu.memory = MemoryBudget::of(gpu.memory.bytes + more));
}

#[test]
fn a_lower_limit_never_costs_capacity() {
    let mut splits = 0;
    for_plans(1000, |rng| {
        let model = random::model(rng);
        let mut inputs = unlimited(rng, &model);
        let before = inputs.plan_without_fixes()?;
        if !before.fits || before.limits.max_total_tokens < 2 {
            return Ok(());
        }
        // Any higher, and an encoder's limit on input would rise with it.
        let total =
            spread(rng, 2, before.limits.max_total_tokens.min(before.limits.max_input_tokens + 1));
        let size = RequestSize::of_context(&inputs, spread(rng, 2, total), 1);
        inputs.requested.max_total_tokens = Some(total);
        let after = inputs.plan_without_fixes()?;
        let [was, is] = [&before, &after].map(|plan| plan.room_for(size));
        assert!(is >= was, "room for {size:?} fell from {was} to {is}:\n{before}\n{after}");
        splits += usize::from(before.placement.is_some_and(|it| it.shards > 1));
        Ok(())
    });
    assert!(splits > 30, "only {splits} models were split");
}

#[test]
fn more_memory_never_serves_less() {
    let mut moves = 0;
    for_plans(300, |rng| {
        let model = random::model(rng);
        let mut inputs = unlimited(rng, &model);
        let workload = workload(rng, &inputs, 0.0);
        let mut before: Option<(Plan, Option<usize>)> = None;
        for _ in 0..5 {
            let plan = inputs.plan_without_fixes()?;
            let users = sizer(&inputs, workload, None).most_users(1..=300);
            if let Some((old, old_users)) = before.filter(|(old, _)| old.fits) {
                assert!(
                    users >= old_users,
                    "{old_users:?} users of {workload:?} fell to {users:?}"
                );
                // With no workload to go by, memory goes first to longer requests. Whole layers are
                // slow, and are given up for a placement that holds half as much.
                let is_layered = |it: &Plan| it.shards.split == Split::Layers;
                let gain = if is_layered(&old) && !is_layered(&plan) { 2 } else { 1 };
                let service =
                    |it: &Plan, gain| (gain * it.limits.max_total_tokens, gain * it.usual_room());
                assert!(plan.fits && service(&plan, gain) >= service(&old, 1), "{old}\n{plan}");
                moves += usize::from(plan.placement != old.placement);
            }
            before = Some((plan, users));
            more_memory(rng, &mut inputs);
        }
        Ok(())
    });
    assert!(moves > 10, "the placement changed only {moves} times");
}

#[test]
fn a_recommendation_holds_when_planned_again_and_none_is_smaller() {
    let rates = Rates::of_gpu(&Instance::named("g6.xlarge").unwrap().machine.gpus[0]);
    let mut several = 0;
    for_plans(200, |rng| {
        let model = random::model(rng);
        let mut inputs = unlimited(rng, &model);
        inputs.edge = Default::default();
        let least_speed = one_of(rng, &[0.0, 5.0, 200.0]);
        let mut workload = workload(rng, &inputs, least_speed);
        if rng.u8(..4) == 0 {
            workload.demand =
                Demand::Records { count: spread(rng, 1, 10_000_000), at_once: 100, hours: 1.0 };
        }
        let sizer = sizer(&inputs, workload, rates);
        let Some(fleet) = sizer.fewest(100) else { return Ok(()) };
        apply(&mut inputs, &fleet.flags);
        let again = inputs.plan_without_fixes()?;
        assert!(again.fits && again.room_for(workload.size) >= fleet.at_once);
        assert_eq!(
            (again.limits, again.placement, again.precision),
            (fleet.plan.limits, fleet.plan.placement, fleet.plan.precision)
        );
        match workload.demand {
            Demand::Users { count, .. } => {
                assert!(fleet.count * fleet.at_once >= count);
                assert!(fleet.tokens_per_second().unwrap() >= least_speed * count as f64);
                assert!(fleet.count == 1 || !sizer.fleet(fleet.count - 1)?.serves);
            }
            Demand::Records { .. } => {
                assert!(fleet.hours(workload.demand).unwrap() <= 1.0)
            }
        }
        several += usize::from(fleet.count > 1);
        Ok(())
    });
    assert!(several > 20, "only {several} workloads took several instances");
}
