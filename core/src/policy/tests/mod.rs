//! The policy alone, on generated traces, against simulated LRU, LFU and Belady.

mod caches;
mod traces;

use caches::{Baseline, Moved, simulate, with_policy};
use traces::Adam;

use super::{Policy, Standing, Touch};

const SEEDS: std::ops::Range<u64> = 0..3;

#[test]
fn any_order_of_use_moves_little_more_than_the_better_of_lru_and_lfu() {
    let mut failures = Vec::new();
    for seed in SEEDS {
        for (name, trace) in traces::all(seed) {
            let [lru, lfu, belady] =
                [Baseline::Lru, Baseline::Lfu, Baseline::Belady].map(|it| simulate(&trace, it));
            let ours = with_policy(&trace, true);
            let ratio = ours.total() as f64 / lru.total().min(lfu.total()) as f64;
            let of_belady = |moved: &Moved| moved.total() as f64 / belady.total() as f64;
            println!(
                "{name:28} {ratio:.2} x the better; of Belady: ours {:.2}, LRU {:.2}, LFU {:.2}; \
                 {} prefetches, {} wasted, {} misses",
                of_belady(&ours),
                of_belady(&lru),
                of_belady(&lfu),
                ours.prefetches,
                ours.wasted,
                ours.misses,
            );
            if ratio > 1.15 {
                failures.push((name, seed, ratio));
            }
        }
    }
    assert_eq!(failures, []);
}

#[test]
fn a_loop_moves_its_excess_and_the_buffer_and_all_of_it_ahead_of_its_use() {
    let counts = [65, 66, 70, 80, 100, 128, 256, 1000];
    for (count, is_loaded) in counts.into_iter().flat_map(|count| [(count, false), (count, true)]) {
        let [short, long] = [3, 103].map(|passes| {
            let trace = traces::looping(count, passes);
            with_policy(&if is_loaded { trace.loaded() } else { trace }, true)
        });
        let excess = (count as u64 - 64) * traces::SIZE;
        let each = (long.up - short.up) / 100;
        assert!(each <= excess * 102 / 100 + 2 * traces::SIZE, "{count}: {each} for {excess}");
        assert_eq!((long.down, long.misses, long.wasted), (short.down, short.misses, 0), "{count}");
    }
}

#[test]
fn a_loop_is_settled_by_its_third_pass_whichever_order_its_first_has_favoured() {
    let mut failures = Vec::new();
    for count in [66, 72, 80, 100, 128, 256] {
        for seed in 0..50 {
            let up =
                |passes| with_policy(&traces::shuffled_loop(count, passes, seed).loaded(), true).up;
            let third = (up(3) - up(2)) / traces::SIZE;
            if third > (count as u64 - 64) * 105 / 100 + 4 {
                failures.push((count, seed, third));
            }
        }
    }
    assert_eq!(failures, []);
}

#[test]
fn what_is_predictable_is_prefetched_under_any_order() {
    let moved = with_policy(&traces::models(&mut fastrand::Rng::with_seed(1), &[48, 48]), true);
    assert!(
        moved.prefetches > 2 * moved.misses && moved.wasted < moved.prefetches / 16,
        "{moved:?}"
    );
}

#[test]
fn nothing_is_prefetched_if_that_is_off() {
    assert_eq!(with_policy(&traces::looping(100, 5), false).prefetches, 0);
}

#[test]
fn adam_moves_little_more_than_the_least_possible() {
    let mut failures = Vec::new();
    for layers in [24, 96] {
        for (accumulation, activations) in [(1..=1, 0), (1..=1, 4), (4..=4, 0), (1..=4, 4)] {
            for (fresh_gradients, fused) in [(false, true), (false, false), (true, true)] {
                let accumulation = accumulation.clone();
                let adam = Adam { layers, accumulation, activations, fresh_gradients, fused };
                let (trace, least) = adam.trace(40);
                let ratio = with_policy(&trace, true).total() as f64 / least as f64;
                println!("{adam:?}: {ratio:.3}");
                if ratio > 1.2 {
                    failures.push((adam, ratio));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{failures:?}");
}

#[test]
fn training_is_settled_by_its_fourth_step_whichever_order_its_first_has_favoured() {
    for layers in [48, 96, 192] {
        let moved =
            |steps| with_policy(&traces::adam_tensor_by_tensor(layers, steps), true).total();
        let [fourth, late] = [4, 40].map(|step| moved(step) - moved(step - 1));
        assert!(fourth <= late, "{layers} layers: {fourth} against {late}");
    }
}

#[test]
fn an_upload_counts_once_however_often_it_had_to_pause() {
    let victims = |pauses: usize| {
        let mut policy = Policy::new(false);
        policy.set_capacity(32);
        (0..64).for_each(|id| policy.add(id, 1));
        let uploads = (0..64).map(|id| (id, Touch::Create, if id < 16 { 1 + pauses } else { 1 }));
        let mut victims = Vec::new();
        for (step, (id, touch, times)) in
            uploads.chain((0..64).map(|id| (id, Touch::Read, 1))).enumerate()
        {
            if step >= 32 {
                let victim = policy.victim(1, Some(id), false).unwrap();
                policy.set_standing(victim.0, Standing::Fetchable);
                victims.push(victim);
            }
            policy.set_standing(id, Standing::Busy);
            (0..times).for_each(|_| policy.touch(&mut [(id, touch)]));
            policy.set_standing(id, Standing::Dirty);
        }
        victims
    };
    assert_eq!(victims(2), victims(0));
}

#[test]
fn the_first_victims_among_many_tensors_rank_only_a_few_of_them() {
    let mut policy = Policy::new(true);
    for id in 0..100_000 {
        policy.add(id, 1);
        policy.set_standing(id, Standing::Clean);
    }
    for id in 0..2000 {
        assert_eq!(policy.victim(1, None, false).unwrap().0, id);
        policy.set_standing(id, Standing::Fetchable);
    }
    assert!(policy.swept() <= 4096);
}
