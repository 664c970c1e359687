//! A queue pair with its completion queue and its memory.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use weft_engine::{
    BindOptions, Change, CmEvent, CmObserver, ConnParams, ConnectionId, Depths, Offer, Peer, Qp, Result,
};
use weft_os::lock;
use weft_verbs::{
    Access, AsyncEvent, Capacity, CompletionQueue, Cqe, Data, Memory, Operation, Pd, QpConfig, QpType, ReceiveRequest,
    Region, SendFlags, SendRequest, Sge, SharedReceiveQueue, Stag, State, WindowKind,
};

use crate::{Host, PORT, World};

/// The address by which requests name an end's first byte.
pub const BASE: u64 = 0x7000_0000;
/// Unregistered words on either side, which must stay zero.
const GUARD: usize = 16;

/// A queue of the connection manager's events. Its clones share the queue.
#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<VecDeque<CmEvent>>>);

impl Events {
    /// An observer that adds to the queue.
    pub fn observer(&self) -> CmObserver {
        let events = self.0.clone();
        Arc::new(move |event| lock(&events).push_back(event))
    }

    /// Removes the oldest event.
    pub fn take(&self) -> Option<CmEvent> {
        lock(&self.0).pop_front()
    }
}

/// One end of a connection: a queue pair, with a completion queue and registered memory of its own.
pub struct End {
    /// The host that it lives on.
    pub host: Host,
    /// Its queue pair.
    pub qp: Arc<Qp>,
    /// Gets the completions of both work queues.
    pub cq: Arc<CompletionQueue>,
    /// Allows everything, on all of its memory.
    pub key: Stag,
    /// The events of its connection.
    pub events: Events,
    /// Set once it has connected or accepted through the connection manager.
    pub connection: Option<ConnectionId>,
    /// The depths and private data that it connects or accepts with.
    pub params: ConnParams,
    /// The `rnr_retry` that it connects with. 7 waits for ever.
    pub rnr_retry: u8,
    srq: Option<Arc<SharedReceiveQueue>>,
    async_events: Arc<Mutex<Vec<AsyncEvent>>>,
    keys: Vec<Stag>,
    words: *mut [u64],
    size: usize,
}

impl End {
    /// An end in the init state, with `size` bytes of zeros registered.
    pub fn new(host: &Host, size: usize) -> Self {
        Self::of_type(host, QpType::Rc, size)
    }

    /// [`Self::new`] with a queue pair of any type.
    pub fn of_type(host: &Host, qp_type: QpType, size: usize) -> Self {
        Self::with_srq(host, qp_type, size, None)
    }

    /// [`Self::of_type`], whose receives go to `srq` if there is one.
    pub fn with_srq(host: &Host, qp_type: QpType, size: usize, srq: Option<Arc<SharedReceiveQueue>>) -> Self {
        let async_events = Arc::<Mutex<Vec<_>>>::default();
        let observer = Arc::new({
            let async_events = async_events.clone();
            move |event| lock(&async_events).push(event)
        });
        let cq = CompletionQueue::new(512, observer.clone()).unwrap();
        let capacity = Capacity { sends: 256, receives: 256, send_sges: 4, receive_sges: 4, inline: 64 };
        let (send_cq, receive_cq) = (cq.clone(), cq.clone());
        let config = QpConfig {
            qp_type,
            pd: Pd(1),
            capacity,
            send_cq,
            receive_cq,
            srq: srq.clone(),
            signal_all: false,
            observer,
        };
        let mut end = Self {
            host: host.clone(),
            qp: host.device.create_qp(config).unwrap(),
            cq,
            key: Stag(0),
            events: Events::default(),
            connection: None,
            params: ConnParams { depths: Depths { ird: 4, ord: 4 }, private_data: Vec::new() },
            rnr_retry: 7,
            srq,
            async_events,
            keys: Vec::new(),
            words: Box::into_raw(vec![0; size.div_ceil(8) + 2 * GUARD].into_boxed_slice()),
            size,
        };
        end.key = end.register(Pd(1), Access::all());
        end.enter(State::Init);
        end
    }

    fn start(&self) -> *mut u8 {
        self.words.cast::<u64>().wrapping_add(GUARD).cast()
    }

    /// Another key for the same memory.
    pub fn register(&mut self, pd: Pd, rights: Access) -> Stag {
        // SAFETY: the key is removed before the memory is freed.
        let memory = unsafe { Memory::new(self.start(), self.size) };
        self.keys.push(self.host.device.register(Region { pd, memory, base: BASE, rights }).unwrap());
        self.keys[self.keys.len() - 1]
    }

    /// Removes one of its keys.
    pub fn deregister(&mut self, key: Stag) {
        self.keys.retain(|&own| own != key);
        self.host.device.remove_key(key).unwrap();
    }

    /// A type 2 window that is not bound.
    pub fn allocate_window(&mut self) -> Stag {
        self.keys.push(self.host.device.allocate_window(Pd(1), WindowKind::QueuePair).unwrap());
        self.keys[self.keys.len() - 1]
    }

