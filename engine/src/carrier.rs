//! The seam between the device and what moves its bytes.
//!
//! A carrier is one engine's connections and all that lies beneath them. The device calls it once for a turn, and never
//! for a frame. A [`CarrierKind`] opens the carriers, and describes their network before it does.
//!
//! To add a carrier, implement both traits in a folder beside `frames`. Then add one line to the `match` in
//! `device/create.rs`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use ipnet::IpNet;
use weft_cm::ib::IdPrefix;
use weft_cm::{ConnParams, Endpoint, Listeners, Policy, Scope};
use weft_config::Settings;
use weft_link::steering::Rss;
use weft_link::{OpenError, Sleep};
use weft_net::Interface;
use weft_os::Instant;
use weft_verbs::{AsyncEvent, Keys, Meter, Qpn, Queues, Status};

use crate::deferred::{DeferredWork, Lease};
use crate::error::Result;
use crate::events::{CmObserver, ConnectionId, PortEvent};
use crate::ib_cm::IbCm;
use crate::qp::{Change, DoorbellQueue, Qp};
use crate::rng::Rng;
use crate::stats::{Stats, Totals};

/// A kind of carrier. Only [`Self::open`] starts anything, so a program can list the device while another has the link.
pub(crate) trait CarrierKind: Sync {
    /// The addresses that the device has with these settings.
    fn addresses(&self, settings: &Settings) -> Result<Vec<IpNet>, OpenError>;

    /// The routers through which it reaches other subnets.
    fn gateways(&self, settings: &Settings) -> Result<Vec<IpAddr>, OpenError>;

    /// The link's largest IP packet, as far as that is known before it starts.
    fn mtu(&self, settings: &Settings) -> u16 {
        settings.mtu
    }

    /// Whose addresses and routes it has.
    fn routing(&self) -> Routing;

    /// Whether a peer can wake a program that waits on a completion channel, with no thread in between.
    fn wakes_programs(&self, _: &Settings) -> bool {
        false
    }

    /// Whether opening the link takes seconds, as it does for a card.
    fn is_slow_to_start(&self, settings: &Settings) -> bool;

    /// Opens the link, and makes a carrier for each context.
    fn open(&self, settings: &Settings, contexts: Vec<Cx>) -> Result<Carriers, OpenError>;
}

/// Whose addresses and routes a device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Routing {
    /// Those of its settings, or of its switch.
    Own,
    /// The host's addresses, which may change, and the kernel's routes.
    Kernel,
    /// The host's addresses, and no route to any other.
    HostOnly,
}

/// One engine's way to its peers. One thread uses it at a time, though not always the same one. No call blocks, except
/// that [`Self::claim_port`] may wait for another process.
pub(crate) trait Carrier: Send {
    /// What the device gave it.
    fn cx(&mut self) -> &mut Cx;

    /// Its further control calls, if it speaks iWARP.
    fn iwarp(&mut self) -> Option<&mut dyn IwarpCarrier> {
        None
    }

    /// Its further control calls, if it speaks RoCE.
    fn roce(&mut self) -> Option<&mut dyn RoceCarrier> {
        None
    }

    // The data path.

    /// Receives, runs the timers, and sends.
    fn turn(&mut self, now: Instant) -> Activity;

    /// Sends the work that was just posted. `index` names the connection, as in [`crate::qp::EngineSlot`].
    ///
    /// Returns whether it also ran a whole [`Self::turn`]. If so, the progress thread need not run one.
    fn doorbell(&mut self, index: usize, now: Instant) -> bool;

    // Sleep.

    /// A descriptor, the same for the carrier's life, that turns readable when it wants attention.
    fn event_fd(&self) -> Option<BorrowedFd<'_>>;

    /// Readies [`Self::event_fd`] for a thread that is about to sleep. In any case that must wake by [`Self::deadline`].
    fn arm(&mut self) -> Sleep;

    /// Attends to whatever made [`Self::event_fd`] readable.
    fn handle_event_fd(&mut self, now: Instant);

    /// When the next turn is due if nothing comes.
    fn deadline(&self) -> Instant;

    /// For a program that may now sleep, while the progress thread only naps: sends what was held back, and asks peers
    /// to wake whoever is needed. Returns false if there is work left, for which the progress thread must take over.
    ///
    /// A program that `is_behind` with its events is about to call again, so waking its peers can wait a little.
    ///
    /// It is called only if [`CarrierKind::wakes_programs`].
    fn prepare_for_sleep(&mut self, _is_behind: bool) -> bool {
        false
    }

    /// Whether an acknowledgement waits for the program's answer to piggyback on.
    fn has_delayed_ack(&self) -> bool;

    // Control. The device calls `set_time` before any of these, and `flush` afterwards.

    /// The time never goes back.
    fn set_time(&mut self, now: Instant);

