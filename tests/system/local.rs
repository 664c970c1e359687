//! The default link.

use std::fs;

use rustix::process::Signal;
use weft_tests::{Host, Pair, isolated, sh, wait_until};

#[test]
fn programs_meet_on_any_of_the_hosts_addresses_with_no_set_up() {
    isolated(|| {
        sh("ip link add va type veth && ip addr add 198.18.1.1/24 dev va && ip addr add fd00::1/64 dev va nodad");
        let pair = Pair::local().map(Host::unprivileged);
        for address in ["127.0.0.1", "::1", "198.18.1.1", "fd00::1"] {
            Pair { address, ..pair.clone() }.rping("");
        }
        for command in ["ib_write_bw", "ib_write_bw -R", "ib_write_lat"] {
            pair.perftest(command);
        }
        pair.run("ibv_rc_pingpong", "ibv_rc_pingpong 127.0.0.1").expect("1000 iters");
    });
}

#[test]
fn sixty_four_processes_run_at_once() {
    isolated(|| {
        let host = Host::default();
        let rping = |role: &str, port: u16| format!("rping {role} -a 127.0.0.1 -p {port} -C 100 -V");
        let servers: Vec<_> = (7000..7032).map(|port| host.serve(&rping("-s", port))).collect();
        let clients: Vec<_> = (7000..7032).map(|port| host.spawn(&rping("-c", port))).collect();
        clients.into_iter().chain(servers).for_each(|process| drop(process.succeed()));
    });
}

#[test]
fn another_hosts_address_fails_with_a_line_that_names_the_flag() {
    isolated(|| _ = Host::default().spawn("rping -c -a 198.18.9.9").fail().expect("--link"));
}

#[test]
fn a_killed_process_frees_its_port_and_its_peer_is_flushed() {
    isolated(|| {
        for _ in 0..3 {
            let [server, client] = Pair::local().start("transfers", "stream_until_broken", "streaming");
            assert!(!fs::read_to_string(format!("/proc/{}/maps", server.pid())).unwrap().contains("libweft-pmd"));
            server.signal(Signal::KILL);
            client.succeed().expect("flushed");
            server.finish();
        }
    });
}

#[test]
fn a_send_that_waits_and_a_full_ring_hold_up_nothing_else() {
    isolated(|| {
        Pair::local().program("rings", "waiting_send_holds_up_no_other");
        Pair::local().program("rings", "full_rings_drain_while_both_sleep");
    });
}

#[test]
fn a_server_outlives_peers_that_write_nonsense_into_the_rings() {
    isolated(|| {
        let role = |role| Pair::role("rings", role, "127.0.0.1", "peers_that_write_nonsense");
        // The damage may miss what the server has yet to read. Every run must pass, and one must have hit.
        wait_until("the server has met damage", || {
            sh("rm -f met*");
            let server = Host::default().serve(&role("server"));
            let client = Host::default().spawn(&role("client"));

            let output = server.succeed();
            client.succeed();
            assert!(!output.text.contains("bug in weft"), "{}", output.text);
            output.text.contains("has damaged the memory")
        });
    });
}

#[test]
fn the_settings_that_name_the_wire_are_accepted() {
    isolated(|| {
        let wire = "--mtu 576 --crc off --markers on --extensions off --sack off --rcv-window 64KiB --keepalive 0";
        for flags in [wire, "--mpa-rev 1", "--peer-to-peer off", "--rtr send"] {
            Pair { client: Host::new(flags), ..Pair::local() }.rping("-S 60000");
        }

        // The client falls back on the older revision.
        Pair { server: Host::new("--mpa-rev 1"), ..Pair::local() }.rping("");
    });
}

#[test]
fn tshark_decodes_a_capture_as_iwarp_over_tcp() {
    isolated(|| {
        for address in ["127.0.0.1", "::1"] {
            let pair = Pair {
                server: Host::new("--capture server.pcap"),
                client: Host::new("--capture client.pcap"),
                address,
            };
            pair.rping("-S 40001");

            for file in ["server.pcap", "client.pcap"] {
                let checks = "-o ip.check_checksum:TRUE -o tcp.check_checksum:TRUE";
                let tshark = format!("tshark --disable-protocol rpcordma {checks} -r {file}");
                let text = sh(&format!("{tshark} -V")).text;
                assert!(text.matches("OpCode: Read Response").count() >= 30 && text.contains("(FIN, ACK)"), "{file}");
                assert!(!["Malformed", "incorrect"].iter().any(|fault| text.contains(fault)), "{file}");

                let gaps = "tcp.analysis.retransmission || tcp.analysis.lost_segment || tcp.analysis.ack_lost_segment";
                assert_eq!(sh(&format!("{tshark} -Y '{gaps}' 2>/dev/null")).text, "", "{file}");
            }
        }
    });
}

