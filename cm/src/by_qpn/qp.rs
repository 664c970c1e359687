//! How one queue pair connects to its peer.

use std::cmp::Ordering;
use std::time::Duration;

use foldhash::HashMap;
use weft_os::Instant;
use weft_verbs::Qpn;
use weft_wire::ip::as_v6;

use super::processes::{Processes, USUAL_SETUP};
use super::timers::{Backoff, LONGEST_PAUSE, SHORTEST_PAUSE, Timers};
use super::{Action, Carried, Config, Purpose, Request, Target, WaitingWork};

/// Work for a peer that has not turned up yet waits at least this long, as programs exchange numbers at their leisure.
const LEAST_WAIT: Duration = Duration::from_secs(10);
/// This long before such work fails, its queue pair connects once more, however many others wait to retry.
const LAST_TRY: Duration = Duration::from_secs(2);
/// For all queue pairs together.
const RECONNECTS_PER_SECOND: u32 = 64;

/// How far a queue pair has come in connecting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ConnectState<C> {
    /// It does nothing until work is posted, or the peer connects or announces itself.
    Idle,
    /// It has work, and announces itself unless the peer's connect request comes first.
    AwaitingRequest,
    /// It connects once the peer's process is found to listen.
    AwaitingProcess,
    /// Its connect request or announcement is under way, or held by the peer.
    /// The connection is `None` until the engine names it.
    Connecting {
        since: Instant,
        connection: Option<C>,
    },
    /// It connects again after a pause.
    BackingOff,
    /// The engine has been asked to accept the peer's connect request.
    Accepting,
    Connected(C),
}

/// What changes a [`ConnectState`].
#[derive(Clone, Copy, Debug)]
pub enum Trigger<C> {
    /// The queue pair has been given its peer, or work has begun to wait.
    Start,
    /// A connect request for the queue pair has come.
    ConnectRequested,
    /// The peer has announced itself.
    Announced,
    /// The time in `AwaitingRequest` or `BackingOff` is up.
    PauseOver,
    /// The work will soon fail.
    LastTry,
    ProcessListens,
    ProcessGone,
    /// The engine has begun to connect or has accepted, or could not.
    Opened(Option<C>),
    Established,
    Rejected,
    /// The reject says that the peer has been destroyed.
    PeerDestroyed,
    /// The request was not answered.
    Failed,
    Disconnected(Carried),
}

/// What a queue pair knows of its peer while it has no connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PeerStatus {
    /// It has not turned up yet.
    Expected,
    /// Their connection has ended.
    Disconnected(Carried),
    /// It or its process has gone before any work passed between the two.
    Gone,
}

/// What all queue pairs share.
pub struct Context<C> {
    pub config: Config,
    pub now: Instant,
    pub actions: Vec<Action<C>>,
    /// The connect requests that have yet to be accepted, at most one for each of our queue pairs.
    pub held_requests: HashMap<Qpn, Request<C>>,
    pub processes: Processes<C>,
    /// When waiting work fails.
    pub deadlines: Timers<Qpn>,
    /// When [`Trigger::LastTry`] is due.
    pub last_tries: Timers<Qpn>,
    /// When `AwaitingRequest` ends.
    pub announcements: Timers<Qpn>,
    /// When `BackingOff` ends.
    pub reconnects: Backoff<Qpn>,
}

impl<C: Copy + Eq> Context<C> {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            now: Instant(0),
            actions: Vec::new(),
            held_requests: HashMap::default(),
            processes: Processes::new(config.finds_stopped_peers),
            deadlines: Timers::new(),
            last_tries: Timers::new(),
            announcements: Timers::new(),
            reconnects: Backoff::new(RECONNECTS_PER_SECOND),
        }
    }
}

/// A queue pair that is in RTR or RTS, and has been given its peer's number.
pub struct QpConnector<C> {
    qpn: Qpn,
    pub target: Target,
    /// What it connects for. That follows from the two addresses and numbers.
    purpose: Purpose,
    state: ConnectState<C>,
    peer_status: PeerStatus,
    work: Option<WaitingWork>,
}

