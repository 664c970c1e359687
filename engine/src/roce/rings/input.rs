//! What the link brings: records, and the news that a process has gone.

use weft_cm::slot;
use weft_local::{ChannelId, LocalLink, Received, Record};
use weft_net::Dropped;
use weft_wire::roce::common_opcodes::{SEND_ONLY, WRITE_ONLY};
use weft_wire::roce::{Header, Service, Version};

use super::record::{self, CONNECTED, DATAGRAM};
use super::state::Rings;
use crate::events::PortEvent;
use crate::roce::carrier::Input;
use crate::roce::deliver::Datagram;
use crate::roce::stack::Stack;

impl Input<Rings> for Stack<Rings> {
    #[inline(always)]
    fn receive(&mut self, link: &mut LocalLink) -> bool {
        let received = link.receive(|channel, record| self.receive_record(channel, record));
        if link.has_ended() {
            self.remove_ended_channels(link);
        }
        received != Received::Nothing
    }

    fn attend_to_link(&mut self, link: &mut LocalLink) {
        link.do_housekeeping();
    }

    fn set_port_down(&mut self, _: &mut Box<LocalLink>, is_down: bool) {
        self.fabric.port.is_down = is_down;
        // Each connection looks for its peer again, and finds none while the port is down.
        self.qps.paths_mut().for_each(|path| path.peer = None);
        self.cx.report_port(if is_down { PortEvent::Down } else { PortEvent::Up });
    }
}

impl Stack<Rings> {
    #[inline(always)]
    fn receive_record(&mut self, channel: ChannelId, record: Record) {
        if self.fabric.port.is_down {
            return;
        }
        self.frames_in += 1;
        self.fabric.records_in += 1;
        self.has_unpublished = true;

        let result = match record.header.kind {
            CONNECTED => self.receive_connected(channel, record),
            DATAGRAM => self.receive_datagram(channel, record),
            _ => Err(Dropped::Malformed),
        };
        if let Err(why) = result {
            self.fabric.port.count_drop(why);
        }
    }

    #[inline(always)]
    fn receive_connected(&mut self, channel: ChannelId, record: Record) -> Result<(), Dropped> {
        let index = self.qps.look_up(record::receiver_of(&record)).ok_or(Dropped::NoConnection)?;
        if let Some(path) = &self.qps[index].path {
            path.answer_due.set(None);
            // This engine's own records are in the capture already.
            if let Some(capture) = self.fabric.port.capture.as_mut().filter(|_| channel != LocalLink::TO_SELF) {
                capture.record_connected(&path.ends.reversed(), record);
            }
        }

        let mut rest = record.payload;
        while record::starts_with_two_sends(rest) && self.receive_sends(index, &mut rest) {}

        // The compiler makes a copy of the way in for each of the commonest packets, in which most steps fall away.
        while let Some(packet) = record::next_packet(&mut rest) {
            let result = match packet.first() {
                Some(&SEND_ONLY) => self.receive_packet(index, SEND_ONLY, packet),
                Some(&WRITE_ONLY) => self.receive_packet(index, WRITE_ONLY, packet),
                _ => self.receive_any_packet(index, packet),
            };
            if let Err(why) = result {
                self.fabric.port.count_drop(why);
            }
        }

        let result = match record::ack_of(&record) {
            _ if !rest.is_empty() => Err(Dropped::Malformed),
            Some(Ok(ack)) => self.deliver_packet(index, &ack, &[], false),
            Some(Err(malformed)) => Err(malformed.into()),
            None => Ok(()),
        };
        self.follow_up(index);
        result
    }

    /// Takes some of the small Sends that `packets` starts with. Returns false if it has taken none.
    #[inline(never)]
    fn receive_sends(&mut self, index: usize, packets: &mut &[u8]) -> bool {
        // What is left before and behind the packet that was given last, and how many have been given.
        let (mut before, mut behind, mut given) = (*packets, *packets, 0);
        let next = || {
            (before, given) = (behind, given + 1);
            let packet = record::next_packet(&mut behind).filter(|packet| packet.first() == Some(&SEND_ONLY))?;
            Header::parse_with_opcode(SEND_ONLY, packet).ok()
        };

        let taken = self.with_qp(index, |qp, cx| qp.handle_sends(next, cx));
        *packets = if taken == given { behind } else { before };
        taken > 0
    }

    #[inline(always)]
    fn receive_packet(&mut self, index: usize, opcode: u8, packet: &[u8]) -> Result<(), Dropped> {
        let (header, payload) = Header::parse_with_opcode(opcode, packet)?;
        self.deliver_packet(index, &header, payload, false)
    }

    #[inline(never)]
    fn receive_any_packet(&mut self, index: usize, packet: &[u8]) -> Result<(), Dropped> {
        self.receive_packet(index, *packet.first().ok_or(Dropped::Malformed)?, packet)
    }

    #[inline(never)]
    fn receive_datagram(&mut self, channel: ChannelId, record: Record) -> Result<(), Dropped> {
        let (ends, packet) = record::parse_datagram(&record)?;
        let (header, payload) = Header::parse(packet)?;
        if header.service != Service::Ud {
            return Err(Dropped::Malformed);
        }
        if let Some(capture) = self.fabric.port.capture.as_mut().filter(|_| channel != LocalLink::TO_SELF) {
            capture.record_packet(&ends, &header, payload);
        }

        self.fabric.envelope.take_if(|(known, _)| *known != ends);
        let (_, envelope) = self.fabric.envelope.get_or_insert_with(|| (ends, ends.envelope()));
        let grh = envelope.grh(packet.len());

        let (source, destination) = (ends.source, ends.destination);
        self.deliver_datagram(&Datagram { version: Version::V2, source, destination, grh, header: &header, payload })
    }

    /// Reads the last records of the processes that have gone, and tells rdma_cm. As on a network, their peers'
    /// requests then time out.
    #[cold]
    fn remove_ended_channels(&mut self, link: &mut LocalLink) {
        while let Some(channel) = link.remove_ended(|channel, record| self.receive_record(channel, record)) {
            self.fabric.peers.end(channel);
        }

        if let Some(cm) = &mut self.qp1.cm {
            let has_gone = |_, id| slot::port_of_id(id).is_some_and(|port| !link.has_channel_to(port));
            cm.manager.forget_peers(has_gone, self.fabric.port.now);
            self.qp1.has_input = true;
        }
    }
}
