//! An engine's counters and connections, in memory that `weft stat` reads from outside.
//!
//! The engine copies them there about once a millisecond, whether or not anyone looks, and never hears of a reader.
//! The layout is 64-bit words: a page of totals, and then one row for each of the first [`ROWS`] sessions. On RoCE a
//! queue pair takes the place of a session.

mod qp_row;
mod row_format;
mod unpublished;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use qp_row::{QpRow, Traffic};
use row_format::{ROW, qp_state_name};
pub(crate) use unpublished::Unpublished;
use weft_net::Dropped;
use weft_os::PrivateFd;
use weft_os::shm::{Plain, Shared};
use weft_tcp::Statistics;
use weft_wire::ip::as_v6;
use weft_wire::terminate::Cause;

use crate::fault::Mailbox;

/// The name of the memfd. It ends in the version of the layout.
pub const NAME: &str = "weft-board-1";

/// The most sessions on one engine: every queue pair's, the half-open ones, and those that are closing.
pub(crate) const MAX_SESSIONS: usize = 2 * crate::limits::MAX_QPS;
/// Sessions beyond these count in the totals alone. A row for each would take 24 MiB of every process's address space.
const ROWS: usize = 1 << 16;

const HEAD: usize = 64;

/// The totals' names and meanings. New ones go at the end.
pub const COUNTERS: [(&str, &str); 26] = [
    ("frames_in", "Frames received"),
    ("segments_out", "TCP segments or RoCE packets sent"),
    ("bytes_in", "TCP or RoCE payload received in order"),
    ("bytes_out", "TCP or RoCE payload sent for the first time"),
    ("retransmissions", "Segments or packets sent again"),
    ("timeouts", "Retransmission timeouts"),
    ("connections", "Connections established, or RoCE queue pairs given a peer"),
    ("failed_handshakes", "MPA exchanges that broke a rule"),
    ("crc_errors", "FPDUs with a wrong CRC"),
    ("terminates_in", "Terminates received"),
    ("terminates_out", "Terminates sent"),
    ("link_drops", "Frames that the link had no room for"),
    ("handed_over", "Frames passed between engines in software"),
    ("sessions", "TCP connections or RoCE queue pairs, in any state"),
    ("kept_frames", "Frames kept for retransmission"),
    ("reassembly_bytes", "Memory that holds out-of-order data"),
    ("mapper_requests_in", "Port mapper requests answered"),
    ("mapper_requests_out", "Port mapper requests sent"),
    ("mapper_moves", "Connects that a peer's port mapper sent to another port"),
    ("mapper_timeouts", "Connects that waited for a peer's port mapper in vain"),
    ("naks_in", "RoCE NAKs received for a lost or refused packet"),
    ("naks_out", "RoCE NAKs sent for a lost or refused packet"),
    ("rnr_naks_in", "RoCE NAKs received for want of a receive"),
    ("rnr_naks_out", "RoCE NAKs sent for want of a receive"),
    ("cnps_in", "RoCE congestion notifications received"),
    ("cnps_out", "RoCE congestion notifications sent"),
];
/// Which of [`COUNTERS`] are levels. The others only grow.
pub const LEVELS: Range<usize> = 13..16;

/// Where the totals lie in the head. The first release had 16 counters with the drops behind them, and its `weft stat`
/// still finds those. Later counters leave room for more drops.
const FIRST_COUNTERS: Range<usize> = 3..19;
const DROPS: Range<usize> = 19..35;
const LATER_COUNTERS: Range<usize> = 35..PORT;
/// The head ends with this word, and then the mailbox of `weft fault`.
const PORT: usize = HEAD - size_of::<Mailbox>() / 8 - 1;

/// What that word says. It is 0 but for a program's first engine.
const PORT_UP: u64 = 1;
const PORT_DOWN: u64 = 2;

/// One engine's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// As in [`COUNTERS`].
    pub counters: [u64; COUNTERS.len()],
    /// Dropped frames, by their reason.
    pub drops: [u64; Dropped::NAMES.len()],
    /// Its cause, and whether we sent it.
    pub last_terminate: Option<(Cause, bool)>,
}

impl Totals {
    /// Sets one of [`COUNTERS`].
    #[inline]
    pub fn with(mut self, name: &str, count: u64) -> Self {
        let index = COUNTERS.iter().position(|&(own, _)| own == name).expect("it is a counter's name");
        self.counters[index] = count;
        self
    }

    /// The counters by their names in `weft stat`.
    pub fn named_counters(&self) -> BTreeMap<&'static str, u64> {
        COUNTERS.iter().map(|(name, _)| *name).zip(self.counters).collect()
    }

    /// How many frames were dropped, by the name of each reason.
    pub fn named_drops(&self) -> BTreeMap<&'static str, u64> {
        Dropped::NAMES.into_iter().zip(self.drops).collect()
    }
}

