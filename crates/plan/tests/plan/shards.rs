//! A split program has all of the whole one, and little twice.

use std::collections::BTreeMap;

use ir::{Op, Program, Shards};

use crate::random::{self, for_seeds};

/// How many elements of each tensor the layers' matrices hold.
fn elements(programs: &[Program]) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for program in programs {
        let ops = program.stages().flat_map(|stage| &stage.ops);
        let matrices =
            ops.filter_map(|op| if let Op::Linear(op) = op { Some(op.matrix) } else { None });
        for piece in matrices.flat_map(|id| program.matrix(id).pieces()) {
            *counts.entry(piece.tensor.names[0].clone()).or_default() +=
                piece.outputs.len() * piece.inputs.len();
        }
    }
    counts
}

fn assert_widths_agree(program: &Program) {
    for stage in program.stages() {
        for op in &stage.ops {
            let Op::Linear(op) = op else { continue };
            let matrix = program.matrix(op.matrix);
            assert_eq!(stage.width(op.input), matrix.inputs());
            assert_eq!(stage.width(op.output) << usize::from(matrix.gated), matrix.outputs());
            assert!(op.bias.is_none_or(|id| program.vectors[id.0].elements() == matrix.outputs()));
        }
    }
}

#[test]
fn whole_layers_hold_each_weight_and_each_layer_of_cache_once() {
    for_seeds(200, |rng| {
        let whole = random::model(rng).program;
        let memories: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.usize(1..100)).collect();
        let shards = Shards::layers(&whole, &memories);
        assert_eq!(shards.is_some(), memories.len() <= whole.stateful_layers());
        let Some(Shards { programs, .. }) = shards else { return };
        programs.iter().for_each(assert_widths_agree);
        assert_eq!(
            programs.iter().map(Program::stateful_layers).sum::<usize>(),
            whole.stateful_layers()
        );
        assert_eq!(elements(&programs), elements(&[whole]));
    });
}

#[test]
fn tensor_parallel_repeats_only_key_value_heads_that_are_too_few() {
    let mut split = 0;
    for_seeds(200, |rng| {
        let whole = random::model(rng).program;
        let devices = rng.usize(2..5);
        let Some(Shards { programs, .. }) = Shards::tensor_parallel(&whole, devices) else {
            return;
        };
        split += 1;
        programs.iter().for_each(assert_widths_agree);
        assert!(whole.stores().all(|store| store.heads.query.is_multiple_of(devices)));
        let repeats = whole.stores().any(|store| store.heads.key_value < devices);
        let held = elements(&programs);
        for (name, count) in elements(&[whole]) {
            let may_repeat = ["k_proj", "v_proj", "key_value"].iter().any(|it| name.contains(it));
            // Every device routes for itself.
            let count = count * if name.ends_with(".gate.weight") { devices } else { 1 };
            assert!(
                held[&name] == count || (repeats && may_repeat && held[&name] > count),
                "{name}"
            );
        }
    });
    assert!(split > 50, "only {split} models were split");
}
