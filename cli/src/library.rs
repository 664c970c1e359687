//! Finds weft's libraries from this program's own location, and has the dynamic loader preload one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};

pub const PROVIDER: &str = "libweft.so";

/// Looks beside this program, then under its prefix in `lib/weft`, `lib64/weft` and `lib/TRIPLET/weft`.
pub fn find(name: &str) -> Result<PathBuf> {
    let program = env::current_exe().context("cannot tell where weft is installed; mount /proc")?;
    let beside = program.parent().unwrap_or(&program);
    let prefix = beside.parent().unwrap_or(beside);
    let triplets = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten().map(|entry| entry.path());
    let installed = [prefix.join("lib"), prefix.join("lib64")].into_iter().chain(triplets).map(|lib| lib.join("weft"));
    [beside.to_owned()]
        .into_iter()
        .chain(installed)
        .map(|place| place.join(name))
        .find(|path| path.is_file())
        .with_context(|| {
            format!(
                "{name} is in neither {} nor {}; run `cargo build --release`, or install weft again",
                beside.display(),
                prefix.join("lib/weft").display()
            )
        })
}

/// Adds `library` to `LD_PRELOAD`, after the user's own entries: a sanitizer or a tracer has to come first.
pub fn preload(command: &mut Command, library: &Path) -> Result<()> {
    let name = library.file_name().unwrap_or_default();
    // The loader splits LD_PRELOAD at spaces and has no quoting, but its search path may hold them.
    let entry = if library.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        search_first(command, library.parent().unwrap_or(library))?;
        name
    } else {
        library.as_os_str()
    };
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = inherited.as_bytes().split(|byte| b" :".contains(byte)).map(OsStr::from_bytes);
    let others = others.filter(|other| !other.is_empty() && Path::new(other).file_name() != Some(name));
    command.env("LD_PRELOAD", others.chain([entry]).collect::<Vec<_>>().join(":".as_ref()));
    Ok(())
}

/// Puts `directory` at the front of the loader's search path.
pub fn search_first(command: &mut Command, directory: &Path) -> Result<()> {
    const VARIABLE: &str = "LD_LIBRARY_PATH";
    if directory.as_os_str().as_bytes().iter().any(|byte| b":;".contains(byte)) {
        bail!(
            "the dynamic loader cannot use {}, as it splits paths at ':' and ';'; move weft to a path without them",
            directory.display()
        );
    }
    let already_set = command.get_envs().find(|(name, _)| *name == VARIABLE).and_then(|(_, value)| value);
    let mut path = OsString::from(directory);
    // An empty entry would stand for the working directory.
    if let Some(rest) =
        already_set.map(OsString::from).or_else(|| env::var_os(VARIABLE)).filter(|rest| !rest.is_empty())
    {
        path.push(":");
        path.push(rest);
    }
    command.env(VARIABLE, path);
    Ok(())
}
