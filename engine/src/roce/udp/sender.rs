//! Puts one queue pair's packets in the outbox.

use weft_net::Dropped;
use weft_roce::{Datagrams, Payload};
use weft_verbs::{Denial, Destination, Qpn};
use weft_wire::roce::{Header, Service};

use super::message::Target;
use super::state::Udp;
use crate::roce::ends::Ends;
use crate::roce::fabric::{Sender, Served, Turn};

/// So many packets count as one frame of a share, which then fills a batch.
const PACKETS_PER_FRAME: u32 = 2;

/// A queue pair's turn at the outbox.
pub(in crate::roce) struct DatagramSender<'a> {
    udp: &'a mut Udp,
    /// Without them, packets are dropped.
    ends: Option<Ends>,
    /// It is found for the first packet to those ends.
    target: Option<Target>,
    share: u32,
    /// How many more packets it may send.
    budget: u32,
}

impl<'a> DatagramSender<'a> {
    #[inline(always)]
    pub(super) fn new(udp: &'a mut Udp, turn: Turn<'a, Ends>) -> Self {
        Self { udp, ends: *turn.path, target: None, share: turn.share, budget: turn.share * PACKETS_PER_FRAME }
    }

    #[inline(never)]
    fn find_target(&mut self, qpn: Qpn, service: Service) -> Option<Target> {
        let port = self.udp.dialect.port_of(qpn)?;
        Some(self.udp.target(self.ends.as_ref()?, port, service))
    }
}

impl Sender for DatagramSender<'_> {
    #[inline(always)]
    fn finish(self) -> Served {
        // No flush follows the last ACK of a queue pair that leaves, which has no share.
        if self.share == 0 {
            self.udp.outbox.flush(self.udp.port.now);
        }
        Served { used: self.share - self.budget / PACKETS_PER_FRAME, is_blocked: false }
    }
}

impl Datagrams for DatagramSender<'_> {
    #[inline(always)]
    fn room(&mut self) -> u32 {
        if self.budget > 0 && self.udp.outbox.make_room(self.udp.port.now) { self.budget } else { 0 }
    }

    #[inline(always)]
    fn has_room_for_ack(&mut self) -> bool {
        self.udp.outbox.make_room(self.udp.port.now)
    }

    fn direct(&mut self, to: &Destination) {
        self.ends = self.udp.port.gids.ends_of(&to.address);
        self.target = None;
    }

    #[inline(always)]
    fn send(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(&mut Payload) -> Result<(), Denial>,
    ) -> Result<(), Denial> {
        self.budget = self.budget.saturating_sub(1);
        if self.target.is_none() {
            self.target = self.find_target(Qpn(header.qpn), header.service);
        }

        let (Some(ends), Some(target)) = (&self.ends, &self.target) else {
            self.udp.port.count_drop(Dropped::NoRoute);
            return Ok(());
        };
        self.udp.send(ends, target, header, len as usize, fill)
    }
}
