//! Requests that a program posts just before it ends their queue pair.

use weft_tests::{Pair, isolated};

fn expect_last_sends(pair: &Pair) {
    for transport in ["iwarp", "roce"] {
        for case in ["destroy", "disconnect", "leave"] {
            pair.with(&format!("--transport {transport}")).program("teardown", case);
        }
    }
}

#[test]
fn the_last_sends_arrive_on_the_local_link() {
    isolated(|| expect_last_sends(&Pair::local()));
}

#[test]
fn the_last_sends_arrive_on_the_kernel_link() {
    isolated(|| expect_last_sends(&Pair::kernel()));
}

#[test]
fn the_last_sends_arrive_on_dpdk_whichever_thread_drives_the_engine() {
    isolated(|| {
        let pair = Pair::af_packet();
        expect_last_sends(&pair);
        expect_last_sends(&Pair { client: pair.client.with("--cores 0"), ..pair });
    });
}
