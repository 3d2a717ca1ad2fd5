use tensorferry::Result;
use wgpu::{Buffer, BufferUsages, CommandEncoder};

use super::{Plain, failed};

pub const WGSL: &str = "
@group(0) @binding(0) var<storage, read> x: array<u32>;
@group(0) @binding(1) var<storage, read> y: array<u32>;
@group(0) @binding(2) var<storage, read_write> sums: array<u32>;

@compute @workgroup_size(64)
fn accumulate(@builtin(local_invocation_index) index: u32) {
    sums[index] += x[index] + y[index];
}";

const ON_DEVICE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

pub struct PlainWgpu {
    buffers: Vec<Buffer>,
    pipeline: wgpu::ComputePipeline,
    device: wgpu::Device,
    queue: wgpu::Queue,
}

impl PlainWgpu {
    /// `name` is the library's for the adapter.
    pub fn open(name: &str) -> Result<Self> {
        let defaults = wgpu::InstanceDescriptor::new_without_display_handle();
        // A second GL instance would race with the library's.
        let backends =
            if name.ends_with("(Gl)") { wgpu::Backends::GL } else { wgpu::Backends::PRIMARY };
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends,
            flags: wgpu::InstanceFlags::empty(),
            ..defaults
        });
        let is_it = |adapter: &wgpu::Adapter| {
            let info = adapter.get_info();
            name == format!("{} ({:?})", info.name, info.backend)
        };
        let adapter =
            pollster::block_on(instance.enumerate_adapters(backends)).into_iter().find(is_it);
        let adapter = adapter.ok_or_else(|| failed(format_args!("{name} is not listed")))?;
        let descriptor =
            wgpu::DeviceDescriptor { required_limits: adapter.limits(), ..Default::default() };
        let (device, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).map_err(failed)?;
        let source = wgpu::ShaderSource::Wgsl(WGSL.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        Ok(Self { buffers: Vec::new(), pipeline, device, queue })
    }

    fn create(&self, size: u64, usage: BufferUsages) -> Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    }

    fn written(&self, bytes: &[u8]) -> Buffer {
        let buffer = self.create(bytes.len() as u64, ON_DEVICE);
        self.queue.write_buffer(&buffer, 0, bytes);
        buffer
    }

    fn submit(&self, record: impl FnOnce(&mut CommandEncoder)) {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        record(&mut encoder);
        self.queue.submit([encoder.finish()]);
    }

    fn finish(&self) -> Result<()> {
        self.device.poll(wgpu::PollType::wait_indefinitely()).map(drop).map_err(failed)
    }

    fn read<T>(&self, buffer: &Buffer, take: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let readable = self.create(buffer.size(), BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        self.submit(|encoder| {
            encoder.copy_buffer_to_buffer(buffer, 0, &readable, 0, buffer.size())
        });
        readable.map_async(wgpu::MapMode::Read, .., drop);
        self.finish()?;
        Ok(take(&readable.get_mapped_range(..).map_err(failed)?))
    }
}

impl Plain for PlainWgpu {
    fn upload(&mut self, parts: &[&[u8]]) -> Result<()> {
        self.buffers = parts.iter().map(|part| self.written(part)).collect();
        self.queue.submit([]);
        self.finish()
    }

    fn clear(&mut self) {
        self.buffers.clear();
    }

    fn download_into(&mut self, target: &mut [u8]) -> Result<()> {
        self.read(&self.buffers[0], |bytes| target.copy_from_slice(bytes))
    }

    fn download(&mut self) -> Result<Vec<Vec<u8>>> {
        self.buffers.iter().map(|buffer| self.read(buffer, <[u8]>::to_vec)).collect()
    }

    fn copy(&mut self) -> Result<()> {
        let from = &self.buffers[0];
        let to = &self.buffers[1];
        self.submit(|encoder| encoder.copy_buffer_to_buffer(from, 0, to, 0, from.size()));
        self.finish()
    }

    fn round_trip(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.read(&self.written(bytes), <[u8]>::to_vec)
    }

    fn alloc_free(&mut self, size: u64, times: usize) -> Result<()> {
        (0..times).for_each(|_| drop(self.create(size, ON_DEVICE)));
        self.finish()
    }

    fn launch(&mut self, times: usize) -> Result<()> {
        let layout = self.pipeline.get_bind_group_layout(0);
        for _ in 0..times {
            let entry = |binding: u32| wgpu::BindGroupEntry {
                binding,
                resource: self.buffers[binding as usize].as_entire_binding(),
            };
            let descriptor = wgpu::BindGroupDescriptor {
                label: None,
                layout: &layout,
                entries: &[0, 1, 2].map(entry),
            };
            let bind_group = self.device.create_bind_group(&descriptor);
            self.submit(|encoder| {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                pass.set_pipeline(&self.pipeline);
                pass.set_bind_group(0, &bind_group, &[]);
                pass.dispatch_workgroups(1, 1, 1);
            });
        }
        self.finish()
    }
}
