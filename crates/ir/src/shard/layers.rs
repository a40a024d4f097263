//! Pipeline parallelism: each device gets whole layers, in proportion to its memory.

use super::{Shards, Split, Subgraph, assemble, no_head};
use crate::{Op, Pool, Program, Stage, Value};

/// The layer that an operation belongs to, which decides its device.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layer {
    /// A layer of the stage itself, numbered by its self-attention.
    Own(usize),
    /// An operation at the end of the encoder that fills the cross-attention cache of this decoder
    /// layer.
    Decoder(usize),
}

impl Shards {
    /// Splits a program by layers. `memories` has the size of each device. Returns `None` if the
    /// decoder has fewer layers than there are devices, or two towers.
    pub fn layers(whole: &Program, memories: &[usize]) -> Option<Self> {
        let last = memories.len().checked_sub(1)?;
        if whole.stateful_layers() <= last || whole.decoder.second_tower().is_some() {
            return None;
        }
        let mut loads = vec![0; memories.len()];
        loads[0] += weight(whole, &whole.decoder, |op| matches!(op, Op::Embed(_)));
        loads[last] += weight(whole, &whole.head, |_| true);
        let mut assign = |stage, layers: &[Layer], least| {
            let count = own_layers(layers);
            let each = weight(whole, stage, |op| !matches!(op, Op::Embed(_))) / count;
            assign(count, each, least, &mut loads, memories)
        };

        let decoder_layers = layers(&whole.decoder);
        let assigned = assign(&whole.decoder, &decoder_layers, 1);
        let devices = |layers: &[Layer], own: &[usize]| {
            let home = |&layer| match layer {
                Layer::Own(index) => own[index],
                Layer::Decoder(index) => assigned[index],
            };
            layers.iter().map(home).collect::<Vec<_>>()
        };
        let decoder = subgraphs(&whole.decoder, &devices(&decoder_layers, &assigned));
        let encoder = whole.encoder.as_ref().map_or(Vec::new(), |stage| {
            let layers = layers(stage);
            subgraphs(stage, &devices(&layers, &assign(stage, &layers, 0)))
        });

        let program = |device| {
            let own = decoder.iter().find(|subgraph| subgraph.devices.start == device);
            let before = &whole.decoder.ops[..own.map_or(0, |subgraph| subgraph.ops.start)];
            let first_layers = Pool::ALL.map(|pool| {
                before.iter().filter(|op| matches!(op, Op::Store(op) if op.pool == pool)).count()
            });
            let part = |stage, subgraphs| part(stage, subgraphs, device, first_layers);
            assemble(
                (&whole.matrices, &whole.vectors),
                whole.encoder.as_ref().map(|stage| part(stage, &encoder)),
                part(&whole.decoder, &decoder),
                if device == last { whole.head.clone() } else { no_head() },
            )
        };
        let programs = (0..=last).map(program).collect();
        Some(Self { split: Split::Layers, programs, encoder, decoder })
    }
}

/// The count of weights in the matrices that the `chosen` operations use.
fn weight(whole: &Program, stage: &Stage, chosen: fn(&Op) -> bool) -> usize {
    let matrices = stage.ops.iter().filter(|op| chosen(op)).flat_map(Op::matrices);
    matrices.map(|id| whole.matrix(id).weights()).sum()
}

/// The layer of each operation.
fn layers(stage: &Stage) -> Vec<Layer> {
    let mut layers = vec![Layer::Own(0); stage.ops.len()];
    let mut end = 0;
    for (index, ops) in stage.layers().into_iter().enumerate() {
        layers[ops.start..].fill(Layer::Own(index));
        end = ops.end;
    }
    for (index, op) in stage.ops.iter().enumerate().skip(end) {
        if let Op::Store(op) = op {
            // The projection just before, which made the keys, goes to the same device.
            layers[index - 1..].fill(Layer::Decoder(op.layer));
        }
    }
    layers
}

fn own_layers(layers: &[Layer]) -> usize {
    let own = |layer: &Layer| if let Layer::Own(index) = layer { index + 1 } else { 0 };
    layers.iter().map(own).max().unwrap_or(1)
}

/// Assigns a device to each of `count` layers of size `each`. Every device gets `least` layers, and
/// each further layer goes to the emptiest.
fn assign(
    count: usize,
    each: usize,
    least: usize,
    loads: &mut [usize],
    memories: &[usize],
) -> Vec<usize> {
    let devices = 0..loads.len();
    let mut assigned: Vec<_> = devices.clone().flat_map(|device| vec![device; least]).collect();
    loads.iter_mut().for_each(|load| *load += least * each);
    while assigned.len() < count {
        let fullness = |&device: &usize| (loads[device] + each) as f64 / memories[device] as f64;
        let emptiest = devices.clone().min_by(|a, b| fullness(a).total_cmp(&fullness(b)));
        let device = emptiest.unwrap_or(0);
        loads[device] += each;
        assigned.push(device);
    }
    assigned.sort_unstable();
    assigned
}

/// Cuts a stage into subgraphs, given the device of each operation.
fn subgraphs(stage: &Stage, devices: &[usize]) -> Vec<Subgraph> {
    let lives = stage.lives();
    let mut subgraphs: Vec<Subgraph> = Vec::new();
    for run in devices.chunk_by(usize::eq) {
        let start = subgraphs.last().map_or(0, |subgraph| subgraph.ops.end);
        let devices = run[0]..run[0] + 1;
        let first = subgraphs
            .iter()
            .filter(|subgraph| subgraph.devices == devices)
            .map(|subgraph| subgraph.ops.len())
            .sum();
        let crosses = |&value: &usize| lives[value].start < start && start < lives[value].end;
        let carried = (0..lives.len()).filter(crosses).map(Value).collect();
        subgraphs.push(Subgraph { ops: start..start + run.len(), devices, first, carried });
    }
    subgraphs
}

/// The part of a stage that one device runs. In each pool, its layer 0 is the model's of
/// `first_layers`.
fn part(whole: &Stage, subgraphs: &[Subgraph], device: usize, first_layers: [usize; 2]) -> Stage {
    let own = subgraphs.iter().filter(|subgraph| subgraph.devices.start == device);
    let mut ops: Vec<_> =
        own.flat_map(|subgraph| &whole.ops[subgraph.ops.clone()]).cloned().collect();
    for op in &mut ops {
        let (pool, layer) = match op {
            Op::Store(op) => (op.pool, &mut op.layer),
            Op::Attention(op) => (op.pool(), &mut op.layer),
            _ => continue,
        };
        // The encoder's self-attention borrows the first layer that each device has.
        *layer = layer.saturating_sub(first_layers[pool as usize]);
    }
    let mut widths = vec![0; whole.widths.len()];
    let carried = subgraphs.iter().flat_map(|subgraph| subgraph.carried.iter().copied());
    for value in ops.iter().flat_map(Op::values).chain(carried) {
        widths[value.0] = whole.width(value);
    }
    Stage { widths, ops, output: whole.output }
}