    /// Its registered memory. Panics if the bytes on either side have been written.
    pub fn memory(&self) -> &[u8] {
        // SAFETY: the engines write only during a step, on this thread.
        let all = unsafe { std::slice::from_raw_parts(self.words.cast::<u8>(), 8 * self.words.len()) };
        let (before, rest) = all.split_at(8 * GUARD);
        let (own, after) = rest.split_at(self.size);
        assert!(before.iter().chain(after).all(|&byte| byte == 0), "memory outside the region was written");
        own
    }

    /// Its registered memory, to be changed between steps.
    pub fn memory_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.size) }
    }

    /// The `len` bytes at `offset` in its memory, under [`Self::key`].
    pub fn piece(&self, offset: usize, len: usize) -> Sge {
        Sge { address: BASE + offset as u64, len: len as u32, key: self.key }
    }

    /// Every asynchronous event so far.
    pub fn async_events(&self) -> Vec<AsyncEvent> {
        lock(&self.async_events).clone()
    }

    /// Moves the queue pair to `state`.
    pub fn enter(&self, state: State) {
        self.host.device.modify_qp(&self.qp, &Change { state: Some(state), ..Change::default() }).unwrap();
    }

    fn offer(&self) -> Offer {
        Offer { qpn: self.qp.qpn(), params: self.params.clone(), rnr_retry: self.rnr_retry }
    }

    /// Starts to connect to [`PORT`] at `address`, as `rdma_connect` does.
    pub fn connect(&mut self, address: IpAddr) {
        let device = &self.host.device;
        let remote = SocketAddr::new(address, PORT);
        let options = BindOptions { toward: Some(remote), ..BindOptions::default() };
        let binding = device.bind(SocketAddr::new(self.host.address, 0), options).unwrap();
        self.connection = Some(device.connect(&binding, remote, None, self.offer(), self.events.observer()).unwrap());
        device.unbind(binding);
    }

    /// Accepts a connection request, as `rdma_accept` does.
    pub fn accept(&mut self, connection: ConnectionId) -> Result<()> {
        self.connection = Some(connection);
        self.host.device.accept(connection, self.offer(), self.events.observer())
    }

    /// Moves to RTS with `other` as its peer, as a program that connects by QP number does.
    pub fn connect_by_qpn(&self, other: &Self) {
        let peer = Some(Peer { address: other.host.address, source: self.host.address, qpn: other.qp.qpn() });
        let change = Change {
            state: Some(State::ReadyToReceive),
            rights: Some(Access::REMOTE),
            peer,
            ird: Some(4),
            ord: Some(4),
            rnr_retry: Some(self.rnr_retry),
            min_rnr_timer: Some(12),
            ..Change::default()
        };
        self.host.device.modify_qp(&self.qp, &change).unwrap();
        self.enter(State::ReadyToSend);
    }

    /// Closes its connection, as `rdma_disconnect` does.
    pub fn disconnect(&self) {
        self.host.device.disconnect(self.connection.unwrap());
    }

    /// Posts one request to the send queue.
    pub fn try_post(&self, request: &SendRequest) -> Result<()> {
        Ok(self.host.device.post_send(&self.qp, request)?)
    }

    /// Posts a signaled request on the first `len` bytes.
    pub fn post(&self, id: u64, operation: Operation, len: usize) {
        let data = Data::Registered(&[self.piece(0, len)]);
        self.try_post(&SendRequest { id, operation, flags: SendFlags::SIGNALED, data }).unwrap();
    }

    /// The Write with which a peer reaches this end's first byte.
    pub fn as_target(&self) -> Operation {
        Operation::Write { key: self.key, address: BASE, immediate: None }
    }

    /// Posts one receive.
    pub fn receive(&self, id: u64, buffers: &[Sge]) {
        if let Some(srq) = &self.srq {
            srq.post(&ReceiveRequest { id, buffers }).unwrap();
            return self.host.device.resume(srq);
        }

        let mut receives = self.qp.pair.receives().unwrap();
        receives.post(&ReceiveRequest { id, buffers }).unwrap();
        self.host.device.ring_receives(&self.qp, receives);
    }

    /// Takes the oldest completion, if there is one.
    pub fn poll(&self) -> Option<Cqe> {
        let mut found = None;
        self.cq.poll(1, |completion| found = Some(completion));
        found
    }

    /// Runs the world until there is a completion, and takes it.
    #[track_caller]
    pub fn wait(&self, world: &World) -> Cqe {
        world.wait_for("a completion", || self.poll())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.host.device.destroy_qp(&self.qp);
        // Windows go before the regions that they are bound to.
        self.keys.iter().rev().for_each(|&key| self.host.device.remove_key(key).unwrap());
        // SAFETY: it came from a `Box`, and no key names it any more.
        drop(unsafe { Box::from_raw(self.words) });
    }
}
