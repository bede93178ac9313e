//! Logistic regression with an L2 penalty on standardised features, by L-BFGS.
//!
//! The models of all folds are optimised together, so each iteration is two matrix products over the frames.

use std::collections::VecDeque;

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, s};

use super::pca::mean;

const MAX_ROUNDS: usize = 2000;
const MEMORY: usize = 20;
/// A model has converged when no entry of its mean loss's gradient is larger. A weaker penalty lowers this limit.
const TOLERANCE: f64 = 2e-5;

/// Each frame's class, or `None` if the frame is held out.
pub type TrainingSet = Vec<Option<bool>>;

/// Scores a raw frame as `weights · frame + bias`.
#[derive(Debug, Clone)]
pub struct Linear {
    pub weights: Array1<f32>,
    pub bias: f32,
    pub converged: bool,
}

impl Linear {
    pub fn score(&self, frame: ArrayView1<f32>) -> f32 {
        self.weights.dot(&frame) + self.bias
    }
}

/// The L-BFGS state of one model. The last coefficient is the bias.
struct Optimizer<'a> {
    train: &'a TrainingSet,
    /// The frames are standardised once, over all of them. Weighting the penalty by each feature's variance in the
    /// training set gives the same model as standardising by that set alone, so held-out frames do not leak.
    penalty: Array1<f64>,
    coefficients: Array1<f64>,
    /// The model has converged when no entry of the gradient is larger.
    limit: f64,
    converged: bool,
    logits: Vec<f64>,
    /// The last step, and the gradient before it.
    last: Option<(Array1<f64>, Array1<f64>)>,
    /// Recent steps, newest first, each with its change in the gradient and the dot product of the two.
    history: VecDeque<(Array1<f64>, Array1<f64>, f64)>,
}

/// Fits a model to each training set, minimising the summed loss plus `l2 / 2` times the squared standardised weights.
pub fn fit(frames: ArrayView2<f32>, training_sets: &[TrainingSet], l2: f64) -> Vec<Linear> {
    let (count, width) = frames.dim();
    let (centre, spread) = moments(frames, &Vec::from_iter(0..count));
    let spread = spread.mapv(f64::sqrt);
    let standard = |(row, at): (usize, usize)| {
        if at == width { 1.0 } else { ((f64::from(frames[(row, at)]) - centre[at]) / spread[at]) as f32 }
    };
    let design = Array2::from_shape_fn((count, width + 1), standard);

    let start = |train| Optimizer::new(train, design.view(), l2);
    let mut fits = Vec::from_iter(training_sets.iter().map(start));
    let mut open = Vec::from_iter(&mut fits);
    for _ in 0..MAX_ROUNDS {
        let residuals =
            Array2::from_shape_fn((open.len(), count), |(fit, frame)| open[fit].residual(frame, 0.0) as f32);
        let (mut directions, gradients) = (Array2::zeros((0, width + 1)), residuals.dot(&design));
        let mut gradients = gradients.rows().into_iter();
        open.retain_mut(|fit| {
            let direction = gradients.next().and_then(|gradient| fit.direction(gradient));
            direction.is_some_and(|direction| directions.push_row(direction.view()).is_ok())
        });
        if open.is_empty() {
            break;
        }
        let slopes = directions.dot(&design.t());
        for ((fit, direction), slopes) in open.iter_mut().zip(directions.rows()).zip(slopes.rows()) {
            fit.advance(direction.mapv(f64::from), &slopes.mapv(f64::from).to_vec());
        }
    }

    let unscale = |fit: &Optimizer| {
        let weights = (&fit.coefficients.slice(s![..width]) / &spread).mapv(|weight| weight as f32);
        let bias = fit.coefficients[width] - weights.mapv(f64::from).dot(&centre);
        Linear { weights, bias: bias as f32, converged: fit.converged }
    };
    fits.iter().map(unscale).collect()
}

