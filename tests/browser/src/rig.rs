//! Stands between the library and WebGPU, to do what a software adapter never does by itself.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use gloo_timers::future::TimeoutFuture;
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::{JsFuture, future_to_promise};
use web_sys::js_sys::{Array, Function, Object, Promise, Proxy, Reflect, Set, global};

fn get(object: &JsValue, name: &str) -> JsValue {
    Reflect::get(object, &name.into()).unwrap()
}

fn set(object: &JsValue, name: &str, value: &JsValue) {
    Reflect::set(object, &name.into(), value).unwrap();
}

fn prototype(class: &str) -> Object {
    get(&get(&global(), class), "prototype").into()
}

/// Puts a class's member back as it was, when it is dropped.
pub struct Patch {
    prototype: Object,
    member: JsValue,
    original: Object,
}

impl Patch {
    fn remove(class: &str, member: &str) -> Self {
        let prototype = prototype(class);
        let member = JsValue::from(member);
        let original = Object::get_own_property_descriptor(&prototype, &member).into();
        Reflect::delete_property(&prototype, &member).unwrap();
        Self { prototype, member, original }
    }

    /// `instead` gets the original call, `this` and the first argument.
    fn method(
        class: &str,
        method: &str,
        instead: impl Fn(&dyn Fn() -> JsValue, &JsValue, JsValue) -> JsValue + 'static,
    ) -> Self {
        let apply = move |original: Function, this: JsValue, arguments: Array| {
            instead(&|| original.apply(&this, &arguments).unwrap(), &this, arguments.get(0))
        };
        let handler = Object::new();
        let apply = Closure::<dyn Fn(_, _, _) -> _>::new(apply);
        set(&handler, "apply", &apply.into_js_value());
        let proxy = Proxy::new(&get(&prototype(class), method), &handler);
        let patch = Self::remove(class, method);
        set(&patch.prototype, method, &proxy);
        patch
    }
}

impl Drop for Patch {
    fn drop(&mut self) {
        Object::define_property(&self.prototype, &self.member, &self.original);
    }
}

/// Makes this a browser that has never heard of WebGPU.
pub fn remove_webgpu() -> Patch {
    Patch::remove("Navigator", "gpu")
}

/// Makes the next error scope answer long after all that follows it.
pub fn hold_one_verdict() -> Patch {
    let is_first = Cell::new(true);
    Patch::method("GPUDevice", "popErrorScope", move |pop, _, _| {
        if !is_first.take() {
            return pop();
        }
        let verdict = JsFuture::from(Promise::from(pop()));
        let delayed = async {
            TimeoutFuture::new(1000).await;
            verdict.await
        };
        future_to_promise(delayed).into()
    })
}

/// A card with little memory. It counts buffers until they are destroyed, since nobody can count on
/// the garbage collector.
pub struct Card {
    buffers: Set,
    device: Rc<RefCell<JsValue>>,
    _patches: [Patch; 3],
}

impl Card {
    /// Smaller buffers hold parameters.
    const LEAST_COUNTED: u64 = 4096;
    const MAPPABLE: u64 = 0b11;

    pub fn with_memory(capacity: u64) -> Self {
        let buffers = Set::new(&JsValue::UNDEFINED);
        let has_refused = Rc::new(Cell::new(false));
        let device = Rc::new(RefCell::new(JsValue::UNDEFINED));
        let live = buffers.clone();
        let refused = has_refused.clone();
        let latest = device.clone();
        let create = Patch::method("GPUDevice", "createBuffer", move |create, this, wanted| {
            latest.replace(this.clone());
            if number(&wanted, "size") < Self::LEAST_COUNTED {
                return create();
            }
            let on_card = |buffer: &JsValue| number(buffer, "usage") & Self::MAPPABLE == 0;
            if on_card(&wanted) && total(&live, on_card) + number(&wanted, "size") > capacity {
                // A buffer of no use is invalid, as a refused one is.
                set(&wanted, "usage", &0.into());
                refused.set(true);
                return create();
            }
            let buffer = create();
            live.add(&buffer);
            buffer
        });
        // The innermost scope is the one for running out of memory.
        let pop = Patch::method("GPUDevice", "popErrorScope", move |pop, _, _| {
            let verdict = pop();
            if !has_refused.take() {
                return verdict;
            }
            let class = get(&global(), "GPUOutOfMemoryError").into();
            let error = Reflect::construct(&class, &Array::of1(&"the card is full".into()));
            let verdict = JsFuture::from(Promise::from(verdict));
            future_to_promise(async { verdict.await.and(error) }).into()
        });
        let live = buffers.clone();
        let destroy = Patch::method("GPUBuffer", "destroy", move |destroy, this, _| {
            live.delete(this);
            destroy()
        });
        Self { buffers, device, _patches: [create, pop, destroy] }
    }

    /// The bytes of all buffers, the host's too.
    pub fn taken(&self) -> u64 {
        total(&self.buffers, |_| true)
    }

    /// Loses the device that made the latest buffer.
    pub fn unplug(&self) {
        let device = self.device.borrow();
        Function::from(get(&device, "destroy")).call0(&device).unwrap();
    }
}

fn number(object: &JsValue, name: &str) -> u64 {
    get(object, name).as_f64().unwrap() as u64
}

fn total(buffers: &Set, counts: impl Fn(&JsValue) -> bool) -> u64 {
    Array::from(buffers).iter().filter(counts).map(|buffer| number(&buffer, "size")).sum()
}
