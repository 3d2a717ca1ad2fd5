//! Orders of use.

use std::ops::RangeInclusive;

use fastrand::Rng;

use crate::policy::{Id, Touch};

pub const SIZE: u64 = 1024;
const USES: usize = 12_000;

pub enum Step {
    Add(Id),
    /// It goes onto the device if that has room.
    Load(Id),
    Use(Vec<(Id, Touch)>),
    Remove(Id),
}

pub struct Trace {
    pub room: u64,
    pub sizes: Vec<u64>,
    pub steps: Vec<Step>,
}

impl Trace {
    /// Reads of equal tensors, with room for 64.
    fn of(reads: impl IntoIterator<Item = Id>) -> Self {
        let reads: Vec<_> = reads.into_iter().collect();
        let mut trace = Self { room: 64 * SIZE, sizes: Vec::new(), steps: Vec::new() };
        (0..=*reads.iter().max().unwrap()).for_each(|_| _ = trace.add(SIZE));
        trace.steps.extend(reads.into_iter().map(|id| Step::Use(vec![(id, Touch::Read)])));
        trace
    }

    fn add(&mut self, size: u64) -> Id {
        self.steps.push(Step::Add(self.sizes.len()));
        self.sizes.push(size);
        self.sizes.len() - 1
    }

    fn run(&mut self, touches: impl IntoIterator<Item = (Id, Touch)>) {
        self.steps.push(Step::Use(touches.into_iter().collect()));
    }

    pub fn loaded(mut self) -> Self {
        let count = self.sizes.len();
        self.steps.splice(count..count, (0..count).map(Step::Load));
        self
    }

    fn in_room(self, tensors: u64) -> Self {
        Self { room: tensors * SIZE, ..self }
    }

    /// Sizes from a sixteenth to four times the usual.
    fn of_mixed_sizes(mut self, random: &mut Rng) -> Self {
        self.sizes.iter_mut().for_each(|size| *size = (SIZE / 16) << random.u8(..7));
        self
    }

    /// Every third tensor is updated.
    fn with_writes(mut self) -> Self {
        for step in &mut self.steps {
            if let Step::Use(touches) = step
                && touches[0].0 % 3 == 0
            {
                touches[0].1 = Touch::Update;
            }
        }
        self
    }

    /// Each use also reads the output of the one before.
    fn with_activations(mut self) -> Self {
        let steps = std::mem::take(&mut self.steps);
        let mut input = None;
        for step in steps {
            let Step::Use(mut touches) = step else {
                self.steps.push(step);
                continue;
            };
            let output = self.add(SIZE / 2);
            touches.extend(input.map(|input| (input, Touch::Read)));
            touches.push((output, Touch::Create));
            self.run(touches);
            self.steps.extend(input.replace(output).map(Step::Remove));
        }
        self
    }
}

fn zipf(random: &mut Rng, count: usize, exponent: f64) -> Id {
    let weight = |rank: usize| ((rank + 1) as f64).powf(-exponent);
    let mut lot = random.f64() * (0..count).map(weight).sum::<f64>();
    let is_drawn = |&rank: &usize| {
        lot -= weight(rank);
        lot <= 0.0
    };
    (0..count).find(is_drawn).unwrap_or(0)
}

/// Pieces that `next` makes from their number, until the trace is long enough.
fn pieces<I: IntoIterator<Item = Id>>(next: impl FnMut(usize) -> I) -> Trace {
    Trace::of((0..).flat_map(next).take(USES))
}

/// Each layer uses its shared tensors, and then `drawn` of its 32 experts.
fn experts(random: &mut Rng, layers: usize, shared: usize, drawn: usize, exponent: f64) -> Trace {
    pieces(|number| {
        let first = number % layers * (shared + 32);
        let mut uses: Vec<_> = (first..first + shared).collect();
        while uses.len() < shared + drawn {
            let expert = first + shared + zipf(random, 32, exponent);
            uses.extend(Some(expert).filter(|expert| !uses.contains(expert)));
        }
        uses
    })
}

