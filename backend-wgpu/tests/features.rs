//! What WGSL has only on some adapters, what the library's own shaders cost a poll, and when launches are submitted.

use futures_lite::future::poll_once;
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use tensorferry_backend_wgpu::{Source, test_kernels, wgpu_31};
use tensorferry_core::{
    Capabilities, DType, Device, DeviceKind, Element, ErrorKind, Kernel, Options, Registry, Result,
    Scalar, f16,
};
use wgpu::Features;

/// Runs `body` on one workgroup of 64, with the two scalars as `given`.
fn run<T: Element>(device: &Device, name: &str, body: &str, given: [T; 2]) -> Result<Vec<T>> {
    let enable = match name {
        "f16" => "enable f16;",
        "f64" => "enable wgpu_f64;",
        _ => "",
    };
    let code = format!(
        "{enable}
        @group(0) @binding(0) var<storage, read_write> out: array<{name}>;
        @group(0) @binding(1) var<uniform> given: vec2<{name}>;
        @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) i: u32) {{ {body} }}"
    );
    let kernel = Kernel::new(name).with(Source::new(code, "main"));
    let launch = device.launch(&kernel).output(Scalar::from(given[0]).dtype(), [64]);
    let [out] = launch.scalar(given[0]).scalar(given[1]).wait()?;
    out.to_vec().wait()
}

/// The kernel gives `expected` if the device reports the capability, and else does not compile.
fn expect<T: PartialEq + std::fmt::Debug>(has: bool, outcome: Result<Vec<T>>, expected: T) {
    match outcome {
        Ok(values) => assert!(has && values.iter().all(|it| *it == expected), "{values:?}"),
        Err(error) => assert!(!has && error.kind() == ErrorKind::Compile, "{error}"),
    }
}

fn kernels_have_what_is_reported(device: &Device) {
    let &Capabilities { kernel_f16, kernel_f64, kernel_int64, kernel_subgroups, .. } =
        device.capabilities();
    let product = "out[i] = given.x * given.y;";
    let halves = [1.5, -2.5].map(f16::from_f32);
    expect(kernel_f16, run(device, "f16", product, halves), f16::from_f32(-3.75));
    expect(kernel_f64, run(device, "f64", product, [1e100, 0.5]), 1e100 * 0.5);
    expect(kernel_int64, run(device, "u64", product, [3u64 << 40, 5]), 15 << 40);
    expect(kernel_int64, run(device, "i64", product, [3i64 << 40, -5]), -15 << 40);
    let sum = "out[i] = subgroupAdd(given.x) / subgroupAdd(given.y);";
    expect(kernel_subgroups, run(device, "u32", sum, [6u32, 2]), 3);
}

fn the_adapters_features_are_requested(device: &Device) {
    let (gpu, _) = wgpu_31::device_and_queue(device).unwrap();
    let adapter = adapters().iter().find(|it| it.get_info() == gpu.adapter_info()).unwrap();
    let capabilities = device.capabilities();
    for (feature, has) in [
        (Features::SHADER_F16, capabilities.kernel_f16),
        (Features::SHADER_F64, capabilities.kernel_f64),
        (Features::SHADER_INT64, capabilities.kernel_int64),
        (Features::SUBGROUP, capabilities.kernel_subgroups),
    ] {
        assert_eq!(adapter.features().contains(feature), has, "{feature:?}");
    }
}

fn launches_precede_what_the_application_submits(device: &Device) {
    let add = test_kernels().into_iter().find(|kernel| kernel.name() == "add").unwrap();
    let stream = device.stream();
    let mut counter = device.upload([0u32], [1]).wait().unwrap();
    let mut seen = device.alloc(DType::U32, [1]).wait().unwrap();
    for round in 1..=20 {
        for _ in 0..50 {
            device.launch(&add).donate(&mut counter).scalar(1u32).scalar(1u32).wait().unwrap();
        }
        let (gpu, queue) = wgpu_31::device_and_queue(device).unwrap();
        let from = counter.lend(&stream).wait().unwrap();
        let to = seen.lend_mut(&stream).wait().unwrap();
        let [source, target] = [&from, &to].map(|loan| wgpu_31::buffer(loan).unwrap());
        let mut encoder = gpu.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(source.buffer(), 0, target.buffer(), 0, 4);
        queue.submit([encoder.finish()]);
        drop((from, to));
        assert_eq!(seen.to_vec::<u32>().wait().unwrap(), [50 * round]);
    }
}

