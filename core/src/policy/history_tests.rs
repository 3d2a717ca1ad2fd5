use super::*;

fn with_tensors(count: usize) -> History {
    let mut history = History::default();
    (0..count).for_each(|id| history.add(id));
    history
}

fn run(history: &mut History, uses: impl IntoIterator<Item = Id>) {
    uses.into_iter().for_each(|id| history.observe(id, false, drop));
}

/// The regular tensors in the order that is forecast, if a cycle is in sight.
fn forecast(history: &mut History) -> Option<Vec<Id>> {
    history.cursor()?;
    Some(history.iteration().regulars.iter().map(|regular| regular.id).collect())
}

#[test]
fn a_cycle_is_in_sight_early_in_its_second_iteration() {
    let mut history = with_tensors(6);
    run(&mut history, [3, 1, 4, 0, 5, 2]);
    assert_eq!(forecast(&mut history), None);
    run(&mut history, [3, 1, 4, 0]);
    assert_eq!(forecast(&mut history).unwrap(), [5, 2, 3, 1, 4, 0]);
}

#[test]
fn a_backward_pass_is_told_from_the_forward_one() {
    let mut history = with_tensors(8);
    run(&mut history, (0..8).chain((0..8).rev()).chain(0..6));
    assert_eq!(forecast(&mut history).unwrap(), [6, 7, 5, 4, 3, 2, 1, 0]);
    run(&mut history, [6, 7, 7, 6, 5, 4, 3]);
    assert_eq!(forecast(&mut history).unwrap(), [2, 1, 0, 3, 4, 5, 6, 7]);
}

#[test]
fn activations_that_are_dropped_or_kept_do_not_hide_the_weights() {
    for are_kept in [false, true] {
        let mut history = with_tensors(10);
        let mut activations = 10..;
        for weight in (0..10).cycle().take(34) {
            let activation = if are_kept { activations.next().unwrap() } else { 10 };
            history.add(activation);
            run(&mut history, [activation, weight, activation]);
            if !are_kept {
                history.remove(activation);
            }
        }
        let mut order = forecast(&mut history).unwrap();
        order.retain(|&id| id < 10);
        assert_eq!(order, [4, 5, 6, 7, 8, 9, 0, 1, 2, 3]);
        assert!(history.is_steady());
    }
}

#[test]
fn random_uses_seldom_look_like_a_cycle() {
    let mut history = with_tensors(32);
    let mut random = fastrand::Rng::with_seed(1);
    let mut is_taken_for_a_cycle = || {
        history.observe(random.usize(..32), false, drop);
        history.cursor().is_some()
    };
    assert!((0..200_000).filter(|_| is_taken_for_a_cycle()).count() < 200);
    assert_eq!(history.uses.len(), LEAST_USES);
}

#[test]
fn a_new_cycle_replaces_the_old() {
    let mut history = with_tensors(5);
    run(&mut history, (0..5).cycle().take(20));
    (5..9).for_each(|id| history.add(id));
    run(&mut history, (5..9).cycle().take(48));
    assert_eq!(forecast(&mut history).unwrap(), [5, 6, 7, 8]);
}

#[test]
fn a_declared_order_holds_through_skips_and_strangers_until_its_tensors_are_gone() {
    let mut history = with_tensors(8);
    history.declare(&[0, 1, 2, 3, 4, 5]);
    assert_eq!(forecast(&mut history).unwrap(), [0, 1, 2, 3, 4, 5]);
    run(&mut history, [0, 7, 6, 7, 2, 2, 1]);
    assert_eq!(forecast(&mut history).unwrap(), [3, 4, 5, 0, 1, 2]);
    (0..6).for_each(|id| history.remove(id));
    assert!(!history.is_declared());
}

#[test]
fn the_order_of_loading_is_a_first_guess_that_is_soon_given_up() {
    let loaded = || {
        let mut history = History::default();
        for id in 0..8 {
            history.add(id);
            history.observe_load(id);
        }
        history
    };
    let mut history = loaded();
    run(&mut history, 0..4);
    assert_eq!(forecast(&mut history).unwrap(), [4, 5, 6, 7, 0, 1, 2, 3]);
    let mut history = loaded();
    run(&mut history, [6, 2, 7, 0, 5, 3, 1, 4, 6, 2, 7, 0, 5]);
    assert_eq!(forecast(&mut history).unwrap(), [3, 1, 4, 6, 2, 7, 0, 5]);
}
