use crate::MaybeSend;

/// How far a load or a save has come, in bytes of tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is done. It never falls.
    pub done: u64,
    /// What there is to do in all.
    pub total: u64,
}

pub(super) trait Callback: FnMut(Progress) + MaybeSend {}
impl<F: FnMut(Progress) + MaybeSend> Callback for F {}

/// Tells a callback of the start, and of each step forward.
pub(super) struct Meter<'a> {
    progress: Progress,
    callback: Box<dyn Callback + 'a>,
}

impl<'a> Meter<'a> {
    pub fn new(total: u64, mut callback: impl FnMut(Progress) + MaybeSend + 'a) -> Self {
        let progress = Progress { done: 0, total };
        callback(progress);
        Self { progress, callback: Box::new(callback) }
    }

    pub fn advance(&mut self, bytes: u64) {
        if bytes > 0 {
            self.progress.done += bytes;
            (self.callback)(self.progress);
        }
    }
}
