//! Links the library with rdma-core's symbol versions, and names it as a plug-in too.

include!("../scripts/alias.rs");

fn main() {
    let versions = concat!("-Wl,--version-script=", env!("CARGO_MANIFEST_DIR"), "/versions.map");
    // GNU ld refuses a second version script beside rustc's own.
    let linker = ["-fuse-ld=lld", versions, "-Wl,-z,nodelete"];
    // Whoever looks a symbol up in this library finds the system's where we have none.
    let system = ["-Wl,--push-state,--no-as-needed,-libverbs,-lrdmacm,--pop-state"];
    linker.iter().chain(&system).for_each(|argument| println!("cargo::rustc-link-arg-cdylib={argument}"));
    println!("cargo::rerun-if-changed=versions.map");
    alias("libweft-rdmav34.so", "libweft.so");
}
