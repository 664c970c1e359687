//! What lies between one engine's queue pairs and the sockets.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use weft_link::OpenError;
use weft_roce::Payload;
use weft_verbs::Denial;
use weft_wire::digest;
use weft_wire::ip::Ecn;
use weft_wire::roce::{Header, Kind, Service, pad_size};

use super::detour::Detour;
use super::dialect::{CRC_SIZE, Dialect, MadPorts};
use super::handover::Handover;
use super::message::Target;
use super::outbox::{LONGEST_DATAGRAM, Outbox};
use super::socket::Socket;
use super::sockets::Sockets;
use crate::carrier::Cx;
use crate::roce::ends::Ends;
use crate::roce::port::Port;

/// The bits of a traffic class that are ECN's.
pub(super) const ECN_BITS: u8 = 3;

/// What an engine receives from. Only the first has the sockets.
pub(in crate::roce) struct Inlet {
    pub(super) sockets: Option<Sockets>,
}

/// The kernel's UDP as a fabric.
pub(in crate::roce) struct Udp {
    pub(super) port: Port,
    pub(super) mtu: u16,
    pub(super) dialect: Dialect,
    pub(super) outbox: Outbox,
    pub(super) handover: Handover,
    pub(super) mad_ports: MadPorts,
    /// The indices of the interfaces that have our addresses, as far as those have been needed.
    interfaces: BTreeMap<IpAddr, u32>,
    /// The traffic class that 0 stands for.
    tos: u8,
    /// What RC's packets say of congestion.
    ecn: Ecn,
}

impl Udp {
    pub(super) fn new(
        cx: &Cx,
        socket: Arc<Socket>,
        handover: Handover,
        dialect: Dialect,
        mtu: u16,
    ) -> Result<Self, OpenError> {
        Ok(Self {
            port: Port::new(cx, LONGEST_DATAGRAM)?,
            mtu,
            dialect,
            outbox: Outbox::new(Detour::new(socket, cx.settings.clone(), dialect), dialect),
            handover,
            mad_ports: MadPorts::default(),
            interfaces: BTreeMap::new(),
            tos: cx.settings.tos,
            ecn: if cx.settings.ecn { Ecn::Capable } else { Ecn::NotCapable },
        })
    }

    /// What the kernel must know of a service's packets for a port.
    #[inline(always)]
    pub(super) fn target(&mut self, ends: &Ends, port: u16, service: Service) -> Target {
        let is_group = ends.destination.is_multicast();
        let needs_interface = |address| matches!(address, IpAddr::V6(it) if is_group || it.is_unicast_link_local());
        let is_scoped = needs_interface(ends.source) || needs_interface(ends.destination);

        let class = if ends.traffic_class == 0 { self.tos } else { ends.traffic_class };
        // Only RC slows down for a mark. Its ACKs say the same, so that they can share a batch with its data.
        let ecn = if service == Service::Rc { self.ecn } else { Ecn::NotCapable };
        Target {
            source: ends.source,
            destination: SocketAddr::new(ends.destination, port),
            interface: if is_scoped { self.interface_of(ends.source) } else { 0 },
            traffic_class: class & !ECN_BITS | ecn as u8,
            hop_limit: is_group.then_some(ends.hop_limit.max(1)),
        }
    }

    #[cold]
    fn interface_of(&mut self, address: IpAddr) -> u32 {
        if !self.interfaces.contains_key(&address) {
            self.interfaces = self.outbox.socket().interfaces().collect();
        }
        self.interfaces.get(&address).copied().unwrap_or(0)
    }

    /// Queues a packet with a payload of `len` bytes, unless `fill` fails to supply them. The outbox must have room.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        ends: &Ends,
        target: &Target,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut Payload) -> Result<(), Denial>,
    ) -> Result<(), Denial> {
        let source = SocketAddr::new(target.source, self.outbox.socket().port());
        let place = self.outbox.place();
        let payload_at = header.write(len, place);
        let pad_at = payload_at + len;
        let crc_at = pad_at + pad_size(len);

        let mut crc = self.dialect.begin_crc(source, target.destination, &place[..payload_at], crc_at);
        let mut payload = Payload::with_icrc(&mut place[payload_at..pad_at], crc);
        fill(&mut payload)?;
        crc = payload.icrc();

        if crc_at > pad_at {
            place[pad_at..crc_at].fill(0);
            crc = digest::crc32(crc, &place[pad_at..crc_at]);
        }
        place[crc_at..crc_at + CRC_SIZE].copy_from_slice(&crc.to_le_bytes());

        if let Some(capture) = &mut self.port.capture {
            capture.record_packet(ends, header, &place[payload_at..pad_at]);
        }
        match header.kind {
            _ if self.port.is_down => {}
            Kind::Acknowledge(_) => self.outbox.push_ack(target),
            _ => self.outbox.push(target, crc_at + CRC_SIZE),
        }
        self.port.packets_out += 1;
        Ok(())
    }
}
