//! What an outgoing rdma_cm connection to another host keeps until it is open, or for longer if it has moved.
//! `dialling` has its steps.

use std::net::SocketAddr;
use std::sync::Arc;

use weft_cm::port_mapper::Ends;
use weft_net::{Segment, Tuple};
use weft_os::Instant;
use weft_tcp::Opening;
use weft_wire::SeqNum;
use weft_wire::icmp::Problem;

use crate::deferred::Lease;

/// What such a connection has beside its TCP.
pub(super) struct Dial {
    /// When the program connected.
    pub started: Instant,
    /// The ports that the program knows, which TCP may have left.
    client_port: u16,
    server_port: u16,
    /// The sequence number of its SYN.
    pub sequence: SeqNum,
    pub mapping: Mapping,
    pub moves: u8,
    /// Keeps the local port claimed, if TCP has moved to another than the program's.
    pub lease: Option<Arc<Lease>>,
}

/// Whether TCP has the listener's port.
pub(super) enum Mapping {
    /// The next reply to the SYN raises the question.
    Unknown,
    /// The peer's mapper has been asked, and this reply waits.
    Asked { reply: Box<SynReply>, since: Instant },
    /// It has not, and the device looks for a local port to go with the right one.
    Rebinding,
    /// It has, as far as can be told.
    Settled,
}

/// What has come back for a SYN.
pub(super) enum SynReply {
    /// A SYN-ACK or a reset.
    Segment(Segment<'static>),
    Icmp(Problem),
}

impl Dial {
    pub fn new(opening: &Opening, asks_mapper: bool, now: Instant) -> Self {
        Self {
            started: now,
            client_port: opening.tuple.local_port,
            server_port: opening.tuple.remote_port,
            sequence: SeqNum(opening.sequence),
            mapping: if asks_mapper { Mapping::Unknown } else { Mapping::Settled },
            moves: 0,
            lease: None,
        }
    }

    /// Notes that TCP starts afresh.
    pub fn restart(&mut self, opening: &Opening) {
        self.sequence = SeqNum(opening.sequence);
    }

    /// The ends of its TCP connection, as the program knows them.
    pub fn ends(&self, tuple: &Tuple) -> Ends {
        let client = SocketAddr::new(tuple.local, self.client_port);
        let server = SocketAddr::new(tuple.remote, self.server_port);
        Ends { client, server }
    }
}