/// Each feature's mean and variance over some frames. A constant feature's variance is given as 1.
fn moments(frames: ArrayView2<f32>, chosen: &[usize]) -> (Array1<f64>, Array1<f64>) {
    let (centre, mut sum) = (mean(frames, chosen.iter().copied()), Array1::<f64>::zeros(frames.ncols()));
    for &row in chosen {
        ndarray::azip!((sum in &mut sum, &value in frames.row(row), &centre in &centre) *sum += (f64::from(value) - centre).powi(2));
    }
    let variance = |(sum, centre): (&f64, &f64)| {
        Some(sum / chosen.len() as f64).filter(|&it| it > 1e-14 * centre * centre).unwrap_or(1.0)
    };
    let variances = sum.iter().zip(&centre).map(variance).collect();
    (centre, variances)
}

fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

impl<'a> Optimizer<'a> {
    fn new(train: &'a TrainingSet, design: ArrayView2<f32>, l2: f64) -> Self {
        let mut penalty =
            moments(design, &Vec::from_iter((0..train.len()).filter(|&frame| train[frame].is_some()))).1 * l2;
        penalty[design.ncols() - 1] = 0.0;
        let (coefficients, logits) = (Array1::zeros(design.ncols()), vec![0.0; train.len()]);
        let limit = TOLERANCE * l2.clamp(0.01, 1.0) * train.iter().flatten().count() as f64;
        Self { train, limit, converged: false, penalty, coefficients, logits, last: None, history: VecDeque::new() }
    }

    /// The derivative of the loss with respect to a frame's logit, evaluated at that logit plus `shift`.
    fn residual(&self, frame: usize, shift: f64) -> f64 {
        self.train[frame].map_or(0.0, |class| sigmoid(self.logits[frame] + shift) - f64::from(u8::from(class)))
    }

    /// The next search direction, given the loss's gradient. Returns None once the model has converged.
    fn direction(&mut self, of_loss: ArrayView1<f32>) -> Option<Array1<f32>> {
        let gradient = of_loss.mapv(f64::from) + &self.penalty * &self.coefficients;
        self.converged = gradient.iter().all(|entry| entry.abs() <= self.limit);
        if self.converged {
            return None;
        }
        if let Some((step, before)) = self.last.take() {
            let change = &gradient - &before;
            let product = step.dot(&change);
            self.history.truncate(MEMORY - 1);
            if product > 0.0 {
                self.history.push_front((step, change, product));
            }
        }
        let mut direction = -&gradient;
        let shares = Vec::from_iter(self.history.iter().map(|(step, change, product)| {
            let share = step.dot(&direction) / product;
            direction.scaled_add(-share, change);
            share
        }));
        direction *= self
            .history
            .front()
            .map_or(1.0 / gradient.dot(&gradient).sqrt(), |(_, change, product)| product / change.dot(change));
        for ((step, change, product), share) in self.history.iter().zip(shares).rev() {
            let correction = share - change.dot(&direction) / product;
            direction.scaled_add(correction, step);
        }
        self.last = Some((Array1::zeros(0), gradient));
        Some(direction.mapv(|entry| entry as f32))
    }

    /// Does a line search along `direction` and takes the step. A unit step changes the logits by `slopes`.
    fn advance(&mut self, direction: Array1<f64>, slopes: &[f64]) {
        let weighted = &self.penalty * &direction;
        let (linear, quadratic) = (weighted.dot(&self.coefficients), weighted.dot(&direction));
        let derivative = |length: f64| {
            let of_loss: f64 =
                slopes.iter().enumerate().map(|(frame, slope)| self.residual(frame, length * slope) * slope).sum();
            of_loss + linear + length * quadratic
        };
        // The objective is convex, so its derivative's sign tells which side the lowest point is on.
        let (first, mut length, mut low, mut high) = (derivative(0.0), 1.0, 0.0, f64::INFINITY);
        for _ in 0..60 {
            match derivative(length) / -first {
                -0.6..=0.2 => break,
                ..0.0 => low = length,
                _ => high = length,
            }
            length = if high.is_finite() { (low + high) / 2.0 } else { 2.0 * length };
        }
        let step = direction * length;
        self.coefficients += &step;
        self.logits.iter_mut().zip(slopes).for_each(|(logit, slope)| *logit += length * slope);
        self.last = self.last.take().map(|(_, gradient)| (step, gradient));
    }
}
