//! `weft doctor`, `weft bind` and `weft devices` on hosts that we do not have. A made-up sysfs hides the real buses.

use std::fs;

use weft_tests::{Output, isolated, sh, spawn};

const NIC: &str = "0000:03:00.4";
const DIRECTORY: &str = "/sys/bus/pci/devices/0000:03:00.4";

const CONNECTX_5: &str = "15b3:1017";
const MANA: &str = "1414:00ba";
const CHELSIO_T4: &str = "1425:4401";
const CHELSIO_T6: &str = "1425:6401";
const REALTEK_8139: &str = "10ec:8139";
const INTEL_X710: &str = "8086:1572";

/// Makes a host with enough huge pages and one NIC, `eth7`, which is bound to `driver` and behind no IOMMU.
fn make_host(id: &str, driver: &str) {
    let (vendor, device) = id.split_once(':').unwrap();
    sh(&format!(
        "set -e
        for hidden in bus module kernel; do mount -t tmpfs made-up /sys/$hidden; done
        mkdir -p /sys/bus/pci/drivers/vfio-pci /sys/bus/pci/drivers/{driver} {DIRECTORY}/net/eth7
        mkdir -p /sys/kernel/mm/hugepages/hugepages-2048kB
        cd {DIRECTORY}
        echo 0x020000 >class; echo 0x{vendor} >vendor; echo 0x{device} >device
        ln -s ../../drivers/{driver} driver"
    ));
    set_huge_pages(512);
}

fn set_huge_pages(free: u32) {
    fs::write("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", free.to_string()).unwrap();
}

/// Puts the NIC in an IOMMU group, one of whose files holds `text`.
fn add_group(file: &str, text: &str) {
    let group = "/sys/kernel/iommu_groups/17";
    sh(&format!("mkdir -p {group} && echo {text} >{group}/{file} && ln -s {group} {DIRECTORY}/iommu_group"));
}

fn enable_no_iommu_mode() {
    sh("mkdir -p /sys/module/vfio/parameters && echo Y >/sys/module/vfio/parameters/enable_unsafe_noiommu_mode");
}

fn doctor_finds_faults() -> Output {
    spawn(&format!("weft doctor --link {NIC}")).fail()
}

/// Runs `weft doctor` under a wrapper. It may only find that the made-up huge pages cannot be had.
#[track_caller]
fn doctor_finds_no_other_fault(wrapper: &str) -> Output {
    let report = spawn(&format!("{wrapper} weft doctor --link {NIC}")).finish();
    let mut faults = report.text.lines().filter(|line| line.starts_with("FAULT"));
    assert!(faults.all(|line| line.contains("huge pages are free, but")), "{}", report.text);
    report.expect("is ready for DPDK");
    report
}

/// Whether `weft bind` has begun to take the NIC from its driver.
fn was_touched() -> bool {
    ["driver_override", "driver/unbind"].iter().any(|file| fs::exists(format!("{DIRECTORY}/{file}")).unwrap())
}

#[test]
fn a_nic_without_a_driver_is_explained_and_never_bound() {
    isolated(|| {
        for (id, driver, cause) in [
            (CONNECTX_5, "mlx5_core", "mlx5 are left out"),
            (MANA, "mana", "mana is left out"),
            (CHELSIO_T4, "cxgb4", "serves 1425:4401"),
            (REALTEK_8139, "8139cp", "serves 10ec:8139"),
        ] {
            make_host(id, driver);
            add_group("type", "DMA");

            let report = doctor_finds_faults();
            report.expect(cause).expect("--link net_af_xdp0,iface=eth7");
            assert!(!report.text.contains("weft bind") && !report.text.contains("should work"), "{}", report.text);

            for flags in ["", "--force"] {
                spawn(&format!("weft bind {flags} {NIC}")).fail().expect_one_line(cause);
                assert!(!was_touched(), "{id}");
            }
        }
    });
}

