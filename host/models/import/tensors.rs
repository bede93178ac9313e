//! Reads a checkpoint's tensors a chunk at a time, in llama.cpp's layout.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use safetensors::Dtype;

use super::error::{ImportError, refuse};
use super::formats::{self, Stored};
use super::layout::{Layout, Origin, Piece, TensorSpec};
use super::mxfp4;
use super::view::View;
use crate::llama::gguf::Storage;
use crate::models::Error;

/// The most values that are converted at once.
const CHUNK: usize = 16 << 20;
/// The most values that are read to get those, which lie apart if the tensor is transposed.
const MAX_SPAN: usize = 8 * CHUNK;

/// The weight files of a checkpoint.
pub(super) struct Shards {
    files: Vec<(PathBuf, File)>,
    /// By their names without a prefix.
    tensors: BTreeMap<String, Stored>,
}

impl Shards {
    /// Reads the files' headers. `rename` gives the name by which a tensor is asked for.
    pub fn open(paths: &[PathBuf], rename: impl Fn(&str) -> &str) -> Result<Self, ImportError> {
        let mut shards = Self { files: Vec::new(), tensors: BTreeMap::new() };
        for path in paths {
            let file = File::open(path).map_err(Error::file(path))?;
            for (name, stored) in formats::list(path, &file, shards.files.len())? {
                if shards.tensors.insert(rename(&name).into(), stored).is_some() {
                    return Err(Error::damaged(path, format!("the checkpoint holds `{name}` twice")).into());
                }
            }
            shards.files.push((path.clone(), file));
        }
        shards.join_mxfp4();
        Ok(shards)
    }

    /// Makes each pair of `NAME_blocks` and `NAME_scales` one tensor, under the first name and in the shape of its values.
    fn join_mxfp4(&mut self) {
        for stem in Vec::from_iter(self.tensors.keys().filter_map(|it| it.strip_suffix("_blocks")).map(str::to_owned)) {
            let (name, of_scales) = (format!("{stem}_blocks"), format!("{stem}_scales"));
            let bytes = |name: &str| {
                let Stored { dtype, view, .. } = self.tensors.get(name)?;
                Some(view.shape()).filter(|shape| *dtype == Dtype::U8 && view.axes == View::contiguous(shape).axes)
            };
            if let Some(shape) = bytes(&of_scales)
                && let Some((blocks, rows)) = shape.split_last()
                && bytes(&name) == Some([&shape[..], &[mxfp4::BLOCK / 2]].concat())
            {
                let view = View::contiguous(&[rows, &[blocks.saturating_mul(mxfp4::BLOCK)]].concat());
                let scales = self.tensors.remove(&of_scales).map(Box::new);
                self.tensors.entry(name).and_modify(|it| *it = Stored { dtype: Dtype::F4, view, scales, ..*it });
            }
        }
    }