impl<C: Copy + Eq> QpConnector<C> {
    /// Begins to connect.
    pub fn start(qpn: Qpn, target: Target, cx: &mut Context<C>) -> Self {
        // On one host the numbers are unique, and the two ends may know each other by different addresses.
        let peer = target.peer;
        let by_address =
            if target.is_on_this_host { Ordering::Equal } else { as_v6(peer.source).cmp(&as_v6(peer.address)) };
        let purpose = match by_address.then(qpn.cmp(&peer.qpn)) {
            Ordering::Less => Purpose::Connect,
            Ordering::Equal => Purpose::Loopback,
            Ordering::Greater => Purpose::Announce,
        };

        cx.processes.join(qpn, target);
        cx.processes.check_soon(target.listener(), cx.now);

        let mut qp =
            Self { qpn, target, purpose, state: ConnectState::Idle, peer_status: PeerStatus::Expected, work: None };
        qp.handle(Trigger::Start, cx);
        qp
    }

    /// Cancels all that was planned for it.
    pub fn cancel(&self, cx: &mut Context<C>) {
        cx.deadlines.cancel(self.qpn);
        cx.last_tries.cancel(self.qpn);
        cx.announcements.cancel(self.qpn);
        cx.reconnects.reset(self.qpn);
        cx.processes.leave(self.qpn, self.target.listener(), &mut cx.actions);
    }

    /// The connection that it has, or is opening.
    pub fn connection(&self) -> Option<C> {
        match self.state {
            ConnectState::Connecting { connection, .. } => connection,
            ConnectState::Connected(connection) => Some(connection),
            _ => None,
        }
    }

    /// Whether its peer has yet to turn up, and is not known to have gone.
    pub fn expects_peer(&self) -> bool {
        self.peer_status == PeerStatus::Expected
    }

    /// Whether a request comes from its peer.
    pub fn is_peer(&self, request: &Request<C>) -> bool {
        let peer = self.target.peer;
        let is_same_host = request.address == peer.address || request.is_from_this_host && self.target.is_on_this_host;
        is_same_host && request.header.from == peer.qpn
    }

    /// Notes work that waits, or its new timeout.
    pub fn set_work(&mut self, work: WaitingWork, cx: &mut Context<C>) {
        if matches!(self.state, ConnectState::Connected(_)) {
            return;
        }

        if let Some(known) = &mut self.work {
            known.timeout = work.timeout;
            return self.set_deadline(cx);
        }

        self.work = Some(work);
        self.set_deadline(cx);
        if self.expects_peer() {
            cx.processes.check_soon(self.target.listener(), cx.now);
        }
        self.handle(Trigger::Start, cx);
    }

    /// Lets work wait afresh for a peer that was stopped.
    pub fn restart_wait(&mut self, cx: &mut Context<C>) {
        if let (Some(work), PeerStatus::Expected) = (&mut self.work, self.peer_status) {
            work.since = cx.now;
            self.set_deadline(cx);
        }
    }

    /// Moves to the next state, and cancels what the last one waited for.
    pub fn handle(&mut self, trigger: Trigger<C>, cx: &mut Context<C>) {
        let next = self.transition(trigger, cx);
        match self.state {
            last if last == next => {}
            ConnectState::AwaitingRequest => cx.announcements.cancel(self.qpn),
            ConnectState::AwaitingProcess => cx.processes.withdraw(self.qpn, self.target.listener()),
            ConnectState::BackingOff => cx.reconnects.cancel(self.qpn),
            ConnectState::Idle
            | ConnectState::Connecting { .. }
            | ConnectState::Accepting
            | ConnectState::Connected(_) => {}
        }
        self.state = next;
    }

