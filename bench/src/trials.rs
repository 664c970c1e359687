//! Each trial, as the commands that a person would type.

use crate::addresses::{CLIENT, NEAR, ROCE, SERVER};
use crate::readers;
use crate::trial::Contender::{self, *};
use crate::trial::Measure::{self, *};
use crate::trial::{Reader, Trial};

/// The size of a message that measures bandwidth.
pub const BULK: u32 = 64 << 10;
/// More than there are cores.
const MPI_RANKS: u32 = 8;

/// A trial whose last command has the client's core, and whose others share the server's.
pub fn trial(
    contender: Contender,
    work: &str,
    measure: Measure,
    size: u32,
    commands: &[String],
    reader: Reader,
) -> Trial {
    let work = work.into();
    let on_server_core = commands.len() - 1;
    let commands = commands.into();
    Trial {
        contender,
        work,
        measure,
        size,
        mtu: None,
        is_plotted: false,
        commands,
        on_server_core,
        least_bytes: None,
        open_files: 0,
        reader,
    }
}

/// The device string for one end of the memif link.
fn memif(role: &str) -> String {
    format!("net_memif0,role={role},socket=memif")
}

/// A server and its client on one of weft's links. `@` stands for the server's address.
pub fn on_link(contender: Contender, flags: &str, server: &str, client: &str) -> Vec<String> {
    let flags = if matches!(contender, Roce | LocalRoce | KernelRoce) {
        format!("--transport roce {flags}")
    } else {
        flags.into()
    };
    let port = |link: &str, address| format!("--link {link} --addr {address}/24 {flags}");
    let (links, address) = match contender {
        Local | LocalRoce => ([flags.clone(), flags.clone()], "127.0.0.1"),
        Xdp => ([port("net_af_xdp0,iface=va", SERVER), port("net_af_xdp0,iface=vb", CLIENT)], SERVER),
        Kernel | KernelRoce => ([(); 2].map(|()| format!("--link kernel {flags}")), NEAR),
        Switch => (["--link switch:bench".into(), port(&memif("client"), CLIENT)], SERVER),
        _ => ([port(&memif("server"), SERVER), port(&memif("client"), CLIENT)], SERVER),
    };

    let mut commands = Vec::new();
    if contender == Switch {
        commands.push(format!("weft switch --name bench {}", port(&memif("server"), SERVER)));
    }
    for (link, program) in links.iter().zip([server, client]) {
        let program = program.replace('@', address);
        commands.push(format!("weft run {link} -- {program}"));
    }
    if matches!(contender, Kernel | KernelRoce) { in_two_namespaces(&commands) } else { commands }
}

/// Puts a server and its client at the two ends of a veth. Each then also sees its own interfaces in /sys.
fn in_two_namespaces(commands: &[String]) -> Vec<String> {
    ["near", "far"].iter().zip(commands).map(|(name, command)| format!("ip netns exec {name} {command}")).collect()
}

/// Moves a peer's trial from the loopback to that veth.
pub fn across_veth(trial: Trial) -> Trial {
    let moved = |command: &String| command.replace("127.0.0.1", NEAR).replace("DEVICES=lo", "DEVICES=ve");
    let commands: Vec<_> = trial.commands.iter().map(moved).collect();
    Trial { work: format!("{} on a veth", trial.work), commands: in_two_namespaces(&commands), ..trial }
}

/// Makes the trials.
pub struct Builder {
    /// Scales every count.
    pub effort: f64,
}

impl Builder {
    /// How many messages of `size` bytes make a run that has at most `messages` of them, and at most `bytes`.
    pub fn count(&self, size: u32, messages: f64, bytes: f64) -> u32 {
        let full = messages.min(bytes / f64::from(size));
        ((full * self.effort) as u32).max(20)
    }

    /// One of perftest's programs, such as `write_bw`.
    pub fn perftest(&self, contender: Contender, test: &str, size: u32, mtu: u16, crc: bool) -> Trial {
        let measure = if test.ends_with("lat") {
            Latency
        } else if size == 8 {
            Rate
        } else {
            Bandwidth
        };

        // These links are slower, so they get fewer messages.
        let share = if matches!(contender, Xdp | Switch | Kernel | KernelRoce) { 0.2 } else { 1.0 };
        let (count, output) = match measure {
            Latency if test == "write_lat" || contender == Switch => (self.count(size, 2e4, 1e9), "-U"),
            Latency => (self.count(size, 3e5 * share, 1e9), "-U"),
            _ => (self.count(size, 5e6 * share, 3e9 * share), "-N"),
        };

        let command = format!("ib_{test} -R -F -s {size} -n {count} {output}");
        let commands = match contender {
            Siw => vec![format!("{command} -d siw0"), format!("{command} -d siw0 {SERVER}")],
            Rxe => vec![format!("{command} -d rxe0"), format!("{command} -d rxe0 {ROCE}")],
            _ => {
                let flags = format!("--mtu {mtu} --crc {}", if crc { "on" } else { "off" });
                on_link(contender, &flags, &command, &format!("{command} @"))
            }
        };

        let work = format!("ib_{test}{}", if crc { "" } else { ", CRC off" });
        let mtu = Some(mtu).filter(|_| !matches!(contender, Local | LocalRoce) && !contender.is_peer());
        Trial { mtu, ..trial(contender, &work, measure, size, &commands, readers::perftest) }
    }

