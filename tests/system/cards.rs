//! Chelsio's and QLogic's cards, as far as their stand-ins can show.

use std::fs;
use std::net::UdpSocket;
use std::time::Instant;

use rustix::process::Signal;
use weft_tests::{A, B, Card, Cards, Host, Model, Pair, counter, firmware, isolated, sh, spawn, stat, wait_until};

/// Runs rping, which checks its data, and perftest at each MTU. No frame may be lost or refused on the way.
fn stock_programs_work_on(model: Model, engines: &str) {
    isolated(|| {
        let cards = Cards::new(model);
        // With several queue pairs, ib_send_bw can hang if their connect requests overtake each other.
        for (mtu, work, qps) in [(576, "write", 2), (1400, "read", 2), (1500, "send", 1), (9000, "write", 2)] {
            let pair = cards.pair().with(&format!("--mtu {mtu}"));
            let pair = Pair { server: pair.server.with(engines), ..pair };
            pair.rping("-S 60000");
            pair.perftest(&format!("ib_{work}_bw -R -n 50 -q {qps} -t 8"));
        }

        for card in [&cards.server, &cards.client] {
            assert!(card.counter("received") > 1000);
            for name in ["bad_checksums", "refill_failures", "held_tails", "reordered", "statistics_on_data_path"] {
                assert_eq!(card.counter(name), 0, "{name}");
            }
        }
    });
}

#[test]
fn stock_programs_work_on_chelsio() {
    stock_programs_work_on(Model::Chelsio, "");
}

#[test]
fn stock_programs_work_on_chelsio_with_two_engines() {
    stock_programs_work_on(Model::Chelsio, "--cores 0,1");
}

#[test]
fn stock_programs_work_on_qlogic() {
    stock_programs_work_on(Model::Qlogic, "");
}

#[test]
fn stock_programs_work_on_qlogic_with_two_engines() {
    stock_programs_work_on(Model::Qlogic, "--cores 0,1");
}

#[test]
fn stock_programs_work_on_qlogic_for_100g() {
    stock_programs_work_on(Model::Qlogic100, "");
}

/// The card against a peer that has no offloads, and so checks its work. The card has two engines.
fn steers_and_offloads(model: Model, flags: &str) -> Card {
    let cards = Cards::new(model);
    let pair = Pair::dpdk(&cards.server.address, "net_af_packet0,iface=vb");
    let pair = Pair { server: pair.server.with("--cores 0,1").with(flags), ..pair };
    let [server, client] = pair.start("transfers", "many_connections", "moved");

    let report = stat(server.pid());
    assert!(report["engines"].as_array().unwrap().iter().all(|engine| engine["counters"]["connections"] != 0));
    // Only ARP and the like go to every engine.
    assert!(counter(server.pid(), "handed_over") < 16, "{report}");
    assert_eq!(stat(client.pid())["engines"][0]["drops"]["checksum"], 0);
    cards.server
}

#[test]
fn chelsio_steers_by_our_key_and_segments_when_asked() {
    isolated(|| {
        let card = steers_and_offloads(Model::Chelsio, "--offloads all");
        assert!(card.counter("segmented") > 0 && card.counter("checksums_filled") > 0);
    });
}

#[test]
fn qlogic_steers_by_our_key_and_fills_in_checksums() {
    isolated(|| {
        let card = steers_and_offloads(Model::Qlogic, "");
        assert!(card.counter("segmented") == 0 && card.counter("checksums_filled") > 0);
    });
}

/// Without the CRC, the checksum is all that guards the data. The traffic goes round the receive ring several times.
#[test]
fn chelsio_does_not_pass_a_bad_checksum_in_an_mbuf_that_had_a_good_one() {
    isolated(|| {
        let cards = Cards::new(Model::Chelsio);
        cards.server.misbehave("damage_every=499");
        cards.pair().with("--crc off").program("transfers", "sizes");
        assert!(cards.server.counter("bad_checksums") > 20);
    });
}

#[test]
fn qlogic_has_room_for_the_longest_frame_at_every_mtu() {
    isolated(|| {
        let cards = Cards::new(Model::Qlogic);
        for mtu in [576, 1280, 1400] {
            cards.pair().with(&format!("--mtu {mtu}")).rping("-S 60000");
        }
        assert_eq!(cards.server.counter("split_frames"), 0);
    });
}

#[test]
fn chelsio_sends_the_end_of_each_burst_at_once() {
    isolated(|| {
        let cards = Cards::new(Model::Chelsio);
        cards.pair().rping("-S 30000");
        assert_eq!(cards.client.counter("held_tails") + cards.server.counter("held_tails"), 0);

        // One who asks for the driver's coalescing gets it, and its timer.
        let coalescing = format!("{},tx_mode_latency=0", cards.client.address);
        Pair::dpdk(&cards.server.address, &coalescing).rping("-S 30000");
        assert!(cards.client.counter("held_tails") > 0);
    });
}

#[test]
fn qlogic_for_100g_keeps_frames_in_order_unless_told_otherwise() {
    isolated(|| {
        let cards = Cards::new(Model::Qlogic100);
        cards.pair().rping("-S 60000");
        assert_eq!(cards.client.counter("reordered"), 0);

        let on_both_engines = format!("{},in_order=0", cards.client.address);
        Pair::dpdk(&cards.server.address, &on_both_engines).rping("-S 60000");
        assert!(cards.client.counter("reordered") > 0);

        let mistaken = on_card(&format!("{},in_order=no", cards.client.address));
        mistaken.spawn("rping -s").fail().expect("give in_order=0 or in_order=1");
    });
}

fn on_card(link: &str) -> Host {
    Host::new(&format!("--link {link} --addr {A}/24"))
}

