//! What the sockets bring: packets, and ICMP's word that nobody has a port.

use weft_net::Dropped;
use weft_wire::ip::Ecn;
use weft_wire::mad::{self, Mad};
use weft_wire::roce::common_opcodes::{SEND_MIDDLE, WRITE_MIDDLE};
use weft_wire::roce::{Header, Service, Version};

use super::dialect::CRC_SIZE;
use super::message::Origin;
use super::outbox::LONGEST_DATAGRAM;
use super::state::{ECN_BITS, Inlet, Udp};
use super::trailer;
use crate::events::PortEvent;
use crate::roce::carrier::Input;
use crate::roce::deliver::Datagram;
use crate::roce::ends::Ends;
use crate::roce::stack::Stack;

/// How many of the messages that were handed over one turn takes.
const PARCELS_PER_TURN: usize = 8;

impl Input<Udp> for Stack<Udp> {
    #[inline(always)]
    fn receive(&mut self, link: &mut Inlet) -> bool {
        let Some(sockets) = &mut link.sockets else { return self.receive_parcels() };
        sockets.receive(|origin, bytes| {
            if origin.is_refusal {
                return self.receive_refusal(origin, bytes);
            }
            self.fabric.handover.pass_on(origin, bytes);
            self.receive_message(origin, bytes);
        })
    }

    fn attend_to_link(&mut self, link: &mut Inlet) {
        link.sockets.iter_mut().for_each(|sockets| sockets.look_everywhere());
        self.fabric.outbox.handle_timeout(self.now());
    }

    fn set_port_down(&mut self, _: &mut Box<Inlet>, is_down: bool) {
        self.fabric.port.is_down = is_down;
        self.cx.report_port(if is_down { PortEvent::Down } else { PortEvent::Up });
    }
}

impl Stack<Udp> {
    fn receive_parcels(&mut self) -> bool {
        for taken in 0..PARCELS_PER_TURN {
            let Some((origin, bytes)) = self.fabric.handover.take() else { return taken > 0 };
            self.receive_message(&origin, &bytes);
        }
        true
    }

    #[inline(never)]
    fn receive_message(&mut self, origin: &Origin, bytes: &[u8]) {
        if self.fabric.port.is_down {
            return;
        }
        self.has_unpublished = true;

        for datagram in bytes.chunks(origin.segment) {
            if !self.fabric.handover.is_ours(datagram) {
                continue;
            }

            let (packet, ack) = trailer::split(datagram);
            // The compiler makes a copy of the way in for each of the commonest packets, in which most steps fall away.
            match packet[0] {
                SEND_MIDDLE => self.receive_packet(origin, SEND_MIDDLE, packet),
                WRITE_MIDDLE => self.receive_packet(origin, WRITE_MIDDLE, packet),
                _ => self.receive_any_packet(origin, packet),
            }
            if let Some(ack) = ack {
                self.receive_any_packet(origin, ack);
            }
        }
    }

    #[inline(never)]
    fn receive_any_packet(&mut self, origin: &Origin, packet: &[u8]) {
        self.receive_packet(origin, packet[0], packet);
    }

    #[inline(always)]
    fn receive_packet(&mut self, origin: &Origin, opcode: u8, packet: &[u8]) {
        self.frames_in += 1;
        if let Err(why) = self.check_and_deliver(origin, opcode, packet) {
            self.fabric.port.count_drop(why);
        }
    }

    #[inline(always)]
    fn check_and_deliver(&mut self, origin: &Origin, opcode: u8, datagram: &[u8]) -> Result<(), Dropped> {
        if datagram.len() > LONGEST_DATAGRAM {
            return Err(Dropped::Malformed);
        }
        // Nothing of a damaged packet is believed, and none of it reaches registered memory.
        let packet = self.fabric.dialect.check(datagram, origin.source, origin.destination).ok_or(Dropped::Checksum)?;
        let (header, payload) = Header::parse_with_opcode(opcode, packet)?;
        if self.fabric.port.capture.is_some() {
            self.record(origin, &header, payload);
        }

        match header.service {
            _ if !header.is_in_default_partition() => Err(Dropped::BadKey),
            Service::Rc | Service::Uc => {
                let is_congested = origin.traffic_class & ECN_BITS == Ecn::Congested as u8;
                self.deliver_connected((origin.source.ip(), origin.destination.ip()), &header, payload, is_congested)
            }
            Service::Ud => self.receive_datagram(origin, &header, payload, packet.len()),
        }
    }

    /// `len` is that of its transport headers, payload and pad.
    #[inline(never)]
    fn receive_datagram(
        &mut self,
        origin: &Origin,
        header: &Header,
        payload: &[u8],
        len: usize,
    ) -> Result<(), Dropped> {
        let ends @ Ends { source, destination, .. } = ends_of(origin).ok_or(Dropped::Malformed)?;
        let grh = ends.envelope().grh(len);
        self.deliver_datagram(&Datagram { version: Version::V2, source, destination, grh, header, payload })
    }

    /// What the process has sent to itself is in the capture already.
    #[cold]
    fn record(&mut self, origin: &Origin, header: &Header, payload: &[u8]) {
        let is_own =
            origin.source.ip() == origin.destination.ip() && origin.source.port() == self.fabric.outbox.socket().port();
        if let (Some(capture), Some(ends), false) = (&mut self.fabric.port.capture, ends_of(origin), is_own) {
            capture.record_packet(&ends, header, payload);
        }
    }

    /// If a MAD of ours has found no process, our manager gets the answer that any other would have given.
    #[cold]
    fn receive_refusal(&mut self, origin: &Origin, quote: &[u8]) {
        let packet = &quote[..quote.len().saturating_sub(CRC_SIZE)];
        let Ok((header @ Header { qpn: mad::QPN, .. }, payload)) = Header::parse(packet) else { return };
        let Some(refusal) = Mad::parse(payload).ok().and_then(|mad| mad.refusal()) else { return };

        // ICMP's message has come to the address that the MAD left from.
        let (peer, own) = (origin.source.ip(), origin.destination.ip());
        if let Err(why) = self.receive_mad(peer, own, Version::V2, &header, &refusal.to_bytes()) {
            self.fabric.port.count_drop(why);
        }
    }
}

/// `None` for an IPv6 packet with one address that stands for IPv4.
fn ends_of(&Origin { source, destination, hop_limit, traffic_class, .. }: &Origin) -> Option<Ends> {
    let ends = Ends { source: source.ip(), destination: destination.ip(), hop_limit, traffic_class, flow_label: 0 };
    (source.is_ipv4() == destination.is_ipv4()).then_some(ends)
}
