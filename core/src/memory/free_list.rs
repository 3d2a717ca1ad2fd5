//! Offset arithmetic for every pool: takes and frees ranges in constant time, and merges neighbours.
//!
//! The offset allocators on crates.io count in 32 bits, cannot grow or shrink, and have no place
//! for the fences that a free range carries.

use std::iter::successors;
use std::num::NonZeroU32;
use std::ops::Index;

use slab::Slab;

use super::bins::Bins;
use crate::order::Fences;

/// One more than a slab's key, so that a link to none takes no further room.
pub(crate) type NodeId = NonZeroU32;

pub(super) fn key(id: NodeId) -> usize {
    id.get() as usize - 1
}

pub(super) fn id_of(key: usize) -> NodeId {
    NodeId::MIN.saturating_add(key as u32)
}

/// How many nodes of a request's own class are tried before a larger class is split.
const CLASS_PROBES: usize = 4;

/// A range of one region, linked to its neighbours there.
pub(crate) struct Node {
    region: u32,
    pub offset: u64,
    pub size: u64,
    pub free: bool,
    /// Queued work that still uses a free range.
    pub uses: Fences,
    pub before: Option<NodeId>,
    pub after: Option<NodeId>,
    previous_in_bin: Option<NodeId>,
    next_in_bin: Option<NodeId>,
}

impl Node {
    pub fn region(&self) -> usize {
        self.region as usize
    }

    pub fn end(&self) -> u64 {
        self.offset + self.size
    }

    pub fn is_whole_region(&self) -> bool {
        self.before.is_none() && self.after.is_none()
    }

    fn taken(region: usize, offset: u64, size: u64) -> Self {
        Self {
            region: region as u32,
            offset,
            size,
            free: false,
            uses: Fences::default(),
            before: None,
            after: None,
            previous_in_bin: None,
            next_in_bin: None,
        }
    }
}

#[derive(Default)]
pub(crate) struct FreeList {
    nodes: Slab<Node>,
    bins: Bins,
}

impl Index<NodeId> for FreeList {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[key(id)]
    }
}

impl FreeList {
    /// Adds a region as one taken node.
    pub fn add_region(&mut self, region: usize, size: u64) -> NodeId {
        id_of(self.nodes.insert(Node::taken(region, 0, size)))
    }

    /// Forgets a free node that is a whole region.
    pub fn remove_region(&mut self, id: NodeId) -> Node {
        self.claim(id);
        self.nodes.remove(key(id))
    }

    /// A free node of at least `size`.
    pub fn find(&self, size: u64) -> Option<NodeId> {
        let class = Bins::class(size);
        let fits = |id: &NodeId| self[*id].size >= size;
        (self.class(class).take(CLASS_PROBES).find(fits))
            .or_else(|| self.bins.head(self.bins.above(class)?))
    }

    /// Makes [`find`](Self::find) see a node that fits, if its short search passed over one.
    pub fn promote_fit(&mut self, size: u64) -> Option<NodeId> {
        let id = self.class(Bins::class(size)).find(|&id| self[id].size >= size)?;
        self.claim(id);
        self.bin(id);
        Some(id)
    }

    /// Takes exactly `size`, with the fences of its earlier uses.
    pub fn take(&mut self, size: u64) -> Option<(NodeId, Fences)> {
        let id = self.find(size)?;
        Some((id, self.take_from(id, size)))
    }

    /// Takes the first `size` bytes of a free node, which keep its id.
    pub fn take_from(&mut self, id: NodeId, size: u64) -> Fences {
        self.claim(id);
        if let Some(rest) = self.split(id, size) {
            self.bin(rest);
        }
        std::mem::take(&mut self.node(id).uses)
    }

    /// Frees a taken node, and merges it with free neighbours.
    pub fn give(&mut self, mut id: NodeId, uses: Fences) {
        self.node(id).uses = uses;
        if let Some(after) = self[id].after.filter(|&after| self[after].free) {
            self.claim(after);
            self.join(id, after);
        }
        if let Some(before) = self[id].before.filter(|&before| self[before].free) {
            self.claim(before);
            self.join(before, id);
            id = before;
        }
        self.bin(id);
    }

    /// The free nodes of at least `size`, smaller classes first.
    pub fn free_at_least(&self, size: u64) -> impl Iterator<Item = NodeId> + '_ {
        let classes = successors(Some(Bins::class(size)), |&class| self.bins.above(class));
        classes.flat_map(|class| self.class(class)).filter(move |&id| self[id].size >= size)
    }

    /// Turns a free node into a taken one.
    pub fn claim(&mut self, id: NodeId) {
        let node = self.node(id);
        debug_assert!(node.free);
        node.free = false;
        let previous = node.previous_in_bin;
        let next = node.next_in_bin;
        let size = node.size;
        match previous {
            Some(previous) => self.node(previous).next_in_bin = next,
            None => self.bins.set_head(Bins::class(size), next),
        }
        if let Some(next) = next {
            self.node(next).previous_in_bin = previous;
        }
    }

    /// Cuts a taken node down to `size`, and returns the rest as another taken node.
    pub fn split(&mut self, id: NodeId, size: u64) -> Option<NodeId> {
        let node = &self[id];
        if node.size == size {
            return None;
        }
        let after = node.after;
        let rest = Node::taken(node.region(), node.offset + size, node.size - size);
        let rest = Node { uses: node.uses.clone(), before: Some(id), after, ..rest };
        let rest = id_of(self.nodes.insert(rest));
        let node = self.node(id);
        (node.size, node.after) = (size, Some(rest));
        if let Some(after) = after {
            self.node(after).before = Some(rest);
        }
        Some(rest)
    }

    /// Merges a taken node into the taken node before it.
    pub fn join(&mut self, first: NodeId, second: NodeId) {
        let second = self.nodes.remove(key(second));
        let node = self.node(first);
        node.size += second.size;
        node.after = second.after;
        node.uses.merge(&second.uses);
        if let Some(after) = second.after {
            self.node(after).before = Some(first);
        }
    }

    fn bin(&mut self, id: NodeId) {
        let class = Bins::class(self[id].size);
        let head = self.bins.head(class);
        let node = self.node(id);
        (node.free, node.previous_in_bin, node.next_in_bin) = (true, None, head);
        if let Some(head) = head {
            self.node(head).previous_in_bin = Some(id);
        }
        self.bins.set_head(class, Some(id));
    }

    fn class(&self, class: usize) -> impl Iterator<Item = NodeId> + '_ {
        successors(self.bins.head(class), |&id| self[id].next_in_bin)
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[key(id)]
    }
}
