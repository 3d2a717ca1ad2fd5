//! Registering platforms and their parts, and choosing a device.

mod support;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Barrier};

use support::{assert_fails, assert_holds, noisy};
use tensorferry::ErrorKind::{AlreadyRegistered, InvalidInput, NotRegistered, Unavailable};
use tensorferry::backend::{BoxFuture, Executor, HostAllocator, MemoryKind, Platform};
use tensorferry::transfer::GenericTransferManager;
use tensorferry::{
    Budget, Completion, Device, DeviceId, DeviceInfo, DeviceKind, Error, HostTensor, Lease, MIB,
    Options, PlatformId, Registry, Result, Tensor, TensorMut,
};

const CPU: PlatformId = PlatformId::CPU;

#[derive(Clone, Copy)]
enum Has {
    NoDriver,
    ACardThatDoesNotOpen,
    A(DeviceKind),
}

/// The CPU backend under another name.
struct Pretend(PlatformId, Has);

impl Platform for Pretend {
    fn id(&self) -> PlatformId {
        self.0
    }

    fn devices(&self) -> BoxFuture<'_, Result<Vec<DeviceInfo>>> {
        let one = |kind| Ok(vec![DeviceInfo::new(DeviceId::new(self.0, 0), "pretend", kind)]);
        Box::pin(std::future::ready(match self.1 {
            Has::NoDriver => Err(Error::new(Unavailable, "no driver")),
            Has::ACardThatDoesNotOpen => one(DeviceKind::Hardware),
            Has::A(kind) => one(kind),
        }))
    }

    fn open(&self, ordinal: usize) -> BoxFuture<'_, Result<Arc<dyn Executor>>> {
        Box::pin(async move {
            match self.1 {
                Has::A(_) => tensorferry::registry().platform(CPU)?.open(ordinal).await,
                _ => Err(Error::new(Unavailable, "it is busy")),
            }
        })
    }
}

fn add_allocator(registry: &mut Registry, id: PlatformId, name: &'static str) -> Result<()> {
    // SAFETY: these platforms run on the CPU's streams, which use any host memory.
    unsafe {
        registry
            .register_allocator(id, MemoryKind::Device, move |_, _| Ok(HostAllocator::new(name)))
    }
}

fn registry_of(platforms: &[(&'static str, Has)]) -> Registry {
    let mut registry = Registry::new();
    for &(name, has) in platforms {
        let id = PlatformId::new(name);
        registry.register_platform(Pretend(id, has)).unwrap();
        registry.register_transfer_manager(id, || GenericTransferManager).unwrap();
        add_allocator(&mut registry, id, name).unwrap();
    }
    registry
}

#[test]
fn registering_twice_is_an_error() {
    let mut registry = tensorferry::registry();
    assert_fails(
        registry.register_platform(Pretend(CPU, Has::NoDriver)),
        AlreadyRegistered,
        &["cpu"],
    );
    assert_fails(
        registry.register_transfer_manager(CPU, || GenericTransferManager),
        AlreadyRegistered,
        &["cpu"],
    );
    assert_fails(
        add_allocator(&mut registry, CPU, "second"),
        AlreadyRegistered,
        &["device allocator"],
    );
}

#[test]
fn what_is_missing_is_named() {
    let mut registry = registry_of(&[("mine", Has::A(DeviceKind::Hardware))]);
    let open = |registry: &Registry, name: &str| registry.open(Options::new().device(name)).wait();
    assert_fails(open(&registry, "wgpu"), NotRegistered, &["feature `wgpu`"]);
    assert_fails(open(&registry, "tpu"), NotRegistered, &["`tpu`", "mine"]);
    assert_fails(open(&registry, "mine:1"), Unavailable, &["mine:1", "has 1"]);
    assert_fails(open(&registry, "mine:x"), InvalidInput, &["mine:x"]);
    registry.unregister_allocator(PlatformId::new("mine"), MemoryKind::Device);
    assert_fails(open(&registry, "mine"), NotRegistered, &["no device allocator"]);
    registry.unregister_transfer_manager(PlatformId::new("mine"));
    assert_fails(open(&registry, "mine"), NotRegistered, &["no transfer manager"]);
}

#[test]
fn a_transfer_manager_is_made_once_on_first_use() {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let mut registry = tensorferry::registry();
    registry.unregister_transfer_manager(CPU);
    let make = || {
        MADE.fetch_add(1, Ordering::Relaxed);
        std::thread::sleep(std::time::Duration::from_millis(20));
        GenericTransferManager
    };
    registry.register_transfer_manager(CPU, make).unwrap();
    assert_eq!(MADE.load(Ordering::Relaxed), 0);
    let start = Barrier::new(8);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                start.wait();
                registry.clone().open(Options::new().device(CPU)).wait().unwrap();
            });
        }
    });
    assert_eq!(MADE.load(Ordering::Relaxed), 1);
}

