//! One end of a connection, from the first SYN to the last FIN.

use std::mem::discriminant;
use std::time::Duration;

use weft_os::Instant;
use weft_wire::mpa::{self, BadStartup, Kind, Startup};
use weft_wire::terminate::Cause;

use crate::{Agreement, ConnParams, Depths, MAX_PRIVATE_DATA, Policy};

/// After a reject, how long our FIN waits for that of a peer that is not weft.
///
/// Linux may merge a reply with a FIN that follows at once. siw then acts on the FIN first, and never reads the reply's
/// private data. Once it has read a reject it closes, so the wait is usually one round trip.
const REJECT_LINGER: Duration = Duration::from_millis(100);

/// When a connection that has carried FPDUs ends, how long our FIN waits for that of a peer that is not weft.
///
/// Linux siw fails a request that it has sent whole, if a FIN arrives before it has completed that request. A program
/// that disconnects on the peer's last Send can be that quick. The peer may wait for us, so this time is often spent in
/// full.
const DISCONNECT_LINGER: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Eq)]
enum State {
    /// TCP is connecting.
    Connecting(ConnParams),
    RequestSent {
        ours: ConnParams,
        arrived: Vec<u8>,
    },
    RequestWait {
        arrived: Vec<u8>,
    },
    /// The program has yet to accept or reject.
    RequestReceived(Startup),
    /// The program has rejected a peer that is not weft. Our FIN waits for the peer's, or for [`REJECT_LINGER`].
    RejectSent,
    /// TCP is connecting to its own port, for a queue pair that is connected to itself. Nothing needs negotiating.
    Loopback,
    /// TCP is connecting, only to find out whether anything listens.
    Probing {
        /// It then asks whether the listener's process runs.
        asks: bool,
    },
    /// A probe waits for any answer to its request.
    ProbeSent,
    /// The bytes are FPDUs.
    Streaming(Phase),
    /// The program has disconnected, and its posted work goes out first.
    Draining,
    /// We have no more to send to a peer that is not weft. Our FIN waits for the peer's, or for [`DISCONNECT_LINGER`].
    Lingering,
    /// Our FIN is on its way.
    Closing {
        /// The program knows that the connection has ended. If not, it is told when the peer's FIN comes.
        told: bool,
    },
    Dead,
}

/// What a connection that carries FPDUs waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The initiator's ready-to-receive message.
    AwaitRtr,
    Running,
    /// Receives for the Sends that the peer left behind when it closed.
    PeerClosed,
}

/// Something that happens to an endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input<'a> {
    /// TCP's handshake is done.
    Connected,
    /// TCP has begun to connect again, to the port that the peer's mapper has named.
    Moved,
    /// Bytes that no stream took.
    Bytes(&'a [u8]),
    /// Ends the timed wait for the initiator's ready-to-receive message. Either its first FPDU has come, or the link
    /// reports a peer's death, so that no timeout is needed.
    PeerReady,
    /// The peer has sent its FIN, and all that came before it has been delivered.
    PeerClosed,
    /// The peer has sent its FIN, but Sends that it takes as delivered still wait for receives. `PeerClosed` follows
    /// when they have got them.
    PeerClosedBehindSends,
    /// TCP has closed in both directions.
    Closed,
    /// TCP has given the connection up.
    Failed(Failure),
    /// [`Endpoint::deadline`] has come.
    Timeout,
    /// The program accepts the request.
    Accept(ConnParams),
    /// The program rejects it, with this private data.
    Reject(Vec<u8>),
    /// The program wants a graceful close.
    Disconnect,
    /// The queue pair has nothing more to send: it has drained, failed or gone.
    Finished,
}

