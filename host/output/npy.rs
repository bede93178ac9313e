//! Reads and writes NumPy's `.npy` and `.npz` files.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use ndarray::{ArrayD, ArrayView3, ArrayViewD, IxDyn, ShapeBuilder};
use ndarray_npy::WriteNpyExt;
use ndarray_npy::npy::header::Header;
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Error, NewFile};
use crate::engine::{Capture, Dtype};

/// Room for any three extents, so that a header can be rewritten in place as frames are added.
pub(super) const HEADER: usize = 128;
const MAX_MEMBER: u64 = 64 << 20;

/// Saves an array as `.npy`. The file appears complete or not at all. Fails if `path` exists.
pub fn save(path: impl AsRef<Path>, array: ArrayView3<'_, f32>) -> Result<(), Error> {
    let mut file = NewFile::create(path.as_ref())?;
    file.with(|out| array.write_npy(out).map_err(io::Error::other))?;
    file.finish()
}

/// Writes named arrays as an `.npz`. `note` is the name and text of one more file in the archive.
pub(crate) fn write_npz(
    out: impl Write + Seek,
    floats: &[(&str, ArrayViewD<f32>)],
    integers: &[(&str, ArrayViewD<i64>)],
    note: Option<(&str, String)>,
) -> io::Result<()> {
    let (mut archive, options) =
        (ZipWriter::new(out), SimpleFileOptions::default().compression_method(CompressionMethod::Stored));
    for (name, array) in floats {
        archive.start_file(format!("{name}.npy"), options)?;
        array.write_npy(&mut archive).map_err(io::Error::other)?;
    }
    for (name, array) in integers {
        archive.start_file(format!("{name}.npy"), options)?;
        array.write_npy(&mut archive).map_err(io::Error::other)?;
    }
    if let Some((name, text)) = note {
        archive.start_file(name, options)?;
        archive.write_all(text.as_bytes())?;
    }
    archive.finish()?.flush()
}

/// Reads the array `name` of an `.npz`. Returns None if there is none.
pub(crate) fn member(npz: &[u8], name: &str) -> Result<Option<ArrayD<f32>>, String> {
    let bytes = raw_member(npz, &format!("{name}.npy"))?;
    bytes.map(|bytes| parse(&bytes)).transpose().map_err(|problem| format!("`{name}`: {problem}"))
}

/// Reads every array of an `.npz` of any size.
pub(crate) fn read_all(path: &Path) -> Result<BTreeMap<String, ArrayD<f32>>, String> {
    let damaged = |error: &dyn std::fmt::Display| format!("it is no sound .npz: {error}");
    let file = std::fs::File::open(path).map_err(|error| error.to_string())?;
    // Weights hardly compress, so a member that unpacks to far more than the file is none.
    let most = file.metadata().map_err(|error| error.to_string())?.len().saturating_mul(16).max(MAX_MEMBER);
    let mut archive = ZipArchive::new(io::BufReader::new(file)).map_err(|error| damaged(&error))?;
    let count = archive.len();
    let read = |index: usize| {
        let (member, mut bytes) = (archive.by_index(index).map_err(|error| damaged(&error))?, Vec::new());
        let name = member.name().map_err(|error| damaged(&error))?.trim_end_matches(".npy").to_owned();
        member.take(most).read_to_end(&mut bytes).map_err(|error| damaged(&error))?;
        parse(&bytes).map_err(|problem| format!("`{name}`: {problem}")).map(|array| (name, array))
    };
    (0..count).map(read).collect()
}

/// Reads a file in an `.npz`. Returns None if there is none.
pub(super) fn raw_member(npz: &[u8], file: &str) -> Result<Option<Vec<u8>>, String> {
    let damaged = |error: &dyn std::fmt::Display| format!("it is no sound .npz: {error}");
    let mut archive = ZipArchive::new(io::Cursor::new(npz)).map_err(|error| damaged(&error))?;
    let mut bytes = Vec::new();
    match archive.by_name(file) {
        Err(ZipError::FileNotFound) => return Ok(None),
        member => member.map_err(|error| damaged(&error))?.take(MAX_MEMBER).read_to_end(&mut bytes),
    }
    .map_err(|error| damaged(&error))?;
    Ok(Some(bytes))
}

