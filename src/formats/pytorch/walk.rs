//! Finds the tensors and the plain values in a pickle's graph.

use std::borrow::Cow;

use super::catalog::Catalog;
use super::pickle::{Call, Id, Node, Pickle};
use super::view::{Storages, View};
use crate::formats::Listing;
use crate::formats::blob::Blob;
use crate::{MetadataValue, Result};

const MAX_DEPTH: usize = 128;
/// What a module keeps in these is named as its `state_dict` names it.
const MODULE_MEMBERS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

pub(super) fn list(pickle: &Pickle, storages: &Storages, file: &Blob) -> Result<Listing> {
    let catalog = Catalog::new(storages, file);
    let mut walk = Walk { pickle, catalog, marks: vec![Mark::Open; pickle.ids().len()], depth: 0 };
    walk.visit(pickle.root, Scope::Plain)?;
    Ok(walk.catalog.finish())
}

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    /// Only containers lead here, so everything is listed.
    Plain,
    /// Within an object that is listed as skipped, only arrays are.
    Object,
    /// Among a constructor's arguments and a module's plain attributes, which mostly repeat what is
    /// elsewhere, only arrays that have no name yet are.
    Aside,
}

#[derive(Clone, Copy)]
enum Mark {
    Open,
    Visiting,
    /// It has a name for each of its places in a model, but is not entered from aside again.
    Module,
    /// Objects refer to one another freely, and the paths through such a graph are countless. So each
    /// is visited once.
    Visited {
        has_tensors: bool,
    },
}