/// What an endpoint wants done, in the order given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a startup frame.
    Send(Vec<u8>),
    /// Hand the connection to the queue pair, and with it these bytes that followed the startup frame.
    Start(Agreement, Vec<u8>),
    /// Fail the queue pair, and tell the peer why.
    Terminate(Cause),
    /// Stop waiting for a receive, and fail the queue pair.
    RefuseParkedSend,
    /// Take the connection from the queue pair.
    Stop(Option<Failure>),
    /// Send no more FPDUs, so that a FIN that comes later cuts no message short.
    StopSending,
    /// Send a FIN.
    Close,
    /// Send a reset.
    Abort,
    /// Reset the TCP connection and open another.
    Reconnect,
    /// A probe has found a listener.
    Reached,
    /// Tell the program.
    Tell(Event),
}

/// What the program hears.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A peer asks for a connection.
    Request(ConnParams),
    /// The connection is open.
    Established(ConnParams),
    /// The peer's program has refused it.
    Rejected(ConnParams),
    /// The connection never came about.
    Failed(Failure),
    /// It has ended, in good order unless there is a failure.
    Disconnected(Option<Failure>),
}

/// Why a connection did not come about, or was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// A TCP reset.
    #[error("the peer refused or reset the connection")]
    Reset,
    /// Silence.
    #[error("the peer did not answer in time")]
    TimedOut,
    /// An ICMP error, or no neighbour.
    #[error("the peer cannot be reached")]
    Unreachable,
    /// The link did not come up in time.
    #[error("the link has no carrier")]
    NoCarrier,
    /// A startup frame that breaks the rules.
    #[error(transparent)]
    Startup(#[from] BadStartup),
    /// A revision that is not allowed.
    #[error("the peer uses MPA revision {0}, which is above the `mpa_rev` setting")]
    Revision(u8),
    /// A reply whose terms cannot be met.
    #[error("{0}")]
    Terms(Cause),
}

/// Why the program's own call was refused. It has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// `ECONNRESET`.
    #[error("the peer has gone")]
    Gone,
    /// `EINVAL`.
    #[error("the connection is not in a state for that")]
    State,
    /// `EINVAL`.
    #[error("too much private data, or a depth above the device's")]
    Limit,
}

/// One end of a connection. It is told of each [`Input`], and answers with [`Action`]s.
#[derive(Clone, Debug)]
pub struct Endpoint {
    state: State,
    policy: Policy,
    deadline: Instant,
    peer_is_weft: bool,
}

impl Endpoint {
    /// The states as `weft stat` names them.
    pub const STATE_NAMES: [&str; 9] =
        ["CONNECTING", "REQ-SENT", "REQ-WAIT", "REQ-RECEIVED", "MIRRORING", "FPDU-MODE", "DRAINING", "CLOSING", "DEAD"];

    /// The end that connects. TCP has begun to.
    pub fn active(policy: Policy, ours: ConnParams) -> Result<Self, Refusal> {
        check(&policy, &ours)?;
        Ok(Self { state: State::Connecting(ours), policy, deadline: Instant::NEVER, peer_is_weft: false })
    }

    /// The end that has answered a SYN.
    pub fn passive(policy: Policy, now: Instant) -> Self {
        Self {
            state: State::RequestWait { arrived: Vec::new() },
            policy,
            deadline: now + policy.timeout,
            peer_is_weft: false,
        }
    }

    /// An end that connects, and resets the connection as soon as it opens.
    pub fn probe(policy: Policy) -> Self {
        Self { state: State::Probing { asks: false }, ..Self::loopback(policy) }
    }

    /// A probe that first sends a request with no private data, and waits for the answer or the policy's timeout.
    pub fn asking_probe(policy: Policy) -> Self {
        Self { state: State::Probing { asks: true }, ..Self::loopback(policy) }
    }

    /// Both ends of a queue pair that is connected to itself.
    pub fn loopback(policy: Policy) -> Self {
        Self { state: State::Loopback, policy, deadline: Instant::NEVER, peer_is_weft: false }
    }

    /// Passes on what TCP's handshake has shown of the peer. Call it before [`Input::Connected`].
    pub fn set_peer_is_weft(&mut self, peer_is_weft: bool) {
        self.peer_is_weft = peer_is_weft;
    }

