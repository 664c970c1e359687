//! Forks, signals and exits.

use std::path::Path;

use weft_tests::{Host, Pair, isolated, product, sh, source_root, wait_until};

fn local_and_dpdk() -> [Host; 2] {
    [Host::default(), Host::new("--link net_null0,no-rx=1 --addr 127.0.0.1/8")]
}

#[test]
fn a_program_may_fork_or_become_a_daemon_before_use() {
    isolated(|| {
        for host in local_and_dpdk() {
            host.case("lifecycle", "fork_before_use").succeed();
            let _ = std::fs::remove_file("daemon.done");
            host.case("lifecycle", "daemonise").succeed();
            wait_until("the daemon has moved its data", || Path::new("daemon.done").exists());
        }
    });
}

#[test]
fn a_child_opens_the_local_link_afresh_and_is_told_why_it_cannot_have_a_port() {
    isolated(|| {
        let [local, dpdk] = local_and_dpdk();
        local.case("lifecycle", "fork_after_use").succeed();
        dpdk.case("lifecycle", "fork_after_use").fail().expect("fork first, or use `weft switch`");
    });
}

#[test]
fn children_leave_their_parents_traffic_alone() {
    isolated(|| {
        [Pair::local(), Pair::memif()].iter().for_each(|pair| drop(pair.program("lifecycle", "fork_with_traffic")))
    });
}

#[test]
fn completed_sends_outlive_their_sender_and_the_peer_learns_of_its_end() {
    isolated(|| {
        let silent_wire = Pair::af_packet().with("--keepalive 200ms --keepalive-interval 100ms --keepalive-probes 20");

        for pair in [Pair::local(), Pair::memif(), silent_wire] {
            for case in ["exit_at_once", "exit_without_hooks", "exec_at_once"] {
                pair.program("lifecycle", case);
            }
        }
    });
}

#[test]
fn a_thread_that_polls_sees_no_failure_while_another_exits() {
    isolated(|| {
        for pair in [Pair::local(), Pair::memif(), Pair::local().with("--transport roce")] {
            pair.program("lifecycle", "exit_beside_a_poller");
        }
    });
}

#[test]
fn blocking_calls_heed_signals_and_cancellation() {
    isolated(|| {
        for host in local_and_dpdk() {
            host.case("lifecycle", "signals_and_cancellation").succeed();
            host.case("lifecycle", "cancel_while_polling").succeed();
            // The handler is `exit`, so the status is SIGALRM's number.
            assert_eq!(host.case("lifecycle", "exit_from_a_signal").finish().status.code(), Some(14));
        }
    });
}

#[test]
fn a_process_ends_with_its_last_thread_and_may_talk_until_then() {
    isolated(|| {
        local_and_dpdk().iter().for_each(|host| drop(host.case("lifecycle", "last_thread_leaves").succeed()));
        let source = "void (*last_words)(void); __attribute__((destructor)) static void end(void) { last_words(); }";
        sh(&format!("echo '{source}' | cc -shared -fPIC -x c -o late.so -"));
        let preload = format!("{}/libweft.so:./late.so", product().display());
        sh(&format!("LD_PRELOAD='{preload}' lifecycle alone 127.0.0.1 talk_in_a_destructor"));
    });
}

#[test]
fn the_device_may_be_used_in_a_modules_constructor_and_destructor() {
    isolated(|| {
        let hooks = "extern void (*on_load)(void), (*on_unload)(void);
                     __attribute__((constructor)) static void begin(void) { on_load(); }
                     __attribute__((destructor)) static void end(void) { on_unload(); }";
        sh(&format!("echo '{hooks}' | cc -shared -fPIC -x c -o hooks.so -"));
        let source = source_root().join("tests/programs/constructor.c");
        sh(&format!("cc -Wall -Werror -rdynamic -o constructor '{}' -libverbs -lrdmacm", source.display()));

        let [local, dpdk] = local_and_dpdk();
        for host in [&local, &local.with("--cores 0"), &dpdk] {
            host.case("constructor", "in_constructors").succeed();
            host.case("constructor", "in_a_destructor").succeed();
        }
        local.case("constructor", "again_in_a_destructor").succeed();
        dpdk.case("constructor", "again_in_a_destructor").fail().expect("cannot be opened again in a destructor");
    });
}

#[test]
fn posting_and_polling_leave_a_cancellation_pending_on_every_link() {
    isolated(|| {
        for pair in [Pair::local().with("--capture %p.pcap"), Pair::memif(), Pair::af_packet()] {
            pair.program("lifecycle", "cancellation_stays_pending");
        }
    });
}

#[test]
fn the_plug_ins_threads_are_scheduled_as_the_program_was_launched() {
    isolated(|| {
        let case = Pair::role("lifecycle", "alone", "127.0.0.1", "pinned_before_loading");
        for host in local_and_dpdk() {
            host.with("--plugin").case("lifecycle", "pinned_and_niced_before_loading").succeed();
            host.with("--plugin").run(&format!("taskset -c 0 {case}"));
        }
    });
}
