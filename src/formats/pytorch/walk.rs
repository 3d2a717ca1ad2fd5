//! Names the tensors in a pickle by the keys that lead to them.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::pickle::{Call, Id, Node, Pickle};
use super::view::{Storages, View};
use crate::formats::blob::Blob;
use crate::formats::{Format, Listing, unsupported};
use crate::{ByteSize, ErrorKind, GIB, MIB, MetadataValue, Result};

const MAX_DEPTH: usize = 128;
/// A pickle can share a list among many others, so a few bytes can have more names than memory
/// holds. This bounds the time too, since a step that lists nothing has a cost.
const MAX_LISTING: u64 = 512 * MIB;
const STEP_COST: usize = 32;
const NAME_COST: usize = 256;
/// Views can repeat their storage's bytes. All together may have so many times the storages' size.
const MAX_EXPANSION: u64 = 1024;
/// What a module keeps in these is named as its `state_dict` names it.
const MODULE_MEMBERS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

pub(super) fn list(pickle: &Pickle, storages: &Storages, file: &Blob) -> Result<Listing> {
    let stored = storages.by_key.values().map(|storage| storage.len).sum::<u64>();
    let mut walk = Walk {
        pickle,
        storages,
        file,
        listing: Listing::new(Format::PyTorch),
        keys: Vec::new(),
        is_closed: vec![false; pickle.ids().len()],
        depth: 0,
        firsts: HashMap::new(),
        disputed: HashSet::new(),
        cost: 0,
        bytes_left: stored.saturating_mul(MAX_EXPANSION).max(GIB),
    };
    walk.visit(pickle.root, Scope::Plain)?;
    let Walk { mut listing, disputed, .. } = walk;
    for (key, _) in
        listing.metadata.extract_if(.., |key, _| disputed.contains(key)).collect::<Vec<_>>()
    {
        listing.skip(key, "two values have this name");
    }
    Ok(listing)
}

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    /// Only containers lead here, so everything is listed.
    Plain,
    /// Within an object that is listed as skipped, only arrays are.
    Object,
}