    /// The memif link with no protocol.
    pub fn raw(&self, measure: Measure, mtu: u16) -> Trial {
        let (size, frame) = if measure == Bandwidth { (BULK, mtu + 14) } else { (8, 96) };
        let (mode, count) = match measure {
            Latency => ("ping", self.count(1, 1e6, f64::MAX)),
            _ => ("stream", self.count(frame.into(), 1e7, 5e9)),
        };
        let commands = [("server", " --server"), ("client", "")]
            .map(|(role, flag)| format!("weft-bench raw {mode} {} {mtu} {frame} {count}{flag}", memif(role)));
        Trial { mtu: Some(mtu), ..trial(Raw, &format!("{frame}-byte frames"), measure, size, &commands, readers::raw) }
    }

    /// AF_XDP over veth with no protocol, at MTU 1500.
    pub fn raw_xdp(&self) -> Trial {
        let count = self.count(1514, 3e5, f64::MAX);
        let commands = [("va", "--server"), ("vb", "")].map(|(interface, role)| {
            format!("weft-bench raw window net_af_xdp0,iface={interface} 1500 1514 {count} {role}")
        });
        Trial { mtu: Some(1500), ..trial(RawXdp, "1514-byte frames", Bandwidth, BULK, &commands, readers::raw) }
    }

    /// Writes from a process behind the switch, which shares its core, to one that has a port of its own.
    pub fn writes_from_behind_switch(&self, mtu: u16) -> Trial {
        let perftest = format!("ib_write_bw -R -F -s {BULK} -n {} -N", self.count(BULK, 5e6, 3e9));
        let commands = [
            format!("weft run --link {} --addr {SERVER}/24 --mtu {mtu} -- {perftest}", memif("server")),
            format!("weft switch --name bench --link {} --addr {CLIENT}/24 --mtu {mtu}", memif("client")),
            format!("weft run --link switch:bench -- {perftest} {SERVER}"),
        ];
        let trial = trial(Switch, "ib_write_bw", Bandwidth, BULK, &commands, readers::perftest);
        Trial { mtu: Some(mtu), on_server_core: 1, ..trial }
    }

    /// How many messages a stack on the kernel's TCP is given.
    fn count_for_tcp(&self, measure: Measure, size: u32) -> u32 {
        self.count(size, if measure == Latency { 4e4 } else { 1e5 }, 8e8)
    }

    /// One of qperf's tests of the kernel's TCP.
    pub fn qperf(&self, test: &str, measure: Measure, size: u32) -> Trial {
        let client = format!("qperf 127.0.0.1 -t 1 -uu -m {size} {test} quit");
        trial(Tcp, test, measure, size, &["qperf".into(), client], readers::qperf)
    }

    /// One of `ucx_perftest`'s tests, over TCP or over shared memory.
    pub fn ucx(&self, contender: Contender, test: &str, measure: Measure, size: u32) -> Trial {
        let (transports, counts) = match (contender, measure) {
            (UcxShm, Latency) => ("sm,self", format!("-n {}", self.count(size, 1e6, 3e9))),
            (UcxShm, _) => ("sm,self", format!("-n {}", self.count(size, 5e6, 3e9))),
            _ => ("tcp UCX_NET_DEVICES=lo", format!("-n {} -w 100", self.count_for_tcp(measure, size))),
        };
        let server = format!("env UCX_TCP_CM_REUSEADDR=y UCX_TLS={transports} ucx_perftest");
        let client = format!("{server} 127.0.0.1 -t {test} -s {size} {counts} -f");
        trial(contender, test, measure, size, &[server, client], readers::ucx)
    }

