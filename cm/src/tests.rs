//! Every state against every input. The simulator's tests check what goes on the wire.

use std::time::Duration;

use weft_os::Instant;
use weft_wire::mpa::Rtr;

use super::*;

const POLICY: Policy = Policy {
    revision: 2,
    is_by_qpn: false,
    crc: true,
    markers: false,
    peer_to_peer: true,
    rtr: Rtr::READ,
    read_depth: 8,
    timeout: Duration::from_secs(60),
};

fn after(mut endpoint: Endpoint, inputs: &[Input]) -> Endpoint {
    inputs.iter().for_each(|input| drop(endpoint.handle(input.clone(), Instant(0)).unwrap()));
    endpoint
}

/// The next state's initials and then the actions', or the refusal.
fn outcome(endpoint: &Endpoint, input: &Input) -> String {
    let mut next = endpoint.clone();
    let actions = match next.handle(input.clone(), Instant(0)) {
        Ok(actions) => actions,
        Err(refusal) => return format!("!{refusal:?}"),
    };
    let letter = |action: &Action| match action {
        Action::Send(_) => 'w',
        Action::Start(..) => '+',
        Action::Stop(_) | Action::Terminate(_) | Action::RefuseParkedSend => '-',
        Action::StopSending => 'q',
        Action::Close => 'f',
        Action::Abort => 'r',
        Action::Reconnect => 'd',
        Action::Tell(_) | Action::Reached => 't',
    };
    let state = ["conn", "sent", "wait", "rcvd", "self", "fpdu", "drain", "close", "dead"][next.state_index()];
    match actions.iter().map(letter).collect::<String>() {
        letters if letters.is_empty() && next.state_index() == endpoint.state_index() => ".".into(),
        letters => format!("{state}:{letters}"),
    }
}

#[test]
fn every_state_answers_every_input_as_this_table_says() {
    // Actions: write, start (+) and stop (-) the stream, go quiet, FIN, reset, reconnect, tell the program.
    let table = "
        Connected Bytes    PeerClosed Closed   Failed   Timeout  Accept   Reject   Disconnect Finished
        sent:w    dead:-rt dead:-rt   dead:-rt dead:-rt dead:-rt !State   !State   dead:-rt   dead:-rt
        .         fpdu:+t  conn:d     dead:-rt conn:d   dead:-rt !State   !State   dead:-rt   dead:-rt
        .         rcvd:t   dead:r     dead:r   dead:r   dead:r   !State   !State   dead:r     dead:r
        .         dead:r   dead:r     dead:r   dead:r   dead:r   fpdu:w+t close:w  dead:r     dead:r
        fpdu:+t   dead:-rt dead:-rt   dead:-rt dead:-rt dead:-rt !State   !State   dead:-rt   dead:-rt
        .         .        close:-ft  dead:-rt dead:-rt dead:-rt !State   !State   drain:     close:q
        .         .        close:-ft  dead:-rt dead:-rt dead:-rt !State   !State   .          close:q
        .         .        close:-ft  dead:-rt dead:-rt close:f  !State   !State   .          .
        .         .        close:-ft  dead:-rt dead:-rt dead:-rt !State   !State   .          .
        .         .        close:f    dead:r   dead:r   close:f  !State   !State   .          .
        .         .        .          dead:    dead:r   dead:r   !State   !State   .          .
        .         .        .          .        .        .        !Gone    !Gone    .          .";
    let request = POLICY.request(&ConnParams::default(), false);
    let (request, reply) = (request.to_bytes(), POLICY.reply(&request, ConnParams::default()).0.to_bytes());
    let (active, passive) =
        (Endpoint::active(POLICY, ConnParams::default()).unwrap(), Endpoint::passive(POLICY, Instant(0)));
    let streaming = after(active.clone(), &[Input::Connected, Input::Bytes(&reply)]);
    let endpoints = [
        active.clone(),
        after(active, &[Input::Connected]),
        passive.clone(),
        after(passive.clone(), &[Input::Bytes(&request)]),
        Endpoint::loopback(POLICY),
        streaming.clone(),
        after(streaming.clone(), &[Input::Disconnect]),
        after(streaming.clone(), &[Input::Finished]),
        after(streaming.clone(), &[Input::Finished, Input::Timeout]),
        after(passive, &[Input::Bytes(&request), Input::Reject(Vec::new())]),
        after(streaming.clone(), &[Input::PeerClosed]),
        after(streaming, &[Input::Timeout]),
    ];
    assert_eq!(endpoints.each_ref().map(Endpoint::state_index), [0, 1, 2, 3, 4, 5, 6, 7, 7, 7, 7, 8]);
    for (endpoint, row) in endpoints.iter().zip(table.lines().skip(2)) {
        let inputs = [
            Input::Connected,
            Input::Bytes(if endpoint.state_index() == 1 { &reply } else { &request }),
            Input::PeerClosed,
            Input::Closed,
            Input::Failed(Failure::Reset),
            Input::Timeout,
            Input::Accept(ConnParams::default()),
            Input::Reject(Vec::new()),
            Input::Disconnect,
            Input::Finished,
        ];
        assert_eq!(inputs.map(|input| outcome(endpoint, &input)), *row.split_whitespace().collect::<Vec<_>>());
        // TCP times the others itself.
        assert_eq!(endpoint.deadline() != Instant::NEVER, [1, 2, 3, 6, 7].contains(&endpoint.state_index()));
    }
}

