//! Writing GGUF files, a chunk of a tensor at a time.

use std::collections::HashSet;
use std::ffi::CString;
use std::io::{self, Write};
use std::ptr::{self, NonNull};

use rayon::prelude::*;

use super::{Error, backend, sys};

const ALIGNMENT: usize = 32;
/// One thread converts so many values at a time, which are whole blocks of every type.
const VALUES_PER_TASK: usize = 1 << 16;

/// A metadata value.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)] // Named for what they hold.
pub enum Value {
    Bool(bool),
    U16(u16),
    U32(u32),
    I32(i32),
    F32(f32),
    Text(String),
    Bools(Vec<bool>),
    I32s(Vec<i32>),
    F32s(Vec<f32>),
    Texts(Vec<String>),
}

/// How a tensor's values are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)] // Named as in ggml.
pub enum Storage {
    F32,
    F16,
    Bf16,
    Q8_0,
    Q6K,
    Q5K,
    Q5_1,
    Q5_0,
    Q4K,
    Q4_0,
    Mxfp4,
}

impl Storage {
    /// The number of values that are stored together. A row's length must be a multiple of it.
    pub fn block(self) -> usize {
        // SAFETY: it is one of ggml's types.
        unsafe { sys::ggml_blck_size(self.ggml()) as usize }
    }

    fn ggml(self) -> sys::ggml_type {
        match self {
            Self::F32 => sys::GGML_TYPE_F32,
            Self::F16 => sys::GGML_TYPE_F16,
            Self::Bf16 => sys::GGML_TYPE_BF16,
            Self::Q8_0 => sys::GGML_TYPE_Q8_0,
            Self::Q6K => sys::GGML_TYPE_Q6_K,
            Self::Q5K => sys::GGML_TYPE_Q5_K,
            Self::Q5_1 => sys::GGML_TYPE_Q5_1,
            Self::Q5_0 => sys::GGML_TYPE_Q5_0,
            Self::Q4K => sys::GGML_TYPE_Q4_K,
            Self::Q4_0 => sys::GGML_TYPE_Q4_0,
            Self::Mxfp4 => sys::GGML_TYPE_MXFP4,
        }
    }
}

/// A tensor to be written.
#[derive(Debug, Clone)]
pub struct TensorInfo {
    /// llama.cpp's name for it.
    pub name: String,
    /// One to four extents, innermost first.
    pub shape: Vec<usize>,
    /// The type that its values are converted to.
    pub storage: Storage,
}

/// Writes a GGUF file. `values` is asked for each tensor in turn, by its index in `tensors`.
pub fn write<E: From<Error> + From<io::Error>>(
    out: &mut impl Write,
    metadata: &[(String, Value)],
    tensors: &[TensorInfo],
    mut values: impl FnMut(usize) -> Result<Vec<f32>, E>,
) -> Result<(), E> {
    write_in_chunks(out, metadata, tensors, |index, write| write(&values(index)?))
}

/// Like [`write`], but `values` passes each tensor to the function that it is given, in chunks of whole rows.
pub(crate) fn write_in_chunks<E: From<Error> + From<io::Error>>(
    out: &mut impl Write,
    metadata: &[(String, Value)],
    tensors: &[TensorInfo],
    mut values: impl FnMut(usize, &mut dyn FnMut(&[f32]) -> Result<(), E>) -> Result<(), E>,
) -> Result<(), E> {
    backend::enter();
    let mut header = Header::new()?;
    metadata.iter().try_for_each(|(key, value)| header.set(key, value))?;
    tensors.iter().try_for_each(|tensor| header.add(tensor))?;
    out.write_all(&header.bytes())?;
    for (index, TensorInfo { name, shape, storage }) in tensors.iter().enumerate() {
        let (mut count, mut bytes) = (0, 0);
        let unfit = |count: usize| Error::Gguf(format!("{count} values do not fill `{name}`"));
        values(index, &mut |values| {
            if !values.len().is_multiple_of(storage.block()) {
                return Err(unfit(values.len()).into());
            }
            count += values.len();
            let encoded: Vec<_> = values.par_chunks(VALUES_PER_TASK).map(|values| encode(*storage, values)).collect();
            bytes += encoded.iter().map(Vec::len).sum::<usize>();
            Ok(encoded.iter().try_for_each(|bytes| out.write_all(bytes))?)
        })?;
        if count != shape.iter().product::<usize>() {
            return Err(unfit(count).into());
        }
        out.write_all(&[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes])?;
    }
    Ok(())
}

/// Converts whole blocks of values. No block depends on the others of its row.
fn encode(storage: Storage, values: &[f32]) -> Vec<u8> {
    let (kind, count) = (storage.ggml(), values.len() as i64);
    // SAFETY: the values are whole blocks, and the output is as long as ggml says they are, and aligned for any type.
    unsafe {
        let size = sys::ggml_row_size(kind, count);
        let mut words = vec![0u32; size.div_ceil(size_of::<u32>())];
        sys::ggml_quantize_chunk(kind, values.as_ptr(), words.as_mut_ptr().cast(), 0, 1, count, ptr::null());
        bytemuck::cast_slice(&words)[..size].to_vec()
    }
}

