//! An outgoing rdma_cm connection to another host, until TCP has found the listener.
//!
//! The reply to its SYN is held back while the peer's port mapper is asked, and the answer may move it to another port.
//! [`weft_cm::port_mapper`] says why.

use std::net::SocketAddr;
use std::sync::Arc;

use weft_cm::port_mapper::{Answer, Question, SynOutcome};
use weft_cm::{Failure, Input};
use weft_net::{Segment, Tuple};
use weft_wire::SeqNum;
use weft_wire::icmp::Problem;
use weft_wire::tcp::Flags;

use super::dial::{Dial, Mapping, SynReply};
use super::stack::Stack;
use crate::deferred::{Lease, Work};
use crate::events::ConnectionId;

/// How often a connection follows its listener. That moves again only if its program closes it and opens another.
const MAX_MOVES: u8 = 4;

impl Stack {
    /// Keeps a reply to a session's SYN from TCP, if the peer's mapper has to be asked first. Returns whether it has.
    pub fn holds_segment(&mut self, index: usize, segment: &Segment) -> bool {
        let header = &segment.header;
        let is_reply = header.flags.contains(Flags::ACK) && header.flags.intersects(Flags::SYN | Flags::RST);
        if !is_reply || !self.is_dialling_with(index, header.ack - 1) {
            return false;
        }

        let is_reset = header.flags.contains(Flags::RST);
        if header.weft && !is_reset {
            self.set_mapping(index, Mapping::Settled);
            return false;
        }
        let outcome = if is_reset { SynOutcome::Refused } else { SynOutcome::Accepted };
        self.holds_reply(index, SynReply::Segment(Segment { payload: &[], ..*segment }), outcome)
    }

    /// [`Self::holds_segment`] for an ICMP error, which may be a firewall's way to refuse.
    pub fn holds_icmp_error(&mut self, index: usize, seq: SeqNum, problem: Problem) -> bool {
        let ends_connect = matches!(problem, Problem::Refused | Problem::Unreachable);
        ends_connect
            && self.is_dialling_with(index, seq)
            && self.holds_reply(index, SynReply::Icmp(problem), SynOutcome::Refused)
    }

    /// Whether the session waits for the reply to a SYN with this sequence number.
    fn is_dialling_with(&self, index: usize, sequence: SeqNum) -> bool {
        self.sessions[index].dialling().is_some_and(|dial| dial.sequence == sequence)
    }

    fn holds_reply(&mut self, index: usize, reply: SynReply, outcome: SynOutcome) -> bool {
        let Some(dial) = &mut self.sessions[index].dial else { return false };
        match &mut dial.mapping {
            Mapping::Settled => false,
            Mapping::Rebinding => true,
            Mapping::Asked { reply: held, .. } => {
                **held = reply;
                true
            }
            Mapping::Unknown => {
                let must_wait = self.ask(index, outcome);
                let since = self.now();
                let mapping =
                    if must_wait { Mapping::Asked { reply: Box::new(reply), since } } else { Mapping::Settled };
                self.set_mapping(index, mapping);
                must_wait
            }
        }
    }

    /// Asks the peer's mapper for a session whose SYN is being repeated.
    pub fn ask_after_silence(&mut self, index: usize) {
        let session = &self.sessions[index];
        if session.is_resolved && session.dialling().is_some_and(|dial| matches!(dial.mapping, Mapping::Unknown)) {
            self.ask(index, SynOutcome::Unanswered);
        }
    }

    /// Has the next reply to a session's SYN raise the question again.
    pub fn forget_mapping(&mut self, index: usize) {
        if self.cx.settings.port_mapper {
            self.set_mapping(index, Mapping::Unknown);
        }
    }

    /// Returns whether the session must wait for the answer.
    fn ask(&mut self, index: usize, outcome: SynOutcome) -> bool {
        let session = &self.sessions[index];
        let Some(dial) = &session.dial else { return false };
        let tuple = session.tcp.tuple();

        let question =
            Question { connection: session.iwarp.id, ends: dial.ends(tuple), mapped_port: tuple.local_port, outcome };
        let asked = self.port_mapper.asker.ask(question, self.cx.random.handle(), self.tcp.net.now);
        if let Some(request) = asked.request {
            self.send_request(index, request);
        }
        asked.must_wait
    }

