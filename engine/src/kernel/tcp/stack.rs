//! The state of one engine's connections. The other files of this folder are what is done with it.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use slab::Slab;
use weft_cm::{Endpoint, Scope};
use weft_net::Dropped;
use weft_os::{Instant, PrivateFd, can_malloc};

use super::options;
use super::outbox::Outbox;
use super::poller::Poller;
use super::ports::Ports;
use super::socket::KernelSocket;
use super::stream::{State, Stream};
use super::unattached::Unattached;
use crate::carrier::Cx;
use crate::deferred::Lease;
use crate::events::ConnectionId;
use crate::iwarp::{self, FollowUp, Handler};
use crate::limits::has_memory_for_one_more;
use crate::stats::{MAX_SESSIONS, Unpublished};
use crate::timer_queue::TimerQueue;

/// The most that one read takes.
const INBOX_SIZE: usize = 256 << 10;

/// One stream, and the iWARP connection on it.
pub(super) struct Session {
    pub stream: Stream,
    pub iwarp: iwarp::Connection,
    /// Its entry among the timers.
    pub timer: Instant,
    /// That entry may still be the limit on its startup.
    pub is_starting: bool,
    /// Whether it is in [`Stack::ready`].
    pub is_ready: bool,
    /// Whether it is in [`Stack::unpublished`].
    pub is_unpublished: bool,
}

pub(super) struct ListeningSocket {
    pub socket: PrivateFd,
    pub scope: Scope,
    pub port: u16,
    /// Since when a connection has waited there at the limit on unattached ones.
    pub waiting_since: Option<Instant>,
}

impl ListeningSocket {
    pub fn new(socket: PrivateFd, scope: Scope, port: u16) -> Self {
        Self { socket, scope, port, waiting_since: None }
    }
}

pub(super) struct Stack {
    pub cx: Cx,
    /// The time of the current turn.
    pub now: Instant,
    pub poller: Poller,
    pub ports: Arc<Mutex<Ports>>,
    pub sessions: Slab<Box<Session>>,
    /// What all iWARP connections share.
    pub iwarp: iwarp::Shared,

    pub listening: Slab<ListeningSocket>,
    pub unattached: Unattached,
    /// When to accept again, after there was no room for another connection.
    pub accept_timer: Instant,
    pub has_reported_limit: bool,
    pub has_reported_shortage: bool,
    /// When a socket that stands by may have to be closed.
    pub standby_timer: Instant,
    /// While `weft fault` has the port down, no socket is read or written. At this time all connections are reset.
    pub gives_up_at: Option<Instant>,

    /// The sessions that something has happened to, or that have more to send, by index.
    pub ready: VecDeque<usize>,
    /// Those whose acknowledgement waits one turn for data to piggyback on.
    pub delayed_acks: Vec<usize>,
    /// Those that have changed since `weft stat` last saw them.
    pub unpublished: Unpublished,
    pub timers: TimerQueue,

    pub inbox: Box<[u8]>,
    pub outbox: Outbox,
    pub counters: Counters,
}

/// Totals for `weft stat`.
#[derive(Default)]
pub(super) struct Counters {
    pub reads: u64,
    pub writes: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub drops: [u64; Dropped::NAMES.len()],
}

impl Stack {
    pub fn new(cx: Cx, ports: Arc<Mutex<Ports>>) -> io::Result<Self> {
        if !can_malloc(3 * INBOX_SIZE) {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }

        Ok(Self {
            now: Instant(0),
            poller: Poller::new()?,
            ports,
            sessions: Slab::new(),
            iwarp: iwarp::Shared::new(&cx.settings),
            listening: Slab::new(),
            unattached: Unattached::default(),
            accept_timer: Instant::NEVER,
            has_reported_limit: false,
            has_reported_shortage: false,
            standby_timer: Instant::NEVER,
            gives_up_at: None,
            ready: VecDeque::new(),
            delayed_acks: Vec::new(),
            unpublished: Unpublished::default(),
            timers: TimerQueue::default(),
            inbox: vec![0; INBOX_SIZE].into(),
            outbox: Outbox::new(),
            counters: Counters::default(),
            cx,
        })
    }

