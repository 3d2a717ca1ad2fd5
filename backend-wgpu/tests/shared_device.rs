//! On a wgpu device that the application has made, with WebGPU's default limits.

use std::sync::{Arc, Mutex, mpsc};

use futures_lite::future::poll_once;
use libtest_mimic::{Arguments, Trial};
use tensorferry_backend_wgpu::{test_kernels, wgpu_31};
use tensorferry_core::{DType, Device, ErrorKind, MIB, Options, Tensor};
use wgpu::BufferUsages;

struct App {
    gpu: wgpu::Device,
    queue: wgpu::Queue,
    device: Device,
    /// What its own handlers have heard.
    heard: Arc<Mutex<Vec<String>>>,
    adapter: wgpu::Adapter,
}

impl App {
    fn new(adapter: &wgpu::Adapter) -> Self {
        let (gpu, queue) = pollster::block_on(adapter.request_device(&Default::default())).unwrap();
        let heard = Arc::new(Mutex::new(Vec::new()));
        let errors = heard.clone();
        let losses = heard.clone();
        gpu.on_uncaptured_error(Arc::new(move |error| {
            errors.lock().unwrap().push(error.to_string())
        }));
        gpu.set_device_lost_callback(move |_, _| losses.lock().unwrap().push("lost".into()));
        let device = wgpu_31::open(&gpu, &queue, Options::new().budget(256 * MIB)).wait().unwrap();
        Self { gpu, queue, device, heard, adapter: adapter.clone() }
    }

    fn buffer(&self, size: u64, usage: BufferUsages) -> wgpu::Buffer {
        self.gpu.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    }

    fn copy(&self, from: &wgpu::Buffer, to: &wgpu::Buffer, size: u64) {
        let mut encoder = self.gpu.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(from, 0, to, 0, size);
        self.queue.submit([encoder.finish()]);
    }

    fn plus(&self, mut tensor: Tensor, amount: u32) -> Tensor {
        let add = test_kernels().into_iter().find(|kernel| kernel.name() == "add").unwrap();
        let count = tensor.shape().element_count() as u32;
        self.device.launch(&add).donate(&mut tensor).scalar(amount).scalar(count).wait().unwrap();
        tensor
    }

    fn heard(&self) -> Vec<String> {
        self.heard.lock().unwrap().clone()
    }
}

const ADOPTABLE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

fn lent_neighbours_are_separate_buffers_and_keep_their_order(app: &App) {
    let device = &app.device;
    let stream = app.device.stream();
    let source = app.plus(device.upload([1u32, 2, 3], [3]).wait().unwrap(), 10);
    let mut target = device.alloc(DType::U32, [3]).wait().unwrap();
    let from = source.lend(&stream).wait().unwrap();
    let to = target.lend_mut(&stream).wait().unwrap();
    let slices = [&from, &to].map(|loan| wgpu_31::buffer(loan).unwrap());
    assert!(slices.iter().all(|slice| slice.offset() == 0 && slice.size() == 12));
    // wgpu refuses a copy within one buffer.
    app.copy(slices[0].buffer(), slices[1].buffer(), 12);
    drop((from, to, source));
    target.evict().wait().unwrap();
    assert_eq!(app.plus(target.freeze(), 100).to_vec::<u32>().wait().unwrap(), [111, 112, 113]);
    assert_eq!(app.heard(), [""; 0]);
}

fn an_adopted_buffer_is_used_in_place(app: &App) {
    let buffer = app.buffer(12, ADOPTABLE);
    app.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(&[1u32, 2, 3]));
    let tensor = app.plus(wgpu_31::adopt(&app.device, &buffer, DType::U32, [3]).unwrap(), 5);
    assert_eq!(
        tensor.checksum().wait().unwrap(),
        tensorferry_core::crc32c(bytemuck::cast_slice(&[6u32, 7, 8]))
    );
    assert!(
        wgpu_31::buffer(&tensor.lend(&app.device.stream()).wait().unwrap()).unwrap().buffer()
            == &buffer
    );
    assert_eq!((app.device.stats().reserved, app.device.stats().bytes_to_device), (0, 0));
    drop(tensor);
    let again = wgpu_31::adopt(&app.device, &buffer, DType::U32, [2]).unwrap();
    assert_eq!(again.to_vec::<u32>().wait().unwrap(), [6, 7]);
}

fn a_buffer_that_does_not_suit_is_refused(app: &App) {
    let refusal =
        |buffer| wgpu_31::adopt(&app.device, &buffer, DType::U32, [4]).unwrap_err().to_string();
    assert!(refusal(app.buffer(16, BufferUsages::STORAGE)).contains("COPY_SRC"));
    assert!(refusal(app.buffer(12, ADOPTABLE)).contains("12 bytes"));
    assert!(refusal(App::new(&app.adapter).buffer(16, ADOPTABLE)).contains("cannot be adopted"));
    let destroyed = app.buffer(16, ADOPTABLE);
    destroyed.destroy();
    assert!(refusal(destroyed).contains("cannot be adopted"));
    assert_eq!(app.heard(), [""; 0]);
}

fn the_applications_handlers_stay_its_own(app: &App) {
    let broken = test_kernels().into_iter().find(|kernel| kernel.name() == "broken").unwrap();
    assert_eq!(broken.compile(&app.device).unwrap_err().kind(), ErrorKind::Compile);
    assert_eq!(app.heard(), [""; 0]);
    app.buffer(4, BufferUsages::empty());
    assert_eq!(app.heard().len(), 1);
}

