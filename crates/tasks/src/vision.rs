//! What the files of a model for images say about its inputs, and the few weights that come after it.

use engine::{Media, Model, Purpose, Tensors};
use media::image::{ImageProcessor, KEYS};
use store::Repository;

use crate::error::StartError;
use crate::files::read_processor;
use crate::sentence_transformers::Layer;

pub struct Vision {
    pub processor: ImageProcessor,
    pub patch: [usize; 2],
    /// Whether a row with no pixels comes before the patches.
    pub has_class: bool,
    pub rows: usize,
    /// What makes `pooler_output` of the first row, or why there is none.
    pub pooler: Result<Option<Layer>, &'static str>,
    pub contrast: Option<Contrast>,
}

/// How CLIP and SigLIP compare a text with an image.
pub struct Contrast {
    /// These turn a cosine into a logit.
    pub scale: f32,
    pub bias: f32,
    /// The most tokens of a text.
    pub length: usize,
    pub text_row: TextRow,
}

/// The row that stands for a whole text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TextRow {
    /// CLIP's: the first with this token.
    FirstOf(u32),
    /// The first CLIP's configurations name the wrong end token, so the largest id stands in for it.
    Largest,
    /// SigLIP's: the last, once the text is padded to its full length.
    Padded,
}

impl Vision {
    pub fn read(repository: &Repository, model: &Model) -> Result<Option<Self>, StartError> {
        let Some(media @ Media::Image { patch, has_class, .. }) = model.media else {
            return Ok(None);
        };
        let processor = processor(repository, model)?;
        let tensors = Tensors::open(&repository.checkpoint()?, model)?;
        let is_contrastive = model.purpose == Purpose::Contrastive;
        let pools = (model.family, model.purpose) == ("vit", Purpose::ImageFeatures);
        Ok(Some(Self {
            processor,
            patch,
            has_class,
            rows: media.rows(),
            pooler: if pools { pooler(repository, model, &tensors)?.map(Some) } else { Ok(None) },
            contrast: is_contrastive.then(|| contrast(repository, model, &tensors)).transpose()?,
        }))
    }
}

pub fn processor(repository: &Repository, model: &Model) -> Result<ImageProcessor, StartError> {
    let read = |json: &_| ImageProcessor::read(json, model.family);
    let processor = read_processor(repository, "image_processor", KEYS, read)?;
    match model.media {
        // DINOv2 is planned for whatever size its processor gives.
        Some(Media::Image { size, .. }) if size != processor.size && model.family != "dinov2" => {
            let ([height, width], [rows, columns]) = (processor.size, size);
            Err(StartError::Model(format!(
                "preprocessor_config.json makes images of {width} by {height} pixels, but config.json \
                 takes {columns} by {rows}; save the processor that the model was trained with"
            )))
        }
        _ => Ok(processor),
    }
}

fn pooler(
    repository: &Repository,
    model: &Model,
    tensors: &Tensors,
) -> Result<Result<Layer, &'static str>, StartError> {
    let (config, width) = (repository.config(), model.program.outputs());
    let is_usual = |key, usual: serde_json::Value| config[key].is_null() || config[key] == usual;
    if !is_usual("pooler_act", "tanh".into()) || !is_usual("pooler_output_size", width.into()) {
        return Ok(Err("its `pooler_act` or `pooler_output_size` is not supported"));
    }
    let read = |name, shape: &[usize]| {
        tensors.read_whole(&["", "vit."].map(|base| format!("{base}pooler.dense.{name}")), shape)
    };
    let layer = read("weight", &[width, width])?.zip(read("bias", &[width])?);
    Ok(layer
        .map(|(weights, bias)| Layer::tanh(weights, bias))
        .ok_or("it was saved without its pooler"))
}

fn contrast(
    repository: &Repository,
    model: &Model,
    tensors: &Tensors,
) -> Result<Contrast, StartError> {
    let is_clip = model.family == "clip";
    let number =
        |name: &str| match tensors.read_whole(&[name.into()], if is_clip { &[] } else { &[1] })? {
            Some(elements) => Ok(elements[0]),
            None => Err(StartError::Model(format!("{} has no tensor {name}", repository.name()))),
        };
    let config = repository.config();
    let of_texts = Some(&config["text_config_dict"])
        .filter(|it| it.is_object())
        .unwrap_or(&config["text_config"]);
    let text_row = match of_texts["eos_token_id"].as_u64().unwrap_or(49_407) {
        _ if !is_clip => TextRow::Padded,
        2 => TextRow::Largest,
        end => TextRow::FirstOf(end as u32),
    };
    Ok(Contrast {
        scale: number("logit_scale")?.exp(),
        bias: if is_clip { 0.0 } else { number("logit_bias")? },
        length: model.positions.unwrap_or(usize::MAX),
        text_row,
    })
}
