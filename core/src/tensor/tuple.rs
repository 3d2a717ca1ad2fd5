//! Trees of tensors with index tables on the device.

use std::collections::BTreeSet;
use std::fmt;

use super::{Lease, Tensor, Value};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::order::Completion;
use crate::portable::BoxFuture;
use crate::shape::{DType, Layout, Tree, not_a_tuple, past_the_end, taken_already};
use crate::transfer::Input;
use crate::{mover, ops};

/// A piece of device memory that a [`Tuple`] leads to: a leaf or a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct DeviceBuffer {
    /// The address on the device.
    pub address: u64,
    /// The logical size in bytes.
    pub size: u64,
}

/// A tuple that is laid out on the device, so that a kernel takes it as one argument.
///
/// Its table is an array of 64-bit addresses, one for each element. That of a nested tuple is the
/// address of its own table. That of an empty tensor, an empty tuple or a hole is 0.
///
/// It leases all of its leaves and tables.
pub struct Tuple {
    pub(crate) table: Lease,
    pub(crate) elements: Vec<TupleElement>,
}

/// One element of a [`Tuple`].
#[derive(Debug)]
#[non_exhaustive]
pub enum TupleElement {
    /// A tensor.
    Leaf(Lease),
    /// A nested tuple.
    Tuple(Tuple),
    /// Where an element was taken.
    Hole,
}

impl TupleElement {
    fn buffer(&self) -> Option<DeviceBuffer> {
        let lease = match self {
            Self::Leaf(lease) => lease,
            Self::Tuple(tuple) => &tuple.table,
            Self::Hole => return None,
        };
        lease.buffer()
    }
}

impl Device {
    /// Leases the leaves of `tree`, which must be a tuple, and writes its index tables.
    ///
    /// This needs [`Capabilities::addresses`](crate::Capabilities::addresses), which wgpu lacks.
    pub fn lay_out<'a>(&self, tree: &'a Tree<Tensor>) -> Completion<'a, Tuple> {
        let device = self.clone();
        self.lazily(async move {
            tree.check_depth()?;
            let Tree::Tuple(elements) = tree else { return Err(not_a_tuple(&[])) };
            if !device.capabilities().addresses {
                let message = format!("{} has no addresses to put in a tuple's table", device.id());
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            let leaves: Vec<_> = tree.leaves().cloned().collect();
            leaves.iter().try_for_each(|leaf| device.check_is(leaf.device(), "a leaf"))?;
            let mut leases = Lease::all(&device, leaves).await?.into_iter();
            build(&device, elements, &mut leases).await
        })
    }
}

fn build<'a>(
    device: &'a Device,
    trees: &'a [Tree<Tensor>],
    leases: &'a mut std::vec::IntoIter<Lease>,
) -> BoxFuture<'a, Result<Tuple>> {
    Box::pin(async move {
        let mut elements = Vec::with_capacity(trees.len());
        for tree in trees {
            elements.push(match tree {
                Tree::Leaf(_) => leases.next().map_or(TupleElement::Hole, TupleElement::Leaf),
                Tree::Tuple(trees) => TupleElement::Tuple(build(device, trees, leases).await?),
                Tree::Hole => TupleElement::Hole,
            });
        }
        let table =
            Tensor::new(Value::blank(device.clone(), Layout::new(DType::U64, [elements.len()])?));
        let table = table.lease().await?;
        let addresses =
            elements.iter().map(|element| element.buffer().map_or(0, |buffer| buffer.address));
        write_entries(&table, 0, &addresses.collect::<Vec<_>>()).await?;
        Ok(Tuple { table, elements })
    })
}

/// The table's tensor is never handed out, so its tuple is its only writer.
async fn write_entries(table: &Lease, first: usize, addresses: &[u64]) -> Result<()> {
    let storage = table.tensor.0.storage();
    let entries: Vec<_> = addresses
        .iter()
        .map(|&address| storage.mover.link.manager.encode_address(address))
        .collect();
    let bytes = entries.as_flattened();
    ops::write(storage, 8 * first as u64, bytes.len() as u64, Input::slice(bytes)).await
}

impl Tuple {
    /// The device that it lies on.
    pub fn device(&self) -> &Device {
        self.table.tensor.device()
    }

