//! The tensors of a GGUF, read from its files. A loaded model's may be on a GPU, or repacked for the CPU.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::{Node, backend, shim, sys};

/// A tensor as a GGUF's header describes it.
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

    pub fn of_file(path: &Path) -> Result<Vec<Self>, String> {
        Self::list(&backend::c_path(path)?)
    }

    /// Reads the values, and dequantises them.
    #[cfg(feature = "python")]
    pub fn read(&self) -> Result<Vec<f32>, String> {
        self.read_rows(0..self.height())
    }

    pub(super) fn read_rows(&self, rows: Range<usize>) -> Result<Vec<f32>, String> {
        let offset = self.offset + self.bytes / self.height().max(1) as u64 * rows.start as u64;
        dequantised(self.kind, rows.len() * self.shape.last().unwrap_or(&0), |bytes| {
            let read = File::open(&self.part).and_then(|file| file.read_exact_at(bytes, offset));
            read.map_err(|error| format!("cannot read {}: {error}", self.part.display()))
        })
    }

    fn height(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }
}

/// The tensors in the files of a loaded model, for as long as those are what was loaded.
pub(super) struct StoredWeights {
    stamp: Option<[i64; 4]>,
    listed: OnceLock<Result<Vec<StoredWeight>, String>>,
}

impl StoredWeights {
    /// Call it before the model is loaded.
    pub fn new(path: &Path) -> Self {
        Self { stamp: stamp(path), listed: OnceLock::new() }
    }

    pub fn find(&self, path: &Path, name: &str) -> Result<&StoredWeight, String> {
        if stamp(path) != self.stamp {
            return Err(format!("{} has changed since it was loaded", path.display()));
        }
        let listed = self.listed.get_or_init(|| StoredWeight::of_file(path)).as_ref()?;
        listed.iter().find(|weight| weight.name == name).ok_or_else(|| format!("{} lacks it", path.display()))
    }
}

fn stamp(path: &Path) -> Option<[i64; 4]> {
    path.metadata().ok().map(|it| [it.ino() as i64, it.size() as i64, it.mtime(), it.mtime_nsec()])
}

/// Converts `count` values of a type to `f32`. They are whole rows, whose bytes `fill` provides.
pub(super) fn dequantised(
    kind: sys::ggml_type,
    count: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), String>,
) -> Result<Vec<f32>, String> {
    // SAFETY: the type is that of a tensor which ggml has checked, and whose rows are whole blocks.
    let (bytes, to_float) =
        unsafe { (sys::ggml_row_size(kind, count as i64), (*sys::ggml_get_type_traits(kind)).to_float) };
    // Words, so that the blocks of any type are aligned.
    let mut stored = vec![0f32; bytes.div_ceil(size_of::<f32>())];
    fill(&mut bytemuck::cast_slice_mut(&mut stored)[..bytes])?;
    if kind == sys::GGML_TYPE_F32 {
        return Ok(stored);
    }
    let (to_float, mut values) =
        (to_float.ok_or("the tensor holds integers, which are no weights")?, vec![0f32; count]);
    // SAFETY: `stored` has the whole blocks of just so many values.
    unsafe { to_float(stored.as_ptr().cast(), values.as_mut_ptr(), count as i64) };
    Ok(values)
}
