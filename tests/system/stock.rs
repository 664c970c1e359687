//! The distribution's own RDMA programs.

use weft_tests::{A, Host, Pair, isolated, sh};

#[test]
fn programs_that_use_rdma_cm_run_over_memif() {
    isolated(|| {
        let pair = Pair::memif();
        pair.server.run("ibv_devinfo -v -d weft0").expect("iWARP").expect("PORT_ACTIVE").expect("ffff:c612:0001");
        ["", "-S 60000", "-q"].into_iter().for_each(|flags| pair.rping(flags));
        pair.run(&format!("ucmatose -b {A} -c 4"), &format!("ucmatose -s {A} -c 4")).expect("return status 0");
        pair.run(&format!("rdma_server -s {A}"), &format!("rdma_client -s {A}")).expect("end 0");
        let _server = pair.server.serve("cmtime -c 100");
        pair.client.run(&format!("cmtime -s {A} -c 100")).expect("us / conn");
    });
}

#[test]
fn perftest_runs_with_rdma_cm() {
    isolated(|| {
        let pair = Pair::memif();
        for test in ["write_bw", "read_bw", "send_bw", "write_lat", "read_lat", "send_lat"] {
            pair.perftest(&format!("ib_{test} -R -n 1000"));
        }
        for command in [
            "ib_write_bw -R -a -n 20",
            "ib_write_bw -R -b -q 4 -n 1000",
            "ib_read_bw -R -e -n 1000",
            "ib_send_bw -R --use-srq -n 1000",
            "ib_atomic_lat -R -A CMP_AND_SWAP -n 1000",
        ] {
            pair.perftest(command);
        }
        pair.send_bw_to_sleeping_server();
        pair.with("--mtu 9000").perftest("ib_write_bw -R -n 1000");
    });
}

#[test]
fn perftest_connects_2048_queue_pairs() {
    // Without -N, perftest takes half a minute to work out the peak of so many samples.
    isolated(|| drop(Pair::memif().perftest("ib_write_bw -R -N -q 2048 -s 64 -t 4 -n 100")));
}

#[test]
fn programs_written_for_roce_run() {
    isolated(|| {
        let pair = Pair::memif();
        for test in ["write_bw", "read_bw", "send_lat", "atomic_bw"] {
            pair.perftest(&format!("ib_{test} -n 1000"));
        }
        // On an iWARP device perftest 4.5 forgets one region, so its domain is rightly busy when the test is over.
        let _server = pair.server.serve("ib_send_bw -F");
        let output = pair.client.spawn("ib_send_bw -F 127.0.0.1").finish();
        assert!(output.expect("\n 65536 ").status.success() || output.text.contains("Failed to deallocate PD"));
        for program in ["rc_pingpong -c", "rc_pingpong -c -e", "rc_pingpong -c -N", "rc_pingpong -t", "srq_pingpong"] {
            let command = format!("ibv_{program} -g 0 -n 100");
            pair.run(&command, &format!("{command} 127.0.0.1")).expect("100 iters");
        }
    });
}

#[test]
fn qperf_runs_with_and_without_rdma_cm() {
    isolated(|| {
        let tests = "-t 1 rc_bw rc_bi_bw rc_lat rc_rdma_read_bw rc_rdma_write_lat rc_compare_swap_mr ver_rc_fetch_add";
        for flags in ["", "-cm1"] {
            let output = Pair::local().run("qperf", &format!("qperf 127.0.0.1 {flags} {tests} quit"));
            assert_eq!(output.text.matches(" = ").count(), 7);
        }
    });
}

#[test]
fn libfabric_finds_the_device_and_ucx_passes_it_over() {
    isolated(|| {
        sh("ip link add va type veth peer name vb && ip addr add 198.18.1.1/24 dev va");
        sh("ip link set va up && ip link set vb up");
        let command = "fi_pingpong -p verbs -e msg -I 10 -S 4096 -c";
        Pair::local().run(command, &format!("{command} 198.18.1.1")).expect("=10 ");
        Host::default().run("ucx_info -d").expect("Transport: tcp");
    });
}

#[test]
fn programs_for_other_transports_fail_cleanly() {
    isolated(|| {
        for program in [
            "ibv_ud_pingpong",
            "ibv_uc_pingpong",
            "ibv_xsrq_pingpong",
            "udaddy",
            "udpong -s 127.0.0.1",
            "mckey -m 239.1.1.1",
        ] {
            Host::default().spawn(program).fail();
        }
    });
}
