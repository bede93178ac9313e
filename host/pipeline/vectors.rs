//! The files that hold vectors to steer by or to project on.

use std::io::Write;
use std::path::Path;

use ndarray::ArrayD;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::sources::Folder;
use crate::engine::Dtype;
use crate::llama::ControlVector;
use crate::output::npy;

/// A file's vectors, and their layers if it names them.
pub struct Vectors {
    pub rows: Vec<Vec<f32>>,
    pub layers: Option<Vec<i64>>,
    /// A probe's bias. It is empty for any other file.
    pub biases: Vec<f32>,
}

impl Vectors {
    pub fn read(folder: Folder, file: &Path) -> Result<Self, String> {
        Self::parse(&folder.read(file)?)
            .map_err(|problem| format!("cannot use {}: {problem}", folder.path.join(file).display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.starts_with(b"GGUF") {
            // From a copy, so that what is used is what was hashed.
            let copy = tempfile::NamedTempFile::new().and_then(|mut copy| copy.write_all(bytes).map(|()| copy));
            let ControlVector(read) = ControlVector::read(copy.map_err(|error| error.to_string())?.path())?;
            let (layers, rows) = read.into_iter().map(|(layer, row)| (layer as i64, row)).unzip();
            Ok(Self { rows, layers: Some(layers), biases: Vec::new() })
        } else if bytes.starts_with(b"\x93NUMPY") {
            Ok(Self { rows: rows(&npy::parse(bytes)?)?, layers: None, biases: Vec::new() })
        } else if bytes.get(4..9) == Some(b"\0\0\0\0{") {
            Self::of_safetensors(bytes)
        } else if bytes.starts_with(b"PK") {
            Self::with_layers(|name| npy::member(bytes, name))?
                .ok_or_else(|| "it has neither `vectors` and `layers`, nor a probe's `weights` and `layer`".into())
        } else {
            Err("it is no .npy, .npz, .safetensors or GGUF file".into())
        }
    }

    /// Returns None if the file has neither pair of arrays.
    fn with_layers(array: impl Fn(&str) -> Result<Option<ArrayD<f32>>, String>) -> Result<Option<Self>, String> {
        let pair = |rows, layers| Ok::<_, String>(array(rows)?.zip(array(layers)?));
        let directions = pair("vectors", "layers")?;
        let biases = Vec::from_iter(if directions.is_some() { None } else { array("bias")? }.into_iter().flatten());
        let Some((vectors, layers)) = directions.or(pair("weights", "layer")?) else { return Ok(None) };
        let rows = rows(&vectors)?;
        if !biases.is_empty() && biases.len() != rows.len() {
            return Err(format!("it has {} biases for {} vectors", biases.len(), rows.len()));
        }
        if layers.len() != rows.len() || layers.iter().any(|layer| layer.fract() != 0.0) {
            return Err(format!("it must name a whole layer for each of its {} vectors", rows.len()));
        }
        Ok(Some(Self { rows, layers: Some(layers.iter().map(|&layer| layer as i64).collect()), biases }))
    }

    /// Accepts the same named arrays as an `.npz` has, or else a single tensor of any name.
    fn of_safetensors(bytes: &[u8]) -> Result<Self, String> {
        let file = SafeTensors::deserialize(bytes).map_err(|error| format!("it is no sound .safetensors: {error}"))?;
        let named = Self::with_layers(|name| file.tensor(name).ok().map(|tensor| array(&tensor)).transpose())?;
        match (named, &file.tensors()[..]) {
            (Some(vectors), _) => Ok(vectors),
            (None, [(_, only)]) => Ok(Self { rows: rows(&array(only)?)?, layers: None, biases: Vec::new() }),
            // Names such as `layers.12` may count from the embeddings or from the first block, so they are not guessed at.
            (None, all) => Err(format!("it has {} tensors; save one, or `vectors` and their `layers`", all.len())),
        }
    }
}

pub fn array(tensor: &TensorView) -> Result<ArrayD<f32>, String> {
    use safetensors::Dtype::{BF16, F16, F32, F64, I32, I64};
    let values = match tensor.dtype() {
        BF16 => Some(Dtype::Bf16.decode(tensor.data())),
        other => {
            let names = [(F16, "<f2"), (F32, "<f4"), (F64, "<f8"), (I32, "<i4"), (I64, "<i8")];
            names.iter().find(|(dtype, _)| *dtype == other).and_then(|(_, descr)| npy::decode(descr, tensor.data()))
        }
    };
    let values = values.ok_or_else(|| format!("it holds {}; save it as float32", tensor.dtype()))?;
    ArrayD::from_shape_vec(tensor.shape(), values).map_err(|error| error.to_string())
}

fn rows(array: &ArrayD<f32>) -> Result<Vec<Vec<f32>>, String> {
    match array.shape() {
        [_] | [_, _] | [1, _, _] | [_, 1, _] if !array.is_empty() => {
            Ok(array.rows().into_iter().map(|row| row.to_vec()).collect())
        }
        shape => Err(format!("its shape is {shape:?}, not (width) or (layers, width)")),
    }
}