/// Each request runs one of the models, picked at random.
pub fn models(random: &mut Rng, sizes: &[usize]) -> Trace {
    pieces(|_| {
        let model = random.usize(..sizes.len());
        let first = sizes[..model].iter().sum();
        first..first + sizes[model]
    })
}

/// Two models, each of which serves so many requests in a row.
fn in_turns(requests: usize, size: usize) -> Trace {
    pieces(|number| (0..size).map(move |index| number / requests % 2 * size + index))
}

/// Each phase picks one of eight sets, and goes through it in a loop or at random.
fn phases(random: &mut Rng, size: usize, passes: usize) -> Trace {
    pieces(|number| {
        let first = random.usize(..8) * size;
        let index = |time| if number % 2 == 0 { time % size } else { random.usize(..size) };
        (0..size * passes).map(index).map(|index| first + index).collect::<Vec<_>>()
    })
}

/// Each request runs a base model a few times, with one of twenty small adapters for each layer.
fn with_adapters(random: &mut Rng, room: u64) -> Trace {
    let mut trace = pieces(|_| {
        let first = 32 + 32 * zipf(random, 20, 1.0);
        (0..random.usize(1..=4) * 32).flat_map(move |time| [time % 32, first + time % 32])
    });
    trace.sizes[32..].fill(SIZE / 8);
    trace.in_room(room)
}

/// A paged cache. Each token reads its sequence's pages and writes the last, and sequences grow and end.
fn sequences(random: &mut Rng, page_sizes: &[u64]) -> Trace {
    let mut trace = Trace { room: 128 * SIZE, sizes: Vec::new(), steps: Vec::new() };
    let mut sequences = vec![Vec::new(); 24];
    while trace.steps.len() < USES {
        let pages = &mut sequences[zipf(random, 24, 1.0)];
        let mut size = pages.first().map_or(0, |&page| trace.sizes[page]);
        let mut growth = 0;
        if pages.is_empty() || random.u8(..25) == 0 {
            trace.steps.extend(pages.drain(..).map(Step::Remove));
            size = page_sizes[random.usize(..page_sizes.len())];
            growth = random.usize(2..22);
        }
        for _ in 0..random.usize(1..=4) {
            for _ in 0..growth {
                let page = trace.add(size);
                trace.run([(page, Touch::Create)]);
                pages.push(page);
            }
            pages.iter().for_each(|&page| trace.run([(page, Touch::Read)]));
            trace.run(pages.last().map(|&page| (page, Touch::Update)));
            growth = usize::from(random.u8(..8) == 0);
        }
    }
    trace
}

pub fn looping(count: usize, passes: usize) -> Trace {
    Trace::of((0..count).cycle().take(count * passes))
}

/// A loop in another order than the one in which its tensors were made.
pub fn shuffled_loop(count: usize, passes: usize, seed: u64) -> Trace {
    let mut order = Vec::from_iter(0..count);
    Rng::with_seed(seed).shuffle(&mut order);
    Trace::of(order.repeat(passes))
}

