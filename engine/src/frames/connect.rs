//! Opening TCP connections, and passing their events on to iWARP.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use weft_cm::{Endpoint, Failure, Input, RefusedConnect};
use weft_net::Tuple;
use weft_tcp::{Connection, Event, Opening, State};
use weft_wire::Mac;

use super::dial::Dial;
use super::stack::Stack;
use crate::carrier::ConnectArgs;
use crate::error::{Error, Result};
use crate::events::ConnectionId;
use crate::qp::Qp;

impl Stack {
    /// Opens a connection. Only a probe has no queue pair.
    pub fn connect(&mut self, args: ConnectArgs, endpoint: Endpoint, qp: Option<Arc<Qp>>) -> Result<ConnectionId> {
        let tuple = Tuple::new(args.local, args.remote);
        if !self.make_room_for(&tuple) {
            return Err(Error(libc::EADDRINUSE));
        }

        let is_by_qpn = endpoint.is_by_qpn();
        let opening = self.opening(tuple, args.hop, None, args.tos, is_by_qpn);
        let tcp = Connection::connect(opening, &self.network.interface, &self.tcp);
        let inserted = self.sessions.insert(self.cx.index, tcp, endpoint, &opening, args.hop, args.lease);
        let session = inserted.ok_or(Error(libc::ENOMEM))?;
        session.iwarp.assign(qp, args.observer);
        if !is_by_qpn && args.hop.is_some() {
            session.dial = Some(Box::new(Dial::new(&opening, self.cx.settings.port_mapper, self.tcp.net.now)));
        }

        let id = session.iwarp.id;
        self.schedule(id.index());
        Ok(id)
    }

    /// Whether a new connection may have these ports. One in TIME-WAIT gives way.
    pub fn make_room_for(&mut self, tuple: &Tuple) -> bool {
        let Some(old) = self.sessions.look_up(tuple) else { return true };
        let gives_way = self.sessions[old].tcp.state() == State::TimeWait;
        if gives_way {
            self.remove(old);
        }
        gives_way
    }

    /// What TCP needs for a new connection. `hint` is the hardware address to use while the hop's is unknown.
    pub fn opening(
        &mut self,
        tuple: Tuple,
        hop: Option<IpAddr>,
        hint: Option<Mac>,
        tos: u8,
        is_by_qpn: bool,
    ) -> Opening {
        let network = &mut self.network;
        let mac = match hop {
            Some(hop) => network.neighbours.resolve(hop, &network.interface, &mut self.tcp.net).or(hint),
            None => Some(network.interface.mac),
        };

        // Connecting by number is itself an extension, and needs the others.
        let extensions = is_by_qpn || self.cx.settings.extensions;
        Opening { tuple, mac, tos, extensions, sequence: self.cx.random.start(), timestamp: self.cx.random.start() }
    }

    /// Whether a reset for this session refuses its SYN, and the connection manager wants that sent again.
    pub fn ignores_refusal(&self, index: usize) -> bool {
        let session = &self.sessions[index];
        let Some(syns_sent) = session.tcp.unanswered_syns() else { return false };
        let server = session.server();

        RefusedConnect { server, syns_sent, connected_server: self.connected_server() }.should_retry()
    }

    /// The peer of the last outgoing connection that came about, if that is still open.
    fn connected_server(&self) -> Option<SocketAddr> {
        let index = self.sessions.find(self.iwarp.last_connected?)?;
        let session = &self.sessions[index];
        session.iwarp.is_open().then(|| session.server())
    }

    /// Tells the endpoint what TCP has to report.
    #[inline]
    pub fn relay_tcp_events(&mut self, index: usize) {
        while let Some(event) = self.sessions[index].tcp.poll_event() {
            self.relay(index, event);
        }
    }

    #[cold]
    fn relay(&mut self, index: usize, event: Event) {
        self.with_iwarp(index, |iwarp| match event {
            Event::Connected => iwarp.handle_connected(),
            Event::PeerClosed => iwarp.handle_peer_closed(),
            Event::Closed => iwarp.step(Input::Closed),
            Event::Failed(weft_tcp::Failure::Reset) => iwarp.step(Input::Failed(Failure::Reset)),
            Event::Failed(weft_tcp::Failure::TimedOut) => iwarp.step(Input::Failed(Failure::TimedOut)),
            Event::Failed(weft_tcp::Failure::Unreachable) => iwarp.step(Input::Failed(Failure::Unreachable)),
        });
    }

    /// Replaces a session's TCP connection with a new one between the same ports.
    pub fn reconnect(&mut self, index: usize) {
        self.restart_tcp(index, *self.sessions[index].tcp.tuple());
    }

    /// Replaces a session's TCP connection, which holds no frames, with a new one between these ports.
    pub fn restart_tcp(&mut self, index: usize, tuple: Tuple) {
        let session = &self.sessions[index];
        let opening = self.opening(tuple, session.hop, None, session.tos, false);
        self.sessions.replace_tcp(index, Connection::connect(opening, &self.network.interface, &self.tcp));

        let session = &mut self.sessions[index];
        session.is_resolved = opening.mac.is_some();
        if let Some(dial) = &mut session.dial {
            dial.restart(&opening);
        }
    }
}
