//! What needs another kernel: Linux's own RDMA devices, other users, and NICs on vfio-pci.

use std::time::Duration;

use weft_tests::{
    A, B, Guest, Host, Output, Pair, WAIT_FOR_SIW, isolated_for, prepare_guest, sh, source_root, spawn, with_guest,
};

use crate::selftest::expect_pass;

/// siw in the guest, and weft on the other end of its NIC.
struct Interop<'a> {
    guest: &'a Guest,
    weft: Host,
    /// siw's address, and weft's.
    addresses: (&'static str, &'static str),
}

impl Interop<'_> {
    /// Runs a pair of commands with siw serving, and then with weft serving. `@` is the server's address.
    fn both_ways(&self, server: &str, client: &str) -> [Output; 2] {
        let at = |address: &str| [server, client].map(|command| command.replace('@', address));
        let [serve, call] = at(self.addresses.0);
        let siw = self.guest.spawn(&serve);
        self.await_listener();
        let from_weft = self.weft.run(&call);
        siw.succeed();

        let [serve, call] = at(self.addresses.1);
        let weft = self.weft.serve(&serve);
        let from_siw = self.guest.sh(&call);
        weft.succeed();
        [from_weft, from_siw]
    }

    fn rping(&self) {
        for output in self.both_ways("rping -s -a @ -C 10 -V -S 4001", "rping -c -a @ -C 10 -V -S 4001 -v") {
            output.expect("rdma-ping-9");
        }
    }

    fn perftest(&self) {
        for test in ["write", "read", "send"] {
            let command = format!("ib_{test}_bw -R -F -s 5001 -n 50");
            self.both_ways(&command, &format!("{command} @")).iter().for_each(|output| _ = output.expect(" 5001 "));
        }
    }

    fn case(&self, case: &str) -> [Output; 2] {
        self.both_ways(&Pair::role("transfers", "server", "@", case), &Pair::role("transfers", "client", "@", case))
    }

    /// Each side oversteps the other's region. siw can hang once it has sent a Terminate, so this comes last, and its
    /// programs are not waited for.
    fn terminate(&self) {
        let role = |role, address| Pair::role("transfers", role, address, "overrun");
        let weft = self.weft.serve(&role("server", self.addresses.1));
        let _client = self.guest.spawn(&role("client", self.addresses.1));
        weft.succeed().expect("Terminate to").expect("outside the region");

        let _server = self.guest.spawn(&role("server", self.addresses.0));
        self.await_listener();
        let weft = self.weft.with("--log warn").run(&role("client", self.addresses.0));
        weft.expect("Terminate from").expect("outside the region");
    }

    fn await_listener(&self) {
        self.guest.sh("until [ \"$(rdma res show cm_id state LISTEN)\" ]; do sleep 0.1; done");
    }

    fn set(&self, parameter: &str, value: u8) {
        self.guest.sh(&format!("echo {value} >/sys/module/siw/parameters/{parameter}"));
    }
}

