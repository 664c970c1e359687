//! The default link.

use std::fs;

use rustix::process::Signal;
use weft_tests::{Host, Pair, isolated, sh};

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
