//! What an engine does by the clock: its sessions' timers, and housekeeping.

use weft_cm::Failure;
use weft_os::{Instant, lock};

use super::stack::Stack;
use super::stream::State;
use crate::error::Error;

/// Each turn's limit on timers, so that ten thousand at once do not hold up the traffic.
const BATCH: usize = 64;

impl Stack {
    /// Brings a session's timer forward to the first thing that it waits for.
    #[inline]
    pub fn arm_timer(&mut self, index: usize) {
        let streams_deadline = self.streams_deadline(index);
        let session = &mut self.sessions[index];
        let deadline = streams_deadline.min(session.iwarp.deadline(self.now));
        if deadline < session.timer {
            self.timers.bring_forward(index, session.timer, deadline);
            session.timer = deadline;
        } else if session.is_starting && deadline == Instant::NEVER && session.iwarp.is_open() {
            // Left to expire, the startup's timers would wake an idle process once for each connection.
            self.timers.cancel(session.timer, index);
            session.timer = Instant::NEVER;
            session.is_starting = false;
        }
    }

    #[inline]
    fn streams_deadline(&self, index: usize) -> Instant {
        if self.is_cut_off(index) { Instant::NEVER } else { self.sessions[index].stream.deadline(self.now) }
    }

    #[cold]
    pub fn run_timers(&mut self) {
        for _ in 0..BATCH {
            let Some(index) = self.timers.pop(self.now) else { break };
            self.expire(index);
        }

        if self.gives_up_at.is_some_and(|time| time <= self.now) {
            self.gives_up_at = Some(self.now + self.cx.settings.retry_timeout);
            self.indices().into_iter().for_each(|index| self.fail(index, Failure::TimedOut));
        }
        if self.accept_timer <= self.now {
            self.resume_accepting();
        }
        if self.standby_timer <= self.now {
            self.standby_timer = lock(&self.ports).expire_standbys(self.now);
        }
        if self.timers.is_housekeeping_due(self.now) {
            self.timers.restart_housekeeping(self.now);
            self.report_queued_requests();
            self.publish_statistics();
        }
        self.timers.find_next();
    }

    /// A session's timer may fire before anything is due, so each of its deadlines is looked at.
    fn expire(&mut self, index: usize) {
        self.sessions[index].timer = Instant::NEVER;

        if self.streams_deadline(index) <= self.now {
            match self.sessions[index].stream.state {
                State::Waiting(_) => self.dial_again(index),
                State::Connecting(_) => self.fail(index, Failure::TimedOut),
                State::Failed(failure) => self.fail(index, failure),
                State::Open => self.check_stream(index),
                State::Aborted | State::Closed => {}
            }
        }
        self.with_iwarp(index, |iwarp| iwarp.handle_timeout());
    }

    fn dial_again(&mut self, index: usize) {
        if let Err(errno) = self.dial(index) {
            tracing::warn!("cannot connect again: {}", Error::from(errno));
            self.fail(index, Failure::Unreachable);
        }
    }
}