    /// Adds a session. `None` if there is no room.
    pub fn insert(&mut self, mut stream: Stream, endpoint: Endpoint, lease: Arc<Lease>) -> Option<ConnectionId> {
        let index = self.sessions.vacant_key();
        if index >= MAX_SESSIONS || !has_memory_for_one_more(&self.sessions) {
            return None;
        }

        // Connecting by number is itself an extension, and needs the others.
        stream.wants_records = self.cx.settings.extensions || endpoint.is_by_qpn();

        let id = ConnectionId::new(self.cx.index, index);
        let iwarp = iwarp::Connection::new(id, endpoint, lease);
        let session =
            Session { stream, iwarp, timer: Instant::NEVER, is_starting: true, is_ready: false, is_unpublished: false };
        self.sessions.insert(Box::new(session));
        Some(id)
    }

    /// A session that has not gone.
    pub fn find(&self, id: ConnectionId) -> Option<&Session> {
        self.sessions.get(id.index()).map(Box::as_ref).filter(|session| session.iwarp.id == id)
    }

    /// A list that stays valid while sessions are changed.
    pub fn indices(&self) -> Vec<usize> {
        self.sessions.iter().map(|(index, _)| index).collect()
    }

    /// Whether a session's stream waits for the port to come up again.
    #[inline]
    pub fn is_cut_off(&self, index: usize) -> bool {
        self.gives_up_at.is_some() && self.sessions[index].stream.state == State::Open
    }

    /// Puts a session on the list that the next `transmit` serves.
    #[inline]
    pub fn schedule(&mut self, index: usize) {
        if self.sessions.get_mut(index).is_some_and(|session| !std::mem::replace(&mut session.is_ready, true)) {
            self.ready.push_back(index);
        }
    }

    /// Schedules a session after work was posted to its queue pair.
    #[inline]
    pub fn note_work(&mut self, index: usize) {
        if let Some(session) = self.sessions.get_mut(index) {
            session.iwarp.has_work = true;
            self.schedule(index);
        }
    }

    /// Lets `act` work on a session's iWARP connection, and then does what that asks for.
    #[inline(always)]
    pub fn with_iwarp<R>(&mut self, index: usize, act: impl FnOnce(&mut Handler<KernelSocket>) -> R) -> R {
        let Session { stream, iwarp, .. } = &mut *self.sessions[index];
        let socket = KernelSocket { stream, outbox: &mut self.outbox, settings: &self.cx.settings, now: self.now };

        let mut handler = Handler::new(iwarp, socket, &mut self.iwarp, &self.cx);
        let result = act(&mut handler);
        let FollowUp { serve, reconnect, .. } = handler.finish();
        if reconnect {
            self.restart_stream(index, self.now);
        }
        if serve {
            self.schedule(index);
        }
        result
    }

    /// Resets a session's stream, and gives it a new one that connects at a certain time.
    #[cold]
    pub fn restart_stream(&mut self, index: usize, at: Instant) {
        self.close_socket(index, true);
        let stream = &mut self.sessions[index].stream;
        let Stream { tuple, tos, tries, wants_records, .. } = *stream;
        *stream = Stream { tries, wants_records, ..Stream::new(tuple, tos, at) };
        self.schedule(index);
    }

    /// Gives a session's descriptor back, if it has one.
    pub fn close_socket(&mut self, index: usize, resets: bool) {
        let Some(socket) = self.sessions[index].stream.socket.take() else { return };
        self.poller.remove(&socket);
        if resets {
            options::reset_on_close(&socket);
        }
    }

    /// Forgets a session.
    pub fn remove(&mut self, index: usize) {
        let session = self.sessions.remove(index);
        self.timers.cancel(session.timer, index);
        self.unattached.remove(index);
        self.iwarp.listeners.remove_half_open(session.iwarp.id);
        if let Some(stats) = &self.cx.stats {
            stats.erase(index);
        }
    }
}
