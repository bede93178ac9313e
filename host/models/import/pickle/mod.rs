//! Lists the tensors of a file that `torch.save` wrote, without running its pickle.
//!
//! In both of PyTorch's formats a pickle describes each tensor as a view of a *storage*, and the storages' bytes lie
//! elsewhere in the file, uncompressed. So a tensor can be read in place, as in safetensors.

mod machine;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use indexmap::IndexMap;
use safetensors::Dtype;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use self::machine::{Id, Pickle, Value, malformed};
use crate::models::Error;

/// The first pickle of the format from before PyTorch 1.6.
const LEGACY_MAGIC: i128 = 0x1950_a86a_20f9_469c_fc6c;
const MAX_DIMENSIONS: usize = 8;

/// Where a tensor's elements are. All of them lie inside the file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct PickledTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    /// The first element's distance from the file's start, in bytes.
    pub offset: u64,
}

#[derive(Debug)]
enum Fault {
    Damaged(String),
    /// The file may be sound, but is more than a state dict.
    Foreign(String),
    Unreadable(io::Error),
}

fn damaged(cause: impl Into<String>) -> Fault {
    Fault::Damaged(cause.into())
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { damaged("it ends too soon") } else { Self::Unreadable(error) }
    }
}

impl From<ZipError> for Fault {
    fn from(error: ZipError) -> Self {
        damaged(format!("{error}; was it cut short?"))
    }
}

/// The bytes of each storage in the file, by its key.
type Storages = HashMap<String, Range<u64>>;

/// Returns the tensors of a state dict, in the order saved. It reads none of their values.
pub(super) fn list(path: &Path) -> Result<Vec<(String, PickledTensor)>, Error> {
    read(BufReader::new(File::open(path).map_err(Error::file(path))?)).map_err(|fault| match fault {
        Fault::Damaged(cause) => Error::damaged(path, cause),
        Fault::Unreadable(cause) => Error::file(path)(cause),
        Fault::Foreign(cause) => Error::Source(format!(
            "{} is not a plain state dict: {cause}. tapline never runs a pickle; if you trust this one, load the model \
             in Python and save it again with `save_pretrained`",
            path.display()
        )),
    })
}

fn read(mut file: impl Read + Seek) -> Result<Vec<(String, PickledTensor)>, Fault> {
    let (size, mut start) = (file.seek(SeekFrom::End(0))?, [0; 2]);
    file.rewind().and_then(|()| file.read_exact(&mut start)).and_then(|()| file.rewind())?;
    let (pickle, root, storages) = match &start {
        b"PK" => read_zip(file)?,
        [0x80, _] => read_legacy(file)?,
        _ => return Err(damaged("`torch.save` did not write it; is it a Git LFS pointer?")),
    };
    if storages.values().any(|bytes| bytes.end > size) {
        return Err(damaged("it ends too soon"));
    }
    let mut tensors = IndexMap::new();
    for &[name, value] in pickle.entries(root).ok_or_else(|| Fault::Foreign("it holds no dictionary".into()))? {
        let name = pickle.text(name).ok_or_else(|| Fault::Foreign("it has a key that is no text".into()))?;
        let &Value::Tensor { arguments, has_dtype } = pickle.get(value) else {
            return Err(Fault::Foreign(format!("its entry `{name}` is no tensor")));
        };
        let tensor = tensor(&pickle, arguments, has_dtype, &storages)
            .ok_or_else(|| damaged(format!("the tensor `{name}` is not a plain view of a storage in the file")))?;
        tensors.insert(name, tensor);
    }
    Ok(tensors.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect())
}

/// Reads the zip format: one folder with `data.pkl`, and a file in `data/` for each storage.
fn read_zip(file: impl Read + Seek) -> Result<(Pickle, Id, Storages), Fault> {
    let (mut archive, mut found, mut storages) = (ZipArchive::new(file)?, None, Storages::new());
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index)?;
        let name = entry.name()?.split_once('/').map_or_else(String::new, |(_, name)| name.to_owned());
        let is_read = name == "data.pkl" || name == "byteorder" || name.starts_with("data/");
        if is_read && entry.compression() != CompressionMethod::Stored {
            return Err(Fault::Foreign("it was compressed after it was saved".into()));
        }
        if let Some((key, start)) = name.strip_prefix("data/").zip(entry.data_start()) {
            storages.insert(key.to_owned(), start..start.saturating_add(entry.compressed_size()));
        } else if name == "data.pkl" {
            found = Some(Pickle::read(entry)?);
        } else if name == "byteorder" && io::read_to_string(entry.take(16))? != "little" {
            return Err(Fault::Foreign("it was saved on a big-endian machine".into()));
        }
    }
    let (pickle, root) = found.ok_or_else(|| damaged("it is a zip archive without PyTorch's data.pkl"))?;
    Ok((pickle, root, storages))
}

