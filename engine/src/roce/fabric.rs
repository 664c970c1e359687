//! The seam between an engine's queue pairs and what moves their packets.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use weft_cm::ib::Route;
use weft_link::{Interest, Sleep};
use weft_net::Dropped;
use weft_os::Instant;
use weft_roce::{Datagrams, Payload};
use weft_verbs::{AddressVector, Denial, Qpn};
use weft_wire::roce::Header;

use crate::stats::Totals;

/// All that lies between one engine's queue pairs and its link.
///
/// The link is kept apart and passed to each call, because packets are read where they lie in it.
pub(super) trait Fabric: Send + 'static {
    /// What the packets travel on.
    type Link: ?Sized + Send;
    /// The way from one of our addresses to a peer.
    type Path: Send;
    /// One queue pair's turn at the link.
    type Sender<'a>: Sender;

    /// A program that only posts takes a whole turn each time that it has sent this many packets.
    const PACKETS_BETWEEN_TURNS: u64 = 64;

    /// The time of the current turn.
    fn now(&self) -> Instant;

    fn set_time(&mut self, now: Instant);

    // Paths.

    /// The largest IP packet.
    fn mtu(&self) -> u16;

    /// How much payload a connection with this path MTU puts in a packet.
    fn packet_size(path_mtu: u16) -> u16 {
        path_mtu
    }

    /// Routes the packets of the queue pair `qpn`. `None` if there is no route.
    fn find_path(&mut self, address: AddressVector, qpn: Qpn) -> Option<Self::Path>;

    /// Our own address on a path.
    fn local(path: &Self::Path) -> IpAddr;

    /// The address at the far end.
    fn remote(path: &Self::Path) -> IpAddr;

    /// Whether a queue pair's silence says nothing of a loss, because its packets or their answers wait to be taken.
    fn is_held_up(&self, _index: usize, _path: &Self::Path, _link: &Self::Link) -> bool {
        false
    }

    /// Checks a path on which nothing has been answered for long.
    fn doubt(&mut self, _path: &Self::Path) {}

    /// What may keep a server's answer away, if a user could not guess that.
    fn advice_on_silence(&self) -> Option<&'static str> {
        None
    }

    // Sending.

    /// Begins a queue pair's turn.
    fn sender<'a>(&'a mut self, turn: Turn<'a, Self::Path>, link: &'a mut Self::Link) -> Self::Sender<'a>;

    /// Sends a datagram of the connection manager's. It never waits for room, since whoever needs its answer repeats it.
    fn send_mad(&mut self, route: &Route, header: &Header, mad: &[u8], link: &mut Self::Link) -> Result<(), Dropped>;

    /// Goes on with what has had to wait. `unblock` gets the index of each queue pair that may now send again, and
    /// puts it first in line.
    fn resume(&mut self, link: &mut Self::Link, unblock: impl FnMut(usize));

    /// Whether it is worth serving any queue pair.
    fn has_room(&mut self, _link: &mut Self::Link) -> bool {
        true
    }

    /// Sends what has been queued.
    fn flush(&mut self, _link: &mut Self::Link) {}

    /// Whether [`Self::resume`] or [`Self::flush`] may have anything to do.
    fn has_output(&self) -> bool;

    /// Whether a program that leaves should wait for packets that have yet to leave.
    fn has_unsent(&self) -> bool {
        false
    }

    /// Gives the link back what it has lent.
    fn close(&mut self, _link: &mut Self::Link) {}

    // What the process shares with others.

    /// Asks whoever shares the link for a multicast group's datagrams, or for fewer. This may be refused.
    fn subscribe(_group: IpAddr, _interest: Interest, _link: &mut Self::Link) -> io::Result<()> {
        Ok(())
    }

    /// Lets senders know that the process's interest in a group has changed.
    fn announce(&mut self, group: IpAddr, before: Interest, after: Interest, link: &mut Self::Link);

    fn claim_port(port: u16, link: &mut Self::Link) -> io::Result<()>;

    fn release_port(port: u16, link: &mut Self::Link);

    // Sleep.

    fn event_fd(link: &Self::Link) -> Option<BorrowedFd<'_>>;

    fn arm_event_fd(link: &mut Self::Link) -> Sleep;

    fn handle_event_fd(link: &mut Self::Link);

    /// When housekeeping has work of the fabric's.
    fn deadline(&self) -> Instant {
        Instant::NEVER
    }

    // Statistics.

    fn count_drop(&mut self, why: Dropped);

    fn packets_out(&self) -> u64;

    /// Its own counters, and the link's.
    fn totals(&self, link: &mut Self::Link) -> Totals;
}

/// Whose turn it is to send.
pub(super) struct Turn<'a, Path> {
    /// The queue pair's index, and its number.
    pub index: usize,
    pub qpn: Qpn,
    /// The number of the queue pair that it is connected to.
    pub peer: Qpn,
    /// Without one, a connection's packets are dropped.
    pub path: &'a mut Option<Path>,
    /// How many full frames it may send, or as much as those would hold.
    pub share: u32,
}

/// Takes one queue pair's packets for a turn.
pub(super) trait Sender: Datagrams {
    fn finish(self) -> Served;
}

/// What has come of a [`Turn`].
pub(super) struct Served {
    /// How much of its share it has used.
    pub used: u32,
    /// It waits for room, and [`Fabric::resume`] will say when there is some.
    pub is_blocked: bool,
}

/// Supplies a packet's payload from bytes that are weft's own, such as a MAD.
pub(super) fn fill_with(bytes: &[u8]) -> impl FnOnce(&mut Payload) -> Result<(), Denial> {
    |payload| {
        payload.put(bytes);
        Ok(())
    }
}
