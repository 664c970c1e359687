//! Listening sockets, and taking connections from them while there is room.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, SocketAddrAny, SocketFlags};
use weft_cm::{Endpoint, Scope, SynAction};
use weft_net::{Dropped, Tuple};
use weft_os::{Instant, PrivateFd, lock};

use super::options;
use super::poller::{BATCH, Token};
use super::stack::{ListeningSocket, Stack};
use super::stream::{State, Stream};

/// While there is no room, new connections wait in the kernel, and are looked at this often.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

impl Stack {
    pub fn listen(&mut self, scope: Scope, port: u16, tos: u8) -> Result<(), Errno> {
        let socket = lock(&self.ports).listen(scope, port, tos, &self.cx.settings)?;
        self.poller.add(&socket, Token::Listener(self.listening.vacant_key()), EventFlags::IN)?;
        self.listening.insert(ListeningSocket::new(socket, scope, port));
        Ok(())
    }

    /// Has connections to a port wait for a while, in case it gets a listener. A port that cannot do that refuses them.
    pub fn expect_listener(&mut self, scope: Scope, port: u16) {
        let socket = lock(&self.ports).listen(scope, port, self.cx.settings.tos, &self.cx.settings);
        if let Ok(socket) = socket {
            self.stand_by(ListeningSocket::new(socket, scope, port));
        }
    }

    pub fn unlisten(&mut self, address: SocketAddr) {
        let is_bound =
            |listening: &ListeningSocket| SocketAddr::new(listening.scope.address, listening.port) == address;
        let Some((index, _)) = self.listening.iter().find(|(_, listening)| is_bound(listening)) else { return };

        let listening = self.listening.remove(index);
        self.poller.remove(&listening.socket);
        self.stand_by(listening);
    }

    fn stand_by(&mut self, ListeningSocket { socket, scope, port, .. }: ListeningSocket) {
        lock(&self.ports).stand_by(scope, port, socket, self.now);
        self.standby_timer = self.standby_timer.min(self.now + weft_cm::LISTEN_GRACE);
    }

    /// Ends every listener.
    pub fn unlisten_all(&mut self) {
        self.iwarp.listeners = Default::default();
        self.listening.drain().for_each(|listening| self.poller.remove(&listening.socket));
    }

    /// Takes some of the connections that wait at a listening socket, which the poller has found ready. At `limit`
    /// unattached connections, each takes the place of one whose time is over.
    #[cold]
    pub fn accept(&mut self, listening: usize, limit: usize) {
        for round in 0..BATCH {
            let overdue = if self.unattached.len() >= limit { self.find_overdue() } else { None };
            let Some(ListeningSocket { socket, port, waiting_since, .. }) = self.listening.get_mut(listening) else {
                return;
            };

            // Every port may have one, so that a flood at another does not shut it out.
            let is_full = self.unattached.len() >= limit && self.unattached.has_port(*port);
            if is_full && overdue.is_none() {
                // After the first round nobody may be waiting. If somebody is, the poller reports the socket again.
                if round == 0 {
                    self.note_no_room(listening, limit);
                    self.pause_accepting(listening);
                }
                return;
            }
            *waiting_since = None;

            match net::acceptfrom_with(socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok((socket, remote)) => {
                    if let Some(index) = overdue.filter(|_| is_full) {
                        self.evict(index);
                    }
                    if let (Some(local), Some(remote)) = (canonical(net::getsockname(&socket).ok()), canonical(remote))
                    {
                        self.admit(socket.into(), local, remote);
                    }
                }
                Err(Errno::AGAIN) => return,
                Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                    // Linux says this even if nobody waits. If somebody does, the poller reports the socket again.
                    if round == 0 {
                        self.handle_shortage(listening, errno);
                    }
                    return;
                }
                // That connection has failed already.
                Err(_) => {}
            }
        }
    }

    fn handle_shortage(&mut self, listening: usize, errno: Errno) {
        if !std::mem::replace(&mut self.has_reported_shortage, true) {
            tracing::error!("connections wait to be accepted: {}", weft_os::with_limit(&errno.into()));
        }
        if let Some(index) = self.find_overdue() {
            self.evict(index);
        }
        self.pause_accepting(listening);
    }

    fn pause_accepting(&mut self, listening: usize) {
        self.accept_timer = self.accept_timer.min(self.now + ACCEPT_PAUSE);
        self.poller.modify(&self.listening[listening].socket, Token::Listener(listening), EventFlags::empty());
    }

    pub fn resume_accepting(&mut self) {
        self.accept_timer = Instant::NEVER;
        for (index, listening) in &self.listening {
            self.poller.modify(&listening.socket, Token::Listener(index), EventFlags::IN);
        }
    }

    /// Makes a half-open session.
    pub fn admit(&mut self, socket: PrivateFd, local: SocketAddr, remote: SocketAddr) {
        let SynAction::Accept(listener) = self.iwarp.listeners.handle_syn(local, self.now) else {
            return self.turn_away(&socket, Dropped::NoConnection);
        };

        let stream = Stream::new(Tuple::new(local, remote), listener.tos, self.now);
        let endpoint = Endpoint::passive(listener.policy, self.now);
        let Some(id) = self.insert(stream, endpoint, listener.lease.clone()) else {
            return self.turn_away(&socket, Dropped::NoMemory);
        };
        if self.poller.add(&socket, Token::Session(id.index()), EventFlags::IN).is_err() {
            self.remove(id.index());
            return self.turn_away(&socket, Dropped::NoMemory);
        }

        let stream = &mut self.sessions[id.index()].stream;
        stream.socket = Some(Arc::new(socket));
        stream.interest = EventFlags::IN;
        stream.state = State::Open;
        self.update_unattached(id.index());
        self.with_iwarp(id.index(), |iwarp| iwarp.handle_connected());
    }

    fn turn_away(&mut self, socket: &PrivateFd, why: Dropped) {
        self.counters.drops[why as usize] += 1;
        options::reset_on_close(socket);
    }

    /// Gives queued requests another chance, oldest first.
    pub fn report_queued_requests(&mut self) {
        for id in self.iwarp.listeners.poll_waiting(BATCH) {
            self.with_iwarp(id.index(), |iwarp| iwarp.report_request());
        }
    }
}

/// An end of a connection, with IPv4's own address in place of one that an IPv6 socket has mapped.
fn canonical(end: Option<SocketAddrAny>) -> Option<SocketAddr> {
    let end = SocketAddr::try_from(end?).ok()?;
    Some(SocketAddr::new(end.ip().to_canonical(), end.port()))
}