#[test]
fn a_greeting_beyond_the_limits_is_refused() {
    let deep = ConnParams { depths: Depths { ird: 9, ord: 0 }, private_data: Vec::new() };
    let long = ConnParams { private_data: vec![0; MAX_PRIVATE_DATA + 1], ..ConnParams::default() };
    assert_eq!([deep, long].map(|ours| Endpoint::active(POLICY, ours).err()), [Some(Refusal::Limit); 2]);
}

#[test]
fn a_ready_to_receive_read_is_served_but_raises_the_depth_that_only_other_peers_are_asked_for() {
    for (peer_is_weft, ord) in [(false, 1), (true, 0)] {
        let request = POLICY.request(&ConnParams::default(), peer_is_weft);
        assert_eq!(POLICY.params(&request).depths.ord, ord);

        let (_, agreement) = POLICY.reply(&request, ConnParams::default());
        assert_eq!(agreement.depths.ird, 1);
    }
}

fn accepted() -> Endpoint {
    let request = POLICY.request(&ConnParams::default(), false).to_bytes();
    after(Endpoint::passive(POLICY, Instant(0)), &[Input::Bytes(&request), Input::Accept(ConnParams::default())])
}

#[test]
fn a_responder_times_out_only_until_the_initiator_is_ready() {
    let waiting = accepted();
    assert_eq!(waiting.deadline(), Instant(0) + POLICY.timeout);
    assert_eq!(after(waiting, &[Input::PeerReady]).deadline(), Instant::NEVER);
}

#[test]
fn a_close_behind_sends_is_acted_on_once_they_are_delivered_or_refused() {
    let closed = after(accepted(), &[Input::PeerReady, Input::PeerClosedBehindSends]);
    assert_eq!(closed.deadline(), Instant(0) + POLICY.timeout);

    assert_eq!(outcome(&closed, &Input::Timeout), "fpdu:-");
    for input in [Input::PeerClosed, Input::Finished, Input::Disconnect] {
        assert_eq!(outcome(&closed, &input), "close:-ft");
    }
}

fn requested_by(peer_is_weft: bool) -> Endpoint {
    let request = POLICY.request(&ConnParams::default(), peer_is_weft).to_bytes();
    let mut endpoint = Endpoint::passive(POLICY, Instant(0));
    endpoint.set_peer_is_weft(peer_is_weft);
    after(endpoint, &[Input::Connected, Input::Bytes(&request)])
}

#[test]
fn a_fin_follows_a_reject_at_once_only_if_the_peer_is_weft() {
    let reject = Input::Reject(vec![1]);
    assert_eq!(outcome(&requested_by(true), &reject), "close:wf");
    assert_eq!(outcome(&requested_by(false), &reject), "close:w");
}

#[test]
fn a_fin_is_held_back_briefly_and_the_close_then_gets_its_full_time() {
    let mut endpoint = after(requested_by(false), &[Input::Reject(vec![1])]);
    let due = Instant(0) + Duration::from_millis(100);
    assert!(endpoint.is_closing());

    // The peer cannot stretch the wait.
    assert_eq!(endpoint.handle(Input::Bytes(&[0]), Instant(1)), Ok(vec![]));
    assert_eq!(endpoint.deadline(), due);

    assert_eq!(endpoint.handle(Input::Timeout, due), Ok(vec![Action::Close]));
    assert_eq!(endpoint.deadline(), due + POLICY.timeout);
}

#[test]
fn a_fin_follows_the_last_fpdu_at_once_only_if_the_peer_is_weft() {
    let draining = |peer_is_weft| {
        after(requested_by(peer_is_weft), &[Input::Accept(ConnParams::default()), Input::PeerReady, Input::Disconnect])
    };
    assert_eq!(outcome(&draining(true), &Input::Finished), "close:f");

    let lingering = after(draining(false), &[Input::Finished]);
    assert!(lingering.is_closing());
    assert_eq!(lingering.deadline(), Instant(0) + Duration::from_millis(20));
}

#[test]
fn a_probe_resets_the_connection_that_it_opens() {
    let mut probe = Endpoint::probe(POLICY);
    assert_eq!(probe.handle(Input::Connected, Instant(0)), Ok(vec![Action::Abort, Action::Reached]));
}

#[test]
fn an_asking_probe_ends_with_the_answer_or_its_timeout() {
    let probe = Endpoint::asking_probe(POLICY);
    assert_eq!(outcome(&probe, &Input::Connected), "sent:w");

    let sent = after(probe, &[Input::Connected]);
    assert_eq!(sent.deadline(), Instant(0) + POLICY.timeout);
    for input in [Input::Bytes(b"M"), Input::Timeout] {
        assert_eq!(sent.clone().handle(input, Instant(0)), Ok(vec![Action::Abort, Action::Reached]));
    }
    assert_eq!(outcome(&sent, &Input::Failed(Failure::Reset)), "dead:-rt");
}
