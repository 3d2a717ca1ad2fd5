//! A renderer with its own wgpu device draws from a tensor that a kernel has just written, and keeps
//! drawing while 1 GiB is uploaded on the same queue.
//!
//! ```sh
//! cargo run --release --example render --features wgpu-31
//! ```

use std::error::Error;
use std::time::{Duration, Instant};

use tensorferry::wgpu::{Source, wgpu_31};
use tensorferry::{DType, Device, GIB, Kernel, Options};

const SIDE: u32 = 64;
const POINTS: u32 = 2048;

const SHADERS: &str = "
@group(0) @binding(0) var<storage, read_write> points: array<vec2<f32>>;
@group(0) @binding(1) var<uniform> phase: f32;

@compute @workgroup_size(64)
fn trace(@builtin(global_invocation_id) id: vec3<u32>) {
    let angle = 6.2832 * f32(id.x) / f32(arrayLength(&points));
    points[id.x] = 0.9 * vec2(sin(3.0 * angle + phase), sin(2.0 * angle));
}

@vertex
fn place(@location(0) point: vec2<f32>) -> @builtin(position) vec4<f32> { return vec4(point, 0.0, 1.0); }

@fragment
fn paint() -> @location(0) vec4<f32> { return vec4(1.0); }";

struct Renderer {
    gpu: wgpu::Device,
    queue: wgpu::Queue,
    pipeline: wgpu::RenderPipeline,
    target: wgpu::Texture,
    trace: Kernel,
}

impl Renderer {
    async fn new() -> Result<Self, Box<dyn Error>> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
        let adapter = instance.request_adapter(&Default::default()).await?;
        let wanted =
            wgpu::DeviceDescriptor { required_limits: adapter.limits(), ..Default::default() };
        let (gpu, queue) = adapter.request_device(&wanted).await?;
        let source = wgpu::ShaderSource::Wgsl(SHADERS.into());
        let module =
            &gpu.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
        let format = wgpu::TextureFormat::Rgba8Unorm;
        let pipeline = gpu.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label: None,
            layout: None,
            vertex: wgpu::VertexState {
                module,
                entry_point: Some("place"),
                compilation_options: Default::default(),
                buffers: &[Some(wgpu::VertexBufferLayout {
                    array_stride: 8,
                    step_mode: wgpu::VertexStepMode::Vertex,
                    attributes: &wgpu::vertex_attr_array![0 => Float32x2],
                })],
            },
            fragment: Some(wgpu::FragmentState {
                module,
                entry_point: Some("paint"),
                compilation_options: Default::default(),
                targets: &[Some(format.into())],
            }),
            primitive: wgpu::PrimitiveState {
                topology: wgpu::PrimitiveTopology::LineStrip,
                ..Default::default()
            },
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        });
        let target = gpu.create_texture(&wgpu::TextureDescriptor {
            label: None,
            size: wgpu::Extent3d { width: SIDE, height: SIDE / 2, depth_or_array_layers: 1 },
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format,
            usage: wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
            view_formats: &[],
            texture_binding_view_dimension: None,
        });
        let trace = Kernel::new("trace").with(Source::new(SHADERS, "trace"));
        Ok(Self { gpu, queue, pipeline, target, trace })
    }

    /// Draws one frame, and returns its pixels.
    fn frame(&self, device: &Device, phase: f32) -> tensorferry::Result<Vec<u8>> {
        let launch = device.launch(&self.trace).output(DType::F32, [POINTS, 2]);
        let [points] = launch.scalar(phase).grid(POINTS / 64).wait()?;
        let mut pixels = device.alloc(DType::U8, [SIDE / 2, SIDE, 4]).wait()?;
        let points = points.lend(&device.stream()).wait()?;
        let lent_pixels = pixels.lend_mut(&device.stream()).wait()?;

        let mut encoder = self.gpu.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &[Some(wgpu::RenderPassColorAttachment {
                view: &self.target.create_view(&Default::default()),
                depth_slice: None,
                resolve_target: None,
                ops: Default::default(),
            })],
            ..Default::default()
        });
        pass.set_pipeline(&self.pipeline);
        pass.set_vertex_buffer(0, wgpu_31::buffer(&points)?);
        pass.draw(0..POINTS, 0..1);
        drop(pass);
        let layout =
            wgpu::TexelCopyBufferLayout { bytes_per_row: Some(4 * SIDE), ..Default::default() };
        let into =
            wgpu::TexelCopyBufferInfo { buffer: wgpu_31::buffer(&lent_pixels)?.buffer(), layout };
        encoder.copy_texture_to_buffer(self.target.as_image_copy(), into, self.target.size());
        self.queue.submit([encoder.finish()]);

        // The work is submitted, so the loans may end. Nothing has to be waited for.
        drop((points, lent_pixels));
        pixels.to_vec().wait()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let renderer = pollster::block_on(Renderer::new())?;
    let device = wgpu_31::open(&renderer.gpu, &renderer.queue, Options::new()).wait()?;
    for row in renderer.frame(&device, 0.5)?.chunks(4 * SIDE as usize) {
        println!(
            "{}",
            row.chunks(4).map(|pixel| if pixel[0] > 0 { '#' } else { ' ' }).collect::<String>()
        );
    }

    let weights = vec![1u8; GIB as usize];
    let upload = device.upload(weights, [GIB]);
    let start = Instant::now();
    let uploading = std::thread::spawn(|| upload.wait().and_then(|tensor| tensor.ready().wait()));
    let mut frames = 0u16;
    let mut longest = Duration::ZERO;
    while !uploading.is_finished() {
        let begun = Instant::now();
        renderer.frame(&device, frames.into())?;
        (frames, longest) = (frames.saturating_add(1), longest.max(begun.elapsed()));
    }
    uploading.join().map_err(|_| "the upload panicked")??;
    println!(
        "{}: {frames} frames during an upload of 1 GiB that took {:.0?}; the longest took {longest:.1?}",
        device.info().name(),
        start.elapsed()
    );
    Ok(())
}
