//! Rotating queries and keys, storing them in the KV cache, and attending to it.

use ir::{Bias, Fault, Memory, Pairs, Pool, Rotate};

use super::{Part, Pass, STRIDING_BLOCKS, WARPS};
use crate::device::Device;
use crate::driver::Driver;
use crate::module::Module;
use crate::packing::{Cached, padded_head};
use crate::records::{self, Paging, Ptr};
use crate::sizes::LIST_BOUNDS;

impl Pass<'_> {
    fn paging(
        &self,
        heads: ir::Heads,
        memory: Memory,
        pool: Pool,
        layer: usize,
    ) -> (Module, Paging) {
        let device = self.device;
        let paging = Paging {
            rows: self.table,
            pages: device.in_scratch(device.tables.pages[pool as usize]),
            layer: device.at(device.layout.cache[pool as usize]).skip(layer * device.layer_bytes),
            page_bytes: device.page_bytes[pool as usize] as u64,
            is_source: (memory == Memory::Source).into(),
        };
        (Module::Attention(Cached::of(device.sizes.precision), padded_head(heads)), paging)
    }

    /// Rotates by storing no heads.
    pub(super) fn rotate(&self, driver: &mut dyn Driver, op: &Rotate) -> Result<(), Fault> {
        let heads = ir::Heads { query: 0, key_value: 0, size: op.size };
        let none = ir::Store {
            input: op.value,
            column: 0,
            heads,
            memory: Memory::Own,
            pool: Pool::Main,
            layer: 0,
        };
        self.store(driver, &none, Some(op))
    }

    pub(super) fn store(
        &self,
        driver: &mut dyn Driver,
        op: &ir::Store,
        first: Option<&Rotate>,
    ) -> Result<(), Fault> {
        let ir::Store { input, column, heads, memory, pool, layer } = *op;
        let (module, paging) = self.paging(heads, memory, pool, layer);
        let mut record = records::Store {
            paging,
            value: self.value(input),
            angles: Ptr::NULL,
            width: self.width(input),
            size: heads.size as u32,
            rotated: 0,
            pairs: 0,
            turns_neighbours: 0,
            column: column as u32,
            heads: heads.key_value as u32,
        };
        if let Some(&Rotate { heads, pairs, angles, value: _, size: _ }) = first {
            record.angles = self.value(angles);
            record.rotated = heads as u32;
            record.pairs = self.width(angles) / 2;
            record.turns_neighbours = (pairs == Pairs::Neighbours).into();
        }
        let blocks = (record.rotated.max(record.heads) as usize).div_ceil(WARPS);
        self.launch(driver, (module, "store"), [self.rows, blocks, 1], record)
    }

    pub(super) fn attend(&self, driver: &mut dyn Driver, op: &ir::Attention) -> Result<(), Fault> {
        let ir::Attention {
            query,
            heads,
            memory,
            layer,
            scale,
            softcap,
            bias,
            window,
            sinks,
            output,
        } = *op;
        let Device { tables, workspace, tiling, .. } = self.device;
        let (module, paging) = self.paging(heads, memory, op.pool(), layer);
        let (relative, reach, slopes) = match bias {
            Bias::None => (None, 0, None),
            Bias::Relative { table, reach } | Bias::Disentangled { table, reach } => {
                (Some(table), reach, None)
            }
            Bias::Alibi { slopes } | Bias::RoundedAlibi { slopes } => (None, 0, Some(slopes)),
        };
        let list = match (self.part, memory) {
            (Part::Decoder, Memory::Own) => 1,
            (Part::Decoder, Memory::Source) => 2,
            _ => 0,
        };
        let table = self.device.in_scratch::<u32>(tables.tiles);
        let (output, next) = self.output(output);
        let record = records::Attend {
            paging,
            list: table.skip(list).take(2),
            tiles: table.skip(LIST_BOUNDS).cast(),
            queries: self.value(query),
            relative: self.device.vector(relative),
            slopes: self.device.vector(slopes),
            sinks: self.device.vector(sinks),
            partials: self.device.in_scratch(workspace.partials),
            output,
            next,
            width: self.width(query),
            heads: heads.query as u32,
            size: heads.size as u32,
            group: heads.group() as u32,
            reach: reach as u32,
            window: window.unwrap_or(usize::MAX).min(1 << 30) as u32,
            rounds_slopes: matches!(bias, Bias::RoundedAlibi { .. }).into(),
            scale,
            softcap: softcap.unwrap_or(0.0),
        };
        if let Bias::Disentangled { .. } = bias {
            let grid = [self.rows, heads.query.div_ceil(WARPS), 1];
            return self.launch(driver, (module, "attend_disentangled"), grid, record);
        }
        // The grid may depend only on the rows. It has a block for each task of one long prompt, and
        // for each that shorter sequences could have, up to enough for any GPU.
        let per_tile = heads.key_value * heads.group().div_ceil(records::TILE_QUERIES);
        let of_prompt = per_tile * self.rows.div_ceil(tiling.rows);
        let blocks = of_prompt.max(STRIDING_BLOCKS.min(per_tile * self.rows * tiling.chunks));
        self.launch(driver, (module, "attend"), [blocks, 1, 1], record)?;
        if tiling.slots == 0 {
            return Ok(());
        }
        let grid = [self.rows, heads.query.div_ceil(WARPS), 1];
        self.launch(driver, (module, "merge_chunks"), grid, record)
    }
}

/// Whether the keys are the last of the rotated heads, so that one warp can rotate and store each.
pub(super) fn ends_with_keys(rotate: &Rotate, store: &ir::Store) -> bool {
    (rotate.value, rotate.size) == (store.input, store.heads.size)
        && rotate.heads * rotate.size == store.column + store.heads.key_value * rotate.size
}
