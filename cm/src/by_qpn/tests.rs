//! Each test brings a connector into a state, gives it an input and expects its actions.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use super::*;
use crate::{ConnParams, Failure};

const LOWER_HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
const OWN_HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));
const HIGHER_HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 3));

const OWN: Qpn = Qpn(5);
const PEER: Qpn = Qpn(7);
/// A peer that we connect to, and one that connects to us.
const PASSIVE_PEER: Target = target(HIGHER_HOST, 1);
const ACTIVE_PEER: Target = target(LOWER_HOST, 1);

/// The connection of a request that comes to us.
const INCOMING: u32 = 1_000_000;
const REFUSED: Event = Event::Failed(Failure::Reset);
/// What `timeout` and `retry_cnt` allow, in milliseconds.
const RETRIES: u64 = 500;

const fn target(address: IpAddr, port: u16) -> Target {
    Target { peer: Peer { address, source: OWN_HOST, qpn: PEER }, port, is_on_this_host: false }
}

fn header(opcode: Opcode) -> Header {
    Header { opcode, from: PEER, to: OWN, min_rnr_timer: 0 }
}

fn request(opcode: Opcode, from: Target) -> Request<u32> {
    let address = from.peer.address;
    Request { connection: INCOMING, header: header(opcode), address, is_from_this_host: false, qp_exists: true }
}

fn established() -> Event {
    Event::Established(ConnParams::default())
}

fn rejected(opcode: Option<Opcode>) -> Event {
    let private_data = opcode.map(|opcode| header(opcode).to_bytes()).unwrap_or_default();
    Event::Rejected(ConnParams { private_data, ..ConnParams::default() })
}

fn connect() -> Action<u32> {
    Action::Connect(OWN, PASSIVE_PEER, Purpose::Connect)
}

fn announce() -> Action<u32> {
    Action::Connect(OWN, ACTIVE_PEER, Purpose::Announce)
}

fn accept() -> Action<u32> {
    Action::Accept(INCOMING, header(Opcode::Connect))
}

fn probe(target: Target) -> Action<u32> {
    Action::Probe { source: OWN_HOST, listener: target.listener() }
}

fn fail(target: Target) -> Action<u32> {
    Action::Fail(OWN, target.peer)
}

/// A connector with a clock, and an engine that only numbers the connections that it is asked for.
struct Rig {
    connector: Connector<u32>,
    now: Instant,
    connections: u32,
    /// The latest connection of `OWN`, and the latest probe.
    connection: u32,
    probe: u32,
    held_requests_have_ended: bool,
}

impl Rig {
    fn new(finds_stopped_peers: bool) -> Self {
        let connector = Connector::new(Config { connect_timeout: Duration::from_secs(1), finds_stopped_peers });
        Self { connector, now: Instant(0), connections: 0, connection: 0, probe: 0, held_requests_have_ended: false }
    }

    /// `OWN` has been ready for a while, and the peer's process has answered its probe so.
    fn waiting(target: Target, answer: Event) -> Self {
        Self::new(false).with_waiting(target, answer)
    }

    fn with_waiting(mut self, target: Target, answer: Event) -> Self {
        self.handle(Input::Ready(OWN, target));
        assert_eq!(self.wait(10), [probe(target)]);
        assert_eq!(self.probed(target, answer), []);
        self
    }

    /// The connection of `OWN`, which is the active end, has just ended.
    fn disconnected(carried: Carried) -> (Self, Vec<Action<u32>>) {
        let mut rig = Self::new(false);
        rig.handle(Input::Ready(OWN, PASSIVE_PEER));
        rig.event(established());

        let event = Event::Disconnected(None);
        let actions = rig.handle(Input::Connection { qpn: OWN, connection: rig.connection, event, carried });
        (rig, actions)
    }

    fn handle(&mut self, input: Input<u32>) -> Vec<Action<u32>> {
        let mut actions = self.connector.handle(input, self.now);
        for action in actions.clone() {
            self.connections += 1;
            let result = match action {
                Action::Connect(qpn, ..) => {
                    if qpn == OWN {
                        self.connection = self.connections;
                    }
                    Input::Opened(qpn, Some(self.connections))
                }
                Action::Accept(connection, header) => {
                    self.connection = connection;
                    Input::Opened(header.to, (!self.held_requests_have_ended).then_some(connection))
                }
                Action::Probe { listener, .. } => {
                    self.probe = self.connections;
                    Input::ProbeOpened(listener, Some(self.probe))
                }
                _ => continue,
            };
            actions.extend(self.handle(result));
        }
        actions
    }

