//! What goes into an imported GGUF, and where in the checkpoint each tensor comes from.

use std::sync::Arc;

use super::view::{Step, View};
use crate::llama::gguf::Value;

pub(super) type Metadata = Vec<(String, Value)>;

/// The settings and tensors of one GGUF, as derived from a checkpoint's configuration.
#[derive(Default)]
pub(super) struct Layout {
    pub architecture: &'static str,
    /// Keys without the architecture's prefix.
    pub metadata: Vec<(&'static str, Value)>,
    /// Keys that have no such prefix, such as tapline's own.
    pub other_metadata: Vec<(&'static str, Value)>,
    pub tensors: Vec<TensorSpec>,
    /// The first of these that a tensor's name has is removed from it. A checkpoint saved without its head has none.
    pub prefixes: Vec<&'static str>,
    /// Matches tensors that are not weights, or that repeat other weights.
    pub ignored_suffixes: Vec<&'static str>,
    /// Matches the tensors of parts that this GGUF leaves out, such as a vision tower.
    pub ignored_prefixes: Vec<&'static str>,
    /// Further tensors that a checkpoint may have, and that nothing reads.
    pub ignored_names: Vec<String>,
}

impl Layout {
    /// Adds the output head, unless it is tied to the embedding.
    pub fn add_output_head(&mut self, tied: bool, vocab: usize, width: usize) {
        match tied {
            true => self.ignored_suffixes.push("lm_head.weight"),
            false => self.tensors.push(TensorSpec::new("output.weight", "lm_head.weight", &[vocab, width])),
        }
    }

    /// Adds a linear layer's or a norm's `weight`, which has this shape, and its `bias`.
    pub fn add_with_bias(&mut self, name: &str, source: &str, shape: &[usize]) {
        for (part, shape) in [("weight", shape), ("bias", &shape[..1])] {
            self.tensors.push(TensorSpec::new(&format!("{name}.{part}"), &format!("{source}.{part}"), shape));
        }
    }

    /// Replaces each tensor whose GGUF name has this ending.
    pub fn change(&mut self, ending: &str, change: impl Fn(TensorSpec) -> TensorSpec) {
        let tensors = std::mem::take(&mut self.tensors).into_iter();
        self.tensors = tensors.map(|it| if it.name.ends_with(ending) { change(it) } else { it }).collect();
    }

    pub fn without_prefix<'a>(&self, name: &'a str) -> &'a str {
        self.prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
    }
}

/// A size as a value of the metadata.
pub(super) fn size(size: usize) -> Value {
    Value::U32(size as u32)
}

/// A tensor that the GGUF needs.
#[derive(Clone)]
pub(super) struct TensorSpec {
    pub name: String,
    /// Its shape in the GGUF, outermost axis first.
    pub shape: Vec<usize>,
    pub origin: Origin,
    /// What is done to each value.
    pub map: Option<Arc<dyn Fn(f32) -> f32>>,
    /// Whether it is stored as `f32` whatever the weights' type. Vectors always are.
    pub is_exact: bool,
    /// Whether the checkpoint has it in MXFP4, which no quantised type would hold more exactly.
    pub is_mxfp4: bool,
}

#[derive(Clone)]
pub(super) enum Origin {
    /// The ways in which checkpoints store it. In each, its values are those of some pieces, one after the other.
    Checkpoint(Vec<Vec<Piece>>),
    Computed(Vec<f32>),
}

/// A view of one of the checkpoint's tensors.
#[derive(Debug, Clone)]
pub(super) struct Piece {
    pub source: String,
    /// The shape that the checkpoint must have for it.
    pub shape: Vec<usize>,
    pub steps: Vec<Step>,
}

impl Piece {
    pub fn new(source: &str, shape: &[usize]) -> Self {
        Self { source: source.into(), shape: shape.into(), steps: Vec::new() }
    }

    pub fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }
}

impl TensorSpec {
    /// A tensor that is taken as it is. `name` is its name in the GGUF, and `source` its name in the checkpoint.
    pub fn new(name: &str, source: &str, shape: &[usize]) -> Self {
        Self::joined(name, shape, vec![Piece::new(source, shape)])
    }

    /// A tensor that has the shape of a piece's view.
    pub fn of(name: &str, piece: Piece) -> Self {
        Self::joined(name, &View::contiguous(&piece.shape).after(&piece.steps).shape(), vec![piece])
    }

    /// A tensor of this shape whose values are those of the pieces, in order.
    pub fn joined(name: &str, shape: &[usize], pieces: Vec<Piece>) -> Self {
        let origin = Origin::Checkpoint(vec![pieces]);
        Self { name: name.into(), shape: shape.into(), origin, map: None, is_exact: false, is_mxfp4: false }
    }

    pub fn computed(name: &str, values: Vec<f32>) -> Self {
        Self { shape: vec![values.len()], origin: Origin::Computed(values), ..Self::joined(name, &[], Vec::new()) }
    }

    /// Takes these pieces if the checkpoint does not have the earlier ones.
    pub fn or(mut self, pieces: Vec<Piece>) -> Self {
        if let Origin::Checkpoint(ways) = &mut self.origin {
            ways.push(pieces);
        }
        self
    }

    /// Reorders the rows, which are thought of as an array with these `extents` whose axes are put in this `order`.
    pub fn reorder_rows(mut self, extents: &[usize], order: &[usize]) -> Self {
        if let Origin::Checkpoint(ways) = &mut self.origin {
            let columns = extents.len()..extents.len() + self.shape.len() - 1;
            let steps = [Step::Split(0, extents.into()), Step::Permute(order.iter().copied().chain(columns).collect())];
            ways.iter_mut().flatten().for_each(|piece| piece.steps.extend(steps.clone()));
        }
        self
    }

    /// Applies a function to each value, after any earlier one.
    pub fn map(self, map: impl Fn(f32) -> f32 + 'static) -> Self {
        let map: Arc<dyn Fn(f32) -> f32> = match self.map {
            Some(earlier) => Arc::new(move |value| map(earlier(value))),
            None => Arc::new(map),
        };
        Self { map: Some(map), ..self }
    }

    /// Keeps a matrix in `f32`, because an operation of ggml needs that, or because it is small and sensitive.
    pub fn exact(self) -> Self {
        Self { is_exact: true, ..self }
    }
}
