//! Puts one queue pair's packets in records.

use weft_local::{ChannelId, LocalLink, Record};
use weft_net::Dropped;
use weft_roce::{Datagrams, Payload};
use weft_verbs::{Denial, Destination};
use weft_wire::roce::{Aeth, Header, Kind, Psn};

use super::record::{self, BATCH, LONGEST_RECORD, PACKET_SIZE};
use super::state::{Path, Rings, announce, reach_qp};
use super::waiting::Waiter;
use crate::roce::ends::Ends;
use crate::roce::fabric::{Sender, Served, Turn};

/// So many bytes count as one frame of a share.
const FRAME: u32 = 2048;
/// What a packet costs beside its payload.
const PACKET_COST: u32 = 64;

/// A queue pair's turn at the link.
pub(in crate::roce) struct RecordSender<'a> {
    rings: &'a mut Rings,
    link: &'a mut LocalLink,
    turn: Turn<'a, Path>,
    way: Way,
    /// How many more bytes it may send.
    budget: u32,
    /// The size of the record that it has begun, and has yet to publish.
    unpublished: usize,
    has_published: bool,
    is_blocked: bool,
}

/// Where the next packet goes.
#[derive(Clone, Copy)]
enum Way {
    /// The connection's peer has yet to be looked for.
    Unknown,
    Channel(ChannelId),
    /// To the receivers that the fabric has found for a datagram.
    Datagram(Ends),
    /// It is dropped.
    Nowhere,
}

impl<'a> RecordSender<'a> {
    #[inline(always)]
    pub(super) fn new(rings: &'a mut Rings, link: &'a mut LocalLink, turn: Turn<'a, Path>) -> Self {
        let peer = turn.path.as_ref().and_then(|path| path.peer).filter(|&peer| rings.peers.is_open(peer));
        let way = peer.map_or(Way::Unknown, |peer| Way::Channel(peer.channel));
        let budget = turn.share * FRAME;
        Self { rings, link, turn, way, budget, unpublished: 0, has_published: false, is_blocked: false }
    }

    /// Whether a record of this size can be written. If not, the queue pair waits for that.
    #[inline(always)]
    fn has_room(&mut self, size: usize) -> bool {
        match self.way {
            _ if self.unpublished > 0 => true,
            Way::Channel(channel) if self.link.reserve(channel, size).is_some() => true,
            _ => self.find_room(size),
        }
    }

    #[inline(never)]
    fn find_room(&mut self, size: usize) -> bool {
        if let Way::Unknown = self.way {
            self.way = self.find_peer().map_or(Way::Nowhere, Way::Channel);
        }

        let last_sent = self.turn.path.as_ref().map_or(0, |path| path.last_sent);
        let waiter = Waiter { last_sent, index: self.turn.index };
        let has_room = match self.way {
            Way::Channel(channel) if self.link.reserve(channel, size).is_none() => {
                self.rings.peers.wait(channel, waiter);
                false
            }
            Way::Datagram(_) => self.rings.has_room_for_datagram(waiter, self.link),
            Way::Channel(_) | Way::Nowhere | Way::Unknown => true,
        };
        self.is_blocked |= !has_room;
        has_room
    }

    fn find_peer(&mut self) -> Option<ChannelId> {
        let path = self.turn.path.as_mut().filter(|_| !self.rings.port.is_down)?;
        let channel = reach_qp(self.turn.peer, self.link)?;
        path.peer = Some(self.rings.peers.identify(channel));
        path.position = 0;
        self.rings.senders = self.rings.senders.max(self.turn.index + 1);
        Some(channel)
    }

    /// Publishes the packets that it has written, and an ACK or NAK behind them.
    #[inline(always)]
    fn publish(&mut self, channel: ChannelId, ack: Option<(Psn, Aeth)>) {
        let Some(path) = self.turn.path else { return };
        let header = record::connected_header(self.turn.peer, ack);
        let size = std::mem::take(&mut self.unpublished);

        if let Some(capture) = &mut self.rings.port.capture {
            let payload = self.link.reserve(channel, size).unwrap_or_default();
            capture.record_connected(&path.ends, Record { header, payload });
        }
        path.position = self.link.publish(channel, header, size);
        path.last_sent = self.rings.port.packets_out;
        self.has_published = true;
    }
}

impl Sender for RecordSender<'_> {
    #[inline(always)]
    fn finish(mut self) -> Served {
        if let Way::Channel(channel) = self.way {
            if self.unpublished > 0 {
                self.publish(channel, None);
            }
            if self.has_published {
                announce(channel, self.link);
            }
        }
        Served { used: self.turn.share - self.budget / FRAME, is_blocked: self.is_blocked }
    }
}

impl Datagrams for RecordSender<'_> {
    #[inline(always)]
    fn room(&mut self) -> u32 {
        if self.budget > 0 && self.has_room(LONGEST_RECORD) { self.budget.div_ceil(PACKET_SIZE.into()) } else { 0 }
    }

    #[inline(always)]
    fn has_room_for_ack(&mut self) -> bool {
        self.has_room(0)
    }

    fn direct(&mut self, to: &Destination) {
        self.way = self.rings.direct(to, self.link).map_or(Way::Nowhere, Way::Datagram);
    }

    #[inline(always)]
    fn send(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(&mut Payload) -> Result<(), Denial>,
    ) -> Result<(), Denial> {
        self.budget = self.budget.saturating_sub(len + PACKET_COST);
        match (header.kind, self.way) {
            (Kind::Datagram(..), Way::Datagram(ends)) => {
                self.turn.path.get_or_insert(Path::new(ends)).last_sent = self.rings.port.packets_out;
                return self.rings.send_datagram(&ends, header, len as usize, fill, self.link);
            }
            (Kind::Acknowledge(aeth), Way::Channel(channel)) => self.publish(channel, Some((header.psn, aeth))),
            (_, Way::Channel(channel)) => {
                let room = self.link.reserve(channel, LONGEST_RECORD).expect("`room` has found it");
                let (place, size) = record::write_packet(header, len as usize, &mut room[self.unpublished..]);
                fill(&mut Payload::new(place))?;

                self.unpublished += size;
                if self.unpublished >= BATCH {
                    self.publish(channel, None);
                }
            }
            _ => {
                self.rings.port.count_drop(Dropped::NoRoute);
                return Ok(());
            }
        }
        self.rings.port.packets_out += 1;
        Ok(())
    }
}
