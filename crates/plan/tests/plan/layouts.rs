//! Buffers lie apart, within the memory that the plan counts.

use ir::{Layout, Region, Stage, Subgraph, Value};

use crate::random::{self, for_plans};

fn overlap(a: Region, b: Region) -> bool {
    a.offset.max(b.offset) < a.end().min(b.end())
}

/// Plays a device's part of a stage. Whatever is written spoils all that it overlaps, and
/// nothing spoiled may be read or handed on.
fn play(stage: &Stage, regions: &[Region], subgraphs: &[Subgraph], device: usize, given: &[Value]) {
    let mut intact = vec![false; regions.len()];
    let write = |intact: &mut [bool], value: Value| {
        for (other, &region) in regions.iter().enumerate() {
            intact[other] = other == value.0 || intact[other] && !overlap(region, regions[value.0]);
        }
    };
    given.iter().for_each(|&value| write(&mut intact, value));
    let mut written = intact.clone();
    for (index, subgraph) in
        subgraphs.iter().enumerate().filter(|(_, subgraph)| subgraph.devices.contains(&device))
    {
        for &value in &subgraph.carried {
            write(&mut intact, value);
            written[value.0] = true;
        }
        for op in &stage.ops[subgraph.first..][..subgraph.ops.len()] {
            for value in op.values() {
                if !std::mem::replace(&mut written[value.0], true) {
                    write(&mut intact, value);
                }
            }
            assert!(op.values().iter().all(|value| intact[value.0]), "{op:?}");
        }
        let handed =
            subgraphs.get(index + 1).map_or(&[stage.output][..], |next| &next.carried).to_vec();
        assert!(handed.iter().all(|value| intact[value.0]));
    }
}

fn assert_apart(layout: &Layout) {
    let hull = |values: &[Region]| {
        let values = || values.iter().filter(|value| value.bytes > 0);
        let offset = values().map(|value| value.offset).min().unwrap_or(0);
        Region { offset, bytes: values().map(|value| value.end()).max().unwrap_or(0) - offset }
    };
    let stages = [&layout.encoder, &layout.decoder, &layout.head];
    let mut all =
        [&layout.matrices[..], &layout.vectors, &layout.cache, &layout.states, &[layout.scratch]]
            .concat();
    all.extend(stages.map(|values| hull(values)));
    all.retain(|region| region.bytes > 0);
    all.sort_by_key(|region| region.offset);
    assert!(all.windows(2).all(|pair| pair[0].end() <= pair[1].offset));
    assert!(all.last() == Some(&layout.scratch) && layout.scratch.end() <= layout.bytes);
    let mut every = all.iter().chain(stages.into_iter().flatten());
    assert!(every.all(|region| region.offset.is_multiple_of(Region::ALIGNMENT)));
}

#[test]
fn regions_never_overlap_while_both_live() {
    let mut split = 0;
    for_plans(400, |rng| {
        let model = random::model(rng);
        let plan = random::plan_inputs(rng, &model).plan_without_fixes()?;
        split += usize::from(plan.layouts.len() > 1);
        for (device, (program, layout)) in
            plan.shards.programs.iter().zip(&plan.layouts).enumerate()
        {
            assert_apart(layout);
            if let Some(stage) = &program.encoder {
                play(stage, &layout.encoder, &plan.shards.encoder, device, &[]);
            }
            play(&program.decoder, &layout.decoder, &plan.shards.decoder, device, &[]);
            let ops = 0..program.head.ops.len();
            let carried = Vec::new();
            let whole = [Subgraph { ops, devices: 0..1, first: 0, carried }];
            play(&program.head, &layout.head, &whole, 0, &[Value(0)]);

            let memory = plan.devices.get(device).unwrap_or(&plan.host);
            let parts = memory.parts;
            assert!(parts.weights + parts.cache + parts.activations >= layout.bytes);
            assert!(!plan.fits || memory.planned_bytes <= memory.capacity_bytes);
        }
        Ok(())
    });
    assert!(split > 30, "only {split} plans were split");
}