#[test]
fn a_nic_without_a_driver_that_vfio_has_is_to_be_given_back() {
    isolated(|| {
        make_host(CONNECTX_5, "vfio-pci");
        doctor_finds_faults().expect(&format!("run `weft unbind {NIC}`"));
    });
}

#[test]
fn a_nic_with_a_driver_is_named_and_offered_to_vfio() {
    isolated(|| {
        for (id, kernel_driver, dpdk_driver) in [(CHELSIO_T6, "cxgb4", "net_cxgbe"), (INTEL_X710, "i40e", "net_i40e")] {
            make_host(id, kernel_driver);
            add_group("type", "DMA");
            doctor_finds_faults().expect(&format!("with {dpdk_driver}\n")).expect(&format!("run `weft bind {NIC}`"));

            // No kernel is behind these files, so the NIC stays where it is.
            spawn(&format!("weft bind {NIC}")).fail().expect_one_line("vfio-pci refused");
            assert!(was_touched(), "{id}");
        }
    });
}

#[test]
fn a_hyper_v_guest_is_sent_to_its_netvsc_interface() {
    isolated(|| {
        make_host(MANA, "mana");
        let uuid = "f8615163-0001-1000-2000-000d3a000001";
        sh(&format!("mkdir -p /sys/bus/vmbus/drivers/hv_netvsc/{uuid}/net/eth0"));
        sh(&format!("ln -s ../eth0 {DIRECTORY}/net/eth7/master"));

        sh("weft devices").expect("1414:00ba Microsoft").expect("on VMBus").expect("net_af_xdp0,iface=eth0");
        doctor_finds_faults().expect("net_af_xdp0,iface=eth0");
        for (link, cause) in [("net_netvsc0", "on VMBus"), (uuid, "on VMBus"), ("net_mlx5", "left out")] {
            spawn(&format!("weft doctor --link {link}")).fail().expect(cause).expect("net_af_xdp0");
        }
    });
}

#[test]
fn a_host_without_an_iommu_hears_of_the_no_iommu_mode_and_its_risk() {
    isolated(|| {
        make_host(INTEL_X710, "i40e");
        for output in [doctor_finds_faults(), spawn(&format!("weft bind {NIC}")).fail()] {
            output.expect("intel_iommu=on").expect("enable_unsafe_noiommu_mode").expect("all of the host's memory");
            output.expect("If the kernel lacks that file, bind the NIC to uio_pci_generic");
        }
        assert!(!was_touched());
    });
}

#[test]
fn the_no_iommu_mode_concerns_only_a_nic_that_is_behind_none() {
    isolated(|| {
        for (file, text, finding) in
            [("name", "vfio-noiommu", "none is in use"), ("type", "DMA", "0000:03:00.4 is in group 17")]
        {
            make_host(INTEL_X710, "i40e");
            enable_no_iommu_mode();
            add_group(file, text);
            doctor_finds_faults().expect(finding);
        }
    });
}

#[test]
fn a_uio_binding_needs_huge_pages_and_privilege_but_no_iommu_or_locked_memory() {
    isolated(|| {
        let doctor = format!("weft doctor --link {NIC}");
        for driver in ["uio_pci_generic", "igb_uio"] {
            make_host(INTEL_X710, driver);
            doctor_finds_no_other_fault("prlimit --memlock=65536 setpriv --bounding-set -ipc_lock")
                .expect("all of the host's memory");
            spawn(&format!("setpriv --bounding-set -sys_admin {doctor}")).fail().expect("needs CAP_SYS_ADMIN");

            set_huge_pages(0);
            doctor_finds_faults().expect("FAULT   huge pages   0 MiB of huge pages are free");
        }
    });
}

#[test]
fn a_uio_binding_behind_an_iommu_needs_passthrough() {
    isolated(|| {
        make_host(INTEL_X710, "uio_pci_generic");
        add_group("type", "identity");
        doctor_finds_no_other_fault("");

        make_host(INTEL_X710, "uio_pci_generic");
        add_group("type", "DMA-FQ");
        doctor_finds_faults().expect("iommu=pt");
    });
}
