//! Runs the built-in shaders, in pieces that fit a binding.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tensorferry_core::__private::{CrcPlan, Preparation, Routine};
use tensorferry_core::backend::{ALIGNMENT, Span, StridedCopy};
use tensorferry_core::{GIB, Result};
use wgpu::{BufferUsages, CommandEncoder, ComputePipeline};

use crate::codec::Codec;
use crate::context::Context;
use crate::memory::{create_buffer, device_buffer_of};

const THREADS: u64 = 256;
/// With this many groups, a piece stays far below the 65,535 loop iterations that Mesa allows.
const MAX_GROUPS: u64 = 1024;
const LARGEST_PIECE: u64 = GIB;
/// A strided copy has more loops within each iteration, so it takes fewer elements at once.
const MAX_ELEMENTS: u64 = 1 << 26;
const MAX_STRIDED_GROUPS: u64 = 8192;
/// As many as the 16 KiB of a uniform hold.
const MAX_STARTS: usize = 2000;
const TILE: u64 = 64;

/// A shader with two storage bindings and a uniform, compiled on first use.
pub(crate) struct Shader {
    source: String,
    entry: &'static str,
    pipeline: OnceLock<ComputePipeline>,
}

/// What `strided.wgsl` is compiled for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Variant {
    is_tiled: bool,
    formats: [u32; 2],
    widths: [u64; 2],
    /// The elements per word.
    pack: u64,
}

impl Variant {
    /// The destination's span starts at `offset` in its buffer.
    fn of(context: &Context, copy: &StridedCopy, offset: u64) -> Self {
        let pack = elements_per_word(copy, offset);
        // A tile holds words.
        let room = u64::from(context.limits.max_compute_workgroup_storage_size);
        let is_tiled = copy.is_transpose()
            && (copy.is_cast() || copy.widths()[0] <= 4)
            && TILE * TILE / pack * 4 <= room;
        Self { is_tiled, formats: copy.formats(), widths: copy.widths(), pack }
    }
}

pub(crate) struct Shaders {
    copy: Arc<Shader>,
    crc32c: Arc<Shader>,
    pub codec: Arc<Codec>,
    strided: HashMap<Variant, Arc<Shader>>,
}

impl Shaders {
    pub fn new() -> Self {
        Self {
            copy: Shader::new(include_str!("shaders/copy.wgsl").into(), "main"),
            crc32c: Shader::new(include_str!("shaders/crc32c.wgsl").into(), "main"),
            codec: Arc::new(Codec::new()),
            strided: HashMap::new(),
        }
    }

    pub fn preparation(
        &mut self,
        context: &Arc<Context>,
        routine: Routine<'_>,
    ) -> Option<Preparation> {
        let shader = match routine {
            Routine::Checksum => &self.crc32c,
            Routine::Codec => return self.codec.preparation(context),
            Routine::Copy => &self.copy,
            Routine::Strided(copy) => self.strided(Variant::of(context, copy, 0)),
        };
        let shader = shader.pipeline.get().is_none().then(|| shader.clone())?;
        let context = context.clone();
        Some(Box::new(move || drop(shader.pipeline(&context))))
    }

