//! What the tests share.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weft_cm::{Backlog, ConnParams, Policy, Scope};
use weft_os::lock;
use weft_verbs::{Capacity, CompletionQueue, Keys, Pd, QpConfig, QpType, Qpn, QueuePair};
use weft_wire::mpa::Rtr;

use crate::carrier::{Carrier, Cx, FastPaths, IwarpCarrier, Listener, Op};
use crate::deferred::Lease;
use crate::events::ConnectionId;
use crate::kernel::tcp::stack::Stack;
use crate::qp::Qp;
use crate::rng::Rng;

pub const PD: Pd = Pd(1);
pub const SCOPE: Scope = Scope { address: IpAddr::V4(Ipv4Addr::LOCALHOST), v6_only: false };
/// The ports of a listener of rdma_cm's, and of one for queue pairs that connect by number.
pub const CM_PORT: u16 = 1;
pub const QPN_PORT: u16 = 2;

/// An MPA request of revision 1 that asks for CRCs and offers records.
pub const REQUEST: &[u8] = b"MPA ID Req Frame\x41\x01\0\0";

pub struct Rig {
    pub stack: Stack,
    requests: Arc<Mutex<Vec<ConnectionId>>>,
}

impl Rig {
    pub fn new() -> Self {
        let cx = Cx {
            index: 0,
            settings: Arc::default(),
            keys: Keys::default(),
            addresses: Arc::default(),
            random: Rng::seeded(0, false),
            doorbell: Arc::default(),
            deferred: Arc::default(),
            stats: None,
            meter: None,
            fast_paths: FastPaths::ALL,
        };
        let mut rig = Self { stack: Stack::new(cx, Arc::default()).unwrap(), requests: Arc::default() };
        rig.add_listener(CM_PORT);
        rig.add_listener(QPN_PORT);
        rig
    }

    fn add_listener(&mut self, port: u16) {
        let policy = Policy {
            revision: 2,
            is_by_qpn: port == QPN_PORT,
            crc: true,
            markers: false,
            peer_to_peer: true,
            rtr: Rtr::WRITE,
            read_depth: 8,
            timeout: self.stack.cx.settings.ep_timeout,
        };
        let requests = self.requests.clone();
        let listener = Listener {
            policy,
            tos: 0,
            host_only: false,
            observer: Arc::new(move |event| lock(&requests).push(event.connection)),
            lease: Arc::new(Lease { port, deferred: self.stack.cx.deferred.clone() }),
        };
        self.stack.iwarp.listeners.add(SCOPE, port, Backlog::new(8), listener);
    }

    /// A peer whose connection to a port has been accepted, and that has sent these bytes.
    pub fn peer(&mut self, port: u16, bytes: &[u8]) -> UnixStream {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        theirs.set_nonblocking(true).unwrap();

        let address = |port| SocketAddr::new(SCOPE.address, port);
        self.stack.admit(OwnedFd::from(ours).into(), address(port), address(9));
        self.feed(&mut theirs, bytes);
        theirs
    }

    /// Has the stack read these bytes in one piece, unless it has closed the connection.
    pub fn feed(&mut self, peer: &mut UnixStream, bytes: &[u8]) {
        let _ = peer.write_all(bytes);
        self.turn_after(Duration::ZERO);
    }

    pub fn turn_after(&mut self, time: Duration) {
        self.stack.turn(self.stack.now + time);
    }

    /// Accepts a request for a new queue pair.
    pub fn accept(&mut self, id: ConnectionId) -> Arc<Qp> {
        let observer = Arc::new(|_| {});
        let cq = CompletionQueue::new(256, observer.clone()).unwrap();
        let config = QpConfig {
            qp_type: QpType::Rc,
            pd: PD,
            capacity: Capacity { sends: 32, receives: 1, send_sges: 1, receive_sges: 1, inline: 0 },
            send_cq: cq.clone(),
            receive_cq: cq,
            srq: None,
            signal_all: true,
            observer,
        };
        let (pair, queues) = QueuePair::new(Qpn(7), config).unwrap();
        let qp = Arc::new(Qp::new(pair, queues));

        let accept = Op::Accept { ours: ConnParams::default(), qp: &qp, observer: Arc::new(|_| {}) };
        self.stack.control(id, accept).unwrap();
        self.turn_after(Duration::ZERO);
        qp
    }

    /// The latest connection whose request a listener has heard of.
    pub fn take_request(&self) -> ConnectionId {
        lock(&self.requests).pop().unwrap()
    }
}
