//! DPDK's virtual devices.

use std::fs;

use rustix::process::Signal;
use weft_tests::{A, B, Host, Pair, counter, isolated, sh, stat};

#[test]
fn either_end_of_a_memif_pair_may_start_first() {
    isolated(|| {
        let pair = Pair::memif();
        Pair { server: pair.client, client: pair.server, address: B }.rping("");
    });
}

#[test]
fn no_kernel_socket_connects_or_listens() {
    isolated(|| {
        let pair = Pair::memif();
        Pair { client: pair.client.under("strace -f -o calls -e trace=connect,listen,bind"), ..pair }.rping("");
        let calls = fs::read_to_string("calls").unwrap();
        assert!(calls.contains("AF_UNIX") && !calls.contains("AF_INET"), "{calls}");
    });
}

#[test]
fn each_end_of_a_memif_pair_outlives_a_hundred_kills_of_the_other() {
    isolated(|| {
        let pair = Pair::memif();
        for (survivor, victim, address) in [(&pair.server, &pair.client, A), (&pair.client, &pair.server, B)] {
            let mut survivor = survivor.serve(&Pair::role("transfers", "server", address, "outlive_peers"));
            for round in 1..=100 {
                let mut victim = victim.spawn(&Pair::role("transfers", "client", address, "stream_until_broken"));
                victim.wait_for_text("streaming");
                victim.signal(Signal::KILL);
                survivor.wait_for("flushes", |survivor| survivor.text().matches("flushed").count() == round);
            }
        }
    });
}

#[test]
fn a_link_that_cannot_start_gives_one_line_with_the_cure() {
    isolated(|| {
        let pair = Pair::memif();
        let _owner = pair.server.serve("rping -s");
        let on = |link: &str| Host::new(&format!("--link {link} --addr {A}/24"));
        for (host, complaint) in [
            (pair.server.clone(), "another process has it"),
            (on("0000:99:00.4"), "`weft devices` lists the NICs"),
            (on("net_af_packet0,iface=absent"), "there is no interface absent"),
            (on("net_nonsense0"), "DPDK has no driver for net_nonsense0"),
            (on("net_af_packet0,iface=lo").unprivileged(), "run as root"),
            (on("net_null0").with("--cores 1000"), "CPU 1000 is not available"),
            (Host::new("--link switch:absent"), "start `weft switch"),
        ] {
            let text = host.spawn("rping -s").fail().text;
            let ours: Vec<_> = text.lines().filter(|line| !line.starts_with("rdma_")).collect();
            assert!(matches!(ours[..], [line] if line.contains(complaint)), "{text}");
        }
    });
}

#[test]
fn af_xdp_carries_data() {
    isolated(|| {
        Pair::af_packet();
        let pair = Pair::dpdk("net_af_xdp0,iface=va", "net_af_xdp0,iface=vb");
        pair.program("transfers", "sizes");
        pair.perftest("ib_write_bw -R -n 1000");
    });
}

#[test]
fn a_connection_survives_an_outage_which_the_port_reports() {
    isolated(|| {
        let pair = Pair::af_packet();
        let [mut server, mut client] = pair.start("transfers", "watch_port", "connected");
        sh("ip link set va down");
        [&mut server, &mut client].into_iter().for_each(|end| end.wait_for_text("down"));
        sh("ip link set va up");
        [server, client].into_iter().for_each(|end| drop(end.succeed()));
    });
}

/// The tap driver finishes checksums and cuts segments itself, and the peer checks its work in software.
#[test]
fn checksum_and_segmentation_offloads_give_frames_that_a_peer_accepts() {
    isolated(|| {
        for (mtu, can_cut) in [(1400, true), (1500, false)] {
            let flags = format!("--mtu {mtu} --log debug");
            let pair = Pair::dpdk(&format!("net_tap0,iface=tap{mtu}"), &format!("net_af_packet0,iface=tap{mtu}"));
            let [server, client] = pair.with(&flags).start("transfers", "many_connections", "moved");
            assert!(server.text().contains("tx_tcp_checksum: true"));
            assert!(server.text().contains(&format!("tx_segmentation: {can_cut}")));
            assert_eq!(stat(client.pid())["engines"][0]["drops"]["checksum"], 0);
        }
    });
}

#[test]
fn two_engines_share_the_connections_of_a_port_with_two_queues() {
    isolated(|| {
        let pair = Pair::af_packet();
        let pair = Pair { server: pair.server.with("--cores 0,1 --log debug"), ..pair };
        let [server, _client] = pair.start("transfers", "many_connections", "moved");
        assert!(server.text().contains("queues: 2"));
        let report = stat(server.pid());
        let engines = report["engines"].as_array().unwrap();
        assert!(engines.len() == 2 && engines.iter().all(|engine| engine["counters"]["connections"] != 0), "{report}");
        assert!(counter(server.pid(), "handed_over") > 0 && counter(server.pid(), "connections") == 16);
    });
}
