//! One port, shared through `weft switch`.

use std::fs;

use rustix::process::Signal;
use weft_tests::{A, B, Host, Pair, Process, counter, isolated, sh, spawn};

fn start(flags: &str) -> Process {
    let mut switch = spawn(&format!("exec weft switch --name shared {flags}"));
    switch.wait_for_text("is ready");
    switch
}

/// A switch on one end of a memif pair, with the server behind it.
fn behind_memif() -> (Process, Pair) {
    let pair = Pair::memif();
    (start(pair.server.flags()), Pair { server: Host::new("--link switch:shared"), ..pair })
}

#[test]
fn processes_share_the_port_and_reach_each_other() {
    isolated(|| {
        let (switch, pair) = behind_memif();
        let rping = |role: &str, port: u16| format!("rping {role} -a {A} -p {port} -C 10 -V");
        for (port, server) in (7001..7005).map(|port| (port, pair.server.serve(&rping("-s", port)))).collect::<Vec<_>>()
        {
            pair.client.run(&rping("-c", port));
            server.succeed();
        }
        pair.perftest("ib_write_bw -R -n 1000");
        pair.program("transfers", "sizes");
        assert!(counter(switch.pid(), "frames_in") > 40_000 && counter(switch.pid(), "segments_out") > 0);
        let inside = Pair { client: pair.server.clone(), ..pair };
        inside.program("transfers", "sizes");
        inside.perftest("ib_read_bw -n 1000");
    });
}

#[test]
fn long_frames_leave_intact_from_a_programs_own_buffers() {
    isolated(|| {
        let (_switch, pair) = behind_memif();
        let outward = Pair { server: pair.client.clone(), client: pair.server.clone(), ..pair };
        let server = outward.server.serve(&format!("rping -s -a {B} -S 60000 -C 200 -V"));
        outward.client.run(&format!("rping -c -a {B} -S 60000 -C 200 -V"));
        server.succeed();
    });
}

#[test]
fn a_killed_programs_peer_is_told_and_its_port_is_free() {
    isolated(|| {
        let (_switch, pair) = behind_memif();
        // With keepalive off, only the switch can end an idle peer's wait.
        let pair = pair.with("--keepalive 0");
        for (case, sign) in [("idle", "connected"), ("stream_until_broken", "streaming")] {
            let [server, client] = pair.start("transfers", case, sign);
            server.signal(Signal::KILL);
            client.succeed();
        }
    });
}

#[test]
fn a_killed_switch_fails_its_programs_and_restarts_with_no_clean_up() {
    isolated(|| {
        for _ in 0..2 {
            let (switch, pair) = behind_memif();
            let [server, client] =
                pair.with("--retry-timeout 1h").start("transfers", "stream_until_broken", "streaming");
            switch.signal(Signal::KILL);
            server.succeed().expect("switch shared has stopped").expect("flushed");
            client.succeed();
            switch.finish();
        }
    });
}

#[test]
fn the_host_keeps_its_network_beside_rdma() {
    isolated(|| {
        // The kernels leave the veth pair alone, as they would NICs on vfio-pci.
        sh("set -e; ip netns add far; ip link add va type veth peer name vb netns far
    quiet() { $1 sysctl -qw net.ipv6.conf.$2.disable_ipv6=1 net.ipv4.conf.$2.rp_filter=1; $1 ip link set $2 up arp off; }
    quiet env va; quiet 'ip netns exec far' vb; ip -n far link set lo up");
        // The far host is built the same way, so both have a kernel and weft on one address.
        let link = |interface, own: &str, six| {
            format!("--link net_af_packet0,iface={interface} --addr {own}/24 --addr {six}/64")
        };
        let _near = start(&format!("{} --tap host0", link("va", A, "fd00::1")));
        let mut far =
            spawn(&format!("exec ip netns exec far weft switch --name far {} --tap host0", link("vb", B, "fd00::2")));
        far.wait_for_text("is ready");
        let client = Host::new("--link switch:far").under("ip netns exec far");
        let pair = Pair { server: Host::new("--link switch:shared"), client, address: A };

        sh(&format!("ip netns exec far ping -c 1 -w 20 {A} && ip netns exec far ping -c 1 -w 20 fd00::1"));
        let output = pair.run("qperf", &format!("qperf {A} -cm1 -t 1 tcp_bw rc_bw quit"));
        assert_eq!(output.text.matches("bw  =").count(), 2);
        pair.rping("");
        Pair { address: "fd00::1", ..pair.clone() }.rping("");

        let _weft = pair.server.serve("rping -s -p 7001");
        assert!(std::net::TcpListener::bind((A, 7001)).is_err());
        let _kernel = std::net::TcpListener::bind((A, 7002)).unwrap();
        pair.server.spawn("rping -s -p 7002").fail().expect("Address already in use");
    });
}

#[test]
fn a_tap_without_the_tun_device_fails_with_the_cure() {
    isolated(|| {
        sh("mount -t tmpfs empty /dev/net");
        let line = format!("weft switch --name shared --link net_null0,no-rx=1 --addr {A}/24 --tap host0");
        spawn(&line).fail().expect("run `modprobe tun`");
    });
}

#[test]
fn a_limit_of_the_switch_or_of_its_program_is_named() {
    isolated(|| {
        let switch = start(&format!("--link net_null0,no-rx=1 --addr {A}/24 --mtu 9000"));
        let host = Host::new("--link switch:shared");
        // The two pools alone take 74 MB.
        host.spawn("prlimit --as=60000000 rping -s").fail().expect("RLIMIT_AS");

        sh(&format!("prlimit --pid {} --fsize=16384:", switch.pid()));
        host.spawn("rping -s").fail().expect("the switch's process").expect("RLIMIT_FSIZE");

        // Linux gives out the lowest number that is free, and this limit leaves none.
        let is_free = |number: &u32| fs::read_link(format!("/proc/{}/fd/{number}", switch.pid())).is_err();
        let lowest_free = (0..).find(is_free).unwrap();
        sh(&format!("prlimit --pid {} --nofile={lowest_free}:", switch.pid()));
        host.spawn("rping -s").fail().expect("the switch's process").expect("RLIMIT_NOFILE");
    });
}