    /// Sends what has been queued.
    fn flush(&mut self);

    /// Reserves a port against the other processes that share the device's addresses. Only the first engine is asked.
    fn claim_port(&mut self, port: u16) -> io::Result<()>;

    /// Undoes [`Self::claim_port`].
    fn release_port(&mut self, port: u16);

    /// Ends every listener, and releases every connection.
    fn close_all(&mut self);

    /// Ends every listener and resets every connection, for a device that has failed.
    fn reset_all(&mut self);

    /// Lets nothing pass, or undoes that, for `weft fault`. The first engine reports the port's new state.
    fn set_port_down(&mut self, is_down: bool);

    /// Whether a connection is in the middle of a graceful close.
    fn is_closing_any(&self) -> bool;

    /// Its counters, as `weft stat` shows them.
    fn totals(&mut self) -> Totals;
}

/// The control calls of a carrier that speaks iWARP.
pub(crate) trait IwarpCarrier {
    /// Every engine has each listener, and they share its backlog.
    fn listeners(&mut self) -> &mut Listeners<Listener, ConnectionId>;

    /// A port has been bound, and may soon have a listener. Only the first engine is told.
    ///
    /// This and the next two are for a carrier whose SYNs the kernel answers.
    fn expect_listener(&mut self, _scope: Scope, _port: u16) {}

    /// Starts to take connections for a listener that is about to be added.
    fn open_listener(&mut self, _scope: Scope, _port: u16, _tos: u8) -> Result<()> {
        Ok(())
    }

    /// Undoes [`Self::open_listener`], if that was done.
    fn close_listener(&mut self, _address: SocketAddr) {}

    /// Opens a connection for a queue pair.
    fn connect(&mut self, args: ConnectArgs, endpoint: Endpoint, qp: Arc<Qp>) -> Result<ConnectionId>;

    /// Finds out whether anything listens. The observer hears that the connection is established, or has failed.
    fn probe(&mut self, args: ConnectArgs, policy: Policy) -> Result<ConnectionId>;

    /// Answers [`crate::deferred::Work::Rebind`] with a port, if one could be had. A carrier that never asks needs none.
    fn rebind(&mut self, _id: ConnectionId, _remote: SocketAddr, _lease: Option<Arc<Lease>>) {}

    /// Acts on one connection. Fails with `ECONNRESET` if that has gone meanwhile.
    fn control(&mut self, id: ConnectionId, op: Op) -> Result<()>;
}

/// The control calls of a carrier that speaks RoCE. Each fails with `ENETDOWN` for a queue pair that it does not have.
pub(crate) trait RoceCarrier {
    /// Makes the connection manager. Only the first engine is asked, and only once.
    fn start_cm(&mut self, id_prefix: IdPrefix);

    /// Lets `call` work on the connection manager, if there is one, and carries out what comes of that.
    fn with_cm(&mut self, call: &mut dyn FnMut(&mut IbCm, Instant));

    /// Takes over the transport's end of a new queue pair.
    fn add_qp(&mut self, qp: Arc<Qp>);

    /// Sends the last ACK that a queue pair owes, and gives it that end back. Returns the groups that it was attached to.
    fn remove_qp(&mut self, qpn: Qpn) -> Vec<IpAddr>;

    /// Changes all or nothing.
    fn modify_qp(&mut self, qpn: Qpn, change: &Change) -> Result<()>;

    /// Moves a queue pair to the error state, with [`AsyncEvent::Fatal`].
    fn fail_qp(&mut self, qpn: Qpn) -> Result<()>;

    /// A queue pair's figures.
    fn statistics(&mut self, qpn: Qpn) -> Result<weft_roce::Statistics>;

    /// Has a queue pair get a copy of each datagram for a multicast group. Returns false if it does already.
    fn attach(&mut self, qpn: Qpn, group: IpAddr) -> Result<bool>;

    /// Undoes [`Self::attach`].
    fn detach(&mut self, qpn: Qpn, group: IpAddr) -> Result<()>;

    /// Counts a reason to want a multicast group's datagrams. Only the first engine is asked. It may wait for a switch.
    fn add_group_use(&mut self, group: IpAddr, kind: GroupUse) -> Result<()>;

    /// Undoes one [`Self::add_group_use`].
    fn remove_group_use(&mut self, group: IpAddr, kind: GroupUse) -> Result<()>;
}

/// Why a program wants a multicast group's datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GroupUse {
    /// It has joined the group, so the network is told.
    Join,
    /// One of its queue pairs is attached. Only a switch is told of that.
    Attachment,
}