#[test]
fn several_engines_share_a_servers_connections() {
    isolated(|| {
        let pair = Pair { server: Host::new("--cores 0,1 --log info"), ..Pair::local() };
        let command = "ib_write_bw -R -F -q 4 -n 50";
        let server = pair.server.serve(command);
        pair.client.run(&format!("{command} 127.0.0.1"));

        let text = server.succeed().text;
        for engine in ["engine 0: ", "engine 1: "] {
            assert!(text.lines().any(|line| line.contains(engine) && line.contains("connections=")), "{text}");
        }
    });
}

/// Each value of `LIMIT` in `limits.c`, and what its message must name.
const LIMITS: [(&str, &str); 6] = [
    ("descriptors:0", "(RLIMIT_NOFILE) is 64"),
    ("descriptors:1", "(RLIMIT_NOFILE) is 64"),
    ("address-space", "RLIMIT_AS"),
    ("file-size", "(RLIMIT_FSIZE) is 16 KiB"),
    ("locked-memory", "RLIMIT_MEMLOCK"),
    ("mappings", "vm.max_map_count"),
];

/// Root is exempt from the limits on locked memory and on descriptors in flight, unless it gives that up.
fn limited(limit: &str) -> Host {
    Host::default().under(&format!("setpriv --bounding-set -ipc_lock,-sys_resource,-sys_admin env LIMIT={limit}"))
}

/// A server that meets a limit refuses its client, and both print `cause`.
fn expect_refusal_by_server(limit: &str, cause: &str) {
    let mut server = limited(limit).case("limits", "listen_at_limit");
    server.wait_for_text("limited");
    Host::default().spawn("rping -c -a 127.0.0.1").fail().expect(cause);
    assert!(server.is_running() && server.text().contains(cause), "{limit}");
    server.signal(Signal::KILL);
    server.finish();
}

#[test]
fn a_server_at_a_limit_refuses_and_both_ends_name_the_limit() {
    isolated(|| {
        // The client makes the memory that the two share, so the server writes no file.
        for (limit, cause) in LIMITS.into_iter().filter(|(limit, _)| *limit != "file-size") {
            expect_refusal_by_server(limit, cause);
        }
    });
}

#[test]
fn a_client_at_a_limit_is_refused_and_names_the_limit() {
    isolated(|| {
        let _server = Host::default().serve("rping -s");
        for (limit, cause) in LIMITS {
            limited(limit).case("limits", "connect_at_limit").succeed().expect(cause);
        }
    });
}

#[test]
fn too_many_descriptors_in_flight_are_named_and_only_delay_a_connection() {
    isolated(|| {
        let _server = Host::default().serve("rping -s");
        limited("").case("limits", "connect_with_descriptors_in_flight").succeed().expect("descriptors in flight");
    });
}

#[test]
fn a_link_with_no_slot_left_says_how_many_it_has() {
    isolated(|| {
        let mut takers = ["0", "1"].map(|half| limited(half).case("limits", "take_slots"));
        takers.iter_mut().for_each(|taker| taker.wait_for_text("taken"));
        Host::default().spawn("rping -s").fail().expect("1024 processes");
    });
}

#[test]
fn a_link_that_cannot_start_names_the_limit() {
    isolated(|| {
        // The statistics fit within it, and the link does not.
        let output = Host::default().spawn("prlimit --nofile=7 rping -s").fail();
        output.expect("the local link cannot start").expect("RLIMIT_NOFILE");
    });
}

#[test]
fn a_capture_stops_at_the_limit_on_file_size_and_the_program_goes_on() {
    isolated(|| {
        // The first is below what the file holds already, and the second cuts a write short.
        for limit in ["1024", "100000"] {
            let host = limited(limit).with("--capture frames.pcap");
            host.case("limits", "capture_at_limit").succeed().expect("capture").expect("RLIMIT_FSIZE");
            sh("tshark -r frames.pcap");
        }
    });
}

/// Root in a user namespace has no second user to become.
fn require_real_root() {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap();
    assert!(map.contains("4294967295"), "this test changes user, so run it as root");
}

#[test]
fn a_client_of_another_user_is_told_so_and_one_that_is_only_early_is_not() {
    isolated(|| {
        require_real_root();
        let _server = Host::default().serve("rping -s -p 7000");
        let client = Host::default().unprivileged();
        client.spawn("rping -c -a 127.0.0.1 -p 7000").fail().expect("local link of user 0").expect("as one user");

        let early = client.spawn("rping -c -a 127.0.0.1 -p 7001").fail();
        assert!(!early.text.contains("weft:"), "{}", early.text);
    });
}

#[test]
fn a_process_that_has_changed_its_user_says_so() {
    isolated(|| {
        require_real_root();
        let cause = "joined the local link as user 0 and is now user 65534";
        expect_refusal_by_server("user", cause);

        let _server = Host::default().serve("rping -s");
        limited("user").case("limits", "connect_at_limit").succeed().expect(cause);
    });
}
