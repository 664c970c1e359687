//! RoCE on the kernel's UDP sockets, between two namespaces and without privilege.

use std::fs;
use std::net::UdpSocket;

use weft_tests::{A, B, Host, Output, Pair, counter, isolated, sh, spawn, stat, wait_until};

use crate::selftest::expect_pass;

/// The server is in the test's namespace, and the client in `far`. GID 0 is an IPv4 address, and GID 1 an IPv6 one.
fn pair() -> Pair {
    let pair = Pair::kernel().with("--transport roce --log info");
    sh("set -e; ip addr add fd00::1/64 dev va nodad; ip -n far addr add fd00::2/64 dev vb nodad");

    // Privilege is given up last, since entering a namespace needs it.
    let server = pair.server.unprivileged();
    Pair { client: server.under("ip netns exec far"), server, ..pair }
}

/// Runs a program whose client takes the server's address last.
#[track_caller]
fn run(pair: &Pair, command: &str) -> Output {
    pair.run(command, &format!("{command} {}", pair.address))
}

fn udaddy(pair: &Pair) {
    pair.run(&format!("udaddy -b {}", pair.address), &format!("udaddy -s {}", pair.address)).expect("return status 0");
}

/// Adds a rule of nftables for what comes to the server's slots.
fn filter_input(rule: &str) {
    sh(&format!(
        "set -e; nft add table inet faults; nft 'add chain inet faults input {{ type filter hook input priority 0; }}'
         nft add rule inet faults input udp dport 20480-21503 {rule}"
    ));
}

/// Does something to every 61st of those messages that are longer than `length`. That is more than the packets of a
/// Read of 60,000 bytes, so that its retries cannot each lose the same one.
fn tamper(length: usize, action: &str) {
    filter_input(&format!("udp length '>' {length} numgen inc mod 61 == 20 {action}"));
}

#[test]
fn each_service_runs_over_each_family() {
    isolated(|| {
        let pair = pair();
        for (service, size) in [("rc", 70001), ("uc", 5000), ("ud", 1000)] {
            for gid in [0, 1] {
                let output = run(&pair, &format!("ibv_{service}_pingpong -g {gid} -c -e -n 20 -s {size}"));
                assert_eq!(output.logged("bytes_in"), [20 * size]);
                assert!(!output.text.contains("invalid data"));
            }
        }
        run(&pair, "ibv_srq_pingpong -g 0 -c -n 100").expect("100 iters");
        for test in ["read_bw -R", "atomic_bw", "send_lat -c UD", "write_lat -c UC"] {
            assert!(run(&pair, &format!("ib_{test} -F -n 50")).logged("frames_in")[0] >= 50);
        }
    });
}

#[test]
fn rdma_cm_connects_looks_up_and_joins_over_each_family() {
    isolated(|| {
        let ipv4 = pair();
        let ipv6 = Pair { address: "fd00::1", ..ipv4.clone() };
        for (pair, client, group) in [(ipv4, B, "239.1.2.3"), (ipv6, "fd00::2", "ff0e::123")] {
            pair.rping("-S 60000");
            udaddy(&pair);

            let mckey = format!("mckey -m {group} -b");
            let mut members = [(&pair.server, pair.address), (&pair.server, pair.address), (&pair.client, client)]
                .map(|(host, address)| host.under("stdbuf -oL").spawn(&format!("{mckey} {address}")));
            members.iter_mut().for_each(|member| member.wait_for_text("joined"));
            pair.client.run(&format!("{mckey} {client} -s -o"));
            members.into_iter().for_each(|member| _ = member.succeed().expect("return status 0"));
        }
    });
}

#[test]
fn rdma_cm_and_datagrams_behave_as_on_other_links() {
    isolated(|| {
        let pair = pair();
        for case in ["terms", "disconnect", "rejections", "lookups"] {
            pair.server.run(&Pair::role("roce_cm", "alone", A, case));
        }
        for case in ["sizes", "keys", "multicast", "forked_child"] {
            pair.server.case("roce_datagrams", case).succeed();
        }
        pair.server.case("verbs", "second_slot").succeed();
        pair.program("roce_cm", "exit_while_connected");
        pair.program("transfers", "sizes");
        pair.program("lifecycle", "fork_with_traffic");

        // It would ask for a flow label, which is the kernel's to choose.
        sh("sysctl net.ipv6.conf.all.disable_ipv6=1");
        pair.server.case("roce_datagrams", "header").succeed();
    });
}