#[test]
fn weft_and_linux_siw_work_together_in_both_roles() {
    with_guest("", |guest| {
        guest.sh(&format!(
            "set -e; ip link set eth0 up; ip addr add {A}/24 dev eth0; ip addr add fd00::1/64 dev eth0 nodad
             modprobe siw; rdma link add siw0 type siw netdev eth0"
        ));
        let patient = Host::new(WAIT_FOR_SIW);
        let on_tap = patient.with("--link net_af_packet0,iface=tap0,qdisc_bypass=0");
        let weft = on_tap.with(&format!("--addr {B}/24 --addr fd00::2/64"));
        let plain = Interop { guest, weft: weft.clone(), addresses: (A, B) };
        let with = |flags| Interop { weft: weft.with(flags), ..plain };
        plain.rping();
        plain.perftest();
        ["--crc off", "--peer-to-peer off"].into_iter().for_each(|flags| with(flags).rping());
        // rping's server takes its read depth from the request, and for revision 1 siw reports none.
        plain.set("mpa_version", 1);
        with("--mpa-rev 1").case("passive_target");
        plain.set("mpa_version", 2);
        Interop { addresses: ("fd00::1", "fd00::2"), ..with("") }.rping();
        let [from_weft, from_siw] = plain.case("rejection");
        from_weft.expect("Connection refused, reason intact");
        from_siw.expect("reason intact");

        sh("ip addr add 198.18.0.3/24 dev tap0");
        let on_sockets = Interop { guest, weft: patient.with("--link kernel"), addresses: (A, "198.18.0.3") };
        on_sockets.rping();
        on_sockets.both_ways("ib_read_bw -R -F -s 5001 -n 50", "ib_read_bw -R -F -s 5001 -n 50 @");
        sh("ip addr del 198.18.0.3/24 dev tap0");

        plain.set("peer_to_peer", 1);
        plain.set("mpa_crc_required", 1);
        with("--crc off").rping();

        guest.sh("nft add table inet lossy; for hook in input output; do
                nft \"add chain inet lossy $hook { type filter hook $hook priority 0; }\"
                nft add rule inet lossy $hook meta l4proto tcp numgen random mod 100 == 0 counter drop; done");
        plain.rping();
        plain.perftest();
        assert!(!guest.sh("nft list ruleset").expect("packets").text.contains("packets 0 "));

        guest.sh("set -e; nft flush ruleset; rdma link del siw0; ip link add eth0.7 link eth0 up type vlan id 7
                  ip addr add 198.18.7.1/24 dev eth0.7; rdma link add siw0 type siw netdev eth0.7");
        let weft = on_tap.with("--addr 198.18.7.2/24 --vlan 7");
        let tagged = Interop { guest, weft, addresses: ("198.18.7.1", "198.18.7.2") };
        tagged.rping();
        tagged.terminate();
    });
}

#[test]
fn real_devices_stay_usable_and_the_switch_admits_by_group() {
    with_guest("", |guest| {
        guest.sh(&format!(
            "set -e; ip link set eth0 up; ip addr add {A}/24 dev eth0; modprobe rdma_rxe; rdma link add rxe0 type rxe netdev eth0"
        ));
        let listed = guest.sh("weft run -- ibv_devices").text;
        assert!(listed.find("weft0").unwrap() < listed.find("rxe0").unwrap());
        let pingpong = "weft run -- ibv_rc_pingpong -d rxe0 -g 1 -n 50 -c -e";
        let server = guest.spawn(pingpong);
        guest
            .sh(&format!("until ss -ltn | grep -q 18515; do sleep 0.1; done; {pingpong} 127.0.0.1"))
            .expect("50 iters");
        server.succeed();
        guest.spawn("weft run --plugin -- true").fail().expect_one_line("leave out --plugin");

        let mut switch =
            guest.spawn(&format!("weft switch --name s --link net_null0,no-rx=1 --addr {B}/24 --group 77"));
        switch.wait_for_text("is ready");
        let user =
            |id, group| format!("setpriv --reuid {id} --regid {group} --clear-groups weft run --link switch:s --");
        guest.spawn(&format!("{} true", user(1000, 78))).fail().expect_one_line("admits only user 0 and group 77");
        guest.spawn(&format!("{} rping -s -p 80", user(1000, 77))).fail().expect("Permission denied");
        let mut server = guest.spawn(&format!("WEFT_LOG=info {} rping -s -C 3 -V", user(1000, 77)));
        server.wait_for_text("listening on");
        guest.sh(&format!("{} rping -c -a {B} -C 3 -V -v", user(1001, 77))).expect("rdma-ping-2");
    });
}

fn on_vfio(model: &str, kernel_driver: &str) {
    with_guest(&format!("--iommu --nic {model}"), |guest| {
        let pci = guest.sh("ethtool -i eth0 | awk '/bus-info/ { printf $2 }'").text;
        guest.sh("weft devices").expect(&pci).expect(kernel_driver).expect("eth0");
        guest.spawn(&format!("weft doctor --link {pci}")).fail().expect(&format!("run `weft bind {pci}`"));
        guest.sh("ip link set eth0 up && ip addr add 198.18.5.1/24 dev eth0");
        guest.spawn(&format!("weft bind {pci}")).fail().expect_one_line("eth0 has the address 198.18.5.1/24");
        guest.sh("ip -4 addr flush dev eth0 && ip route add 198.18.6.0/24 dev eth0");
        guest.spawn(&format!("weft bind {pci}")).fail().expect_one_line("eth0 carries a route");
        guest.sh(&format!("weft bind --force {pci} && weft devices && weft doctor --link {pci}")).expect("vfio-pci");

        let client = Host::new(&format!("--link net_af_packet0,iface=tap0 --addr {B}/24"));
        let on_nic =
            |program: &str| guest.spawn(&format!("WEFT_LOG=info weft run --link {pci} --addr {A}/24 -- {program}"));
        for (serve, call, sign) in [
            ("rping -s -C 10 -V -S 60000", "rping -c -C 10 -V -S 60000 -v -a", "rdma-ping-9"),
            ("ib_write_bw -R -F -n 20", "ib_write_bw -R -F -n 20", " 65536 "),
            ("ib_read_bw -R -F -n 20", "ib_read_bw -R -F -n 20", " 65536 "),
        ] {
            let mut server = on_nic(serve);
            server.wait_for_text("listening on");
            if serve.starts_with("rping") {
                on_nic("rping -s").fail().expect("another process has it");
                guest.spawn(&format!("weft unbind {pci}")).fail().expect_one_line("end it");
            }
            client.run(&format!("{call} {A}")).expect(sign);
            server.succeed();
        }
        selftest_on_nic(guest, &pci, &client);
        if model.starts_with("virtio") {
            close_and_open_again(guest, &pci, &client);
        }
        guest.sh(&format!("weft unbind {pci}")).expect_one_line(kernel_driver);
    });
}

/// The guest's NIC passes the selftest, with its offloads in force.
fn selftest_on_nic(guest: &Guest, pci: &str, client: &Host) {
    let mut on_nic = guest.spawn(&format!("weft selftest --link {pci} --addr {A}/24 --measure 200ms"));
    on_nic.wait_for_text("waiting peer");
    let outside = spawn(&format!("weft selftest {} {A}", client.flags()));
    expect_pass([on_nic, outside]);
}

/// The NIC is freed with the device, and carries data afterwards. A start that VFIO refuses frees it too.
fn close_and_open_again(guest: &Guest, pci: &str, client: &Host) {
    let on_nic = |role, case| format!("weft run --link {pci} --addr {A}/24 -- {}", Pair::role("dpdk", role, A, case));

    let mut server = guest.spawn(&format!("WEFT_LOG=info {}", on_nic("server", "reopen_and_be_written_to")));
    server.wait_for_text(&format!("listening on {A}:7471"));
    client.run(&Pair::role("dpdk", "client", A, "write_to_peer"));
    server.succeed();

    let without_privilege = "setpriv --bounding-set -ipc_lock";
    let output = guest.sh(&format!("{without_privilege} {}", on_nic("alone", "little_locked_memory")));
    output.expect("RLIMIT_MEMLOCK");
    assert!(output.text.lines().all(|line| line.contains("RLIMIT_MEMLOCK")), "{}", output.text);
}

#[test]
fn virtio_works_on_vfio_pci() {
    on_vfio("virtio-net-pci", "virtio-pci");
}

#[test]
fn e1000e_works_on_vfio_pci() {
    on_vfio("e1000e", "e1000e");
}

/// siw is left out because on a busy host it can stall against itself: its server overlooks the client's first FPDU.
#[test]
fn the_benchmark_runs_weft_beside_rxe() {
    prepare_guest();
    isolated_for(Duration::from_secs(600), || {
        let bench = "weft-bench guest --quick --work ib_send_lat --only memif,roce,local,rxe";
        let command = format!("cd '{}' && {bench}", source_root().display());
        let output = sh(&format!("out=$PWD; {command} --out \"$out\""));
        ["EMULATED", "weft memif", "weft local", "rxe"].iter().for_each(|sign| _ = output.expect(sign));
    });
}
