//! Programs and libraries of the rdma-core releases that are newer than the system's.
//!
//! These tests take the newest. `scripts/releases` runs them on every other.

use std::collections::BTreeSet;

use weft_tests::{Host, Pair, Release, isolated, product, sh};

#[test]
fn its_programs_run_on_its_own_libraries() {
    let release = Release::newest();
    isolated(|| {
        let pair = Pair::local();
        pair.server.run(&release.program("ibv_devinfo -v")).expect("GID[  0]");

        let pingpong = release.program("ibv_rc_pingpong -n 100 -c -e");
        pair.run(&pingpong, &format!("{pingpong} 127.0.0.1")).expect("100 iters");
        pair.rping_of(&release);
        pair.run(&release.program("rdma_server"), &release.program("rdma_client -s 127.0.0.1")).expect("end 0");

        let rping = release.program("rping");
        let loaded = pair.server.run(&format!("env LD_TRACE_LOADED_OBJECTS=1 {rping}")).text;
        let libraries: Vec<_> =
            loaded.lines().filter(|line| line.contains("libibverbs") || line.contains("librdmacm")).collect();
        assert!(libraries.len() == 2 && libraries.iter().all(|line| line.contains(&release.prefix)), "{loaded}");
    });
}

#[test]
fn its_calls_work_or_are_refused() {
    let release = Release::newest();
    isolated(|| {
        release.compile("releases");
        for case in ["newer_calls", "operations", "queries", "device_list"] {
            Host::default().case("releases", case).succeed();
        }
    });
}

#[test]
fn a_call_that_weft_does_not_know_fails_cleanly() {
    let release = Release::newest();
    isolated(|| {
        release.compile("releases");
        let symbols = sh(&format!("nm -D '{}/lib/libibverbs.so.1'", release.prefix)).text;
        let offsets = ["ibv_import_pd", "ibv_query_ece"].map(|name| {
            let row = symbols.lines().find(|row| row.contains(&format!(" T {name}@@"))).unwrap();
            row.split(' ').next().unwrap()
        });
        Host::default().run(&Pair::role("releases", "alone", &offsets.join(","), "unknown_calls"));
    });
}

#[test]
fn its_libibverbs_loads_the_plugin() {
    let release = Release::newest();
    isolated(|| {
        let pair = Pair::local().with("--plugin");
        pair.server.run(&release.program("ibv_devinfo -v")).expect("GID[  0]");
        for flags in ["ibv_rc_pingpong -c", "ibv_rc_pingpong -N", "ibv_srq_pingpong"] {
            let pingpong = release.program(&format!("{flags} -g 0 -n 100"));
            pair.run(&pingpong, &format!("{pingpong} 127.0.0.1")).expect("100 iters");
        }

        release.compile("releases");
        for case in ["newer_calls", "operations"] {
            pair.server.case("releases", case).succeed();
        }
    });
}

/// First those whose object weft never makes, then rsockets, and then those that take no object.
const LEFT_TO_THE_LIBRARIES: &str = "
    ibv_dealloc_dmah ibv_destroy_comp_cntr ibv_dm_export_dmabuf_fd ibv_inc_comp_cntr ibv_inc_err_comp_cntr
    ibv_read_comp_cntr ibv_read_err_comp_cntr ibv_set_comp_cntr ibv_set_err_comp_cntr

    raccept rbind rclose rconnect repoll_create repoll_ctl repoll_wait rfcntl rgetpeername rgetsockname rgetsockopt
    riomap riounmap riowrite rlisten rpoll rread rreadv rrecv rrecvfrom rrecvmsg rselect rsend rsendmsg rsendto
    rsetsockopt rshutdown rwrite rwritev

    ibv_copy_ah_attr_from_kern ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern ibv_copy_qp_attr_from_kern
    ibv_dofork_range ibv_dontfork_range ibv_get_sysfs_path ibv_read_sysfs_file";

/// The functions in some files, each with the version that a program gets today.
fn exports(files: &str) -> BTreeSet<(String, String)> {
    let symbols = sh(&format!("nm -D --defined-only {files}")).text;
    let current = symbols.lines().filter_map(|line| line.split_once(" T ")?.1.split_once("@@"));
    current.map(|(name, version)| (name.into(), version.into())).collect()
}

#[test]
fn every_export_that_takes_one_of_our_objects_is_covered() {
    let release = Release::newest();
    isolated(|| {
        let ours = exports(&format!("'{}/libweft.so'", product().display()));
        let system = "$(cc -print-file-name=libibverbs.so) $(cc -print-file-name=librdmacm.so)";
        let newest = format!("'{0}/lib/libibverbs.so.1' '{0}/lib/librdmacm.so.1'", release.prefix);

        for theirs in [system, &newest].map(exports) {
            assert!(theirs.len() > 200);

            // Private symbols are for providers, who pass their own objects.
            let public = theirs.difference(&ours).filter(|(_, version)| !version.contains("PRIVATE"));
            let is_left = |name: &str| LEFT_TO_THE_LIBRARIES.split_whitespace().any(|left| left == name);
            let uncovered: Vec<_> = public.filter(|(name, _)| !is_left(name)).collect();
            assert!(uncovered.is_empty(), "export these, or list them as safe: {uncovered:?}");
        }
    });
}
