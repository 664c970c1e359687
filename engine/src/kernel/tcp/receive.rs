//! A socket is ready: one read takes what it has, and iWARP places the data from there.

use std::mem::MaybeUninit;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use weft_cm::Input as EndpointInput;
use weft_wire::mpa;

use super::poller::{BATCH, Token};
use super::record::Header;
use super::stack::{Session, Stack};
use super::stream::{Input, State, failure_of};

/// Once one read has brought this much, the sender is streaming, and no answer is waited for to carry the acknowledgement.
const ACK_AT_ONCE: usize = 128 << 10;

impl Stack {
    /// Attends to the sockets that are ready. Returns whether any was.
    pub fn receive(&mut self) -> bool {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let events = self.poller.poll(&mut events);
        for &event in events {
            match Token::of(event) {
                Token::Listener(index) => self.accept(index, self.unattached_limit()),
                Token::Session(index) => self.handle_ready(index, event.flags),
            }
        }
        !events.is_empty()
    }

    fn handle_ready(&mut self, index: usize, flags: EventFlags) {
        match self.sessions.get(index).map(|session| session.stream.state) {
            Some(State::Connecting(_)) => self.finish_connecting(index),
            Some(State::Open) if flags == EventFlags::OUT => self.schedule(index),
            Some(State::Open) => self.read(index),
            _ => {}
        }
    }

    /// Looks what the peer's TCP has acknowledged, or why a write has failed.
    pub fn check_stream(&mut self, index: usize) {
        // A Terminate that has come must be read before the acknowledgement that came with it counts.
        let stream = &mut self.sessions[index].stream;
        if stream.interest.contains(EventFlags::IN) || stream.write_failure.is_some() {
            return self.read(index);
        }

        if stream.take_tcp_ack(self.now) {
            stream.last_heard = self.now;
        }
        self.with_iwarp(index, |iwarp| iwarp.finish_receiving());
    }

    /// Reads from an open stream, and acts on whatever has come or been acknowledged.
    fn read(&mut self, index: usize) {
        let stream = &mut self.sessions[index].stream;
        let Some(socket) = &stream.socket else { return };
        let mut inbox = std::mem::take(&mut self.inbox);
        let result = net::recv(socket, &mut *inbox, RecvFlags::empty()).map(|(len, _)| len);

        let len = result.unwrap_or(0);
        if stream.take_tcp_ack(self.now) || len > 0 {
            stream.last_heard = self.now;
        }
        self.counters.reads += u64::from(len > 0);
        self.take_bytes(index, &inbox[..len]);
        self.inbox = inbox;
        self.with_iwarp(index, |iwarp| iwarp.finish_receiving());

        let stream = &mut self.sessions[index].stream;
        stream.is_ack_urgent |= stream.owes_ack && len >= ACK_AT_ONCE;
        match (result, stream.write_failure) {
            _ if stream.state != State::Open || len > 0 => {}
            (_, Some(failure)) => self.fail(index, failure),
            (Err(Errno::AGAIN | Errno::INTR), None) => {}
            (Err(errno), None) => self.fail(index, failure_of(errno)),
            (Ok(_), None) => self.handle_end_of_stream(index),
        }
        self.schedule(index);
    }

    fn handle_end_of_stream(&mut self, index: usize) {
        if std::mem::replace(&mut self.sessions[index].stream.is_closed_by_peer, true) {
            return;
        }
        self.with_iwarp(index, |iwarp| iwarp.handle_peer_closed());
    }

    /// Splits bytes into the startup frame, the headers of records, and FPDUs.
    fn take_bytes(&mut self, index: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.sessions[index].stream.state == State::Open {
            let stream = &mut self.sessions[index].stream;
            match &mut stream.input {
                Input::Startup(collector) => {
                    let before = bytes;
                    if let Some(header) = collector.take(&mut bytes) {
                        self.take_startup_header(index, &header);
                    }
                    self.deliver(index, &before[..before.len() - bytes.len()]);
                }
                Input::Header(collector) => {
                    let Some(header) = collector.take(&mut bytes).map(Header::parse) else { return };
                    stream.take_ack(header);
                    stream.expect_body(header.len as usize);
                }
                Input::Body(remaining) => {
                    let body;
                    (body, bytes) = bytes.split_at(bytes.len().min(*remaining));
                    let remaining = *remaining - body.len();
                    stream.expect_body(remaining);

                    // A record is acknowledged when it has ended, and the startup frame never.
                    let session = &mut self.sessions[index];
                    session.stream.owes_ack |= remaining == 0 && session.iwarp.is_open();
                    self.deliver(index, body);
                }
                Input::Plain => return self.deliver(index, bytes),
            }
        }
    }

    #[cold]
    fn take_startup_header(&mut self, index: usize, header: &[u8; mpa::HEADER_SIZE]) {
        let Session { stream, iwarp, .. } = &mut *self.sessions[index];
        let (_, kind) = stream.startup_kinds();
        stream.is_weft = stream.wants_records && kind.names_records(header);
        iwarp.endpoint.set_peer_is_weft(stream.is_weft);
        stream.expect_body(mpa::frame_size(header) - mpa::HEADER_SIZE);
    }

    /// Gives the next bytes of iWARP's own stream to the queue pair, or to the endpoint if there is none.
    fn deliver(&mut self, index: usize, bytes: &[u8]) {
        let Session { stream, iwarp, .. } = &mut *self.sessions[index];
        let position = stream.received;
        stream.received += bytes.len() as u64;
        self.counters.bytes_in += bytes.len() as u64;

        let Some(open) = iwarp.open() else {
            return self.with_iwarp(index, |iwarp| iwarp.step(EndpointInput::Bytes(bytes)));
        };
        open.acknowledge_before(bytes, stream.is_weft, (stream.delivered, stream.is_paused), self.now);
        open.receive(&self.cx.keys, bytes, position, false, self.now);
    }
}
