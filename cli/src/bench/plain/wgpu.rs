use tensorferry::Result;
use wgpu::{Buffer, BufferUsages, CommandEncoder};

use super::{Plain, Replacement, Sums, failed};
use crate::bench::kernels::SUMS_WGSL;

/// So many launches share a pass and a submission, so that the device works while the next are recorded.
const BATCH: usize = 100;
const ON_DEVICE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

pub struct PlainWgpu {
    buffers: Vec<Buffer>,
    /// By `Sums`.
    pipelines: [wgpu::ComputePipeline; 2],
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
        let source = wgpu::ShaderSource::Wgsl(SUMS_WGSL.into());
        let module =
            device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
        let pipelines = [Sums::Accumulated, Sums::New].map(|kernel| {
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &module,
                entry_point: Some(kernel.entry()),
                compilation_options: Default::default(),
                cache: None,
            })
        });
        Ok(Self { buffers: Vec::new(), pipelines, device, queue })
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

    /// With one submission, and one mapping.
    fn read<T>(&self, buffers: &[Buffer], mut take: impl FnMut(&[u8]) -> T) -> Result<Vec<T>> {
        let placed = || {
            buffers.iter().scan(0, |end, it| Some((std::mem::replace(end, *end + it.size()), it)))
        };
        let size = buffers.iter().map(Buffer::size).sum();
        let readable = self.create(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        self.submit(|encoder| {
            for (start, buffer) in placed() {
                encoder.copy_buffer_to_buffer(buffer, 0, &readable, start, buffer.size());
            }
        });
        readable.map_async(wgpu::MapMode::Read, .., drop);
        self.finish()?;
        let all = readable.get_mapped_range(..).map_err(failed)?;
        Ok(placed().map(|(start, it)| take(&all[start as usize..][..it.size() as usize])).collect())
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
        self.read(&self.buffers[..1], |bytes| target.copy_from_slice(bytes)).map(drop)
    }

    fn download(&mut self) -> Result<Vec<Vec<u8>>> {
        self.read(&self.buffers, <[u8]>::to_vec)
    }

    fn copy(&mut self) -> Result<()> {
        let from = &self.buffers[0];
        let to = &self.buffers[1];
        self.submit(|encoder| encoder.copy_buffer_to_buffer(from, 0, to, 0, from.size()));
        self.finish()
    }

    fn round_trip(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(self.read(&[self.written(bytes)], <[u8]>::to_vec)?.remove(0))
    }

    fn replace(&mut self, slots: usize, all: &[Replacement]) -> Result<()> {
        let mut live = vec![None; slots];
        for &Replacement { slot, size } in all {
            live[slot] = None;
            live[slot] = Some(self.create(size, ON_DEVICE));
        }
        drop(live);
        self.finish()
    }

    fn launch(&mut self, kernel: Sums, times: usize) -> Result<()> {
        let pipeline = &self.pipelines[kernel as usize];
        let layout = pipeline.get_bind_group_layout(0);
        let mut buffers = self.buffers.clone();
        let mut dispatch = |pass: &mut wgpu::ComputePass<'_>| {
            if kernel == Sums::New {
                buffers[0] = buffers[2].clone();
                buffers[2] = self.create(buffers[2].size(), ON_DEVICE);
            }
            let entry = |binding: u32| wgpu::BindGroupEntry {
                binding,
                resource: buffers[binding as usize].as_entire_binding(),
            };
            let entries = &[0, 1, 2].map(entry);
            let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &layout, entries };
            pass.set_bind_group(0, &self.device.create_bind_group(&descriptor), &[]);
            pass.dispatch_workgroups(1, 1, 1);
        };
        for first in (0..times).step_by(BATCH) {
            self.submit(|encoder| {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                pass.set_pipeline(pipeline);
                (first..times).take(BATCH).for_each(|_| dispatch(&mut pass));
            });
        }
        self.buffers = buffers;
        self.finish()
    }
}
