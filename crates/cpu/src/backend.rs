//! Loads a program into one allocation, and takes a step through its stages.

use std::io;

use bytemuck::{cast_slice, cast_slice_mut};
use ir::{
    AdapterSource, Backend, Capacity, Fault, Layout, Picked, Precision, Program, ReadError, Slot,
    Step, TensorSource, Value,
};
use memmap2::MmapMut;

use crate::cache::CacheShape;
use crate::handover::handed_over;
use crate::isa::Isa;
use crate::linear::format::Geometry;
use crate::linear::pack::pack;
use crate::lora::{Groups, SlotShape};
use crate::machine::{Machine, Pass};
use crate::pick::{PickResult, pick_rows};
use crate::pool::Pool;
use crate::sizes::padded;
use crate::tail::Tail;

/// What a [`Cpu`] is built from. `layout` must come from the [`crate::CpuSizes`] of the same
/// precision and threads.
pub struct Setup {
    pub program: Program,
    pub capacity: Capacity,
    pub layout: Layout,
    pub precision: Precision,
    pub threads: usize,
    pub isa: Isa,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("the system refused the {bytes} bytes of the plan ({cause}); lower --memory")]
    Memory { bytes: usize, cause: io::Error },
    #[error("the system refused to start {threads} threads ({cause}); lower --threads")]
    Threads { threads: usize, cause: io::Error },
    #[error(transparent)]
    Read(#[from] ReadError),
}

pub struct Cpu {
    setup: Setup,
    machine: Machine,
    second_tower: Option<usize>,
    /// Of the decoder's first tower, and of its second.
    tails: [Tail; 2],
    /// Of the encoder, the decoder and the head.
    handovers: [Vec<bool>; 3],
    /// The shape of a slot of each matrix. Empty if the program has no slots.
    slots: Vec<SlotShape>,
    groups: Groups,
    outcomes: Vec<PickResult>,
}

impl Cpu {
    /// Allocates the layout and loads the weights. When this returns, every byte of the layout is
    /// resident.
    pub fn load(setup: Setup, source: &dyn TensorSource) -> Result<Self, LoadError> {
        let Setup { program, capacity, layout, precision, threads, isa } = &setup;
        let memory = MmapMut::map_anon(layout.bytes)
            .map_err(|cause| LoadError::Memory { bytes: layout.bytes, cause })?;
        // Only advice: without huge pages everything works, a little slower.
        #[cfg(target_os = "linux")]
        drop(memory.advise(memmap2::Advice::HugePage));
        let geometry = |matrix| Geometry::new(*precision, *isa, matrix);
        let mut machine = Machine {
            memory,
            pool: Pool::new(*threads)
                .map_err(|cause| LoadError::Threads { threads: *threads, cause })?,
            isa: *isa,
            scratch: layout.scratch,
            matrices: program.matrices.iter().map(geometry).collect(),
            float: precision.float,
            cache: ir::Pool::ALL
                .map(|pool| CacheShape::new(program, *precision, pool, capacity.pages_of(pool))),
        };
        machine.touch();
        for (vector, &region) in program.vectors.iter().zip(&layout.vectors) {
            let (_, [bytes]) = machine.borrow([region]);
            vector.read(source, &mut cast_slice_mut(bytes)[..vector.elements()])?;
        }
        for (index, matrix) in program.matrices.iter().enumerate() {
            let geometry = machine.matrices[index];
            let (mut workers, [packed]) = machine.borrow([layout.matrices[index]]);
            pack(&mut workers, matrix, geometry, source, packed)?;
        }
        let outcomes = vec![PickResult::new(); capacity.decoder_rows];
        let second_tower = program.decoder.second_tower();
        let tails = [false, true].map(|is_second_tower| {
            let step = Step { is_second_tower, ..Step::default() };
            Tail::of(&program.decoder, step.decoder_ops(second_tower, program.decoder.ops.len()))
        });
        let handovers = [program.encoder.as_ref(), Some(&program.decoder), Some(&program.head)]
            .map(|stage| stage.map_or_else(Vec::new, |it| handed_over(it, &machine.matrices)));
        let mut slots = Vec::new();
        for (id, lora) in program.loras() {
            slots.resize_with(program.matrices.len(), SlotShape::default);
            slots[id.0] = SlotShape::new(program.matrix(id), lora.rank, precision.float);
        }
        let groups = Groups::with_capacity(capacity.decoder_rows.max(capacity.encoder_rows));
        Ok(Self { setup, machine, second_tower, tails, handovers, slots, groups, outcomes })
    }

    /// Trades threads with a model that has as many. Two that take turns can then work with the same
    /// ones, where otherwise the idle ones would spin on the cores of the others.
    pub fn swap_threads(&mut self, other: &mut Self) {
        assert_eq!(self.setup.threads, other.setup.threads);
        std::mem::swap(&mut self.machine.pool, &mut other.machine.pool);
    }