#[test]
fn processes_share_an_address_and_its_ports() {
    isolated(|| {
        let pair = pair();
        let _bystander = pair.server.serve("rping -s -p 7001");
        pair.rping("");
        Pair { client: pair.server.clone(), address: "127.0.0.1", ..pair.clone() }.rping("");

        for address in [A, "fd00::1"] {
            let client = pair.client.spawn(&format!("rping -c -a {address} -p 7002"));
            client.fail().expect("RDMA_CM_EVENT_REJECTED, error 8");
        }
        let _socket = UdpSocket::bind((A, 7174)).unwrap();
        for port in [7001, 7174] {
            pair.server.spawn(&format!("rping -s -p {port}")).fail().expect("Address already in use");
        }
        pair.server.spawn("udaddy").fail().expect("cannot listen on UDP port 7174");
    });
}

#[test]
fn a_server_answers_from_the_address_that_was_asked() {
    isolated(|| {
        let pair = pair();
        sh("set -e; ip addr add 198.18.0.9/24 dev va; ip addr add fd00::9/64 dev va nodad");
        for address in ["198.18.0.9", "fd00::9", "fd00::1"] {
            pair.run("rping -s -a :: -C 10 -V", &format!("rping -c -a {address} -C 10 -V -v")).expect("rdma-ping-9");
        }
    });
}

#[test]
fn a_connect_through_nat_fails_with_a_line_that_says_so() {
    isolated(|| {
        let pair = pair();
        sh(&format!(
            "set -e; ip addr add 198.18.0.9/24 dev va; nft add table ip published
             nft 'add chain ip published in {{ type nat hook prerouting priority -100; }}'
             nft add rule ip published in ip daddr 198.18.0.9 dnat to {A}"
        ));
        let _server = pair.server.serve("rping -s");
        let client = pair.client.with("--connect-timeout 300ms").spawn("rping -c -a 198.18.0.9");
        client.fail().expect("RDMA_CM_EVENT_UNREACHABLE").expect("through NAT, use --transport iwarp");
    });
}

#[test]
fn every_engine_carries_its_own_queue_pairs() {
    isolated(|| {
        let pair = pair();
        let pair = Pair { client: pair.client.with("--cores 0,1"), ..pair };
        let output = run(&pair, "ib_read_bw -F -q 4 -n 20 -s 8192");
        assert_eq!(output.logged("bytes_in"), [2 * 20 * 8192; 2]);
    });
}

#[test]
fn damaged_packets_are_dropped_and_sent_again() {
    isolated(|| {
        let pair = pair();
        tamper(1000, "@th,800,32 set 0x21212121");
        let server = pair.server.serve("rping -s -C 40 -S 60000");
        pair.client.run(&format!("rping -c -a {A} -C 40 -S 60000 -V"));
        assert!(server.succeed().logged("checksum")[0] > 0);
    });
}

#[test]
fn a_path_that_loses_packets_and_takes_no_full_one_carries_the_data() {
    isolated(|| {
        let pair = pair();
        tamper(0, "drop");
        sh(&format!("ip -n far route add {A} dev vb mtu 800"));
        pair.rping("-S 60000");
    });
}

#[test]
fn an_ack_rides_in_the_datagram_of_a_short_answer() {
    isolated(|| {
        let pair = pair();
        // UDP's header, a Send of 8 bytes with its CRC, and the trailer.
        let length = 8 + 24 + 21;
        filter_input(&format!("udp length {length} counter"));

        let server = pair.server.serve("ib_send_lat -R -F -s 8 -n 100");
        pair.client.run(&format!("ib_send_lat -R -F -s 8 -n 100 {A}"));
        let server = server.succeed();
        assert!(server.logged("checksum").is_empty() && server.logged("malformed").is_empty());
        assert!(!sh("nft list ruleset").expect("counter packets").text.contains("packets 0 "));
    });
}

