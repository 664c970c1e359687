/// For build scripts: gives a library a second name in the target directory. Cargo allows no hyphen in the first.
fn alias(name: &str, library: &str) {
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    let link = out.ancestors().nth(3).expect("it is PROFILE/build/PACKAGE/out").join(name);
    match std::os::unix::fs::symlink(library, &link) {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => panic!("{}: {error}", link.display()),
        _ => {}
    }
}
