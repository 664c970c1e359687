//! The local link as the queue pairs see it.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use weft_cm::ib::Route;
use weft_link::{Interest, Sleep};
use weft_local::{Attention, LocalLink};
use weft_net::Dropped;
use weft_os::Instant;
use weft_verbs::{AddressVector, Qpn};
use weft_wire::roce::Header;

use super::record::{MTU, PACKET_SIZE};
use super::sender::RecordSender;
use super::state::{Path, Rings};
use crate::roce::ends::Ends;
use crate::roce::fabric::{Fabric, Turn, fill_with};
use crate::stats::Totals;

impl Fabric for Rings {
    type Link = LocalLink;
    type Path = Path;
    type Sender<'a> = RecordSender<'a>;

    /// No frames run out while it does not receive.
    const PACKETS_BETWEEN_TURNS: u64 = 1024;

    #[inline(always)]
    fn now(&self) -> Instant {
        self.port.now
    }

    #[inline(always)]
    fn set_time(&mut self, now: Instant) {
        self.port.now = now;
    }

    fn mtu(&self) -> u16 {
        MTU
    }

    fn packet_size(_: u16) -> u16 {
        PACKET_SIZE
    }

    fn find_path(&mut self, address: AddressVector, _: Qpn) -> Option<Path> {
        self.port.gids.ends_of(&address).map(Path::new)
    }

    #[inline(always)]
    fn local(path: &Path) -> IpAddr {
        path.ends.source
    }

    #[inline(always)]
    fn remote(path: &Path) -> IpAddr {
        path.ends.destination
    }

    /// An adapter goes on answering while its program is stopped or has no CPU. So such a peer is never given up.
    fn is_held_up(&self, index: usize, path: &Path, link: &LocalLink) -> bool {
        let Some(peer) = path.peer.filter(|&peer| self.peers.is_open(peer)) else { return false };
        let is_unread = link.read_position(peer.channel) < path.position;
        is_unread || self.peers.is_waiting(peer, index) || self.may_be_behind_others(path, link)
    }

    #[inline(always)]
    fn sender<'a>(&'a mut self, turn: Turn<'a, Path>, link: &'a mut LocalLink) -> RecordSender<'a> {
        RecordSender::new(self, link, turn)
    }

    fn send_mad(&mut self, route: &Route, header: &Header, mad: &[u8], link: &mut LocalLink) -> Result<(), Dropped> {
        let ends = Ends::of(route);
        self.direct_mad(mad, link);
        self.send_datagram(&ends, header, mad.len(), fill_with(mad), link).map_err(|_| Dropped::NoBuffer)
    }

    #[inline(always)]
    fn resume(&mut self, link: &mut LocalLink, unblock: impl FnMut(usize)) {
        if self.peers.has_waiting() {
            self.peers.resume(link, self.port.now, unblock);
        }
    }

    #[inline(always)]
    fn has_output(&self) -> bool {
        self.peers.has_waiting()
    }

    fn announce(&mut self, group: IpAddr, before: Interest, after: Interest, link: &mut LocalLink) {
        if before == Interest::None {
            self.groups.insert(group);
        } else if after == Interest::None {
            self.groups.remove(group);
        }
        link.speak_roce(&self.groups);
    }

    fn claim_port(port: u16, link: &mut LocalLink) -> io::Result<()> {
        link.claim_port(port)
    }

    fn release_port(port: u16, link: &mut LocalLink) {
        link.release_port(port);
    }

    fn event_fd(link: &LocalLink) -> Option<BorrowedFd<'_>> {
        Some(link.event_fd())
    }

    fn arm_event_fd(link: &mut LocalLink) -> Sleep {
        link.set_attention(Attention::Asleep);
        if link.has_input() { Sleep::Not } else { Sleep::UntilEvent }
    }

    fn handle_event_fd(link: &mut LocalLink) {
        link.handle_event_fd();
    }

    fn count_drop(&mut self, why: Dropped) {
        self.port.count_drop(why);
    }

    #[inline(always)]
    fn packets_out(&self) -> u64 {
        self.port.packets_out
    }

    fn totals(&self, _: &mut LocalLink) -> Totals {
        Totals { drops: self.port.drops, ..Totals::default() }
    }
}
