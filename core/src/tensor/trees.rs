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
    layout: Layout,
    bytes: &'a [u8],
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
    /// Uploads every leaf, as [`upload`](Self::upload) does, into a tree of the same form.
    pub fn upload_tree<'a>(&self, tree: &'a Tree<HostSlice<'_>>) -> Completion<'a, Tree<Tensor>> {
        let device = self.clone();
        self.lazily(map_leaves(tree, move |leaf| {
            device.upload_bytes(leaf.bytes, leaf.dtype(), leaf.shape())
        }))
    }

    /// Downloads every leaf, as [`Tensor::to_host`] does, into a tree of the same form.
    pub fn download_tree<'a>(&self, tree: &'a Tree<Tensor>) -> Completion<'a, Tree<HostTensor>> {
        self.lazily(map_leaves(tree, |leaf| leaf.to_host()))
    }
}

async fn map_leaves<'a, T, U>(
    tree: &'a Tree<T>,
    transfer: impl Fn(&'a T) -> Completion<'a, U>,
) -> Result<Tree<U>> {
    tree.check_depth()?;
    let mut moved = Vec::new();
    for leaf in tree.leaves().collect::<Vec<_>>() {
        moved.push(transfer(leaf).await?);
    }
    Ok(tree.with_leaves(moved))
}
