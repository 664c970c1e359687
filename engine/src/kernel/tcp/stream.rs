//! One TCP connection of the kernel's, and how far each direction has come.

use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use weft_cm::Failure;
use weft_net::Tuple;
use weft_os::{Instant, PrivateFd};
use weft_wire::mpa;

use super::options;
use super::outbox::{LARGEST_SHARE, SEGMENT_SIZE};
use super::record::{Collector, Header};

/// The peer's window until its first record has come. No setting is less.
const FIRST_WINDOW: u32 = 64 << 10;

/// No event tells that TCP has had an acknowledgement, so the kernel is asked. The pauses grow while none comes.
const FIRST_ACK_CHECK: Duration = Duration::from_micros(10);
const LAST_ACK_CHECK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// It has no socket, and connects at this time.
    Waiting(Instant),
    /// TCP's handshake may take until this time.
    Connecting(Instant),
    /// The connect has failed, and the endpoint has yet to hear of it.
    Failed(Failure),
    Open,
    /// It is to be reset.
    Aborted,
    Closed,
}

/// What the next bytes from the peer are.
pub(super) enum Input {
    /// The header of MPA's startup frame, which says whether records follow.
    Startup(Collector<{ mpa::HEADER_SIZE }>),
    /// A record's header.
    Header(Collector<{ Header::SIZE }>),
    /// So many more bytes of the startup frame, or of a record.
    Body(usize),
    /// FPDUs, to the end of the stream.
    Plain,
}

pub(super) struct Stream {
    pub socket: Option<Arc<PrivateFd>>,
    pub tuple: Tuple,
    pub tos: u8,
    pub state: State,
    /// How often it has tried to connect. That is 0 for one that was accepted.
    pub tries: u8,
    /// This end offers or accepts records.
    pub wants_records: bool,
    /// Both ends have agreed to records.
    pub is_weft: bool,
    /// What the poller watches it for.
    pub interest: EventFlags,

    /// The position behind the last byte that iWARP has given it.
    pub sent: u64,
    pub delivered: u64,
    pub is_paused: bool,
    /// How much it may have undelivered.
    pub window: u32,
    /// How much it sends at a time. That shrinks when the kernel takes less, so that little is left in `unsent`.
    pub share: usize,
    /// What the kernel has had no room for. Nothing more is framed until it has gone.
    pub unsent: Vec<u8>,
    /// A Terminate that has yet to join the outbox.
    pub last_bytes: Vec<u8>,
    /// When to ask the kernel what a peer that is not weft has acknowledged, and the pause before that.
    pub ack_check: (Instant, Duration),
    /// Its FIN is to follow what it has to send.
    pub is_closing: bool,
    pub has_sent_fin: bool,
    /// Why a write has failed. That is reported once all that the peer had sent is read.
    pub write_failure: Option<Failure>,

    pub input: Input,
    pub received: u64,
    /// The first position that was not delivered, if it is not `received`.
    pub held: Option<u64>,
    /// How much waits for a receive.
    pub held_bytes: usize,
    /// Nothing more will be delivered.
    pub is_finished: bool,
    /// The peer has yet to hear of what was delivered.
    pub owes_ack: bool,
    /// That should not wait for data to piggyback on.
    pub is_ack_urgent: bool,
    pub is_closed_by_peer: bool,
    pub last_heard: Instant,
}

impl Stream {
    /// One that has yet to get its socket.
    pub fn new(tuple: Tuple, tos: u8, now: Instant) -> Self {
        Self {
            socket: None,
            tuple,
            tos,
            state: State::Waiting(now),
            tries: 0,
            wants_records: false,
            is_weft: false,
            interest: EventFlags::empty(),
            sent: 0,
            delivered: 0,
            is_paused: false,
            window: FIRST_WINDOW,
            share: 4 * SEGMENT_SIZE,
            unsent: Vec::new(),
            last_bytes: Vec::new(),
            ack_check: (Instant::NEVER, FIRST_ACK_CHECK),
            is_closing: false,
            has_sent_fin: false,
            write_failure: None,
            input: Input::Startup(Collector::EMPTY),
            received: 0,
            held: None,
            held_bytes: 0,
            is_finished: false,
            owes_ack: false,
            is_ack_urgent: false,
            is_closed_by_peer: false,
            last_heard: now,
        }
    }

    /// Whether it was accepted.
    pub fn is_passive(&self) -> bool {
        self.tries == 0
    }

    /// The startup frame that this end sends, and the one that it receives.
    pub fn startup_kinds(&self) -> (mpa::Kind, mpa::Kind) {
        if self.is_passive() { (mpa::Kind::Reply, mpa::Kind::Request) } else { (mpa::Kind::Request, mpa::Kind::Reply) }
    }

    /// Notes how much of the startup frame or of a record has yet to come.
    pub fn expect_body(&mut self, remaining: usize) {
        self.input = match remaining {
            0 if self.is_weft => Input::Header(Collector::EMPTY),
            0 => Input::Plain,
            _ => Input::Body(remaining),
        };
    }