    fn event(&mut self, event: Event) -> Vec<Action<u32>> {
        self.handle(Input::Connection { qpn: OWN, connection: self.connection, event, carried: Carried::Nothing })
    }

    fn probed(&mut self, target: Target, event: Event) -> Vec<Action<u32>> {
        self.handle(Input::Probed(target.listener(), self.probe, event))
    }

    fn post(&mut self) -> Vec<Action<u32>> {
        let work = WaitingWork { since: self.now, timeout: Some(Duration::from_millis(RETRIES)) };
        self.handle(Input::WorkWaits(OWN, work))
    }

    fn wait(&mut self, millis: u64) -> Vec<Action<u32>> {
        let end = self.now + Duration::from_millis(millis);
        let mut actions = Vec::new();
        while self.connector.deadline() <= end {
            self.now = self.now.max(self.connector.deadline());
            actions.extend(self.handle(Input::Timeout));
        }
        self.now = end;
        actions
    }

    #[track_caller]
    fn expect_failure_after(&mut self, millis: u64, target: Target) {
        assert!(!self.wait(millis - 1).contains(&fail(target)), "it fails too soon");
        assert!(self.wait(1).contains(&fail(target)), "it does not fail");
    }

    #[track_caller]
    fn expect_no_timer(&self) {
        assert_eq!(self.connector.deadline(), Instant::NEVER);
    }
}

#[test]
fn the_lower_address_connects_and_on_one_host_the_lower_number() {
    let on_this_host = |qpn| Target { peer: Peer { qpn, ..ACTIVE_PEER.peer }, is_on_this_host: true, ..ACTIVE_PEER };
    for (target, purpose) in [
        (PASSIVE_PEER, Some(Purpose::Connect)),
        (ACTIVE_PEER, None),
        (on_this_host(Qpn(6)), Some(Purpose::Connect)),
        (on_this_host(OWN), Some(Purpose::Loopback)),
        (on_this_host(Qpn(4)), None),
    ] {
        let expected = Vec::from_iter(purpose.map(|purpose| Action::Connect(OWN, target, purpose)));
        assert_eq!(Rig::new(false).handle(Input::Ready(OWN, target)), expected);
    }
}

#[test]
fn an_early_request_is_held_until_its_queue_pair_names_the_sender() {
    let mut rig = Rig::new(false);
    assert_eq!(rig.handle(Input::Request(request(Opcode::Connect, ACTIVE_PEER))), []);

    let other = Target { peer: Peer { qpn: Qpn(8), ..ACTIVE_PEER.peer }, ..ACTIVE_PEER };
    assert_eq!(rig.handle(Input::Ready(OWN, other)), []);
    assert_eq!(rig.handle(Input::Stopped(OWN)), []);

    assert_eq!(rig.handle(Input::Ready(OWN, ACTIVE_PEER)), [accept()]);
    rig.expect_no_timer();
}

#[test]
fn a_later_request_takes_the_place_of_a_held_one() {
    let mut rig = Rig::new(false);
    rig.handle(Input::Request(Request { connection: 1, ..request(Opcode::Connect, ACTIVE_PEER) }));
    assert_eq!(rig.handle(Input::Request(request(Opcode::Connect, ACTIVE_PEER))), [Action::Reject(1, None)]);
}

#[test]
fn a_reject_says_whether_the_queue_pair_has_been_destroyed() {
    let destroyed = Some(Header { opcode: Opcode::Destroyed, from: OWN, to: PEER, min_rnr_timer: 0 });
    for opcode in [Opcode::Connect, Opcode::Announce] {
        let mut rig = Rig::new(false);
        let input = Input::Request(Request { qp_exists: false, ..request(opcode, ACTIVE_PEER) });
        assert_eq!(rig.handle(input.clone()), [Action::Reject(INCOMING, None)]);

        rig.handle(Input::Request(request(Opcode::Connect, ACTIVE_PEER)));
        assert_eq!(rig.handle(Input::Destroyed(OWN)), [Action::Reject(INCOMING, destroyed)]);
        assert_eq!(rig.handle(input), [Action::Reject(INCOMING, destroyed)]);

        // The number is in use again.
        assert_eq!(rig.handle(Input::Request(request(Opcode::Connect, ACTIVE_PEER))), []);
    }
}

