//! Python's pickles, as data. Nothing that one names is looked up or called: a call becomes a record of itself.

use crate::error::{Error, Result, ensure, error};
use std::collections::HashMap;
use std::io::{BufRead, Read};

/// Of one pickle. A model has about 15 for each tensor.
const MAX_OBJECTS: usize = 1 << 23;

/// The position of an object in its [`Pickle`].
pub(super) type Id = usize;

pub(super) enum Object {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(String),
    Bytes,
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or a function, as `module.name`.
    Global(String),
    /// What a function would make of a list of arguments, the keys and values or the items that it would then get, and its state.
    Call {
        function: Id,
        arguments: Id,
        items: Vec<Id>,
        state: Option<Id>,
    },
    /// What the writer has stored elsewhere.
    Persistent(Id),
}

pub(super) struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Format, "its pickle is cut short or damaged: {cause}")
}

struct Machine<'a> {
    input: &'a mut dyn BufRead,
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl Pickle {
    /// Reads one of protocol 2 or later, and nothing after it.
    pub fn read(input: &mut dyn BufRead) -> Result<Self> {
        let mut machine =
            Machine { input, objects: Vec::new(), stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
        loop {
            match machine.number(1)? as u8 {
                b'.' => return Ok(Self { root: machine.pop()?, objects: machine.objects }),
                opcode => machine.step(opcode)?,
            }
            let count = machine.objects.len().max(machine.stack.len()).max(machine.marks.len());
            ensure!(count <= MAX_OBJECTS, Format, "its pickle has more objects than the limit of 2^23");
        }
    }
}

impl Machine<'_> {
    fn bytes(&mut self, len: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        (&mut self.input).take(len).read_to_end(&mut bytes).map_err(damaged)?;
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(damaged("it ends too soon")) }
    }

    /// An unsigned one of so many bytes.
    fn number(&mut self, len: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..len]).map_err(|_| damaged("it ends too soon"))?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes after their number, which has this width.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>> {
        self.number(width).and_then(|len| self.bytes(len))
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        (&mut self.input).take(1 << 12).read_line(&mut line).map_err(damaged)?;
        Ok(line.trim_end().into())
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.last(1)?[0])
    }

    fn last(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(|| damaged("its stack is empty"))?;
        Ok(self.stack.split_off(start))
    }

    fn marked(&mut self) -> Result<Vec<Id>> {
        let start = self.marks.pop().ok_or_else(|| damaged("it lacks a mark"))?;
        self.last(self.stack.len().saturating_sub(start))
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(|| damaged("its stack is empty"))
    }

    fn extend(&mut self, added: Vec<Id>) -> Result<()> {
        let top = self.top()?;
        let (Object::List(items) | Object::Dict(items) | Object::Call { items, .. }) = &mut self.objects[top] else {
            return Err(damaged("it adds items to what has none"));
        };
        items.extend(added);
        Ok(())
    }

    fn step(&mut self, opcode: u8) -> Result<()> {
        let text = |bytes: Vec<u8>| Object::Text(String::from_utf8_lossy(&bytes).into());
        let object = match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(opcode == 0x88),
            b'K' => Object::Int(self.number(1)?.into()),
            b'M' => Object::Int(self.number(2)?.into()),
            b'J' => Object::Int((self.number(4)? as i32).into()),
            0x8a | 0x8b => {
                let bytes = self.counted(if opcode == 0x8a { 1 } else { 4 })?;
                let sign = bytes.last().map_or(0, |&high| i128::from(high as i8 >> 7));
                Object::Int(
                    bytes
                        .iter()
                        .rev()
                        .fold(sign, |number, &byte| number.saturating_mul(256).saturating_add(byte.into())),
                )
            }
            b'G' => Object::Float(f64::from_bits(self.number(8)?.swap_bytes())),
            0x8c | b'U' => text(self.counted(1)?),
            b'X' | b'T' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b'C' => self.counted(1).map(|_| Object::Bytes)?,
            b'B' => self.counted(4).map(|_| Object::Bytes)?,
            0x8e | 0x96 => self.counted(8).map(|_| Object::Bytes)?,
            b')' | b']' | 0x8f => Object::List(Vec::new()),
            0x85..=0x87 => Object::List(self.last(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Object::List(self.marked()?),
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.marked()?),
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => match self.last(2)?.iter().map(|&id| &self.objects[id]).collect::<Vec<_>>()[..] {
                [Object::Text(module), Object::Text(name)] if module.len() + name.len() < 1 << 12 => {
                    Object::Global(format!("{module}.{name}"))
                }
                _ => return Err(damaged("it names a class by what is no name")),
            },
            b'R' | 0x81 | 0x92 => {
                let parts = self.last(if opcode == 0x92 { 3 } else { 2 })?;
                Object::Call { function: parts[0], arguments: parts[1], items: Vec::new(), state: None }
            }
            b'Q' => Object::Persistent(self.pop()?),
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// For the opcodes that make no object.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            // The protocol, and the length of a frame.
            0x80 => _ = self.number(1)?,
            0x95 => _ = self.number(8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'0' => _ = self.pop()?,
            b'1' => _ = self.marked()?,
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let key = if opcode == 0x94 {
                    self.memo.len() as u64
                } else {
                    self.number(if opcode == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(|| damaged("it refers to nothing"))?);
            }
            b'a' => self.last(1).and_then(|items| self.extend(items))?,
            b's' => self.last(2).and_then(|items| self.extend(items))?,
            b'e' | b'u' | 0x90 => self.marked().and_then(|items| self.extend(items))?,
            b'b' => {
                let (given, top) = (self.pop()?, self.top()?);
                let Object::Call { state, .. } = &mut self.objects[top] else {
                    return Err(damaged("it gives a state to plain data"));
                };
                *state = Some(given);
            }
            _ => return Err(damaged(format_args!("it has the opcode {opcode:#04x}"))),
        }
        Ok(())
    }
}
