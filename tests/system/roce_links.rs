//! RoCE on each kind of link, and in each tool: engines, the switch, VLANs, captures, IGMP, the cards and the selftest.

use std::fs;
use std::net::UdpSocket;

use rustix::process::Signal;
use serde_json::Value;
use weft_tests::{A, B, Cards, Host, Model, Pair, Process, counter, isolated, sh, spawn, stat, wait_until};

use crate::selftest::expect_pass;

/// The pair on a transport, logging its counters as it exits.
pub fn on(transport: &str, pair: &Pair) -> Pair {
    pair.with(&format!("--transport {transport} --log info"))
}

/// Gives each end an IPv6 address too, which is GID 1.
fn with_ipv6(pair: &Pair) -> Pair {
    Pair { server: pair.server.with("--addr fd00::1/64"), client: pair.client.with("--addr fd00::2/64"), ..*pair }
}

/// Only RoCE counts just the messages' payload, as iWARP counts its headers too.
#[track_caller]
pub fn pingpong(pair: &Pair, program: &str, size: u64) {
    let command = format!("ibv_{program} -c -n 50 -s {size}");
    let output = pair.run(&command, &format!("{command} 127.0.0.1"));
    assert_eq!(output.logged("bytes_in").iter().sum::<u64>(), 50 * size, "`{command}`");
    assert!(!output.text.contains("invalid data"));
}

fn start_switch(flags: &str) -> Process {
    let mut switch = spawn(&format!("exec weft switch --name shared {flags}"));
    switch.wait_for_text("is ready");
    switch
}

/// Starts a switch in the place of the server's port, and puts the server behind it.
fn behind_switch(pair: &Pair, flags: &str) -> (Process, Pair) {
    let switch = start_switch(&format!("{} {flags}", pair.server.flags()));
    (switch, Pair { server: Host::new("--link switch:shared"), ..pair.clone() })
}

/// Both ends behind the server's switch.
fn inside(pair: &Pair) -> Pair {
    Pair { client: pair.server.clone(), ..pair.clone() }
}

/// The lines that tshark prints for a capture.
pub fn tshark(file: &str, arguments: &str) -> Vec<String> {
    let output = sh(&format!("tshark --disable-protocol rpcordma -r {file} {arguments} 2>/dev/null"));
    output.text.lines().map(String::from).collect()
}

#[test]
fn every_engine_carries_its_own_queue_pairs() {
    isolated(|| {
        let pair = on("roce", &Pair::memif());
        let pair = Pair { client: pair.client.with("--cores 0,1"), ..pair };
        let output = pair.perftest("ib_write_bw -x 0 -q 4 -n 20 -s 8192");
        assert_eq!(output.logged("bytes_out"), [2 * 20 * 8192; 2]);
    });
}

#[test]
fn a_switch_carries_both_versions_beside_iwarp() {
    isolated(|| {
        let (switch, pair) = behind_switch(&with_ipv6(&Pair::memif()), "");
        let iwarp = pair.server.serve(&format!("rping -s -a {A} -p 7001 -C 10 -V"));
        let _waiting = on("roce", &pair).server.serve("ibv_rc_pingpong -g 0 -p 7002");

        pingpong(&on("roce", &pair), "rc_pingpong -g 1", 5000);
        pingpong(&on("roce-v1", &pair), "ud_pingpong -g 0", 1000);
        pair.client.run(&format!("rping -c -a {A} -p 7001 -C 10 -V"));
        iwarp.succeed();

        let from_port = counter(switch.pid(), "frames_in");
        pingpong(&on("roce", &inside(&pair)), "uc_pingpong -g 0", 5000);
        pingpong(&on("roce-v1", &inside(&pair)), "rc_pingpong -g 1", 5000);
        on("roce", &pair).server.case("roce_datagrams", "multicast").succeed();
        assert!(from_port > 300 && counter(switch.pid(), "frames_in") < from_port + 20);
    });
}

#[test]
fn programs_connect_through_a_switch_and_within_it() {
    isolated(|| {
        let (_switch, pair) = behind_switch(&Pair::memif(), "");
        let outward = Pair { server: pair.client.clone(), client: pair.server.clone(), address: B };
        for (transport, pair) in [("roce", &pair), ("roce-v1", &outward), ("roce", &inside(&pair))] {
            let pair = on(transport, pair);
            pair.rping("-S 5000");
            assert!(pair.perftest("ib_write_bw -R -n 20 -s 8192").logged("bytes_out")[0] >= 20 * 8192);
            pair.run(&format!("udaddy -b {}", pair.address), &format!("udaddy -s {}", pair.address));
        }

        let _other_transport = pair.server.serve("rping -s");
        on("roce", &pair).client.spawn(&format!("rping -c -a {A}")).fail().expect("RDMA_CM_EVENT_REJECTED, error 8");
    });
}

#[test]
fn the_switch_disconnects_the_idle_peer_of_a_killed_program() {
    isolated(|| {
        let (_switch, pair) = behind_switch(&Pair::memif(), "");
        for pair in [pair.clone(), inside(&pair)] {
            let [server, client] = on("roce", &pair).start("transfers", "idle", "connected");
            server.signal(Signal::KILL);
            client.succeed();
        }
    });
}

