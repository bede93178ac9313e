//! Finds the files that hold a checkpoint's weights, in safetensors or as PyTorch saves them, and lists their tensors.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::config::read_json;
use super::error::{ImportError, refuse};
use super::files::CheckpointFiles;
use super::pickle;
use super::view::View;
use crate::models::Error;

/// The names of a model's weights, the preferred one first.
pub(super) const MODEL: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];
/// The names of a PEFT adapter's weights.
pub(super) const ADAPTER: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// The largest header that the safetensors format allows.
const MAX_HEADER: u64 = 100_000_000;

/// A tensor in one of the checkpoint's files.
pub(super) struct Stored {
    /// The file's place in the list of them.
    pub file: usize,
    pub dtype: Dtype,
    /// The byte of the file at which `view` counts from.
    pub offset: u64,
    pub view: View,
    /// For MXFP4, the scale of each block.
    pub scales: Option<Box<Stored>>,
}

/// The name of the list of shards that stands in for a file which is too large.
fn index_of(name: &str) -> String {
    format!("{name}.index.json")
}

/// Whether the model's weights, or the list of them, are there without a download.
pub(super) fn are_local(files: &dyn CheckpointFiles) -> bool {
    MODEL.iter().any(|name| files.is_local(name) || files.is_local(&index_of(name)))
}

/// Returns the files of the first of these names that the checkpoint has, and downloads them if need be.
pub(super) fn find(files: &mut dyn CheckpointFiles, names: [&str; 2]) -> Result<Vec<PathBuf>, ImportError> {
    for name in names {
        if (files.is_local(name) || !files.is_local(&index_of(name)))
            && let Some(single) = files.find(name)?
        {
            return Ok(vec![single]);
        }
        let Some(index_path) = files.find(&index_of(name))? else { continue };
        let index = read_json(&index_path)?;
        let shards: Option<BTreeSet<_>> = index["weight_map"]
            .as_object()
            .and_then(|map| map.values().map(|name| name.as_str().filter(|name| !name.contains('/'))).collect());
        let shards =
            shards.ok_or_else(|| Error::damaged(&index_path, "`weight_map` must map tensors to file names"))?;
        return Ok(shards.into_iter().map(|name| files.require(name)).collect::<Result<_, _>>()?);
    }
    refuse(format!("its weights are in neither safetensors nor {} ({})", names[1], files.missing(names[0])))
}

/// Lists the tensors of the checkpoint's file number `number`.
pub(super) fn list(path: &Path, file: &File, number: usize) -> Result<Vec<(String, Stored)>, Error> {
    if path.extension().is_some_and(|it| it == "bin") {
        let stored = pickle::list(path)?.into_iter().map(|(name, it)| {
            let view = View { first: 0, axes: it.shape.into_iter().zip(it.strides).collect() };
            (name, Stored { file: number, dtype: it.dtype, offset: it.offset, view, scales: None })
        });
        return Ok(stored.collect());
    }
    let (start, header) = read_header(path, file)?;
    let stored = header.tensors().into_iter().map(|(name, it)| {
        let offset = (start + it.data_offsets.0) as u64;
        (name, Stored { file: number, dtype: it.dtype, offset, view: View::contiguous(&it.shape), scales: None })
    });
    Ok(stored.collect())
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