#[test]
fn a_request_that_comes_in_the_usual_time_costs_nothing_else() {
    let mut rig = Rig::new(false);
    rig.handle(Input::Ready(OWN, ACTIVE_PEER));
    assert_eq!(rig.post(), []);
    assert_eq!(rig.wait(9), []);

    assert_eq!(rig.handle(Input::Request(request(Opcode::Connect, ACTIVE_PEER))), [accept()]);
    rig.expect_no_timer();
}

#[test]
fn the_passive_end_announces_itself_only_when_it_has_work() {
    let mut rig = Rig::waiting(ACTIVE_PEER, established());
    rig.expect_no_timer();

    rig.post();
    assert_eq!(rig.wait(10), [announce(), probe(ACTIVE_PEER)]);
    assert_eq!(rig.event(rejected(None)), []);
    assert_eq!(rig.wait(499), []);
    assert_eq!(rig.wait(1), [announce()]);
}

#[test]
fn a_request_does_not_wait_for_an_unanswered_announcement() {
    let mut rig = Rig::waiting(ACTIVE_PEER, established());
    rig.post();
    rig.wait(10);
    rig.probed(ACTIVE_PEER, established());

    let announcement = rig.connection;
    assert_eq!(
        rig.handle(Input::Request(request(Opcode::Connect, ACTIVE_PEER))),
        [Action::Abort(announcement), accept()]
    );

    let late = Input::Connection { qpn: OWN, connection: announcement, event: REFUSED, carried: Carried::Nothing };
    assert_eq!(rig.handle(late), []);
    rig.expect_no_timer();
}

#[test]
fn the_peers_announcement_ends_any_pause() {
    let reject = Action::Reject(INCOMING, None);
    for answer in [REFUSED, rejected(None)] {
        let mut rig = Rig::new(false);
        rig.handle(Input::Ready(OWN, PASSIVE_PEER));
        rig.event(answer.clone());
        rig.event(answer);

        assert_eq!(rig.handle(Input::Request(request(Opcode::Announce, ACTIVE_PEER))), [reject]);
        assert_eq!(rig.handle(Input::Request(request(Opcode::Announce, PASSIVE_PEER))), [reject, connect()]);
        assert_eq!(rig.handle(Input::Request(request(Opcode::Announce, PASSIVE_PEER))), [reject]);
    }
}

#[test]
fn a_rejected_request_is_repeated_at_once_and_then_after_pauses_unless_work_is_posted() {
    let mut rig = Rig::new(false);
    rig.handle(Input::Ready(OWN, PASSIVE_PEER));
    assert_eq!(rig.event(rejected(None)), [connect()]);
    assert_eq!(rig.event(rejected(None)), []);
    assert_eq!(rig.wait(1), [connect()]);

    assert_eq!(rig.event(rejected(None)), []);
    assert_eq!(rig.wait(1), []);
    assert_eq!(rig.post(), [connect()]);
}

#[test]
fn a_held_request_that_expires_is_repeated_without_a_pause_every_time() {
    let mut rig = Rig::waiting(PASSIVE_PEER, established());
    for failure in [Failure::TimedOut, Failure::Reset, Failure::TimedOut] {
        assert_eq!(rig.wait(1000), []);
        assert_eq!(rig.event(Event::Failed(failure)), [probe(PASSIVE_PEER)]);
        assert_eq!(rig.probed(PASSIVE_PEER, established()), [connect()]);
    }
}

#[test]
fn a_listener_that_resets_every_request_is_not_retried_in_a_loop() {
    let mut rig = Rig::new(false);
    rig.handle(Input::Ready(OWN, PASSIVE_PEER));
    rig.event(REFUSED);
    assert_eq!(rig.probed(PASSIVE_PEER, established()), [connect()]);
    assert_eq!(rig.event(REFUSED), []);
}

