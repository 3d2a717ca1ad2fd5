//! Shares a browser's thread with its page.
//!
//! There, a woken future runs as a microtask, ahead of input, drawing and WebGPU's promises. So one
//! that wakes itself at once lets none of them through.

use std::future::poll_fn;
use std::task::Poll;

pub(crate) use imp::{is_overdue, wake_soon};

/// Lets other futures run, and in a browser the page too.
pub(crate) async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        wake_soon(cx.waker());
        Poll::Pending
    })
    .await;
}

#[cfg(not(target_family = "wasm"))]
mod imp {
    pub fn wake_soon(waker: &std::task::Waker) {
        waker.wake_by_ref();
    }

    pub fn is_overdue() -> bool {
        false
    }
}

#[cfg(target_family = "wasm")]
mod imp {
    use std::cell::RefCell;
    use std::sync::Arc;
    use std::task::Waker;
    use std::time::Duration;

    use wasm_bindgen_futures::JsFuture;
    use web_sys::MessageChannel;
    use web_sys::js_sys::Promise;
    use web_sys::wasm_bindgen::JsValue;
    use web_time::Instant;

    use crate::backend::{Event, Signal};

    /// Half a frame, at 60 a second.
    const LONGEST_TURN: Duration = Duration::from_millis(8);

    /// The time for which the library has had the thread.
    #[derive(Clone)]
    struct Turn {
        began: Instant,
        ended: Arc<Signal>,
    }

    thread_local! {
        static TURN: RefCell<Option<Turn>> = const { RefCell::new(None) };
        /// A timer would take 4 ms, and a second in a hidden tab.
        static CHANNEL: Option<MessageChannel> = MessageChannel::new().ok();
    }

    /// Wakes it once the event loop has run.
    pub fn wake_soon(waker: &Waker) {
        current_turn().ended.wake_when_done(waker);
    }

    /// Whether the page should have the thread before more work is begun.
    pub fn is_overdue() -> bool {
        current_turn().began.elapsed() > LONGEST_TURN
    }

    fn current_turn() -> Turn {
        TURN.with_borrow_mut(|turn| turn.get_or_insert_with(begin_turn).clone())
    }

    fn begin_turn() -> Turn {
        wasm_bindgen_futures::spawn_local(async {
            if let Some(channel) = CHANNEL.with(Clone::clone) {
                pass_a_message(&channel).await;
            }
            TURN.take().inspect(|turn| turn.ended.finish(Ok(())));
        });
        Turn { began: Instant::now(), ended: Arc::default() }
    }

    async fn pass_a_message(channel: &MessageChannel) {
        let arrival = Promise::new(&mut |arrive, _| channel.port1().set_onmessage(Some(&arrive)));
        if channel.port2().post_message(&JsValue::NULL).is_ok() {
            drop(JsFuture::from(arrival).await);
        }
        channel.port1().set_onmessage(None);
    }
}
