//! librdmacm's rsockets, and ordinary socket programs under librspreload.
//!
//! librspreload takes the kernel's sockets in silence when an rsocket fails, so each test asks what weft has carried.

use std::fs;

use weft_tests::{A, Output, Pair, Release, counter, isolated, recipe, sh, spawn, wait_until};

/// What `tests/programs/sockets.c` sends each way on a connection.
const ECHOED: u64 = 3 << 20;

/// The pair on iWARP and on RoCE, logging its counters as it exits.
fn on_each_transport(pair: Pair) -> [Pair; 2] {
    ["iwarp", "roce"].map(|transport| pair.with(&format!("--transport {transport} --log info")))
}

/// Each transport, on the local link and on a DPDK port.
fn pairs() -> Vec<Pair> {
    [Pair::local(), Pair::memif()].map(on_each_transport).concat()
}

/// The system's librspreload.
fn system_preload() -> String {
    let library = sh("cc -print-file-name=librdmacm.so").text;
    library.trim_end().replace("librdmacm.so", "rsocket/librspreload.so")
}

fn preload_of(release: &Release) -> String {
    format!("{}/lib/rsocket/librspreload.so", release.prefix)
}

/// librspreload ahead of `libweft.so`, which the launcher adds at the end.
fn preloading(pair: &Pair, library: &str) -> Pair {
    pair.map(|host| host.under(&format!("env LD_PRELOAD='{library}'")))
}

/// The bytes that weft has received for a process, from the counters that it logs at exit.
fn received(output: &Output) -> u64 {
    output.logged("bytes_in").iter().sum()
}

/// Runs rstream or riostream, which check each byte. Their status is 0 even if one is wrong.
///
/// Only the server may be asynchronous. Such a client fails if it sees the server's close along with its last message.
#[track_caller]
fn stream(pair: &Pair, program: &str) {
    let command = format!("{program} -S 30000 -C 10 -I 2 -T v");
    let server = pair.server.serve(&command);
    let client = pair.client.run(&format!("{command} -s {}", pair.address).replace("-T async", ""));
    for end in [client, server.succeed()] {
        end.expect("custom");
        assert!(!end.text.contains("verification failed") && received(&end) >= 600_000, "`{command}`");
    }
}

/// Runs a case of `sockets.c` that waits to be asked what it has carried.
#[track_caller]
fn echo(pair: &Pair, case: &str) {
    let server = pair.server.serve(&Pair::role("sockets", "server", pair.address, case));
    let mut client = pair.client.spawn(&Pair::role("sockets", "client", pair.address, case));
    client.wait_for_text("all echoed");
    for end in [&server, &client] {
        wait_until("weft has counted the bytes", || counter(end.pid(), "bytes_in") >= ECHOED);
    }

    fs::write("finish", "").unwrap();
    client.succeed();
    server.succeed();
    fs::remove_file("finish").unwrap();
}

#[test]
fn rstream_and_riostream_check_their_data_in_each_mode() {
    isolated(|| {
        for pair in pairs() {
            for mode in ["-T blocking", "-T nonblocking", "-T async", "-T resolve -k 5"] {
                stream(&pair, &format!("rstream {mode}"));
            }
            stream(&pair, "riostream");
        }
    });
}

#[test]
fn rstream_and_riostream_run_on_the_kernels_sockets() {
    isolated(|| {
        for pair in on_each_transport(Pair::kernel()) {
            ["rstream", "riostream"].into_iter().for_each(|program| stream(&pair, program));
        }
    });
}

#[test]
fn rcopy_copies_a_file() {
    isolated(|| {
        sh("head -c 3000001 /dev/urandom >original");
        for pair in pairs() {
            // The server does not end by itself.
            let server = pair.server.serve("rcopy");
            pair.client.run(&format!("rcopy original {}:copy", pair.address));
            sh("cmp original copy && rm copy");
            wait_until("weft has counted the bytes", || counter(server.pid(), "bytes_in") > 3_000_000);
        }
    });
}

#[test]
fn a_socket_program_runs_on_weft_under_librspreload() {
    isolated(|| {
        for pair in pairs() {
            let pair = preloading(&pair, &system_preload());
            ["blocking", "polled"].into_iter().for_each(|case| echo(&pair, case));
        }
    });
}

#[test]
fn librspreload_may_come_after_weft() {
    isolated(|| {
        let last = format!("sh -c 'LD_PRELOAD=$LD_PRELOAD:{} exec \"$@\"' -", system_preload());
        for pair in pairs() {
            stream(&pair, &format!("{last} rstream -T sockets"));
        }
    });
}

#[test]
fn a_server_that_forks_connects_in_each_child() {
    isolated(|| {
        for pair in on_each_transport(Pair::local()) {
            let pair = preloading(&pair, &system_preload()).map(|host| host.under("env RDMAV_FORK_SAFE=1"));
            assert!(received(&pair.program("sockets", "forking")) >= 2 * ECHOED);
        }
    });
}

#[test]
fn a_client_falls_back_to_the_kernel_for_a_server_without_rsockets() {
    isolated(|| {
        let role = |role| Pair::role("sockets", role, "127.0.0.1", "falling_back");
        let mut server = spawn(&format!("exec {}", role("server")));
        server.wait_for("listens", |server| server.listens_in_kernel());

        let client = preloading(&Pair::local().with("--log info"), &system_preload()).client;
        assert!(received(&client.run(&role("client"))) < ECHOED);
        server.succeed();
    });
}

#[test]
fn datagrams_take_ud_on_roce_and_the_kernel_on_iwarp() {
    isolated(|| {
        // Towards 127.0.0.1, librspreload and rsockets would call each other without end.
        sh(&format!("ip addr add {A}/32 dev lo"));
        let [iwarp, roce] = on_each_transport(Pair { address: A, ..Pair::local() });
        let carried = |pair| received(&preloading(pair, &system_preload()).program("sockets", "datagrams"));
        assert!(carried(&roce) >= 200 * 900);
        assert_eq!(carried(&iwarp), 0);

        // Not with `-T echo`, which repeats a datagram each millisecond, and can loop for ever if one is dropped.
        let server = roce.server.spawn("udpong -b 127.0.0.1");
        wait_until("udpong is bound", || sh("ss -lun").text.contains(":7174"));
        roce.client.run("udpong -s 127.0.0.1 -S 900 -C 20").expect("custom");
        wait_until("weft has counted the bytes", || counter(server.pid(), "bytes_in") >= 20 * 900);
    });
}

#[test]
fn verbs_programs_are_not_disturbed_by_librspreload() {
    let release = Release::newest();
    isolated(|| {
        for pair in pairs() {
            preloading(&pair, &system_preload()).rping("");
            preloading(&pair, &preload_of(&release)).rping_of(&release);
        }
    });
}

#[test]
fn the_newest_rsockets_work_too() {
    let release = Release::newest();
    isolated(|| {
        for pair in pairs() {
            stream(&pair, &release.program("rstream -T async"));
            echo(&preloading(&pair, &preload_of(&release)), "polled");
        }
    });
}

#[test]
fn the_recipe_runs_as_it_is_written() {
    isolated(|| _ = sh(&recipe("rsockets")).expect("custom"));
}
