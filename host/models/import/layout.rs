//! What goes into an imported GGUF, and where in the checkpoint each tensor comes from.

use crate::llama::gguf::{Storage, TensorInfo, Value};

pub(super) type Metadata = Vec<(String, Value)>;

/// The settings and tensors of one GGUF, as derived from a checkpoint's configuration.
pub(super) struct Layout {
    pub architecture: &'static str,
    /// Keys without the architecture's prefix.
    pub metadata: Vec<(&'static str, Value)>,
    pub tensors: Vec<TensorSpec>,
    /// A prefix that is removed from the checkpoint's tensor names. A checkpoint saved without its head lacks it.
    pub prefix: &'static str,
    /// Matches tensors that are not weights, or that repeat other weights.
    pub ignored_suffixes: Vec<&'static str>,
    /// Matches tensors that belong in the other GGUF of a model and its projector.
    pub other_file_prefixes: Vec<&'static str>,
}

impl Layout {
    /// Adds the output head, unless it is tied to the embedding.
    pub fn add_output_head(&mut self, tied: bool, vocab: usize, width: usize) {
        match tied {
            true => self.ignored_suffixes.push("lm_head.weight"),
            false => self.tensors.push(TensorSpec::new("output.weight", "lm_head.weight", &[vocab, width])),
        }
    }
}

/// How llama.cpp's layout of a tensor differs from Transformers'.
#[derive(Clone, Copy)]
pub(super) enum Transform {
    None,
    Transpose,
    /// Transformers rotates a head's two halves against each other, and llama.cpp neighbouring
    /// pairs, so each head's rows are interleaved.
    Interleave {
        head: usize,
    },
}

/// A tensor that the GGUF needs.
pub(super) struct TensorSpec {
    name: String,
    pub origin: Origin,
    /// The shape in the checkpoint, outermost dimension first.
    pub shape: Vec<usize>,
    transform: Transform,
}

pub(super) enum Origin {
    Checkpoint(String),
    Computed(Vec<f32>),
}

impl TensorSpec {
    /// `name` is the tensor's name in the GGUF, and `source` its name in the checkpoint.
    pub fn new(name: &str, source: &str, shape: &[usize]) -> Self {
        let origin = Origin::Checkpoint(source.into());
        Self { name: name.into(), origin, shape: shape.into(), transform: Transform::None }
    }

    pub fn computed(name: &str, values: Vec<f32>) -> Self {
        let (shape, origin) = (vec![values.len()], Origin::Computed(values));
        Self { name: name.into(), origin, shape, transform: Transform::None }
    }

    pub fn transformed(self, transform: Transform) -> Self {
        Self { transform, ..self }
    }

    /// Returns the tensor's GGUF entry. Vectors and position embeddings stay `f32`, as ggml's operations on them need.
    pub fn info(&self, matrices: Storage) -> TensorInfo {
        let mut shape = self.shape.clone();
        if !matches!(self.transform, Transform::Transpose) {
            shape.reverse();
        }
        let storage = match matrices {
            _ if shape.len() == 1 || self.name.ends_with("position_embd.weight") => Storage::F32,
            _ if !shape[0].is_multiple_of(matrices.block()) => Storage::F16,
            _ => matrices,
        };
        TensorInfo { name: self.name.clone(), shape, storage }
    }

    /// Puts the checkpoint's values in llama.cpp's order.
    pub fn rearrange(&self, values: Vec<f32>) -> Vec<f32> {
        let (rows, columns) = (self.shape[0], values.len() / self.shape[0]);
        match self.transform {
            Transform::None => values,
            Transform::Transpose => {
                (0..values.len()).map(|index| values[index % rows * columns + index / rows]).collect()
            }
            Transform::Interleave { head } => {
                let source = |row: usize| row - row % head + row % 2 * (head / 2) + row % head / 2;
                (0..rows).flat_map(|row| &values[source(row) * columns..][..columns]).copied().collect()
            }
        }
    }
}
