//! Finding out whether a peer's process is there, once for all the queue pairs that wait for it.
//!
//! A *probe* is a TCP connection to the process's listener, which is reset as soon as it is answered. A refused probe
//! alone shows nothing, since a process may not listen yet. It shows that a process has gone if that had
//! answered before.

use std::collections::{BTreeSet, VecDeque};
use std::mem::take;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use foldhash::HashMap;
use weft_os::Instant;
use weft_verbs::Qpn;

use super::timers::{Backoff, SHORTEST_PAUSE, Timers};
use super::{Action, Target};
use crate::{Event, Failure};

/// With so many requests sent to a process since it last answered, the next waits for a probe.
const MAX_UNANSWERED: usize = 64;
/// For all processes together. That reaches each of the 1,023 that an address can have within four seconds.
const PROBES_PER_SECOND: u32 = 256;
/// Most queue pairs connect within this time, and so never cost a probe or an announcement.
pub const USUAL_SETUP: Duration = Duration::from_millis(10);
/// A process that takes so long to answer a probe was stopped, if the link can tell.
const STOPPED: Duration = Duration::from_secs(1);

/// What a queue pair learns of its peer's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    /// It listens, so a queue pair that waited for it may connect.
    Listening,
    /// It has listened while the queue pair waited, and no longer does.
    Gone,
    /// It has been stopped until now.
    Resumed,
    /// It is not stopped. Only those hear this that asked with [`Processes::ask_if_stopped`].
    NotStopped,
}

struct Probe<C> {
    /// `None` until the engine has named it.
    connection: Option<C>,
    began: Instant,
    /// The process has been heard from since it began, so a refusal may date from before it listened.
    is_outdated: bool,
}

/// A process in which some of our queue pairs look for their peers.
struct Process<C> {
    /// Our own address towards it.
    source: IpAddr,
    /// How many more requests may be sent to it before it has answered.
    credit: usize,
    probe: Option<Probe<C>>,
    /// The queue pairs that it has not answered since they began to look.
    unconfirmed: BTreeSet<Qpn>,
    /// All the others.
    confirmed: BTreeSet<Qpn>,
    /// Those of either kind that will connect once it answers.
    waiting: BTreeSet<Qpn>,
    /// Those of either kind whose work fails, unless it is only stopped.
    overdue: BTreeSet<Qpn>,
}

/// The peers' processes, by the address of their listener.
pub struct Processes<C> {
    /// As in [`super::Config`].
    finds_stopped_peers: bool,
    by_listener: HashMap<SocketAddr, Process<C>>,
    /// Single probes, outside the limit on retries.
    checks: Timers<SocketAddr>,
    retries: Backoff<SocketAddr>,
    findings: VecDeque<(Qpn, Finding)>,
}

impl<C: Copy + Eq> Processes<C> {
    pub fn new(finds_stopped_peers: bool) -> Self {
        Self {
            finds_stopped_peers,
            by_listener: HashMap::default(),
            checks: Timers::new(),
            retries: Backoff::new(PROBES_PER_SECOND),
            findings: VecDeque::new(),
        }
    }

    /// A queue pair begins to look for its peer.
    pub fn join(&mut self, qpn: Qpn, target: Target) {
        let process = self.by_listener.entry(target.listener()).or_insert_with(|| Process {
            source: target.peer.source,
            credit: MAX_UNANSWERED,
            probe: None,
            unconfirmed: BTreeSet::new(),
            confirmed: BTreeSet::new(),
            waiting: BTreeSet::new(),
            overdue: BTreeSet::new(),
        });
        process.unconfirmed.insert(qpn);
    }

    /// A queue pair no longer looks for its peer. The process is forgotten with the last.
    pub fn leave(&mut self, qpn: Qpn, listener: SocketAddr, actions: &mut Vec<Action<C>>) {
        let Some(process) = self.by_listener.get_mut(&listener) else { return };
        for set in [&mut process.unconfirmed, &mut process.confirmed, &mut process.waiting, &mut process.overdue] {
            set.remove(&qpn);
        }
        if !process.unconfirmed.is_empty() || !process.confirmed.is_empty() {
            return;
        }

        if let Some(Probe { connection: Some(connection), .. }) = process.probe {
            actions.push(Action::Abort(connection));
        }
        self.by_listener.remove(&listener);
        self.checks.cancel(listener);
        self.retries.reset(listener);
    }

    /// Whether a queue pair may connect now. If not, it gets [`Finding::Listening`] when it may.
    pub fn admit(&mut self, qpn: Qpn, listener: SocketAddr, now: Instant, actions: &mut Vec<Action<C>>) -> bool {
        let Some(process) = self.by_listener.get_mut(&listener) else { return true };
        if process.credit > 0 {
            process.credit -= 1;
            return true;
        }

        process.waiting.insert(qpn);
        self.probe(listener, now, actions);
        false
    }

    /// A queue pair that was not admitted no longer wants to connect.
    pub fn withdraw(&mut self, qpn: Qpn, listener: SocketAddr) {
        let Some(process) = self.by_listener.get_mut(&listener) else { return };
        process.waiting.remove(&qpn);
        if process.waiting.is_empty() {
            self.retries.cancel(listener);
        }
    }

