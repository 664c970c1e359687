//! iWARP on `--link kernel`, between two containers.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use weft_tests::{A, B, Host, Pair, Process, counter, isolated, sh, spawn, stat, wait_until};

use crate::selftest::expect_pass;

/// The port of rping's server.
const RPING: u16 = 7174;

/// An MPA request of revision 1 that asks for CRCs and offers weft's records.
const REQUEST: &[u8] = b"MPA ID Req Frame\x41\x01\0\0";

fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

#[test]
fn stock_programs_connect_with_no_privilege() {
    isolated(|| {
        let Pair { server, .. } = Pair::kernel();
        let server = server.unprivileged();
        let pair = Pair { client: server.under("ip netns exec far"), server, address: A };
        pair.rping("-S 60000");
        pair.run("ucmatose -c 100", &format!("ucmatose -c 100 -s {A}")).expect("return status 0");
        for test in ["write_bw -R", "read_bw -R -e", "send_bw -R", "write_lat -R", "write_bw", "atomic_bw"] {
            let command = format!("ib_{test} -F -n 100");
            pair.run(&command, &format!("{command} {A}")).expect(" 100 ");
        }
        pair.send_bw_to_sleeping_server();
        pair.run("ibv_rc_pingpong -g 0", &format!("ibv_rc_pingpong -g 0 {A}")).expect("1000 iters");

        let pingpong = "fi_pingpong -p verbs -e msg -I 10 -S 4096 -c";
        pair.run(pingpong, &format!("{pingpong} {A}")).expect("=10 ");
        let _qperf = pair.server.serve("qperf");
        pair.client.run(&format!("qperf {A} -cm1 -t 1 rc_bw quit")).expect("bw  =");
    });
}

#[test]
fn data_arrives_intact_and_a_refused_write_fails_at_its_sender() {
    isolated(|| {
        let pair = Pair::kernel();
        for case in ["sizes", "lists_and_flags", "threads", "passive_target"] {
            pair.program("transfers", case);
        }
        pair.program("transfers", "refused_writes");
        pair.program("transfers", "rejection").expect("Connection refused, reason intact");
        pair.program("rings", "waiting_send_holds_up_no_other");

        for flags in ["--extensions off", "--markers on", "--mpa-rev 1"] {
            Pair { server: pair.server.with(flags), ..pair.clone() }.rping("-S 60000");
        }
        Pair { server: pair.server.with("--cores 0,1"), ..pair }
            .run("ucmatose -c 16 -C 2", &format!("ucmatose -c 16 -C 2 -s {A}"));
    });
}

#[test]
fn the_verbs_and_rdma_cm_behave_as_on_the_other_links() {
    isolated(|| {
        let host = Host::new("--link kernel");
        for case in ["refused_access", "late_receive", "absent_peer", "reset_and_reuse", "atomics_and_immediates"] {
            host.case("verbs", case).succeed();
        }
        host.case("verbs", "second_slot").succeed();
        for case in ["nobody_listens", "ports", "wildcards", "simultaneous_disconnect", "backlog", "reuseaddr"] {
            host.case("connections", case).succeed();
        }
    });
}

#[test]
fn gid_0_is_the_primary_address_and_addresses_that_come_later_work() {
    isolated(|| {
        let pair = Pair::kernel();
        sh(&format!(
            "ip link add other type veth && ip addr add 198.18.5.1/24 dev other && ip route add default via {B}"
        ));
        let info = pair.server.run("ibv_devinfo -v").text;
        let gid = info.lines().find(|line| line.contains("GID[  0]")).unwrap();
        assert!(gid.contains(A) || gid.contains("c612:0001"), "{gid}");

        let server = pair.server.serve("rping -s -a :: -C 10 -V");
        sh("ip addr add fd00::1/64 dev va nodad && ip -n far addr add fd00::2/64 dev vb nodad");
        pair.client.run("rping -c -a fd00::1 -C 10 -V -v").expect("rdma-ping-9");
        server.succeed();

        pair.client.spawn("rping -c -a 198.18.9.9").fail().expect("ip route get 198.18.9.9");
        Host::default().spawn(&format!("rping -c -a {B}")).fail().expect("--link kernel");
    });
}

#[test]
fn an_address_that_moves_to_another_host_is_no_longer_ours() {
    isolated(|| {
        let pair = Pair::kernel();
        sh("ip addr add 198.18.0.9/24 dev va");
        pair.server.run(&Pair::role("connections", "alone", "198.18.0.9", "address_moves_away"));
    });
}

#[test]
fn a_port_has_one_owner_and_is_free_as_soon_as_that_is_killed() {
    isolated(|| {
        let pair = Pair::kernel();
        let taken = TcpListener::bind((A, RPING)).unwrap();
        pair.server.spawn("rping -s").fail().expect("Address already in use");
        drop(taken);

        let _owner = pair.server.serve("rping -s");
        pair.server.spawn("rping -s").fail().expect("Address already in use");

        for _ in 0..2 {
            let [server, client] = pair.start("transfers", "stream_until_broken", "streaming");
            wait_until("`weft stat` shows the traffic", || counter(server.pid(), "bytes_in") > 100_000);
            wait_until("`weft stat` shows the peer", || stat(server.pid()).to_string().contains(B));
            server.signal(Signal::KILL);
            client.succeed().expect("flushed");
            server.finish();
        }
    });
}

