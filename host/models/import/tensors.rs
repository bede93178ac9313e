//! Reading a checkpoint's tensors one at a time, in llama.cpp's layout.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo as StoredTensor};

use super::error::{ImportError, refuse};
use super::layout::{Layout, Origin, TensorSpec};
use crate::llama::gguf::Storage;
use crate::models::Error;

/// The largest header that the safetensors format allows.
const MAX_HEADER: u64 = 100_000_000;

/// The safetensors files of a checkpoint, checked to hold exactly the tensors of a layout.
pub(super) struct Shards {
    files: Vec<(PathBuf, File)>,
    /// Maps a name without its prefix to an index in `files` and the tensor, with offsets from the file's start.
    tensors: BTreeMap<String, (usize, StoredTensor)>,
}

impl Shards {
    pub fn open(paths: &[PathBuf], layout: &Layout) -> Result<Self, ImportError> {
        let mut shards = Self { files: Vec::new(), tensors: BTreeMap::new() };
        for path in paths {
            let file = File::open(path).map_err(Error::file(path))?;
            let (start, header) = read_header(path, &file)?;
            for (name, stored) in header.tensors() {
                let data_offsets = (start + stored.data_offsets.0, start + stored.data_offsets.1);
                let entry = (shards.files.len(), StoredTensor { data_offsets, ..stored.clone() });
                if shards.tensors.insert(name.strip_prefix(layout.prefix).unwrap_or(&name).into(), entry).is_some() {
                    return Err(Error::damaged(path, format!("the checkpoint holds `{name}` twice")).into());
                }
            }
            shards.files.push((path.clone(), file));
        }
        shards.check(layout)?;
        Ok(shards)
    }

    fn check(&self, layout: &Layout) -> Result<(), ImportError> {
        let mut used = HashSet::new();
        for spec in &layout.tensors {
            let Origin::Checkpoint(name) = &spec.origin else { continue };
            let Some((_, StoredTensor { shape, dtype, .. })) = self.tensors.get(name) else {
                return refuse(format!("it lacks the tensor `{name}`"));
            };
            if *shape != spec.shape {
                return refuse(format!("`{name}` has shape {shape:?}, but config.json implies {:?}", spec.shape));
            }
            if ![Dtype::F32, Dtype::F16, Dtype::BF16].contains(dtype) {
                return refuse(format!("`{name}` is stored as {dtype:?}"));
            }
            used.insert(name);
        }
        let is_ignored = |name: &str| {
            layout.ignored_suffixes.iter().any(|ending| name.ends_with(ending))
                || layout.other_file_prefixes.iter().any(|start| name.starts_with(start))
        };
        match self.tensors.keys().find(|name| !used.contains(name) && !is_ignored(name)) {
            Some(name) => refuse(format!("the tensor `{name}` has no place in the architecture")),
            None => Ok(()),
        }
    }

    /// The bytes that a tensor takes in the checkpoint.
    pub fn size(&self, spec: &TensorSpec) -> u64 {
        let Origin::Checkpoint(name) = &spec.origin else { return 0 };
        let (start, end) = self.tensors[name].1.data_offsets;
        (end - start) as u64
    }

    /// Reads a tensor in llama.cpp's order. Fails if a value is not finite, or too large for `storage`.
    pub fn read(&self, spec: &TensorSpec, storage: Storage) -> Result<Vec<f32>, Error> {
        let name = match &spec.origin {
            Origin::Computed(values) => return Ok(values.clone()),
            Origin::Checkpoint(name) => name,
        };
        let (file, stored) = &self.tensors[name];
        let (path, file) = &self.files[*file];
        let mut bytes = vec![0; self.size(spec) as usize];
        file.read_exact_at(&mut bytes, stored.data_offsets.0 as u64).map_err(Error::file(path))?;
        let values: Vec<f32> = match stored.dtype {
            Dtype::F16 => bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value).to_f32()).collect(),
            Dtype::BF16 => bytes.as_chunks().0.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        };
        let largest = if storage == Storage::F32 { f32::MAX } else { f16::MAX.to_f32() };
        match values.iter().find(|value| !(-largest..=largest).contains(*value)) {
            Some(value) if value.is_finite() => {
                Err(Error::Source(format!("`{name}` holds {value}, which overflows f16; import with `weights: f32`")))
            }
            Some(value) => Err(Error::damaged(path, format!("`{name}` holds {value}"))),
            None => Ok(spec.rearrange(values)),
        }
    }
}

/// Returns the offset at which the data starts, and the list of tensors.
fn read_header(path: &Path, file: &File) -> Result<(usize, Metadata), Error> {
    let size = file.metadata().map_err(Error::file(path))?.len();
    let mut length = [0; 8];
    file.read_exact_at(&mut length, 0).map_err(|_| Error::damaged(path, "it is too short for a safetensors file"))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER.min(size - 8) {
        return Err(Error::damaged(path, "it has no safetensors header; is it a Git LFS pointer?"));
    }
    let mut header = vec![0; length as usize];
    file.read_exact_at(&mut header, 8).map_err(Error::file(path))?;
    let header: Metadata = serde_json::from_slice(&header).map_err(|error| Error::damaged(path, error))?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    if expected != size {
        return Err(Error::damaged(path, format!("it has {size} bytes, and its header promises {expected}")));
    }
    Ok((8 + length as usize, header))
}
