//! A matrix that rows can be multiplied with outside a pass: one of the model's, with its adapters, or one of ours.

use std::collections::HashMap;
use std::ffi::CString;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use ndarray::{ArrayView2, ArrayViewMut2};

use super::constant::Constant;
use super::weights::dequantised;
use super::{Error, Model, Node, backend, shim, sys};

pub(crate) struct Matrix {
    pub(super) tensor: *const sys::ggml_tensor,
    pub(super) adapters: Vec<shim::tl_low_rank>,
    model: Model,
    _own: Option<Constant>,
}

// SAFETY: its tensors are only read, and live as long as the model or the constant that it holds.
unsafe impl Send for Matrix {}
// SAFETY: as above.
unsafe impl Sync for Matrix {}

/// The norms' weights and the biases that have been read from a model's devices, by name.
#[derive(Default)]
pub(super) struct Vectors(Mutex<HashMap<String, Arc<[f32]>>>);

impl Model {
    /// One of its matrices, by llama.cpp's name.
    pub(crate) fn matrix(&self, name: &str) -> Result<Matrix, Error> {
        let missing = || Error::Tensor { name: name.to_owned(), problem: "is no matrix of this model".into() };
        let c_name = CString::new(name).map_err(|_| missing())?;
        // SAFETY: a lookup in a live model, whose tensors live as long as it does.
        let tensor = unsafe { shim::tl_model_tensor(self.as_raw(), c_name.as_ptr()).as_ref() };
        let tensor = tensor.filter(|tensor| tensor.ne[2..] == [1, 1]).ok_or_else(missing)?;
        Ok(Matrix { tensor, adapters: self.adapters().factors(tensor), model: self.clone(), _own: None })
    }

    /// The values of a norm's weight or of a bias.
    pub(crate) fn vector(&self, name: &str) -> Result<Arc<[f32]>, Error> {
        let mut known = self.vectors().0.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.contains_key(name) {
            known.insert(name.to_owned(), self.matrix(name)?.rows([0])?.into());
        }
        Ok(known[name].clone())
    }
}

impl Matrix {
    /// Puts rows of `width` values on the model's first GPU, or else in the host's memory.
    pub fn new(model: &Model, values: &[f32], width: usize) -> Result<Self, Error> {
        backend::enter();
        let mut devices = model.devices().take(1).map(|device| device.0).chain([ptr::null_mut()]);
        let own = backend::quietly(|| devices.find_map(|device| Constant::new(device, values, width)));
        let own = own.ok_or_else(|| Error::Session("there is no memory left for a read-out's matrix".into()))?;
        Ok(Self { tensor: own.tensor, adapters: Vec::new(), model: model.clone(), _own: Some(own) })
    }

    /// The values in a row that it multiplies.
    pub fn width(&self) -> usize {
        self.node().shape()[0]
    }

    /// The values in a product.
    pub fn height(&self) -> usize {
        self.node().shape()[1]
    }

    /// Some of its rows end to end, dequantised and with the adapters added.
    pub fn rows(&self, rows: impl IntoIterator<Item = usize>) -> Result<Vec<f32>, Error> {
        let rows = Vec::from_iter(rows);
        let of = |node: Node| rows.iter().map(|&row| self.read(node, row..row + 1)).collect::<Result<Vec<_>, _>>();
        let mut values = of(self.node())?.concat();
        for adapter in &self.adapters {
            // SAFETY: the model keeps its adapters.
            let [a, b] = [adapter.a, adapter.b].map(|tensor| Node(unsafe { &*tensor }));
            let (rank, shape) = (a.shape()[1], (rows.len(), self.width()));
            let (a, b) = (self.read(a, 0..rank)?, of(b)?.concat());
            let factors =
                ArrayView2::from_shape((shape.0, rank), &b).ok().zip(ArrayView2::from_shape((rank, shape.1), &a).ok());
            let (Some((b, a)), Ok(mut sums)) = (factors, ArrayViewMut2::from_shape(shape, &mut values)) else {
                return Err(self.node().error("has an adapter of another shape".into()));
            };
            sums.scaled_add(adapter.scale, &b.dot(&a));
        }
        Ok(values)
    }

    fn node(&self) -> Node<'_> {
        // SAFETY: the tensor lives as long as `self`.
        Node(unsafe { &*self.tensor })
    }

    fn read(&self, node: Node, rows: Range<usize>) -> Result<Vec<f32>, Error> {
        let ([width, height, ..], pitch) = (node.shape(), node.0.nb[1]);
        if rows.end > height {
            return Err(node.error(format!("has {height} rows, so row {} is out of bounds", rows.end - 1)));
        }
        let values = match node.is_repacked() {
            true => self.model.stored_weight(node.name()).and_then(|stored| stored.read_rows(rows)),
            false => dequantised(node.0.type_, rows.len() * width, |bytes| {
                // SAFETY: a weight is contiguous, and these are the bytes of rows that it has.
                unsafe {
                    sys::ggml_backend_tensor_get(node.0, bytes.as_mut_ptr().cast(), rows.start * pitch, bytes.len())
                };
                Ok(())
            }),
        };
        values.map_err(|cause| node.error(format!("cannot be read: {cause}")))
    }
}

impl std::fmt::Debug for Matrix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Matrix({} x {})", self.height(), self.width())
    }
}