    /// Returns the reply that the session held, if it did.
    fn set_mapping(&mut self, index: usize, mapping: Mapping) -> Option<SynReply> {
        let session = &mut self.sessions[index];
        let dial = session.dial.as_mut()?;
        let Mapping::Asked { reply: held, .. } = std::mem::replace(&mut dial.mapping, mapping) else { return None };

        self.port_mapper.asker.stop_waiting(dial.ends(session.tcp.tuple()), self.tcp.net.now);
        Some(*held)
    }

    /// Acts on what a peer's mapper has said.
    pub fn follow_answer(&mut self, Answer { connection, port }: Answer<ConnectionId>) {
        let Some(index) = self.sessions.find(connection) else { return };
        let session = &self.sessions[index];

        // A late answer still counts while the wrong port has not replied to MPA's request.
        let has_moves_left = session.dial.as_ref().is_some_and(|dial| dial.moves < MAX_MOVES);
        let may_move = has_moves_left && session.iwarp.endpoint.is_connecting();
        match port {
            Some(port) if may_move && port != session.tcp.tuple().remote_port => self.move_to_port(index, port),
            _ => self.proceed(connection),
        }
    }

    /// Gives TCP the reply that a connection has held back, if it has.
    pub fn proceed(&mut self, connection: ConnectionId) {
        let Some(index) = self.sessions.find(connection) else { return };
        let now = self.now();
        let session = &mut self.sessions[index];
        let Some(&Dial { mapping: Mapping::Asked { since, .. }, sequence, .. }) = session.dialling() else { return };
        session.tcp.discount_held_reply(now - since);

        match self.set_mapping(index, Mapping::Settled) {
            Some(SynReply::Segment(segment)) => self.receive_outside_stream(Some(index), &segment, true),
            Some(SynReply::Icmp(problem)) => self.receive_icmp_error(index, sequence, problem),
            None => {}
        }
    }

    /// Notes that a session waits for no mapper any more.
    pub fn end_dial(&mut self, index: usize) {
        self.set_mapping(index, Mapping::Settled);
    }

    /// Frees an open connection's [`Dial`], unless it has moved. The `Dial` then has the ports that the program knows.
    #[cold]
    pub fn shed_dial(&mut self, index: usize) {
        self.end_dial(index);
        self.sessions[index].dial.take_if(|dial| dial.moves == 0);
    }

    fn move_to_port(&mut self, index: usize, port: u16) {
        let session = &mut self.sessions[index];
        let connection = session.iwarp.id;
        let tuple = Tuple { remote_port: port, ..*session.tcp.tuple() };
        let (local, remote) = tuple.ends();
        if let Some(dial) = &mut session.dial {
            dial.moves += 1;
        }
        self.port_mapper.counters.moves += 1;
        tracing::debug!("the port mapper of {} names port {port} for the connection from {local}", remote.ip());

        // The new port changes the hash. If that leads to another engine, our own port must change too.
        let stays_here = self.port_mapper.rss.queue_for(remote, local) == self.cx.index && self.make_room_for(&tuple);
        let held = self.set_mapping(index, if stays_here { Mapping::Settled } else { Mapping::Rebinding });
        if let Some(SynReply::Segment(segment)) = held {
            self.tcp.net.send_frame(|frame| self.network.interface.write_reset_for(&segment, frame));
        }

        if stays_here {
            self.redial(index, tuple);
        } else {
            self.cx.deferred.push(Work::Rebind { connection, source: local.ip(), remote });
        }
    }

    /// Ends a move with the local port that the device has found, or has not.
    pub fn rebind(&mut self, connection: ConnectionId, remote: SocketAddr, lease: Option<Arc<Lease>>) {
        let Some(index) = self.sessions.find(connection) else { return };
        let session = &self.sessions[index];
        if !session.iwarp.endpoint.is_connecting() {
            return;
        }

        let source = session.tcp.tuple().local;
        let tuple = lease.as_ref().map(|lease| Tuple::new(SocketAddr::new(source, lease.port), remote));
        let Some(tuple) = tuple.filter(|tuple| self.make_room_for(tuple)) else {
            return self.with_iwarp(index, |iwarp| iwarp.step(Input::Failed(Failure::Unreachable)));
        };

        if let Some(dial) = &mut self.sessions[index].dial {
            dial.lease = lease;
        }
        // A request tells the mapper where the connection comes from, so that the server's program sees the right ports.
        self.forget_mapping(index);
        self.redial(index, tuple);
    }

    fn redial(&mut self, index: usize, tuple: Tuple) {
        self.sessions[index].tcp.abort(&mut self.tcp);
        self.restart_tcp(index, tuple);
        self.with_iwarp(index, |iwarp| iwarp.step(Input::Moved));
    }
}
