//! Starts DPDK's environment layer as a guest in the program's process, and collects what it prints.

use std::ffi::{CString, c_char};
use std::sync::{Mutex, OnceLock, PoisonError};

use rustix::thread::{CpuSet, sched_getaffinity};
use weft_link::dpdk::{Device, pci};

/// Complaints about the files and sockets that DPDK's secondary processes would use. weft has none.
const HARMLESS: [&str; 3] = ["mp action callback", "Error creating '", "runtime directory"];

static LOG: OnceLock<fn(&str)> = OnceLock::new();
static RECENT: Mutex<Vec<String>> = Mutex::new(Vec::new());

unsafe extern "C" fn hear(text: *const c_char, len: usize) {
    // SAFETY: the shim passes `len` bytes.
    let text = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(text.cast(), len) });
    let mut recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
    for line in text.lines().filter(|line| !line.is_empty()) {
        LOG.get().inspect(|log| log(line));
        if recent.len() < 3 && !HARMLESS.iter().any(|words| line.contains(words)) {
            recent.push(line.into());
        }
    }
}

/// The first few lines that DPDK has printed since the last call. The first is usually the cause.
pub fn complaints() -> String {
    std::mem::take(&mut *RECENT.lock().unwrap_or_else(PoisonError::into_inner)).join("; ")
}

/// `memory` is how many bytes DPDK will need.
pub fn arguments(device: &Device, memory: u64, extra: &[String]) -> Vec<String> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu.to_string()).collect();
    let is_given = |names: &[&str]| extra.iter().any(|word| names.iter().any(|name| word.starts_with(name)));
    let mut words = String::from("weft --no-telemetry --log-level=warning");
    if !is_given(&["-l", "-c", "--lcores"]) {
        // One lcore, so no workers. It keeps the caller's CPUs, and so does the interrupt thread.
        words += &format!(" --lcores=0@({})", cpus.join(","));
    }
    if is_given(&["--in-memory", "--huge-dir", "--socket-mem", "--no-huge"]) {
        words += " --no-shconf";
    } else if device.is_pci() && pci::free_huge_memory() >= memory {
        words += " --in-memory";
    } else {
        words += &format!(" --no-huge --no-shconf --iova-mode=va -m {}", memory.div_ceil(1 << 20));
    }
    let mut words: Vec<_> = words.split(' ').map(String::from).collect();
    words.extend(if device.is_pci() { vec!["-a".into(), device.to_string()] } else { vec!["--no-pci".into()] });
    words.extend_from_slice(extra);
    words
}

/// Works once in a process. It changes its thread's affinity, so that must be a private one.
pub fn start(arguments: &[String], is_virtual: bool, log: fn(&str)) -> Result<(), i32> {
    extern "C" fn in_child() {
        // SAFETY: it only closes descriptors, in a process with one thread.
        unsafe { dpdk_sys::weft_close_descriptors() }
    }
    LOG.get_or_init(|| log)(&arguments.join(" "));
    // The EAL keeps and reorders them.
    let argv = arguments.iter().map(|word| CString::new(word.as_str()).unwrap_or_default().into_raw());
    let argv = argv.chain([std::ptr::null_mut()]).collect::<Vec<_>>().leak();
    // SAFETY: the strings and the functions live for ever.
    unsafe {
        dpdk_sys::weft_set_output(Some(hear));
        libc::pthread_atfork(None, None, Some(in_child));
        // Only a NIC's driver needs the clock's exact rate.
        dpdk_sys::weft_set_hurry(is_virtual);
        let status = dpdk_sys::rte_eal_init(arguments.len() as i32, argv.as_mut_ptr());
        dpdk_sys::weft_set_hurry(false);
        if status < 0 { Err(dpdk_sys::weft_errno()) } else { Ok(()) }
    }
}
