//! Connecting without rdma_cm: two queue pairs know only each other's address and number.
//!
//! A number tells the port on which its process listens. Of the two queue pairs, the one with the lower address and
//! number sends a *connect request*: an MPA request that names both. One that comes too early is *held* until its queue
//! pair is ready. Retries are limited for all queue pairs together, so the next may be long in coming. The higher queue
//! pair therefore *announces* itself when it has work, with a request on which the lower one connects at once.
//!
//! A process has one [`Connector`], which is told of each [`Input`] and answers with [`Action`]s.

mod header;
mod interface;
mod processes;
mod qp;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::BTreeMap;

use foldhash::HashSet;
pub use header::{Header, Opcode};
pub use interface::{Action, Carried, Config, Input, Peer, Purpose, Request, Target, WaitingWork};
use processes::Finding;
use qp::{Context, QpConnector, Trigger};
use weft_os::Instant;
use weft_verbs::Qpn;

use crate::Event;

/// Connects a process's queue pairs to the peers whose numbers they were given. `C` names a TCP connection.
pub struct Connector<C> {
    qps: BTreeMap<Qpn, QpConnector<C>>,
    /// Every number that a destroyed queue pair has had. Some may be in use again.
    destroyed: HashSet<Qpn>,
    cx: Context<C>,
}

impl<C: Copy + Eq> Connector<C> {
    /// A connector that knows of no queue pair.
    pub fn new(config: Config) -> Self {
        Self { qps: BTreeMap::new(), destroyed: HashSet::default(), cx: Context::new(config) }
    }

    /// Takes one input. The actions must be carried out in order, and before any input but their own results.
    #[must_use]
    pub fn handle(&mut self, input: Input<C>, now: Instant) -> Vec<Action<C>> {
        self.cx.now = now;
        let cx = &mut self.cx;

        match input {
            Input::Ready(qpn, target) => {
                self.qps.entry(qpn).or_insert_with(|| QpConnector::start(qpn, target, cx));
            }
            Input::WorkWaits(qpn, work) => {
                if let Some(qp) = self.qps.get_mut(&qpn) {
                    qp.set_work(work, cx);
                }
            }
            Input::Stopped(qpn) => self.stop(qpn),
            Input::Destroyed(qpn) => self.handle_destroyed(qpn),
            Input::Request(request) => self.handle_request(request),
            Input::Opened(qpn, connection) => self.trigger(qpn, Trigger::Opened(connection)),
            Input::Connection { qpn, connection, event, carried } => self.handle_event(qpn, connection, event, carried),
            Input::ProbeOpened(listener, connection) => {
                cx.processes.handle_opened(listener, connection, now, &mut cx.actions)
            }
            Input::Probed(listener, connection, event) => {
                cx.processes.handle_result(listener, connection, &event, now);
            }
            Input::Timeout => self.handle_timeout(now),
        }

        while let Some((qpn, finding)) = self.cx.processes.poll_finding() {
            self.handle_finding(qpn, finding);
        }
        std::mem::take(&mut self.cx.actions)
    }

    /// When [`Input::Timeout`] is next due.
    pub fn deadline(&self) -> Instant {
        let cx = &self.cx;
        let next_connect = cx.announcements.next().min(cx.reconnects.next()).min(cx.last_tries.next());
        next_connect.min(cx.deadlines.next()).min(cx.processes.deadline())
    }

