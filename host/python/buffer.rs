//! Memory that NumPy takes over without a copy.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::engine::Dtype;
use crate::output::npy;

/// An array's values. `numpy.asarray` makes a view of them, which keeps this alive.
#[pyclass(frozen, module = "tapline._native")]
pub struct Buffer {
    /// Only NumPy reads or writes them from now on.
    _values: Box<dyn Send + Sync>,
    address: usize,
    descr: &'static str,
    shape: Vec<usize>,
}

impl Buffer {
    /// Takes values of any type whose bytes are those of such an array.
    pub fn new<T: Send + Sync + 'static>(values: Vec<T>, dtype: Dtype, shape: Vec<usize>) -> Self {
        Self::of_type(values, npy::descr(dtype), dtype.size(), shape)
    }

    /// Takes the bytes of a capture's ids.
    pub fn of_ids(bytes: Vec<u8>, shape: Vec<usize>) -> Self {
        Self::of_type(bytes, npy::IDS, size_of::<i32>(), shape)
    }

    fn of_type<T: Send + Sync + 'static>(
        mut values: Vec<T>,
        descr: &'static str,
        size: usize,
        shape: Vec<usize>,
    ) -> Self {
        assert_eq!(size_of_val(&values[..]), size * shape.iter().product::<usize>());
        Self { address: values.as_mut_ptr().expose_provenance(), _values: Box::new(values), descr, shape }
    }
}

#[pymethods]
impl Buffer {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (interface, is_read_only) = (PyDict::new(py), false);
        interface.set_item("version", 3)?;
        interface.set_item("shape", pyo3::types::PyTuple::new(py, &self.shape)?)?;
        interface.set_item("typestr", self.descr)?;
        interface.set_item("data", (self.address, is_read_only))?;
        Ok(interface)
    }
}
