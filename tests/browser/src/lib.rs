//! The conformance suite, and the cases that only a browser has. `scripts/test_browser.py` runs them.

#![cfg(target_family = "wasm")]

/// Defines `CASES`, which lists a module's cases.
macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub const CASES: &[$crate::OwnCase] = &[$(
            $crate::OwnCase {
                path: concat!(module_path!(), "::", stringify!($name)),
                run: |options| Box::pin($name(options)),
            },
        )*];
    };
}

mod event_loop;
mod limits;
mod rig;
mod support;
mod webgpu;

use tensorferry::backend::BoxFuture;
use tensorferry::{Options, Result};
use tensorferry_conformance::{Case, Outcome, Subject};
use wasm_bindgen::prelude::*;

/// A case that gets the options which select its device, and fails by an error or a panic.
struct OwnCase {
    path: &'static str,
    run: fn(Options) -> BoxFuture<'static, Result<()>>,
}

impl OwnCase {
    fn name(&self) -> String {
        self.path.replace(env!("CARGO_CRATE_NAME"), "browser")
    }
}

fn own_cases(platform: &str) -> impl Iterator<Item = &'static OwnCase> {
    let for_webgpu = if platform == "wgpu" { webgpu::CASES } else { &[] };
    [event_loop::CASES, for_webgpu, limits::CASES].into_iter().flatten()
}

fn shared_cases() -> impl Iterator<Item = Case> {
    tensorferry_conformance::cases().filter(|case| !case.is_exhaustive())
}

/// Sends panics and logged errors to the console, where `index.html` fails the case for them.
#[wasm_bindgen(start)]
pub fn start() -> Result<(), JsError> {
    console_error_panic_hook::set_once();
    console_log::init_with_level(log::Level::Error).map_err(|why| JsError::new(&why.to_string()))
}

/// The cases for `wgpu` or `cpu`.
#[wasm_bindgen]
pub fn case_names(platform: &str) -> Vec<String> {
    let shared = shared_cases().map(|case| case.name().to_owned());
    shared.chain(own_cases(platform).map(OwnCase::name)).collect()
}

/// Runs a case, and returns what the device lacks for it, if anything.
#[wasm_bindgen]
pub async fn run_case(platform: &str, name: &str) -> Result<Option<String>, JsError> {
    let options = Options::new().device(platform);
    if let Some(case) = own_cases(platform).find(|case| case.name() == name) {
        return Ok((case.run)(options).await.map(|()| None)?);
    }
    let case = shared_cases().find(|case| case.name() == name);
    let case = case.ok_or_else(|| JsError::new("there is no such case"))?;
    let kernels = match platform {
        "wgpu" => tensorferry::wgpu::test_kernels(),
        _ => tensorferry::cpu::test_kernels(),
    };
    let subject = Subject::new(tensorferry::registry(), options).await?.kernels(kernels);
    match case.run(&subject).await {
        Outcome::Passed => Ok(None),
        Outcome::Unsupported(lack) => Ok(Some(lack)),
        failure => Err(JsError::new(&format!("{failure:?}"))),
    }
}