    /// A trial of this measure and size on each of the stacks that use the kernel's TCP.
    pub fn peers(&self, measure: Measure, size: u32) -> Vec<Trial> {
        let qperf = |test| self.qperf(test, measure, size);
        let ucx = |test| self.ucx(Ucx, test, measure, size);

        let server = format!("fi_pingpong -p tcp -e msg -d lo -S {size} -I {}", self.count_for_tcp(measure, size) / 2);
        let commands = [server.clone(), format!("{server} 127.0.0.1")];
        let libfabric = trial(Libfabric, "fi_pingpong", measure, size, &commands, readers::libfabric);

        match measure {
            Latency => vec![qperf("tcp_lat"), ucx("tag_lat"), libfabric],
            Rate => vec![ucx("tag_bw"), ucx("ucp_put_bw")],
            _ => vec![qperf("tcp_bw"), ucx("tag_bw"), ucx("ucp_put_bw"), libfabric],
        }
    }

    /// Round trips between two programs that sleep in epoll, on the local link or on the kernel's TCP.
    pub fn event_loop(&self, contender: Contender) -> Trial {
        let (launcher, transport) = if contender == Local { ("weft run -- ", "rdma") } else { ("", "tcp") };
        let count = self.count(1, 1e4, f64::MAX);
        let commands =
            [" --server", ""].map(|role| format!("{launcher}weft-bench event-loop {transport} {count}{role}"));
        trial(contender, "event loop", Other, 0, &commands, readers::figures)
    }

    /// Valkey's SET and GET, on the local link or on the kernel's TCP.
    pub fn valkey(&self, contender: Contender, clients: u32) -> Trial {
        let count = self.count(1, if clients == 1 { 1e4 } else { 1e5 }, f64::MAX);
        let server = "valkey-server --loglevel warning";
        let client = format!("valkey-benchmark -h 127.0.0.1 -c {clients} -n {count} -t set,get --csv");
        let commands = match contender {
            Local => [
                format!("weft run -- {server} --port 0 --rdma-bind 127.0.0.1 --rdma-port 6379"),
                format!("weft run -- {client} --rdma"),
            ],
            _ => [format!("{server} --bind 127.0.0.1"), client],
        };

        // Each request holds a key of 16 bytes.
        let least_bytes = (contender == Local).then_some(2 * 16 * u64::from(count));
        Trial {
            least_bytes,
            ..trial(contender, &format!("valkey-benchmark -c {clients}"), Other, 0, &commands, readers::valkey)
        }
    }

    /// Open MPI's collectives with all ranks on both cores, on the local link or on the kernel's TCP.
    pub fn mpi(&self, contender: Contender) -> Trial {
        let sums = self.count(1, 2000.0, f64::MAX);
        let all_to_alls = self.count(1, 250.0, f64::MAX);

        // Open MPI yields by itself when it knows of more ranks than cores, but it does not see that we chose two.
        let mpirun = format!(
            "mpirun --allow-run-as-root --oversubscribe --bind-to none -n {MPI_RANKS} --mca mpi_yield_when_idle 1"
        );
        let transport = match contender {
            Local => {
                "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs;ofi_rxm --mca btl self weft run --"
            }
            _ => "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo",
        };
        let command = format!("{mpirun} {transport} ./ranks {sums} {all_to_alls}");

        let blocks = all_to_alls * MPI_RANKS * (MPI_RANKS - 1);
        let least_bytes = (contender == Local).then_some(u64::from(blocks) * u64::from(BULK));
        Trial { least_bytes, ..trial(contender, "MPI", Other, 0, &[command], readers::figures) }
    }

    /// Writes on a simulated link that loses this share of its frames.
    pub fn goodput(&self, loss: f64) -> Trial {
        let command = format!("weft-bench goodput {loss} {}", self.count(1, 1024.0, f64::MAX));
        trial(Simulator, &format!("goodput at {}% loss", 100.0 * loss), Other, 0, &[command], readers::figures)
    }

    /// perftest does not look at its data, so the same settings also carry data that is checked.
    pub fn verify(&self, contender: Contender, mtu: u16) -> Trial {
        self.probe(contender, &format!("--mtu {mtu}"), "verify")
    }

    /// One of the `probe` worker's measurements, between two processes.
    pub fn probe(&self, contender: Contender, flags: &str, name: &str) -> Trial {
        let [server, client] = ["--server", ""].map(|role| format!("weft-bench probe {name} @ {} {role}", self.effort));
        trial(contender, name, Other, 0, &on_link(contender, flags, &server, &client), readers::figures)
    }
}

/// A short run of the raw link, whose speed shows whether the two cores share a cache.
pub fn gauge() -> Trial {
    Builder { effort: 0.05 }.raw(Bandwidth, 9000)
}
