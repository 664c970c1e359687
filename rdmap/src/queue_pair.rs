//! A queue pair: its states, posting, and completion.

use std::sync::Arc;

use weft_link::Instant;

use crate::keys::Accessor;
use crate::receive_queue::{ReceiveQueue, Receives};
use crate::send_queue::{Progress, Request, SendQueue};
use crate::stream::Stream;
use crate::{
    Access, Completion, CompletionQueue, Extra, Fault, Observer, Opcodes, Operation, Pd, ReceiveRequest, Refusal,
    SendFlags, SendRequest, SharedReceiveQueue, Status, Terms, Work,
};

/// A queue pair's number: 24 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(pub u32);

/// With the values of `ibv_qp_state`. The first three are iWARP's idle state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Reset = 0,
    Init = 1,
    ReadyToReceive = 2,
    ReadyToSend = 3,
    /// `SQD`: posted work goes out, and then the connection closes.
    Closing = 4,
    /// `SQE`. It can be asked for but is never seen: the connection sends the Terminate on its own.
    Terminate = 5,
    Error = 6,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub sends: u32,
    pub receives: u32,
    pub send_sges: u32,
    pub receive_sges: u32,
    pub inline: u32,
}

#[derive(Clone)]
pub struct QpConfig {
    pub pd: Pd,
    pub capacity: Capacity,
    pub send_cq: Arc<CompletionQueue>,
    pub receive_cq: Arc<CompletionQueue>,
    /// With one, the capacity for receives is ignored.
    pub srq: Option<Arc<SharedReceiveQueue>>,
    pub signal_all: bool,
    pub observer: Arc<dyn Observer>,
}

pub struct QueuePair {
    pub(crate) queues: Queues,
    pub(crate) stream: Option<Box<Stream>>,
    pub(crate) state: State,
    /// Set by any step that fails, for the engine to act on.
    pub(crate) fault: Option<Fault>,
}

/// The part of a queue pair that outlasts a connection.
pub(crate) struct Queues {
    pub owner: Accessor,
    /// What the peer may do.
    pub rights: Access,
    pub sends: SendQueue,
    pub receives: Receives,
    send_cq: Arc<CompletionQueue>,
    receive_cq: Arc<CompletionQueue>,
    signal_all: bool,
    pub observer: Arc<dyn Observer>,
}

impl QueuePair {
    pub fn new(qpn: Qpn, config: QpConfig) -> Result<Self, Refusal> {
        let QpConfig { pd, capacity, send_cq, receive_cq, srq, signal_all, observer } = config;
        let receives = match srq {
            Some(shared) => Receives::Shared(shared),
            None => Receives::Own(ReceiveQueue::new(capacity.receives, capacity.receive_sges)?),
        };
        let (owner, sends) = (Accessor { pd, qpn }, SendQueue::new(&capacity)?);
        let queues =
            Queues { owner, rights: Access::empty(), sends, receives, send_cq, receive_cq, signal_all, observer };
        Ok(Self { queues, stream: None, state: State::Reset, fault: None })
    }

    #[inline]
    pub fn qpn(&self) -> Qpn {
        self.queues.owner.qpn
    }

    #[inline]
    pub fn state(&self) -> State {
        self.state
    }

    /// Enters a state from `Init` to `Closing`. [`Self::fail`] and [`Self::abandon`] lead to the others.
    pub fn set_state(&mut self, state: State) {
        self.state = state;
    }

    pub fn rights(&self) -> Access {
        self.queues.rights
    }

    pub fn set_rights(&mut self, rights: Access) {
        self.queues.rights = rights;
    }

    /// Starts the two streams.
    pub fn connect(&mut self, terms: Terms) {
        self.stream = Some(Box::new(Stream::new(terms)));
    }

    pub fn set_ord(&mut self, ord: u16) {
        if let Some(stream) = &mut self.stream {
            stream.ord = ord;
        }
    }

    /// Forgets all work without completing it, and the completions that nobody has polled.
    pub(crate) fn reset(&mut self) {
        let queues = &mut self.queues;
        while queues.sends.pop().is_some() {}
        if let Receives::Own(receives) = &mut queues.receives {
            receives.drain().for_each(drop);
        }
        queues.send_cq.purge(queues.owner.qpn);
        queues.receive_cq.purge(queues.owner.qpn);
        (self.state, self.stream, self.fault, queues.rights) = (State::Reset, None, None, Access::empty());
    }

    #[inline(always)]
    pub fn post_send(&mut self, request: &SendRequest, now: impl FnOnce() -> Instant) -> Result<(), Refusal> {
        self.admit(&request.operation)?;
        self.queues.sends.post(request)?;
        if self.state == State::Error {
            self.queues.flush(now());
        }
        Ok(())
    }

