//! Where a program runs: under `weft run` with certain flags, alone or facing a peer.

use std::{env, fs, iter};

use crate::isolation::is_real_root;
use crate::{Output, Process, Release, compile, copy_product, sh, spawn, wait_until};

/// The server's address on a DPDK link, from the range set aside for tests (RFC 2544).
pub const A: &str = "198.18.0.1";
/// The client's.
pub const B: &str = "198.18.0.2";

/// Gives the host the address [`A`] on an interface that is not the loopback, as most hosts have one.
pub fn add_interface() {
    sh(&format!("ip link add va type veth peer name vb && ip addr add {A}/24 dev va"));
    sh("ip link set va up && ip link set vb up");
}

/// [`sh`] as the user of [`Host::unprivileged`], whose home is the working directory.
#[track_caller]
pub fn sh_unprivileged(lines: &str) -> Output {
    fs::write("lines", lines).unwrap();
    sh(&format!("HOME=$PWD TMPDIR=$PWD {} sh lines", without_privilege()))
}

/// A command that runs another with no capabilities. It finds a copy of the product in the working directory.
fn without_privilege() -> String {
    copy_product(".");
    let become_nobody = if is_real_root() {
        "setpriv --reuid 65534 --regid 65534 --clear-groups"
    } else {
        "unshare --map-user 65534 --map-group 65534"
    };
    format!("prlimit --memlock=65536 {become_nobody}")
}

/// One end of a link.
#[derive(Clone, Default)]
pub struct Host {
    wrapper: String,
    flags: String,
}

impl Host {
    /// Runs programs under `weft run FLAGS`.
    pub fn new(flags: &str) -> Self {
        Self::default().with(flags)
    }

    /// Adds flags.
    pub fn with(&self, flags: &str) -> Self {
        Self { flags: format!("{} {flags}", self.flags), ..self.clone() }
    }

    /// The flags that it gives to `weft run`.
    pub fn flags(&self) -> &str {
        &self.flags
    }

    /// Puts a command before `weft run`, such as `env NAME=value` or `ip netns exec other`.
    pub fn under(&self, wrapper: &str) -> Self {
        Self { wrapper: format!("{wrapper} {}", self.wrapper), ..self.clone() }
    }

    /// Runs as a user with no capabilities, who may lock only 64 KiB of memory.
    pub fn unprivileged(&self) -> Self {
        self.under(&without_privilege())
    }

    /// Starts one program with its arguments.
    pub fn spawn(&self, program: &str) -> Process {
        spawn(&format!("exec {}weft run{} -- {program}", self.wrapper, self.flags))
    }

    /// Runs a program that must succeed.
    #[track_caller]
    pub fn run(&self, program: &str) -> Output {
        self.spawn(program).succeed()
    }

    /// Starts a case of `tests/programs/NAME.c` that needs no peer.
    pub fn case(&self, name: &str, case: &str) -> Process {
        self.spawn(&Pair::role(name, "alone", "127.0.0.1", case))
    }

    /// Starts a server and waits until it listens, through rdma_cm or on a kernel socket.
    #[track_caller]
    pub fn serve(&self, program: &str) -> Process {
        let mut server = self.under("env WEFT_LOG=info").spawn(program);
        server.wait_for("listens", |server| server.text().contains("listening on") || server.listens_in_kernel());
        server
    }
}

/// Two ends that can reach each other.
#[derive(Clone)]
pub struct Pair {
    /// The end that listens.
    pub server: Host,
    /// The end that connects.
    pub client: Host,
    /// Where the client finds the server.
    pub address: &'static str,
}

impl Pair {
    /// Two processes with no flags.
    pub fn local() -> Self {
        Self { server: Host::default(), client: Host::default(), address: "127.0.0.1" }
    }

    /// Two DPDK ports, at [`A`] and [`B`].
    pub fn dpdk(server_link: &str, client_link: &str) -> Self {
        let host = |link, address| Host::new(&format!("--link {link} --addr {address}/24"));
        Self { server: host(server_link, A), client: host(client_link, B), address: A }
    }

    /// The two ends of a memif, whose socket is named after the working directory.
    pub fn memif() -> Self {
        let socket = env::current_dir().unwrap().join("memif");
        let link = |role| format!("net_memif0,role={role},socket={}", socket.display());
        Self::dpdk(&link("server"), &link("client"))
    }

    /// Packet sockets on a new veth pair: `va` for the server and `vb` for the client.
    pub fn af_packet() -> Self {
        sh("ip link add va type veth peer name vb && ip link set va up && ip link set vb up");
        Self::dpdk("net_af_packet0,iface=va", "net_af_packet0,iface=vb")
    }

