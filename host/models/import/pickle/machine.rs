//! Reads the part of Python's pickle format that state dicts use, as data. Nothing that a pickle names is ever called.

use std::collections::HashMap;
use std::io::Read;

use safetensors::Dtype;

use super::{Fault, damaged};

/// These bound the memory that a pickle can take, to about 200 MB. A tensor takes some 35 instructions and 150 bytes.
const MAX_INSTRUCTIONS: usize = 2_000_000;
const MAX_BYTES: u64 = 32 << 20;
const MAX_TEXT: u64 = 4096;

/// Each element type's class of storage if it has one, and its name in `torch`.
const TYPES: [(Option<&str>, &str, Dtype); 15] = [
    (Some("FloatStorage"), "float32", Dtype::F32),
    (Some("HalfStorage"), "float16", Dtype::F16),
    (Some("BFloat16Storage"), "bfloat16", Dtype::BF16),
    (Some("DoubleStorage"), "float64", Dtype::F64),
    (Some("BoolStorage"), "bool", Dtype::BOOL),
    (Some("ByteStorage"), "uint8", Dtype::U8),
    (Some("CharStorage"), "int8", Dtype::I8),
    (Some("ShortStorage"), "int16", Dtype::I16),
    (Some("IntStorage"), "int32", Dtype::I32),
    (Some("LongStorage"), "int64", Dtype::I64),
    (None, "uint16", Dtype::U16),
    (None, "uint32", Dtype::U32),
    (None, "uint64", Dtype::U64),
    (None, "float8_e4m3fn", Dtype::F8_E4M3),
    (None, "float8_e5m2", Dtype::F8_E5M2),
];

/// A value's place in its [`Pickle`]. Values refer to each other by it, so that none is copied and none nests.
#[derive(Clone, Copy)]
pub struct Id(u32);

pub enum Value {
    None,
    /// An integer or a boolean.
    Integer(i128),
    Float,
    Text(String),
    /// A tuple or a list.
    Items(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Global(Global),
    /// A persistent id, which describes a storage.
    Storage(Id),
    /// The arguments of the call that would build a tensor. With `has_dtype`, the seventh is its type.
    Tensor {
        arguments: Id,
        has_dtype: bool,
    },
}

/// All that a pickle may name.
#[derive(Clone, Copy)]
pub enum Global {
    OrderedDict,
    Tensor {
        has_dtype: bool,
    },
    Parameter,
    /// Wraps the call for a tensor that has Python attributes, as the buffers of Transformers 5 do.
    WithAttributes,
    TensorClass,
    Type(Dtype),
}

impl Global {
    fn named(module: &str, name: &str) -> Result<Self, Fault> {
        let known = TYPES.iter().find(|(storage, dtype, _)| *storage == Some(name) || *dtype == name);
        Ok(match (module, name, known) {
            ("collections", "OrderedDict", _) => Self::OrderedDict,
            ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2", _) => Self::Tensor { has_dtype: false },
            ("torch._utils", "_rebuild_tensor_v3", _) => Self::Tensor { has_dtype: true },
            ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state", _) => Self::Parameter,
            ("torch._tensor", "_rebuild_from_type_v2", _) => Self::WithAttributes,
            ("torch", "Tensor", _) => Self::TensorClass,
            ("torch" | "torch.storage", "UntypedStorage", _) => Self::Type(Dtype::U8),
            ("torch" | "torch.cuda", _, Some(&(.., dtype))) => Self::Type(dtype),
            _ => {
                let name = format!("{module}.{name}");
                return Err(Fault::Foreign(format!("it refers to `{}`", name.escape_debug())));
            }
        })
    }
}

/// The values of one pickle.
#[derive(Default)]
pub struct Pickle {
    values: Vec<Value>,
    stack: Vec<Id>,
    /// The stack's length at each open mark.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
    /// The persistent ids of the storages, in the order met.
    pub storages: Vec<Id>,
}

impl Pickle {
    /// Reads up to the pickle's end and no further. Returns it, and the value that it stands for.
    pub fn read(input: impl Read) -> Result<(Self, Id), Fault> {
        let (mut pickle, mut input) = (Self::default(), Input(input.take(MAX_BYTES)));
        for _ in 0..MAX_INSTRUCTIONS {
            match input.number(1)? as u8 {
                b'.' => return pickle.pop().map(|root| (pickle, root)),
                code => pickle.step(code, &mut input)?,
            }
        }
        Err(Fault::Foreign(format!("it has over {MAX_INSTRUCTIONS} instructions")))
    }