fn a_launch_that_cannot_be_bound_is_refused_and_spoils_no_other(device: &Device) {
    let add = test_kernels().into_iter().find(|kernel| kernel.name() == "add").unwrap();
    let code = "@group(0) @binding(0) var<storage, read> huge: array<u32, 60000000>;
        @compute @workgroup_size(1) fn main() { _ = huge[0]; }";
    let unbindable = Kernel::new("unbindable").with(Source::new(code, "main"));
    let empty = device.zeros(DType::U32, [0]).wait().unwrap();
    let mut counter = device.upload([0u32], [1]).wait().unwrap();
    for round in 1..=5 {
        for _ in 0..50 {
            device.launch(&add).donate(&mut counter).scalar(1u32).scalar(1u32).wait().unwrap();
        }
        let outcome = device.launch(&unbindable).input(&empty).wait();
        assert_eq!(counter.to_vec::<u32>().wait().unwrap(), [50 * round]);
        // GL refuses to compile it, and a GPU may be able to bind that much.
        assert!(outcome.is_err() || device.info().kind() == DeviceKind::Hardware);
    }
}

/// Listed before any device opens, since two listings of GL would race.
fn adapters() -> &'static [wgpu::Adapter] {
    static LISTED: std::sync::OnceLock<Vec<wgpu::Adapter>> = std::sync::OnceLock::new();
    let list = || wgpu::Instance::default().enumerate_adapters(wgpu::Backends::all());
    LISTED.get_or_init(|| pollster::block_on(list()))
}

fn a_first_checksum_compiles_on_another_thread(device: &Device) {
    let tensor = device.zeros(DType::U8, [1000]).wait().unwrap();
    let is_compiled = || {
        let lacks = |raw: &mut dyn tensorferry_core::backend::Stream| {
            Ok(raw.preparation(tensorferry_core::__private::Routine::Checksum).is_none())
        };
        device.stream().with_raw(lacks).unwrap()
    };
    assert!(!is_compiled());
    device.start_trace();
    let mut checksum = tensor.checksum();
    let is_pending = pollster::block_on(poll_once(&mut checksum)).is_none();
    let mut trace = Vec::new();
    device.finish_trace().wait().unwrap().write_to(&mut trace).unwrap();
    let trace = String::from_utf8(trace).unwrap();
    assert!(is_pending && !trace.contains("checksum"), "the first poll has queued the kernel");
    assert_eq!(checksum.wait().unwrap(), tensorferry_core::crc32c(&[0; 1000]));
    assert!(is_compiled());
}

fn main() -> std::process::ExitCode {
    adapters();
    let mut registry = Registry::new();
    tensorferry_backend_wgpu::register(&mut registry).unwrap();
    let devices = registry.devices().wait().unwrap().devices().to_vec();
    let tests: [(_, fn(&Device)); _] = [
        ("kernels_have_what_is_reported", kernels_have_what_is_reported),
        ("the_adapters_features_are_requested", the_adapters_features_are_requested),
        (
            "launches_precede_what_the_application_submits",
            launches_precede_what_the_application_submits,
        ),
        (
            "a_launch_that_cannot_be_bound_is_refused_and_spoils_no_other",
            a_launch_that_cannot_be_bound_is_refused_and_spoils_no_other,
        ),
        (
            "a_first_checksum_compiles_on_another_thread",
            a_first_checksum_compiles_on_another_thread,
        ),
    ];
    let mut trials = Vec::new();
    for (info, (name, test)) in devices.iter().flat_map(|info| tests.map(|test| (info, test))) {
        let opening = registry.open(Options::new().device(info.id()));
        trials.push(Trial::test(format!("{}::{name}", info.id()), move || {
            test(&opening.wait()?);
            Ok(())
        }));
    }
    if trials.is_empty() {
        let is_required = std::env::var("TENSORFERRY_REQUIRE").is_ok_and(|it| it.contains("wgpu"));
        trials.push(Trial::ignorable_test("wgpu", move || match is_required {
            true => Err(Failed::from("there is no adapter")),
            false => Ok(Completion::ignored_with("there is no adapter")),
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
