//! Runs the built-in shaders, in pieces that fit a binding.

use std::ops::Range;

use tensorferry_core::__private::CrcPlan;
use tensorferry_core::backend::{ALIGNMENT, Span};
use tensorferry_core::{GIB, Result};
use wgpu::{BufferUsages, CommandEncoder, ComputePipeline};

use crate::context::Context;
use crate::memory::{create_buffer, device_buffer_of};

const THREADS: u64 = 256;
/// With this many groups, a piece stays far below the 65,535 loop iterations that Mesa allows.
const MAX_GROUPS: u64 = 1024;
const LARGEST_PIECE: u64 = GIB;

/// A shader with two storage bindings and a uniform, compiled on first use.
struct Shader {
    source: &'static str,
    pipeline: Option<ComputePipeline>,
}

pub(crate) struct Shaders {
    copy: Shader,
    crc32c: Shader,
}

impl Shaders {
    pub fn new() -> Self {
        let shader = |source| Shader { source, pipeline: None };
        Self {
            copy: shader(include_str!("shaders/copy.wgsl")),
            crc32c: shader(include_str!("shaders/crc32c.wgsl")),
        }
    }

    pub fn copy(
        &mut self,
        context: &Context,
        encoder: &mut CommandEncoder,
        src: &Span,
        dst: &Span,
    ) -> Result<()> {
        for piece in pieces(context, src.size()) {
            let size = piece.end - piece.start;
            let src = src.part(piece.start, size);
            let dst = dst.part(piece.start, size);
            let parameters = [src.offset() % ALIGNMENT, dst.offset() % ALIGNMENT, size]
                .map(|value| value as u32);
            let groups = size.div_ceil(16 * THREADS).min(MAX_GROUPS);
            self.copy.run(
                context,
                encoder,
                [binding(&src)?, binding(&dst)?],
                &parameters,
                groups,
            )?;
        }
        Ok(())
    }

    /// Returns a buffer whose 4 bytes will be the checksum.
    pub fn checksum(
        &mut self,
        context: &Context,
        encoder: &mut CommandEncoder,
        src: &Span,
    ) -> Result<wgpu::Buffer> {
        // A software adapter has few cores to fill, and pays dearly for each thread's fixed work.
        let vectors_per_thread = if context.is_software() { 512 } else { 16 };
        let sum = create_buffer(context, 4, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        for piece in pieces(context, src.size()) {
            let data = src.part(piece.start, piece.end - piece.start);
            let groups = data.size().div_ceil(16 * THREADS * vectors_per_thread).min(MAX_GROUPS);
            let plan = CrcPlan::new(piece, src.size(), groups * THREADS);
            let parameters =
                [plan.vectors as u32, plan.tail_bytes, plan.stride, plan.finish, plan.constant];
            self.crc32c.run(
                context,
                encoder,
                [binding(&data)?, sum.as_entire_binding()],
                &parameters,
                groups,
            )?;
        }
        Ok(sum)
    }
}

impl Shader {
    fn run(
        &mut self,
        context: &Context,
        encoder: &mut CommandEncoder,
        [first, second]: [wgpu::BindingResource<'_>; 2],
        parameters: &[u32],
        groups: u64,
    ) -> Result<()> {
        let compile =
            || Ok(context.pipeline(wgpu::ShaderSource::Wgsl(self.source.into()), None, None));
        let pipeline = match &mut self.pipeline {
            Some(pipeline) => pipeline,
            empty => empty.insert(context.catching(compile)?.0),
        };
        let size = (size_of_val(parameters) as u64).next_multiple_of(16);
        let uniform = create_buffer(context, size, BufferUsages::UNIFORM | BufferUsages::COPY_DST);
        context.queue.write_buffer(&uniform, 0, bytemuck::cast_slice(parameters));
        let entries = [(0, first), (1, second), (2, uniform.as_entire_binding())];
        let entries = entries.map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource });
        context.dispatch(
            encoder,
            pipeline,
            &pipeline.get_bind_group_layout(0),
            &entries,
            [groups as u32, 1, 1],
        );
        Ok(())
    }
}

/// Cuts `size` bytes so that each piece fits a binding, after [`binding`] has widened it.
fn pieces(context: &Context, size: u64) -> impl Iterator<Item = Range<u64>> + use<> {
    let limit = context.limits.max_storage_buffer_binding_size.min(LARGEST_PIECE);
    let step = limit / ALIGNMENT * ALIGNMENT - 2 * ALIGNMENT;
    (0..size).step_by(step as usize).map(move |start| start..size.min(start + step))
}

/// Binds a span, widened at both ends. That stays within its tensor's block.
fn binding(span: &Span) -> Result<wgpu::BindingResource<'_>> {
    let offset = span.offset() / ALIGNMENT * ALIGNMENT;
    let size = wgpu::BufferSize::new((span.offset() + span.size()).next_multiple_of(16) - offset);
    Ok(wgpu::BindingResource::Buffer(wgpu::BufferBinding {
        buffer: device_buffer_of(span)?,
        offset,
        size,
    }))
}
