//! Whole trees of tensors, up and down.

use std::fmt;

use super::{HostTensor, Tensor};
use crate::device::Device;
use crate::error::Result;
use crate::order::Completion;
use crate::shape::{DType, Element, IntoShape, Layout, Tree, dtype_of};

/// Borrowed host data with a dtype and a shape: a leaf of a tree to upload.
#[derive(Clone)]
pub struct HostSlice<'a> {
    pub(super) layout: Layout,
    pub(super) bytes: &'a [u8],
}

impl<'a> HostSlice<'a> {
    layout_accessors!();

    /// Checks that `values` fill `shape`.
    pub fn new<T: Element>(values: &'a [T], shape: impl IntoShape) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(values), dtype_of::<T>(), shape)
    }

    /// The same, from the bytes of any dtype.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType, shape: impl IntoShape) -> Result<Self> {
        let layout = Layout::new(dtype, shape)?;
        layout.check_whole(bytes.len() as u64)?;
        Ok(Self { layout, bytes })
    }

    fn layout(&self) -> &Layout {
        &self.layout
    }
}

impl fmt::Debug for HostSlice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostSlice({})", self.layout)
    }
}

impl Device {
    /// Uploads the leaves, as [`upload_many`](Self::upload_many) does, into a tree of the same form.
    pub fn upload_tree<'a>(&self, tree: &'a Tree<HostSlice<'_>>) -> Completion<'a, Tree<Tensor>> {
        self.lazily(with_leaves(tree, self.upload_many(tree.leaves())))
    }

    /// Downloads the leaves, as [`download_many`](Self::download_many) does, into a tree of the same form.
    pub fn download_tree<'a>(&self, tree: &'a Tree<Tensor>) -> Completion<'a, Tree<HostTensor>> {
        self.lazily(with_leaves(tree, self.download_many(tree.leaves())))
    }
}

async fn with_leaves<T, U>(tree: &Tree<T>, leaves: Completion<'_, Vec<U>>) -> Result<Tree<U>> {
    tree.check_depth()?;
    Ok(tree.with_leaves(leaves.await?))
}