    /// Its own elements.
    pub fn elements(&self) -> &[TupleElement] {
        &self.elements
    }

    /// Its tensors, as a plain tree.
    pub fn tensors(&self) -> Tree<Tensor> {
        self.leases().map(|lease| lease.tensor.clone())
    }

    /// Its table. An empty tuple has none.
    pub fn table(&self) -> Option<DeviceBuffer> {
        self.table.buffer()
    }

    /// The nested tuple that `path` leads to. Anything else there is an error.
    pub fn get(&self, path: &[usize]) -> Result<&Self> {
        path.iter().try_fold(self, |tuple, &index| match tuple.elements.get(index) {
            Some(TupleElement::Tuple(inner)) => Ok(inner),
            Some(_) => Err(not_a_tuple(path)),
            None => Err(past_the_end(path, tuple.elements.len())),
        })
    }

    /// Reads the table back from the device. That is a shallow copy: each element's buffer, and
    /// `None` for those that have none.
    pub fn read_table(&self) -> Completion<'_, Vec<Option<DeviceBuffer>>> {
        self.device().lazily(async move {
            let bytes = self.table.tensor.to_bytes().await?;
            let link = &self.device().mover().link;
            let addresses =
                bytes.as_chunks().0.iter().map(|&entry| link.manager.decode_address(entry));
            let buffers = addresses.zip(&self.elements).map(|(address, element)| {
                let size = element.buffer().map_or(0, |buffer| buffer.size);
                (address != 0).then_some(DeviceBuffer { address, size })
            });
            Ok(buffers.collect())
        })
    }

    /// Reads every table back, and gathers the distinct buffers that they lead to, with the tables
    /// themselves.
    pub fn buffers(&self) -> Completion<'_, BTreeSet<DeviceBuffer>> {
        self.device().lazily(async move {
            let mut buffers = BTreeSet::from_iter(self.table());
            for tuple in self.with_nested() {
                buffers.extend(tuple.read_table().await?.into_iter().flatten());
            }
            Ok(buffers)
        })
    }

    /// Moves the element at `path` out, with its leases and tables, and leaves a hole. Only one
    /// entry of one table is written. Kernels that are queued already still see the element.
    pub fn take<'a>(&'a mut self, path: &'a [usize]) -> Completion<'a, TupleElement> {
        self.device().clone().lazily(async move {
            let (&index, above) = path
                .split_last()
                .ok_or_else(|| Error::invalid("a tuple cannot be taken out of itself"))?;
            let parent = self.get(above)?;
            match parent.elements.get(index) {
                None => return Err(past_the_end(path, parent.elements.len())),
                Some(TupleElement::Hole) => return Err(taken_already(path)),
                Some(_) => {}
            }
            // A computation that took this tuple may have steps left to queue.
            mover::promises_settled(parent.device().mover()).await;
            write_entries(&parent.table, index, &[0]).await?;
            let mut elements = &mut self.elements;
            for &step in above {
                let TupleElement::Tuple(inner) = &mut elements[step] else {
                    return Err(not_a_tuple(path));
                };
                elements = &mut inner.elements;
            }
            Ok(std::mem::replace(&mut elements[index], TupleElement::Hole))
        })
    }

    pub(crate) fn leases(&self) -> Tree<&Lease> {
        Tree::Tuple(
            self.elements
                .iter()
                .map(|element| match element {
                    TupleElement::Leaf(lease) => Tree::Leaf(lease),
                    TupleElement::Tuple(tuple) => tuple.leases(),
                    TupleElement::Hole => Tree::Hole,
                })
                .collect(),
        )
    }

    /// This tuple, and all tuples within it.
    pub(crate) fn with_nested(&self) -> Vec<&Self> {
        let mut tuples = vec![self];
        let mut next = 0;
        while let Some(&tuple) = tuples.get(next) {
            tuples.extend(tuple.elements.iter().filter_map(|element| match element {
                TupleElement::Tuple(inner) => Some(inner),
                _ => None,
            }));
            next += 1;
        }
        tuples
    }
}

impl fmt::Debug for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tuple")?;
        f.debug_list().entries(&self.elements).finish()
    }
}