struct Header {
    raw: NonNull<sys::gguf_context>,
    names: HashSet<String>,
}

impl Header {
    fn new() -> Result<Self, Error> {
        // SAFETY: takes no arguments.
        let raw = NonNull::new(unsafe { sys::gguf_init_empty() }).ok_or_else(|| Error::Gguf(backend::take_error()))?;
        Ok(Self { raw, names: HashSet::new() })
    }

    fn set(&mut self, key: &str, value: &Value) -> Result<(), Error> {
        if key.is_empty() || key == "general.alignment" {
            return Err(Error::Gguf(format!("`{key}` cannot be set")));
        }
        let c_key = c_string(key)?;
        let (raw, key) = (self.raw.as_ptr(), c_key.as_ptr());
        // SAFETY: the key is neither empty nor reserved. ggml copies what it is given, and
        // each array is as long as stated.
        unsafe {
            match value {
                Value::Bool(value) => sys::gguf_set_val_bool(raw, key, *value),
                Value::U16(value) => sys::gguf_set_val_u16(raw, key, *value),
                Value::U32(value) => sys::gguf_set_val_u32(raw, key, *value),
                Value::I32(value) => sys::gguf_set_val_i32(raw, key, *value),
                Value::F32(value) => sys::gguf_set_val_f32(raw, key, *value),
                Value::Text(text) => sys::gguf_set_val_str(raw, key, c_string(text)?.as_ptr()),
                Value::I32s(values) => {
                    sys::gguf_set_arr_data(raw, key, sys::GGUF_TYPE_INT32, values.as_ptr().cast(), values.len());
                }
                Value::Bools(values) => {
                    sys::gguf_set_arr_data(raw, key, sys::GGUF_TYPE_BOOL, values.as_ptr().cast(), values.len());
                }
                Value::F32s(values) => {
                    sys::gguf_set_arr_data(raw, key, sys::GGUF_TYPE_FLOAT32, values.as_ptr().cast(), values.len());
                }
                Value::Texts(texts) => {
                    let texts = texts.iter().map(|text| c_string(text)).collect::<Result<Vec<_>, _>>()?;
                    let mut pointers: Vec<_> = texts.iter().map(|text| text.as_ptr()).collect();
                    sys::gguf_set_arr_str(raw, key, pointers.as_mut_ptr(), pointers.len());
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, tensor: &TensorInfo) -> Result<(), Error> {
        let TensorInfo { name, shape, storage } = tensor;
        let count = shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent));
        let sound = (1..=4).contains(&shape.len()) && matches!(count, Some(1..0x1_0000_0000_0000));
        if !sound || shape[0] % storage.block() != 0 || name.len() >= 64 || !self.names.insert(name.clone()) {
            return Err(Error::Gguf(format!("`{name}` of shape {shape:?} cannot be stored as {storage:?}")));
        }
        let name = c_string(name)?;
        let shape: Vec<_> = shape.iter().map(|&extent| extent as i64).collect();
        // SAFETY: the scratch context has room for one description, whose shape and new name
        // were checked above. The header copies it.
        unsafe {
            let params = sys::ggml_init_params {
                mem_size: sys::ggml_tensor_overhead(),
                mem_buffer: ptr::null_mut(),
                no_alloc: true,
            };
            let scratch = sys::ggml_init(params);
            let described = sys::ggml_new_tensor(scratch, storage.ggml(), shape.len() as i32, shape.as_ptr());
            sys::gguf_add_tensor(self.raw.as_ptr(), sys::ggml_set_name(described, name.as_ptr()));
            sys::ggml_free(scratch);
        }
        Ok(())
    }

    fn bytes(&self) -> Vec<u8> {
        // SAFETY: the buffer is as long as ggml says the header is.
        unsafe {
            let mut bytes = vec![0u8; sys::gguf_get_meta_size(self.raw.as_ptr())];
            sys::gguf_get_meta_data(self.raw.as_ptr(), bytes.as_mut_ptr().cast());
            bytes
        }
    }
}

impl Drop for Header {
    fn drop(&mut self) {
        // SAFETY: we own the header.
        unsafe { sys::gguf_free(self.raw.as_ptr()) }
    }
}

fn c_string(text: &str) -> Result<CString, Error> {
    CString::new(text).map_err(|_| Error::Gguf(format!("{text:?} holds a NUL byte")))
}

/// Finds one of tapline's text keys in a small GGUF, by searching for its bytes instead of parsing the file.
pub(crate) fn find_text<'a>(file: &'a [u8], key: &str) -> Option<&'a str> {
    // The key's length, the key, and GGUF's type number for a string.
    let start = [&(key.len() as u64).to_le_bytes(), key.as_bytes(), &8u32.to_le_bytes()].concat();
    let at = file.windows(start.len()).position(|window| window == start)?;
    let (length, rest) = file[at + start.len()..].split_first_chunk()?;
    str::from_utf8(rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)?).ok()
}
