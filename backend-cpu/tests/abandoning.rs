//! Drops and forgets each kind of future after each number of polls. What it borrowed is then free
//! to change, and the device works on.

mod support;

use std::future::IntoFuture;

use futures_lite::future::poll_once;
use support::{ending, kernel, plain_devices};
use tensorferry_backend_cpu::strict::{Strict, StrictOptions};
use tensorferry_core::{
    Advice, Completion, Computation, DType, Device, HostSlice, HostTensor, KIB, MIB, Options,
    Result, Tensor, TensorMut, Tree, Tuple, Variable,
};

const WORDS: u32 = 64 << 10;
const BUDGET: u64 = 2 * MIB;
const CANARY: u32 = 0xcaca_caca;

/// A device with work queued and too little room, so that every future has to wait.
struct Scene {
    device: Device,
    twin: Device,
    /// A slow kernel is writing it.
    busy: Tensor,
    evicted: Tensor,
    writable: TensorMut,
    unified: TensorMut,
    host: HostTensor,
    tuple: Tuple,
    variable: Variable,
    /// What the futures borrow.
    buffer: Vec<u32>,
    _filler: Vec<Tensor>,
}

impl Scene {
    fn new(device: &Device, twin: &Device) -> Result<Self> {
        let filled = |value: u32| device.upload(vec![value; WORDS as usize], [WORDS]).wait();
        let tuple = device.lay_out(&Tree::tuple([device.zeros(DType::U8, [4]).wait()?])).wait()?;
        let unified = device.alloc_unified(DType::U32, [4], 4).wait()?;
        let evicted = filled(2)?;
        let writable = filled(3)?.copy().wait()?;
        let variable = filled(4)?;
        let host = evicted.swap_out().wait()?;
        let _filler = (0..6).map(filled).collect::<Result<_>>()?;
        let source = filled(1)?;
        let slow = kernel("slow_copy");
        let launch = device.launch(&slow).input(&source).output(DType::U32, [WORDS]);
        let [busy] = launch.scalar(WORDS).scalar(1000u32).wait()?;
        let device = device.clone();
        let twin = twin.clone();
        let variable = Variable::new(variable);
        let buffer = vec![5; WORDS as usize];
        Ok(Self {
            device,
            twin,
            busy,
            evicted,
            writable,
            unified,
            host,
            tuple,
            variable,
            buffer,
            _filler,
        })
    }

