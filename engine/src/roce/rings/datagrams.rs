//! Sends datagrams: to a queue pair, to a multicast group, or to a connection manager.

use weft_cm::slot;
use weft_link::steering::engine_for_qpn;
use weft_local::{LocalLink, Reach};
use weft_net::Dropped;
use weft_roce::Payload;
use weft_verbs::{Denial, Destination, Qpn};
use weft_wire::mad::{self, Recipient};
use weft_wire::roce::Header;

use super::record::{self, LONGEST_DATAGRAM};
use super::state::{Rings, announce, reach_qp};
use super::waiting::Waiter;
use crate::roce::ends::Ends;

impl Rings {
    /// Finds the receivers of a UD queue pair's next datagram.
    pub(super) fn direct(&mut self, to: &Destination, link: &mut LocalLink) -> Option<Ends> {
        self.receivers.clear();
        let ends = self.port.gids.ends_of(&to.address).filter(|_| !self.port.is_down)?;

        if ends.destination.is_multicast() {
            link.reach_group(ends.destination, &mut self.receivers);
        } else {
            self.receivers.extend(reach_qp(to.qpn, link));
        }
        Some(ends)
    }

    /// The same for a MAD. One that no process takes goes to our own manager, which refuses it as any other would.
    pub(super) fn direct_mad(&mut self, mad: &[u8], link: &mut LocalLink) {
        self.receivers.clear();
        if self.port.is_down {
            return;
        }

        let port = match mad::recipient(mad) {
            Ok(Recipient::Service(service)) => Some(service.port),
            Ok(Recipient::Id(id)) => slot::port_of_id(id),
            Ok(Recipient::Everyone) => return self.receivers.extend(link.channels()),
            Ok(Recipient::ForeignService) | Err(_) => None,
        };

        let manager = |engines| engine_for_qpn(Qpn::GENERAL_SERVICES.0, engines);
        match port.map_or(Reach::Refused, |port| link.reach_nth_engine(port, manager)) {
            Reach::Channel(channel) => self.receivers.push(channel),
            Reach::Refused => self.receivers.push(LocalLink::TO_SELF),
            Reach::Later => {}
        }
    }

    /// Whether the datagram can go now. If not, its queue pair waits for a receiver to read.
    pub(super) fn has_room_for_datagram(&mut self, waiter: Waiter, link: &mut LocalLink) -> bool {
        for &channel in &self.receivers {
            if link.reserve(channel, LONGEST_DATAGRAM).is_none() && !self.peers.is_stuck(channel, link, self.port.now) {
                self.peers.wait(channel, waiter);
                return false;
            }
        }
        true
    }

    /// Gives each receiver that has room a copy.
    pub(super) fn send_datagram(
        &mut self,
        ends: &Ends,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut Payload) -> Result<(), Denial>,
        link: &mut LocalLink,
    ) -> Result<(), Denial> {
        let (place, size) = record::write_datagram(ends, header, len, &mut self.datagram[..]);
        fill(&mut Payload::new(place))?;
        if let Some(capture) = &mut self.port.capture {
            capture.record_packet(ends, header, place);
        }
        self.port.packets_out += 1;

        if self.receivers.is_empty() && !ends.destination.is_multicast() {
            self.port.count_drop(Dropped::NoRoute);
        }
        while let Some(channel) = self.receivers.pop() {
            let Some(room) = link.reserve(channel, size) else {
                self.port.count_drop(Dropped::NoBuffer);
                continue;
            };
            room.copy_from_slice(&self.datagram[..size]);
            link.publish(channel, record::datagram_header(ends), size);
            announce(channel, link);
        }
        Ok(())
    }
}
