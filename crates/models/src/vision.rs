//! What the transformers for images have in common: their sizes, and rows that are patches.

use ir::{Epilogue, Formula, Index, Piece, Tensor, Value};

use crate::builder::Builder;
use crate::config::{Config, most};
use crate::module::Module;
use crate::{Error, Media};

const CHANNELS: usize = 3;
const MOST_PIXELS: usize = 4096;
const MOST_PATCH_PIXELS: usize = 128;

/// Each size is a height and a width.
#[derive(Clone, Copy)]
pub struct Patches {
    pub size: [usize; 2],
    pub patch: [usize; 2],
    pub has_class: bool,
}

impl Patches {
    pub fn read(config: &Config, usual_patch: usize, has_class: bool) -> Result<Self, Error> {
        config.require("num_channels", CHANNELS)?;
        let size = config.pair("image_size", 224, MOST_PIXELS)?;
        let patch = config.pair("patch_size", usual_patch, MOST_PATCH_PIXELS)?;
        Self { size, patch, has_class }.checked(config)
    }

    pub fn checked(self, config: &Config) -> Result<Self, Error> {
        if (1..=most::MEDIA_ROWS).contains(&self.grid().iter().product()) {
            return Ok(self);
        }
        let [height, width] = self.size;
        let most = most::MEDIA_ROWS;
        Err(config.refuse(
            "patch_size",
            format!("such that {height} by {width} pixels make 1 to {most} patches"),
        ))
    }

    pub fn grid(self) -> [usize; 2] {
        [0, 1].map(|side| self.size[side] / self.patch[side])
    }

    pub fn media(self) -> Media {
        Media::Image { size: self.size, patch: self.patch, has_class: self.has_class }
    }

    pub fn rows(self) -> usize {
        self.media().rows()
    }

    /// Starts the residual stream from the pixels. The class token's row has none, so its product is
    /// zero, and it gets `class` where a patch gets the convolution's bias.
    pub fn embed(
        self,
        net: &mut Builder,
        convolution: &Module,
        class: Option<Tensor>,
        positions: Piece,
    ) -> Value {
        let [height, across] = self.patch;
        let width = positions.inputs.len();
        let pixels = net.input(CHANNELS * height * across);
        let weight = convolution.tensor("weight", &[width, CHANNELS, height, across]);
        let weights = Piece::derived(weight.clone(), [width, net.width(pixels)], Formula::Reshaped);
        let x = net.product(pixels, vec![weights], None, Epilogue::None, None);
        net.keep_last_unquantized();

        let entry = |tensor| Piece::derived(tensor, [1, width], Formula::Reshaped);
        let bias = match convolution.is_biased() {
            true => entry(convolution.tensor("bias", &[width])),
            false => Piece::derived(weight, [1, width], Formula::Zeros),
        };
        net.look_up(vec![class.map_or(bias.clone(), entry), bias], Index::Segment, Some(x));
        net.look_up(vec![positions], Index::Position { offset: 0 }, Some(x))
    }
}