    /// Whether it is for queue pairs that connect by number.
    #[inline]
    pub fn is_by_qpn(&self) -> bool {
        self.policy.is_by_qpn
    }

    /// Whether it is the end that connects, and has had no reply. It can then take [`Input::Moved`].
    pub fn is_connecting(&self) -> bool {
        matches!(self.state, State::Connecting(_) | State::RequestSent { .. })
    }

    /// Whether it is a probe whose TCP is connecting.
    pub fn is_probing(&self) -> bool {
        matches!(self.state, State::Probing { .. })
    }

    /// Whether FPDUs flow both ways, and it waits for nothing.
    #[inline]
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Streaming(Phase::Running))
    }

    /// Whether it wants to hear of [`Input::PeerReady`].
    #[inline]
    pub fn awaits_rtr(&self) -> bool {
        matches!(self.state, State::Streaming(Phase::AwaitRtr))
    }

    /// Whether it has heard of [`Input::PeerClosedBehindSends`], and waits for those to be delivered.
    #[inline]
    pub fn delays_peers_close(&self) -> bool {
        matches!(self.state, State::Streaming(Phase::PeerClosed))
    }

    /// When to give it [`Input::Timeout`].
    #[inline]
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Whether it waits for [`Input::Finished`], after the program has disconnected.
    #[inline]
    pub fn is_draining(&self) -> bool {
        matches!(self.state, State::Draining)
    }

    /// Whether it is on its way to a graceful close.
    pub fn is_closing(&self) -> bool {
        matches!(self.state, State::RejectSent | State::Draining | State::Lingering | State::Closing { .. })
    }

    /// What the peer asked, while that awaits an answer.
    pub fn request(&self) -> Option<ConnParams> {
        if let State::RequestReceived(request) = &self.state { Some(self.policy.params(request)) } else { None }
    }

    /// The state's place in [`Self::STATE_NAMES`].
    pub fn state_index(&self) -> usize {
        match self.state {
            State::Connecting(_) | State::Probing { .. } => 0,
            State::RequestSent { .. } | State::ProbeSent => 1,
            State::RequestWait { .. } => 2,
            State::RequestReceived(_) => 3,
            State::Loopback => 4,
            State::Streaming(_) => 5,
            State::Draining => 6,
            State::RejectSent | State::Lingering | State::Closing { .. } => 7,
            State::Dead => 8,
        }
    }

    fn phase(&self) -> Option<Phase> {
        if let State::Streaming(phase) = self.state { Some(phase) } else { None }
    }

    /// Takes an input. Only the program's own calls can be refused.
    pub fn handle(&mut self, input: Input, now: Instant) -> Result<Vec<Action>, Refusal> {
        let before = (discriminant(&self.state), self.phase());
        let (state, actions) = self.transition(input)?;
        self.state = state;
        // The time runs for a whole state, so a peer cannot stretch it by sending a byte now and then.
        if (discriminant(&self.state), self.phase()) != before {
            self.deadline = match self.state {
                State::Connecting(_) | State::Loopback | State::Probing { .. } | State::Dead => Instant::NEVER,
                State::Streaming(Phase::Running) => Instant::NEVER,
                State::RejectSent => now + REJECT_LINGER,
                State::Lingering => now + DISCONNECT_LINGER,
                _ => now + self.policy.timeout,
            };
        }
        Ok(actions)
    }

    fn transition(&mut self, input: Input) -> Result<(State, Vec<Action>), Refusal> {
        use {Action::*, Input as On, State::*};
        let failure = match input {
            On::Failed(failure) => failure,
            On::Timeout => Failure::TimedOut,
            _ => Failure::Reset,
        };
        Ok(match (self.state.clone(), input) {
            (RequestReceived(request), On::Accept(ours)) => {
                check(&self.policy, &ours)?;
                let (reply, agreement) = self.policy.reply(&request, ours);
                let theirs = ConnParams { private_data: Vec::new(), ..self.policy.params(&request) };
                let phase = if agreement.rtr.is_empty() { Phase::Running } else { Phase::AwaitRtr };
                (
                    Streaming(phase),
                    vec![Send(reply.to_bytes()), Start(agreement, vec![]), Tell(Event::Established(theirs))],
                )
            }
            // Revision 0 has no way to say no.
            (RequestReceived(request), On::Reject(_)) if request.revision == 0 => (Dead, vec![Abort]),
            (RequestReceived(request), On::Reject(private_data)) => {
                let ours = ConnParams { depths: Depths::default(), private_data };
                check(&self.policy, &ours)?;
                let reply = Startup { rejected: true, ..self.policy.reply(&request, ours).0 };
                if self.peer_is_weft {
                    (Closing { told: true }, vec![Send(reply.to_bytes()), Close])
                } else {
                    (RejectSent, vec![Send(reply.to_bytes())])
                }
            }
            (Dead, On::Accept(_) | On::Reject(_)) => return Err(Refusal::Gone),
            (_, On::Accept(_) | On::Reject(_)) => return Err(Refusal::State),

            (Connecting(ours), On::Connected) => {
                let request = self.policy.request(&ours, self.peer_is_weft).to_bytes();
                (RequestSent { ours, arrived: Vec::new() }, vec![Send(request)])
            }
            (Connecting(ours) | RequestSent { ours, .. }, On::Moved) => (Connecting(ours), vec![]),
            (Probing { asks: true }, On::Connected) => {
                let request = self.policy.request(&ConnParams::default(), self.peer_is_weft).to_bytes();
                (ProbeSent, vec![Send(request)])
            }
            (Probing { asks: false }, On::Connected) | (ProbeSent, On::Bytes(_) | On::Timeout) => {
                (Dead, vec![Abort, Reached])
            }
            (Loopback, On::Connected) => {
                let depths = Depths { ird: self.policy.read_depth, ord: self.policy.read_depth };
                let policy = Policy { revision: 1, peer_to_peer: false, ..self.policy };
                // The queue pair is its own peer, so its request serves as the reply.
                let reply = policy.request(&ConnParams::default(), true);
                let (agreement, _) = policy.conclude(depths, &reply);
                (
                    Streaming(Phase::Running),
                    vec![Start(agreement, vec![]), Tell(Event::Established(ConnParams::default()))],
                )
            }
            (RequestSent { ours, arrived }, On::Bytes(bytes)) => self.read_reply(ours, [&arrived, bytes].concat()),
            (RequestWait { arrived }, On::Bytes(bytes)) => self.read_request([&arrived, bytes].concat()),
            // RFC 6581 §10: a peer that knows only revision 1 closes the connection.
            (RequestSent { ours, arrived }, On::PeerClosed | On::Failed(Failure::Reset))
                if self.policy.revision == 2 && !self.policy.is_by_qpn && arrived.is_empty() =>
            {
                self.policy.revision = 1;
                (Connecting(ours), vec![Reconnect])
            }
            (state @ (RequestWait { .. } | RequestSent { .. } | RequestReceived(_)), On::Connected) => (state, vec![]),
            (Connecting(_) | RequestSent { .. } | Loopback | Probing { .. } | ProbeSent, _) => give_up(failure),
            (RequestWait { .. } | RequestReceived(_), _) => (Dead, vec![Abort]),

            (RejectSent, On::PeerClosed | On::Timeout) => (Closing { told: true }, vec![Close]),
            (RejectSent, On::Failed(_) | On::Closed) => (Dead, vec![Abort]),
            // Most programs destroy the id straight after rejecting, and that must not send the FIN.
            (RejectSent, _) => (RejectSent, vec![]),

            (Streaming(Phase::AwaitRtr), On::PeerReady) => (Streaming(Phase::Running), vec![]),
            (Streaming(_), On::PeerClosedBehindSends) => (Streaming(Phase::PeerClosed), vec![]),
            (state @ Streaming(Phase::PeerClosed), On::Timeout) => (state, vec![RefuseParkedSend]),
            (Streaming(Phase::PeerClosed), On::Disconnect | On::Finished)
            | (
                Streaming(_) | Draining | Lingering | Closing { told: false },
                On::PeerClosed | On::PeerClosedBehindSends,
            ) => (Closing { told: true }, vec![Stop(None), Close, Tell(Event::Disconnected(None))]),

            (Streaming(_), On::Disconnect) => (Draining, vec![]),
            (Streaming(_) | Draining, On::Finished) if !self.peer_is_weft => (Lingering, vec![StopSending]),
            (Streaming(_) | Draining, On::Finished) | (Lingering, On::Timeout) => {
                (Closing { told: false }, vec![Close])
            }
            (
                Streaming(_) | Draining | Lingering | Closing { told: false },
                On::Failed(_) | On::Timeout | On::Closed,
            ) => (Dead, vec![Stop(Some(failure)), Abort, Tell(Event::Disconnected(Some(failure)))]),
            (Closing { told: true }, On::Closed) => (Dead, vec![]),
            (Closing { told: true }, On::Failed(_) | On::Timeout) => (Dead, vec![Abort]),
            (state @ (Streaming(_) | Draining | Lingering | Closing { .. } | Dead), _) => (state, vec![]),
        })
    }

    fn read_request(&self, arrived: Vec<u8>) -> (State, Vec<Action>) {
        match self.parse(Kind::Request, &arrived) {
            Ok(None) => (State::RequestWait { arrived }, vec![]),
            Ok(Some(request)) => {
                let event = Event::Request(self.policy.params(&request));
                (State::RequestReceived(request), vec![Action::Tell(event)])
            }
            Err(failure) => give_up(failure),
        }
    }

    fn read_reply(&self, ours: ConnParams, mut arrived: Vec<u8>) -> (State, Vec<Action>) {
        use Action::*;
        // Linux siw does not wait for the initiator's first FPDU before it sends its own.
        let early = arrived.split_off(mpa::frame_size(&arrived).min(arrived.len()));
        let reply = match self.parse(Kind::Reply, &arrived) {
            Ok(None) => return (State::RequestSent { ours, arrived }, vec![]),
            Ok(Some(reply)) => reply,
            Err(failure) => return give_up(failure),
        };

        let theirs = self.policy.params(&reply);
        let closing = State::Closing { told: true };
        match self.policy.conclude(ours.depths, &reply) {
            _ if reply.rejected => (closing, vec![Stop(None), Close, Tell(Event::Rejected(theirs))]),
            (agreement, None) => {
                (State::Streaming(Phase::Running), vec![Start(agreement, early), Tell(Event::Established(theirs))])
            }
            (agreement, Some(cause)) => (
                closing,
                vec![Start(agreement, vec![]), Terminate(cause), Close, Tell(Event::Failed(Failure::Terms(cause)))],
            ),
        }
    }

    fn parse(&self, kind: Kind, bytes: &[u8]) -> Result<Option<Startup>, Failure> {
        match Startup::parse(kind, bytes)? {
            Some(frame) if frame.revision > self.policy.revision => Err(Failure::Revision(frame.revision)),
            frame => Ok(frame),
        }
    }
}

fn give_up(failure: Failure) -> (State, Vec<Action>) {
    (State::Dead, vec![Action::Stop(None), Action::Abort, Action::Tell(Event::Failed(failure))])
}

fn check(policy: &Policy, ours: &ConnParams) -> Result<(), Refusal> {
    let data_fits = ours.private_data.len() <= MAX_PRIVATE_DATA;
    let depths_fit = ours.depths.ird <= policy.read_depth && ours.depths.ord <= policy.read_depth;
    if data_fits && depths_fit { Ok(()) } else { Err(Refusal::Limit) }
}
