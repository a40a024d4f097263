//! The operations that are one launch, on rows of float32.

use ir::{Extent, Fault, Index, NormKind, Region};

use super::{Part, Pass};
use crate::driver::Driver;
use crate::module::Module;
use crate::records;

impl Pass<'_> {
    pub(super) fn embed(&self, driver: &mut dyn Driver, op: &ir::Embed) -> Result<(), Fault> {
        let ir::Embed { table, index, scale, add, output } = *op;
        let (module, table) = self.device.matrix(table);
        let (index, position_offset) = match index {
            Index::Token => (records::BY_TOKEN, 0),
            Index::Position { offset } => (records::BY_POSITION, offset as u32),
            Index::Unpadded { pad } => (records::BY_UNPADDED_POSITION, pad),
            Index::PaddedPosition { pad } => (records::BY_PADDED_POSITION, pad),
            Index::Segment => (records::BY_SEGMENT, 0),
        };
        let output = self.value(output);
        let record = records::Embed {
            table,
            rows: self.table,
            output,
            index,
            position_offset,
            scale,
            add: add.into(),
        };
        self.launch(driver, (module, "embed"), [self.rows, 1, 1], record)
    }

    pub(super) fn take_floats(&self, driver: &mut dyn Driver, op: &ir::Input) -> Result<(), Fault> {
        let ir::Input { output } = *op;
        let floats = self.device.tables.floats[usize::from(self.part == Part::Decoder)];
        let record = records::Input {
            rows: self.table,
            floats: self.device.in_scratch(floats),
            output: self.value(output),
            width: self.width(output),
        };
        self.launch_columns(driver, (Module::Rows, "take_floats"), output, record)
    }

    pub(super) fn unfold(&self, driver: &mut dyn Driver, op: &ir::Unfold) -> Result<(), Fault> {
        let ir::Unfold { input, before, add, output } = *op;
        let record = records::Unfold {
            rows: self.table,
            input: self.value(input),
            output: self.value(output),
            input_width: self.width(input),
            width: self.width(output),
            before: before as u32,
            add: add.into(),
        };
        self.launch_columns(driver, (Module::Rows, "unfold"), output, record)
    }

    pub(super) fn mean(&self, driver: &mut dyn Driver, op: &ir::Mean) -> Result<(), Fault> {
        let ir::Mean { input, skipped, output } = *op;
        let record = records::Mean {
            rows: self.table,
            input: self.value(input),
            output: self.value(output),
            width: self.width(output),
            skipped: skipped as u32,
        };
        self.launch_columns(driver, (Module::Rows, "mean_of_rows"), output, record)
    }

    pub(super) fn angles(&self, driver: &mut dyn Driver, op: &ir::Angles) -> Result<(), Fault> {
        let ir::Angles { frequencies, extension, gain, output } = *op;
        let record = records::Angles {
            rows: self.table,
            frequencies: self.device.vector(frequencies),
            extended: self.device.vector(extension.map(|it| it.frequencies)),
            output: self.value(output),
            count: self.width(output) / 2,
            gain,
        };
        self.launch(driver, (Module::Rows, "angles"), [self.rows, 1, 1], record)
    }

    pub(super) fn norm_heads(
        &self,
        driver: &mut dyn Driver,
        op: &ir::NormHeads,
    ) -> Result<(), Fault> {
        let ir::NormHeads { kind, value, extent, scales, epsilon, heads: _ } = *op;
        let [(queries, query_size), (keys, key_size)] =
            op.runs().map(|(count, size)| (count as u32, size as u32));
        let record = records::NormHeads {
            value: self.value(value),
            scales: self.device.vector(scales),
            width: self.width(value),
            queries,
            query_size,
            keys,
            key_size,
            shares_scales: (extent == Extent::Shared).into(),
            centered: (kind == NormKind::Layer).into(),
            epsilon,
        };
        self.launch(driver, (Module::Rows, "norm_heads"), [self.rows, 1, 1], record)
    }

    pub(super) fn multiply(&self, driver: &mut dyn Driver, op: &ir::Multiply) -> Result<(), Fault> {
        let ir::Multiply { by, value } = *op;
        let record = records::Multiply {
            by: self.value(by),
            value: self.value(value),
            width: self.width(value),
            has_one_factor: (self.width(by) == 1).into(),
        };
        self.launch_columns(driver, (Module::Rows, "multiply_rows"), value, record)
    }

    pub(super) fn convolve(
        &self,
        driver: &mut dyn Driver,
        op: &ir::Convolve,
        states: Region,
    ) -> Result<(), Fault> {
        let ir::Convolve { input, weights, taps, output } = *op;
        let record = records::Convolve {
            rows: self.table,
            states: self.device.at(states),
            input: self.value(input),
            weights: self.device.vector(weights),
            output: self.value(output),
            width: self.width(input),
            taps: taps as u32,
        };
        self.launch_columns(driver, (Module::Recurrent, "convolve"), input, record)
    }

    pub(super) fn delta_rule(
        &self,
        driver: &mut dyn Driver,
        op: &ir::DeltaRule,
        states: Region,
    ) -> Result<(), Fault> {
        let ir::DeltaRule { input, gates, rates, shifts, heads, output } = *op;
        let record = records::DeltaRule {
            rows: self.table,
            states: self.device.at(states),
            input: self.value(input),
            gates: self.value(gates),
            rates: self.device.vector(rates),
            shifts: self.device.vector(shifts),
            output: self.value(output),
            keys: heads.keys as u32,
            key_size: heads.key_size as u32,
            values: heads.values as u32,
            value_size: heads.value_size as u32,
            epsilon: ir::DeltaRule::EPSILON,
            scale: (heads.key_size as f32).sqrt().recip(),
        };
        let grid = [self.rows, heads.values, heads.value_size.div_ceil(records::DELTA_COLUMNS)];
        self.launch(driver, (Module::Recurrent, "delta_rule"), grid, record)
    }
}