    /// Whether [`Self::post_send`] would take `request`, given room.
    pub fn check_send(&self, request: &SendRequest) -> Result<(), Refusal> {
        self.admit(&request.operation)?;
        self.queues.sends.measure(&request.operation, request.data).map(drop)
    }

    #[inline]
    fn admit(&self, operation: &Operation) -> Result<(), Refusal> {
        let needs = match operation {
            Operation::Send(Extra::Immediate(_)) => Opcodes::Weft,
            Operation::Write { immediate: Some(_), .. }
            | Operation::FetchAdd { .. }
            | Operation::CompareSwap { .. } => Opcodes::Rfc7306,
            _ => Opcodes::Rfc5040,
        };
        match self.state {
            // iWARP has no state that only receives, and perftest's servers send their credits from `ReadyToReceive`.
            State::Reset | State::Init => Err(Refusal::Invalid("the queue pair cannot send yet")),
            _ if self.stream.as_ref().is_some_and(|stream| stream.opcodes < needs) => Err(Refusal::Unsupported),
            _ => Ok(()),
        }
    }

    /// Afterwards, if [`Self::held`] says that a message waits, call [`Self::resume`].
    #[inline]
    pub fn post_receive(&mut self, request: &ReceiveRequest, now: impl FnOnce() -> Instant) -> Result<(), Refusal> {
        match (&mut self.queues.receives, self.state) {
            (Receives::Shared(_), _) => Err(Refusal::Invalid("the queue pair has a shared receive queue")),
            (_, State::Reset) => Err(Refusal::Invalid("the queue pair is in the reset state")),
            (Receives::Own(queue), State::Error) => queue.post(request).map(|()| self.queues.flush(now())),
            (Receives::Own(queue), _) => queue.post(request),
        }
    }

    /// How many requests in the send queue have not completed.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.queues.sends.len()
    }

    /// How many of them are not wholly transmitted, and their bytes.
    #[inline]
    pub fn untransmitted(&self) -> (usize, u64) {
        self.queues.sends.untransmitted()
    }

    /// Completes what the peer has acted on: the stream up to `delivered`. With `paused`, it holds more than that and
    /// waits for a receive.
    #[inline]
    pub fn acknowledge(&mut self, delivered: u64, paused: bool, now: Instant) {
        let Some(stream) = &mut self.stream else { return };
        (stream.delivered, stream.paused) = (delivered, paused);
        // A Terminate may yet blame a request that the same segment acknowledges.
        if self.fault.is_none() {
            self.fault = self.queues.retire(delivered, now).err();
        }
    }

    /// The reason, if there is one, why [`Self::fail`] must be called.
    #[inline]
    pub fn take_fault(&mut self) -> Option<Fault> {
        if self.fault.is_some() && !self.owes_responses() { self.fault.take() } else { None }
    }
}

impl Queues {
    /// Completes the finished requests at the head of the send queue, in order.
    #[inline]
    pub fn retire(&mut self, delivered: u64, now: Instant) -> Result<(), Fault> {
        while let Some(request) = self.sends.oldest() {
            match request.progress {
                Progress::Sent(end) if end <= delivered => {}
                Progress::Done => {}
                Progress::Failed(_) => return Err(Fault::Local),
                Progress::Queued | Progress::Sent(_) | Progress::Asked => break,
            }
            let is_signaled = self.signal_all || request.flags.contains(SendFlags::SIGNALED);
            let reported = !is_signaled || self.complete_send(request, Status::Success, now);
            self.sends.pop();
            if !reported {
                return Err(Fault::Overrun);
            }
        }
        Ok(())
    }

    /// Completes everything that is queued, signaled or not, with an error.
    #[cold]
    pub fn flush(&mut self, now: Instant) {
        while let Some(request) = self.sends.pop() {
            let status = if let Progress::Failed(status) = request.progress { status } else { Status::Flushed };
            self.complete_send(&request, status, now);
        }
        let ids: Vec<_> = if let Receives::Own(queue) = &mut self.receives { queue.drain().collect() } else { vec![] };
        for id in ids {
            self.fail_receive(id, Status::Flushed, now);
        }
    }

    #[inline]
    fn complete_send(&self, request: &Request, status: Status, time: Instant) -> bool {
        let (id, work, len) = (request.id, request.operation.work(), request.len);
        self.send_cq.push(Completion { id, work, status, len, qpn: self.owner.qpn, extra: Extra::None, time }, false)
    }

    /// Returns false if the completion queue had no room.
    #[inline]
    pub fn complete_receive(&self, completion: Completion, solicited: bool) -> bool {
        self.receive_cq.push(completion, solicited)
    }

    pub fn fail_receive(&self, id: u64, status: Status, time: Instant) {
        let (work, qpn) = (Work::Receive, self.owner.qpn);
        self.complete_receive(Completion { id, work, status, len: 0, qpn, extra: Extra::None, time }, false);
    }
}
