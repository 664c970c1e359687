//! Opening streams, and ending them.

use std::net::SocketAddr;
use std::sync::Arc;

use weft_cm::{Endpoint, Failure, Input, RefusedConnect, retry_pause};
use weft_local::{ChannelId, Header, LocalLink, Reach};
use weft_net::Tuple;

use super::record::{Flags, Kind};
use super::session::Marks;
use super::stack::Stack;
use super::stream::{Owed, State, Stream, StreamId};
use crate::carrier::ConnectArgs;
use crate::error::{Error, Result};
use crate::events::ConnectionId;
use crate::qp::Qp;

impl Stack {
    /// Opens a connection. Only a probe has no queue pair.
    pub fn connect(&mut self, args: ConnectArgs, endpoint: Endpoint, qp: Option<Arc<Qp>>) -> Result<ConnectionId> {
        let tuple = Tuple::new(args.local, args.remote);
        if self.sessions.has_outgoing(&tuple) {
            return Err(Error(libc::EADDRINUSE));
        }

        let make_stream = |id| Stream::active(tuple, id, self.now);
        let session = self.sessions.insert(self.cx.index, make_stream, endpoint, args.lease);
        let session = session.ok_or(Error(libc::ENOMEM))?;
        session.iwarp.assign(qp, args.observer);

        let id = session.iwarp.id;
        self.schedule(id.index());
        Ok(id)
    }

    /// Finds the channel for a stream whose wait is over.
    #[cold]
    pub fn seek_peer(&mut self, index: usize, link: &mut LocalLink) {
        // An earlier try may have left it waiting for another channel.
        self.sessions[index].marks -= Marks::SENDING;
        let stream = &mut self.sessions[index].stream;
        stream.tries = stream.tries.saturating_add(1);

        // A queue pair that is connected to itself has one stream, which accepts itself.
        let (local, remote) = stream.tuple.ends();
        if local == remote {
            stream.channel = LocalLink::TO_SELF;
            stream.peers_id = stream.id;
            stream.state = State::Opening;
            stream.owed = Owed::ACCEPT;
            return;
        }

        match link.reach(remote.port()) {
            Reach::Channel(channel) => {
                stream.channel = channel;
                stream.state = State::Opening;
                stream.owed = Owed::OPEN;
            }
            Reach::Later => self.retry_later(index),
            Reach::Refused => self.handle_refusal(index),
        }
    }

    pub fn retry_later(&mut self, index: usize) {
        let stream = &mut self.sessions[index].stream;
        stream.state = State::Waiting(self.now + retry_pause(stream.tries));
        stream.owed = Owed::empty();
        self.schedule(index);
    }

    /// The endpoint hears of it by a timer, and so never within the program's own call to connect.
    fn handle_refusal(&mut self, index: usize) {
        let stream = &self.sessions[index].stream;
        let (_, server) = stream.tuple.ends();
        let refused = RefusedConnect { server, syns_sent: stream.tries, connected_server: self.connected_server() };
        if refused.should_retry() {
            return self.retry_later(index);
        }

        self.sessions[index].stream.state = State::Refused;
        self.schedule(index);
    }

    /// The peer of the last outgoing connection that came about, if that is still open.
    fn connected_server(&self) -> Option<SocketAddr> {
        let session = &self.sessions[self.sessions.find(self.iwarp.last_connected?)?];
        let (_, server) = session.stream.tuple.ends();
        session.iwarp.is_open().then_some(server)
    }

    /// The peer has granted a stream.
    pub fn handle_accept(&mut self, index: usize, peers_id: StreamId) {
        let stream = &mut self.sessions[index].stream;
        stream.peers_id = peers_id;
        stream.state = State::Open;
        self.with_iwarp(index, |iwarp| iwarp.handle_connected());
    }

    /// The peer has reset a stream, or has gone.
    pub fn handle_reset(&mut self, index: usize) {
        match self.sessions[index].stream.state {
            State::Opening => self.handle_refusal(index),
            _ => self.fail(index),
        }
    }

    /// Ends a stream of which the peer need not be told, and tells the endpoint.
    pub fn fail(&mut self, index: usize) {
        self.sessions[index].stream.state = State::Closed;
        self.with_iwarp(index, |iwarp| iwarp.step(Input::Failed(Failure::Reset)));
    }

    /// Ends every stream of a channel that has ended.
    pub fn end_channel(&mut self, channel: ChannelId) {
        for index in self.sessions.select(|session| session.stream.uses(channel)) {
            self.sessions[index].marks -= Marks::SENDING;
            self.handle_reset(index);
        }
        self.backlogs.forget(channel);
        self.moderation.forget(channel);
    }

    /// Queues the reset of a stream that has been aborted. It acknowledges what has been delivered.
    pub fn send_reset(&mut self, index: usize) {
        let stream = &mut self.sessions[index].stream;
        if stream.state != State::Aborted {
            return;
        }

        stream.state = State::Closed;
        self.backlogs.push_reply(stream.channel, stream.header(Kind::Reset, Flags::empty()));
        if let Some(capture) = &mut self.capture {
            capture.record_sent(stream, Kind::Reset, &[]);
        }
    }

    /// Answers a peer's stream for which there is no session here.
    pub fn reply(&mut self, channel: ChannelId, peers_id: StreamId, kind: Kind) {
        self.backlogs.push_reply(channel, Header { kind: kind as u8, stream: peers_id.0, ..Header::default() });
    }

    /// Replaces a session's stream, which has been aborted, with a new one between the same ports.
    pub fn reconnect(&mut self, index: usize) {
        self.send_reset(index);

        let id = self.sessions.new_stream_id(index);
        let session = &mut self.sessions[index];
        session.stream = Stream::active(session.stream.tuple, id, self.now);
    }
}