/// What the device gives each engine.
pub(crate) struct Cx {
    /// The engine's number.
    pub index: usize,
    pub settings: Arc<Settings>,
    /// The engine's copy of the device's keys.
    pub keys: Keys,
    /// The device's GIDs, as far as programs have been told of them.
    pub addresses: Arc<Mutex<AddressList>>,
    pub random: Rng,
    /// The connections with new work, by index. A thread that posts without taking the engine pushes one here, and the
    /// carrier pops them in each turn.
    pub doorbell: Arc<DoorbellQueue>,
    pub deferred: Arc<DeferredWork>,
    /// Where `weft stat` reads. A simulation has none.
    pub stats: Option<Arc<Stats>>,
    /// Counts the messages of its queue pairs, under `weft run --summary`.
    pub meter: Option<Arc<dyn Meter>>,
    pub fast_paths: FastPaths,
}

impl Cx {
    /// Tells programs of a change of the port. Every engine learns of it, and the first speaks for them all.
    pub fn report_port(&self, event: PortEvent) {
        if self.index == 0 {
            self.deferred.port.report(event);
        }
    }
}

/// The device's addresses. An entry keeps its place, because programs name it by its index among the GIDs.
#[derive(Default)]
pub(crate) struct AddressList {
    pub known: Vec<IpNet>,
    /// Those of them that the device had when they were last read.
    pub present: Vec<IpNet>,
    pub read_at: Option<Instant>,
}

/// The fast paths that an engine takes. Only tests turn any off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FastPaths {
    /// Those for one small message. They send the same frames as the slow paths.
    pub small_messages: bool,
    /// Those for the middle of a long message. They may change when acknowledgements are sent.
    pub runs: bool,
}

impl FastPaths {
    /// As outside tests.
    pub const ALL: Self = Self { small_messages: true, runs: true };
    /// Every frame takes the slow paths.
    pub const NONE: Self = Self { small_messages: false, runs: false };
}

/// A carrier for each engine, and the network that they are on.
pub(crate) type Carriers = (Vec<Box<dyn Carrier>>, Network);

/// What the device has to know of the network.
pub(crate) struct Network {
    /// Which engine gets a connection.
    pub rss: Rss,
    /// The largest IP packet, as it was when the link started.
    pub mtu: u16,
    /// `None` if the addresses are the host's.
    pub interface: Option<Interface>,
}

/// What happened in a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    Idle,
    /// Nothing came, and only acknowledgements or retransmissions left.
    /// Unlike `Traffic`, this gives the progress thread no reason to keep spinning.
    Maintenance,
    /// Something came, or new data left.
    Traffic,
}

/// An outgoing connection.
pub(crate) struct ConnectArgs {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// The next hop, unless the peer has one of our own addresses.
    pub hop: Option<IpAddr>,
    /// The type of service in IP headers.
    pub tos: u8,
    /// Hears how the connection fares.
    pub observer: CmObserver,
    /// Keeps the local port claimed.
    pub lease: Arc<Lease>,
}

/// What a listener gives each of its connections.
#[derive(Clone)]
pub(crate) struct Listener {
    /// The terms of MPA.
    pub policy: Policy,
    /// The type of service in IP headers.
    pub tos: u8,
    /// It takes connections only from the device's own addresses.
    pub host_only: bool,
    /// Hears of each request.
    pub observer: CmObserver,
    /// Keeps the port claimed.
    pub lease: Arc<Lease>,
}

/// What the device does with a connection.
pub(crate) enum Op<'a> {
    /// Answers its request.
    Accept { ours: ConnParams, qp: &'a Arc<Qp>, observer: CmObserver },
    /// Rejects its request, with this private data.
    Reject(Vec<u8>),
    /// Sends what is posted, and then closes. A connection that has not opened yet ends and leaves its queue pair as it is.
    Disconnect,
    /// Closes or rejects it. Its observer hears nothing more.
    Release,
    /// Takes its queue pair out, and then closes.
    Detach(DetachReason),
}

/// Why the device takes a queue pair out of its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DetachReason {
    /// It is being reset or destroyed.
    Reset,
    /// It enters the error state, and the connection closes in good order.
    Flush,
    /// It enters the error state, and a Terminate tells the peer of a local error.
    Terminate,
    /// It enters the error state, and the connection is reset.
    Abort,
    /// Its peer does not answer.
    RetriesExceeded,
    /// It enters the error state as on a fault in an adapter, and its program gets an event.
    Fatal,
}

impl DetachReason {
    /// What becomes of a queue pair whose connection is not open.
    pub fn apply(self, queues: &mut Queues, now: Instant) {
        match self {
            Self::Reset => queues.reset(),
            Self::Flush | Self::Terminate | Self::Abort => queues.fail(None, now),
            Self::RetriesExceeded => queues.fail_oldest(Status::RetriesExceeded, now),
            Self::Fatal => queues.fail(Some(AsyncEvent::Fatal), now),
        }
    }
}
