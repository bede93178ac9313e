//! Exports captures as safetensors. The crate wants each tensor whole in memory, so it writes only the header here.

use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use safetensors::Dtype as Stored;
use safetensors::tensor::{Metadata, TensorInfo};

use super::common::{failed, hook_names};
use crate::engine::{Dtype, Origin};
use crate::output::{CaptureInfo, Error, Joined, NewFile, npy};

const INDEX: [&str; 3] = ["prompt", "position", "token_id"];

pub fn write(source: &Joined, captures: &[(&String, &CaptureInfo)], out: &Path) -> Result<(), Error> {
    if captures.iter().any(|(name, _)| *name == "__metadata__") {
        return Err(Error::Unfit("a safetensors file cannot hold a capture named `__metadata__`".into()));
    }
    let (mut tensors, mut end) = (Vec::new(), 0usize);
    let mut add = |name: String, dtype: Stored, shape: &[u64]| {
        let (start, shape) = (end, Vec::from_iter(shape.iter().map(|&extent| extent as usize)));
        end = end.saturating_add(shape.iter().fold(dtype.bitsize() / 8, |size, &extent| size.saturating_mul(extent)));
        tensors.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
        start as u64
    };
    // The widest type first, so that every tensor is aligned.
    let indexes = Vec::from_iter(
        captures
            .iter()
            .map(|(name, info)| INDEX.map(|field| add(format!("{name}.{field}"), Stored::I64, &info.shape[..1]))),
    );
    let ids = Vec::from_iter(
        captures.iter().map(|(name, info)| info.top.map(|_| add(format!("{name}.ids"), Stored::I32, &info.shape))),
    );
    let arrays = Vec::from_iter(captures.iter().map(|(name, info)| {
        let dtype = match info.dtype {
            Dtype::F32 => Stored::F32,
            Dtype::F16 => Stored::F16,
            Dtype::Bf16 => Stored::BF16,
        };
        add(name.to_string(), dtype, &info.shape)
    }));
    let rows =
        captures.iter().map(|(name, info)| (format!("{name}.rows"), serde_json::json!(hook_names(info)).to_string()));
    let notes = rows.chain([("model".into(), source.manifest.model.source.clone())]).collect();
    let mut header =
        serde_json::to_vec(&Metadata::new(Some(notes), tensors).map_err(failed(out))?).map_err(failed(out))?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = NewFile::create(out)?;
    file.with(|file| file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat()))?;
    for ((((name, info), index), array), ids) in captures.iter().zip(indexes).zip(arrays).zip(ids) {
        let mut writers = Vec::new();
        for start in index.into_iter().chain([array]).chain(ids) {
            writers
                .push_mut(file.reopen()?)
                .seek(SeekFrom::Start(start.saturating_add(8 + header.len() as u64)))
                .map_err(failed(out))?;
        }
        source.each(Some(name), |_, frames| {
            for frame in frames {
                let Origin { prompt, position, token_id, .. } = frame.origin;
                let fields = [prompt as i64, position.map_or(-1, |it| it as i64), token_id.map_or(-1, i64::from)]
                    .map(i64::to_le_bytes);
                let (values, ids) = info.split(&frame.values);
                let (bytes, ids) = (npy::stored_bytes(info.dtype, values), npy::id_bytes(ids));
                let parts = fields.iter().map(|field| &field[..]).chain([&bytes[..], &ids]);
                writers
                    .iter_mut()
                    .zip(parts)
                    .try_for_each(|(writer, part)| writer.write_all(part))
                    .map_err(failed(out))?;
            }
            Ok(())
        })?;
        writers.iter_mut().try_for_each(Write::flush).map_err(failed(out))?;
    }
    file.finish()
}
