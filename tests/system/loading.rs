//! The ways into the library, and what it must cover.

use std::collections::BTreeSet;

use weft_tests::{Host, Pair, isolated, product, sh, source_root, spawn};

#[test]
fn a_program_that_opens_the_libraries_itself_gets_weft() {
    isolated(|| {
        sh(&format!("cc -Wall -Werror -o lookup '{}/tests/programs/lookup.c'", source_root().display()));
        for library in ["libibverbs.so", "libibverbs.so.1", "librdmacm.so", "librdmacm.so.1"] {
            Host::default().run(&format!("lookup {library}")).expect_one_line("weft0");
        }
    });
}

#[test]
fn the_library_works_without_the_launcher_and_does_nothing_until_it_is_used() {
    isolated(|| {
        let preload = format!("LD_PRELOAD='{}/libweft.so'", product().display());
        sh(&format!("{preload} ibv_devices")).expect("weft0");
        let idle = sh(&format!("{preload} WEFT_LINK=nonsense cat /proc/self/status /proc/self/maps"));
        assert!(idle.expect("Threads:\t1\n").text.starts_with("Name:") && !idle.text.contains("libweft-pmd"));
        spawn(&format!("{preload} WEFT_MTU=1 ibv_devinfo")).fail().expect("WEFT_MTU=1: out of range");
    });
}

#[test]
fn the_stock_libibverbs_loads_the_plugin() {
    isolated(|| {
        for pair in [Pair::memif(), Pair::local().map(Host::unprivileged)].map(|pair| pair.with("--plugin")) {
            pair.server.run("sh -c '[ -z \"$LD_PRELOAD\" ] && ibv_devinfo -v'").expect("weft0");
            for command in
                ["ibv_rc_pingpong -g 0 -n 100 -c", "ibv_rc_pingpong -g 0 -n 100 -N", "ibv_srq_pingpong -g 0 -n 100"]
            {
                pair.run(command, &format!("{command} 127.0.0.1")).expect("100 iters");
            }
            pair.perftest("ib_write_bw -n 100");
            pair.server.spawn("ibv_rc_pingpong -e").fail().expect("completion channel");
            pair.server.spawn("rping -s").fail();
        }
        sh("[ ! -e /dev/infiniband/uverbs0 ]");
    });
}

/// First those that touch only members of the public structures, then those whose object weft never makes, and then
/// those that take no object.
const LEFT_TO_THE_SYSTEM: &str = "
    ibv_ack_async_event ibv_ack_cq_events ibv_get_device_name rdma_freeaddrinfo rdma_get_dst_port rdma_get_src_port

    ibv_destroy_ah ibv_unimport_dm raccept rbind rclose rconnect rfcntl rgetpeername rgetsockname rgetsockopt riomap
    riounmap riowrite rlisten rpoll rread rreadv rrecv rrecvfrom rrecvmsg rselect rsend rsendmsg rsendto rsetsockopt
    rshutdown rwrite rwritev

    ibv_copy_ah_attr_from_kern ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern ibv_copy_qp_attr_from_kern
    ibv_dofork_range ibv_dontfork_range ibv_event_type_str ibv_fork_init ibv_get_sysfs_path ibv_import_device
    ibv_is_fork_initialized ibv_node_type_str ibv_port_state_str ibv_rate_to_mbps ibv_rate_to_mult ibv_read_sysfs_file
    ibv_wc_status_str mbps_to_ibv_rate mult_to_ibv_rate rdma_event_str";

#[test]
fn every_export_that_takes_one_of_our_objects_is_covered() {
    isolated(|| {
        let exports = |file: &str| -> BTreeSet<String> {
            let symbols = sh(&format!("nm -D --defined-only {file}")).text;
            let current = symbols.lines().filter_map(|line| line.split_once(" T ")?.1.split_once("@@"));
            current.map(|(name, version)| format!("{name}@@{version}")).collect()
        };
        let theirs = exports("$(cc -print-file-name=libibverbs.so) $(cc -print-file-name=librdmacm.so)");
        let ours = exports(&format!("'{}/libweft.so'", product().display()));
        assert!(theirs.len() > 200);
        let name = |symbol: &String| symbol.split('@').next().unwrap().to_owned();
        // Private symbols are for providers, who pass their own objects. ibv_devinfo alone imports one.
        let is_for_programs =
            |symbol: &&String| !symbol.contains("PRIVATE") || symbol.starts_with("ibv_query_gid_type");
        let mut uncovered: BTreeSet<_> = theirs.difference(&ours).filter(is_for_programs).map(name).collect();
        LEFT_TO_THE_SYSTEM.split_whitespace().for_each(|name| _ = uncovered.remove(name));
        assert_eq!(uncovered, BTreeSet::new());
    });
}

#[test]
fn the_device_has_one_guid_by_either_way_in() {
    isolated(|| assert_eq!(sh("weft run --plugin -- ibv_devices").text, sh("weft run -- ibv_devices").text));
}
