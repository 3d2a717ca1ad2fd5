//! When a computation is replayed as a graph, and when it goes step by step.

use tensorferry::{Computation, DType, Device, MIB, Options, Tensor};

use crate::idle_kernel;
use crate::mock::{card, get, set, with_mock};
use crate::support::noisy;

const STEPS: i32 = 10;

/// The even steps read its input, and the others write an intermediate.
fn computation() -> Computation {
    let kernel = idle_kernel();
    let mut builder = Computation::builder();
    let input = builder.input();
    for _ in 0..STEPS / 2 {
        builder.step(&kernel, 1).input(input);
        builder.step(&kernel, 1).output(DType::U8, [1000]);
    }
    builder.build(input).unwrap()
}

/// The kernels and the graphs that one run launches, and the nodes that it changes.
fn run(device: &Device, computation: &Computation, input: &Tensor) -> [i32; 3] {
    let counts = [c"LAUNCHES", c"GRAPH_LAUNCHES", c"CHANGED_NODES"];
    counts.iter().for_each(|count| set(count, 0));
    device.run(computation).input(input).wait().unwrap();
    device.sync_all().wait().unwrap();
    counts.map(get)
}

#[test]
fn a_repeated_computation_is_one_launch_while_its_tensors_stay() {
    with_mock("", || {
        let device = card("cuda", 16 * MIB);
        let computation = computation();
        let [first, second] = [1, 2].map(|seed| noisy(&device, MIB, seed).0);
        let run = |input| run(&device, &computation, input);
        assert_eq!([&first; 3].map(run), [[STEPS, 0, 0]; 3]);
        assert_eq!(run(&first), [0, 1, STEPS]);
        assert_eq!(run(&first), [0, 1, 0]);
        assert_eq!(run(&second), [0, 1, STEPS / 2]);
        first.evict().wait().unwrap();
        assert_eq!(run(&first), [STEPS, 0, 0]);
        assert_eq!(run(&first)[..2], [0, 1]);
        let excess = [3, 4].map(|seed| noisy(&device, 8 * MIB, seed));
        second.prefetch().wait().unwrap();
        assert_eq!(run(&second), [STEPS, 0, 0]);
        drop(excess);
        assert_eq!(run(&second)[..2], [0, 1]);
        assert_eq!((get(c"GRAPHS"), device.stats().compilations), (2, 1));
        drop(computation);
        assert_eq!(get(c"GRAPHS"), 0);
    });
}

#[test]
fn without_a_graph_or_a_pool_the_steps_are_launched_one_by_one() {
    with_mock("", || {
        for (status, pooling) in [(2, true), (0, false)] {
            set(c"INSTANTIATE_STATUS", status);
            let device = tensorferry::open(Options::new().device("cuda").pooling(pooling));
            let device = device.wait().unwrap();
            let computation = computation();
            let (input, _) = noisy(&device, MIB, 1);
            assert_eq!([(); 6].map(|()| run(&device, &computation, &input)), [[STEPS, 0, 0]; 6]);
            assert_eq!(get(c"GRAPHS"), 0);
        }
    });
}
