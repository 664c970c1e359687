//! weft as a guest in the program's process.

use weft_tests::{Host, Pair, isolated, sh, spawn, wait_until};

fn null_port() -> Host {
    Host::new("--link net_null0,no-rx=1 --addr 127.0.0.1/8")
}

#[test]
fn a_closed_device_holds_no_descriptor_or_thread_and_opens_again() {
    isolated(|| {
        for host in [Host::default(), Host::new("--cores 0"), null_port()] {
            for case in ["closing_leaves_nothing", "closing_with_leftovers", "one_context_of_two_stays_open"] {
                host.case("host", case).succeed();
            }
        }
        Host::default().case("host", "rdma_cm_keeps_only_its_context").succeed();
    });
}

#[test]
fn a_daemon_may_change_its_user_after_closing_the_device() {
    isolated(|| drop(Pair::local().program("host", "changing_user")));
}

#[test]
fn a_channel_is_one_descriptor_with_an_edge_for_each_event() {
    isolated(|| {
        drop(Host::default().case("host", "a_channel_is_one_descriptor_with_an_edge_for_each_event").succeed())
    });
}

#[test]
fn a_destroyed_queue_takes_its_unread_events_along() {
    isolated(|| drop(Host::default().case("host", "a_destroyed_queue_takes_its_unread_events_along").succeed()));
}

#[test]
fn threads_inherit_no_pinning_or_policy() {
    isolated(|| drop(Host::default().case("host", "threads_inherit_no_pinning_or_policy").succeed()));
}

#[test]
fn a_panic_fails_the_device_but_not_the_program() {
    isolated(|| {
        let report = "the device has failed through a bug in weft";
        Host::default().case("host", "a_panic_on_wefts_thread").succeed().expect(report);
        null_port().case("host", "a_panic_under_rdma_cm").succeed().expect(report);
        Host::new("--capture frames.pcap").case("host", "a_panic_on_the_programs_thread").succeed().expect(report);
    });
}

#[test]
fn an_address_that_the_host_gains_later_works() {
    isolated(|| drop(Host::default().case("host", "an_address_that_comes_later").succeed()));
}

#[test]
fn the_limits_on_threads_and_memory_give_an_errno() {
    isolated(|| {
        Host::default().unprivileged().case("host", "no_more_threads").succeed().expect("ulimit -u");
        Host::default().case("host", "no_more_memory").succeed();
        Host::default().case("host", "the_program_takes_memory_again_and_again").succeed();
    });
}

#[test]
fn a_log_that_cannot_be_written_raises_no_signal() {
    isolated(|| drop(Host::new("--log info").case("host", "a_log_that_cannot_be_written").succeed()));
}

#[test]
fn the_data_path_does_not_wait_for_a_control_call() {
    isolated(|| {
        let switch = spawn("WEFT_SWITCH_DIR=. exec weft switch --name s --link net_null0,no-rx=1 --addr 10.0.0.1/24");
        wait_until("the switch listens", || std::path::Path::new("s.sock").exists());

        let host = Host::new("--link switch:s").under(&format!("env WEFT_SWITCH_DIR=. SWITCH={}", switch.pid()));
        host.run(&Pair::role("host", "alone", "10.0.0.1", "posting_beside_a_control_call"));
    });
}

#[test]
fn a_peer_that_is_only_stopped_never_times_out() {
    isolated(|| {
        let impatient = Host::new("--retry-timeout 100ms --connect-timeout 100ms");
        impatient.case("peers", "stopped_while_connected").succeed();

        // Which of the two calls is a matter of chance, so several pairs try.
        let on_kernel = Host::new("--link kernel");
        let hosts = [&impatient; 8].into_iter().chain([&on_kernel; 4]);
        let pairs: Vec<_> = hosts.map(|host| host.case("peers", "stopped_before_connecting")).collect();
        pairs.into_iter().for_each(|pair| drop(pair.succeed()));
    });
}

#[test]
fn a_queue_pair_outlives_its_peers_process() {
    isolated(|| {
        for case in ["killed", "exited", "exited_without_hooks"] {
            Host::default().case("peers", case).succeed();
        }
    });
}

#[test]
fn work_for_a_peer_that_went_before_connecting_fails_in_its_time() {
    isolated(|| {
        for case in ["killed_before_connecting", "destroyed_before_connecting"] {
            let on_kernel = Host::new("--link kernel").under("env PEER_LISTENS=1").case("peers", case);
            Host::default().case("peers", case).succeed();
            on_kernel.succeed();
        }
    });
}

/// Builds `correct.c` with these flags, and returns the command for a case.
fn correct_program(flags: &str) -> &'static str {
    let source = weft_tests::source_root().join("tests/programs/correct.c");
    sh(&format!("cc -g -Wall -Wextra -Werror -pthread {flags} -o correct '{}' -libverbs -lrdmacm", source.display()));
    "correct alone 127.0.0.1"
}

#[test]
fn a_correct_program_is_clean_under_the_sanitizers_and_valgrind() {
    // The sanitizers of older compilers do not start in a widely randomised address space.
    let tools = [
        ("-fsanitize=address", "setarch -R"),
        ("-fsanitize=thread", "setarch -R"),
        ("", "valgrind -q --leak-check=full --fair-sched=yes --error-exitcode=9"),
    ];

    isolated(|| {
        for (flags, tool) in tools {
            let program = correct_program(flags);
            for host in [Host::default(), null_port()] {
                for case in ["one_thread_posts_and_another_polls", "two_threads_meet_through_rdma_cm"] {
                    assert_eq!(host.run(&format!("{tool} {program} {case}")).text, "");
                }
            }
            assert_eq!(Host::default().run(&format!("{tool} {program} threads_race_for_first_use")).text, "");
        }
    });
}

#[test]
fn thread_sanitizer_still_finds_the_programs_own_race() {
    isolated(|| {
        let program = correct_program("-fsanitize=thread");
        Host::default().spawn(&format!("setarch -R {program} two_threads_race")).fail().expect("'contested'");
    });
}