    /// The kernel's sockets across a new veth pair. The server has `va` and [`A`]. The client has `vb` and [`B`], in the
    /// namespace `far`.
    pub fn kernel() -> Self {
        sh(&format!(
            "set -e; ip netns add far; ip link add va type veth peer name vb netns far
             ip addr add {A}/24 dev va; ip link set va up
             ip -n far addr add {B}/24 dev vb; ip -n far link set vb up; ip -n far link set lo up"
        ));
        let host = Host::new("--link kernel");
        Self { client: host.under("ip netns exec far"), server: host, address: A }
    }

    /// Changes both ends.
    pub fn map(&self, change: impl Fn(&Host) -> Host) -> Self {
        Self { server: change(&self.server), client: change(&self.client), ..*self }
    }

    /// Adds flags at both ends.
    pub fn with(&self, flags: &str) -> Self {
        self.map(|host| host.with(flags))
    }

    /// Runs a server and then its client. Both must succeed. Returns the client's output.
    #[track_caller]
    pub fn run(&self, server: &str, client: &str) -> Output {
        let mut server = self.server.serve(server);
        let mut client = self.client.spawn(client);
        wait_until("the server or the client ends", || !server.is_running() || !client.is_running());
        // If the first to end has failed, the other may wait for ever.
        if client.is_running() {
            server.succeed();
            client.succeed()
        } else {
            let output = client.succeed();
            server.succeed();
            output
        }
    }

    /// Ten pings, each of which rping checks.
    #[track_caller]
    pub fn rping(&self, flags: &str) {
        let common = format!("-a {} -C 10 -V {flags}", self.address);
        self.run(&format!("rping -s {common}"), &format!("rping -c -v {common}")).expect("rdma-ping-9");
    }

    /// The same with a release's own rping. The client's end is not awaited, since from release 59 a race of its own
    /// can keep it from ending (docs/rdma-core.md).
    #[track_caller]
    pub fn rping_of(&self, release: &Release) {
        let rping = release.program(&format!("rping -a {} -C 10 -V", self.address));
        let server = self.server.serve(&format!("{rping} -s"));
        let mut client = self.client.spawn(&format!("stdbuf -oL {rping} -c -v"));
        client.wait_for_text("rdma-ping-9");
        server.succeed();
    }

    /// Runs a perftest command at both ends. It must print a row of results that are not zero.
    #[track_caller]
    pub fn perftest(&self, command: &str) -> Output {
        self.perftest_with_server_flags(command, "")
    }

    #[track_caller]
    fn perftest_with_server_flags(&self, command: &str, flags: &str) -> Output {
        // Without -R, perftest meets its peer on a kernel socket.
        let address = if command.contains(" -R") { self.address } else { "127.0.0.1" };
        let run = || self.run(&format!("{command} -F {flags}"), &format!("{command} -F {address}"));

        // perftest prints zeros if it loses its CPU while it times the clock. Only that is tried again.
        let mut attempts = iter::repeat_with(run).take(5);
        let output = attempts.find(|output| !output.text.contains("Correlation coefficient"));
        let output = output.expect("perftest could not time the clock");

        // The fifth column has the message rate or the typical latency. A slow run's bandwidth rounds to zero.
        let is_result = |row: &str| {
            let before_log = row.split("weft:").next().unwrap();
            let numbers: Vec<f64> = before_log.split_whitespace().map_while(|cell| cell.parse().ok()).collect();
            numbers.get(4).is_some_and(|figure| *figure > 0.0)
        };
        assert!(output.text.lines().any(is_result), "`{command}` printed no results");
        output
    }

    /// `ib_send_bw` with events at the server alone. On iWARP a client that has them can hang (docs/programs.md).
    #[track_caller]
    pub fn send_bw_to_sleeping_server(&self) {
        self.perftest_with_server_flags("ib_send_bw -R -n 1000", "-e").expect(" 1000 ");
    }

    /// Compiles `tests/programs/NAME.c`, and returns the command for one role in one of its cases.
    pub fn role(name: &str, role: &str, address: &str, case: &str) -> String {
        compile(name);
        format!("{name} {role} {address} {case}")
    }

    /// Runs both roles of a case.
    #[track_caller]
    pub fn program(&self, name: &str, case: &str) -> Output {
        self.run(&Self::role(name, "server", self.address, case), &Self::role(name, "client", self.address, case))
    }

    /// Starts both roles of a case, the server first, and waits until each has printed `sign`.
    #[track_caller]
    pub fn start(&self, name: &str, case: &str, sign: &str) -> [Process; 2] {
        let server = self.server.serve(&Self::role(name, "server", self.address, case));
        let mut ends = [server, self.client.spawn(&Self::role(name, "client", self.address, case))];
        ends.iter_mut().for_each(|end| end.wait_for_text(sign));
        ends
    }
}
