//! Which connections count towards the limit, and when they give way.

use std::io::Read;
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

/// Has the stack accept at a port with a limit of one. Returns whether it took a connection, if one waits.
fn accept(rig: &mut Rig, port: u16, is_one_waiting: bool) -> bool {
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::NONBLOCK, None).unwrap();
    let (socket, client) = (open(), open());
    // The kernel picks a name.
    net::bind(&socket, &SocketAddrUnix::new_unnamed()).unwrap();
    net::listen(&socket, 1).unwrap();
    if is_one_waiting {
        net::connect(&client, &net::getsockname(&socket).unwrap()).unwrap();
    }

    let index = rig.stack.listening.insert(ListeningSocket { socket: socket.into(), scope: SCOPE, port });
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
fn an_unanswered_request_gives_way_late_unless_its_sender_will_ask_again() {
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
fn with_extensions_off_only_a_connection_by_number_has_records() {
    for (port, flags) in [(CM_PORT, 0x40), (QPN_PORT, 0x42)] {
        let mut rig = Rig::new();
        rig.stack.cx.settings = Arc::new(Settings { extensions: false, ..Settings::default() });
        let mut peer = rig.peer(port, REQUEST);
        rig.accept(rig.take_request());

        assert_eq!(reply_to(&mut peer)[16], flags);
    }
}