    /// A tensor's shape, if the checkpoint has it.
    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.tensors.get(name).map(|stored| stored.view.shape())
    }

    /// Refuses unless the files hold exactly the tensors of a layout.
    pub fn check(&self, layout: &Layout) -> Result<(), ImportError> {
        let mut used = HashSet::new();
        for Piece { source: name, shape: expected, steps } in layout.tensors.iter().flat_map(|it| self.pieces(it)) {
            let Some(Stored { view, dtype, scales, .. }) = self.tensors.get(name) else {
                return refuse(format!("it lacks the tensor `{name}`"));
            };
            if view.shape() != *expected {
                return refuse(format!("`{name}` has shape {:?}, but config.json implies {expected:?}", view.shape()));
            }
            if ![Dtype::F32, Dtype::F16, Dtype::BF16].contains(dtype) && scales.is_none() {
                return refuse(format!("`{name}` is stored as {dtype:?}"));
            }
            if view.clone().after(steps).chunks(CHUNK).iter().any(|chunk| chunk.span() > MAX_SPAN) {
                return refuse(format!("`{name}` is too large to be read in the order in which it is stored"));
            }
            used.insert(name);
        }
        let is_ignored = |name: &str| {
            layout.ignored_suffixes.iter().any(|ending| name.ends_with(ending))
                || layout.ignored_prefixes.iter().any(|start| name.starts_with(start))
                || layout.ignored_names.iter().any(|ignored| name == ignored)
        };
        match self.tensors.keys().find(|name| !used.contains(name) && !is_ignored(name)) {
            Some(name) => refuse(format!("the tensor `{name}` has no place in the architecture")),
            None => Ok(()),
        }
    }

    /// The pieces of a tensor in the way that this checkpoint stores it, or else in the usual way.
    fn pieces<'a>(&self, spec: &'a TensorSpec) -> &'a [Piece] {
        let Origin::Checkpoint(ways) = &spec.origin else { return &[] };
        ways.iter().find(|pieces| self.tensors.contains_key(&pieces[0].source)).unwrap_or(&ways[0])
    }

    /// The bytes that a tensor takes in the checkpoint.
    pub fn size(&self, spec: &TensorSpec) -> u64 {
        let size = |piece: &Piece| {
            let stored = &self.tensors[&piece.source];
            (stored.view.clone().after(&piece.steps).count() * stored.dtype.bitsize() / 8) as u64
        };
        self.pieces(spec).iter().map(size).sum()
    }

    /// Gives `take` a tensor's values in llama.cpp's order, in chunks of whole rows, each with the bytes that it had in
    /// the checkpoint. Fails if a value is not finite, or too large for `storage`.
    pub fn read(
        &self,
        spec: &TensorSpec,
        storage: Storage,
        mut take: impl FnMut(&[f32], u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if let Origin::Computed(values) = &spec.origin {
            return take(values, 0);
        }
        let largest = if matches!(storage, Storage::F32 | Storage::Bf16) { f32::MAX } else { half::f16::MAX.to_f32() };
        for Piece { source: name, steps, .. } in self.pieces(spec) {
            let stored = &self.tensors[name];
            for chunk in stored.view.clone().after(steps).chunks(CHUNK) {
                let mut values = chunk.gather(self.read_span(stored, &chunk)?);
                spec.map.iter().for_each(|map| values.iter_mut().for_each(|value| *value = map(*value)));
                match values.iter().find(|value| !(-largest..=largest).contains(*value)) {
                    Some(value) if value.is_finite() => {
                        let advice = "import with `weights: f32` or `bf16`";
                        return Err(Error::Source(format!("`{name}` holds {value}, which overflows f16; {advice}")));
                    }
                    Some(value) => {
                        return Err(Error::damaged(&self.files[stored.file].0, format!("`{name}` holds {value}")));
                    }
                    None => take(&values, (values.len() * stored.dtype.bitsize() / 8) as u64)?,
                }
            }
        }
        Ok(())
    }

    fn read_span(&self, stored: &Stored, view: &View) -> Result<Vec<f32>, Error> {
        let read = |stored: &Stored, values_each: usize| {
            let bytes_of = |values: usize| values / values_each * stored.dtype.bitsize() / 8;
            let ((path, file), mut bytes) = (&self.files[stored.file], vec![0; bytes_of(view.span())]);
            file.read_exact_at(&mut bytes, stored.offset + bytes_of(view.first) as u64).map_err(Error::file(path))?;
            Ok::<_, Error>(bytes)
        };
        let bytes = read(stored, 1)?;
        if let Some(scales) = &stored.scales {
            // A view of it has whole rows, and so whole blocks.
            return Ok(mxfp4::decode(&bytes, &read(scales, mxfp4::BLOCK)?));
        }
        let halves = || bytes.as_chunks().0.iter().copied();
        Ok(match stored.dtype {
            Dtype::F16 => halves().map(|value| half::f16::from_le_bytes(value).to_f32()).collect(),
            Dtype::BF16 => halves().map(|value| half::bf16::from_le_bytes(value).to_f32()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        })
    }
}
