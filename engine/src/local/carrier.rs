//! What the device calls.

use std::io;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use weft_cm::{Endpoint, Listeners, Policy};
use weft_link::{OpenError, Sleep};
use weft_local::{Attention, LocalLink, Received};
use weft_os::Instant;

use super::stack::Stack;
use crate::carrier::{Activity, Carrier, ConnectArgs, Cx, IwarpCarrier, Listener, Op};
use crate::error::{Error, Result};
use crate::events::{ConnectionId, PortEvent};
use crate::qp::Qp;
use crate::stats::Totals;

/// A program that only posts takes a whole turn each time that it has sent this much.
const BYTES_BETWEEN_TURNS: u64 = 256 << 10;

/// How often an engine that sleeps looks whether a full ring has room again. An acknowledgement usually wakes it first.
const FULL_RING_CHECK: Duration = Duration::from_millis(50);

/// One engine's link, and the connections on it. They are apart because the stack reads the link's records in place.
pub(super) struct Local {
    link: LocalLink,
    stack: Stack,
    /// How far the latest turn came with reading, and how many bytes had been sent by then.
    received: Received,
    sent_at_last_turn: u64,
}

impl Local {
    pub fn new(link: LocalLink, cx: Cx) -> std::result::Result<Self, OpenError> {
        let stack = Stack::new(cx)?;
        stack.offer_window(&link);
        Ok(Self { link, stack, received: Received::Nothing, sent_at_last_turn: 0 })
    }

    /// Resets the connections to peers that have gone, after their last records.
    #[cold]
    fn remove_ended_channels(&mut self) {
        while let Some(channel) = self.link.remove_ended(|channel, record| self.stack.receive(channel, record)) {
            self.stack.end_channel(channel);
        }
    }
}

impl Carrier for Local {
    fn cx(&mut self) -> &mut Cx {
        &mut self.stack.cx
    }

    fn iwarp(&mut self) -> Option<&mut dyn IwarpCarrier> {
        Some(self)
    }

    fn turn(&mut self, now: Instant) -> Activity {
        self.set_time(now);
        let Self { link, stack, .. } = self;
        if stack.gives_up_at.is_some() {
            stack.turn_in_outage(link);
            return Activity::Idle;
        }

        let records_before = stack.counters.records_out;
        let bytes_before = stack.counters.bytes_out;
        self.sent_at_last_turn = bytes_before;

        stack.send_delayed_acks(link);
        self.received = link.receive(|channel, record| stack.receive(channel, record));
        if stack.timers.is_due(now) {
            stack.run_timers(link);
        }
        if link.has_ended() {
            self.remove_ended_channels();
        }
        if self.stack.has_output() {
            self.stack.transmit(&mut self.link);
        }

        let counters = &self.stack.counters;
        if self.received != Received::Nothing || counters.bytes_out != bytes_before {
            Activity::Traffic
        } else if counters.records_out != records_before {
            Activity::Maintenance
        } else {
            Activity::Idle
        }
    }