#[test]
fn queue_pairs_share_a_probe_and_all_connect_when_it_succeeds() {
    let mut rig = Rig::new(false);
    let actions: Vec<_> = (0..100).flat_map(|qpn| rig.handle(Input::Ready(Qpn(qpn), PASSIVE_PEER))).collect();
    assert_eq!(actions[63..], [Action::Connect(Qpn(63), PASSIVE_PEER, Purpose::Connect), probe(PASSIVE_PEER)]);

    assert_eq!(rig.probed(PASSIVE_PEER, REFUSED), []);
    assert_eq!(rig.wait(1), [probe(PASSIVE_PEER)]);

    let connects: Vec<_> = (64..100).map(|qpn| Action::Connect(Qpn(qpn), PASSIVE_PEER, Purpose::Connect)).collect();
    assert_eq!(rig.probed(PASSIVE_PEER, established()), connects);
}

#[test]
fn the_last_queue_pair_to_stop_takes_the_probe_with_it() {
    let mut rig = Rig::new(false);
    rig.handle(Input::Ready(OWN, PASSIVE_PEER));
    rig.post();
    assert_eq!(rig.event(REFUSED), [probe(PASSIVE_PEER)]);

    assert_eq!(rig.handle(Input::Stopped(OWN)), [Action::Abort(rig.probe)]);
    rig.expect_no_timer();
}

#[test]
fn work_gets_a_last_try_however_long_the_queue_of_retries() {
    let mut rig = Rig::new(false);
    for qpn in (100..2100).map(Qpn) {
        rig.connector.cx.reconnects.schedule(qpn, Duration::ZERO, rig.now);
    }
    rig.handle(Input::Ready(OWN, PASSIVE_PEER));
    rig.post();
    rig.wait(10);
    rig.event(rejected(None));
    rig.event(rejected(None));

    assert_eq!(rig.wait(7989), []);
    assert_eq!(rig.wait(1), [connect()]);
}

#[test]
fn work_for_a_peer_that_is_not_known_to_have_gone_waits_ten_seconds() {
    for target in [PASSIVE_PEER, ACTIVE_PEER] {
        for answer in [REFUSED, established()] {
            let mut rig = Rig::waiting(target, answer.clone());
            rig.post();
            rig.wait(10);
            rig.probed(target, answer);
            rig.expect_failure_after(9990, target);
            rig.expect_no_timer();
        }
    }
}

#[test]
fn work_for_a_destroyed_peer_waits_only_for_its_retries() {
    let mut rig = Rig::waiting(PASSIVE_PEER, established());
    assert_eq!(rig.event(rejected(Some(Opcode::Destroyed))), []);
    rig.expect_no_timer();
    assert_eq!(rig.post(), [connect()]);
    rig.expect_failure_after(RETRIES, PASSIVE_PEER);

    let mut rig = Rig::waiting(ACTIVE_PEER, established());
    rig.post();
    rig.wait(10);
    rig.event(rejected(Some(Opcode::Destroyed)));
    rig.expect_failure_after(RETRIES - 10, ACTIVE_PEER);
}

#[test]
fn work_without_a_timeout_waits_no_longer_for_a_destroyed_peer_than_for_a_late_one() {
    let mut rig = Rig::waiting(ACTIVE_PEER, established());
    rig.handle(Input::WorkWaits(OWN, WaitingWork { since: rig.now, timeout: None }));
    rig.wait(10);
    rig.event(rejected(Some(Opcode::Destroyed)));
    rig.expect_failure_after(10_000 - 10, ACTIVE_PEER);
}

#[test]
fn a_process_that_has_answered_and_then_refuses_has_gone() {
    let mut rig = Rig::waiting(PASSIVE_PEER, established());
    rig.event(REFUSED);
    assert_eq!(rig.probed(PASSIVE_PEER, REFUSED), []);
    rig.expect_no_timer();
    rig.post();
    rig.expect_failure_after(RETRIES, PASSIVE_PEER);

    let mut rig = Rig::waiting(ACTIVE_PEER, established());
    rig.post();
    rig.wait(10);
    rig.probed(ACTIVE_PEER, REFUSED);
    rig.expect_failure_after(RETRIES - 10, ACTIVE_PEER);
}