    pub fn get(&self, id: Id) -> &Value {
        &self.values[id.0 as usize]
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Value::Items(items) = self.get(id) { Some(items) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Value::Text(text) = self.get(id) { Some(text) } else { None }
    }

    pub fn count(&self, id: Id) -> Option<u64> {
        if let Value::Integer(integer) = self.get(id) { u64::try_from(*integer).ok() } else { None }
    }

    pub fn dtype(&self, id: Id) -> Option<Dtype> {
        if let Value::Global(Global::Type(dtype)) = self.get(id) { Some(*dtype) } else { None }
    }

    pub fn entries(&self, id: Id) -> Option<&[[Id; 2]]> {
        if let Value::Dict(entries) = self.get(id) { Some(entries.as_chunks().0) } else { None }
    }

    /// Follows one instruction. The comments give the names in Python's `pickletools`.
    fn step(&mut self, code: u8, input: &mut Input<impl Read>) -> Result<(), Fault> {
        match code {
            // PROTO, FRAME
            0x80 => drop(input.number(1)?),
            0x95 => drop(input.number(8)?),
            // NONE, NEWTRUE, NEWFALSE, BININT1, BININT2, BININT, LONG1, BINFLOAT
            b'N' => self.push(Value::None),
            0x88 | 0x89 => self.push(Value::Integer((code == 0x88).into())),
            b'K' => self.push(Value::Integer(input.number(1)?.into())),
            b'M' => self.push(Value::Integer(input.number(2)?.into())),
            b'J' => self.push(Value::Integer((input.number(4)? as i32).into())),
            0x8a => self.push(Value::Integer(input.long()?)),
            b'G' => input.number(8).map(|_| self.push(Value::Float))?,
            // SHORT_BINUNICODE, SHORT_BINSTRING, BINUNICODE, BINSTRING
            0x8c | b'U' => self.push(Value::Text(input.text(1)?)),
            b'X' | b'T' => self.push(Value::Text(input.text(4)?)),
            // BINPUT, LONG_BINPUT, MEMOIZE, BINGET, LONG_BINGET
            b'q' => self.remember(input.number(1)?)?,
            b'r' => self.remember(input.number(4)?)?,
            0x94 => self.remember(self.memo.len() as u64)?,
            b'h' => self.recall(input.number(1)?)?,
            b'j' => self.recall(input.number(4)?)?,
            // MARK, EMPTY_DICT, EMPTY_TUPLE, EMPTY_LIST, TUPLE1 to TUPLE3, TUPLE
            b'(' => self.marks.push(self.stack.len()),
            b'}' => self.push(Value::Dict(Vec::new())),
            b')' | b']' => self.push(Value::Items(Vec::new())),
            0x85..=0x87 => self.take(usize::from(code - 0x84)).map(|items| self.push(Value::Items(items)))?,
            b't' => self.take_marked().map(|items| self.push(Value::Items(items)))?,
            // APPEND, SETITEM, APPENDS, SETITEMS
            b'a' | b's' | b'e' | b'u' => {
                let new = match code {
                    b'a' => self.take(1)?,
                    b's' => self.take(2)?,
                    _ => self.take_marked()?,
                };
                let target = self.top()?;
                match (&mut self.values[target.0 as usize], code) {
                    (Value::Items(items), b'a' | b'e') => items.extend(new),
                    (Value::Dict(entries), b's' | b'u') if new.len().is_multiple_of(2) => entries.extend(new),
                    _ => return Err(malformed()),
                }
            }
            // GLOBAL, STACK_GLOBAL
            b'c' => self.push(Value::Global(Global::named(&input.line()?, &input.line()?)?)),
            0x93 => {
                let (name, module) = (self.pop()?, self.pop()?);
                let (module, name) = self.text(module).zip(self.text(name)).ok_or_else(malformed)?;
                self.push(Value::Global(Global::named(module, name)?));
            }
            // BINPERSID, REDUCE
            b'Q' => {
                let id = self.pop()?;
                self.storages.push(id);
                self.push(Value::Storage(id));
            }
            b'R' => self.reduce()?,
            // BUILD. On a state dict it sets `_metadata`, which only holds the modules' versions.
            b'b' => {
                self.pop()?;
                self.entries(self.top()?).ok_or_else(malformed)?;
            }
            _ => return Err(Fault::Foreign(format!("it has the instruction {code:#04x}"))),
        }
        Ok(())
    }

    /// Stands in for a call.
    fn reduce(&mut self) -> Result<(), Fault> {
        let (arguments, function) = (self.pop()?, self.pop()?);
        let (&Value::Global(function), Some(items)) = (self.get(function), self.items(arguments)) else {
            return Err(malformed());
        };
        match (function, items) {
            (Global::Tensor { has_dtype }, _) => self.push(Value::Tensor { arguments, has_dtype }),
            (Global::Parameter, &[tensor, ..]) => self.stack.push(tensor),
            (Global::WithAttributes, &[inner, _class, arguments, _attributes]) => {
                let &Value::Global(Global::Tensor { has_dtype }) = self.get(inner) else { return Err(malformed()) };
                self.push(Value::Tensor { arguments, has_dtype });
            }
            (Global::OrderedDict, []) => self.push(Value::Dict(Vec::new())),
            // Python 2 passes a list of pairs. It is emptied, so that a pickle cannot have it copied many times.
            (Global::OrderedDict, &[list]) => {
                let Value::Items(pairs) = &mut self.values[list.0 as usize] else { return Err(malformed()) };
                let pairs = std::mem::take(pairs).into_iter().map(|pair| self.items(pair).filter(|it| it.len() == 2));
                let entries = pairs.collect::<Option<Vec<_>>>().ok_or_else(malformed)?.concat();
                self.push(Value::Dict(entries));
            }
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn push(&mut self, value: Value) {
        self.stack.push(Id(self.values.len() as u32));
        self.values.push(value);
    }

    fn top(&self) -> Result<Id, Fault> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop(&mut self) -> Result<Id, Fault> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn take(&mut self, count: usize) -> Result<Vec<Id>, Fault> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(malformed)?))
    }

