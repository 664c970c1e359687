//! The network as the queue pairs see it.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use weft_cm::ib::Route;
use weft_link::{Interest, Link, Sharing, Sleep};
use weft_net::Dropped;
use weft_os::Instant;
use weft_roce::Datagrams;
use weft_verbs::{AddressVector, Qpn};
use weft_wire::roce::{Header, Version};

use super::network::Network;
use super::path::Path;
use super::sender::FrameSender;
use crate::qp::address_of;
use crate::roce::fabric::{Fabric, Turn, fill_with};
use crate::stats::Totals;

impl Fabric for Network {
    type Link = dyn Link;
    type Path = Path;
    type Sender<'a> = FrameSender<'a>;

    #[inline(always)]
    fn now(&self) -> Instant {
        self.cx.now
    }

    #[inline(always)]
    fn set_time(&mut self, now: Instant) {
        self.cx.now = now;
    }

    fn mtu(&self) -> u16 {
        self.interface.mtu
    }

    fn find_path(&mut self, address: AddressVector, qpn: Qpn) -> Option<Path> {
        self.route(address, qpn)
    }

    #[inline(always)]
    fn local(path: &Path) -> IpAddr {
        path.local
    }

    #[inline(always)]
    fn remote(path: &Path) -> IpAddr {
        path.remote
    }

    fn doubt(&mut self, path: &Path) {
        if let Some(neighbour) = path.hop.neighbour() {
            self.solicit(neighbour);
        }
    }

    #[inline(always)]
    fn sender<'a>(&'a mut self, turn: Turn<'a, Path>, link: &'a mut Self::Link) -> FrameSender<'a> {
        FrameSender::new(self, link, turn.qpn, turn.path, turn.share)
    }

    fn send_mad(&mut self, route: &Route, header: &Header, mad: &[u8], link: &mut Self::Link) -> Result<(), Dropped> {
        let qpn = Qpn::GENERAL_SERVICES;
        let address = address_of(route, &self.interface.addresses).ok_or(Dropped::NoRoute)?;
        self.send_resolved(link);
        let path = &mut Some(self.route(address, qpn).ok_or(Dropped::NoRoute)?);

        let mut sender = FrameSender::new(self, link, qpn, path, 1);
        if !sender.has_room_for_ack() {
            return Err(Dropped::NoBuffer);
        }
        sender.send(header, mad.len() as u32, fill_with(mad)).map_err(|_| Dropped::NoBuffer)
    }

    #[inline(always)]
    fn resume(&mut self, link: &mut Self::Link, _: impl FnMut(usize)) {
        if !self.unresolved.resolved.is_empty() {
            self.send_resolved(link);
        }
    }

    #[inline(always)]
    fn has_room(&mut self, link: &mut Self::Link) -> bool {
        self.has_buffers(1, link)
    }

    #[inline(always)]
    fn flush(&mut self, link: &mut Self::Link) {
        self.cx.outbox.flush(link);
    }

    #[inline(always)]
    fn has_output(&self) -> bool {
        let outbox = &self.cx.outbox;
        outbox.waiting() > 0 || !outbox.has_spare() || !self.unresolved.resolved.is_empty()
    }

    fn has_unsent(&self) -> bool {
        self.cx.outbox.waiting() > 0 || self.unresolved.may_send_soon(self.cx.now)
    }

    fn close(&mut self, link: &mut Self::Link) {
        self.cx.outbox.close(link);
    }

    fn subscribe(group: IpAddr, interest: Interest, link: &mut Self::Link) -> io::Result<()> {
        link.subscribe(group, interest)
    }

    fn announce(&mut self, group: IpAddr, before: Interest, after: Interest, link: &mut Self::Link) {
        // A switch speaks for its processes. Version 1 is not IP, so the network floods it whatever IGMP says.
        if self.sharing == Sharing::Switch || self.version == Version::V1 {
            return;
        }

        if after == Interest::Joined {
            self.memberships.join(group, self.cx.now);
        } else if before == Interest::Joined {
            self.memberships.leave(group, self.cx.now);
        }
        self.announce_groups(link);
    }

    fn claim_port(port: u16, link: &mut Self::Link) -> io::Result<()> {
        link.claim_port(port)
    }

    fn release_port(port: u16, link: &mut Self::Link) {
        link.release_port(port);
    }

    fn event_fd(link: &Self::Link) -> Option<BorrowedFd<'_>> {
        link.event_fd()
    }

    fn arm_event_fd(link: &mut Self::Link) -> Sleep {
        link.arm_event_fd()
    }

    fn handle_event_fd(link: &mut Self::Link) {
        link.handle_event_fd();
    }

    fn deadline(&self) -> Instant {
        self.unresolved.deadline().min(self.memberships.deadline())
    }

    #[inline(always)]
    fn count_drop(&mut self, why: Dropped) {
        self.cx.count_drop(why);
    }

    #[inline(always)]
    fn packets_out(&self) -> u64 {
        self.packets_out
    }

    fn totals(&self, link: &mut Self::Link) -> Totals {
        let link = link.counters();
        Totals { drops: self.cx.drops, ..Totals::default() }
            .with("link_drops", link.dropped)
            .with("handed_over", link.handed_over)
    }
}