    fn check(mut self, future: &str) -> Result<()> {
        self.buffer.fill(CANARY);
        self.device.sync_all().wait()?;
        drop((self.tuple, self.unified));
        // Whatever a forgotten future still holds can be evicted. Work that it began may yet change the budget.
        self.device.set_budget(BUDGET).wait()?;
        // Only `lay_out` takes leases as it goes, which are leaked with it.
        let room = if future == "lay_out" { BUDGET / 2 } else { BUDGET };
        self.device.zeros(DType::U8, [room]).wait()?;
        let only = |values: Vec<u32>, allowed: &[u32]| {
            assert_eq!(values.iter().find(|value| !allowed.contains(value)), None);
        };
        only(self.busy.to_vec().wait()?, &[1]);
        only(self.evicted.to_vec().wait()?, &[2]);
        let written = self.writable.to_vec::<u32>().wait()?;
        assert!(!written.contains(&CANARY));
        let updated = self.variable.read().unwrap().to_vec::<u32>().wait()?;
        only(updated.clone(), if updated[0] == 4 { &[4] } else { &[5] });
        only(self.buffer, &[CANARY]);
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
struct Abandon {
    polls: u32,
    forgets: bool,
}

impl Abandon {
    /// Says whether it was still unfinished.
    fn of<'a, T>(self, future: impl IntoFuture<IntoFuture = Completion<'a, T>>) -> bool {
        let mut completion = future.into_future();
        for _ in 0..self.polls {
            if let Some(outcome) = pollster::block_on(poll_once(&mut completion)) {
                return outcome.map(|_| false).unwrap();
            }
        }
        if self.forgets {
            std::mem::forget(completion);
        }
        true
    }
}

type Start = fn(&mut Scene, Abandon) -> bool;

fn two_steps() -> Computation {
    let mut builder = Computation::builder();
    let variable = builder.variable();
    let input = builder.input();
    let value = builder.value_of(variable);
    builder.step(&kernel("add"), 1).update(value).scalar(1u32).scalar(WORDS);
    let mut step = builder.step(&kernel("slow_copy"), 1);
    let copy = step.input(input).output(DType::U32, [WORDS]);
    step.scalar(WORDS).scalar(0u32);
    builder.build(copy).unwrap()
}

#[rustfmt::skip]
const FUTURES: &[(&str, Start)] = &[
    ("upload", |s, a| a.of(s.device.upload(&s.buffer, [WORDS]))),
    ("load", |s, a| a.of(s.device.load(bytemuck::cast_slice::<_, u8>(&s.buffer), DType::U32, [WORDS]))),
    ("upload_many", |s, a| {
        let slices: Vec<_> = s.buffer.chunks(4096).map(|part| HostSlice::new(part, [4096]).unwrap()).collect();
        a.of(s.device.upload_many(&slices))
    }),
    ("host_tensor", |s, a| a.of(s.device.host_tensor(&s.buffer, [WORDS]))),
    ("alloc", |s, a| a.of(s.device.alloc(DType::U8, [MIB]))),
    ("zeros", |s, a| a.of(s.device.zeros(DType::U8, [MIB]))),
    ("alloc_unified", |s, a| a.of(s.device.alloc_unified(DType::U8, [64 * KIB], 4))),
    ("swap_in", |s, a| a.of(s.device.swap_in(&s.host))),
    ("read_into", |s, a| a.of(s.busy.read_into(&mut s.buffer))),
    ("to_vec", |s, a| a.of(s.busy.to_vec::<u32>())),
    ("to_host", |s, a| a.of(s.busy.to_host())),
    ("download_many", |s, a| a.of(s.device.download_many([&s.busy, &s.evicted]))),
    ("debug_string", |s, a| a.of(s.busy.debug_string(8))),
    ("ready", |s, a| a.of(s.busy.ready())),
    ("checksum", |s, a| a.of(s.evicted.checksum())),
    ("copy", |s, a| a.of(s.busy.copy())),
    ("rows", |s, a| a.of(s.evicted.rows(1..))),
    ("copy_to", |s, a| a.of(s.busy.copy_to(&s.twin))),
    ("swap_out", |s, a| a.of(s.busy.swap_out())),
    ("evict", |s, a| a.of(s.busy.evict())),
    ("prefetch", |s, a| a.of(s.evicted.prefetch())),
    ("keep_resident", |s, a| { let is_unfinished = a.of(s.evicted.keep_resident()); s.evicted.allow_eviction(); is_unfinished }),
    ("lease", |s, a| a.of(s.evicted.lease())),
    ("lend", |s, a| a.of(s.evicted.lend(&s.device.stream()))),
    ("lend_mut", |s, a| a.of(s.writable.lend_mut(&s.device.stream()))),
    ("write", |s, a| a.of(s.writable.write(&s.buffer))),
    ("write_bytes", |s, a| a.of(s.writable.write_bytes(3, &bytemuck::cast_slice(&s.buffer)[6..]))),
    ("copy_from", |s, a| a.of(s.writable.copy_from(&s.busy))),
    ("select to_device", |s, a| a.of(s.busy.select().step_by(0, -2).unwrap().to_device(&s.twin))),
    ("select to_host", |s, a| a.of(s.busy.select().step_by(0, 3).unwrap().to_host(&s.device))),
    ("select read_into", |s, a| a.of(s.busy.select().step_by(0, -1).unwrap().read_into(&mut s.buffer))),
    ("scatter_rows", |s, a| {
        let rows: Vec<_> = (0..WORDS).rev().collect();
        a.of(s.writable.scatter_rows(&rows, HostSlice::new(&s.buffer, [WORDS]).unwrap().select()))
    }),
    ("on_host_mut", |s, a| a.of(s.unified.on_host_mut::<u32>())),
    ("advise", |s, a| a.of(s.unified.advise(Advice::ReadMostly))),
    ("launch", |s, a| a.of(s.device.launch(&kernel("axpy")).input(&s.busy).input(&s.evicted).write(&mut s.writable).scalar(1u32).scalar(WORDS))),
    ("update", |s, a| a.of(s.device.launch(&kernel("add")).update(&s.variable).scalar(1u32).scalar(WORDS))),
    ("run", |s, a| a.of(s.device.run(&two_steps()).variable(&s.variable).input(&s.evicted))),
    ("lay_out", |s, a| a.of(s.device.lay_out(&Tree::tuple([s.evicted.clone(), s.busy.clone()])))),
    ("take", |s, a| a.of(s.tuple.take(&[0]))),
    ("buffers", |s, a| a.of(s.tuple.buffers())),
    ("sync_all", |s, a| a.of(s.device.sync_all())),
    ("trim", |s, a| a.of(s.device.trim())),
    ("set_budget", |s, a| a.of(s.device.set_budget(BUDGET - 256 * KIB))),
    ("set_host_budget", |s, a| a.of(s.device.set_host_budget(64 * MIB))),
    ("sleep", |s, a| a.of(s.device.sleep())),
    ("wake", |s, a| a.of(s.device.wake())),
    ("finish_trace", |s, a| { s.device.start_trace(); a.of(s.device.finish_trace()) }),
];

fn options() -> Options {
    Options::new().budget(BUDGET).staging_budget(64 * KIB).copy_threads(1)
}

/// Goes on to more polls until the future finishes within them, and returns how many that took.
fn abandon_ever_later(name: &str, mut abandon_after: impl FnMut(u32) -> bool) -> u32 {
    let counts = [0, 1, 2, 3, 4, 6, 9, 14, 20, 40];
    let finishes = |&polls: &u32| {
        println!("{name} after {polls} polls");
        !abandon_after(polls)
    };
    counts.into_iter().find(finishes).unwrap_or(u32::MAX)
}

fn on_strict_cards(forgets: bool) {
    let mut were_under_way = 0;
    for (&(name, start), seed) in FUTURES.iter().zip(0..) {
        let abandon_after = |polls| {
            ending(move || {
                let card = Strict::new(StrictOptions::new().seed(seed));
                let [device, twin] = [(); 2].map(|()| card.open(options()).wait().unwrap());
                let mut scene = Scene::new(&device, &twin).unwrap();
                let was_unfinished = start(&mut scene, Abandon { polls, forgets });
                scene.check(name).unwrap();
                drop((device, twin));
                // A forgotten future leaks its device, as any forgotten value leaks what it owns.
                if !forgets {
                    card.finish().unwrap();
                }
                assert_eq!(card.violations(), []);
                was_unfinished
            })
        };
        were_under_way += usize::from(abandon_ever_later(name, abandon_after) > 1);
    }
    assert!(were_under_way > FUTURES.len() / 2, "only {were_under_way} ever had to wait");
}

fn on_plain_devices(forgets: bool) {
    for &(name, start) in FUTURES {
        ending(move || {
            let [in_place, staged] = plain_devices(&options());
            for (polls, (device, twin)) in
                [(1, (&in_place, &staged)), (1, (&staged, &in_place)), (3, (&staged, &in_place))]
            {
                println!("{name} after {polls} polls");
                let mut scene = Scene::new(device, twin).unwrap();
                start(&mut scene, Abandon { polls, forgets });
                scene.check(name).unwrap();
            }
        });
    }
}

#[test]
fn each_future_is_dropped_on_a_strict_card() {
    on_strict_cards(false);
}

#[test]
fn each_future_is_forgotten_on_a_strict_card() {
    on_strict_cards(true);
}

#[test]
fn each_future_is_dropped_beside_real_threads() {
    on_plain_devices(false);
}

#[test]
fn each_future_is_forgotten_beside_real_threads() {
    on_plain_devices(true);
}

#[test]
fn an_upload_ends_although_its_room_is_taken_between_any_two_polls() {
    let [device, _] = plain_devices(&Options::new().budget(MIB));
    let bytes: Vec<_> = (0..MIB).map(|index| (index % 251) as u8).collect();
    let mut upload = device.upload(&bytes, [MIB]);
    let mut _rival = None;
    let uploaded = (0..13).find_map(|_| {
        // It has no backup, so the upload has to wait for its eviction.
        _rival = Some(device.upload(vec![1u8; MIB as usize], [MIB]).wait().unwrap());
        pollster::block_on(poll_once(&mut upload))
    });
    assert_eq!(uploaded.expect("it never ends").unwrap().to_bytes().wait().unwrap(), bytes);
}
