//! Which port a packet goes to, and which CRC it ends with.

use std::collections::VecDeque;
use std::net::SocketAddr;

use weft_cm::slot;
use weft_verbs::Qpn;
use weft_wire::digest;
use weft_wire::mad::{self, Mad, Message, Recipient};
use weft_wire::roce::{UDP_PORT, socket_icrc};

/// The size of the CRC, which ends a packet with its low byte first.
pub(super) const CRC_SIZE: usize = 4;

/// So many REQs are remembered. A server whose REQ is forgotten learns by its timeout that the client has given up.
const REMEMBERED_REQUESTS: usize = 1024;

/// How RoCE is put in UDP. Both ends must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Each process has ports of its own. The CRC begins at the BTH, since the kernel writes what comes before.
    Slots,
    /// Port 4791 and the ICRC, as rxe and adapters have them.
    Standard,
}

impl Dialect {
    /// The port for a queue pair's packets, if any process can have that number.
    #[inline(always)]
    pub fn port_of(self, qpn: Qpn) -> Option<u16> {
        match self {
            _ if qpn == Qpn::MULTICAST => Some(self.multicast_port()),
            Self::Slots => slot::port_of_qpn(qpn.0),
            Self::Standard => Some(UDP_PORT),
        }
    }

    /// The port that all members of all groups share. Slot 0 is nobody's.
    pub fn multicast_port(self) -> u16 {
        match self {
            Self::Slots => slot::FIRST_PORT,
            Self::Standard => UDP_PORT,
        }
    }

    /// The CRC so far of a packet that has `len` bytes from its BTH to its pad. `start` must hold at least its BTH.
    #[inline(always)]
    pub fn begin_crc(self, source: SocketAddr, destination: SocketAddr, start: &[u8], len: usize) -> u32 {
        match self {
            Self::Slots => digest::crc32(0, start),
            Self::Standard => socket_icrc::begin(source, destination, start, len),
        }
    }

    /// A datagram without its CRC, if that is right. It has come from `source` to `destination`.
    #[inline(always)]
    pub fn check(self, datagram: &[u8], source: SocketAddr, destination: SocketAddr) -> Option<&[u8]> {
        let (packet, crc) = datagram.split_last_chunk::<CRC_SIZE>()?;
        let crc = u32::from_le_bytes(*crc);
        let is_intact = match self {
            Self::Slots => digest::crc32(0, packet) == crc,
            Self::Standard => socket_icrc::is_intact(source, destination, packet, crc),
        };
        is_intact.then_some(packet)
    }
}

/// Finds the ports for the connection manager's datagrams.
#[derive(Default)]
pub(super) struct MadPorts {
    /// The IDs of the latest REQs, and where each went.
    requests: VecDeque<(u32, u16)>,
}

impl MadPorts {
    /// `None` if no process can be its receiver.
    pub fn port_of(&mut self, bytes: &[u8], dialect: Dialect) -> Option<u16> {
        if dialect == Dialect::Standard {
            return Some(UDP_PORT);
        }

        match (mad::recipient(bytes).ok()?, Mad::parse(bytes).ok()?.message) {
            (Recipient::Id(id), _) => slot::port_of_id(id),
            (Recipient::Service(service), message) => {
                if let Message::Req(req) = message {
                    self.remember(req.local_id, service.port);
                }
                Some(service.port)
            }
            // The client gives up before it knows the server's ID, so the REJ follows its REQ.
            (Recipient::Everyone, Message::Rej(rej)) => {
                self.requests.iter().rfind(|&&(id, _)| id == rej.ids.local).map(|&(_, port)| port)
            }
            _ => None,
        }
    }

    fn remember(&mut self, id: u32, port: u16) {
        if self.requests.len() == REMEMBERED_REQUESTS {
            self.requests.pop_front();
        }
        self.requests.push_back((id, port));
    }
}
