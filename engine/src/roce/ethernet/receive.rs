//! A frame arrives: its ICRC is checked, and it finds its queue pair.

use std::net::IpAddr;

use weft_link::{Incoming, Sharing};
use weft_net::{Dropped, Packet};
use weft_wire::cache::prefetch;
use weft_wire::roce::{Arrival, Header, Service, common_opcodes};
use weft_wire::{Mac, ethernet};

use super::network::Network;
use super::path::Hop;
use crate::roce::deliver::Datagram;
use crate::roce::stack::Stack;

impl Stack<Network> {
    /// Takes a burst of frames.
    #[inline]
    pub(super) fn receive_frames(&mut self, frames: &[Incoming]) {
        self.frames_in += frames.len() as u64;
        self.has_unpublished |= !frames.is_empty();

        for (number, frame) in frames.iter().enumerate() {
            if let Some(next) = frames.get(number + 1) {
                // A burst is larger than the first-level cache.
                prefetch(next.bytes(), 0);
                prefetch(next.bytes(), 64);
            }
            if let Err(why) = self.receive_frame(frame.bytes()) {
                self.fabric.cx.count_drop(why);
            }
        }
    }

    /// The compiler makes a copy of the way in for each of the commonest packets, in which most steps fall away.
    #[inline(always)]
    fn receive_frame(&mut self, frame: &[u8]) -> Result<(), Dropped> {
        use common_opcodes::*;

        let interface = &self.fabric.interface;
        let packet = ethernet::Header::strip_ipv4(frame, &interface.mac, interface.vlan).unwrap_or_default();
        let result = match Arrival::peek_plain_opcode(packet) {
            _ if !self.cx.fast_paths.small_messages => None,
            Some(SEND_ONLY) => self.receive_plain::<SEND_ONLY>(packet),
            Some(WRITE_ONLY) => self.receive_plain::<WRITE_ONLY>(packet),
            Some(ACKNOWLEDGE) => self.receive_plain::<ACKNOWLEDGE>(packet),
            Some(SEND_MIDDLE) => self.receive_plain::<SEND_MIDDLE>(packet),
            Some(WRITE_MIDDLE) => self.receive_plain::<WRITE_MIDDLE>(packet),
            Some(READ_MIDDLE) => self.receive_plain::<READ_MIDDLE>(packet),
            _ => None,
        };
        result.unwrap_or_else(|| self.receive_any(frame))
    }

    /// Takes an IPv4 packet that has this opcode, if it is plain RoCE.
    #[inline(never)]
    fn receive_plain<const OPCODE: u8>(&mut self, packet: &[u8]) -> Option<Result<(), Dropped>> {
        Some(self.receive_packet(&Arrival::parse_plain(packet)?, OPCODE))
    }

    #[inline(never)]
    fn receive_any(&mut self, frame: &[u8]) -> Result<(), Dropped> {
        match self.fabric.interface.parse_roce(frame)? {
            Some(arrival)
                if arrival.source == arrival.destination && self.is_datagram_from_outside(frame, &arrival) =>
            {
                Err(Dropped::NotOurs)
            }
            Some(arrival) => self.receive_packet(&arrival, arrival.transport()[0]),
            None => self.receive_other(frame),
        }
    }

    /// With our own address as its source, such a one would reach a listener that is only for this host.
    fn is_datagram_from_outside(&self, frame: &[u8], arrival: &Arrival) -> bool {
        let is_ours = ethernet::Header::parse(frame).is_ok_and(|(outer, _)| outer.source == self.fabric.interface.mac);
        !is_ours && Header::parse(arrival.transport()).is_ok_and(|(header, _)| header.service == Service::Ud)
    }

    #[inline(always)]
    fn receive_packet(&mut self, arrival: &Arrival, opcode: u8) -> Result<(), Dropped> {
        if arrival.version() != self.fabric.version {
            return Err(Dropped::NotOurs);
        }
        // Nothing of a damaged packet is believed, and none of it reaches registered memory.
        if !arrival.is_intact_with(&mut self.fabric.icrcs_in) {
            return Err(Dropped::Checksum);
        }

        let (header, payload) = Header::parse_with_opcode(opcode, arrival.transport())?;
        if !header.is_in_default_partition() {
            return Err(Dropped::BadKey);
        }
        match header.service {
            Service::Rc | Service::Uc => {
                self.deliver_connected((arrival.source, arrival.destination), &header, payload, arrival.is_congested)
            }
            Service::Ud => self.receive_datagram(arrival, &header, payload),
        }
    }

    #[inline(never)]
    fn receive_datagram(&mut self, arrival: &Arrival, header: &Header, payload: &[u8]) -> Result<(), Dropped> {
        let &Arrival { source, destination, .. } = arrival;
        if !destination.is_multicast() && !self.fabric.interface.owns(destination) {
            return Err(Dropped::NotOurs);
        }

        let (version, grh) = (arrival.version(), arrival.grh());
        self.deliver_datagram(&Datagram { version, source, destination, grh, header, payload })
    }

    /// ARP, neighbour discovery, ICMP and IGMP, which every engine sees, and what is for other protocols.
    #[cold]
    fn receive_other(&mut self, frame: &[u8]) -> Result<(), Dropped> {
        let network = &mut self.fabric;
        if let Some(message) = network.interface.parse_membership(frame) {
            network.memberships.handle(message, network.cx.now);
            return Ok(());
        }
        let packet = network.interface.classify(frame)?;

        // On a shared link another process answers them.
        if self.cx.index == 0 && network.sharing == Sharing::Owned {
            network.cx.reply(&network.interface, &packet);
        }

        match packet {
            Packet::Neighbour { address, mac: Some(mac), asks } => {
                if network.neighbours.learn(address, mac, asks.is_some(), network.cx.now) {
                    self.redirect(address, mac);
                }
                Ok(())
            }
            // A client on iWARP then fails at once.
            Packet::Segment(segment) if network.interface.owns(segment.tuple.local) && segment.is_intact() => {
                network.cx.send_frame(|frame| network.interface.write_reset_for(&segment, frame));
                Err(Dropped::NoConnection)
            }
            Packet::Segment(_) | Packet::Datagram(_) => Err(Dropped::NoConnection),
            _ => Ok(()),
        }
    }

    /// Points all that goes through a neighbour at its hardware address.
    fn redirect(&mut self, neighbour: IpAddr, mac: Mac) {
        self.fabric.unresolved.resolve(neighbour, mac);
        for path in self.qps.paths_mut().filter(|path| path.hop.neighbour() == Some(neighbour)) {
            path.envelope.set_destination(mac);
            path.hop = Hop::Resolved(neighbour);
        }
    }
}