    fn doorbell(&mut self, index: usize, now: Instant) -> bool {
        self.set_time(now);
        let is_turn_due = self.stack.counters.bytes_out - self.sent_at_last_turn >= BYTES_BETWEEN_TURNS;
        if !is_turn_due && self.stack.cx.doorbell.is_empty() && self.stack.send_at_once(index, &mut self.link) {
            return false;
        }

        self.stack.note_work(index);
        if is_turn_due {
            self.turn(now);
        } else {
            self.flush();
        }
        is_turn_due
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.link.event_fd())
    }

    fn arm(&mut self) -> Sleep {
        if self.stack.gives_up_at.is_some() {
            return if self.link.has_ended() || !self.stack.ready.is_empty() { Sleep::Not } else { Sleep::UntilEvent };
        }

        self.link.set_attention(Attention::Asleep);
        if self.link.has_input() || self.stack.can_transmit(&mut self.link) { Sleep::Not } else { Sleep::UntilEvent }
    }

    fn handle_event_fd(&mut self, now: Instant) {
        self.set_time(now);
        self.link.handle_event_fd();
    }

    fn deadline(&self) -> Instant {
        let stack = &self.stack;
        if !stack.cx.doorbell.is_empty() {
            return stack.now;
        }
        if let Some(gives_up_at) = stack.gives_up_at {
            return stack.deadline_in_outage(gives_up_at);
        }

        let has_housekeeping = stack.iwarp.listeners.has_waiting() || !stack.unpublished.is_empty();
        let deadline = stack.timers.deadline(has_housekeeping).min(stack.ack_deadline());
        if stack.backlogs.is_empty() { deadline } else { deadline.min(stack.now + FULL_RING_CHECK) }
    }

    fn prepare_for_sleep(&mut self, is_behind: bool) -> bool {
        if self.stack.gives_up_at.is_some() {
            return true;
        }

        self.stack.moderation.is_behind = is_behind;
        self.stack.wake_if_due(&mut self.link);

        // A full ring has room again once any acknowledgement has come, so each of those must wake the progress thread.
        let attention = if self.stack.backlogs.is_empty() { Attention::Dozing } else { Attention::Asleep };
        if !self.link.set_attention(attention) {
            self.turn(self.stack.now);
        }

        self.stack.send_delayed_acks(&mut self.link);
        let has_own_records = !self.link.set_attention(attention);
        !has_own_records && self.received != Received::Part && !self.stack.can_transmit(&mut self.link)
    }

    fn has_delayed_ack(&self) -> bool {
        !self.stack.delayed_acks.is_empty()
    }

    #[inline]
    fn set_time(&mut self, now: Instant) {
        self.stack.now = self.stack.now.max(now);
    }

    #[inline]
    fn flush(&mut self) {
        match self.stack.gives_up_at {
            None => self.stack.transmit(&mut self.link),
            Some(_) => self.stack.turn_in_outage(&mut self.link),
        }
    }

    fn claim_port(&mut self, port: u16) -> io::Result<()> {
        self.link.claim_port(port)
    }

    fn release_port(&mut self, port: u16) {
        self.link.release_port(port);
    }

    fn close_all(&mut self) {
        self.stack.iwarp.listeners = Default::default();
        for index in self.stack.sessions.select(|_| true) {
            self.stack.with_iwarp(index, |iwarp| iwarp.release());
        }
    }

    /// The peers learn of it when the link closes.
    fn reset_all(&mut self) {
        let stack = &mut self.stack;
        stack.iwarp.listeners = Default::default();
        for index in stack.sessions.select(|_| true) {
            // The session may be what the panic has left half changed.
            let _ = catch_unwind(AssertUnwindSafe(|| stack.fail(index)));
            stack.sessions[index].iwarp.abandon();
        }
    }

    fn set_port_down(&mut self, is_down: bool) {
        self.stack.set_port_down(is_down);
        self.stack.cx.report_port(if is_down { PortEvent::Down } else { PortEvent::Up });
    }

    fn is_closing_any(&self) -> bool {
        self.stack.sessions.iter().any(|session| session.iwarp.endpoint.is_closing())
    }

    fn totals(&mut self) -> Totals {
        self.stack.totals()
    }
}

impl IwarpCarrier for Local {
    fn listeners(&mut self) -> &mut Listeners<Listener, ConnectionId> {
        &mut self.stack.iwarp.listeners
    }

    fn connect(&mut self, args: ConnectArgs, endpoint: Endpoint, qp: Arc<Qp>) -> Result<ConnectionId> {
        self.stack.connect(args, endpoint, Some(qp))
    }

    fn probe(&mut self, args: ConnectArgs, policy: Policy) -> Result<ConnectionId> {
        self.stack.connect(args, Endpoint::probe(policy), None)
    }

    fn control(&mut self, id: ConnectionId, op: Op) -> Result<()> {
        let index = self.stack.sessions.find(id).ok_or(Error(libc::ECONNRESET))?;
        self.stack.with_iwarp(index, |iwarp| iwarp.control(op))?;
        self.stack.report_queued_requests();
        Ok(())
    }
}

impl Drop for Local {
    /// Gives the queue pairs their queues back.
    fn drop(&mut self) {
        for index in self.stack.sessions.select(|_| true) {
            self.stack.sessions[index].iwarp.abandon();
        }
    }
}
