//! The state of one engine's connections. The other files of this folder are what is done with it.

use std::collections::VecDeque;

use weft_iwarp::Stall;
use weft_link::OpenError;
use weft_net::Dropped;
use weft_os::Instant;

use super::backlog::Backlogs;
use super::capture::Capture;
use super::moderation::Moderation;
use super::session::{Marks, Sessions};
use super::socket::RingSocket;
use crate::carrier::Cx;
use crate::iwarp::{self, FollowUp, Handler};
use crate::stats::Unpublished;
use crate::timer_queue::TimerQueue;

/// Everything but the link.
pub(super) struct Stack {
    pub cx: Cx,
    /// The time of the current turn.
    pub now: Instant,
    pub sessions: Sessions,
    /// What all iWARP connections share.
    pub iwarp: iwarp::Shared,
    /// The sessions that something has happened to, by index.
    pub ready: VecDeque<usize>,
    /// Those whose acknowledgement waits one turn for data to piggyback on.
    pub delayed_acks: Vec<usize>,
    /// Those whose acknowledgement waits for their program's answer, with the time until which it does.
    pub acks_awaiting_answers: VecDeque<(Instant, usize)>,
    /// Those that have changed since `weft stat` last saw them.
    pub unpublished: Unpublished,
    pub backlogs: Backlogs,
    pub moderation: Moderation,
    pub timers: TimerQueue,
    /// So much received data waits for receives that every connection is offered only a small window.
    pub offers_small_windows: bool,
    /// While the port is down: when its connections time out.
    pub gives_up_at: Option<Instant>,
    pub counters: Counters,
    pub capture: Option<Box<Capture>>,
}

/// Totals for `weft stat`.
#[derive(Default)]
pub(super) struct Counters {
    pub records_in: u64,
    pub records_out: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub drops: [u64; Dropped::NAMES.len()],
}

impl Counters {
    #[cold]
    pub fn count_drop(&mut self, why: Dropped) {
        self.drops[why as usize] += 1;
    }
}

impl Stack {
    pub fn new(cx: Cx) -> Result<Self, OpenError> {
        Ok(Self {
            now: Instant(0),
            sessions: Sessions::default(),
            iwarp: iwarp::Shared::new(&cx.settings),
            ready: VecDeque::new(),
            delayed_acks: Vec::new(),
            acks_awaiting_answers: VecDeque::new(),
            unpublished: Unpublished::default(),
            backlogs: Backlogs::default(),
            moderation: Moderation::default(),
            timers: TimerQueue::default(),
            offers_small_windows: false,
            gives_up_at: None,
            counters: Counters::default(),
            capture: cx.settings.capture.as_deref().map(Capture::open).transpose()?.map(Box::new),
            cx,
        })
    }

    /// Puts a session on the list that the next `transmit` serves.
    #[inline]
    pub fn schedule(&mut self, index: usize) {
        let Some(session) = self.sessions.get_mut(index) else { return };
        session.marks -= Marks::STEADY;
        if session.mark(Marks::READY) {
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

    /// Notes that `weft stat` is to see a session again. Timing one record each time gives it a fresh round trip.
    #[inline(always)]
    pub fn note_change(&mut self, index: usize) {
        let session = &mut self.sessions[index];
        if session.mark(Marks::UNPUBLISHED) {
            session.stream.start_timing(self.now);
            self.unpublished.push(index);
        }
    }

    /// Lets `act` work on a session's iWARP connection, which cannot send FPDUs meanwhile.
    #[inline(always)]
    pub fn with_iwarp<R>(&mut self, index: usize, act: impl FnOnce(&mut Handler<RingSocket>) -> R) -> R {
        self.with_room(index, Err(Stall::Buffers), act)
    }

    /// Lets `act` work on a session's iWARP connection, which may fill `room`. Then does what that asks for.
    #[inline(always)]
    pub fn with_room<R>(
        &mut self,
        index: usize,
        room: Result<&mut [u8], Stall>,
        act: impl FnOnce(&mut Handler<RingSocket>) -> R,
    ) -> R {
        let session = &mut self.sessions[index];
        let socket = RingSocket { stream: &mut session.stream, room, now: self.now };

        let mut handler = Handler::new(&mut session.iwarp, socket, &mut self.iwarp, &self.cx);
        let result = act(&mut handler);
        let follow_up = handler.finish();
        if follow_up != FollowUp::default() {
            self.follow_up(index, follow_up);
        }
        result
    }

    #[inline(never)]
    fn follow_up(&mut self, index: usize, FollowUp { serve, reconnect, check_memory, .. }: FollowUp) {
        if reconnect {
            self.reconnect(index);
        }
        if check_memory {
            self.check_held_data();
        }
        // Serving also tells senders of a new window.
        if serve || check_memory {
            self.schedule(index);
        }
    }

    /// Shrinks or restores the windows, after the amount of held data has changed.
    fn check_held_data(&mut self) {
        let were_small = self.offers_small_windows;
        self.offers_small_windows = self.iwarp.held.wants_small_windows(were_small);
        if self.offers_small_windows && !were_small {
            tracing::warn!("many Sends wait for receives, so all connections are slowed until those are posted");
        }
    }

    /// Forgets a session.
    pub fn remove(&mut self, index: usize) {
        let session = self.sessions.remove(index);
        self.timers.cancel(session.timer, index);
        self.iwarp.listeners.remove_half_open(session.iwarp.id);
        if let Some(stats) = &self.cx.stats {
            stats.erase(index);
        }
    }
}