/// One session.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    /// Our end.
    pub local: SocketAddr,
    /// The peer's.
    pub remote: SocketAddr,
    pub(crate) tcp: u8,
    pub(crate) mpa: u8,
    /// Its number and state.
    pub(crate) qp: Option<(u32, u8)>,
    /// TCP's figures.
    pub statistics: Statistics,
    /// The cause of the Terminate that ended it, and whether we sent that.
    pub terminate: Option<(Cause, bool)>,
}

impl Row {
    /// As RFC 9293 names it.
    pub fn tcp_state(&self) -> &'static str {
        weft_tcp::State::NAMES.get(usize::from(self.tcp)).unwrap_or(&"?")
    }

    /// The state of its endpoint.
    pub fn mpa_state(&self) -> &'static str {
        weft_cm::Endpoint::STATE_NAMES.get(usize::from(self.mpa)).unwrap_or(&"?")
    }

    /// The queue pair's number and state.
    pub fn qp(&self) -> Option<(u32, &'static str)> {
        self.qp.map(|(qpn, state)| (qpn, qp_state_name(state)))
    }

    /// The first word is never zero.
    fn encode(&self) -> [u64; ROW] {
        let local = as_v6(self.local.ip()).to_bits();
        let remote = as_v6(self.remote.ip()).to_bits();
        let numbers = self.statistics;
        let (qpn, qp_state) = self.qp.unwrap_or_default();

        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        [
            pair(u32::from_be_bytes([1, self.tcp, self.mpa, qp_state]), qpn),
            pair(self.local.port().into(), self.remote.port().into()),
            (local >> 64) as u64,
            local as u64,
            (remote >> 64) as u64,
            remote as u64,
            numbers.rtt.as_nanos() as u64,
            pair(numbers.congestion_window, numbers.mss.into()),
            numbers.retransmissions.into(),
            numbers.bytes_in,
            numbers.bytes_out,
            encode_terminate(self.terminate),
        ]
    }

    fn decode(words: &[u64; ROW]) -> Option<Self> {
        let [states, ports, a, b, c, d, rtt, window, retransmissions, bytes_in, bytes_out, terminate] = *words;
        let [1, tcp, mpa, qp_state, ..] = states.to_be_bytes() else { return None };
        let address = |high: u64, low: u64, port: u64| {
            let ip = Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low));
            SocketAddr::new(ip.to_canonical(), port as u16)
        };
        let rtt = Duration::from_nanos(rtt);
        let congestion_window = (window >> 32) as u32;
        let mss = window as u16;

        Some(Self {
            local: address(a, b, ports >> 32),
            remote: address(c, d, ports),
            tcp,
            mpa,
            qp: Some((states as u32, qp_state)).filter(|&(qpn, _)| qpn != 0),
            statistics: Statistics {
                rtt,
                congestion_window,
                mss,
                retransmissions: retransmissions as u32,
                bytes_in,
                bytes_out,
            },
            terminate: decode_terminate(terminate),
        })
    }
}

/// Who sent a Terminate. That is stored above the 16 bits of its cause, so a word of 0 stands for no Terminate.
const SENT_BY_PEER: u64 = 1;
const SENT_BY_US: u64 = 2;

fn encode_terminate(terminate: Option<(Cause, bool)>) -> u64 {
    let Some((cause, is_ours)) = terminate else { return 0 };
    let sender = if is_ours { SENT_BY_US } else { SENT_BY_PEER };
    sender << 16 | u64::from(cause.0)
}

fn decode_terminate(word: u64) -> Option<(Cause, bool)> {
    let is_ours = word >> 16 == SENT_BY_US;
    (word != 0).then_some((Cause(word as u16), is_ours))
}

#[repr(C)]
struct Words {
    /// The engine's number, how many rows may be in use, the last Terminate, the counters, the drops and the port's state.
    head: [AtomicU64; PORT + 1],
    mailbox: Mailbox,
    rows: [[AtomicU64; ROW]; ROWS],
}

// SAFETY: it is `repr(C)`, as is `Mailbox`, and all atomic integers.
unsafe impl Plain for Words {}

/// The engine's side, which `weft fault` maps too.
pub struct Stats {
    words: Shared<Words>,
    /// Readers find it among the process's descriptors.
    _file: Option<PrivateFd>,
}

fn store(to: &[AtomicU64], values: impl IntoIterator<Item = u64>) {
    to.iter().zip(values).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
}

