//! Datagrams wait here until the end of a turn, so that one system call sends them all.
//!
//! Neighbours with one target and one size make a batch, which passes through the kernel as one. A batch may end with a
//! shorter datagram, such as the ACK behind a long Send.

use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::io::Errno;
use weft_os::Instant;
use weft_wire::roce::Header;

use super::detour::Detour;
use super::dialect::{CRC_SIZE, Dialect};
use super::message::{LONGEST_MESSAGE, Outgoing, SEND_BURST, Target, Transmitter};
use super::socket::Socket;
use super::trailer;

/// The largest path MTU, with room for the transport's headers and the CRC.
pub(super) const LONGEST_DATAGRAM: usize = 4096 + 64;

const CAPACITY: usize = 2 * LONGEST_MESSAGE + 2 * LONGEST_DATAGRAM;

/// What Linux takes in one batch: so many datagrams, and no more bytes than fit one IPv6 packet.
const MOST_SEGMENTS: usize = 64;
const LONGEST_BATCH: usize = u16::MAX as usize - 48;

struct Batch {
    target: Target,
    bytes: Range<usize>,
    /// The size of its first datagram.
    segment: usize,
    /// How many more it may take.
    room: usize,
}

impl Batch {
    #[inline(always)]
    fn is_one_short_packet(&self) -> bool {
        let has_trailer = !self.segment.is_multiple_of(4);
        self.bytes.len() == self.segment && self.segment <= trailer::LONGEST_CARRIER && !has_trailer
    }
}

/// One engine's way out.
pub(super) struct Outbox {
    detour: Detour,
    dialect: Dialect,
    transmitter: Transmitter,
    buffer: Box<[u8]>,
    /// How much of the buffer is in use.
    len: usize,
    batches: Vec<Batch>,
    /// How many datagrams the kernel has refused: for want of room in an interface's queue, and for any other reason.
    pub overflows: u64,
    pub refusals: u64,
    has_explained_mtu: bool,
}

impl Outbox {
    pub fn new(detour: Detour, dialect: Dialect) -> Self {
        Self {
            detour,
            dialect,
            transmitter: Transmitter::new(),
            buffer: vec![0; CAPACITY].into(),
            len: 0,
            batches: Vec::new(),
            overflows: 0,
            refusals: 0,
            has_explained_mtu: false,
        }
    }

    /// The socket that its datagrams leave from.
    #[inline(always)]
    pub fn socket(&self) -> &Socket {
        self.detour.socket()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Whether it takes another datagram, if need be once it has sent those that it has.
    #[inline(always)]
    pub fn make_room(&mut self, now: Instant) -> bool {
        let has_room = |outbox: &Self| outbox.len + LONGEST_DATAGRAM <= CAPACITY && outbox.batches.len() < SEND_BURST;
        if !has_room(self) {
            self.flush(now);
        }
        has_room(self)
    }

    /// Where the next datagram is written. There must be room.
    #[inline(always)]
    pub fn place(&mut self) -> &mut [u8] {
        &mut self.buffer[self.len..self.len + LONGEST_DATAGRAM]
    }

    /// Queues the datagram that has been written.
    #[inline(always)]
    pub fn push(&mut self, target: &Target, size: usize) {
        let start = self.len;
        self.len += size;

        if let Some(last) = self.batches.last_mut()
            && last.room > 0
            && size <= last.segment
            && last.bytes.len() + size <= LONGEST_BATCH
            && last.target == *target
        {
            last.bytes.end = self.len;
            last.room = if size < last.segment { 0 } else { last.room - 1 };
        } else {
            let room = if self.socket().segments { MOST_SEGMENTS - 1 } else { 0 };
            self.batches.push(Batch { target: *target, bytes: start..self.len, segment: size, room });
        }
    }

    /// Queues the ACK or NAK that has been written, as a trailer if it can be.
    #[inline(always)]
    pub fn push_ack(&mut self, target: &Target) {
        let qpn_at = |start| Header::peek_qpn(&self.buffer[start..]);
        if let Some(last) = self.batches.last_mut()
            && self.dialect == Dialect::Slots
            && last.is_one_short_packet()
            && last.target == *target
            // The receiver gives a whole datagram to one engine.
            && qpn_at(last.bytes.start) == qpn_at(self.len)
        {
            self.buffer[self.len + trailer::ACK_SIZE] = 0;
            self.len += trailer::SIZE;

            last.bytes.end = self.len;
            last.segment = last.bytes.len();
            last.room = 0;
        } else {
            self.push(target, trailer::ACK_SIZE);
        }
    }

    /// Sends all that the socket has room for.
    pub fn flush(&mut self, now: Instant) {
        let mut has_failed = false;
        while !self.batches.is_empty() {
            let messages = self.batches.iter().map(|batch| Outgoing {
                target: &batch.target,
                bytes: &self.buffer[batch.bytes.clone()],
                segment: batch.segment,
            });
            let result = self.transmitter.send(self.detour.socket().as_fd(), messages);
            if result != Ok(self.batches.len()) {
                self.socket().note_error();
            }

            match result {
                Ok(count) => {
                    self.batches.drain(..count);
                    self.detour.note_progress();
                }
                Err(Errno::AGAIN) if self.detour.handle_full(now) => self.follow_source_port(),
                Err(Errno::AGAIN) => return,
                // The error may be ICMP's, about an earlier datagram.
                Err(_) if !has_failed => {}
                Err(error) => self.handle_refusal(error),
            }
            has_failed = result.is_err() && !has_failed;
        }
        self.len = 0;
    }

    /// When to call [`Self::handle_timeout`].
    pub fn deadline(&self) -> Instant {
        self.detour.deadline()
    }

    /// Ends a detour that has lasted long enough.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.detour.expire(now) {
            self.follow_source_port();
        }
    }

    /// The ICRC covers the port that a packet leaves from. So those that wait need a new one when the socket changes.
    #[cold]
    fn follow_source_port(&mut self) {
        if self.dialect != Dialect::Standard {
            return;
        }

        // In this dialect each batch is one packet.
        let port = self.socket().port();
        for Batch { target, bytes, .. } in &self.batches {
            let (packet, icrc) = self.buffer[bytes.clone()].split_at_mut(bytes.len() - CRC_SIZE);
            let source = SocketAddr::new(target.source, port);
            let new_icrc = self.dialect.begin_crc(source, target.destination, packet, packet.len());
            icrc.copy_from_slice(&new_icrc.to_le_bytes());
        }
    }

    /// The kernel will not take the first batch.
    #[cold]
    fn handle_refusal(&mut self, error: Errno) {
        let Batch { target, bytes, segment, .. } = self.batches.remove(0);
        let count = bytes.len().div_ceil(segment) as u64;

        match error {
            // It cuts no batch for a path with a smaller MTU, or with IPsec. Single datagrams it cuts into fragments.
            Errno::INVAL | Errno::IO | Errno::MSGSIZE if count > 1 => {
                let single = |start| Batch { target, bytes: start..bytes.end.min(start + segment), segment, room: 0 };
                self.batches.splice(..0, bytes.clone().step_by(segment).map(single));
            }
            Errno::NOBUFS => self.overflows += count,
            _ => {
                self.refusals += count;
                if error == Errno::MSGSIZE && !std::mem::replace(&mut self.has_explained_mtu, true) {
                    tracing::error!(
                        "the path to {} is too narrow for our packets; lower --mtu",
                        target.destination.ip()
                    );
                }
            }
        }
    }
}