pub fn all(seed: u64) -> Vec<(&'static str, Trace)> {
    let r = &mut Rng::with_seed(seed);
    let sizes = &mut Rng::with_seed(!seed);
    let skewed = |r: &mut Rng| pieces(|_| [zipf(r, 300, 1.0)]);
    let mut place = 100usize;
    let mut stack = Vec::from_iter(0..300);
    let fixed: Vec<_> = (0..1500).map(|time| time / 100 * 20 + r.usize(..40)).collect();
    vec![
        ("experts", experts(r, 8, 4, 2, 1.0)),
        ("experts alone", experts(r, 8, 0, 2, 1.6)),
        ("one expert", experts(r, 4, 4, 1, 0.0)),
        ("one expert, little room", experts(r, 4, 4, 1, 0.0).in_room(24)),
        ("experts, large dense part", experts(r, 8, 12, 2, 1.0)),
        ("experts of mixed sizes", experts(r, 8, 4, 2, 1.0).of_mixed_sizes(sizes)),
        ("experts with activations", experts(r, 8, 4, 2, 1.0).with_activations()),
        ("two models", models(r, &[48, 48])),
        ("five models", models(r, &[10, 20, 30, 40, 50])),
        ("many small models", models(r, &[6; 14])),
        ("few models, little room", models(r, &[5; 3]).in_room(12)),
        ("models with activations", models(r, &[48, 48]).with_activations()),
        ("models in short turns", in_turns(3, 48)),
        ("models in turns", in_turns(5, 48)),
        ("models in long turns", in_turns(10, 48)),
        ("small models in turns", in_turns(7, 36)),
        ("large models in turns", in_turns(6, 80).with_writes()),
        ("written models in turns", in_turns(6, 48).with_writes()),
        ("two written models", models(r, &[48, 48]).with_writes()),
        ("written experts", experts(r, 8, 4, 2, 1.0).with_writes()),
        ("written there and back", pieces(|_| (0..70).chain((0..70).rev())).with_writes()),
        ("pipeline", pieces(|n| [0..30, 30..80, 80..100][[0, 1, 1, 1, 1, 1, 2][n % 7]].clone())),
        (
            "adapters",
            pieces(|_| {
                (0..40).chain(Some(40 + 8 * zipf(r, 20, 1.0)).into_iter().flat_map(|at| at..at + 8))
            }),
        ),
        ("early exit", pieces(|_| 0..r.usize(20..100))),
        ("skipped layers", pieces(|n| Some(n % 90).filter(|_| r.u8(..4) > 0))),
        ("uniform", pieces(|_| [r.usize(..100)])),
        ("uniform, little room", pieces(|_| [r.usize(..6)]).in_room(4)),
        ("zipf", skewed(r)),
        ("zipf of mixed sizes", skewed(r).of_mixed_sizes(sizes)),
        ("zipf with writes", skewed(r).with_writes()),
        ("shifting zipf", pieces(|n| [n / 2000 * 100 + zipf(r, 200, 1.1)])),
        ("shifting set", pieces(|n| [n / 1000 * 50 + r.usize(..50)])),
        ("sliding window", pieces(|n| [n / 30 + r.usize(..56)])),
        ("hot set and scan", pieces(|n| [if r.bool() { r.usize(..48) } else { 48 + n % 2000 }])),
        (
            "loop and noise",
            pieces(|n| (0..60).chain((0..6).map(move |k| 60 + (n * 6 + k) * 37 % 401))),
        ),
        ("two loops at once", pieces(|n| if r.bool() { [n % 40] } else { [40 + n % 70] })),
        ("there and back", pieces(|_| (0..80).chain((0..80).rev()))),
        ("there and back, just over", pieces(|_| (0..66).chain((0..66).rev()))),
        ("there and back, a little over", pieces(|_| (0..74).chain((0..74).rev()))),
        ("growing loop", pieces(|n| 0..20 + n)),
        (
            "shuffled epochs",
            pieces(|_| {
                stack[..90].rotate_left(1);
                let mut epoch = stack[..90].to_vec();
                r.shuffle(&mut epoch);
                epoch
            }),
        ),
        (
            "random walk",
            pieces(|_| {
                place = (place + 400 + r.usize(..9) - 4) % 400;
                [place]
            }),
        ),
        (
            "recency",
            pieces(|_| {
                let depth = zipf(r, 300, 0.9);
                stack[..=depth].rotate_right(1);
                [stack[0]]
            }),
        ),
        (
            "blocked matmul",
            pieces(|n| [n / 144 % 12 * 12 + n % 12, 144 + n % 12 * 12 + n / 12 % 12]),
        ),
        ("a loop with locality", pieces(|_| fixed.clone())),
        (
            "loop, then zipf, and again",
            pieces(|n| [if n / 2000 % 2 == 0 { n % 100 } else { zipf(r, 300, 1.2) }]),
        ),
        ("short phases", phases(r, 50, 5)),
        ("shorter phases", phases(r, 40, 3)),
        ("long phases", phases(r, 56, 15)),
        ("adapters in each layer", with_adapters(r, 64)),
        ("the same in little room", with_adapters(r, 40)),
        ("sequences", sequences(r, &[SIZE])),
        ("sequences of mixed pages", sequences(r, &[SIZE / 4, SIZE / 2, SIZE * 3 / 2, SIZE * 4])),
    ]
}

