//! Posted receives: a queue pair's own, or shared between several.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::slots::{self, Slots};
use crate::{Notice, Observer, Pd, Qpn, ReceiveRequest, Refusal, Sge, limits, lock};

struct Posted {
    id: u64,
    slot: u32,
    sges: u32,
}

pub(crate) struct ReceiveQueue {
    posted: VecDeque<Posted>,
    lists: Slots<Sge>,
    depth: u32,
}

impl ReceiveQueue {
    pub fn new(depth: u32, sges: u32) -> Result<Self, Refusal> {
        if depth > limits::QUEUE_DEPTH || sges > limits::SGES {
            return Err(Refusal::Invalid("a receive queue beyond the device's limits"));
        }
        Ok(Self { posted: VecDeque::with_capacity(depth as usize), lists: Slots::new(depth, sges)?, depth })
    }

    #[inline(always)]
    pub fn post(&mut self, request: &ReceiveRequest) -> Result<(), Refusal> {
        if request.buffers.len() > self.lists.width() {
            return Err(Refusal::Invalid("more buffers than the queue's max_sge"));
        }
        if self.posted.len() == self.depth as usize {
            return Err(Refusal::Full);
        }
        let slot = slots::after(self.posted.back().map(|newest| newest.slot), self.depth);
        self.lists.set(slot, request.buffers);
        self.posted.push_back(Posted { id: request.id, slot, sges: request.buffers.len() as u32 });
        Ok(())
    }

    /// Removes the oldest receive. Returns its id, and leaves its buffers in `buffers`.
    #[inline]
    pub fn take(&mut self, buffers: &mut Vec<Sge>) -> Option<u64> {
        let Posted { id, slot, sges } = self.posted.pop_front()?;
        match (self.lists.get(slot, sges as usize), &mut buffers[..]) {
            ([from], [to]) => *to = *from,
            (list, _) => list.clone_into(buffers),
        }
        Some(id)
    }

    /// Removes them all, and returns their ids.
    pub fn drain(&mut self) -> impl Iterator<Item = u64> {
        self.posted.drain(..).map(|posted| posted.id)
    }
}

/// Receives that any number of queue pairs draw on.
pub struct SharedReceiveQueue {
    pub(crate) pd: Pd,
    inner: Mutex<Shared>,
    observer: Arc<dyn Observer>,
}

struct Shared {
    queue: ReceiveQueue,
    limit: u32,
    /// Queue pairs with a message that found no receive.
    waiting: VecDeque<Qpn>,
}

impl SharedReceiveQueue {
    pub fn new(pd: Pd, depth: u32, sges: u32, observer: Arc<dyn Observer>) -> Result<Arc<Self>, Refusal> {
        let shared = Shared { queue: ReceiveQueue::new(depth, sges)?, limit: 0, waiting: VecDeque::new() };
        Ok(Arc::new(Self { pd, inner: Mutex::new(shared), observer }))
    }

    /// Afterwards, each queue pair that [`Self::next_waiting`] names must be resumed.
    pub fn post(&self, request: &ReceiveRequest) -> Result<(), Refusal> {
        lock(&self.inner).queue.post(request)
    }

    /// A queue pair that waits for a receive, if there is one for it.
    pub fn next_waiting(&self) -> Option<Qpn> {
        let mut shared = lock(&self.inner);
        if shared.queue.posted.is_empty() { None } else { shared.waiting.pop_front() }
    }

    pub fn depth(&self) -> u32 {
        lock(&self.inner).queue.depth
    }

    /// Changes both or neither. A limit asks for one notice, when a message leaves fewer receives than that.
    pub fn modify(&self, depth: Option<u32>, limit: Option<u32>) -> Result<(), Refusal> {
        let mut shared = lock(&self.inner);
        let (depth, limit) = (depth.unwrap_or(shared.queue.depth), limit.unwrap_or(shared.limit));
        if (depth as usize) < shared.queue.posted.len() || depth < limit {
            return Err(Refusal::Invalid("a depth below the posted receives, or below the limit"));
        }
        if depth != shared.queue.depth {
            let (mut queue, mut buffers) = (ReceiveQueue::new(depth, shared.queue.lists.width() as u32)?, Vec::new());
            while let Some(id) = shared.queue.take(&mut buffers) {
                queue.post(&ReceiveRequest { id, buffers: &buffers })?;
            }
            shared.queue = queue;
        }
        shared.limit = limit;
        Ok(())
    }

    /// The armed limit, or 0.
    pub fn limit(&self) -> u32 {
        lock(&self.inner).limit
    }

    fn take(&self, qpn: Qpn, buffers: &mut Vec<Sge>) -> Option<u64> {
        let mut shared = lock(&self.inner);
        let id = shared.queue.take(buffers);
        if id.is_none() && !shared.waiting.contains(&qpn) {
            shared.waiting.push_back(qpn);
        }
        if shared.queue.posted.len() < shared.limit as usize {
            shared.limit = 0;
            drop(shared);
            self.observer.notify(Notice::Limit);
        }
        id
    }
}

/// Where a queue pair gets its receives.
pub(crate) enum Receives {
    Own(ReceiveQueue),
    Shared(Arc<SharedReceiveQueue>),
}

impl Receives {
    /// As [`ReceiveQueue::take`].
    #[inline]
    pub fn take(&mut self, qpn: Qpn, buffers: &mut Vec<Sge>) -> Option<u64> {
        match self {
            Self::Own(queue) => queue.take(buffers),
            Self::Shared(queue) => queue.take(qpn, buffers),
        }
    }
}
