//! A page that streams a safetensors file within a budget, and draws the memory that this takes.
//! `docs/browser.md` says how to run it.

#![cfg(target_family = "wasm")]

mod chart;
mod file;
mod page;
mod stream;
mod timeline;

use futures_lite::future::or;
use gloo_timers::future::TimeoutFuture;
use tensorferry::{Budget, ByteSize, Device, DeviceKind, Options, Result};
use wasm_bindgen::prelude::*;

use crate::page::{Request, Tone};
use crate::timeline::Timeline;

const MILLISECONDS_BETWEEN_SAMPLES: u32 = 40;

/// Runs once the module has loaded.
#[wasm_bindgen(start)]
pub async fn start() {
    console_error_panic_hook::set_once();
    let platform = choose_platform().await;
    page::on_submit(async move |request| match run(platform, request).await {
        Ok(summary) => page::say("status", Tone::Good, &summary),
        Err(error) => page::say("status", Tone::Bad, &format!("Failed: {error}")),
    });
}

/// WebGPU is asked for by name, since `auto` passes over an adapter that is only software.
async fn choose_platform() -> &'static str {
    let (platform, tone, note) = match tensorferry::open(Options::new().device("wgpu")).await {
        Ok(device) if device.info().kind() == DeviceKind::Software => {
            ("wgpu", Tone::Plain, "Using WebGPU, on a software adapter.".into())
        }
        Ok(_) => ("wgpu", Tone::Plain, "Using WebGPU.".into()),
        Err(why) => ("cpu", Tone::Warning, format!("Using the CPU: {why}.")),
    };
    page::say("device", tone, &note);
    platform
}

async fn run(platform: &str, request: Request) -> Result<String> {
    let budget: Budget = request.budget.parse()?;
    let checkpoint = file::open(request.file).await?;
    let device = tensorferry::open(Options::new().device(platform).budget(budget)).await?;
    let timeline = Timeline::new(&device, checkpoint.byte_len());
    let streaming = stream::verify(&checkpoint, &device, request.passes, &timeline);
    let outcome = or(streaming, keep_drawing(&timeline)).await;
    page::draw(&timeline);
    outcome.map(|()| summary(checkpoint.entries().len(), checkpoint.byte_len(), &device))
}

/// Never ends. The library leaves the page its turns, so this runs during a load too.
async fn keep_drawing<T>(timeline: &Timeline) -> T {
    loop {
        TimeoutFuture::new(MILLISECONDS_BETWEEN_SAMPLES).await;
        timeline.sample();
        page::draw(timeline);
    }
}

fn summary(tensors: usize, size: u64, device: &Device) -> String {
    let size = ByteSize(size);
    let peak = ByteSize(device.stats().peak_reserved);
    format!("Verified {tensors} tensors ({size}), with at most {peak} on {}.", device.id())
}
