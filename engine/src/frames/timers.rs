//! What an engine does by the clock: its sessions' timers, and the housekeeping that brings the link's events.

use weft_link::{Link, LinkEvent};
use weft_os::Instant;
use weft_tcp::{Failure, State};

use super::session::Session;
use super::stack::{CarrierState, Stack};
use crate::events::PortEvent;

/// Each turn's limit on timers, so that ten thousand at once do not hold up the traffic.
const BATCH: usize = 64;

impl Stack {
    /// Brings a session's timer forward to the first thing that it waits for.
    #[inline]
    pub fn arm_timer(&mut self, index: usize) {
        let session = &mut self.sessions[index];
        let deadline = session.tcp.deadline(&self.tcp).min(session.iwarp.deadline(self.tcp.net.now));
        if deadline < session.timer {
            self.timers.bring_forward(index, session.timer, deadline);
            session.timer = deadline;
        }
    }

    #[cold]
    pub fn run_timers(&mut self, link: &mut dyn Link) {
        let now = self.now();
        for _ in 0..BATCH {
            let Some(index) = self.timers.pop(now) else { break };
            self.expire(index);
        }

        if self.timers.is_housekeeping_due(now) {
            self.do_housekeeping(link);
        }
        self.timers.find_next();
    }

    /// A session's timer may fire before anything is due, so each of its deadlines is looked at.
    fn expire(&mut self, index: usize) {
        let carrier_deadline = self.carrier_deadline(index);
        let session = &mut self.sessions[index];
        session.timer = Instant::NEVER;

        let is_path_in_doubt = session.tcp.handle_timeout(&mut self.tcp);
        if is_path_in_doubt && let Some(hop) = session.hop {
            self.network.neighbours.solicit(hop, &self.network.interface, &mut self.tcp.net);
            self.ask_after_silence(index);
        }
        if let Some(deadline) = carrier_deadline {
            self.await_carrier(index, deadline);
        }

        self.relay_tcp_events(index);
        self.with_iwarp(index, |iwarp| iwarp.handle_timeout());
    }

    pub fn do_housekeeping(&mut self, link: &mut dyn Link) {
        let now = self.now();
        self.timers.restart_housekeeping(now);

        while let Some(event) = link.poll_event(now) {
            self.handle_link_event(event);
        }
        self.run_port_mapper(link);
        self.report_queued_requests();
        self.publish(link);
    }

    fn handle_link_event(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Up => {
                self.handle_carrier();
                self.retry_all();
                self.cx.report_port(PortEvent::Up);
            }
            LinkEvent::Negotiating => self.network.carrier = CarrierState::Absent,
            LinkEvent::Down => {
                self.network.carrier = CarrierState::Absent;
                self.cx.report_port(PortEvent::Down);
            }
            LinkEvent::Reset => {
                self.network.neighbours.clear();
                self.port_mapper.asker.peers().clear();
                // One that is still connecting may reach the peer's successor.
                self.fail_all(Failure::Reset, |session| session.hop.is_some() && session.tcp.state() != State::SynSent);
            }
            LinkEvent::Failed(why) => {
                if self.cx.index == 0 {
                    tracing::error!("{why}");
                }
                self.fail_all(Failure::Unreachable, |_| true);
                self.cx.report_port(PortEvent::Failed);
            }
        }
    }

    /// The link has come up, so whatever has backed off is tried again at once.
    fn retry_all(&mut self) {
        for id in self.sessions.ids() {
            let session = &mut self.sessions[id.index()];
            session.tcp.retransmit_now(&self.tcp);
            if let Some(hop) = session.hop.filter(|_| !session.is_resolved) {
                self.network.neighbours.solicit(hop, &self.network.interface, &mut self.tcp.net);
            }
            self.schedule(id.index());
        }
    }

    fn fail_all(&mut self, failure: Failure, is_affected: impl Fn(&Session) -> bool) {
        for id in self.sessions.ids() {
            if is_affected(&self.sessions[id.index()]) {
                self.sessions[id.index()].tcp.fail(failure, &mut self.tcp);
                self.relay_tcp_events(id.index());
                self.schedule(id.index());
            }
        }
    }
}
