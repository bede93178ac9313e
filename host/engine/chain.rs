//! A stretch of the model that works on one row at a time, such as a norm with its weight. It is traced in the graph, and
//! then applied to rows that the model itself does not put through it.

use std::sync::Arc;

use ndarray::ArrayView1;

use crate::llama::{Detail, Error, Graph, Model, Op};

/// `Vector` is a weight's name once traced, and its values once loaded.
#[derive(Debug, Clone)]
enum Step<Vector> {
    Norm { centres: bool, epsilon: f32 },
    Multiply(Vector),
    Add(Vector),
    Scale(f32),
    SoftCap(f32),
}

#[derive(Debug, Clone)]
pub(super) struct Chain<Vector = Arc<[f32]>>(Vec<Step<Vector>>);

impl Chain<String> {
    /// The steps from one node to a later one. Returns None if anything else is done on the way. What a LoRA adds to the
    /// product `from` is left out, since a [`Matrix`](crate::llama::Matrix) includes it.
    pub fn trace(graph: &Graph, from: usize, mut to: usize) -> Option<Self> {
        let (nodes, mut steps, mut is_adapted) = (graph.nodes(), Vec::new(), false);
        let only_source = |node: usize| <[usize; 1]>::try_from(&nodes[node].sources[..]).ok().map(|[source]| source);
        let factor = |node: usize| match graph.detail(node).parameters {
            [factor, 0.0] if nodes[node].op == Op::SCALE => Some(factor),
            _ => None,
        };
        let is_adapter = |node: usize| {
            let weight = only_source(node).and_then(|product| graph.detail(product).weight.as_ref());
            factor(node).is_some() && weight.is_some_and(|name| name.ends_with(".lora_b"))
        };
        while to != from {
            if let (Op::ADD, &[product, change]) = (nodes[to].op, &nodes[to].sources[..]) {
                (to, is_adapted) = (Some(product).filter(|_| is_adapter(change))?, true);
                continue;
            }
            let (Detail { weight, parameters, .. }, mut source) =
                (graph.detail(to), only_source(to).filter(|_| !is_adapted)?);
            steps.extend(match nodes[to].op {
                op @ (Op::NORM | Op::RMS_NORM) => Some(Step::Norm { centres: op == Op::NORM, epsilon: parameters[0] }),
                Op::MUL => Some(Step::Multiply(weight.clone()?)),
                Op::ADD => Some(Step::Add(weight.clone()?)),
                Op::SCALE if graph.detail(source).is_tanh => {
                    let (cap, inner) = (factor(to)?, only_source(source)?);
                    source =
                        only_source(inner).filter(|_| factor(inner).is_some_and(|it| (it * cap - 1.0).abs() < 1e-5))?;
                    Some(Step::SoftCap(cap))
                }
                Op::SCALE => Some(Step::Scale(factor(to)?)),
                // The last layer drops the tokens that are not kept.
                Op::GET_ROWS => None,
                _ => return None,
            });
            to = source;
        }
        steps.reverse();
        Some(Self(steps))
    }

    /// Reads the weights, for rows of this width.
    pub fn load(&self, model: &Model, width: usize) -> Result<Chain, Error> {
        let values = |name: &String| match model.vector(name)? {
            values if values.len() == width => Ok(values),
            values if values.len() == 1 => Ok(vec![values[0]; width].into()),
            _ => Err(Error::Tensor { name: name.clone(), problem: format!("does not have {width} values") }),
        };
        self.0.iter().map(|step| step.with(values)).collect::<Result<_, _>>().map(Chain)
    }
}

impl<Vector> Step<Vector> {
    fn with<Other, E>(&self, convert: impl Fn(&Vector) -> Result<Other, E>) -> Result<Step<Other>, E> {
        Ok(match *self {
            Self::Norm { centres, epsilon } => Step::Norm { centres, epsilon },
            Self::Multiply(ref vector) => Step::Multiply(convert(vector)?),
            Self::Add(ref vector) => Step::Add(convert(vector)?),
            Self::Scale(factor) => Step::Scale(factor),
            Self::SoftCap(cap) => Step::SoftCap(cap),
        })
    }
}

impl<Vector> Chain<Vector> {
    pub fn has_norm(&self) -> bool {
        self.0.iter().any(|step| matches!(step, Step::Norm { .. }))
    }

    pub fn has_soft_cap(&self) -> bool {
        self.0.iter().any(|step| matches!(step, Step::SoftCap(_)))
    }
}

impl Chain {
    /// The same for rows that have only these of the values. It must have no norm.
    pub fn narrowed(&self, indices: &[usize]) -> Self {
        let pick =
            |vector: &Arc<[f32]>| Ok::<_, std::convert::Infallible>(indices.iter().map(|&it| vector[it]).collect());
        Self(self.0.iter().flat_map(|step| step.with(pick)).collect())
    }

    pub fn apply(&self, row: &mut [f32]) {
        self.apply_with_shares(row, &mut []);
    }

    /// Also puts shares of the row through it, which lie end to end. A norm divides them by the whole row's scale, and they
    /// get no bias and no soft cap. So shares that added up to the row still do, but for the biases.
    pub fn apply_with_shares(&self, row: &mut [f32], shares: &mut [f32]) {
        let width = row.len();
        for step in &self.0 {
            let mut each = |change: &dyn Fn(&mut [f32])| shares.chunks_mut(width).for_each(change);
            match step {
                &Step::Norm { centres, epsilon } => {
                    if centres {
                        centre(row);
                        each(&|share| _ = centre(share));
                    }
                    let factor = (dot(row, row) / width as f32 + epsilon).sqrt().recip();
                    scale(row, factor);
                    each(&|share| scale(share, factor));
                }
                Step::Multiply(vector) => {
                    let multiply = |row: &mut [f32]| row.iter_mut().zip(&**vector).for_each(|(value, by)| *value *= by);
                    multiply(row);
                    each(&multiply);
                }
                Step::Add(vector) => add(row, 1.0, vector),
                &Step::Scale(factor) => {
                    scale(row, factor);
                    each(&|share| scale(share, factor));
                }
                Step::SoftCap(cap) => row.iter_mut().for_each(|value| *value = cap * (*value / cap).tanh()),
            }
        }
    }
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    ArrayView1::from(a).dot(&ArrayView1::from(b))
}

pub(super) fn scale(row: &mut [f32], factor: f32) {
    row.iter_mut().for_each(|value| *value *= factor);
}

/// Adds a multiple of a vector.
pub(super) fn add(row: &mut [f32], factor: f32, vector: &[f32]) {
    row.iter_mut().zip(vector).for_each(|(value, more)| *value += factor * more);
}

/// Subtracts the mean, and returns it.
pub(super) fn centre(row: &mut [f32]) -> f32 {
    let mean = ArrayView1::from(&*row).sum() / row.len() as f32;
    row.iter_mut().for_each(|value| *value -= mean);
    mean
}
