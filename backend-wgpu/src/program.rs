//! A user's kernel, compiled for a device.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use tensorferry_core::__private::outcome_of;
use tensorferry_core::backend::{Argument, HAS_THREADS, Program, Signal};
use tensorferry_core::{Error, ErrorKind, Result};
use wgpu::{BindGroupEntry, Buffer, BufferBindingType, BufferUsages};

use crate::Source;
use crate::bindings::{Aside, Bindings};
use crate::context::{Context, later};
use crate::memory::create_buffer;
use crate::reflection::{Reflection, UniformBinding, refusal, tensors};

/// The bytes of the uniform that a batch of launches has its scalars in.
pub(crate) const SCALARS_ROOM: usize = 64 << 10;

/// A launch that is ready to be recorded.
pub(crate) struct Dispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub bind_group: wgpu::BindGroup,
    pub grid: [u32; 3],
    pub scalars: Vec<u8>,
    /// Where those go. All launches of a batch that have one have the same.
    pub uniform: Option<Buffer>,
    /// Only a browser needs any, and there a launch is alone in its batch.
    pub asides: Vec<Aside>,
    /// The compiler's verdict, if that comes late.
    pub compiled: Option<Arc<Signal>>,
}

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
        let uniform = reflection.uniform.as_ref().map(|it| uniform(&context, it)).transpose()?;
        let as_written = pipeline(&context, &reflection, &source.entry, false)?;
        Ok(Self {
            context,
            reflection,
            entry: source.entry.clone(),
            as_written,
            all_writable: OnceLock::new(),
            uniform,
        })
    }

    /// The bytes that a launch takes of the batch's uniform.
    pub fn scalars_len(&self) -> usize {
        self.reflection.uniform.as_ref().map_or(0, UniformBinding::len)
    }

    /// Whether [`bind`](Self::bind) has nothing to make but a bind group, and so fails only if the device does.
    pub fn binds_surely(&self, arguments: &[Argument]) -> bool {
        let bindings = || Bindings::new(&self.context, &self.reflection.storage, arguments);
        tensors(arguments).all(|tensor| tensor.span.is_some())
            && (self.all_writable.get().is_some_and(Result::is_ok)
                || bindings().is_ok_and(|it| it.input_beside_an_output().is_none()))
    }

    pub fn bind(&self, grid: [u32; 3], arguments: &[Argument]) -> Result<Dispatch> {
        let context = &self.context;
        let mut bindings = Bindings::new(context, &self.reflection.storage, arguments)?;
        // A browser refuses writable bindings that overlap, as a repeated input's would.
        let has_overlap = cfg!(target_family = "wasm") && bindings.has_overlap();
        let asides = if has_overlap { bindings.set_inputs_aside(context) } else { Vec::new() };
        let pipeline = match bindings.input_beside_an_output().is_some() {
            true => {
                let compile = || pipeline(context, &self.reflection, &self.entry, true);
                self.all_writable.get_or_init(compile).as_ref().map_err(Error::clone)?
            }
            false => &self.as_written,
        };
        let mut entries: Vec<_> = bindings.entries().collect();
        let mut scalars = Vec::new();
        if let Some((binding, buffer)) = self.reflection.uniform.as_ref().zip(self.uniform.as_ref())
        {
            scalars = binding.contents(arguments);
            let size = wgpu::BufferSize::new(scalars.len() as u64);
            let resource =
                wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: 0, size });
            entries.push(BindGroupEntry { binding: binding.index, resource });
        }
        let bind_group = context.bind_group(&pipeline.layout, &entries);
        Ok(Dispatch {
            pipeline: pipeline.raw.clone(),
            bind_group,
            grid,
            scalars,
            uniform: self.uniform.clone(),
            asides,
            compiled: pipeline.verdict.clone(),
        })
    }
}

/// The buffer for a kernel's scalars. Kernels share one that holds a whole batch's, except in a browser: that
/// has no batches, and a late refusal of the buffer would fail them all for good.
fn uniform(context: &Context, binding: &UniformBinding) -> Result<Buffer> {
    let size = binding.len();
    let make = |size: usize| {
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        context.catching(|| Ok(create_buffer(context, size as u64, usage))).map(|(made, _)| made)
    };
    match context.scalars.get() {
        _ if size > SCALARS_ROOM => {
            Err(refusal(format!("its uniform has {size} bytes, above the limit of {SCALARS_ROOM}")))
        }
        _ if !HAS_THREADS => make(size),
        Some(shared) => Ok(shared.clone()),
        None => make(SCALARS_ROOM).map(|made| context.scalars.get_or_init(|| made).clone()),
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
        ty: wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset: ty == BufferBindingType::Uniform,
            min_binding_size: None,
        },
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