#[test]
fn a_connect_outwaits_a_late_carrier() {
    isolated(|| {
        let cards = Cards::new(Model::Chelsio);
        cards.client.misbehave("carrier_delay_ms=3000");
        cards.pair().with("--connect-timeout 2s").rping("");
    });
}

#[test]
fn an_idle_chelsio_is_spared_its_alarm() {
    isolated(|| {
        let cards = Cards::new(Model::Chelsio);
        let started = Instant::now();
        let _server = cards.pair().server.serve("rping -s");
        wait_until("the alarm has rung", || cards.server.counter("alarms") >= 30);

        // A slow machine only makes them rarer.
        let alarms = cards.server.counter("alarms");
        assert!(u128::from(alarms) * 10 <= started.elapsed().as_millis(), "{alarms} alarms");
    });
}

#[test]
fn statistics_are_read_by_no_thread_that_moves_frames() {
    isolated(|| {
        let cards = Cards::new(Model::Qlogic);
        let _ends = cards.pair().start("transfers", "stream_until_broken", "streaming");
        wait_until("the statistics are read", || cards.server.counter("statistics") >= 3);
        assert_eq!(cards.server.counter("statistics_on_data_path"), 0);
    });
}

#[test]
fn the_receive_ring_holds_4000_frames_during_a_pause_and_counts_the_rest() {
    isolated(|| {
        let cards = Cards::new(Model::Chelsio);
        sh(&format!("ip addr add {B}/24 dev vb && ip neigh add {A} lladdr 02:00:00:00:03:04 dev vb"));
        let mut server = cards.pair().server.serve("rping -s");
        let socket = UdpSocket::bind((B, 0)).unwrap();

        let mut total = 0;
        let mut send_during_pause = |count| {
            server.signal(Signal::STOP);
            server.wait_for("stops", |server| is_stopped(server.pid()));
            (0..count).for_each(|_| _ = socket.send_to(b"frame", (A, 9)).unwrap());
            server.signal(Signal::CONT);

            total += count;
            wait_until("the frames arrive", || {
                cards.server.counter("received") + cards.server.counter("missed") >= total
            });
            cards.server.counter("missed")
        };
        assert_eq!(send_during_pause(4000), 0);
        let missed = send_during_pause(6000);
        assert!(missed > 0);
        wait_until("weft stat counts them", || counter(server.pid(), "link_drops") == missed);
    });
}

fn is_stopped(pid: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads.all(|thread| fs::read_to_string(thread.path().join("status")).unwrap().contains("T (stopped)"))
}

/// Both `weft doctor` and a program must give the complaint, and leave the card alone.
#[track_caller]
fn is_refused(card: &Card, complaint: &str) {
    on_card(&card.address).spawn("rping -s").fail().expect(complaint);
    spawn(&format!("weft doctor --link {}", card.address)).fail().expect(complaint);
    assert_eq!(card.counter("resets"), 0);
}

#[test]
fn qlogic_is_not_started_while_the_kernel_has_another_function_of_the_card() {
    isolated(|| {
        let cards = Cards::new(Model::Qlogic);
        cards.server.add_function("0000:03:00.1", "qede");
        is_refused(&cards.server, "would reset 0000:03:00.1, which is on the same card and bound to qede");
        sh(&format!("weft bind {}", cards.server.address)).expect("run `weft bind 0000:03:00.1`");

        // `weft bind` would refuse the card's iSCSI function, for which DPDK has no driver.
        fs::write(cards.server.directory().with_file_name("0000:03:00.1/device"), "0x8084\n").unwrap();
        is_refused(&cards.server, "run `echo 0000:03:00.1 >/sys/bus/pci/devices/0000:03:00.1/driver/unbind`");

        // With ARI the ninth function looks like another slot. Without, it is another card.
        fs::remove_dir_all(cards.server.directory().with_file_name("0000:03:00.1")).unwrap();
        cards.server.add_function("0000:03:01.0", "qede");
        fs::write(cards.server.directory().join("ari_enabled"), "1\n").unwrap();
        is_refused(&cards.server, "would reset 0000:03:01.0");

        fs::write(cards.server.directory().join("ari_enabled"), "0\n").unwrap();
        cards.server.add_function("0000:03:00.1", "vfio-pci");
        cards.pair().rping("");
    });
}

#[test]
fn qlogic_is_not_started_with_firmware_that_cannot_serve() {
    isolated(|| {
        let card = Cards::new(Model::Qlogic).server;
        let whole = fs::read(Card::FIRMWARE).unwrap();
        for (file, complaint) in [
            (&whole[..whole.len() - 1], "is cut short"),
            (&[], "is cut short"),
            (&b"<!DOCTYPE html>\n".repeat(100), "is not firmware"),
            (&firmware([8, 42, 2, 0]), "holds version 8.42.2.0"),
        ] {
            fs::write(Card::FIRMWARE, file).unwrap();
            is_refused(&card, complaint);
        }

        fs::remove_file(Card::FIRMWARE).unwrap();
        is_refused(&card, "is missing, or this user may not read it; take that very file from linux-firmware");
    });
}

#[test]
fn a_port_that_the_card_lacks_is_refused_with_the_cure() {
    isolated(|| {
        let card = Cards::new(Model::Chelsio).server;
        let refusal = on_card(&format!("{},port=1", card.address)).spawn("rping -s").fail();
        refusal.expect("it has only one, so leave `port=` out");
    });
}

#[test]
fn a_card_without_an_iommu_is_not_started_without_huge_pages() {
    isolated(|| {
        let card = Cards::new(Model::Chelsio).server;
        sh(&format!("cd {} && rm iommu_group && ln -sfn uio_pci_generic driver", card.directory().display()));
        is_refused(&card, "run `sysctl vm.nr_hugepages=");
    });
}