/// Refuses long or nested headers before parsing, since `ndarray_npy` allocates whatever length a header claims and
/// takes time that doubles with each nested bracket.
pub(super) fn read_header(file: &mut impl io::BufRead) -> Result<Header, String> {
    let is_plain = match file.fill_buf().map_err(|error| error.to_string())? {
        [_, _, _, _, _, _, 1, _, low, high @ 0..2, text @ ..] => {
            text.iter().take(u16::from_le_bytes([*low, *high]).into()).filter(|byte| b"([{".contains(byte)).count() <= 2
        }
        _ => false,
    };
    is_plain.then(|| Header::from_reader(file).ok()).flatten().ok_or("it is no .npy of plain numbers".into())
}

/// Parses an `.npy` of floats or integers into `f32`.
pub(crate) fn parse(mut bytes: &[u8]) -> Result<ArrayD<f32>, String> {
    let header = read_header(&mut bytes)?;
    let values = header.type_descriptor.as_string().and_then(|descr| decode(descr, bytes));
    let values = values.ok_or_else(|| format!("it holds {}; save it as float32", header.type_descriptor))?;
    let array = ArrayD::from_shape_vec(IxDyn(&header.shape).set_f(header.layout.is_fortran()), values);
    array.map_err(|_| "it is not as long as its shape says".into())
}

/// Converts values of the NumPy type `descr` to `f32`. Returns None for an unsupported type.
pub(crate) fn decode(descr: &str, bytes: &[u8]) -> Option<Vec<f32>> {
    Some(match descr {
        "<f2" => Dtype::F16.decode(bytes),
        "<f4" => Dtype::F32.decode(bytes),
        "<f8" => bytes.as_chunks().0.iter().map(|&value| f64::from_le_bytes(value) as f32).collect(),
        "<i4" => bytes.as_chunks().0.iter().map(|&value| i32::from_le_bytes(value) as f32).collect(),
        "<i8" => bytes.as_chunks().0.iter().map(|&value| i64::from_le_bytes(value) as f32).collect(),
        _ => return None,
    })
}

impl Capture {
    /// Saves the committed frames as a `(frames, requests, width)` array; see [`save`].
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        save(path, self.view())
    }
}

/// A version 1.0 header of exactly [`HEADER`] bytes.
pub(crate) fn header(descr: &str, [frames, rows, width]: [u64; 3]) -> Vec<u8> {
    let fields = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({frames}, {rows}, {width}), }}");
    let length = HEADER - 10;
    [b"\x93NUMPY\x01\x00", &(length as u16).to_le_bytes()[..], format!("{fields:0$}\n", length - 1).as_bytes()].concat()
}

/// NumPy's name for the type of ids.
pub(crate) const IDS: &str = "<i4";

/// The bytes that store a frame's ids.
pub(crate) fn id_bytes(ids: &[f32]) -> Vec<u8> {
    ids.iter().flat_map(|&id| (id as i32).to_le_bytes()).collect()
}

/// NumPy's name for a type. It has no bfloat16, so those bits are stored as integers.
pub(crate) fn descr(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::F32 => "<f4",
        Dtype::F16 => "<f2",
        Dtype::Bf16 => "<u2",
    }
}

/// The bytes that store `values` as `dtype`. For `f32` nothing is copied, since all our targets are little-endian.
pub(crate) fn stored_bytes(dtype: Dtype, values: &[f32]) -> Cow<'_, [u8]> {
    if dtype == Dtype::F32 {
        return Cow::Borrowed(bytemuck::cast_slice(values));
    }
    let mut bytes = Vec::with_capacity(values.len() * dtype.size());
    dtype.encode(values, &mut bytes);
    Cow::Owned(bytes)
}
