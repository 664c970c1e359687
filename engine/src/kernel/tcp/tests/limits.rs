//! Which connections count towards the limit, and when they give way.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use weft_config::Settings;

use super::rig::{CM_PORT, QPN_PORT, REQUEST, Rig, SCOPE};
use crate::carrier::{IwarpCarrier, Op};
use crate::kernel::tcp::stack::ListeningSocket;

const MOMENT: Duration = Duration::from_millis(1);
const HALF_A_SECOND: Duration = Duration::from_millis(500);

/// Gives the stack a listening socket for a port, and returns its index.
fn listen(rig: &mut Rig, port: u16, is_one_waiting: bool) -> usize {
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::NONBLOCK, None).unwrap();
    let (socket, client) = (open(), open());
    // The kernel picks a name.
    net::bind(&socket, &SocketAddrUnix::new_unnamed()).unwrap();
    net::listen(&socket, 1).unwrap();
    if is_one_waiting {
        net::connect(&client, &net::getsockname(&socket).unwrap()).unwrap();
    }

    rig.stack.listening.insert(ListeningSocket::new(socket.into(), SCOPE, port))
}

/// Has the stack accept at a port with a limit of one. Returns whether it took a connection, if one waits.
fn accept(rig: &mut Rig, port: u16, is_one_waiting: bool) -> bool {
    let index = listen(rig, port, is_one_waiting);
    rig.stack.accept(index, 1);
    is_one_waiting && net::accept(&rig.stack.listening.remove(index).socket).is_err()
}

fn descriptors(rig: &Rig) -> usize {
    rig.stack.sessions.iter().filter(|(_, session)| session.stream.socket.is_some()).count()
}

#[track_caller]
fn expect_to_give_way_after(rig: &mut Rig, port: u16, time: Duration) {
    rig.turn_after(time - MOMENT);
    assert!(!accept(rig, port, true), "the limit is passed");
    assert_eq!(descriptors(rig), 1);

    rig.turn_after(MOMENT);
    assert!(accept(rig, port, true), "it does not give way");
    assert_eq!(descriptors(rig), 0);
}

fn reply_to(peer: &mut UnixStream) -> [u8; 20] {
    let mut reply = [0; 20];
    peer.read_exact(&mut reply).unwrap();
    reply
}

#[test]
fn a_request_that_trickles_gives_way_half_a_second_after_its_connect() {
    let mut rig = Rig::new();
    let mut peer = rig.peer(CM_PORT, &REQUEST[..1]);
    rig.turn_after(HALF_A_SECOND / 2);
    rig.feed(&mut peer, &REQUEST[1..2]);

    expect_to_give_way_after(&mut rig, CM_PORT, HALF_A_SECOND / 2);
}

#[test]
fn a_request_that_came_while_the_process_was_stopped_does_not_give_way() {
    let mut rig = Rig::new();
    let mut peer = rig.peer(CM_PORT, b"");
    peer.write_all(REQUEST).unwrap();
    rig.stack.now = rig.stack.now + 2 * HALF_A_SECOND;

    assert!(!accept(&mut rig, CM_PORT, true));
    rig.accept(rig.take_request());
    assert_eq!(&reply_to(&mut peer)[..16], b"MPA ID Rep Frame");
}

#[test]
fn an_unanswered_request_stays_until_its_timeout_unless_its_sender_will_ask_again() {
    for (port, time) in [(CM_PORT, Settings::default().ep_timeout), (QPN_PORT, HALF_A_SECOND)] {
        let mut rig = Rig::new();
        let _peer = rig.peer(port, REQUEST);
        expect_to_give_way_after(&mut rig, port, time);
    }
}

#[test]
fn a_rejected_peer_that_never_closes_gives_way_and_has_its_reject() {
    let mut rig = Rig::new();
    let mut peer = rig.peer(CM_PORT, REQUEST);
    let id = rig.take_request();
    rig.stack.control(id, Op::Reject(Vec::new())).unwrap();

    expect_to_give_way_after(&mut rig, CM_PORT, HALF_A_SECOND);
    assert_eq!(&reply_to(&mut peer)[..17], b"MPA ID Rep Frame\x62");
}

#[test]
fn an_accepted_connection_counts_only_once_its_queue_pair_has_left() {
    let mut rig = Rig::new();
    let _peer = rig.peer(CM_PORT, REQUEST);
    let id = rig.take_request();
    rig.accept(id);
    assert_eq!(rig.stack.unattached.len(), 0);

    rig.stack.control(id, Op::Release).unwrap();
    expect_to_give_way_after(&mut rig, CM_PORT, HALF_A_SECOND);
}

#[test]
fn only_a_peer_that_does_not_close_gives_way_to_an_outgoing_connection() {
    let mut rig = Rig::new();
    let _silent = rig.peer(CM_PORT, b"");
    let _rejected = rig.peer(CM_PORT, REQUEST);
    rig.stack.control(rig.take_request(), Op::Reject(Vec::new())).unwrap();
    rig.turn_after(HALF_A_SECOND);

    for (limit, left) in [(3, 2), (2, 1), (1, 1)] {
        rig.stack.make_room_to_connect(limit);
        assert_eq!(descriptors(&rig), left);
    }
}

#[test]
fn none_gives_way_while_nobody_waits() {
    let mut rig = Rig::new();
    let _peer = rig.peer(CM_PORT, b"");
    rig.turn_after(2 * HALF_A_SECOND);

    accept(&mut rig, CM_PORT, false);
    assert_eq!(descriptors(&rig), 1);
}

#[test]
fn a_port_that_has_filled_the_limit_shuts_no_other_out() {
    let mut rig = Rig::new();
    let _peer = rig.peer(CM_PORT, REQUEST);

    assert!(accept(&mut rig, QPN_PORT, true));
    assert_eq!(descriptors(&rig), 1);
}

#[test]
fn the_limit_is_reported_once_one_port_has_waited_for_a_second() {
    let mut rig = Rig::new();
    let _peer = rig.peer(CM_PORT, REQUEST);
    let starved = listen(&mut rig, CM_PORT, true);

    // The stack's own turns would accept with the real limit, so only its time moves.
    for _ in 0..3 {
        assert!(!rig.stack.has_reported_limit);
        assert!(accept(&mut rig, QPN_PORT, true));
        rig.stack.accept(starved, 1);
        rig.stack.now = rig.stack.now + HALF_A_SECOND;
    }
    assert!(rig.stack.has_reported_limit);
}

#[test]
fn a_wait_that_has_ended_does_not_count_towards_the_next() {
    let mut rig = Rig::new();
    let _peer = rig.peer(CM_PORT, REQUEST);
    let index = listen(&mut rig, CM_PORT, true);

    for limit in [1, 2, 1] {
        rig.stack.accept(index, limit);
        rig.stack.now = rig.stack.now + 2 * HALF_A_SECOND;
    }
    assert!(!rig.stack.has_reported_limit);
}

#[test]
fn with_extensions_off_only_a_connection_by_number_has_records() {
    for (port, flags) in [(CM_PORT, 0x40), (QPN_PORT, 0x42)] {
        let mut rig = Rig::new();
        rig.stack.cx.settings = Arc::new(Settings { extensions: false, ..Settings::default() });
        let mut peer = rig.peer(port, REQUEST);
        rig.accept(rig.take_request());

        assert_eq!(reply_to(&mut peer)[16], flags);
    }
}
