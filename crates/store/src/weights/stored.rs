//! Where a tensor lies in its file, whatever the format, and how to read a slice of it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::element::Element;

#[derive(Debug)]
pub struct Stored {
    pub name: String,
    /// The tensor's float type, or the name of its dtype if that is not a float.
    pub element: Result<Element, String>,
    /// The offset of the tensor's first element in the file, in bytes.
    pub position: u64,
    pub shape: Vec<usize>,
    /// The strides, in elements. `None` when the tensor is row-major with no gaps.
    pub strides: Option<Vec<usize>>,
}

impl Stored {
    pub fn dtype(&self) -> &str {
        self.element.as_ref().map_or_else(String::as_str, |element| element.name())
    }

    /// Zero for a dtype that no quantized layer has.
    pub fn bytes(&self) -> usize {
        let each = match (&self.element, self.dtype()) {
            (Ok(element), _) => element.bytes(),
            (_, "I8" | "U8") => 1,
            (_, "I32") => 4,
            _ => 0,
        };
        each * self.shape.iter().product::<usize>()
    }

    pub fn read_bytes(&self, file: &File, start: usize, out: &mut [u8]) -> io::Result<()> {
        if self.strides.is_some() {
            return Err(io::Error::other("it is not contiguous; save the model as safetensors"));
        }
        let (total, count) = (self.bytes(), out.len());
        if start > total || count > total - start {
            return Err(io::Error::other(format!(
                "it has {total} bytes, not {count} from {start} on"
            )));
        }
        file.read_exact_at(out, self.position + start as u64)
    }

    pub fn read(&self, file: &File, start: usize, out: &mut [f32]) -> io::Result<()> {
        let element = self.element.clone().map_err(io::Error::other)?;
        let count = out.len();
        let total = self.shape.iter().product::<usize>();
        if start > total || count > total - start {
            let problem = format!("it has {total} elements, not {count} from {start} on");
            return Err(io::Error::other(problem));
        }
        let storage = Storage { file, position: self.position, element };
        match &self.strides {
            None => storage.read(start, out),
            Some(strides) => storage.gather(&self.shape, strides, start, out),
        }
    }
}

/// Consecutive elements in a file.
struct Storage<'a> {
    file: &'a File,
    position: u64,
    element: Element,
}

impl Storage<'_> {
    fn read(&self, start: usize, out: &mut [f32]) -> io::Result<()> {
        let position = self.position + (start * self.element.bytes()) as u64;
        match (self.element, out.len()) {
            (Element::F32, _) => self.file.read_exact_at(bytemuck::cast_slice_mut(out), position),
            // Clearing a large buffer would cost more than a short read.
            (_, ..=256) => self.convert(position, out, &mut [0; 128]),
            _ => self.convert(position, out, &mut [0; 8192]),
        }
    }

    fn convert(&self, mut position: u64, out: &mut [f32], buffer: &mut [u64]) -> io::Result<()> {
        let buffer = bytemuck::cast_slice_mut::<u64, u8>(buffer);
        for out in out.chunks_mut(buffer.len() / self.element.bytes()) {
            let stored = &mut buffer[..out.len() * self.element.bytes()];
            self.file.read_exact_at(stored, position)?;
            self.element.convert(stored, out);
            position += stored.len() as u64;
        }
        Ok(())
    }

    /// Reads a view, such as a transposed matrix, in runs along the axis that is contiguous.
    fn gather(
        &self,
        shape: &[usize],
        strides: &[usize],
        start: usize,
        out: &mut [f32],
    ) -> io::Result<()> {
        // Neighbours on that axis are `step` apart in `out`, and there are `length` of them.
        let axis = (0..shape.len()).find(|&axis| strides[axis] == 1 && shape[axis] > 1);
        let (step, length) =
            axis.map_or((1, 1), |axis| (shape[axis + 1..].iter().product(), shape[axis]));
        let mut buffer = [0.0; 1024];
        for mut at in 0..out.len().min(step) {
            while at < out.len() {
                let to_end = length - (start + at) / step % length;
                let count = to_end.min((out.len() - at).div_ceil(step)).min(buffer.len());
                let run = &mut buffer[..count];
                self.read(offset(shape, strides, start + at), run)?;
                for (out, &value) in out[at..].iter_mut().step_by(step).zip(&*run) {
                    *out = value;
                }
                at += count * step;
            }
        }
        Ok(())
    }
}

/// Where a view keeps the element that has this row-major index.
fn offset(shape: &[usize], strides: &[usize], mut index: usize) -> usize {
    let mut offset = 0;
    for (size, stride) in shape.iter().zip(strides).rev() {
        offset += index % size * stride;
        index /= size;
    }
    offset
}