fn a_device_without_compute_shaders_is_refused(app: &App) {
    let required_limits = wgpu::Limits::downlevel_webgl2_defaults();
    let wanted = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (gpu, queue) = pollster::block_on(app.adapter.request_device(&wanted)).unwrap();
    assert_eq!(
        wgpu_31::open(&gpu, &queue, Options::new()).wait().unwrap_err().kind(),
        ErrorKind::Unsupported
    );
}

fn a_transposition_works_within_the_downlevel_limits(app: &App) {
    let required_limits = wgpu::Limits::downlevel_defaults();
    let wanted = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (gpu, queue) = pollster::block_on(app.adapter.request_device(&wanted)).unwrap();
    let device = wgpu_31::open(&gpu, &queue, Options::new()).wait().unwrap();
    let matrix = device.upload(Vec::from_iter(0..7000u32), [70, 100]).wait().unwrap();
    let turned = matrix.select().permute(&[1, 0]).unwrap().to_vec::<u32>().wait().unwrap();
    assert_eq!(turned, Vec::from_iter((0..7000).map(|n| n % 70 * 100 + n / 70)));
}

fn a_loss_is_noticed_without_the_callback(app: &App) {
    let [saved, unsaved] = [1u32, 2].map(|value| app.device.upload([value], [1]).wait().unwrap());
    saved.to_host().wait().unwrap();
    let large = app.device.host_tensor(&vec![7u8; 100 << 20], [100 << 20]).wait().unwrap();
    app.gpu.destroy();
    assert_eq!(unsaved.to_bytes().wait().unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(saved.to_vec::<u32>().wait().unwrap(), [1]);
    drop(app.gpu.poll(wgpu::PollType::wait_indefinitely()));
    assert_eq!(app.heard(), ["lost"]);
    // By now wgpu has freed all of its buffers.
    assert!(large.as_bytes().iter().all(|&byte| byte == 7));
}

fn the_applications_callbacks_may_drop_tensors_or_panic(app: &App) {
    let (stream, (sender, receiver)) = (app.device.stream(), mpsc::channel());
    for round in 0..20 {
        let tensor = app.device.upload([round; 1000], [1000]).wait().unwrap();
        let held = (tensor.lease().wait(), tensor.lend(&stream).wait());
        let sender = sender.clone();
        app.queue.on_submitted_work_done(move || {
            drop(held);
            sender.send(()).unwrap();
        });
        assert_eq!(app.plus(tensor, 1).to_vec::<u32>().wait().unwrap(), [round + 1; 1000]);
    }
    assert_eq!(receiver.try_iter().count(), 20);
    app.queue.on_submitted_work_done(|| panic!("the application's own fault"));
    // wgpu drops the callbacks behind one that panics, which fails their operations.
    drop(app.device.upload([1u8], [1]).wait().and_then(|tensor| tensor.to_bytes().wait()));
    assert_eq!(app.device.upload([1u8], [1]).wait().unwrap().to_bytes().wait().unwrap(), [1]);
}

/// A frame that is submitted in the middle of an upload ends before that does.
fn a_large_upload_lets_frames_through(app: &App) {
    let options = Options::new().staging_budget(MIB).copy_threads(1);
    let device = wgpu_31::open(&app.gpu, &app.queue, options).wait().unwrap();
    let bytes = vec![7u8; 250 << 20];
    let frame = [(); 2].map(|()| app.buffer(4, ADOPTABLE));
    let mut upload = device.upload(&bytes, [bytes.len()]);
    let mut frames = 0;
    while pollster::block_on(poll_once(&mut upload)).is_none() {
        app.copy(&frame[0], &frame[1], 4);
        app.gpu.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        frames += u32::from(device.stats().bytes_to_device < bytes.len() as u64);
    }
    assert!(frames > 0);
}

macro_rules! tests {
    ($($test:ident),* $(,)?) => { [$((stringify!($test), $test as fn(&App))),*] };
}

fn main() -> std::process::ExitCode {
    let tests = tests![
        lent_neighbours_are_separate_buffers_and_keep_their_order,
        an_adopted_buffer_is_used_in_place,
        a_buffer_that_does_not_suit_is_refused,
        the_applications_handlers_stay_its_own,
        a_device_without_compute_shaders_is_refused,
        a_transposition_works_within_the_downlevel_limits,
        a_loss_is_noticed_without_the_callback,
        the_applications_callbacks_may_drop_tensors_or_panic,
        a_large_upload_lets_frames_through,
    ];
    let defaults = wgpu::InstanceDescriptor::new_without_display_handle();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        flags: wgpu::InstanceFlags::empty(),
        ..defaults
    });
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    adapters.retain(|adapter| {
        adapter.get_downlevel_capabilities().flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
    });
    let on = |adapter: &wgpu::Adapter| {
        tests.map(|(name, test)| {
            let adapter = adapter.clone();
            Trial::test(format!("{:?}::{name}", adapter.get_info().backend), move || {
                test(&App::new(&adapter));
                Ok(())
            })
        })
    };
    let mut trials: Vec<_> = adapters.iter().flat_map(on).collect();
    if trials.is_empty() {
        trials.push(
            Trial::test("no_adapter", || Err("there is none".into())).with_ignored_flag(true),
        );
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
