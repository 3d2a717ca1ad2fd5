//! Turns a pickle of protocol 1 to 5 into a graph. A call is noted, and never made.

use std::collections::HashMap;
use std::ops::Index;

use crate::formats::scanner::Scanner;
use crate::formats::{malformed, unsupported};
use crate::{ByteSize, Error, MIB, Result};

/// About what the graph takes in memory, besides its strings. A tensor adds 2 KiB.
const MAX_GRAPH: u64 = 512 * MIB;
const OPCODE_COST: u64 = 16;
const NODE_COST: u64 = 80;
const MAX_LINE: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Id(pub u32);

pub(super) enum Node {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(Box<str>),
    /// A value of which nothing is kept but what it is.
    Opaque(&'static str),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A module, and a name in it.
    Global(Id, Id),
    /// What the writer put in place of an object that it saved in its own way.
    Persistent(Id),
    Call(Box<Call>),
}

/// What a function or a class would make, and what is added to that afterwards.
pub(super) struct Call {
    pub callable: Id,
    pub arguments: Id,
    pub items: Vec<Id>,
    /// Keys and values in turn.
    pub pairs: Vec<Id>,
    pub state: Option<Id>,
}

pub(super) struct Pickle {
    nodes: Vec<Node>,
    pub root: Id,
}

impl Index<Id> for Pickle {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.0 as usize]
    }
}

impl Pickle {
    pub fn read(scanner: &mut Scanner<'_>) -> Result<Self> {
        let mut machine = Machine::default();
        let mut opcodes = 0;
        while opcodes * OPCODE_COST + machine.nodes.len() as u64 * NODE_COST <= MAX_GRAPH {
            opcodes += 1;
            match scanner.array()? {
                [b'.'] => return Ok(Self { root: machine.pop()?, nodes: machine.nodes }),
                [opcode] => machine.step(opcode, scanner)?,
            }
        }
        Err(unsupported(format_args!(
            "its pickle's objects are above the limit of {}",
            ByteSize(MAX_GRAPH)
        )))
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = Id> {
        (0..self.nodes.len() as u32).map(Id)
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Node::Text(text) = &self[id] { Some(text) } else { None }
    }

    pub fn count(&self, id: Id) -> Option<u64> {
        if let Node::Int(value) = self[id] { value.try_into().ok() } else { None }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Node::Sequence(items) = &self[id] { Some(items) } else { None }
    }

    pub fn global(&self, id: Id) -> Option<(&str, &str)> {
        let Node::Global(module, name) = self[id] else { return None };
        self.text(module).zip(self.text(name))
    }
}

#[derive(Default)]
struct Machine {
    nodes: Vec<Node>,
    stack: Vec<Id>,
    /// The height of the stack at each open mark.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl Machine {
    /// The comments have the names of Python's `pickletools`.
    fn step(&mut self, opcode: u8, input: &mut Scanner<'_>) -> Result<()> {
        let node = match opcode {
            b'N' => Node::None,
            0x88 => Node::Bool(true),
            0x89 => Node::Bool(false),
            // BININT1, BININT2, BININT, LONG1, LONG4, and INT and LONG, which are text
            b'K' => Node::Int(unsigned(input, 1)?.into()),
            b'M' => Node::Int(unsigned(input, 2)?.into()),
            b'J' => signed(input.take(4)?),
            0x8a => signed(counted(input, 1)?),
            0x8b => signed(counted(input, 4)?),
            b'I' | b'L' => match &*line(input)? {
                "00" => Node::Bool(false),
                "01" => Node::Bool(true),
                digits => digits.trim_end_matches('L').parse().map_or(HUGE, Node::Int),
            },
            b'G' => Node::Float(f64::from_be_bytes(input.array()?)),
            // SHORT_BINUNICODE, BINUNICODE, BINUNICODE8, and Python 2's strings
            0x8c | b'U' => text(counted(input, 1)?),
            b'X' | b'T' => text(counted(input, 4)?),
            0x8d => text(counted(input, 8)?),
            // SHORT_BINBYTES, BINBYTES, BINBYTES8, BYTEARRAY8
            b'C' => counted(input, 1).and(Ok(BYTES))?,
            b'B' => counted(input, 4).and(Ok(BYTES))?,
            0x8e | 0x96 => counted(input, 8).and(Ok(BYTES))?,
            // EXT1, EXT2, EXT4
            0x82..=0x84 => input.take(1 << (opcode - 0x82)).and(Ok(Node::Opaque("a class")))?,
            // An empty tuple, list or set; TUPLE, LIST, FROZENSET; TUPLE1 to TUPLE3
            b')' | b']' | 0x8f => Node::Sequence(Vec::new()),
            b't' | b'l' | 0x91 => Node::Sequence(self.pop_marked()?),
            0x85..=0x87 => Node::Sequence(self.pop_many(usize::from(opcode - 0x84))?),
            b'}' => Node::Dict(Vec::new()),
            b'd' => Node::Dict(in_pairs(self.pop_marked()?)?),
            // GLOBAL, STACK_GLOBAL, BINPERSID
            b'c' => {
                let module = self.add(Node::Text(line(input)?.into()));
                Node::Global(module, self.add(Node::Text(line(input)?.into())))
            }
            0x93 => self.pop_two().map(|(module, name)| Node::Global(module, name))?,
            b'Q' => Node::Persistent(self.pop()?),
            // REDUCE and NEWOBJ; NEWOBJ_EX, whose keywords become a last argument; OBJ
            b'R' | 0x81 => self.pop_two().map(|(callable, arguments)| call(callable, arguments))?,
            0x92 => {
                let both = self.pop_many(2)?;
                call(self.pop()?, self.add(Node::Sequence(both)))
            }
            b'o' => {
                let all = self.pop_marked()?;
                let (&class, arguments) = all.split_first().ok_or_else(out_of_order)?;
                call(class, self.add(Node::Sequence(arguments.into())))
            }
            _ => return self.rearrange(opcode, input),
        };
        let id = self.add(node);
        self.stack.push(id);
        Ok(())
    }

