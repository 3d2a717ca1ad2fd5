//! Kernels that fail, and runs that are held back at the worst moment.

mod support;

use std::future::IntoFuture;
use std::sync::Arc;

use futures_lite::future::poll_once;
use support::assert_fails;
use support::rigged::{Call, Rig};
use tensorferry::ErrorKind::Backend;
use tensorferry::backend::{
    Allocator, AllocatorAdapter, ApplicationAllocator, Event, HostAllocator, MemoryKind, Region,
    Signal,
};
use tensorferry::{
    Computation, DType, Device, Kernel, MIB, Options, PlatformId, Result, Tensor, Tree, Variable,
    cpu,
};

fn increment() -> Kernel {
    Kernel::new("increment").with(cpu::Source::new(|call| {
        call.output::<u32>(0)?.iter_mut().for_each(|value| *value += 1);
        Ok(())
    }))
}

fn zeros(device: &Device, bytes: u64) -> Tensor {
    device.zeros(DType::U32, [bytes / 4]).wait().unwrap()
}

fn first(tensor: &Tensor) -> Result<u32> {
    Ok(tensor.to_vec::<u32>().wait()?[0])
}

/// Increments each of two variables, one step each.
fn increment_both() -> Computation {
    let mut builder = Computation::builder();
    let increment = increment();
    for _ in 0..2 {
        let variable = builder.variable();
        let value = builder.value_of(variable);
        builder.step(&increment, 1).update(value);
    }
    builder.build(Tree::Tuple(Vec::new())).unwrap()
}

#[test]
fn a_failed_update_poisons_its_variable_until_it_is_assigned() {
    let rig = Rig::new(Options::new());
    let increment = increment();
    let panics = Kernel::new("panics").with(cpu::Source::new(|_| panic!("the user's own fault")));
    let variable = Variable::new(zeros(&rig.device, 4));
    let other = rig.device.create_stream().unwrap();
    let gate = rig.hold(Call::Launch);
    rig.device.launch(&panics).update(&variable).wait().unwrap();
    rig.device.launch(&increment).update(&variable).wait().unwrap();
    other.sync().wait().unwrap();
    drop(gate);
    assert_fails(rig.device.stream().sync().wait(), Backend, &["the user's own fault"]);
    rig.device.sync_all().wait().unwrap();
    assert_fails(first(&variable.read().unwrap()), Backend, &["the user's own fault"]);
    assert_fails(
        rig.device.launch(&increment).update(&variable).wait(),
        Backend,
        &["the user's own fault"],
    );
    variable.assign(zeros(&rig.device, 4)).unwrap();
    rig.device.launch(&increment).update(&variable).wait().unwrap();
    assert_eq!(first(&variable.read().unwrap()).unwrap(), 1);
}

#[test]
fn a_launch_that_the_driver_refuses_leaves_its_donor_alone() {
    let rig = Rig::new(Options::new());
    let mut donor = zeros(&rig.device, 4);
    rig.refuse(Call::Launch, 0, Backend);
    assert_fails(
        rig.device.launch(&increment()).donate(&mut donor).wait(),
        Backend,
        &["increment"],
    );
    assert_eq!(first(&donor).unwrap(), 0);
    rig.device.sync_all().wait().unwrap();
}

#[test]
fn a_step_that_fails_after_the_commit_poisons_what_it_was_to_write() {
    let rig = Rig::new(Options::new());
    let [early, late] = [4, 4].map(|size| Variable::new(zeros(&rig.device, size)));
    rig.refuse(Call::Launch, 1, Backend);
    rig.device.run(&increment_both()).variable(&early).variable(&late).wait().unwrap();
    assert_fails(rig.device.sync_all().wait(), Backend, &["injected"]);
    assert_eq!(first(&early.read().unwrap()).unwrap(), 1);
    assert_fails(first(&late.read().unwrap()), Backend, &["injected"]);
}

#[test]
fn a_committed_update_is_never_read_before_its_step_is_queued() {
    let rig = Rig::new(Options::new().budget(MIB));
    let [late, early] = [MIB, MIB].map(|size| Variable::new(zeros(&rig.device, size)));
    let gate = rig.hold(Call::ToHost);
    rig.device.run(&increment_both()).variable(&early).variable(&late).no_copy().wait().unwrap();
    let mut reading = late.read().unwrap().to_vec::<u32>();
    assert!(pollster::block_on(poll_once(&mut reading)).is_none(), "it read the old host copy");
    drop(gate);
    assert_eq!(reading.wait().unwrap()[0], 1);
}

