//! Draws a timeline as the content of an SVG of 800 by 280.

use tensorferry::{ByteSize, KIB, Stats};

use crate::timeline::{Phase, Sample};

const LEFT: f64 = 64.0;
const RIGHT: f64 = 796.0;
const TOP: f64 = 28.0;
const BOTTOM: f64 = 254.0;
const MOST_STEPS: u64 = 6;
const MOST_POINTS: usize = 1500;
/// About what a character of a label takes.
const LETTER_WIDTH: f64 = 7.0;

/// What the right and the upper edge stand for.
struct Scale {
    seconds: f64,
    bytes: u64,
}

impl Scale {
    fn x(&self, seconds: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * seconds / self.seconds
    }

    fn y(&self, bytes: u64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * bytes as f64 / self.bytes as f64
    }
}

pub fn draw(phases: &[Phase]) -> String {
    let samples: Vec<_> = phases.iter().flat_map(|phase| &phase.samples).cloned().collect();
    let Some(last) = samples.last() else { return String::new() };
    let budget = last.stats.budget.unwrap_or(0);
    let most = samples.iter().map(|sample| sample.stats.host_live).fold(budget, u64::max);
    let step = most.div_ceil(MOST_STEPS).next_power_of_two().max(KIB);
    let scale = Scale { seconds: last.seconds.max(0.001), bytes: (most / step + 1) * step };
    let device = points(&scale, &samples, |stats| stats.reserved);
    let host = points(&scale, &samples, |stats| stats.host_live);
    [
        phases
            .iter()
            .enumerate()
            .map(|(index, phase)| band(&scale, phase, index % 2 == 1))
            .collect(),
        byte_axis(&scale, step),
        time_axis(&scale),
        format!(r#"<polygon points="{LEFT},{BOTTOM} {device}{RIGHT},{BOTTOM}"/>"#),
        format!(r#"<polyline class="host" points="{host}"/>"#),
        format!(r#"<polyline class="device" points="{device}"/>"#),
        rule(scale.y(budget), "budget"),
    ]
    .concat()
}

fn band(scale: &Scale, phase: &Phase, is_shaded: bool) -> String {
    let start = scale.x(phase.first().seconds);
    let end = scale.x(phase.last().seconds);
    let width = end - start;
    let height = if is_shaded { BOTTOM - TOP } else { 0.0 };
    let fits = width > LETTER_WIDTH * phase.name.len() as f64;
    let name = label(start + width / 2.0, TOP - 8.0, "middle", if fits { &phase.name } else { "" });
    format!(r#"<rect x="{start:.1}" y="{TOP}" width="{width:.1}" height="{height}"/>{name}"#)
}

fn byte_axis(scale: &Scale, step: u64) -> String {
    let tick = |bytes| {
        let y = scale.y(bytes);
        rule(y, "grid") + &label(LEFT - 6.0, y + 4.0, "end", &ByteSize(bytes).to_string())
    };
    (0..=scale.bytes / step).map(|count| tick(count * step)).collect()
}

fn time_axis(scale: &Scale) -> String {
    let least = scale.seconds / MOST_STEPS as f64;
    let decade = 10f64.powf(least.log10().floor());
    let step =
        [1.0, 2.0, 5.0].map(|factor| factor * decade).into_iter().find(|&step| step >= least);
    let step = step.unwrap_or(10.0 * decade);
    let decimals = (-decade.log10()).round() as usize;
    let ticks = (0..).map(|count| f64::from(count) * step);
    ticks
        .take_while(|&seconds| scale.x(seconds) < RIGHT - 3.0 * LETTER_WIDTH)
        .map(|at| label(scale.x(at), BOTTOM + 18.0, "middle", &format!("{at:.decimals$} s")))
        .collect()
}

/// A long run has more samples than the chart has pixels.
fn points(scale: &Scale, samples: &[Sample], bytes: fn(&Stats) -> u64) -> String {
    let point =
        |at: &Sample| format!("{:.1},{:.1} ", scale.x(at.seconds), scale.y(bytes(&at.stats)));
    samples
        .iter()
        .step_by(1 + samples.len() / MOST_POINTS)
        .chain(samples.last())
        .map(point)
        .collect()
}

fn rule(y: f64, class: &str) -> String {
    format!(r#"<line class="{class}" x1="{LEFT}" x2="{RIGHT}" y1="{y:.1}" y2="{y:.1}"/>"#)
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
}