/// Training with three times the room in weights, gradients and moments.
#[derive(Debug)]
pub struct Adam {
    pub layers: usize,
    /// The batches of one step.
    pub accumulation: RangeInclusive<u64>,
    /// A batch's activations take up to this many sixteenths of the weights.
    pub activations: u64,
    /// Whether each step makes new gradients, and drops them.
    pub fresh_gradients: bool,
    /// Whether one kernel updates a weight and its moments.
    pub fused: bool,
}

impl Adam {
    /// The trace, and a lower bound of the bytes that it moves.
    ///
    /// The moments leave and come back in each step. In each batch, so does what the weights and the
    /// gradients exceed the room by, and a gradient that is kept comes back once more for the next
    /// step. The activations push as much out again, which has to come back.
    pub fn trace(&self, steps: usize) -> (Trace, u64) {
        use Touch::{Create, Read, Update};
        let random = &mut Rng::with_seed(1);
        let all = self.layers as u64 * SIZE;
        let mut trace = Trace { room: 4 * all / 3, sizes: Vec::new(), steps: Vec::new() };
        let mut set = || (0..self.layers).map(|_| trace.add(SIZE)).collect::<Vec<_>>();
        let [weights, mut gradients, first, second] = [set(), set(), set(), set()];
        let mut least = 0;
        for _ in 0..steps {
            for batch in 0..random.u64(self.accumulation.clone()) {
                let size = SIZE * random.u64(1..=self.activations.max(1)) / 16;
                let mut saved = Vec::new();
                for &weight in &weights {
                    let input = saved.last().map(|&input| (input, Read));
                    saved.extend((self.activations > 0).then(|| trace.add(size)));
                    let output = saved.last().map(|&output| (output, Create));
                    trace.run([(weight, Read)].into_iter().chain(input).chain(output));
                }
                for (&weight, gradient) in weights.iter().zip(&mut gradients).rev() {
                    let is_new = self.fresh_gradients && batch == 0;
                    if is_new {
                        *gradient = trace.add(SIZE);
                    }
                    let written = (*gradient, if is_new { Create } else { Update });
                    let input = saved.pop();
                    trace.run(
                        [(weight, Read), written].into_iter().chain(input.map(|it| (it, Read))),
                    );
                    trace.steps.extend(input.map(Step::Remove));
                }
                let excess = 2 * all - trace.room;
                least +=
                    2 * excess + if self.activations > 0 { self.layers as u64 * size } else { 0 };
                least += if batch == 0 && !self.fresh_gradients { excess } else { 0 };
            }
            least += 4 * all;
            for layer in 0..self.layers {
                let [w, g, m, v] = [&weights, &gradients, &first, &second].map(|set| set[layer]);
                if self.fused {
                    trace.run([(w, Update), (g, Read), (m, Update), (v, Update)]);
                } else {
                    trace.run([(g, Read), (m, Update)]);
                    trace.run([(g, Read), (v, Update)]);
                    trace.run([(w, Update), (m, Read), (v, Read)]);
                }
                trace.steps.extend(self.fresh_gradients.then_some(Step::Remove(g)));
            }
        }
        (trace, least)
    }
}

/// The same training with each tensor in an operation of its own, and no activations.
pub fn adam_tensor_by_tensor(layers: usize, steps: usize) -> Trace {
    use Touch::{Read, Update};
    let mut trace =
        Trace { room: 4 * layers as u64 * SIZE / 3, sizes: Vec::new(), steps: Vec::new() };
    let layers: Vec<[Id; 4]> = (0..layers).map(|_| [SIZE; 4].map(|size| trace.add(size))).collect();
    for _ in 0..steps {
        let forward = layers.iter().map(|&[w, ..]| (w, Read));
        let backward = layers.iter().rev().flat_map(|&[w, g, ..]| [(w, Read), (g, Update)]);
        let update = |&[w, g, m, v]: &[Id; 4]| [(g, Read), (m, Update), (v, Update), (w, Update)];
        let touches = forward.chain(backward).chain(layers.iter().flat_map(update));
        touches.for_each(|touch| trace.run([touch]));
    }
    trace.loaded()
}
