//! What ranks send, and its description for those who receive it.

use tensorferry_core::__private::{blank, check_depth};

use crate::formats::tensor_proto::Preamble;
use crate::{DType, Device, Error, ErrorKind, MAX_TREE_DEPTH, Result, Tensor, Tree};

/// A tensor, or a tree of them, on its way between the ranks of a [`Group`](crate::Group).
#[derive(Clone, Debug)]
pub struct Message {
    pub(super) tree: Tree<Tensor>,
    pub(super) is_dead: bool,
}

impl Message {
    /// A message that is dead in TensorFlow's sense, as the output of a branch that was not taken is.
    /// Only each tensor's `TensorProto` header travels. The receiver's tensors read as zeros, and
    /// take no memory until they are used.
    pub fn dead(tensors: impl Into<Self>) -> Self {
        Self { is_dead: true, ..tensors.into() }
    }

    /// Whether it was sent as [dead](Self::dead).
    pub fn is_dead(&self) -> bool {
        self.is_dead
    }

    /// Its tensors.
    pub fn into_tree(self) -> Tree<Tensor> {
        self.tree
    }

    /// Its one tensor. A tuple is an error.
    pub fn into_tensor(self) -> Result<Tensor> {
        self.tree.leaf(&[]).cloned().map_err(|error| error.context("the message is a tree"))
    }

    /// The tensors whose bytes travel.
    pub(super) fn live(&self) -> impl Iterator<Item = &Tensor> {
        self.tree.leaves().filter(|_| !self.is_dead)
    }

    /// The same, with the next of `tensors` for each of those.
    pub(super) fn with_live(self, tensors: &mut impl Iterator<Item = Tensor>) -> Self {
        match self.is_dead {
            true => self,
            false => self.tree.map(|_| tensors.next().expect("there is one for each")).into(),
        }
    }

    pub(super) fn describe(&self, device: &Device) -> Result<Description> {
        check_depth(&self.tree)?;
        if let Some(other) = self.tree.leaves().find(|tensor| tensor.device() != device) {
            let message = format!("{other:?} is not of the group's device: copy it there first");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let mut nodes = Vec::new();
        let mut stack = vec![&self.tree];
        while let Some(tree) = stack.pop() {
            let mut node = Node::default();
            match tree {
                Tree::Leaf(tensor) => {
                    node.header = Some(Preamble::new(tensor.dtype(), tensor.shape()));
                    node.dtype = tensor.dtype().name().into();
                }
                Tree::Tuple(elements) => {
                    node.elements = Some(elements.len() as u64);
                    stack.extend(elements.iter().rev());
                }
                _ => {}
            }
            nodes.push(node);
        }
        Ok(Description { is_dead: self.is_dead, nodes })
    }
}

impl From<Tree<Tensor>> for Message {
    fn from(tree: Tree<Tensor>) -> Self {
        Self { tree, is_dead: false }
    }
}

impl From<Tensor> for Message {
    fn from(tensor: Tensor) -> Self {
        Tree::Leaf(tensor).into()
    }
}

impl From<&Tensor> for Message {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Description {
    #[prost(bool, tag = "1")]
    is_dead: bool,
    /// Parents first.
    #[prost(message, repeated, tag = "2")]
    nodes: Vec<Node>,
}

/// A leaf, a tuple, or else a hole.
#[derive(Clone, PartialEq, prost::Message)]
struct Node {
    #[prost(message, optional, tag = "1")]
    header: Option<Preamble>,
    /// TensorFlow has no number for some.
    #[prost(string, tag = "2")]
    dtype: String,
    #[prost(uint64, optional, tag = "3")]
    elements: Option<u64>,
}

impl Description {
    /// Such a message, whose tensors are zeros and have no memory.
    pub fn blank(&self, device: &Device) -> Result<Message> {
        Ok(Message { tree: tree(&mut self.nodes.iter(), device, 0)?, is_dead: self.is_dead })
    }
}

fn tree(nodes: &mut std::slice::Iter<Node>, device: &Device, depth: usize) -> Result<Tree<Tensor>> {
    let node = nodes.next().filter(|_| depth <= MAX_TREE_DEPTH);
    match node.ok_or_else(|| Error::new(ErrorKind::Format, "the description is no tree"))? {
        Node { header: Some(header), dtype, .. } => {
            let shape = header.shape.clone().unwrap_or_default().to_shape()?;
            Ok(Tree::Leaf(blank(device, dtype.parse::<DType>()?, shape)?))
        }
        Node { elements: Some(count), .. } => (0..*count)
            .map(|_| tree(nodes, device, depth + 1))
            .collect::<Result<_>>()
            .map(Tree::Tuple),
        _ => Ok(Tree::Hole),
    }
}