    fn trigger(&mut self, qpn: Qpn, trigger: Trigger<C>) {
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.handle(trigger, &mut self.cx);
        }
    }

    fn stop(&mut self, qpn: Qpn) {
        if let Some(qp) = self.qps.remove(&qpn) {
            qp.cancel(&mut self.cx);
        }
    }

    fn fail(&mut self, qpn: Qpn) {
        if let Some(qp) = self.qps.get(&qpn) {
            self.cx.actions.push(Action::Fail(qpn, qp.target.peer));
            self.stop(qpn);
        }
    }

    fn handle_destroyed(&mut self, qpn: Qpn) {
        self.stop(qpn);
        self.destroyed.insert(qpn);

        if let Some(request) = self.cx.held_requests.remove(&qpn) {
            self.reject_as_destroyed(request);
        }
    }

    fn reject_as_destroyed(&mut self, request: Request<C>) {
        let Header { from: sender, to: destroyed, .. } = request.header;
        let header = Header { opcode: Opcode::Destroyed, from: destroyed, to: sender, min_rnr_timer: 0 };
        self.cx.actions.push(Action::Reject(request.connection, Some(header)));
    }

    fn handle_request(&mut self, request: Request<C>) {
        let qpn = request.header.to;
        match request.header.opcode {
            Opcode::Connect if request.qp_exists => {
                if let Some(earlier) = self.cx.held_requests.insert(qpn, request) {
                    self.cx.actions.push(Action::Reject(earlier.connection, None));
                }
                self.trigger(qpn, Trigger::ConnectRequested);
            }
            Opcode::Announce if request.qp_exists => {
                self.cx.actions.push(Action::Reject(request.connection, None));
                if self.qps.get(&qpn).is_some_and(|qp| qp.is_peer(&request)) {
                    self.trigger(qpn, Trigger::Announced);
                }
            }
            Opcode::Connect | Opcode::Announce if self.destroyed.contains(&qpn) => self.reject_as_destroyed(request),
            _ => self.cx.actions.push(Action::Reject(request.connection, None)),
        }
    }

    fn handle_event(&mut self, qpn: Qpn, connection: C, event: Event, carried: Carried) {
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        if qp.connection() != Some(connection) {
            return;
        }

        let trigger = match event {
            Event::Established(_) => Trigger::Established,
            Event::Rejected(params) => match Header::parse(&params.private_data) {
                Some(Header { opcode: Opcode::Destroyed, from, .. }) if from == qp.target.peer.qpn => {
                    Trigger::PeerDestroyed
                }
                _ => Trigger::Rejected,
            },
            Event::Failed(_) => Trigger::Failed,
            Event::Disconnected(_) => Trigger::Disconnected(carried),
            Event::Request(_) => return,
        };
        qp.handle(trigger, &mut self.cx);
    }

    fn handle_finding(&mut self, qpn: Qpn, finding: Finding) {
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        match finding {
            Finding::Listening => qp.handle(Trigger::ProcessListens, &mut self.cx),
            Finding::Gone => qp.handle(Trigger::ProcessGone, &mut self.cx),
            Finding::Resumed => qp.restart_wait(&mut self.cx),
            Finding::NotStopped => self.fail(qpn),
        }
    }

    fn handle_timeout(&mut self, now: Instant) {
        while let Some(qpn) = self.cx.deadlines.pop(now) {
            self.handle_deadline(qpn);
        }
        while let Some(qpn) = self.cx.last_tries.pop(now) {
            self.handle_last_try(qpn);
        }
        while let Some(qpn) = self.cx.announcements.pop(now) {
            self.trigger(qpn, Trigger::PauseOver);
        }
        while let Some(qpn) = self.cx.reconnects.pop(now) {
            self.trigger(qpn, Trigger::PauseOver);
        }
        self.cx.processes.handle_timeout(now, &mut self.cx.actions);
    }

    fn handle_last_try(&mut self, qpn: Qpn) {
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        qp.handle(Trigger::LastTry, &mut self.cx);

        // A probe that began only at the deadline would take a peer that resumes just after it for a running one.
        if self.cx.config.finds_stopped_peers {
            self.cx.processes.check_soon(qp.target.listener(), self.cx.now);
        }
    }

    /// Fails a queue pair whose work has waited too long, unless its peer may be only stopped.
    fn handle_deadline(&mut self, qpn: Qpn) {
        let Some(qp) = self.qps.get(&qpn) else { return };
        let cx = &mut self.cx;

        if qp.expects_peer() && cx.config.finds_stopped_peers {
            cx.processes.ask_if_stopped(qpn, qp.target.listener(), cx.now, &mut cx.actions);
        } else {
            self.fail(qpn);
        }
    }
}