    /// The process has just answered a probe or a request.
    pub fn note_answer(&mut self, listener: SocketAddr) {
        let Some(process) = self.by_listener.get_mut(&listener) else { return };
        process.credit = MAX_UNANSWERED;
        process.confirmed.extend(take(&mut process.unconfirmed));
        if let Some(probe) = &mut process.probe {
            probe.is_outdated = true;
        }

        self.retries.reset(listener);
        for qpn in take(&mut process.waiting) {
            self.findings.push_back((qpn, Finding::Listening));
        }
    }

    /// A request has ended with no answer, so the next waits for a probe.
    pub fn note_failure(&mut self, listener: SocketAddr) {
        if let Some(process) = self.by_listener.get_mut(&listener) {
            process.credit = 0;
        }
    }

    /// One queue pair has had a connect request from the process, or a connection with it, at some time.
    pub fn confirm(&mut self, qpn: Qpn, listener: SocketAddr) {
        let Some(process) = self.by_listener.get_mut(&listener) else { return };
        process.unconfirmed.remove(&qpn);
        process.confirmed.insert(qpn);
        if let Some(probe) = &mut process.probe {
            probe.is_outdated = true;
        }
    }

    /// Plans one probe, for the case that the process's queue pairs have not all connected in the usual time. It shows
    /// what neither a held request nor the lack of one does: whether the process is there, and whether it is stopped.
    pub fn check_soon(&mut self, listener: SocketAddr, now: Instant) {
        if !self.checks.is_set(listener) {
            self.checks.set(listener, now + USUAL_SETUP);
        }
    }

    /// The queue pair gets [`Finding::Resumed`] or [`Finding::NotStopped`], once a probe has ended.
    pub fn ask_if_stopped(&mut self, qpn: Qpn, listener: SocketAddr, now: Instant, actions: &mut Vec<Action<C>>) {
        if let Some(process) = self.by_listener.get_mut(&listener) {
            process.overdue.insert(qpn);
            self.probe(listener, now, actions);
        }
    }

    /// The engine has begun a probe, or could not.
    pub fn handle_opened(
        &mut self,
        listener: SocketAddr,
        connection: Option<C>,
        now: Instant,
        actions: &mut Vec<Action<C>>,
    ) {
        let probe = self.by_listener.get_mut(&listener).and_then(|process| process.probe.as_mut());
        match (probe, connection) {
            (Some(probe), Some(_)) => probe.connection = connection,
            (Some(_), None) => self.conclude(listener, &Event::Failed(Failure::Unreachable), now),
            // The last queue pair that wanted it has left meanwhile.
            (None, Some(connection)) => actions.push(Action::Abort(connection)),
            (None, None) => {}
        }
    }

    /// A probe has ended.
    pub fn handle_result(&mut self, listener: SocketAddr, connection: C, event: &Event, now: Instant) {
        let Some(Process { probe: Some(probe), .. }) = self.by_listener.get(&listener) else { return };
        if probe.connection == Some(connection) {
            self.conclude(listener, event, now);
        }
    }

    /// Starts the probes that are due.
    pub fn handle_timeout(&mut self, now: Instant, actions: &mut Vec<Action<C>>) {
        while let Some(listener) = self.checks.pop(now) {
            self.probe(listener, now, actions);
        }
        while let Some(listener) = self.retries.pop(now) {
            self.probe(listener, now, actions);
        }
    }

    /// When [`Self::handle_timeout`] next has something to do.
    pub fn deadline(&self) -> Instant {
        self.checks.next().min(self.retries.next())
    }

    /// The next thing to tell a queue pair.
    pub fn poll_finding(&mut self) -> Option<(Qpn, Finding)> {
        self.findings.pop_front()
    }

    /// Starts a probe, unless one is under way.
    fn probe(&mut self, listener: SocketAddr, now: Instant, actions: &mut Vec<Action<C>>) {
        let Some(process) = self.by_listener.get_mut(&listener) else { return };
        if process.probe.is_none() {
            process.probe = Some(Probe { connection: None, began: now, is_outdated: false });
            actions.push(Action::Probe { source: process.source, listener });
        }
    }

    fn conclude(&mut self, listener: SocketAddr, event: &Event, now: Instant) {
        let Some(process) = self.by_listener.get_mut(&listener) else { return };
        let Some(probe) = process.probe.take() else { return };

        let overdue = take(&mut process.overdue);
        let is_host_silent = matches!(event, Event::Failed(Failure::TimedOut | Failure::Unreachable));
        let was_stopped = self.finds_stopped_peers && !is_host_silent && now - probe.began >= STOPPED;
        if was_stopped {
            let all = process.unconfirmed.iter().chain(&process.confirmed);
            self.findings.extend(all.map(|&qpn| (qpn, Finding::Resumed)));
        } else {
            self.findings.extend(overdue.into_iter().map(|qpn| (qpn, Finding::NotStopped)));
        }

        if matches!(event, Event::Established(_)) {
            return self.note_answer(listener);
        }

        process.credit = 0;
        if !process.waiting.is_empty() {
            self.retries.schedule(listener, SHORTEST_PAUSE, now);
        }

        let is_refused = *event == Event::Failed(Failure::Reset);
        if is_refused && !probe.is_outdated {
            for qpn in take(&mut process.confirmed) {
                process.unconfirmed.insert(qpn);
                self.findings.push_back((qpn, Finding::Gone));
            }
        }
    }
}