#[test]
fn garbage_and_stalled_handshakes_take_few_descriptors_and_keep_no_client_out() {
    isolated(|| {
        let pair = Pair::kernel();
        let server = pair.server.under("prlimit --nofile=256").serve("rping -s -C 10 -V");
        let before = descriptors(server.pid());

        let connect = |bytes: &[u8]| {
            let mut stream = TcpStream::connect((A, RPING)).unwrap();
            stream.write_all(bytes).unwrap();
            stream
        };
        for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 3000], b"MPA ID Req Frame\x41\x01\xff\xff"] {
            assert!(connect(garbage).read(&mut [0]).is_err(), "it is reset");
        }

        let mut stalled: Vec<_> = (0..160).map(|index| connect(&REQUEST[..index % REQUEST.len()])).collect();
        assert!(stalled[0].read(&mut [0]).is_err(), "the oldest gives way");
        assert!(descriptors(server.pid()) <= before + 256 / 4 + 2);

        pair.client.run(&format!("rping -c -a {A} -C 10 -V -v")).expect("rdma-ping-9");
        server.succeed();
    });
}

/// Starts a server that may have 128 descriptors, and sends it 120 requests: by rdma_cm's port, or by its slot's.
fn flood(case: &str, is_by_number: bool) -> (Process, Vec<TcpStream>) {
    let mut server =
        Host::new("--link kernel --connect-timeout 100ms").under("prlimit --nofile=128").case("connections", case);
    server.wait_for_text("is ready");
    let slot: u16 = server.text().split(" is ready").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    let port = if is_by_number { 20480 + slot } else { 7001 };

    let connect = |_| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.write_all(REQUEST).unwrap();
        stream
    };
    (server, (0..120).map(connect).collect())
}

/// How many of a flood's connections have given way. Also checks that the program is left most of its descriptors.
fn evictions(server: &Process) -> u64 {
    assert!(descriptors(server.pid()) < 128 / 2);
    stat(server.pid())["engines"][0]["drops"]["no_memory"].as_u64().unwrap()
}

#[test]
fn a_flood_of_rejected_or_held_requests_takes_a_quarter_of_the_descriptors() {
    isolated(|| {
        for (case, is_by_number) in [("rejects_all", false), ("never_looks", true)] {
            let (mut server, _streams) = flood(case, is_by_number);
            wait_until("some have given way", || evictions(&server) >= 32);
            assert!(server.is_running() && !server.text().contains("wait to be accepted"));
        }
    });
}

#[test]
fn a_slow_server_keeps_the_requests_that_it_has_and_is_told_why_others_wait() {
    isolated(|| {
        let (mut server, _streams) = flood("never_looks", false);
        server.wait_for_text("answered some of 32 requests; a higher `ulimit -n`");
        assert_eq!(evictions(&server), 0);
    });
}

#[test]
fn a_record_of_garbage_ends_in_a_terminate() {
    isolated(|| {
        let mut server = Pair::kernel().server.serve("rping -s");
        let mut stream = TcpStream::connect((A, RPING)).unwrap();
        stream.write_all(REQUEST).unwrap();
        let mut reply = [0; 20];
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(&reply[..17], b"MPA ID Rep Frame\x42");

        // The header's length and acknowledgement are as large as they can be. A responder is silent until it has had one
        // good FPDU, so an empty Write comes first.
        let write = [&[0, 14, 0xc1, 0x40][..], &[0; 12]].concat();
        let crc = weft_wire::digest::crc32c(0, &write).to_le_bytes();
        stream.write_all(&[&[0xff; 16][..], &write, &crc, &[1; 1000]].concat()).unwrap();
        server.wait_for_text("Terminate to");
    });
}

#[test]
fn a_process_that_runs_out_of_descriptors_says_so() {
    isolated(|| {
        let pair = Pair::kernel();
        let mut server = pair.server.under("prlimit --nofile=32").serve("ucmatose -c 50");
        let _client = pair.client.spawn(&format!("ucmatose -c 50 -s {A}"));
        server.wait_for_text("connections wait to be accepted");
    });
}

#[test]
fn the_doctor_and_the_selftest_pass() {
    isolated(|| {
        Pair::kernel();
        sh("weft doctor --link kernel").expect(&format!("GID 0 is {A}")).expect("kernel should work");

        let selftest = "weft selftest --link kernel --measure 20ms";
        expect_pass([spawn(&format!("exec {selftest}")), spawn(&format!("exec ip netns exec far {selftest} {A}"))]);
    });
}

#[test]
fn weft_on_dpdk_is_a_peer_in_both_roles() {
    isolated(|| {
        sh(&format!(
            "set -e; ip link add va type veth peer name vb; ip addr add {A}/24 dev va; ip link set va up; ip link set vb up
             ethtool -K va tx off tso off gso off"
        ));
        let kernel = Host::new("--link kernel");
        let dpdk = Host::new(&format!("--link net_af_packet0,iface=vb --addr {B}/24"));
        // The kernel must not answer for its address on the port's side of the pair.
        sh("echo 1 >/proc/sys/net/ipv4/conf/vb/arp_ignore");

        for (server, client, address) in [(&kernel, &dpdk, A), (&dpdk, &kernel, B)] {
            let pair = Pair { server: server.clone(), client: client.clone(), address };
            pair.rping("-S 60000");
            pair.perftest("ib_atomic_bw -x 0 -n 100");
        }
    });
}