    /// The header of its next record, which acknowledges all that has been delivered.
    pub fn header(&self, len: usize, window: u32) -> Header {
        let is_paused = self.held.is_some() && !self.is_finished;
        Header { len: len as u32, is_paused, window, delivered: self.held.unwrap_or(self.received) }
    }

    /// Takes the acknowledgement in a record's header. One that cannot be true is ignored.
    pub fn take_ack(&mut self, header: Header) {
        if (self.delivered..=self.sent).contains(&header.delivered) {
            self.delivered = header.delivered;
            self.is_paused = header.is_paused;
            self.window = header.window.max(1);
        }
    }

    /// With a peer that is not weft, takes what its TCP has acknowledged for delivered. Returns whether that has grown.
    pub fn take_tcp_ack(&mut self, now: Instant) -> bool {
        let before = self.delivered;
        if self.is_weft || before == self.sent {
            self.ack_check.0 = Instant::NEVER;
            return false;
        }

        if let Some(unacknowledged) = self.socket.as_deref().and_then(options::unacknowledged) {
            let written = self.sent - (self.unsent.len() + self.last_bytes.len()) as u64;
            let acknowledged = (written + u64::from(self.has_sent_fin)).saturating_sub(unacknowledged);
            self.delivered = acknowledged.min(written).max(before);
        }

        let (_, pause) = self.ack_check;
        let pause = if self.delivered > before { FIRST_ACK_CHECK } else { LAST_ACK_CHECK.min(pause + pause / 4) };
        self.ack_check = (if self.delivered < self.sent { now + pause } else { Instant::NEVER }, pause);
        self.delivered > before
    }

    /// Has [`Self::take_tcp_ack`] called soon, if the peer is not weft and that is not planned already.
    pub fn await_tcp_ack(&mut self, now: Instant) {
        if !self.is_weft && self.ack_check.0 == Instant::NEVER {
            self.ack_check = (now + FIRST_ACK_CHECK, FIRST_ACK_CHECK);
        }
    }

    /// Whether the kernel would take more.
    pub fn is_writable(&self) -> bool {
        self.unsent.is_empty() && !self.has_sent_fin && self.write_failure.is_none()
    }

    /// Whether the peer's window lets more be sent. A peer that has paused is sent only responses, which it never holds.
    pub fn is_window_open(&self, snd_window: u32) -> bool {
        !self.is_weft || self.is_paused || self.sent - self.delivered < self.window.min(snd_window).into()
    }

    /// Hands bytes to the kernel, and keeps those that it has no room for.
    pub fn write(&mut self, bytes: &[u8]) {
        let len = self.try_write(bytes);
        if len < bytes.len() {
            self.unsent = bytes[len..].into();
            self.share = SEGMENT_SIZE;
        } else if len >= self.share {
            self.share = LARGEST_SHARE.min(2 * self.share);
        }
    }

    /// Offers the kernel those bytes again.
    pub fn write_unsent(&mut self) {
        let mut unsent = std::mem::take(&mut self.unsent);
        let len = self.try_write(&unsent);
        if len < unsent.len() {
            unsent.drain(..len);
            self.unsent = unsent;
        }
    }

    fn try_write(&mut self, bytes: &[u8]) -> usize {
        let Some(socket) = self.socket.as_ref().filter(|_| self.write_failure.is_none()) else { return 0 };
        match net::send(socket, bytes, SendFlags::NOSIGNAL) {
            Ok(len) => len,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            Err(errno) => {
                self.write_failure = Some(failure_of(errno));
                0
            }
        }
    }

    /// When it next needs attention if nothing comes.
    pub fn deadline(&self, now: Instant) -> Instant {
        match self.state {
            State::Waiting(until) | State::Connecting(until) => until,
            State::Failed(_) => now,
            State::Open if self.write_failure.is_some() => now,
            State::Open | State::Aborted | State::Closed => self.ack_check.0,
        }
    }

    /// Its state as TCP would name it, for `weft stat`.
    pub fn tcp_state(&self) -> weft_tcp::State {
        use weft_tcp::State::*;
        match (self.state, self.has_sent_fin, self.is_closed_by_peer) {
            (State::Waiting(_) | State::Connecting(_), ..) => SynSent,
            (State::Failed(_) | State::Aborted | State::Closed, ..) => Closed,
            (State::Open, false, false) => Established,
            (State::Open, true, false) => FinWait2,
            (State::Open, false, true) => CloseWait,
            (State::Open, true, true) => LastAck,
        }
    }
}

/// What a socket's error means for its connection.
pub(super) fn failure_of(errno: Errno) -> Failure {
    match errno {
        Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE => Failure::Reset,
        Errno::TIMEDOUT => Failure::TimedOut,
        _ => Failure::Unreachable,
    }
}