struct Walk<'a> {
    pickle: &'a Pickle,
    catalog: Catalog<'a>,
    /// For each node.
    marks: Vec<Mark>,
    depth: usize,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, id: Id, scope: Scope) -> Result<()> {
        self.catalog.steps(1)?;
        match self.marks[id.0 as usize] {
            Mark::Visiting => return self.skip_in(scope, "it contains itself"),
            Mark::Visited { has_tensors } => {
                let scope =
                    if has_tensors && scope == Scope::Object { Scope::Plain } else { scope };
                return self.skip_in(scope, "it is an object that is listed under another name");
            }
            Mark::Module if scope == Scope::Aside => return Ok(()),
            _ if self.depth == MAX_DEPTH => {
                return self
                    .catalog
                    .skip(format!("it is nested deeper than the limit of {MAX_DEPTH}"));
            }
            Mark::Open | Mark::Module => {}
        }
        self.marks[id.0 as usize] = Mark::Visiting;
        self.depth += 1;
        let pickle = self.pickle;
        let mut mark = Mark::Open;
        match &pickle[id] {
            Node::None => {}
            Node::Bool(_) | Node::Int(_) | Node::Float(_) | Node::Text(_) => {
                if scope == Scope::Plain {
                    self.catalog.value(1, text_len(pickle, id), || scalar(pickle, id))?;
                }
            }
            Node::Sequence(items) => self.items(items, scope)?,
            Node::Dict(pairs) => self.pairs(pairs, scope)?,
            Node::Opaque(what) => self.skip_in(scope, &format!("it is {what}"))?,
            Node::Global(..) => {
                self.skip_in(scope, &format!("it is Python's {}", self.class(id)))?
            }
            Node::Persistent(_) => self.skip_in(scope, "it is a storage, and no tensor")?,
            Node::Call(call) => mark = self.call(call, scope)?,
        }
        self.depth -= 1;
        self.marks[id.0 as usize] = mark;
        Ok(())
    }

    fn child(&mut self, key: Cow<'a, str>, id: Id, scope: Scope) -> Result<()> {
        self.catalog.keys.push(key);
        self.visit(id, scope)?;
        self.catalog.keys.pop();
        Ok(())
    }

    fn items(&mut self, items: &[Id], scope: Scope) -> Result<()> {
        let pickle = self.pickle;
        if scope == Scope::Plain && items.iter().all(|&id| is_scalar(&pickle[id])) {
            self.catalog.steps(items.len())?;
            let text_len = items.iter().map(|&id| text_len(pickle, id)).sum();
            let list = || MetadataValue::List(items.iter().map(|&id| scalar(pickle, id)).collect());
            return self.catalog.value(items.len(), text_len, list);
        }
        let mut items = items.iter().enumerate();
        items.try_for_each(|(index, &id)| self.child(index.to_string().into(), id, scope))
    }

    fn pairs(&mut self, pairs: &[Id], scope: Scope) -> Result<()> {
        let mut pairs = pairs.as_chunks().0.iter().enumerate();
        pairs.try_for_each(|(index, &[key, id])| self.child(self.key(key, index), id, scope))
    }

    /// A key that has no short text, such as a tensor, goes by its position.
    fn key(&self, key: Id, index: usize) -> Cow<'a, str> {
        match &self.pickle[key] {
            Node::Text(text) => Cow::Borrowed(text),
            Node::Int(value) => value.to_string().into(),
            Node::Float(value) => format!("{value:?}").into(),
            Node::Bool(value) => if *value { "True" } else { "False" }.into(),
            Node::None => "None".into(),
            _ => format!("#{index}").into(),
        }
    }

    fn call(&mut self, call: &Call, scope: Scope) -> Result<Mark> {
        let pickle = self.pickle;
        let inside = if scope == Scope::Plain { Scope::Object } else { scope };
        let arguments = pickle.sequence(call.arguments).unwrap_or_default();
        let function = pickle.global(call.callable);
        // A tensor can have attributes, such as the scale of a quantised weight.
        let state = call.state.or(match (function, arguments) {
            (
                Some((_, "_rebuild_parameter_with_state" | "_rebuild_from_type_v2")),
                &[.., state],
            ) => Some(state),
            _ => None,
        });
        match (View::of(pickle, call), function, arguments) {
            (Some(Ok(view)), ..) if scope == Scope::Aside && self.catalog.has(&view) => {}
            (Some(view), ..) => self.catalog.tensor(view)?,
            (_, Some(("collections", "OrderedDict" | "defaultdict")), _) => {
                // Python 2 passes the items as an argument.
                for &pair in
                    arguments.first().and_then(|&id| pickle.sequence(id)).unwrap_or_default()
                {
                    self.catalog.steps(1)?;
                    self.pairs(pickle.sequence(pair).unwrap_or_default(), scope)?;
                }
                self.pairs(&call.pairs, scope)?;
            }
            (
                _,
                Some(
                    ("builtins" | "__builtin__", "set" | "frozenset")
                    | ("torch", "Size")
                    | ("torch.jit._pickle", _),
                ),
                &[contents, ..],
            ) => self.visit(contents, scope)?,
            _ => {
                if scope == Scope::Plain {
                    let class = self.class(match (function, arguments) {
                        (Some((_, "_rebuild_from_type_v2")), &[_, class, ..]) => class,
                        (Some((_, "_reconstructor")), &[class, ..]) => class,
                        _ => call.callable,
                    });
                    self.catalog.skip(format!(
                        "it is an object of {class}; any tensors in it are read under their own names"
                    ))?;
                }
                let before = self.catalog.tensor_count();
                self.pairs(&call.pairs, inside)?;
                self.items(&call.items, inside)?;
                let is_module = self.state(state, inside)?;
                self.items(arguments, Scope::Aside)?;
                let has_tensors = self.catalog.tensor_count() > before;
                return Ok(if is_module { Mark::Module } else { Mark::Visited { has_tensors } });
            }
        }
        self.state(state, inside).map(|_| Mark::Open)
    }

    /// Visits an object's attributes, and says whether they are a module's.
    fn state(&mut self, state: Option<Id>, scope: Scope) -> Result<bool> {
        let pickle = self.pickle;
        let is_dict = |id: &Id| matches!(pickle[*id], Node::Dict(_) | Node::None);
        // The second has the attributes that are kept in slots.
        let dicts = state.and_then(|id| pickle.sequence(id));
        let dicts = dicts.filter(|both| both.len() == 2 && both.iter().all(is_dict));
        let mut is_module = false;
        for &state in dicts.unwrap_or(state.as_slice()) {
            let Node::Dict(pairs) = &pickle[state] else {
                self.child("state".into(), state, scope)?;
                continue;
            };
            let pairs = pairs.as_chunks().0;
            let is_member = |key| pickle.text(key).is_some_and(|key| MODULE_MEMBERS.contains(&key));
            for &[_, members] in pairs.iter().filter(|&&[key, _]| is_member(key)) {
                is_module = true;
                self.visit(members, scope)?;
            }
            for (index, &[key, id]) in pairs.iter().enumerate().filter(|(_, it)| !is_member(it[0]))
            {
                self.child(self.key(key, index), id, if is_module { Scope::Aside } else { scope })?;
            }
        }
        Ok(is_module)
    }

    fn skip_in(&mut self, scope: Scope, reason: &str) -> Result<()> {
        if scope == Scope::Plain { self.catalog.skip(reason) } else { Ok(()) }
    }

    fn class(&self, id: Id) -> String {
        let global = self.pickle.global(id);
        global.map_or("a class".into(), |(module, name)| format!("`{module:.64}.{name:.64}`"))
    }
}

fn is_scalar(node: &Node) -> bool {
    matches!(node, Node::Bool(_) | Node::Int(_) | Node::Float(_) | Node::Text(_))
}

fn text_len(pickle: &Pickle, id: Id) -> u64 {
    pickle.text(id).map_or(0, |text| text.len() as u64)
}

fn scalar(pickle: &Pickle, id: Id) -> MetadataValue {
    match &pickle[id] {
        Node::Bool(value) => MetadataValue::Bool(*value),
        Node::Int(value) => MetadataValue::Int(*value),
        Node::Float(value) => MetadataValue::Float(*value),
        _ => MetadataValue::Text(pickle.text(id).unwrap_or_default().into()),
    }
}