    fn take_marked(&mut self) -> Result<Vec<Id>, Fault> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.take(count.ok_or_else(malformed)?)
    }

    fn remember(&mut self, key: u64) -> Result<(), Fault> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, key: u64) -> Result<(), Fault> {
        self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
        Ok(())
    }
}

pub fn malformed() -> Fault {
    damaged("its pickle is malformed")
}

/// The operands of instructions.
struct Input<R>(R);

impl<R: Read> Input<R> {
    /// Reads an unsigned little-endian number of up to 8 bytes.
    fn number(&mut self, width: usize) -> Result<u64, Fault> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>, Fault> {
        let mut bytes = match self.number(width)? {
            length @ ..=MAX_TEXT => vec![0; length as usize],
            length => return Err(Fault::Foreign(format!("it holds a text of {length} bytes"))),
        };
        self.0.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn long(&mut self) -> Result<i128, Fault> {
        let bytes = self.counted(1)?;
        let mut wide = [if bytes.last().is_some_and(|&top| top > 127) { 255 } else { 0 }; 16];
        wide.get_mut(..bytes.len()).ok_or_else(malformed)?.copy_from_slice(&bytes);
        Ok(i128::from_le_bytes(wide))
    }

    fn text(&mut self, width: usize) -> Result<String, Fault> {
        String::from_utf8(self.counted(width)?).map_err(|_| malformed())
    }

    fn line(&mut self) -> Result<String, Fault> {
        let mut line = String::new();
        loop {
            match self.number(1)? as u8 {
                b'\n' => return Ok(line),
                byte if line.len() < 256 => line.push(byte.into()),
                _ => return Err(malformed()),
            }
        }
    }
}
