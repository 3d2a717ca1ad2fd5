//! A user's kernel, compiled for a device.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use tensorferry_core::__private::outcome_of;
use tensorferry_core::backend::{Argument, Program, Signal};
use tensorferry_core::{Error, ErrorKind, Result};
use wgpu::{BindGroupEntry, Buffer, BufferBindingType, BufferUsages};

use crate::Source;
use crate::bindings::Bindings;
use crate::context::{Context, later};
use crate::memory::create_buffer;
use crate::reflection::{Reflection, refusal};

struct Pipeline {
    layout: wgpu::BindGroupLayout,
    raw: wgpu::ComputePipeline,
    /// A browser has a compiler of its own, whose errors come after `compile` has returned.
    verdict: Option<Arc<Signal>>,
}

pub(crate) struct WgpuProgram {
    context: Arc<Context>,
    reflection: Reflection,
    entry: String,
    as_written: Pipeline,
    /// For when the pool has put an input in the same buffer as an output. A buffer cannot be bound
    /// both ways at once, so here the inputs are `read_write` too. The code still only reads them.
    all_writable: OnceLock<Result<Pipeline>>,
    /// Rewritten for each launch, which is a submission of its own.
    uniform: Option<Buffer>,
}

impl WgpuProgram {
    pub fn compile(context: Arc<Context>, source: &Source) -> Result<Self> {
        let reflection = Reflection::of(source)?;
        let count = reflection.storage.len();
        let limit = context.limits.max_storage_buffers_per_shader_stage;
        if count > limit as usize {
            return Err(refusal(format!(
                "it binds {count} tensors, above the device's limit of {limit}"
            )));
        }
        let as_written = pipeline(&context, &reflection, &source.entry, false)?;
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let uniform = |size: u64| create_buffer(&context, size.next_multiple_of(16), usage);
        let (uniform, _) = context
            .catching(|| Ok(reflection.uniform.as_ref().map(|binding| uniform(binding.size))))?;
        Ok(Self {
            context,
            reflection,
            entry: source.entry.clone(),
            as_written,
            all_writable: OnceLock::new(),
            uniform,
        })
    }

    /// `scratch` gets buffers that are done with after the submission. This returns the compiler's
    /// verdict, if that comes late.
    pub fn record(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        scratch: &mut Vec<Buffer>,
        grid: [u32; 3],
        arguments: &[Argument],
    ) -> Result<Option<Arc<Signal>>> {
        let context = &self.context;
        let mut bindings = Bindings::new(context, &self.reflection.storage, arguments)?;
        // A browser refuses writable bindings that overlap, as a repeated input's would.
        if cfg!(target_family = "wasm") && bindings.has_overlap() {
            scratch.extend(bindings.copy_inputs_aside(context, encoder));
        }
        let pipeline = match bindings.input_beside_an_output().is_some() {
            true => {
                let compile = || pipeline(context, &self.reflection, &self.entry, true);
                self.all_writable.get_or_init(compile).as_ref().map_err(Error::clone)?
            }
            false => &self.as_written,
        };
        let mut entries: Vec<_> = bindings.entries().collect();
        if let Some((binding, buffer)) = self.reflection.uniform.as_ref().zip(self.uniform.as_ref())
        {
            context.queue.write_buffer(buffer, 0, &binding.contents(arguments));
            entries.push(BindGroupEntry {
                binding: binding.index,
                resource: buffer.as_entire_binding(),
            });
        }
        context.dispatch(encoder, &pipeline.raw, &pipeline.layout, &entries, grid);
        Ok(pipeline.verdict.clone())
    }
}

fn pipeline(
    context: &Context,
    reflection: &Reflection,
    entry: &str,
    all_writable: bool,
) -> Result<Pipeline> {
    let storage = reflection.storage.iter().map(|binding| {
        (
            binding.index,
            BufferBindingType::Storage { read_only: !(binding.writable || all_writable) },
        )
    });
    let uniform =
        reflection.uniform.iter().map(|binding| (binding.index, BufferBindingType::Uniform));
    let entries = storage.chain(uniform).map(|(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    });
    let entries: Vec<_> = entries.collect();
    let module = if all_writable { reflection.all_writable() } else { reflection.module.clone() };
    let made = context.catching(|| {
        let layout = context.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });
        let layouts = wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        };
        let layouts = context.device.create_pipeline_layout(&layouts);
        let raw = context.pipeline(
            wgpu::ShaderSource::Naga(Cow::Owned(module)),
            Some(entry),
            Some(&layouts),
            Default::default(),
        );
        Ok((layout, raw))
    });
    let ((layout, raw), late) = made.map_err(as_compile_error)?;
    let verdict = late.map(|late| {
        later(Box::pin(async move { outcome_of(&late).await.map_err(as_compile_error) }))
    });
    Ok(Pipeline { layout, raw, verdict })
}

fn as_compile_error(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Backend => Error::new(ErrorKind::Compile, error.to_string()),
        _ => error,
    }
}

impl Program for WgpuProgram {
    fn check(&self, grid: [u32; 3], arguments: &[Argument]) -> Result<()> {
        let limit = self.context.limits.max_compute_workgroups_per_dimension;
        if grid.iter().any(|&count| count > limit) {
            return Err(refusal(format!(
                "a grid of {grid:?} is above the device's limit of {limit} along each dimension"
            )));
        }
        self.reflection.check(arguments, self.context.limits.max_storage_buffer_binding_size)
    }
}