/// Reads the older format. Five pickles give a magic number, a version, facts about the machine, the state dict and
/// the storages' keys. Each storage follows, as its number of elements and then its bytes.
fn read_legacy(mut file: impl Read + Seek) -> Result<(Pickle, Id, Storages), Fault> {
    for expected in [LEGACY_MAGIC, 1001] {
        let (pickle, root) = Pickle::read(&mut file)?;
        if !matches!(pickle.get(root), &Value::Integer(found) if found == expected) {
            return Err(Fault::Foreign("it is a pickle that `torch.save` did not write".into()));
        }
    }
    // This format's storages are little-endian on every machine.
    Pickle::read(&mut file)?;
    let (pickle, root) = Pickle::read(&mut file)?;
    let described = pickle.storages.iter().map(|&id| Storage::of(&pickle, id).map(|storage| (storage.key, storage)));
    let described: HashMap<_, _> = described.collect::<Option<_>>().ok_or_else(malformed)?;

    let (keys, list) = Pickle::read(&mut file)?;
    let (mut storages, mut count) = (Storages::new(), [0; 8]);
    for &key in keys.items(list).ok_or_else(malformed)? {
        let storage = keys.text(key).and_then(|key| described.get(key)).ok_or_else(malformed)?;
        file.read_exact(&mut count)?;
        let start = file.stream_position()?;
        let end = storage.elements.checked_mul(width(storage.dtype)).and_then(|bytes| bytes.checked_add(start));
        let end = end.filter(|_| u64::from_le_bytes(count) == storage.elements);
        let end = end.ok_or_else(|| damaged("a storage has another size than its pickle says"))?;
        file.seek(SeekFrom::Start(end))?;
        storages.insert(storage.key.to_owned(), start..end);
    }
    Ok((pickle, root, storages))
}

/// What a persistent id says of a storage.
struct Storage<'a> {
    key: &'a str,
    dtype: Dtype,
    elements: u64,
    /// The element at which tensors' offsets begin. Before PyTorch 1.0, a storage could be a view of another.
    first: u64,
}

impl<'a> Storage<'a> {
    fn of(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let &[kind, class, key, _device, elements, ref rest @ ..] = pickle.items(id)? else { return None };
        pickle.text(kind).filter(|kind| *kind == "storage")?;
        let first = match rest.first().and_then(|&view| pickle.items(view)) {
            Some(view) => pickle.count(*view.get(1)?)?,
            None => 0,
        };
        Some(Self { key: pickle.text(key)?, dtype: pickle.dtype(class)?, elements: pickle.count(elements)?, first })
    }
}

/// Reads the arguments of PyTorch's `_rebuild_tensor` functions, and checks that the tensor lies inside its storage.
fn tensor(pickle: &Pickle, arguments: Id, has_dtype: bool, storages: &Storages) -> Option<PickledTensor> {
    let &[storage, first, shape, strides, ref rest @ ..] = pickle.items(arguments)? else { return None };
    let &Value::Storage(storage) = pickle.get(storage) else { return None };
    let storage = Storage::of(pickle, storage)?;
    // `requires_grad` and the hooks come first. Flags that come last would negate the values.
    let dtype = if has_dtype { pickle.dtype(*rest.get(2)?)? } else { storage.dtype };
    if rest.get(2 + usize::from(has_dtype)).and_then(|&flags| pickle.entries(flags)).is_some_and(|it| !it.is_empty()) {
        return None;
    }
    let sizes = |id| {
        let items = pickle.items(id).filter(|items| items.len() <= MAX_DIMENSIONS)?;
        items.iter().map(|&item| usize::try_from(pickle.count(item)?).ok()).collect::<Option<Vec<_>>>()
    };
    let (shape, strides) = sizes(shape).zip(sizes(strides)).filter(|(shape, strides)| shape.len() == strides.len())?;
    let bytes = storages.get(storage.key)?;
    if shape.iter().try_fold(width(dtype), |product, &size| product.checked_mul(size as u64))? == 0 {
        return Some(PickledTensor { dtype, shape, strides, offset: bytes.start });
    }
    let first = storage.first.checked_add(pickle.count(first)?)?;
    let reach = |last: u64, (size, stride): (&usize, &usize)| last.checked_add((size - 1).checked_mul(*stride)? as u64);
    let last = shape.iter().zip(&strides).try_fold(first, reach)?;
    let is_inside = last < (bytes.end - bytes.start) / width(dtype);
    is_inside.then(|| PickledTensor { dtype, shape, strides, offset: bytes.start + first * width(dtype) })
}

/// The bytes in an element.
fn width(dtype: Dtype) -> u64 {
    dtype.bitsize() as u64 / 8
}
