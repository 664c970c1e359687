//! Outgoing connections, up to the end of TCP's handshake.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use weft_cm::{Endpoint, Failure, Input, RefusedConnect, retry_pause};
use weft_net::Tuple;
use weft_os::lock;

use super::options;
use super::poller::Token;
use super::stack::{Session, Stack};
use super::stream::{State, Stream, failure_of};
use crate::carrier::ConnectArgs;
use crate::error::{Error, Result};
use crate::events::ConnectionId;
use crate::kernel::host;
use crate::qp::Qp;

/// The most that a probe waits for TCP's handshake. Work for a silent host fails only once its probe has.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

impl Stack {
    /// Opens a connection. Only a probe has no queue pair.
    pub fn connect(&mut self, args: ConnectArgs, endpoint: Endpoint, qp: Option<Arc<Qp>>) -> Result<ConnectionId> {
        self.make_room_to_connect(self.unattached_limit());

        let stream = Stream::new(Tuple::new(args.local, args.remote), args.tos, self.now);
        let id = self.insert(stream, endpoint, args.lease).ok_or(Error(libc::ENOMEM))?;
        self.dial(id.index()).inspect_err(|_| self.remove(id.index()))?;

        self.sessions[id.index()].iwarp.assign(qp, args.observer);
        self.schedule(id.index());
        Ok(id)
    }

    /// Gives a stream its socket, and sends the SYN. Only what this host lacks is an error. The endpoint hears of any
    /// other failure by a timer, and so never within the program's own call to connect.
    pub fn dial(&mut self, index: usize) -> Result<(), Errno> {
        let Session { stream, iwarp, .. } = &mut *self.sessions[index];
        let (local, remote) = stream.tuple.ends();
        stream.tries = stream.tries.saturating_add(1);

        let socket = lock(&self.ports).bind(local)?;
        options::configure(&socket, local.ip(), stream.tos, &self.cx.settings)?;
        match net::connect(&socket, &host::with_scope(remote, local.ip())) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            // There is a connection between these ends already.
            Err(Errno::ADDRNOTAVAIL) => return Err(Errno::ADDRINUSE),
            Err(errno) => {
                stream.state = State::Failed(failure_of(errno));
                return Ok(());
            }
        }

        stream.interest = EventFlags::OUT;
        self.poller.add(&socket, Token::Session(index), stream.interest)?;
        stream.socket = Some(socket);

        let timeout = self.cx.settings.connect_timeout;
        let timeout = if iwarp.endpoint.is_probing() { timeout.min(PROBE_TIMEOUT) } else { timeout };
        stream.state = State::Connecting(self.now + timeout);
        Ok(())
    }

    /// TCP's handshake has ended, one way or the other.
    #[cold]
    pub fn finish_connecting(&mut self, index: usize) {
        let stream = &mut self.sessions[index].stream;
        let Some(socket) = &stream.socket else { return };
        match sockopt::socket_error(socket).and_then(|outcome| outcome) {
            Ok(()) => {}
            Err(Errno::CONNREFUSED) => return self.handle_refusal(index),
            Err(errno) => return self.fail(index, failure_of(errno)),
        }
        stream.state = State::Open;

        // A queue pair that is connected to itself has a socket that is, and no startup frames.
        let (local, remote) = stream.tuple.ends();
        if local == remote {
            stream.is_weft = true;
            stream.expect_body(0);
        }
        self.with_iwarp(index, |iwarp| iwarp.handle_connected());
    }

    fn handle_refusal(&mut self, index: usize) {
        let stream = &self.sessions[index].stream;
        let (_, server) = stream.tuple.ends();
        let refused = RefusedConnect { server, syns_sent: stream.tries, connected_server: self.connected_server() };
        if refused.should_retry() {
            self.restart_stream(index, self.now + retry_pause(refused.syns_sent));
        } else {
            self.fail(index, Failure::Reset);
        }
    }

    /// The peer of the last outgoing connection that came about, if that is still open.
    fn connected_server(&self) -> Option<SocketAddr> {
        let session = self.find(self.iwarp.last_connected?)?;
        let (_, server) = session.stream.tuple.ends();
        session.iwarp.is_open().then_some(server)
    }

    /// Ends a stream that is of no more use, and tells the endpoint.
    #[cold]
    pub fn fail(&mut self, index: usize, failure: Failure) {
        self.close_socket(index, true);
        self.sessions[index].stream.state = State::Closed;
        self.with_iwarp(index, |iwarp| iwarp.step(Input::Failed(failure)));
    }
}