impl Stats {
    /// Makes the memory for the engine with this number.
    pub fn new(engine: usize) -> io::Result<Self> {
        let (words, file) = Shared::<Words>::create(NAME)?;
        store(&words.head, [engine as u64]);
        Ok(Self { words, _file: Some(file) })
    }

    /// Maps another process's memory.
    pub fn adopt(file: &File) -> io::Result<Self> {
        Ok(Self { words: Shared::adopt(file)?, _file: None })
    }

    /// Where `weft fault` leaves its requests.
    pub fn mailbox(&self) -> &Mailbox {
        &self.words.mailbox
    }

    pub(crate) fn write_port(&self, is_up: bool) {
        store(&self.words.head[PORT..], [if is_up { PORT_UP } else { PORT_DOWN }]);
    }

    /// `rows` is how many rows may be in use.
    pub fn write_totals(&self, totals: &Totals, rows: usize) {
        let head = &self.words.head;
        store(&head[1..], [rows as u64, encode_terminate(totals.last_terminate)]);
        store(&head[FIRST_COUNTERS], totals.counters);
        store(&head[DROPS], totals.drops);
        store(&head[LATER_COUNTERS], totals.counters.into_iter().skip(FIRST_COUNTERS.len()));
    }

    pub(crate) fn write_row(&self, index: usize, row: &Row) {
        if let Some(words) = self.words.rows.get(index) {
            store(words, row.encode());
        }
    }

    pub(crate) fn write_qp_row(&self, index: usize, row: &QpRow) {
        if let Some(words) = self.words.rows.get(index) {
            store(words, row.encode());
        }
    }

    pub(crate) fn erase(&self, index: usize) {
        if let Some(words) = self.words.rows.get(index) {
            store(words, [0]);
        }
    }
}

/// One engine, as a reader finds it.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Its number.
    pub engine: u64,
    /// Whether the port is up. Only a program's first engine says.
    pub is_port_up: Option<bool>,
    /// Its counters.
    pub totals: Totals,
    /// Its sessions.
    pub rows: Vec<Row>,
    /// Its queue pairs on RoCE.
    pub qp_rows: Vec<QpRow>,
}

impl Snapshot {
    /// Reads an engine's memfd, which a reader opens through /proc.
    pub fn read(file: &File) -> io::Result<Self> {
        let read = |first: usize, count: usize| {
            let mut bytes = vec![0; 8 * count];
            file.read_exact_at(&mut bytes, 8 * first as u64)?;
            Ok::<Vec<u64>, io::Error>(bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect())
        };
        let head = read(0, HEAD)?;
        let mut totals = Totals { last_terminate: decode_terminate(head[2]), ..Totals::default() };
        let counters = totals.counters.iter_mut().zip(FIRST_COUNTERS.chain(LATER_COUNTERS));
        for (total, place) in counters.chain(totals.drops.iter_mut().zip(DROPS)) {
            *total = head[place];
        }

        let words = read(HEAD, ROW * ROWS.min(head[1] as usize))?;
        let rows = words.as_chunks().0.iter().filter_map(Row::decode).collect();
        let qp_rows = words.as_chunks().0.iter().filter_map(QpRow::decode).collect();
        let is_port_up = (head[PORT] != 0).then_some(head[PORT] == PORT_UP);
        Ok(Self { engine: head[0], is_port_up, totals, rows, qp_rows })
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_session_beyond_the_rows_counts_only_in_the_totals() {
        let stats = Stats::new(0).unwrap();
        let row = Row::decode(&[1 << 56; ROW]).unwrap();
        for index in [ROWS - 1, ROWS, MAX_SESSIONS - 1] {
            stats.write_row(index, &row);
        }
        stats.erase(MAX_SESSIONS - 1);
        stats.write_totals(&Totals::default().with("sessions", 3), MAX_SESSIONS);

        let file = File::from(stats._file.as_ref().unwrap().as_fd().try_clone_to_owned().unwrap());
        let snapshot = Snapshot::read(&file).unwrap();
        assert_eq!((snapshot.rows.len(), snapshot.totals.named_counters()["sessions"]), (1, 3));
    }

    #[test]
    fn the_totals_of_the_first_release_keep_their_places() {
        let stats = Stats::new(0).unwrap();
        let mut totals = Totals::default().with("frames_in", 1).with("reassembly_bytes", 2).with("mapper_moves", 3);
        totals.drops[Dropped::Malformed as usize] = 4;
        stats.write_totals(&totals, 0);

        assert_eq!([3, 18, 19].map(|place| stats.words.head[place].load(Ordering::Relaxed)), [1, 2, 4]);
        let file = File::from(stats._file.as_ref().unwrap().as_fd().try_clone_to_owned().unwrap());
        assert_eq!(Snapshot::read(&file).unwrap().totals, totals);
    }
}
