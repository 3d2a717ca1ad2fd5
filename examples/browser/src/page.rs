//! Reads the form, and writes to the document.

use std::rc::Rc;

use tensorferry::ByteSize;
use wasm_bindgen::prelude::*;
use web_sys::{Element, Event, File, HtmlInputElement};

use crate::chart;
use crate::timeline::{Phase, Timeline};

/// What the form holds.
pub struct Request {
    pub file: File,
    pub budget: String,
    pub passes: u32,
}

pub enum Tone {
    Plain,
    Good,
    Warning,
    Bad,
}

fn element(id: &str) -> Element {
    let document = web_sys::window().and_then(|window| window.document());
    document.and_then(|document| document.get_element_by_id(id)).expect("index.html has this id")
}

fn set_flag(id: &str, attribute: &str, is_set: bool) {
    element(id).toggle_attribute_with_force(attribute, is_set).expect("this is an attribute");
}

fn request() -> Option<Request> {
    let input = |id| element(id).unchecked_into::<HtmlInputElement>();
    let file = input("file").files()?.get(0)?;
    let passes = input("passes").value_as_number() as u32;
    Some(Request { file, budget: input("budget").value(), passes })
}

/// Enables the form, and disables it while `run` has a request.
pub fn on_submit(run: impl AsyncFn(Request) + 'static) {
    let run = Rc::new(run);
    let listener = Closure::<dyn Fn(_)>::new(move |event: Event| {
        event.prevent_default();
        let (run, Some(request)) = (run.clone(), request()) else { return };
        set_flag("controls", "disabled", true);
        set_flag("results", "hidden", true);
        element("chart").set_inner_html("");
        say("status", Tone::Plain, "Opening the file…");
        wasm_bindgen_futures::spawn_local(async move {
            run(request).await;
            set_flag("controls", "disabled", false);
        });
    });
    let listener = listener.into_js_value().unchecked_into();
    element("form").add_event_listener_with_callback("submit", &listener).expect("forms listen");
    set_flag("controls", "disabled", false);
}

pub fn say(id: &str, tone: Tone, text: &str) {
    element(id).set_text_content(Some(text));
    element(id).set_class_name(match tone {
        Tone::Plain => "note",
        Tone::Good => "note good",
        Tone::Warning => "note warning",
        Tone::Bad => "note bad",
    });
    set_flag(id, "hidden", false);
}

pub fn draw(timeline: &Timeline) {
    let phases = timeline.phases();
    let Some(Phase { name, bytes_done, .. }) = phases.last() else { return };
    let done = ByteSize(*bytes_done);
    let total = ByteSize(timeline.bytes);
    say("status", Tone::Plain, &format!("Streaming, {name}: {done} of {total}"));
    element("chart").set_inner_html(&chart::draw(&phases));
    element("phases").set_inner_html(&phases.iter().map(row).collect::<String>());
    set_flag("results", "hidden", false);
}

fn row(phase: &Phase) -> String {
    let first = phase.first();
    let last = phase.last();
    let name = &phase.name;
    let seconds = last.seconds - first.seconds;
    let up = ByteSize(last.stats.bytes_to_device - first.stats.bytes_to_device);
    let down = ByteSize(last.stats.bytes_to_host - first.stats.bytes_to_host);
    format!("<tr><td>{name}<td>{seconds:.2}<td>{up}<td>{down}</tr>")
}
