//! From an image's file to the patches of its pixels.

use std::io::{self, BufRead, Seek};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::resize::{Filter, resize};
use crate::{Refusal, Unsupported, undecodable, unsupported};

pub const FORMATS: &str = "JPEG, PNG, WebP, GIF, BMP or TIFF";
/// The most that decoding takes for a pixel: four channels of 16 bits, as a progressive JPEG's
/// coefficients are too, and then its colours.
pub const PIXEL_BYTES: usize = 12;
const MOST_SIDE: usize = 4096;
/// The keys of a processor's file that are read, or that change nothing.
pub const KEYS: &str = "size resample crop_size do_resize do_center_crop do_rescale rescale_factor \
    do_normalize image_mean image_std do_convert_rgb image_processor_type feature_extractor_type \
    processor_class data_format default_to_square device disable_grouping input_data_format \
    return_tensors _valid_processor_keys";

const CLIP_MEAN: [f32; 3] = [0.481_454_66, 0.457_827_5, 0.408_210_73];
const CLIP_DEVIATION: [f32; 3] = [0.268_629_54, 0.261_302_6, 0.275_777_1];

/// What one of transformers' image processors does. Each size is a height and a width.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageProcessor {
    resized: Resized,
    filter: Filter,
    /// The size in the end, after any crop about the centre.
    pub size: [usize; 2],
    factor: f64,
    mean: [f32; 3],
    deviation: [f32; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Resized {
    Exactly([usize; 2]),
    /// It keeps its shape.
    ShortestEdge(usize),
}

impl ImageProcessor {
    /// Reads a processor's file. Its defaults are those of its class, or else of the model's family.
    pub fn read(json: &Value, family: &str) -> Result<Self, Unsupported> {
        let class =
            json["image_processor_type"].as_str().or(json["feature_extractor_type"].as_str());
        let class = class.map(|name| name.trim_end_matches("Fast").trim_end_matches("Pil"));
        let class = class
            .map(|it| it.trim_end_matches("ImageProcessor").trim_end_matches("FeatureExtractor"));
        let (crops, filter) = match class.unwrap_or(family) {
            "ViT" | "vit" => (false, Filter::Bilinear),
            "Siglip" | "siglip" => (false, Filter::Bicubic),
            "CLIP" | "clip" | "Bit" | "dinov2" => (true, Filter::Bicubic),
            _ => {
                return Err(unsupported(
                    "image_processor_type",
                    "that of ViT, Bit, CLIP or Siglip",
                ));
            }
        };
        let flag = |key, usual| read(json, key, "true or false", usual, Value::as_bool);
        if !flag("do_resize", true)? {
            return Err(unsupported("do_resize", "true"));
        }
        let sizes =
            format!("a number, a `shortest_edge`, or a `height` and a `width`, up to {MOST_SIDE}");
        let of_number =
            |side| if crops { Resized::ShortestEdge(side) } else { Resized::Exactly([side; 2]) };
        let resized = read(json, "size", &sizes, of_number(224), |size| match side(size) {
            Some(side) => Some(of_number(side)),
            None if !size["longest_edge"].is_null() => None,
            None => side(&size["shortest_edge"])
                .map(Resized::ShortestEdge)
                .or(sides(size).map(Resized::Exactly)),
        })?;
        let crop = (crops && flag("do_center_crop", true)?)
            .then(|| read(json, "crop_size", &sizes, [224; 2], sides))
            .transpose()?;
        let size = match (resized, crop) {
            (Resized::Exactly(size), None) => size,
            (Resized::Exactly([height, width]), Some(crop))
                if crop[0] <= height && crop[1] <= width =>
            {
                crop
            }
            (Resized::ShortestEdge(edge), Some(crop)) if crop[0].max(crop[1]) <= edge => crop,
            _ => {
                return Err(unsupported(
                    "size",
                    "one that gives every image the same size, with no padding",
                ));
            }
        };
        let filters = [(1, Filter::Lanczos), (2, Filter::Bilinear), (3, Filter::Bicubic)];
        let filter = read(json, "resample", "1, 2 or 3", filter, |code| {
            Some(filters.iter().find(|filter| *code == filter.0)?.1)
        })?;
        let factor = read(json, "rescale_factor", "a number", 1.0 / 255.0, Value::as_f64)?;
        let colours = |key, of_clip| {
            read(
                json,
                key,
                "a number for each colour",
                if crops { of_clip } else { [0.5; 3] },
                |it| {
                    let each = |channel| Some(it.get(channel).unwrap_or(it).as_f64()? as f32);
                    Some([each(0)?, each(1)?, each(2)?])
                },
            )
        };
        let (mean, deviation) = match flag("do_normalize", true)? {
            true => (colours("image_mean", CLIP_MEAN)?, colours("image_std", CLIP_DEVIATION)?),
            false => ([0.0; 3], [1.0; 3]),
        };
        let factor = if flag("do_rescale", true)? { factor } else { 1.0 };
        Ok(Self { resized, filter, size, factor, mean, deviation })
    }

    /// The red, green and blue bytes of each pixel of the processed image. An image of more than
    /// `most` pixels is refused from its header.
    pub fn pixels(&self, file: impl BufRead + Seek, most: usize) -> Result<Vec<u8>, Refusal> {
        let image = decode(file, most)?;
        let from = [image.height() as usize, image.width() as usize];
        let to = match self.resized {
            Resized::Exactly(size) => size,
            Resized::ShortestEdge(edge) => from.map(|side| edge * side / from[0].min(from[1])),
        };
        let kept = [0, 1].map(|side| {
            let first = (to[side] - self.size[side]) / 2;
            first..first + self.size[side]
        });
        Ok(resize(&image, self.filter, to, kept))
    }

    /// Normalizes [`Self::pixels`], and lays them out by patch, colour, row and column, after
    /// `blank` patches of zeros.
    pub fn patches(&self, pixels: &[u8], [height, width]: [usize; 2], blank: usize) -> Vec<f32> {
        let tables: [[f32; 256]; 3] = std::array::from_fn(|colour| {
            let rescaled = |byte: usize| (byte as f64 * self.factor) as f32;
            std::array::from_fn(|byte| {
                (rescaled(byte) - self.mean[colour]) / self.deviation[colour]
            })
        });
        let (pixels, across) = (pixels.as_chunks::<3>().0, self.size[1]);
        let mut floats = vec![0.0; blank * 3 * height * width];
        floats.reserve_exact(3 * pixels.len());
        for band in pixels.chunks_exact(height * across) {
            for left in (0..across / width).map(|patch| patch * width) {
                for (colour, table) in tables.iter().enumerate() {
                    for row in band.chunks(across) {
                        floats.extend(
                            row[left..][..width].iter().map(|it| table[usize::from(it[colour])]),
                        );
                    }
                }
            }
        }
        floats
    }
}

/// Turns it upright and drops any alpha, as transformers' `load_image` does.
fn decode(mut file: impl BufRead + Seek, most: usize) -> Result<RgbImage, Refusal> {
    let is_jpeg =
        image::guess_format(file.fill_buf().map_err(undecodable)?).ok() == Some(ImageFormat::Jpeg);
    let is_cut_short = is_jpeg && find_end_of_jpeg(&mut file).is_err();
    file.rewind().map_err(undecodable)?;
    let mut reader = ImageReader::new(file).with_guessed_format().map_err(undecodable)?;
    let is_known = reader.format().is_some_and(|format| format.reading_enabled());
    reader.no_limits();
    let refusal = |error: ImageError| if is_known { undecodable(error) } else { Refusal::Unknown };
    let mut decoder = reader.into_decoder().map_err(refusal)?;
    let (width, height) = decoder.dimensions();
    match width as usize * height as usize {
        0 => return Err(undecodable("it has no pixels")),
        pixels if pixels > most => {
            return Err(Refusal::TooLarge([height as usize, width as usize]));
        }
        _ if is_cut_short => return Err(undecodable("it is cut short")),
        _ => {}
    }
    let orientation = orientation(&mut decoder);
    let mut image =
        DynamicImage::from(into_bytes(DynamicImage::from_decoder(decoder).map_err(refusal)?));
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// EXIF's, or where that has none, XMP's.
fn orientation(decoder: &mut impl ImageDecoder) -> Orientation {
    let exif = decoder.exif_metadata().ok().flatten();
    let stated = exif.and_then(|exif| Orientation::from_exif_chunk(&exif)).or_else(|| {
        let xmp = decoder.xmp_metadata().ok()??;
        let (_, value) = std::str::from_utf8(&xmp).ok()?.split_once("tiff:Orientation")?;
        Orientation::from_exif(value.trim_start_matches(['=', '"', '>']).get(..1)?.parse().ok()?)
    });
    stated.or_else(|| decoder.orientation().ok()).unwrap_or(Orientation::NoTransforms)
}

/// Of 16 bits Pillow takes the first 8, where the library would round.
fn into_bytes(image: DynamicImage) -> RgbImage {
    let (width, height, channels) =
        (image.width(), image.height(), usize::from(image.color().channel_count()));
    let Some(words) = image.as_flat_samples_u16() else { return image.into_rgb8() };
    let colours = if channels < 3 { [0; 3] } else { [0, 1, 2] };
    let mut bytes = Vec::with_capacity(words.samples.len() / channels * 3);
    bytes.extend(
        words.samples.chunks(channels).flat_map(|pixel| colours.map(|at| (pixel[at] >> 8) as u8)),
    );
    RgbImage::from_raw(width, height, bytes).expect("it has every pixel")
}

/// The decoder paints what a JPEG lacks grey, where Pillow refuses it.
fn find_end_of_jpeg(file: &mut (impl BufRead + Seek)) -> io::Result<()> {
    let mut bytes = [0; 2];
    file.skip_until(0xff)?;
    loop {
        file.read_exact(&mut bytes[..1])?;
        match bytes[0] {
            0xd9 => return Ok(()),
            0xff => continue,
            // These have no length. Any other marker's contents, such as a thumbnail, may hold an end too.
            0x00 | 0x01 | 0xd0..=0xd8 => {}
            _ => {
                file.read_exact(&mut bytes)?;
                file.seek_relative(u16::from_be_bytes(bytes).saturating_sub(2).into())?;
            }
        }
        file.skip_until(0xff)?;
    }
}

fn read<T>(
    json: &Value,
    key: &'static str,
    expected: &str,
    usual: T,
    parse: impl FnOnce(&Value) -> Option<T>,
) -> Result<T, Unsupported> {
    if json[key].is_null() {
        Ok(usual)
    } else {
        parse(&json[key]).ok_or_else(|| unsupported(key, expected))
    }
}

fn side(value: &Value) -> Option<usize> {
    usize::try_from(value.as_u64()?).ok().filter(|side| (1..=MOST_SIDE).contains(side))
}

fn sides(value: &Value) -> Option<[usize; 2]> {
    let one = |key, index| side(value.get(key).or(value.get(index)).unwrap_or(value));
    Some([one("height", 0)?, one("width", 1)?])
}
