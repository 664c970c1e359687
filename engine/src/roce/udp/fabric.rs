//! The kernel's UDP as the queue pairs see it.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use weft_cm::ib::Route;
use weft_link::{Interest, Sleep};
use weft_net::Dropped;
use weft_os::Instant;
use weft_verbs::{AddressVector, Qpn};
use weft_wire::roce::Header;

use super::dialect::Dialect;
use super::sender::DatagramSender;
use super::sockets::Sockets;
use super::state::{Inlet, Udp};
use crate::roce::ends::Ends;
use crate::roce::fabric::{Fabric, Turn, fill_with};
use crate::stats::Totals;

impl Fabric for Udp {
    type Link = Inlet;
    type Path = Ends;
    type Sender<'a> = DatagramSender<'a>;

    #[inline(always)]
    fn now(&self) -> Instant {
        self.port.now
    }

    #[inline(always)]
    fn set_time(&mut self, now: Instant) {
        self.port.now = now;
    }

    fn mtu(&self) -> u16 {
        self.mtu
    }

    fn find_path(&mut self, address: AddressVector, _: Qpn) -> Option<Ends> {
        self.port.gids.ends_of(&address)
    }

    #[inline(always)]
    fn local(path: &Ends) -> IpAddr {
        path.source
    }

    #[inline(always)]
    fn remote(path: &Ends) -> IpAddr {
        path.destination
    }

    fn advice_on_silence(&self) -> Option<&'static str> {
        Some(match self.dialect {
            Dialect::Slots => "open its UDP port, and 20480 to 21503 both ways; through NAT, use --transport iwarp",
            Dialect::Standard => "open UDP port 4791 both ways; through NAT, use --transport iwarp",
        })
    }

    #[inline(always)]
    fn sender<'a>(&'a mut self, turn: Turn<'a, Ends>, _: &'a mut Inlet) -> DatagramSender<'a> {
        DatagramSender::new(self, turn)
    }

    fn send_mad(&mut self, route: &Route, header: &Header, mad: &[u8], _: &mut Inlet) -> Result<(), Dropped> {
        let port = self.mad_ports.port_of(mad, self.dialect).ok_or(Dropped::NoRoute)?;
        if !self.outbox.make_room(self.port.now) {
            return Err(Dropped::NoBuffer);
        }

        let ends = Ends::of(route);
        let target = self.target(&ends, port, header.service);
        self.send(&ends, &target, header, mad.len(), fill_with(mad)).map_err(|_| Dropped::NoBuffer)
    }

    #[inline(always)]
    fn resume(&mut self, _: &mut Inlet, _: impl FnMut(usize)) {}

    #[inline(always)]
    fn has_room(&mut self, _: &mut Inlet) -> bool {
        self.outbox.make_room(self.port.now)
    }

    #[inline(always)]
    fn flush(&mut self, _: &mut Inlet) {
        self.outbox.flush(self.port.now);
    }

    #[inline(always)]
    fn has_output(&self) -> bool {
        !self.outbox.is_empty()
    }

    fn has_unsent(&self) -> bool {
        self.has_output()
    }

    fn subscribe(group: IpAddr, interest: Interest, link: &mut Inlet) -> io::Result<()> {
        match &mut link.sockets {
            Some(sockets) if interest != Interest::None => sockets.join(group),
            _ => Ok(()),
        }
    }

    /// The kernel speaks IGMP and MLD for its sockets.
    fn announce(&mut self, group: IpAddr, _: Interest, after: Interest, link: &mut Inlet) {
        if let Some(sockets) = link.sockets.as_mut().filter(|_| after == Interest::None) {
            sockets.leave(group);
        }
    }

    fn claim_port(port: u16, link: &mut Inlet) -> io::Result<()> {
        link.sockets.as_mut().map_or(Ok(()), |sockets| sockets.claim_port(port))
    }

    fn release_port(port: u16, link: &mut Inlet) {
        link.sockets.iter_mut().for_each(|sockets| sockets.release_port(port));
    }

    fn event_fd(link: &Inlet) -> Option<BorrowedFd<'_>> {
        link.sockets.as_ref().map(Sockets::event_fd)
    }

    fn arm_event_fd(link: &mut Inlet) -> Sleep {
        if link.sockets.as_mut().is_some_and(Sockets::arm) { Sleep::UntilEvent } else { Sleep::Briefly }
    }

    /// The housekeeping that follows does all that is needed.
    fn handle_event_fd(_: &mut Inlet) {}

    fn deadline(&self) -> Instant {
        self.outbox.deadline()
    }

    fn count_drop(&mut self, why: Dropped) {
        self.port.count_drop(why);
    }

    #[inline(always)]
    fn packets_out(&self) -> u64 {
        self.port.packets_out
    }

    fn totals(&self, link: &mut Inlet) -> Totals {
        let mut drops = self.port.drops;
        drops[Dropped::NoRoute as usize] += self.outbox.refusals;
        let unreceived = link.sockets.as_ref().map_or(0, |sockets| sockets.overflows.into());

        Totals { drops, ..Totals::default() }
            .with("link_drops", self.outbox.overflows + self.handover.dropped + unreceived)
            .with("handed_over", self.handover.passed)
    }
}