    fn strided(&mut self, variant: Variant) -> &Arc<Shader> {
        let Variant { is_tiled, formats: [from, to], widths: [from_width, to_width], pack } =
            variant;
        self.strided.entry(variant).or_insert_with(|| {
            let source = format!(
                "const FORMATS = vec2({from}u, {to}u); const WIDTHS = vec2({from_width}u, {to_width}u); const PACK = {pack}u;\n{}",
                include_str!("shaders/strided.wgsl")
            );
            Shader::new(source, if is_tiled { "tiles" } else { "elements" })
        })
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

    pub fn copy_strided(
        &mut self,
        context: &Context,
        encoder: &mut CommandEncoder,
        spans: [&Span; 2],
        copy: &StridedCopy,
    ) -> Result<()> {
        let too_large = |copy: &StridedCopy| {
            let at_once = copy.starts.len().min(MAX_STARTS) as u64 * copy.box_len();
            let is_unbindable = |&side: &usize| {
                let extent = copy.extent(side);
                extent.end - extent.start > largest_piece(context)
            };
            (0..2).find(is_unbindable).or((at_once > MAX_ELEMENTS).then_some(1))
        };
        for copy in copy.clone().split(too_large) {
            let extents = [0, 1].map(|side| copy.extent(side));
            let [src, dst] = [0, 1]
                .map(|it| spans[it].part(extents[it].start, extents[it].end - extents[it].start));
            let first = [src.offset(), dst.offset()].map(|offset| offset % ALIGNMENT);
            let in_binding = |start: &[u64; 2]| {
                [0, 1].map(|it| (start[it] - extents[it].start + first[it]) as u32)
            };
            let starts: Vec<_> = copy.starts.iter().map(in_binding).collect();
            let variant = Variant::of(context, &copy, spans[1].offset());
            let (per_box, per_group) = match variant.is_tiled {
                true => (copy.tiles(TILE), 1),
                false => (copy.box_len() / variant.pack, THREADS),
            };
            let shader = self.strided(variant);
            for starts in starts.chunks(MAX_STARTS) {
                let count = starts.len() as u64 * per_box;
                let parameters = describe(&copy, starts, count);
                let groups = count.div_ceil(per_group).min(MAX_STRIDED_GROUPS);
                shader.run(
                    context,
                    encoder,
                    [binding(&src)?, binding(&dst)?],
                    &parameters,
                    groups,
                )?;
            }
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
    pub fn new(source: String, entry: &'static str) -> Arc<Self> {
        Arc::new(Self { source, entry, pipeline: OnceLock::new() })
    }

    pub fn pipeline(&self, context: &Context) -> Result<&ComputePipeline> {
        if let Some(pipeline) = self.pipeline.get() {
            return Ok(pipeline);
        }
        let source = wgpu::ShaderSource::Wgsl(self.source.as_str().into());
        // They write their shared memory before they read it. Zeroing it is a store for each word on GL,
        // which takes Mesa minutes to compile.
        let options = wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        };
        let (made, _) =
            context.catching(|| Ok(context.pipeline(source, Some(self.entry), None, options)))?;
        Ok(self.pipeline.get_or_init(|| made))
    }

    pub fn run(
        &self,
        context: &Context,
        encoder: &mut CommandEncoder,
        [first, second]: [wgpu::BindingResource<'_>; 2],
        parameters: &[u32],
        groups: u64,
    ) -> Result<()> {
        let pipeline = self.pipeline(context)?;
        let size = (size_of_val(parameters) as u64).next_multiple_of(16);
        let uniform = create_buffer(context, size, BufferUsages::UNIFORM | BufferUsages::COPY_DST);
        context.queue.write_buffer(&uniform, 0, bytemuck::cast_slice(parameters));
        let entries = [(0, first), (1, second), (2, uniform.as_entire_binding())];
        let entries = entries.map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource });
        let bind_group = context.bind_group(&pipeline.get_bind_group_layout(0), &entries);
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &bind_group, &[]);
        pass.dispatch_workgroups(groups as u32, 1, 1);
        Ok(())
    }
}

/// How many elements a thread can write together, because they always fill a word of the destination.
fn elements_per_word(copy: &StridedCopy, offset: u64) -> u64 {
    let [_, width] = copy.widths();
    let (last, outer) = copy.axes.split_last().expect("a copy has axes");
    let outer = outer.iter().filter(|axis| axis.len > 1).map(|axis| axis.strides[1] as u64);
    let mut offsets =
        outer.chain(copy.starts.iter().map(|start| offset + start[1])).chain([last.len * width]);
    let is_in_words = last.strides[1] == width as i64 && offsets.all(|it| it.is_multiple_of(4));
    if is_in_words { 4u64.div_ceil(width) } else { 1 }
}

/// The uniform of `strided.wgsl`.
fn describe(copy: &StridedCopy, starts: &[[u32; 2]], count: u64) -> Vec<u32> {
    let mut words = vec![copy.axes.len() as u32, count as u32, 0, 0];
    let starts_at = words.len() + 4 * StridedCopy::MAX_AXES;
    for axis in copy.axes.iter().rev() {
        words.extend([axis.strides[0] as u32, axis.strides[1] as u32, axis.len as u32, 0]);
    }
    words.resize(starts_at, 0);
    words.extend(starts.as_flattened());
    words.resize(starts_at + 2 * MAX_STARTS, 0);
    words
}

/// What fits a binding, after [`binding`] has widened it.
pub(crate) fn largest_piece(context: &Context) -> u64 {
    let limit = context.limits.max_storage_buffer_binding_size.min(LARGEST_PIECE);
    limit / ALIGNMENT * ALIGNMENT - 2 * ALIGNMENT
}

fn pieces(context: &Context, size: u64) -> impl Iterator<Item = Range<u64>> + use<> {
    let step = largest_piece(context);
    (0..size).step_by(step as usize).map(move |start| start..size.min(start + step))
}

/// Binds a span, widened at both ends. That stays within its tensor's block.
pub(crate) fn binding(span: &Span) -> Result<wgpu::BindingResource<'_>> {
    let offset = span.offset() / ALIGNMENT * ALIGNMENT;
    // An application's buffer may end sooner.
    let end = (span.offset() + span.size()).next_multiple_of(16).min(span.region().size() / 4 * 4);
    let size = wgpu::BufferSize::new(end - offset);
    Ok(wgpu::BindingResource::Buffer(wgpu::BufferBinding {
        buffer: device_buffer_of(span)?,
        offset,
        size,
    }))
}
