//! What a trial is: one piece of work on one contender, and what it measures.

use clap::ValueEnum;
use serde::Serialize;

use crate::figure::Figure;

/// What carries a trial's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Contender {
    /// The memif link with one copy each way, and no protocol
    Raw,
    /// AF_XDP on a veth pair, likewise
    RawXdp,
    /// weft over DPDK memif
    Memif,
    /// The same with RoCE in place of iWARP
    Roce,
    /// weft over its local link
    Local,
    /// The same with RoCE
    LocalRoce,
    /// weft over AF_XDP on a veth pair
    Xdp,
    /// weft through `weft switch`
    Switch,
    /// weft on the kernel's TCP sockets, between two namespaces
    Kernel,
    /// The same with RoCE, on its UDP sockets
    KernelRoce,
    /// weft in its simulator
    Simulator,
    /// The kernel's TCP
    Tcp,
    /// UCX over TCP
    Ucx,
    /// UCX over shared memory
    UcxShm,
    /// libfabric over TCP
    Libfabric,
    /// Linux's software iWARP, in the guest
    Siw,
    /// Linux's software RoCE, in the guest
    Rxe,
}

use Contender::*;

impl Contender {
    /// What the tables call it.
    pub fn name(self) -> &'static str {
        match self {
            Raw => "raw memif",
            RawXdp => "raw AF_XDP",
            Memif => "weft memif",
            Roce => "weft RoCE memif",
            Local => "weft local",
            LocalRoce => "weft RoCE local",
            Xdp => "weft AF_XDP",
            Switch => "weft switch",
            Kernel => "weft kernel",
            KernelRoce => "weft RoCE kernel",
            Simulator => "weft simulated",
            Tcp => "kernel TCP",
            Ucx => "UCX TCP",
            UcxShm => "UCX shared memory",
            Libfabric => "libfabric TCP",
            Siw => "siw",
            Rxe => "rxe",
        }
    }

    /// Whether it is one of the other stacks that weft is compared with.
    pub fn is_peer(self) -> bool {
        self >= Tcp
    }
}

/// What contenders are compared on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    /// In Gbit/s.
    Bandwidth,
    /// One way, in microseconds.
    Latency,
    /// In millions of messages a second.
    Rate,
    /// A worker's own figures.
    Other,
}

/// One piece of work on one contender.
#[derive(Clone)]
pub struct Trial {
    /// What carries its traffic.
    pub contender: Contender,
    /// Its name in the tables, and for `--work`.
    pub work: String,
    /// What its main figure is.
    pub measure: Measure,
    /// The bytes in one message.
    pub size: u32,
    /// For the contenders to which it applies.
    pub mtu: Option<u16>,
    /// Its figure goes into a plot, and not into a table.
    pub is_plotted: bool,
    /// Started in order, each once the one before it is ready. The last is the client, whose output is read.
    pub commands: Vec<String>,
    /// So many of the first commands run on the server's core, and the rest on the client's. With none, the client has
    /// both cores.
    pub on_server_core: usize,
    /// What weft's counters must show as received, for programs that could take another way unnoticed.
    pub least_bytes: Option<u64>,
    /// How many open files each of its programs needs, or 0 if the usual limit is enough.
    pub open_files: u64,
    /// Makes figures of the client's output.
    pub reader: Reader,
}

/// Finds the figures in a client's output.
pub type Reader = fn(&Trial, &str) -> Option<Vec<Figure>>;
