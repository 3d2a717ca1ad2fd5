use serde_json::Value;
use tensorferry_core::{ErrorKind, MIB};

use crate::Subject;
use crate::check::*;

cases![a_trace_shows_work_evictions_and_memory];

async fn a_trace_shows_work_evictions_and_memory(subject: &Subject) -> Verdict {
    let device = subject.open_with_budget(4 * MIB).await?;
    refused(device.finish_trace().await, ErrorKind::InvalidInput, &["start_trace"])?;
    device.start_trace();
    let first = filled(&device, MIB as u32 / 2, 1).await?;
    first.set_name("a \"quoted\" name");
    let _copy = slow_copy(subject, &first, &device.stream()).await?;
    let _third = filled(&device, MIB as u32, 2).await?;
    let mut json = Vec::new();
    device.finish_trace().await?.write_to(&mut json)?;

    let trace: Value = serde_json::from_slice(&json).map_err(failure)?;
    let events = trace["traceEvents"].as_array().ok_or_else(|| failure("no events"))?;
    let named = |name: &'static str| events.iter().filter(move |event| event["name"] == name);
    let number = |value: &Value| value.as_u64().unwrap_or(0);
    let end = |event: &Value| number(&event["ts"]) + number(&event["dur"]);

    let kernel = named("slow_copy").next().ok_or_else(|| failure("no kernel"))?;
    ensure!(named("thread_name").any(|track| track["tid"] == kernel["tid"]), kernel);
    // WGSL has no clock, so there the kernel's time is not known.
    ensure!(!device.capabilities().separate_streams || number(&kernel["dur"]) >= 2900, kernel);
    let saves: Vec<_> = events.iter().filter(|event| event["name"] == "to host").collect();
    ensure_eq!(saves.iter().map(|save| number(&save["args"]["bytes"])).sum::<u64>(), 4 * MIB);
    ensure!(saves.iter().any(|save| number(&save["ts"]) + 50 >= end(kernel)), saves, kernel);

    let eviction = &named("evict").next().ok_or_else(|| failure("no eviction"))?["args"];
    ensure_eq!(eviction["reason"], "least recently used");
    ensure_eq!(eviction["tensor"], r#""a \"quoted\" name" U32[524288]"#);
    let most = |series| named("memory").map(|sample| number(&sample["args"][series])).max();
    ensure_eq!((most("device live"), most("host")), (Some(4 * MIB), Some(4 * MIB)));
    Ok(())
}
