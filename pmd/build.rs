//! Sends DPDK's calls for what belongs to the host program to the replacements in `dpdk-sys`.

include!("../scripts/alias.rs");

fn main() {
    alias("libweft-pmd.so", "libweft_pmd.so");
    // A driver that needs a library that was left out must fail the build, not the first run.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,defs");
    let names = std::env::var("DEP_DPDK_WRAPPED").expect("dpdk-sys lists them");
    names.split(',').for_each(|name| println!("cargo::rustc-link-arg=-Wl,--wrap={name}"));
    println!("cargo::rustc-env=WEFT_DPDK_DRIVERS={}", std::env::var("DEP_DPDK_DRIVERS").expect("and those"));
}