    /// Replaces the adapter in a slot.
    pub fn adapt(&mut self, slot: Slot, source: &dyn AdapterSource) -> Result<(), ReadError> {
        let Setup { program, layout, precision, .. } = &self.setup;
        for (id, _) in program.loras() {
            let matrix = program.matrix(id);
            let shape = &self.slots[id.0];
            let (_, [slots]) = self.machine.borrow([layout.slots[id.0]]);
            let bytes = &mut slots[usize::from(slot.0) * shape.bytes..][..shape.bytes];
            for section in 0..matrix.sections.len() {
                shape.pack(
                    precision.float,
                    bytes,
                    section,
                    matrix.low_rank(section, source)?.as_ref(),
                );
            }
        }
        Ok(())
    }

    /// As [`Backend::run`], but shows each pick's logits to `observe`, with its index.
    pub fn run_observed(&mut self, step: &Step, mut observe: impl FnMut(usize, &[f32])) {
        let Self {
            setup: Setup { program, capacity, layout, .. },
            machine,
            second_tower,
            tails,
            handovers: [of_encoder, of_decoder, of_head],
            slots,
            groups,
            outcomes,
        } = self;
        for pool in ir::Pool::ALL {
            let (shape, copies) = (machine.cache[pool as usize], step.paging(pool).1);
            if !copies.is_empty() && shape.page_bytes() > 0 {
                let (mut workers, [cache]) = machine.borrow([layout.cache[pool as usize]]);
                shape.copy_pages(&mut workers, cache, copies);
            }
        }
        let pass = |stage, values, handed_over, batch, rows| Pass {
            stage,
            values,
            handed_over,
            rows,
            batch,
            step,
            slots,
        };
        // Each pass groups its own rows: after the tail's start they are the picks, renumbered.
        let mut run = |machine: &mut Machine, pass: Pass, ops, origin: &dyn Fn(usize) -> usize| {
            if !slots.is_empty() {
                groups.regroup((0..pass.rows).map(|row| pass.batch.slot(origin(row))));
            }
            machine.run(layout, pass, groups, ops);
        };
        if let Some(stage) = &program.encoder {
            let values =
                if step.encoder_interrupts { &layout.interruption } else { &layout.encoder };
            let encoder = pass(stage, values, of_encoder, &step.encoder, step.encoder.rows());
            run(machine, encoder, step.encoder_ops.clone(), &|row| row);
        }
        let decoder =
            pass(&program.decoder, &layout.decoder, of_decoder, &step.decoder, step.decoder.rows());
        let ops = step.decoder_ops(*second_tower, program.decoder.ops.len());
        let tail = &tails[usize::from(step.is_second_tower)];
        run(machine, decoder, ops.start..tail.start, &|row| row);
        for &value in &tail.inputs {
            let (_, [bytes]) = machine.borrow([decoder.region(value)]);
            decoder.rows(value, bytes).keep(step.picks.iter().map(|pick| pick.row));
        }
        let decoder = Pass { rows: step.picks.len(), ..decoder };
        run(machine, decoder, tail.start..ops.end, &|row| step.picks[row].row);
        let slices = step.picks.chunks(capacity.logit_rows);
        for (first, picks) in (0..).step_by(capacity.logit_rows).zip(slices) {
            let head = pass(&program.head, &layout.head, of_head, &step.decoder, picks.len());
            let (_, [from, to]) =
                machine.borrow([decoder.region(decoder.stage.output), head.region(Value(0))]);
            let (from, to) = (decoder.rows(decoder.stage.output, from), head.rows(Value(0), to));
            to.values.copy_from_slice(from.rows(first..first + picks.len()));
            run(machine, head, 0..head.stage.ops.len(), &|row| picks[row].row);
            let (mut workers, [logits]) = machine.borrow([head.region(head.stage.output)]);
            let logits = head.rows(head.stage.output, logits);
            (0..picks.len()).for_each(|row| observe(first + row, &logits.row(row)[..logits.width]));
            if capacity.head_width.is_none() {
                pick_rows(&mut workers, step, picks, logits, &mut outcomes[first..]);
            }
        }
    }
}

impl Backend for Cpu {
    fn run(&mut self, step: &Step) -> Result<(), Fault> {
        self.run_observed(step, |_, _| ());
        Ok(())
    }

    fn picked(&self, index: usize) -> Picked<'_> {
        let Setup { program, capacity, layout, .. } = &self.setup;
        let Some(width) = capacity.head_width else { return self.outcomes[index].as_picked() };
        let region = layout.head[program.head.output.0];
        let rows: &[f32] = cast_slice(&self.machine.memory[region.offset..region.end()]);
        Picked { head_output: &rows[index * padded(width)..][..width], ..Picked::default() }
    }
}
