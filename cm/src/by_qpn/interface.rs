//! What a [`super::Connector`] is told, and what it asks for. `C` names a TCP connection.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use weft_os::Instant;
use weft_verbs::Qpn;

use super::Header;
use crate::Event;

/// The other end of a queue pair that was connected by `ibv_modify_qp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Its host's address.
    pub address: IpAddr,
    /// Our own address towards it.
    pub source: IpAddr,
    /// Its number.
    pub qpn: Qpn,
}

/// A peer, and where to reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The peer as the program named it.
    pub peer: Peer,
    /// The TCP port on which its process listens.
    pub port: u16,
    /// Its address is one of this device's own.
    pub is_on_this_host: bool,
}

impl Target {
    /// Where the peer's process takes connect requests.
    pub fn listener(&self) -> SocketAddr {
        SocketAddr::new(self.peer.address, self.port)
    }
}

/// What the device's settings and link mean for a [`super::Connector`].
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Work for a peer that has not turned up yet waits at least this long.
    pub connect_timeout: Duration,
    /// A probe is refused for a process that has died, and waits for one that is only stopped.
    pub finds_stopped_peers: bool,
}

/// Work in a send queue that has no connection to go over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitingWork {
    /// When it began to wait.
    pub since: Instant,
    /// How long the queue pair's `timeout` and `retry_cnt` let it wait for a peer that has gone. `None` is for ever.
    pub timeout: Option<Duration>,
}

/// What a connection had carried when it ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Carried {
    /// No work, in either direction.
    #[default]
    Nothing,
    /// Whole messages.
    Messages,
    /// Work that is unfinished, and cannot go on over another connection.
    UnfinishedWork,
}

/// An MPA request that has come to the process's listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<C> {
    /// The connection that awaits the reply.
    pub connection: C,
    /// Its private data.
    pub header: Header,
    /// The sender's address.
    pub address: IpAddr,
    /// That address is one of this device's own.
    pub is_from_this_host: bool,
    /// The process has the queue pair that it is for, in whatever state.
    pub qp_exists: bool,
}

/// What a [`super::Connector`] is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input<C> {
    /// A queue pair is in RTR or RTS with this peer. To say so again changes nothing.
    Ready(Qpn, Target),
    /// Work waits in a queue pair. Say so again when its timeout changes, and after [`Event::Disconnected`].
    WorkWaits(Qpn, WaitingWork),
    /// A queue pair has been reset, or has failed.
    ///
    /// A connect request that is held for it stays held. The program may bring it to RTR again, and it then accepts that.
    Stopped(Qpn),
    /// A queue pair, with or without a peer, has been destroyed.
    Destroyed(Qpn),
    /// A connect request or an announcement has come.
    Request(Request<C>),
    /// The result of [`Action::Connect`] or [`Action::Accept`]: the queue pair's connection, unless that failed at once.
    Opened(Qpn, Option<C>),
    /// A queue pair's connection has come about, failed or ended. One that it no longer has is ignored.
    Connection {
        /// The queue pair.
        qpn: Qpn,
        /// The connection that [`Input::Opened`] named.
        connection: C,
        /// What its endpoint reports.
        event: Event,
        /// This matters only with [`Event::Disconnected`].
        carried: Carried,
    },
    /// The result of [`Action::Probe`] for this listener: its connection, unless that failed at once.
    ProbeOpened(SocketAddr, Option<C>),
    /// The probe for this listener is [`Event::Established`], or has [`Event::Failed`].
    Probed(SocketAddr, C, Event),
    /// [`super::Connector::deadline`] has come.
    Timeout,
}

/// Why a queue pair opens a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To connect to its peer, with [`super::Opcode::Connect`].
    Connect,
    /// To ask for its peer's connect request, with [`super::Opcode::Announce`].
    Announce,
    /// To reach itself, for which the connection goes to its own port.
    Loopback,
}

/// What a [`super::Connector`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action<C> {
    /// Open a connection for a queue pair, and answer with [`Input::Opened`].
    Connect(Qpn, Target, Purpose),
    /// Accept this connect request for the queue pair that it names, and answer with [`Input::Opened`].
    Accept(C, Header),
    /// Reject a request, with this private data or none.
    Reject(C, Option<Header>),
    /// Open a TCP connection, and reset it as soon as the process has answered. Answer with [`Input::ProbeOpened`].
    Probe {
        /// Our own address.
        source: IpAddr,
        /// Where to.
        listener: SocketAddr,
    },
    /// Abort a probe or an announcement. No queue pair changes its state.
    Abort(C),
    /// Move a queue pair to the error state, and fail its work with `IBV_WC_RETRY_EXC_ERR`.
    Fail(Qpn, Peer),
}