    fn transition(&mut self, trigger: Trigger<C>, cx: &mut Context<C>) -> ConnectState<C> {
        use {ConnectState::*, Trigger as On};

        let listener = self.target.listener();
        match (self.state, trigger) {
            (Connected(_), On::Disconnected(carried)) => {
                self.peer_status = PeerStatus::Disconnected(carried);
                cx.processes.join(self.qpn, self.target);
                cx.processes.confirm(self.qpn, listener);
                self.begin(cx)
            }
            (state @ Connected(_), _) => state,

            (Accepting, On::Opened(Some(connection))) => self.enter_connected(connection, cx),
            // The peer gave up its request while we held it. That request still proves that the peer's process was alive.
            (Accepting, On::Opened(None)) => {
                cx.processes.confirm(self.qpn, listener);
                self.begin(cx)
            }

            (Connecting { since, .. }, On::Opened(connection @ Some(_))) => Connecting { since, connection },
            (Connecting { .. }, On::Opened(None)) => self.back_off(SHORTEST_PAUSE, cx),
            (Connecting { connection: Some(connection), .. }, On::Established) => {
                cx.processes.note_answer(listener);
                self.enter_connected(connection, cx)
            }
            (Connecting { .. }, On::PeerDestroyed) => {
                cx.processes.note_answer(listener);
                self.note_peer_gone(cx);
                self.back_off(LONGEST_PAUSE, cx)
            }
            // The peer rejects every announcement. We repeat it only to learn whether the peer is still there.
            (Connecting { .. }, On::Rejected) if self.purpose == Purpose::Announce => {
                cx.processes.note_answer(listener);
                self.back_off(LONGEST_PAUSE, cx)
            }
            (Connecting { .. }, On::Rejected) => {
                cx.processes.note_answer(listener);
                self.retry(cx)
            }
            (Connecting { since, .. }, On::Failed) => {
                // The peer holds a request until its queue pair is ready, so ours may time out with nothing wrong.
                // A try that took this long counts as its own pause, and the backoff starts again.
                if cx.now - since >= LONGEST_PAUSE {
                    cx.reconnects.reset(self.qpn);
                }
                cx.processes.note_failure(listener);
                self.retry(cx)
            }
            (Connecting { connection: Some(announcement), .. }, On::ConnectRequested) if self.may_accept(cx) => {
                cx.actions.push(Action::Abort(announcement));
                self.accept(cx)
            }

            (Idle | AwaitingRequest | AwaitingProcess | BackingOff, On::ConnectRequested) if self.may_accept(cx) => {
                self.accept(cx)
            }
            (Idle | AwaitingProcess | BackingOff, On::Announced) if self.may_request() => self.connect(cx),
            (Idle | AwaitingProcess | BackingOff, On::Start) => self.begin(cx),
            (AwaitingRequest | BackingOff, On::PauseOver) => self.connect_if_admitted(cx),
            (AwaitingProcess | BackingOff, On::LastTry) => self.connect_if_admitted(cx),
            (AwaitingProcess, On::ProcessListens) => self.connect(cx),

            (state, On::ProcessGone) => {
                self.note_peer_gone(cx);
                let is_paused = matches!(state, AwaitingProcess | BackingOff);
                if is_paused && !self.wants_to_connect() { Idle } else { state }
            }
            (state, _) => state,
        }
    }

    fn may_connect(&self) -> bool {
        match self.peer_status {
            PeerStatus::Expected | PeerStatus::Gone | PeerStatus::Disconnected(Carried::Nothing) => true,
            // Programs reset both ends to connect again, so the peer's next request is meant for after our own reset.
            PeerStatus::Disconnected(Carried::Messages) => self.work.is_some(),
            PeerStatus::Disconnected(Carried::UnfinishedWork) => false,
        }
    }

    fn may_request(&self) -> bool {
        self.purpose == Purpose::Connect && self.may_connect()
    }

