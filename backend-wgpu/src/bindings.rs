//! Where a launch's tensors lie, and what follows when the pool has put several in one buffer.

use std::borrow::Cow;

use tensorferry_core::Result;
use tensorferry_core::backend::Argument;
use wgpu::{BindGroupEntry, BindingResource, Buffer, BufferUsages, CommandEncoder};

use crate::context::Context;
use crate::memory::{create_buffer, device_buffer_of, release};
use crate::reflection::{StorageBinding, tensors};

struct Bound<'a> {
    binding: &'a StorageBinding,
    buffer: Cow<'a, Buffer>,
    offset: u64,
    size: u64,
}

impl Bound<'_> {
    fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && self.offset < other.offset + other.size
            && other.offset < self.offset + self.size
    }
}

/// The copy of an input, which is freed when this is dropped.
pub(crate) struct Aside {
    from: Buffer,
    offset: u64,
    copy: Buffer,
}

impl Aside {
    pub fn fill(&self, encoder: &mut CommandEncoder) {
        encoder.copy_buffer_to_buffer(&self.from, self.offset, &self.copy, 0, self.copy.size());
    }
}

impl Drop for Aside {
    fn drop(&mut self) {
        release(&self.copy);
    }
}

pub(crate) struct Bindings<'a>(Vec<Bound<'a>>);

impl<'a> Bindings<'a> {
    pub fn new(
        context: &Context,
        storage: &'a [StorageBinding],
        arguments: &'a [Argument],
    ) -> Result<Self> {
        let tensors: Vec<_> = tensors(arguments).collect();
        let bind = |binding: &'a StorageBinding| {
            let (buffer, offset, size) = match &tensors[binding.index as usize].span {
                Some(span) => (Cow::Borrowed(device_buffer_of(span)?), span.offset(), span.size()),
                // A binding cannot be empty.
                None => {
                    let size = binding.least_size;
                    (Cow::Owned(create_buffer(context, size, BufferUsages::STORAGE)), 0, size)
                }
            };
            Ok(Bound { binding, buffer, offset, size })
        };
        storage.iter().map(bind).collect::<Result<_>>().map(Self)
    }

    /// The position of an input that lies in the same buffer as an output.
    pub fn input_beside_an_output(&self) -> Option<usize> {
        let outputs = || self.0.iter().filter(|bound| bound.binding.writable);
        self.0.iter().position(|input| {
            !input.binding.writable && outputs().any(|output| output.buffer == input.buffer)
        })
    }

    /// Whether some bytes are bound twice.
    pub fn has_overlap(&self) -> bool {
        let earlier = |index| self.0[..index].iter();
        self.0.iter().enumerate().any(|(i, bound)| earlier(i).any(|other| bound.overlaps(other)))
    }

    /// Binds a copy of each input that lies beside an output. They are small, since only small tensors
    /// share a buffer.
    pub fn set_inputs_aside(&mut self, context: &Context) -> Vec<Aside> {
        let mut copies = Vec::new();
        while let Some(index) = self.input_beside_an_output() {
            let input = &mut self.0[index];
            let copy =
                create_buffer(context, input.size, BufferUsages::STORAGE | BufferUsages::COPY_DST);
            let from = std::mem::replace(&mut input.buffer, Cow::Owned(copy.clone())).into_owned();
            copies.push(Aside { from, offset: std::mem::take(&mut input.offset), copy });
        }
        copies
    }

    pub fn entries(&self) -> impl Iterator<Item = BindGroupEntry<'_>> {
        self.0.iter().map(|Bound { binding, buffer, offset, size }| {
            let offset = *offset;
            let size = wgpu::BufferSize::new(*size);
            let range = wgpu::BufferBinding { buffer, offset, size };
            BindGroupEntry { binding: binding.index, resource: BindingResource::Buffer(range) }
        })
    }
}
