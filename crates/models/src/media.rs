//! What a model takes besides text, and how that becomes the floats of its rows.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Media {
    /// A row for each patch, from the top left, with its red, green and blue pixels. Sizes are a
    /// height and a width.
    Image {
        size: [usize; 2],
        patch: [usize; 2],
        /// Whether a row with no pixels comes first. It is the first segment, and the patches the
        /// second.
        has_class: bool,
    },
    /// A row for every two frames of a log-mel spectrogram.
    Audio { bins: usize, rows: usize },
}

impl Media {
    /// The rows of one input, which are always as many.
    pub fn rows(self) -> usize {
        match self {
            Self::Image { size, patch, has_class } => {
                usize::from(has_class) + (size[0] / patch[0]) * (size[1] / patch[1])
            }
            Self::Audio { rows, .. } => rows,
        }
    }
}