    /// The opcodes that make nothing new.
    fn rearrange(&mut self, opcode: u8, input: &mut Scanner<'_>) -> Result<()> {
        match opcode {
            // PROTO, FRAME
            0x80 => drop(input.take(1)?),
            0x95 => drop(input.take(8)?),
            // MARK, POP, POP_MARK, DUP
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.pop_marked()?),
            b'2' => self.stack.push(self.top()?),
            // BINPUT, LONG_BINPUT, MEMOIZE, BINGET, LONG_BINGET
            b'q' => drop(self.memo.insert(unsigned(input, 1)?, self.top()?)),
            b'r' => drop(self.memo.insert(unsigned(input, 4)?, self.top()?)),
            0x94 => drop(self.memo.insert(self.memo.len() as u64, self.top()?)),
            b'h' | b'j' => {
                let key = unsigned(input, if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(out_of_order)?);
            }
            // APPEND, APPENDS, ADDITEMS
            b'a' | b'e' | 0x90 => {
                let more = if opcode == b'a' { self.pop_many(1) } else { self.pop_marked() }?;
                match self.top_node()? {
                    Node::Sequence(items) => items.extend(more),
                    Node::Call(call) => call.items.extend(more),
                    _ => return Err(out_of_order()),
                }
            }
            // SETITEM, SETITEMS
            b's' | b'u' => {
                let more = if opcode == b's' { self.pop_many(2) } else { self.pop_marked() }?;
                match self.top_node()? {
                    Node::Dict(pairs) => pairs.extend(in_pairs(more)?),
                    Node::Call(call) => call.pairs.extend(in_pairs(more)?),
                    _ => return Err(out_of_order()),
                }
            }
            // BUILD
            b'b' => {
                let state = self.pop()?;
                let Node::Call(call) = self.top_node()? else { return Err(out_of_order()) };
                call.state = Some(state);
            }
            _ => {
                return Err(malformed(format_args!(
                    "its pickle is damaged, or of protocol 0: it has the opcode {opcode:#04x}"
                )));
            }
        }
        Ok(())
    }

    fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        Id(self.nodes.len() as u32 - 1)
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(out_of_order)
    }

    fn top_node(&mut self) -> Result<&mut Node> {
        let id = self.top()?;
        Ok(&mut self.nodes[id.0 as usize])
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(out_of_order)
    }

    /// In the order in which they were pushed.
    fn pop_two(&mut self) -> Result<(Id, Id)> {
        let second = self.pop()?;
        Ok((self.pop()?, second))
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        let rest = self.stack.len().checked_sub(count).ok_or_else(out_of_order)?;
        Ok(self.stack.drain(rest..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.ok_or_else(out_of_order)?)
    }
}

const BYTES: Node = Node::Opaque("a string of bytes");
const HUGE: Node = Node::Opaque("an integer of more than 128 bits");

fn call(callable: Id, arguments: Id) -> Node {
    let call = Call { callable, arguments, items: Vec::new(), pairs: Vec::new(), state: None };
    Node::Call(Box::new(call))
}

fn text(bytes: &[u8]) -> Node {
    Node::Text(String::from_utf8_lossy(bytes).into())
}

fn signed(bytes: &[u8]) -> Node {
    let mut all = [if bytes.last().is_some_and(|&last| last >= 0x80) { 0xFF } else { 0 }; 16];
    let Some(low) = all.get_mut(..bytes.len()) else { return HUGE };
    low.copy_from_slice(bytes);
    Node::Int(i128::from_le_bytes(all))
}

fn unsigned(input: &mut Scanner<'_>, width: u64) -> Result<u64> {
    Ok(input.take(width)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// The bytes that follow their count, which has this width.
fn counted<'a>(input: &'a mut Scanner<'_>, width: u64) -> Result<&'a [u8]> {
    let len = unsigned(input, width)?;
    input.take(len)
}

fn line(input: &mut Scanner<'_>) -> Result<String> {
    let mut line = Vec::new();
    while line.len() < MAX_LINE {
        match input.array()? {
            [b'\n'] => return Ok(String::from_utf8_lossy(&line).into()),
            [byte] => line.push(byte),
        }
    }
    Err(malformed("its pickle is damaged: a name in it has no end"))
}

fn in_pairs(ids: Vec<Id>) -> Result<Vec<Id>> {
    Some(ids).filter(|ids| ids.len().is_multiple_of(2)).ok_or_else(out_of_order)
}

fn out_of_order() -> Error {
    malformed("its pickle is damaged: an opcode does not find what it works on")
}
