//! A packet that the fabric has found intact goes to its queue pair.

use std::net::IpAddr;

use weft_net::Dropped;
use weft_roce::Discard;
use weft_verbs::Qpn;
use weft_wire::roce::{GRH_SIZE, Header, Version};

use super::fabric::Fabric;
use super::stack::Stack;

/// A UD packet, for one of our addresses or for a group.
pub(super) struct Datagram<'a> {
    pub version: Version,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Its network header, as its receiver gets it.
    pub grh: [u8; GRH_SIZE],
    pub header: &'a Header,
    pub payload: &'a [u8],
}

impl<F: Fabric> Stack<F> {
    /// Gives a packet from a network to the connected queue pair that it names, if the addresses are that one's.
    #[inline(always)]
    pub fn deliver_connected(
        &mut self,
        (source, destination): (IpAddr, IpAddr),
        header: &Header,
        payload: &[u8],
        is_congested: bool,
    ) -> Result<(), Dropped> {
        let index = self.qps.look_up(Qpn(header.qpn)).ok_or(Dropped::NoConnection)?;
        let path = self.qps[index].path.as_ref().ok_or(Dropped::NoConnection)?;
        if source != F::remote(path) || destination != F::local(path) {
            return Err(Dropped::NoConnection);
        }

        let result = self.deliver_packet(index, header, payload, is_congested);
        self.follow_up(index);
        result
    }

    /// Gives a connected queue pair a packet from its peer. [`Self::follow_up`] must come after the last.
    #[inline(always)]
    pub fn deliver_packet(
        &mut self,
        index: usize,
        header: &Header,
        payload: &[u8],
        is_congested: bool,
    ) -> Result<(), Dropped> {
        let result = self.with_qp(
            index,
            #[inline(always)]
            |qp, cx| qp.handle_packet(header, payload, is_congested, cx),
        );
        result.map_err(reason)
    }

    pub fn deliver_datagram(&mut self, datagram: &Datagram) -> Result<(), Dropped> {
        let &Datagram { version, source, destination, header, payload, .. } = datagram;
        match (Qpn(header.qpn), destination.is_multicast()) {
            (Qpn::MULTICAST, true) => self.deliver_to_group(datagram),
            (_, true) => Err(Dropped::NotOurs),
            (Qpn::GENERAL_SERVICES, false) => self.receive_mad(source, destination, version, header, payload),
            (qpn, false) => {
                let index = self.qps.look_up(qpn).ok_or(Dropped::NoConnection)?;
                self.deliver_to(index, datagram)
            }
        }
    }

    /// Every engine gets the datagram, and gives each of its own members a copy.
    fn deliver_to_group(&mut self, datagram: &Datagram) -> Result<(), Dropped> {
        let mut least = 0;
        while let Some(index) = self.groups.next_member(datagram.destination, least) {
            if let Err(why) = self.deliver_to(index, datagram) {
                self.fabric.count_drop(why);
            }
            least = index + 1;
        }

        let has_members = least > 0;
        if has_members { Ok(()) } else { Err(Dropped::NotOurs) }
    }

    fn deliver_to(&mut self, index: usize, Datagram { header, grh, payload, .. }: &Datagram) -> Result<(), Dropped> {
        self.with_qp(index, |qp, cx| qp.handle_datagram(header, grh, payload, cx)).map_err(reason)
    }
}

/// The name under which a packet that its queue pair has discarded is counted.
#[cold]
fn reason(discard: Discard) -> Dropped {
    match discard {
        Discard::NotReady => Dropped::NoConnection,
        Discard::Sequence => Dropped::OutOfWindow,
        Discard::Invalid => Dropped::Malformed,
        Discard::Key => Dropped::BadKey,
        Discard::NoReceive => Dropped::NoReceive,
    }
}