#[test]
fn neighbours_that_are_down_hold_up_no_other() {
    isolated(|| {
        let pair = pair();
        // Their packets then wait for longer than the test lasts, and fill a socket of any size.
        sh("set -e; sysctl net.ipv4.neigh.va.retrans_time_ms=600000 net.ipv4.neigh.va.unres_qlen_bytes=100000000");
        for flags in ["", "--standard-port on"] {
            pair.server.with(flags).case("roce_datagrams", "dead_neighbours").succeed();
        }
    });
}

#[test]
fn a_slow_link_holds_an_unreliable_sender_back() {
    isolated(|| {
        let pair = pair();
        // The queue takes more than any one socket's buffer, but less than is sent. Only weft's packets pass through it.
        sh("set -e; tc -n far qdisc add dev vb root handle 1: htb
            tc -n far class add dev vb parent 1: classid 1:1 htb rate 30mbit
            tc -n far qdisc add dev vb parent 1:1 bfifo limit 9500000
            tc -n far filter add dev vb parent 1: protocol ip u32 match ip protocol 17 0xff flowid 1:1");

        let client = run(&pair, "ib_write_bw -c UC -F -x 0 -s 65536 -n 170 -t 16");
        assert_eq!(client.logged("bytes_out"), [170 * 65536]);
        let queue = sh("tc -n far -s qdisc show dev vb parent 1:1");
        assert!(!queue.expect("dropped 0,").text.contains("Sent 0 "));
    });
}

#[test]
fn garbage_is_counted_and_costs_no_descriptor() {
    isolated(|| {
        let pair = pair();
        let server = pair.server.serve("rping -s -p 7001 -C 10 -V");
        let descriptors = || fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().count();
        let before = descriptors();

        let socket = UdpSocket::bind((A, 0)).unwrap();
        let sizes = [0, 1, 3, 4, 15, 16, 280, 4160, 4161, 9000];
        sizes.iter().for_each(|&size| _ = socket.send_to(&vec![0x64; size], (A, 7001)).unwrap());
        wait_until("all but the empty one are counted", || counter(server.pid(), "frames_in") == 9);
        let drops = &stat(server.pid())["engines"][0]["drops"];
        assert_eq!((drops["checksum"].as_u64(), drops["malformed"].as_u64()), (Some(7), Some(2)));
        wait_until("it has no more descriptors than before", || descriptors() <= before);

        pair.client.run(&format!("rping -c -a {A} -p 7001 -C 10 -V"));
        server.succeed();
    });
}

#[test]
fn the_doctor_names_the_ports_to_open_and_the_selftest_passes() {
    isolated(|| {
        let doctor = format!("weft doctor {}", pair().server.flags());
        sh(&doctor).expect("UDP 20480 to 21503");
        sh(&format!("{doctor} --standard-port on")).expect("UDP port 4791");

        let selftest = "weft selftest --link kernel --transport roce --measure 20ms";
        expect_pass([spawn(&format!("exec {selftest}")), spawn(&format!("exec ip netns exec far {selftest} {A}"))]);
    });
}

#[test]
fn tshark_decodes_a_capture() {
    isolated(|| {
        let pair = pair();
        Pair { client: pair.client.with("--capture weft.pcap"), ..pair }.rping("");
        let summary = sh("tshark --disable-protocol rpcordma -r weft.pcap");
        summary.expect("ConnectRequest").expect("ConnectReply").expect("RDMA Read Request");
    });
}

#[test]
fn one_process_on_the_standard_port_talks_to_a_dpdk_port() {
    isolated(|| {
        let standard = pair().server.with("--standard-port on");
        sh(&format!("set -e; ip -n far addr del {B}/24 dev vb; ip -n far addr del fd00::2/64 dev vb"));
        let flags = format!("--transport roce --link net_af_packet0,iface=vb --addr {B}/24 --addr fd00::2/64");
        let port = Host::new(&flags).under("ip netns exec far");

        Pair { server: standard.clone(), client: port.clone(), address: A }.rping("-S 5001");
        Pair { server: port, client: standard.clone(), address: "fd00::2" }.rping("-S 5001");
        let _first = standard.serve("rping -s");
        standard.spawn("rping -s -p 7001").fail().expect("UDP port 4791");
    });
}
