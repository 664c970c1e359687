//! Where completions wait to be polled.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::{Completion, Notice, Observer, Qpn, Refusal, Status, limits, lock};

/// Shared by the queue pairs that fill it and the threads that poll it.
pub struct CompletionQueue {
    inner: Mutex<Inner>,
    /// A copy of the number of entries, so that polling an empty queue takes no lock.
    len: AtomicUsize,
    observer: Arc<dyn Observer>,
}

struct Inner {
    entries: VecDeque<Completion>,
    capacity: usize,
    armed: Armed,
    overrun: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    ForSolicited,
    ForAny,
}

impl CompletionQueue {
    pub fn new(capacity: u32, observer: Arc<dyn Observer>) -> Result<Arc<Self>, Refusal> {
        let inner = Inner { entries: VecDeque::new(), capacity: 0, armed: Armed::No, overrun: false };
        let queue = Self { inner: Mutex::new(inner), len: AtomicUsize::new(0), observer };
        queue.resize(capacity)?;
        Ok(Arc::new(queue))
    }

    pub fn resize(&self, capacity: u32) -> Result<(), Refusal> {
        let mut inner = lock(&self.inner);
        if capacity > limits::COMPLETIONS {
            return Err(Refusal::Invalid("more completions than max_cqe"));
        }
        let room = (capacity as usize).checked_sub(inner.entries.len());
        let room = room.ok_or(Refusal::Invalid("the queue holds more completions than that"))?;
        inner.entries.try_reserve_exact(room).map_err(|_| Refusal::Full)?;
        inner.capacity = capacity as usize;
        Ok(())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len.load(Ordering::Acquire) == 0
    }

    /// Hands up to `most` completions to `each`, oldest first, and returns their number.
    #[inline(always)]
    pub fn poll(&self, most: usize, mut each: impl FnMut(Completion)) -> usize {
        if self.is_empty() {
            return 0;
        }
        let mut inner = lock(&self.inner);
        let count = most.min(inner.entries.len());
        (0..count).filter_map(|_| inner.entries.pop_front()).for_each(&mut each);
        if inner.entries.is_empty() {
            // This rewinds the ring, which keeps a deep queue's traffic in a few cache lines.
            inner.entries.clear();
        }
        self.len.store(inner.entries.len(), Ordering::Release);
        count
    }

    /// Asks for one notice, at the next completion or the next that is solicited or failed.
    pub fn arm(&self, solicited_only: bool) {
        let mut inner = lock(&self.inner);
        inner.armed = inner.armed.max(if solicited_only { Armed::ForSolicited } else { Armed::ForAny });
    }

    /// Returns false if there was no room.
    #[inline(always)]
    pub(crate) fn push(&self, completion: Completion, solicited: bool) -> bool {
        let mut inner = lock(&self.inner);
        let fits = inner.entries.len() < inner.capacity;
        let notice = if fits {
            inner.entries.push_back(completion);
            self.len.store(inner.entries.len(), Ordering::Release);
            let needed =
                if solicited || completion.status != Status::Success { Armed::ForSolicited } else { Armed::ForAny };
            (inner.armed >= needed).then(|| {
                inner.armed = Armed::No;
                Notice::Completion
            })
        } else {
            (!std::mem::replace(&mut inner.overrun, true)).then_some(Notice::Overrun)
        };
        drop(inner);
        if let Some(notice) = notice {
            self.observer.notify(notice);
        }
        fits
    }

    /// Forgets a queue pair that is reset or destroyed, as hardware drivers do: its request ids may be dangling.
    pub(crate) fn purge(&self, qpn: Qpn) {
        let mut inner = lock(&self.inner);
        inner.entries.retain(|completion| completion.qpn != qpn);
        self.len.store(inner.entries.len(), Ordering::Release);
    }
}
