//! `weft stat`, `weft doctor` and the help.

use weft_tests::{Host, Pair, counter, isolated, sh, spawn, stat, wait_until};

#[test]
fn stat_shows_connections_in_each_form() {
    isolated(|| {
        sh("weft stat").expect_one_line("No process");
        spawn("weft stat 1").fail().expect_one_line("has not started a weft link");
        let [server, _client] = Pair::local().start("transfers", "many_connections", "moved");
        let pid = server.pid();
        wait_until("the counters hold the data", || counter(pid, "bytes_in") > 32 << 17);
        let connection = &stat(pid)["engines"][0]["connections"][15];
        assert_eq!([&connection["local"], &connection["qp_state"]], ["127.0.0.1:7471", "RTS"]);
        assert_ne!(connection["rtt_ns"], 0);
        assert_eq!(sh("weft stat").text.matches("127.0.0.1:7471").count(), 32);
        let metric = format!("weft_connections_total{{pid=\"{pid}\",program=\"transfers\",engine=\"0\"}} 16\n");
        sh("weft stat --prometheus").expect("# TYPE weft_sessions gauge").expect(&metric);
        let mut live = spawn(&format!("weft stat --watch --json {pid}"));
        live.wait_for("prints twice", |live| live.text().lines().count() > 1);
    });
}

#[test]
fn stat_and_the_log_give_a_terminate_in_words() {
    isolated(|| {
        let server = Host::default().serve(&Pair::role("transfers", "server", "127.0.0.1", "outlive_peers"));
        let mut client = Host::new("--log warn").spawn(&Pair::role("transfers", "client", "127.0.0.1", "idle"));
        client.wait_for_text("outside the region");
        wait_until("stat shows it", || {
            sh(&format!("weft stat {}", server.pid())).text.contains("last Terminate received")
        });
    });
}

#[test]
fn doctor_fails_only_for_a_link_that_cannot_work() {
    isolated(|| {
        sh("weft doctor").expect("libibverbs.so.1").expect("local should work");
        sh("weft doctor --link net_memif0").expect("with net_memif");
        for (link, cure) in [
            ("0000:99:00.4", "`weft devices`"),
            ("net_af_packet0,iface=absent", "`ip link`"),
            ("net_nonsense0", "has no driver"),
            ("net_af_xdp0,iface=lo --mtu 9000", "give --mtu"),
            ("local --cores 1000", "CPU 1000"),
            ("switch:absent", "start `weft switch"),
        ] {
            spawn(&format!("weft doctor --link {link}")).fail().expect("FAULT").expect(cure);
        }
        spawn("weft bind 0000:99:00.4").fail().expect_one_line("there is no PCI device");
    });
}

#[test]
fn every_command_has_help_with_an_example_and_a_man_page() {
    isolated(|| {
        sh("weft --version").expect_one_line(env!("CARGO_PKG_VERSION"));
        sh("weft man pages && weft completions bash >script && bash -n script && grep -q -- --mpa-rev script");
        for command in ["run", "switch", "stat", "doctor", "devices", "bind", "unbind"] {
            sh(&format!("weft {command} --help")).expect("Example");
            sh(&format!("man -l pages/weft-{command}.1")).expect(&format!("weft-{command}"));
        }
    });
}