#[test]
fn a_write_waits_for_a_committed_run_that_has_yet_to_read() {
    let rig = Rig::new(Options::new().budget(2 * MIB));
    let copy = Kernel::new("copy").with(cpu::Source::new(|call| {
        call.output_bytes(1)?.copy_from_slice(call.input_bytes(0)?);
        Ok(())
    }));
    let mut builder = Computation::builder();
    let donor = builder.donated();
    builder.step(&increment(), 1).update(donor);
    let copied = builder.step(&copy, 1).input(donor).output(DType::U32, [MIB / 4]);
    let computation = builder.build(copied).unwrap();
    let _in_the_way = zeros(&rig.device, MIB);
    let mut tensor = zeros(&rig.device, MIB).try_into_mut().unwrap();
    let gate = rig.hold(Call::ToHost);
    let results = rig.device.run(&computation).write(&mut tensor).wait().unwrap();
    let mut write = tensor.write_bytes(0, &[9; 4]);
    for _ in 0..10 {
        assert!(pollster::block_on(poll_once(&mut write)).is_none(), "it overtook the read");
        std::thread::sleep(std::time::Duration::from_millis(3));
    }
    drop(gate);
    write.wait().unwrap();
    assert_eq!(first(results.leaf(&[]).unwrap()).unwrap(), 1);
}

#[test]
fn a_run_that_is_dropped_while_it_waits_changes_nothing() {
    let rig = Rig::new(Options::new().budget(MIB));
    let [early, late] = [MIB, MIB].map(|size| Variable::new(zeros(&rig.device, size)));
    let gate = rig.hold(Call::ToHost);
    let run = rig.device.run(&increment_both()).variable(&early).variable(&late);
    assert!(pollster::block_on(poll_once(run.into_future())).is_none());
    drop(gate);
    rig.device.sync_all().wait().unwrap();
    assert_eq!([early, late].map(|variable| first(&variable.read().unwrap()).unwrap()), [0, 0]);
}

#[test]
fn an_update_whose_swap_in_fails_keeps_the_host_copy() {
    let rig = Rig::new(Options::new());
    let mut donor = zeros(&rig.device, MIB);
    donor.swap_out().wait().unwrap();
    rig.fail_later(Call::ToDevice, 0, Backend);
    assert_fails(
        rig.device.launch(&increment()).donate(&mut donor).wait(),
        Backend,
        &["host to device"],
    );
    assert_eq!(first(&donor).unwrap(), 0);
}

#[test]
fn only_an_allocator_that_tolerates_it_is_freed_early() {
    struct Own(bool);
    // SAFETY: the regions are `HostAllocator`'s, and the CPU's queued work keeps those that it uses.
    unsafe impl ApplicationAllocator for Own {
        fn name(&self) -> &str {
            "own"
        }

        fn allocate(&self, _: usize, size: u64, _: bool) -> Result<Region> {
            HostAllocator::new("own").allocate(size)
        }

        fn tolerates_early_free(&self) -> bool {
            self.0
        }
    }
    for (tolerates, reserved) in [(false, MIB), (true, 0)] {
        let mut registry = tensorferry::registry();
        registry.unregister_allocator(PlatformId::CPU, MemoryKind::Device);
        let adapt = move |id: tensorferry::DeviceId, _: &_| {
            Ok(AllocatorAdapter::new(Arc::new(Own(tolerates)), id.ordinal()))
        };
        // SAFETY: the CPU's streams use any host memory.
        unsafe { registry.register_allocator(PlatformId::CPU, MemoryKind::Device, adapt) }.unwrap();
        let device = registry.open(Options::new().device("cpu")).wait().unwrap();
        let gate = Arc::new(Signal::default());
        let held = gate.clone();
        let waits = Kernel::new("waits").with(cpu::Source::new(move |_| {
            held.block();
            Ok(())
        }));
        device.launch(&waits).output(DType::U8, [MIB]).wait().unwrap();
        let while_running = device.stats().reserved;
        gate.finish(Ok(()));
        assert_eq!(while_running, reserved);
    }
}

#[test]
fn a_copy_that_was_under_way_does_not_revive_a_failed_run() {
    let rig = Rig::new(Options::new().budget(2 * MIB));
    let mut builder = Computation::builder();
    let increment = increment();
    let variable = builder.variable();
    let value = builder.value_of(variable);
    builder.step(&increment, 1).update(value);
    builder.step(&increment, 1).output(DType::U32, [MIB / 4]);
    builder.step(&increment, 1).update(value);
    let computation = builder.build(Tree::Tuple(Vec::new())).unwrap();

    // The second step waits for another tensor to leave, and fails while the variable leaves too.
    let _other = zeros(&rig.device, MIB);
    let variable = Variable::new(zeros(&rig.device, MIB));
    let saving = rig.hold(Call::ToHost);
    let stepping = rig.hold(Call::Launch);
    rig.device.run(&computation).variable(&variable).wait().unwrap();
    let half_done = variable.read().unwrap();
    let leaving = half_done.evict();
    std::thread::sleep(std::time::Duration::from_millis(20));
    rig.refuse(Call::Launch, 0, Backend);
    drop(saving);
    assert_fails(first(&half_done), Backend, &["injected"]);
    drop(stepping);
    drop(leaving.wait());
    assert_fails(first(&half_done), Backend, &["injected"]);
}