#[test]
fn an_allocator_of_ones_own_serves_a_built_in_platform() {
    let mut registry = tensorferry::registry();
    registry.unregister_allocator(CPU, MemoryKind::Device);
    add_allocator(&mut registry, CPU, "my own").unwrap();
    let (tensor, bytes) =
        noisy(&registry.open(Options::new().device(CPU)).wait().unwrap(), 1000, 1);
    assert_eq!(tensor.allocator_name(), "my own");
    assert_holds(&tensor, &bytes);
}

#[test]
fn auto_takes_cuda_then_hardware_wgpu_then_the_cpu_and_says_why() {
    let card = Has::A(DeviceKind::Hardware);
    let software = Has::A(DeviceKind::Software);
    let cases: [(_, _, _, &[&str]); 4] = [
        (card, card, "cuda:0", &[]),
        (Has::NoDriver, card, "wgpu:0", &["cuda: no driver"]),
        (Has::ACardThatDoesNotOpen, card, "wgpu:0", &["cuda: it is busy"]),
        (
            Has::NoDriver,
            software,
            "cpu:0",
            &["cuda: no driver", "wgpu: it has only a software adapter"],
        ),
    ];
    for (cuda, wgpu, expected, reasons) in cases {
        let registry =
            registry_of(&[("cpu", Has::A(DeviceKind::Cpu)), ("wgpu", wgpu), ("cuda", cuda)]);
        let device = registry.open(Options::new()).wait().unwrap();
        assert_eq!(device.id().to_string(), expected);
        assert_eq!(device.passed_over().len(), reasons.len());
        for (passed_over, reason) in device.passed_over().iter().zip(reasons) {
            assert!(passed_over.to_string().starts_with(reason), "{passed_over}");
        }
    }
    let outside = registry_of(&[("cpu", Has::A(DeviceKind::Cpu)), ("mine", card)]);
    assert_eq!(outside.open(Options::new()).wait().unwrap().id().to_string(), "mine:0");
    let nothing = registry_of(&[("cuda", Has::NoDriver)]).open(Options::new()).wait();
    assert_fails(nothing, Unavailable, &["no driver", "feature `wgpu`", "feature `cpu`"]);
}

#[test]
fn budgets_follow_the_device_and_bad_ones_are_refused() {
    let open = |options: Options| tensorferry::open(options.device(CPU)).wait();
    let device = open(Options::new()).unwrap();
    let default = device.stats().budget.unwrap();
    let total = device.memory().unwrap().total;
    assert!(0 < default && default <= total / 2);
    let tenth = open(Options::new().budget("10%".parse::<Budget>().unwrap())).unwrap();
    assert!(tenth.stats().budget.unwrap() <= total / 10);
    for text in ["0", "0%", "101%", "nan%", "lots"] {
        assert_fails(text.parse::<Budget>(), InvalidInput, &[]);
    }
    assert_fails(open(Options::new().copy_threads(0)), InvalidInput, &["copy_threads"]);
    assert_fails(open(Options::new().staging_budget(MIB / 32)), InvalidInput, &["64 KiB"]);
}

const _: () = {
    const fn shared<T: Send + Sync>() {}
    const fn sent<T: Send>() {}
    shared::<(Device, Tensor, TensorMut, HostTensor, Lease, Registry, Error)>();
    sent::<Completion<'static, Tensor>>();
};
