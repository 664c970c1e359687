//! Threads that the host program does not notice.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};
use std::{fs, io, ptr};

/// Starts a thread with every signal blocked, so that the program's signals go on interrupting its own threads.
pub fn spawn_quietly<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled in before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let thread = Builder::new().name(name.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        thread
    }
}

/// Ends the process if each of the program's own threads has called `pthread_exit`. Ours would keep it alive, and deaf
/// to signals.
pub fn exit_if_deserted() {
    let is_gone_or_ours = |status: String| {
        let Some((name, rest)) = status.split_once('(').and_then(|(_, rest)| rest.rsplit_once(") ")) else {
            return false;
        };
        rest.starts_with('Z')
            || ["weft-engine", "weft-eal", "eal-intr", "dpdk-intr"].iter().any(|ours| name.starts_with(ours))
    };
    let mut threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    if fs::read_to_string("/proc/self/stat").is_ok_and(|main| main.contains(") Z "))
        && threads.all(|thread| fs::read_to_string(thread.path().join("stat")).is_ok_and(is_gone_or_ours))
    {
        std::process::exit(0);
    }
}
