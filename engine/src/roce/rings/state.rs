//! What lies between one engine's queue pairs and the local link.

use std::cell::Cell;

use weft_cm::slot;
use weft_link::OpenError;
use weft_link::steering::engine_for_qpn;
use weft_local::{Attention, ChannelId, GroupSet, LocalLink, Reach};
use weft_verbs::Qpn;
use weft_wire::roce::Envelope;

use super::peers::{PeerId, Peers};
use super::record::{LONGEST_DATAGRAM, LONGEST_RECORD};
use crate::carrier::Cx;
use crate::roce::ends::Ends;
use crate::roce::port::Port;

/// Two of a queue pair's turns make no more records than this.
const RECORDS_PER_SENDER: u64 = 64;

/// The local link as a fabric.
pub(in crate::roce) struct Rings {
    pub(super) port: Port,
    pub(super) peers: Peers,
    /// The process's, if this is its first engine.
    pub(super) groups: GroupSet,
    /// The datagram that is being sent, and the channels that it goes to.
    pub(super) datagram: Box<[u8; LONGEST_DATAGRAM]>,
    pub(super) receivers: Vec<ChannelId>,
    /// That of the latest datagram that came. The next most likely has the same.
    pub(super) envelope: Option<(Ends, Envelope)>,
    pub(super) records_in: u64,
    /// No queue pair that has sent on a connection has an index as high.
    pub(super) senders: usize,
}

/// A connection's way to its peer, or that of a UD queue pair's first datagram.
pub(in crate::roce) struct Path {
    pub(super) ends: Ends,
    /// It is looked for when there is something to send, and again if it has ended.
    pub(super) peer: Option<PeerId>,
    /// Where in that channel's ring the latest record ends.
    pub(super) position: u64,
    /// [`Port::packets_out`] at the queue pair's latest record, which orders those that wait for room.
    pub(super) last_sent: u64,
    /// The value of [`Rings::records_in`] by which the peer has had its turn to answer, if a timer has asked since the
    /// peer's latest record.
    pub(super) answer_due: Cell<Option<u64>>,
}

impl Path {
    pub(super) fn new(ends: Ends) -> Self {
        Self { ends, peer: None, position: 0, last_sent: 0, answer_due: Cell::new(None) }
    }
}

impl Rings {
    pub(super) fn new(cx: &Cx) -> Result<Self, OpenError> {
        Ok(Self {
            port: Port::new(cx, LONGEST_RECORD)?,
            peers: Peers::default(),
            groups: GroupSet::default(),
            datagram: Box::new([0; LONGEST_DATAGRAM]),
            receivers: Vec::new(),
            envelope: None,
            records_in: 0,
            senders: 0,
        })
    }

    /// Whether a connection's answer may be waiting for this engine to read others. The peer's queue pairs take turns, so
    /// that excuses a silence only until each of them can have had one.
    pub(super) fn may_be_behind_others(&self, path: &Path, link: &LocalLink) -> bool {
        let due = path.answer_due.get().unwrap_or(self.records_in + self.senders as u64 * RECORDS_PER_SENDER);
        path.answer_due.set(Some(due));
        link.has_input() && self.records_in < due
    }
}

/// The channel to the engine that has a queue pair, if any process has its number's slot.
pub(super) fn reach_qp(qpn: Qpn, link: &mut LocalLink) -> Option<ChannelId> {
    match link.reach_nth_engine(slot::port_of_qpn(qpn.0)?, |engines| engine_for_qpn(qpn.0, engines)) {
        Reach::Channel(channel) => Some(channel),
        Reach::Refused | Reach::Later => None,
    }
}

/// Ends a burst of records on a channel.
#[inline(always)]
pub(super) fn announce(channel: ChannelId, link: &LocalLink) {
    if link.announce(channel) != Attention::Polling {
        link.wake_thread(channel);
    }
}
