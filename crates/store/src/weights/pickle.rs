//! Reads a pickle as a graph of inert values. A call is recorded, never made.
//!
//! Values refer to each other by index, so cycles and deep nesting cost nothing and need no
//! recursion.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

/// The largest pickle that is read. A checkpoint needs about a hundred bytes a tensor.
const MAX_BYTES: u64 = 8 << 20;
/// A tensor takes about twenty values. Without a limit each byte could be one, of 40 bytes.
const MAX_VALUES: usize = 2_500_000;

pub type Id = usize;

#[derive(Debug)]
pub enum Value {
    Int(i64),
    Text(String),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values, alternating.
    Dict(Vec<Id>),
    /// `module.name`
    Global(String),
    Call {
        function: Id,
        arguments: Id,
    },
    /// A reference to data outside the pickle.
    Persistent(Id),
    /// Anything that says nothing about where a tensor is.
    Other,
}

pub struct Pickle {
    values: Vec<Value>,
    pub root: Id,
}

impl Pickle {
    /// Reads one pickle, and not a byte more.
    pub fn read(input: &mut impl BufRead) -> io::Result<Self> {
        let mut machine = Machine {
            input: input.take(MAX_BYTES),
            values: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        match machine.run() {
            Ok(root) => Ok(Self { values: machine.values, root }),
            Err(_) if machine.input.limit() == 0 => {
                Err(io::Error::other(format!("its pickle is over the limit of {MAX_BYTES} bytes")))
            }
            Err(error) => Err(error),
        }
    }

    pub fn get(&self, id: Id) -> &Value {
        &self.values[id]
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        let Value::Int(value) = self.get(id) else { return None };
        usize::try_from(*value).ok()
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        let (Value::Text(text) | Value::Global(text)) = self.get(id) else { return None };
        Some(text)
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        let Value::Sequence(items) = self.get(id) else { return None };
        Some(items)
    }

    /// The entries of a dictionary that have text for a key.
    pub fn entries(&self, id: Id) -> Option<impl Iterator<Item = (&str, Id)>> {
        let Value::Dict(items) = self.get(id) else { return None };
        Some(items.chunks_exact(2).filter_map(|pair| Some((self.text(pair[0])?, pair[1]))))
    }

    /// The name of the function and its arguments.
    pub fn call(&self, id: Id) -> Option<(&str, &[Id])> {
        let Value::Call { function, arguments } = self.get(id) else { return None };
        Some((self.text(*function)?, self.sequence(*arguments)?))
    }
}

struct Machine<R> {
    input: io::Take<R>,
    values: Vec<Value>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

fn malformed() -> io::Error {
    io::Error::other("its pickle is malformed")
}

impl<R: BufRead> Machine<R> {
    fn run(&mut self) -> io::Result<Id> {
        loop {
            let opcode = self.number(1)? as u8;
            if opcode == b'.' {
                return self.pop();
            }
            if self.values.len() + self.marks.len() > MAX_VALUES {
                return Err(io::Error::other(format!("its pickle has over {MAX_VALUES} values")));
            }
            if let Some(value) = self.step(opcode)? {
                self.stack.push(self.values.len());
                self.values.push(value);
            }
        }
    }

