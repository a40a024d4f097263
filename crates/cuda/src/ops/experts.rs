//! A mixture of experts. The device routes the rows, so every grid is sized for the worst routing, and
//! a CUDA graph can hold it.

use ir::{Epilogue, Fault};

use super::product::activation;
use super::{Pass, WARPS};
use crate::driver::Driver;
use crate::module::Module;
use crate::packing::GROUP_ROWS;
use crate::records::{self, Ptr, Staged};

/// All of a step's uses of one layer's experts.
#[derive(Clone, Copy)]
pub struct Routes {
    pub count: usize,
    pub experts: usize,
}

impl Routes {
    /// The most bands of so many rows that they are cut into.
    fn bands(self, rows: usize) -> usize {
        let used = self.count.min(self.experts);
        used + (self.count - used) / rows
    }

    /// The most places that they take.
    pub fn places(self) -> usize {
        self.bands(GROUP_ROWS) * GROUP_ROWS
    }
}

impl Pass<'_> {
    pub(super) fn experts(&self, driver: &mut dyn Driver, op: &ir::Experts) -> Result<(), Fault> {
        let ir::Experts {
            input,
            logits,
            chosen,
            renormalizes,
            up,
            up_bias,
            epilogue,
            down,
            down_bias,
            output,
        } = *op;
        let (device, workspace) = (self.device, self.device.workspace);
        let all = Routes { count: self.rows * chosen, experts: self.stage.width(logits) };
        // Both kernels give the same bits.
        let is_few = all.count <= GROUP_ROWS * all.experts;
        let (kernel, band_rows) =
            if is_few { ("routed_of_8", GROUP_ROWS) } else { ("routed_of_64", 64) };
        let routes = device.in_scratch(workspace.routes).take(all.count);
        let bands = device.in_scratch(workspace.bands).take(all.bands(band_rows));
        let routing = records::Routing {
            rows: self.table,
            logits: self.value(logits),
            routes,
            bands,
            count: self.rows as u32,
            experts: all.experts as u32,
            chosen: chosen as u32,
            renormalizes: renormalizes.into(),
            band_rows: band_rows as u32,
            most_bands: all.bands(band_rows) as u32,
        };
        let module = Module::Experts(device.packing(up).format);
        self.launch(driver, (module, "route"), [self.rows.div_ceil(WARPS), 1, 1], routing)?;
        let with_rows = |rows| Self { rows, ..*self };
        with_rows(1).launch_rows(driver, (module, "sort_routes"), all.count, routing)?;

        // The first product's results have been staged by the time that the second's replace them.
        let mut input = self.value(input);
        for (id, bias, epilogue, chosen) in
            [(up, up_bias, epilogue, chosen), (down, down_bias, Epilogue::None, 0)]
        {
            let (packing, (staging, matrix)) = (device.packing(id), device.matrix(id));
            let staged = with_rows(all.places()).in_workspace(id);
            let (order, width) = (device.orders(id), matrix.inputs);
            let gather =
                records::Gather { staged, input, order, routes, width, chosen: chosen as u32 };
            let threads = (width as usize).div_ceil(records::STAGE_HELD);
            with_rows(all.count).launch_rows(driver, (staging, "gather"), threads, gather)?;
            input = device
                .in_scratch(workspace.partials)
                .take(all.places() * self.program.matrix(id).width());
            let product = records::Product {
                matrix,
                staged,
                addend: Ptr::NULL,
                bias: device.vector(bias),
                output: input,
                next: Staged::default(),
                partials: Ptr::NULL,
                rows: all.places() as u32,
                activation: activation(epilogue),
                add: 0,
            };
            let tiles = if is_few { WARPS / packing.parts() } else { 2 * WARPS };
            let grid = [all.bands(band_rows), packing.tiles.div_ceil(tiles), 1];
            self.launch(
                driver,
                (Module::Experts(packing.format), kernel),
                grid,
                records::Routed { product, bands },
            )?;
        }
        let (to, add) = self.term(self.value(output), true);
        let (width, chosen) = (self.width(output), chosen as u32);
        let record =
            records::Combine { routes, results: input, output: to, width, chosen, add: add.into() };
        self.launch_columns(driver, (module, "combine"), output, record)
    }
}
