//! The tensors of a GGUF, read from its files. A loaded model's may be on a GPU, or repacked for the CPU.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{Node, backend, shim, sys};

/// A tensor as a GGUF's header describes it.
#[cfg_attr(not(feature = "python"), expect(dead_code))]
pub(crate) struct StoredWeight {
    pub name: String,
    /// Its extents, outermost first.
    pub shape: Vec<usize>,
    pub bytes: u64,
    kind: sys::ggml_type,
    part: PathBuf,
    offset: u64,
}

impl StoredWeight {
    /// Lists the tensors of a GGUF and of its further parts.
    pub(super) fn list(path: &CStr) -> Result<Vec<Self>, String> {
        unsafe extern "C" fn take(
            listed: *mut c_void,
            part: *const c_char,
            tensor: *const sys::ggml_tensor,
            offset: usize,
        ) {
            // SAFETY: the shim passes the list below back, with a C string and a tensor's description.
            unsafe {
                let node = Node(&*tensor);
                let extents = node.shape().into_iter().take(sys::ggml_n_dims(tensor) as usize);
                (*listed.cast::<Vec<StoredWeight>>()).push(StoredWeight {
                    name: node.name().to_owned(),
                    shape: extents.rev().collect(),
                    bytes: sys::ggml_nbytes(tensor) as u64,
                    kind: node.0.type_,
                    part: OsStr::from_bytes(CStr::from_ptr(part).to_bytes()).into(),
                    offset: offset as u64,
                });
            }
        }
        let mut listed = Vec::<Self>::new();
        backend::enter();
        // SAFETY: the path and the list outlive the call.
        match backend::quietly(|| unsafe { shim::tl_list_weights(path.as_ptr(), (&raw mut listed).cast(), Some(take)) })
        {
            true => Ok(listed),
            false => Err(backend::take_error()),
        }
    }

    pub(super) fn is_quantised(&self) -> bool {
        // SAFETY: ggml checked the type when it read the header.
        unsafe { sys::ggml_is_quantized(self.kind) }
    }

    #[cfg(feature = "python")]
    pub fn of_file(path: &std::path::Path) -> Result<Vec<Self>, String> {
        Self::list(&backend::c_path(path)?)
    }

    /// Reads the values, and dequantises them.
    #[cfg(feature = "python")]
    pub fn read(&self) -> Result<Vec<f32>, String> {
        use std::os::unix::fs::FileExt;

        // Words, so that the blocks of any type are aligned.
        let mut stored = vec![0f32; (self.bytes as usize).div_ceil(size_of::<f32>())];
        let bytes = &mut bytemuck::cast_slice_mut(&mut stored)[..self.bytes as usize];
        let read = std::fs::File::open(&self.part).and_then(|file| file.read_exact_at(bytes, self.offset));
        read.map_err(|error| format!("cannot read {}: {error}", self.part.display()))?;
        if self.kind == sys::GGML_TYPE_F32 {
            return Ok(stored);
        }
        // SAFETY: ggml checked the type when it read the header.
        let to_float = unsafe { (*sys::ggml_get_type_traits(self.kind)).to_float };
        let to_float = to_float.ok_or_else(|| format!("`{}` holds integers, which are no weights", self.name))?;
        let mut values = vec![0f32; self.shape.iter().product()];
        // SAFETY: `stored` has the whole blocks of just so many values.
        unsafe { to_float(stored.as_ptr().cast(), values.as_mut_ptr(), values.len() as i64) };
        Ok(values)
    }
}