struct Walk<'a> {
    pickle: &'a Pickle,
    storages: &'a Storages,
    file: &'a Blob,
    listing: Listing,
    /// Those that lead to the current node.
    keys: Vec<Cow<'a, str>>,
    /// For each node, whether it is not to be entered: it is being visited, or has been once for all.
    is_closed: Vec<bool>,
    depth: usize,
    /// The first entry of each view.
    firsts: HashMap<View<'a>, usize>,
    disputed: HashSet<String>,
    cost: u64,
    bytes_left: u64,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, id: Id, scope: Scope) -> Result<()> {
        self.charge(STEP_COST)?;
        if self.is_closed[id.0 as usize] {
            return self
                .skip_in(scope, "it is an object that has another name too, or contains itself");
        } else if self.depth == MAX_DEPTH {
            return self.skip(format!("it is nested deeper than the limit of {MAX_DEPTH}"));
        }
        self.is_closed[id.0 as usize] = true;
        self.depth += 1;
        let pickle = self.pickle;
        let mut stays_closed = false;
        match &pickle[id] {
            Node::None => {}
            Node::Bool(_) | Node::Int(_) | Node::Float(_) | Node::Text(_)
                if scope == Scope::Object => {}
            Node::Bool(_) | Node::Int(_) | Node::Float(_) | Node::Text(_) => {
                let value = self.scalar(id)?.expect("it is one");
                self.note(value)?;
            }
            Node::Sequence(items) => self.items(items, scope)?,
            Node::Dict(pairs) => self.pairs(pairs, scope)?,
            Node::Opaque(what) => self.skip_in(scope, &format!("it is {what}"))?,
            Node::Global(..) => {
                self.skip_in(scope, &format!("it is Python's {}", self.class(id)))?
            }
            Node::Persistent(_) => self.skip_in(scope, "it is a storage, and no tensor")?,
            Node::Call(call) => match View::of(pickle, call) {
                Some(view) => self.tensor(view)?,
                None => {
                    stays_closed = !self.container(call, scope)? && !self.object(call, scope)?
                }
            },
        }
        self.depth -= 1;
        // Objects refer to one another freely, and the paths through such a graph are countless.
        self.is_closed[id.0 as usize] = stays_closed;
        Ok(())
    }

    fn child(&mut self, key: Cow<'a, str>, id: Id, scope: Scope) -> Result<()> {
        self.keys.push(key);
        self.visit(id, scope)?;
        self.keys.pop();
        Ok(())
    }

    fn items(&mut self, items: &[Id], scope: Scope) -> Result<()> {
        if scope == Scope::Plain {
            let scalars = items.iter().map(|&id| self.scalar(id)).collect::<Result<Option<_>>>()?;
            if let Some(scalars) = scalars {
                return self.note(MetadataValue::List(scalars));
            }
        }
        (0..)
            .zip(items)
            .try_for_each(|(index, &id)| self.child(format!("{index}").into(), id, scope))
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

    /// Visits a call that makes one of Python's containers, and says whether it is one.
    fn container(&mut self, call: &Call, scope: Scope) -> Result<bool> {
        let pickle = self.pickle;
        let arguments = pickle.sequence(call.arguments).unwrap_or_default();
        match (pickle.global(call.callable), arguments) {
            (Some(("collections", "OrderedDict" | "defaultdict")), _) => {
                // Python 2 passes the items as an argument.
                for &pair in
                    arguments.first().and_then(|&id| pickle.sequence(id)).unwrap_or_default()
                {
                    self.charge(STEP_COST)?;
                    self.pairs(pickle.sequence(pair).unwrap_or_default(), scope)?;
                }
                self.pairs(&call.pairs, scope)?;
                // A `state_dict` has its modules' versions here.
                call.state.map_or(Ok(()), |state| self.visit(state, Scope::Object))?;
            }
            (
                Some(
                    ("builtins" | "__builtin__", "set" | "frozenset")
                    | ("torch", "Size")
                    | ("torch.jit._pickle", _),
                ),
                &[contents, ..],
            ) => self.visit(contents, scope)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Lists an object as skipped, and finds the tensors in it. Says whether it is a module, which
    /// has a name for each of its places in a model.
    fn object(&mut self, call: &Call, scope: Scope) -> Result<bool> {
        let pickle = self.pickle;
        if scope == Scope::Plain {
            let class = self.class(call.callable);
            self.skip(format!("it would be made by {class}, so only tensors in it are read"))?;
        }
        let mut is_module = false;
        // Many classes save their contents in two of these ways.
        if !call.pairs.is_empty() || !call.items.is_empty() {
            self.pairs(&call.pairs, Scope::Object)?;
            self.items(&call.items, Scope::Object)?;
        } else if let Some(state) = call.state.or_else(|| subclass_state(pickle, call)) {
            let is_dict = |id: &Id| matches!(pickle[*id], Node::Dict(_) | Node::None);
            // The second has the attributes that are kept in slots.
            let dicts = pickle.sequence(state).filter(|it| it.len() == 2 && it.iter().all(is_dict));
            for &state in dicts.unwrap_or(&[state]) {
                match &pickle[state] {
                    Node::Dict(pairs) => is_module |= self.attributes(pairs)?,
                    _ => self.child("state".into(), state, Scope::Object)?,
                }
            }
        } else if let Some(arguments) = pickle.sequence(call.arguments) {
            self.items(arguments, Scope::Object)?;
        }
        Ok(is_module)
    }

    /// Says whether they are a module's.
    fn attributes(&mut self, pairs: &[Id]) -> Result<bool> {
        let mut is_module = false;
        for pair @ &[key, id] in pairs.as_chunks().0 {
            if self.pickle.text(key).is_some_and(|key| MODULE_MEMBERS.contains(&key)) {
                is_module = true;
                self.visit(id, Scope::Object)?;
            } else {
                self.pairs(pair, Scope::Object)?;
            }
        }
        Ok(is_module)
    }

    fn tensor(&mut self, view: Result<View<'a>>) -> Result<()> {
        let name = self.name()?;
        let entry =
            view.and_then(|view| Ok((view.entry(name.clone(), self.storages, self.file)?, view)));
        let (mut entry, view) = match entry {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return self.skip(error.to_string());
            }
            entry => entry.map_err(|error| error.context(format_args!("tensor {name:?}")))?,
        };
        let Some(left) = self.bytes_left.checked_sub(entry.byte_len()) else {
            return self.skip(format!(
                "with it, the views are above the limit of {MAX_EXPANSION} times their storages' size"
            ));
        };
        self.bytes_left = left;
        let entries = &mut self.listing.entries;
        let first = *self.firsts.entry(view).or_insert(entries.len());
        if let Some(first) = entries.get_mut(first) {
            entry.tie = Some(first.tie.get_or_insert_with(|| first.name.as_str().into()).clone());
        }
        entries.push(entry);
        self.charge(STEP_COST * self.listing.entries.last().map_or(0, |it| it.shape.rank()))
    }

    fn scalar(&mut self, id: Id) -> Result<Option<MetadataValue>> {
        self.charge(STEP_COST + self.pickle.text(id).map_or(0, str::len))?;
        Ok(Some(match &self.pickle[id] {
            Node::Bool(value) => MetadataValue::Bool(*value),
            Node::Int(value) => MetadataValue::Int(*value),
            Node::Float(value) => MetadataValue::Float(*value),
            Node::Text(text) => MetadataValue::Text(text.to_string()),
            _ => return Ok(None),
        }))
    }

    fn note(&mut self, value: MetadataValue) -> Result<()> {
        let name = self.name()?;
        if self.listing.metadata.insert(name.clone(), value).is_some() {
            self.disputed.insert(name);
        }
        Ok(())
    }

    fn skip_in(&mut self, scope: Scope, reason: &str) -> Result<()> {
        if scope == Scope::Plain { self.skip(reason.into()) } else { Ok(()) }
    }

    fn skip(&mut self, reason: String) -> Result<()> {
        let name = self.name()?;
        self.listing.skip(name, reason);
        Ok(())
    }

    fn name(&mut self) -> Result<String> {
        self.charge(
            self.keys.iter().fold(NAME_COST, |all, key| all.saturating_add(key.len() + 1)),
        )?;
        Ok(if self.keys.is_empty() { self.file.stem() } else { self.keys.join(".") })
    }

    fn class(&self, id: Id) -> String {
        let global = self.pickle.global(id);
        global.map_or("a class".into(), |(module, name)| format!("`{module:.64}.{name:.64}`"))
    }

    fn charge(&mut self, cost: usize) -> Result<()> {
        self.cost += cost as u64;
        if self.cost <= MAX_LISTING {
            return Ok(());
        }
        let limit = ByteSize(MAX_LISTING);
        Err(unsupported(format_args!("the list of what it holds is above the limit of {limit}")))
    }
}

/// The attributes of a tensor's subclass, which for a quantised weight are its inner tensors.
fn subclass_state(pickle: &Pickle, call: &Call) -> Option<Id> {
    match (pickle.global(call.callable)?, pickle.sequence(call.arguments)?) {
        (("torch._tensor", "_rebuild_from_type_v2"), &[.., state]) => Some(state),
        _ => None,
    }
}