    fn may_accept(&self, cx: &Context<C>) -> bool {
        let has_request = cx.held_requests.get(&self.qpn).is_some_and(|request| self.is_peer(request));
        has_request && self.purpose == Purpose::Announce && self.may_connect()
    }

    /// Whether it connects without being asked to.
    /// Only work is a reason to announce, or to connect to a peer that has gone.
    fn wants_to_connect(&self) -> bool {
        let connects_when_idle = self.purpose != Purpose::Announce && self.peer_status != PeerStatus::Gone;
        self.may_connect() && (connects_when_idle || self.work.is_some())
    }

    fn begin(&self, cx: &mut Context<C>) -> ConnectState<C> {
        if self.may_accept(cx) {
            return self.accept(cx);
        }

        if self.purpose == Purpose::Announce && self.wants_to_connect() {
            cx.announcements.set(self.qpn, cx.now + USUAL_SETUP);
            return ConnectState::AwaitingRequest;
        }
        self.connect_if_admitted(cx)
    }

    fn accept(&self, cx: &mut Context<C>) -> ConnectState<C> {
        let Some(request) = cx.held_requests.remove(&self.qpn) else { return ConnectState::Idle };
        cx.actions.push(Action::Accept(request.connection, request.header));
        ConnectState::Accepting
    }

    fn connect_if_admitted(&self, cx: &mut Context<C>) -> ConnectState<C> {
        if !self.wants_to_connect() {
            ConnectState::Idle
        } else if cx.processes.admit(self.qpn, self.target.listener(), cx.now, &mut cx.actions) {
            self.connect(cx)
        } else {
            ConnectState::AwaitingProcess
        }
    }

    fn connect(&self, cx: &mut Context<C>) -> ConnectState<C> {
        cx.actions.push(Action::Connect(self.qpn, self.target, self.purpose));
        ConnectState::Connecting { since: cx.now, connection: None }
    }

    /// The first retry is made at once, and outside the shared limit.
    fn retry(&self, cx: &mut Context<C>) -> ConnectState<C> {
        let is_first = cx.reconnects.note_failure(self.qpn);
        if is_first { self.connect_if_admitted(cx) } else { self.back_off(SHORTEST_PAUSE, cx) }
    }

    fn back_off(&self, least_pause: Duration, cx: &mut Context<C>) -> ConnectState<C> {
        if !self.wants_to_connect() {
            return ConnectState::Idle;
        }

        cx.reconnects.schedule(self.qpn, least_pause, cx.now);
        ConnectState::BackingOff
    }

    fn enter_connected(&mut self, connection: C, cx: &mut Context<C>) -> ConnectState<C> {
        self.work = None;
        self.cancel(cx);
        ConnectState::Connected(connection)
    }

    fn note_peer_gone(&mut self, cx: &mut Context<C>) {
        if matches!(self.peer_status, PeerStatus::Expected | PeerStatus::Disconnected(Carried::Nothing)) {
            self.peer_status = PeerStatus::Gone;
            self.set_deadline(cx);
        }
    }

    /// Sets the time at which the waiting work fails, if there is one.
    fn set_deadline(&self, cx: &mut Context<C>) {
        cx.deadlines.cancel(self.qpn);
        cx.last_tries.cancel(self.qpn);
        let Some(WaitingWork { since, timeout }) = self.work else { return };

        let first_wait = LEAST_WAIT.max(cx.config.connect_timeout);
        if self.expects_peer() {
            let wait = first_wait.max(timeout.unwrap_or_default());
            cx.deadlines.set(self.qpn, since + wait);

            let last_try = since + (wait - LAST_TRY);
            if last_try > cx.now {
                cx.last_tries.set(self.qpn, last_try);
            }
        } else if let Some(timeout) = timeout {
            cx.deadlines.set(self.qpn, since + timeout);
        } else if self.peer_status == PeerStatus::Gone {
            // Knowing that the peer has gone must not make the wait for it longer.
            cx.deadlines.set(self.qpn, since + first_wait);
        }
    }
}