    /// Executes an opcode of protocols 2 to 5, and gives the value that it creates, if any.
    fn step(&mut self, opcode: u8) -> io::Result<Option<Value>> {
        Ok(Some(match opcode {
            b'K' => Value::Int(self.number(1)? as i64), // BININT1
            b'M' => Value::Int(self.number(2)? as i64), // BININT2
            b'J' => Value::Int((self.number(4)? as i32).into()), // BININT
            0x8a => long(&self.counted(1)?),            // LONG1
            0x88 | 0x89 => Value::Int((opcode == 0x88).into()), // NEWTRUE, NEWFALSE
            b'U' | 0x8c => self.text(1)?,               // SHORT_BINSTRING, SHORT_BINUNICODE
            b'T' | b'X' => self.text(4)?,               // BINSTRING, BINUNICODE
            b'N' | 0x8f => Value::Other,                // NONE, EMPTY_SET
            b'G' => self.number(8).map(|_| Value::Other)?, // BINFLOAT
            b'C' => self.counted(1).map(|_| Value::Other)?, // SHORT_BINBYTES
            b'B' => self.counted(4).map(|_| Value::Other)?, // BINBYTES
            b'}' => Value::Dict(Vec::new()),            // EMPTY_DICT
            b')' | b']' => Value::Sequence(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST
            b't' => Value::Sequence(self.pop_marked()?), // TUPLE
            0x85..=0x87 => Value::Sequence(self.pop_many((opcode - 0x84).into())?), // TUPLE1 to 3
            b'Q' => Value::Persistent(self.pop()?),     // BINPERSID
            b'c' => Value::Global(format!("{}.{}", self.line()?, self.line()?)), // GLOBAL
            0x93 => self.global_from_stack()?,          // STACK_GLOBAL
            b'R' | 0x81 => self.call()?,                // REDUCE, NEWOBJ
            _ => return self.rearrange(opcode).map(|()| None),
        }))
    }

    fn rearrange(&mut self, opcode: u8) -> io::Result<()> {
        match opcode {
            0x80 => self.number(1).map(drop), // PROTO
            0x95 => self.number(8).map(drop), // FRAME
            b'b' => self.pop().map(drop),     // BUILD: attributes hold no weights
            b'a' => self.pop_many(1).and_then(|items| self.extend(items)), // APPEND
            b's' => self.pop_many(2).and_then(|items| self.extend(items)), // SETITEM
            // APPENDS, SETITEMS, ADDITEMS
            b'e' | b'u' | 0x90 => self.pop_marked().and_then(|items| self.extend(items)),
            b'q' => self.number(1).and_then(|key| self.remember(key)), // BINPUT
            b'r' => self.number(4).and_then(|key| self.remember(key)), // LONG_BINPUT
            0x94 => self.remember(self.memo.len() as u64),             // MEMOIZE
            b'h' => self.number(1).and_then(|key| self.recall(key)),   // BINGET
            b'j' => self.number(4).and_then(|key| self.recall(key)),   // LONG_BINGET
            b'(' => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            _ => Err(io::Error::other(format!("its pickle has the unknown opcode {opcode:#04x}"))),
        }
    }

    fn call(&mut self) -> io::Result<Value> {
        let arguments = self.pop()?;
        let function = self.pop()?;
        Ok(match &self.values[function] {
            Value::Global(name) if name == "collections.OrderedDict" => Value::Dict(Vec::new()),
            _ => Value::Call { function, arguments },
        })
    }

    fn global_from_stack(&mut self) -> io::Result<Value> {
        let name = self.pop()?;
        let module = self.pop()?;
        match (&self.values[module], &self.values[name]) {
            // Without a limit, a few bytes could copy a long remembered text again and again.
            (Value::Text(module), Value::Text(name)) if module.len() + name.len() < 256 => {
                Ok(Value::Global(format!("{module}.{name}")))
            }
            _ => Err(malformed()),
        }
    }

    fn extend(&mut self, items: Vec<Id>) -> io::Result<()> {
        let top = self.top()?;
        if let Value::Sequence(held) | Value::Dict(held) = &mut self.values[top] {
            held.extend(items);
        }
        Ok(())
    }

    fn remember(&mut self, key: u64) -> io::Result<()> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, key: u64) -> io::Result<()> {
        self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
        Ok(())
    }

    fn top(&self) -> io::Result<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop(&mut self) -> io::Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_many(&mut self, count: usize) -> io::Result<Vec<Id>> {
        let first = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.split_off(first))
    }

    fn pop_marked(&mut self) -> io::Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.ok_or_else(malformed)?)
    }

    fn number(&mut self, width: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count, which is `width` bytes wide.
    fn counted(&mut self, width: usize) -> io::Result<Vec<u8>> {
        let count = self.number(width)?;
        let mut bytes = Vec::new();
        match self.input.by_ref().take(count).read_to_end(&mut bytes)? as u64 == count {
            true => Ok(bytes),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    fn text(&mut self, width: usize) -> io::Result<Value> {
        Ok(Value::Text(String::from_utf8_lossy(&self.counted(width)?).into()))
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.input.read_line(&mut line)?;
        Ok(line.trim_end().into())
    }
}

/// A little-endian integer in two's complement.
fn long(bytes: &[u8]) -> Value {
    let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
    match bytes.len() {
        ..=8 => Value::Int(bytes.iter().rfold(sign, |value, &byte| value << 8 | i64::from(byte))),
        _ => Value::Other,
    }
}