#[test]
fn a_kernel_behind_the_switch_gets_what_no_program_holds() {
    isolated(|| {
        let (_switch, pair) = behind_switch(&Pair::memif(), "--tap host0");
        let pair = on("roce", &pair);
        pair.rping("");
        let rping = format!("rping -c -a {A} -p 7001");
        pair.client.spawn(&rping).fail().expect("RDMA_CM_EVENT_REJECTED, error 8");

        // This stands for the kernel's own RoCE. Once the switch has seen it, a request is repeated for want of an answer.
        let socket = UdpSocket::bind((A, 4791)).unwrap();
        socket.set_nonblocking(true).unwrap();
        let mut client = pair.client.spawn(&rping);
        let mut requests = 0;
        wait_until("a client asks three times", || {
            requests += usize::from(socket.recv(&mut [0; 512]).is_ok());
            if !client.is_running() {
                while socket.recv(&mut [0; 512]).is_ok() {}
                (client, requests) = (pair.client.spawn(&rping), 0);
            }
            requests == 3
        });
    });
}

#[test]
fn a_bridge_that_snoops_follows_a_groups_members() {
    isolated(|| {
        // It asks once a second, and forgets a member that has not left only after an hour.
        sh("set -e; ip link add hub type bridge mcast_querier 1 mcast_membership_interval 360000 \
                mcast_startup_query_interval 100 mcast_query_interval 100 mcast_query_response_interval 10 \
                mcast_last_member_interval 10
            ip address add fe80::9/64 dev hub nodad; ip link set hub up
            for end in va vb; do
                ip link add $end up type veth peer name port-$end; ip link set port-$end master hub up
            done");
        let pair = with_ipv6(&Pair::dpdk("net_af_packet0,iface=va", "net_af_packet0,iface=vb"));
        let is_member = |group: &str| sh("bridge mdb show").text.contains(&format!("port port-va grp {group} "));
        let join = |host: &Host, group: &str, address| {
            let member = host.with("--transport roce").spawn(&format!("mckey -m {group} -b {address}"));
            wait_until("it has joined", || is_member(group));
            member
        };
        let expect_answers = |group: &str| {
            // Only three reports come unasked.
            for _ in 0..3 {
                sh(&format!("bridge mdb del dev hub port port-va grp {group}"));
                wait_until("it has answered", || is_member(group));
            }
        };

        let member = join(&pair.server, "239.1.2.3", A);
        expect_answers("239.1.2.3");
        on("roce", &pair).client.run(&format!("mckey -m 239.1.2.3 -b {B} -s -o"));
        member.succeed();
        wait_until("it has left", || !is_member("239.1.2.3"));

        let (_switch, pair) = behind_switch(&pair, "");
        let member = join(&pair.server, "ff0e::7", "fd00::1");
        expect_answers("ff0e::7");
        member.signal(Signal::KILL);
        wait_until("the switch has left", || !is_member("ff0e::7"));
    });
}

#[test]
fn a_switch_of_the_first_release_is_named_as_the_obstacle() {
    isolated(|| {
        // It describes its port, and refuses whatever is new to it.
        let old_switch = r#"import os, socket
server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.bind("old.sock"); server.listen(); print("is ready", flush=True)
while True:
    client, _ = server.accept()
    port = b"W" + bytes([2, 0, 0, 0, 0, 1, 5, 220, 0, 0, 0, 0]) + b"198.18.0.1/24"
    client.send(port if client.recv(99) == b"D\1" else b"!" + bytes([71]) + b"another release")"#;
        fs::write("old_switch.py", old_switch).unwrap();
        let mut switch = spawn("exec python3 old_switch.py");
        switch.wait_for_text("is ready");

        let flags = "--link switch:old --transport roce";
        let words = "switch old is of a release of weft that has no RoCE; restart it";
        Host::new(flags).under("env WEFT_SWITCH_DIR=.").spawn("ibv_rc_pingpong -g 0").fail().expect(words);
        spawn(&format!("WEFT_SWITCH_DIR=. weft doctor {flags}")).fail().expect(words);
    });
}

#[test]
fn tshark_decodes_a_capture_of_each_version_on_a_vlan() {
    isolated(|| {
        let (_switch, pair) = behind_switch(&Pair::memif().with("--vlan 7"), "");
        for (transport, carrier) in [("roce", "udp.dstport == 4791"), ("roce-v1", "vlan.etype == 0x8915")] {
            let pair = on(transport, &pair);
            pingpong(&Pair { client: pair.client.with("--capture weft.pcap"), ..pair }, "rc_pingpong -g 0", 3000);

            let filter = format!("vlan.id == 7 && {carrier} && !_ws.malformed");
            let opcodes = tshark("weft.pcap", &format!("-Y '{filter}' -T fields -e infiniband.bth.opcode"));
            // Send First, Middle and Last both ways, and their ACKs.
            for opcode in ["0", "1", "2", "17"] {
                assert!(opcodes.iter().filter(|seen| *seen == opcode).count() >= 100, "{transport}: {opcode}");
            }
        }
    });
}

#[test]
fn stat_shows_each_queue_pair_in_every_form() {
    isolated(|| {
        let pair = on("roce", &Pair::memif());
        let command = "ibv_rc_pingpong -g 0 -e -s 1000 -n 1000000000";
        let server = pair.server.serve(command);
        let client = pair.client.spawn(&format!("{command} 127.0.0.1"));
        let row = |end: &Process| -> Value { stat(end.pid())["engines"][0]["queue_pairs"][0].clone() };
        wait_until("it has answered", || row(&server)["rtt_ns"].as_u64() > Some(0));
        wait_until("it has its peer", || row(&client)["remote"] == A);
        // Both, or the other would soon give up on its Send.
        client.signal(Signal::STOP);
        server.signal(Signal::STOP);

        let (ours, theirs) = (row(&server), row(&client));
        assert_eq!([&ours["qp_type"], &ours["remote"]], ["RC", B]);
        assert_eq!([&ours["remote_qpn"], &ours["qpn"]], [&theirs["qpn"], &theirs["remote_qpn"]]);
        assert!(
            ["bytes_in", "bytes_out"].iter().all(|name| ours[name].as_u64().is_some_and(|n| n > 0 && n % 1000 == 0))
        );

        let qpn = ours["qpn"].as_u64().unwrap();
        sh(&format!("weft stat {}", server.pid())).expect("REMOTE QP").expect(&format!("{qpn:#08x}  RC"));
        let metrics = sh(&format!("weft stat --prometheus {}", server.pid()));
        metrics.expect("weft_qp_bytes_in_total{").expect(&format!(r#"qpn="{qpn}",type="RC""#));
    });
}

#[test]
fn doctor_and_the_plugin_name_the_transport() {
    isolated(|| {
        let port = format!("--link net_null0,no-rx=1 --addr {A}/24");
        sh(&format!("weft doctor {port}")).expect("iWARP");
        sh(&format!("weft doctor {port} --transport roce")).expect("UDP port 4791").expect("1024 bytes");
        sh(&format!("weft doctor {port} --transport roce-v1 --gateway {B}")).expect("reaches no host behind it");

        Host::new(&port).with("--transport roce --plugin").run("ibv_devinfo -v").expect("RoCE v2");

        let _switch = start_switch(&format!("{port} --mtu 9000"));
        sh("weft doctor --link switch:shared --transport roce").expect("4096 bytes, from an MTU of 9000");
    });
}

/// A card may call the missing UDP checksum of IPv6 wrong, which must not lose the packet.
fn roce_needs_no_offload_of(model: Model) {
    isolated(|| {
        let cards = Cards::new(model);
        let pair = with_ipv6(&cards.pair().with("--mtu 9000 --offloads all"));
        pingpong(&on("roce", &pair), "rc_pingpong -g 0 -m 4096", 60_000);
        pingpong(&on("roce-v1", &pair), "rc_pingpong -g 0 -m 4096", 60_000);
        assert_eq!(cards.server.counter("bad_checksums"), 0);
        pingpong(&on("roce", &pair), "rc_pingpong -g 1 -m 4096", 60_000);

        for card in [&cards.server, &cards.client] {
            assert!(card.counter("received") > 3 * 50 * 15);
            for name in ["checksums_filled", "segmented", "held_tails", "reordered"] {
                assert_eq!(card.counter(name), 0, "{name}");
            }
        }
    });
}

#[test]
fn roce_needs_no_offload_of_chelsio() {
    roce_needs_no_offload_of(Model::Chelsio);
}

#[test]
fn roce_needs_no_offload_of_qlogic() {
    roce_needs_no_offload_of(Model::Qlogic);
}

fn start_selftests(pair: &Pair) -> [Process; 2] {
    let start = |host: &Host, peer| spawn(&format!("exec weft selftest --measure 20ms {} {peer}", host.flags()));
    [start(&pair.server, ""), start(&pair.client, pair.address)]
}

#[test]
fn the_selftest_passes_on_each_version_and_behind_a_switch() {
    isolated(|| {
        let pair = Pair::memif();
        let [output, _] = expect_pass(start_selftests(&pair.with("--transport roce-v1")));
        output.expect("frames of EtherType 0x8915 get through");

        let (_switch, pair) = behind_switch(&pair, "");
        let pair = Pair { client: pair.client.with("--cores 0,1"), ..pair }.with("--transport roce");
        let [output, _] = expect_pass(start_selftests(&pair));
        output.expect("on all 2 of its engines").expect("skipped RoCE");
    });
}

#[test]
fn the_selftest_names_ends_that_could_not_connect() {
    isolated(|| {
        let pair = Pair::af_packet();
        sh("ip link set va mtu 9000 && ip link set vb mtu 9000");
        for (flags, cure) in [("roce-v1", "the same --transport"), ("roce --mtu 3000", "the same --mtu")] {
            let server = pair.server.with("--transport roce");
            let pair = Pair { server, client: pair.client.with(&format!("--transport {flags}")), ..pair };
            start_selftests(&pair).map(Process::fail).iter().for_each(|output| _ = output.expect(cure));
        }
    });
}
