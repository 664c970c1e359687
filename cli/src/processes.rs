//! Other processes, as /proc shows them.

use std::path::PathBuf;
use std::{fs, io};

pub fn all() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut pids: Vec<u32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    pids.sort_unstable();
    pids
}

/// Each open descriptor's path in /proc, and what it leads to.
pub fn descriptors(pid: u32) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let paths = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().map(|entry| entry.path());
    Ok(paths.filter_map(|path| fs::read_link(&path).ok().map(|target| (path, target))).collect())
}

pub fn name(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim_end().replace(char::is_control, "?")
}