#[test]
fn a_held_request_that_has_ended_with_its_process_shows_the_same() {
    let mut rig = Rig::new(false);
    rig.handle(Input::Request(request(Opcode::Connect, ACTIVE_PEER)));
    rig.held_requests_have_ended = true;

    let mut rig = rig.with_waiting(ACTIVE_PEER, REFUSED);
    rig.post();
    rig.expect_failure_after(RETRIES, ACTIVE_PEER);
}

#[test]
fn a_refusal_that_may_be_older_than_an_answer_shows_nothing() {
    let mut rig = Rig::new(false);
    rig.handle(Input::Ready(OWN, PASSIVE_PEER));
    rig.post();
    assert_eq!(rig.wait(10), [probe(PASSIVE_PEER)]);

    rig.event(rejected(None));
    rig.probed(PASSIVE_PEER, REFUSED);
    rig.expect_failure_after(9990, PASSIVE_PEER);
}

#[test]
fn what_an_earlier_process_answered_does_not_count_for_a_later_queue_pair() {
    let mut rig = Rig::new(false);
    rig.handle(Input::Ready(Qpn(1), ACTIVE_PEER));
    rig.wait(10);
    rig.probed(ACTIVE_PEER, established());

    let mut rig = rig.with_waiting(ACTIVE_PEER, REFUSED);
    rig.post();
    rig.expect_failure_after(10_000, ACTIVE_PEER);
}

#[test]
fn on_the_local_link_work_outlasts_a_stopped_peer_but_not_a_running_one() {
    let mut rig = Rig::new(true).with_waiting(PASSIVE_PEER, established());
    rig.post();
    rig.wait(10);
    rig.probed(PASSIVE_PEER, established());

    // The peer is stopped from now until just after the deadline.
    assert_eq!(rig.wait(10_100), [probe(PASSIVE_PEER)]);
    assert_eq!(rig.probed(PASSIVE_PEER, established()), []);

    assert_eq!(rig.wait(8010), [probe(PASSIVE_PEER)]);
    rig.probed(PASSIVE_PEER, established());
    assert_eq!(rig.wait(1990), [probe(PASSIVE_PEER)]);
    assert_eq!(rig.probed(PASSIVE_PEER, established()), [fail(PASSIVE_PEER)]);
}

#[test]
fn a_silent_host_is_not_taken_for_a_stopped_process() {
    for failure in [Failure::TimedOut, Failure::Unreachable] {
        let mut rig = Rig::new(true).with_waiting(PASSIVE_PEER, established());
        rig.post();
        rig.wait(10);
        rig.probed(PASSIVE_PEER, established());

        assert_eq!(rig.wait(10_100), [probe(PASSIVE_PEER)]);
        assert_eq!(rig.probed(PASSIVE_PEER, Event::Failed(failure)), [fail(PASSIVE_PEER)]);
    }
}

#[test]
fn what_a_connection_carried_decides_whether_another_is_made() {
    for (carried, at_once, with_work) in [
        (Carried::Nothing, vec![connect()], vec![]),
        (Carried::Messages, vec![], vec![connect()]),
        (Carried::UnfinishedWork, vec![], vec![]),
    ] {
        let (mut rig, actions) = Rig::disconnected(carried);
        assert_eq!(actions, at_once);
        assert_eq!(
            rig.handle(Input::Request(request(Opcode::Announce, PASSIVE_PEER))),
            [Action::Reject(INCOMING, None)]
        );
        assert_eq!(rig.post(), with_work);
        rig.expect_failure_after(RETRIES, PASSIVE_PEER);
    }
}

#[test]
fn a_new_timeout_counts_from_when_the_work_began_to_wait() {
    let (mut rig, _) = Rig::disconnected(Carried::UnfinishedWork);
    let since = rig.now;
    rig.handle(Input::WorkWaits(OWN, WaitingWork { since, timeout: None }));
    rig.expect_no_timer();

    rig.wait(100);
    rig.handle(Input::WorkWaits(OWN, WaitingWork { since, timeout: Some(Duration::from_millis(300)) }));
    rig.expect_failure_after(200, PASSIVE_PEER);
}
