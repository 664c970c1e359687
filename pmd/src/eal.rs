//! Starts and stops DPDK's environment layer (EAL) inside the program's process, and collects what it prints.

use std::ffi::{CStr, CString, c_char};
use std::sync::{Mutex, OnceLock};

use rustix::thread::{CpuSet, sched_getaffinity};
use weft_link::OpenError;
use weft_link::dpdk::pci::Function;
use weft_link::dpdk::{Device, Level, Log, Memory, huge_pages};
use weft_os::{explain_limit, lock};

/// Words of complaints that never explain a failure. The first three are about what DPDK's secondary processes would use,
/// and weft has none. The last comes for each size of huge page that is not reserved, and so on nearly every host.
const HARMLESS: [&str; 4] = ["mp action callback", "Error creating '", "runtime directory", "kB hugepages reported"];

static LOG: OnceLock<Log> = OnceLock::new();
/// The first lines that DPDK has printed since [`recent_output`] last took them.
static RECENT: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Sends the library's lines, and DPDK's, to `log`.
pub fn set_log(log: Log) {
    let _ = LOG.set(log);
    // SAFETY: no thread of DPDK's runs yet.
    unsafe { dpdk_sys::weft_set_output(Some(on_output)) };
}

/// Writes a line in the caller's log.
pub fn log(level: Level, line: &str) {
    if let Some(log) = LOG.get() {
        log(level, line);
    }
}

unsafe extern "C" fn on_output(text: *const c_char, len: usize) {
    // SAFETY: the shim passes `len` bytes.
    let text = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(text.cast(), len) });
    let mut recent = lock(&RECENT);
    for line in text.lines().filter(|line| !line.is_empty()) {
        log(Level::Debug, line);
        if recent.len() < 3 && !HARMLESS.iter().any(|words| line.contains(words)) {
            recent.push(line.into());
        }
    }
}

/// The first few lines that DPDK has printed since the last call. The first is usually the cause.
pub fn recent_output() -> String {
    let mut recent = lock(&RECENT);
    std::mem::take(&mut *recent).join("; ")
}

/// What DPDK said as it panicked, if it has. It is of no more use then.
pub fn panic() -> Option<String> {
    // SAFETY: it returns null, or a string that no longer changes.
    let text = unsafe { dpdk_sys::weft_panic().as_ref().map(|text| CStr::from_ptr(text)) }?;
    Some(text.to_string_lossy().trim_end().into())
}

/// Checks that DPDK's libraries are weft's alone. Only a build with shared ones can fail.
pub fn check_linking() -> Result<(), OpenError> {
    // SAFETY: it returns null, or a constant string.
    let Some(trouble) = (unsafe { dpdk_sys::weft_linking_trouble().as_ref().map(|text| CStr::from_ptr(text)) }) else {
        return Ok(());
    };
    let cure = "build weft with DPDK's static libraries, or use `weft switch`";
    Err(OpenError { errno: libc::EBUSY, message: format!("{}; {cure}", trouble.to_string_lossy()) })
}

/// The first errno by which the system refused DPDK a resource, and the limit behind it.
pub fn shortage() -> Option<(i32, String)> {
    // SAFETY: it only reads.
    let errno = unsafe { dpdk_sys::weft_shortage() };
    Some((errno, explain_limit(errno)?))
}

/// The EAL's command line. `memory` is what DPDK will need, and `extra` is the user's.
pub fn arguments(device: &Device, memory: Memory, extra: &[String]) -> Result<Vec<String>, OpenError> {
    let is_given = |names: &[&str]| extra.iter().any(|word| names.iter().any(|name| word.starts_with(name)));
    let mut words = String::from("weft --no-telemetry --log-level=warning");

    if !is_given(&["-l", "-c", "--lcores"]) {
        // One lcore, so no workers. It keeps the caller's CPUs, and so does the interrupt thread.
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu.to_string()).collect();
        words += &format!(" --lcores=0@({})", cpus.join(","));
    }

    if is_given(&["--in-memory", "--huge-dir", "--socket-mem", "--no-huge"]) {
        if device.is_pci() && !is_given(&["--no-huge"]) {
            huge_pages::check(memory.at_least)?;
        }
        words += " --no-shconf";
    } else if takes_huge_pages(device, memory.about)? {
        words += " --in-memory";
        // Otherwise each page takes a descriptor.
        if !is_given(&["--legacy-mem", "--huge-unlink"]) {
            words += " --single-file-segments";
        }
    } else {
        words += &format!(" --no-huge --no-shconf --iova-mode=va -m {}", memory.about.div_ceil(1 << 20));
    }

    let mut words: Vec<_> = words.split(' ').map(String::from).collect();
    if device.is_pci() {
        words.extend(["-a".into(), device.to_string()]);
    } else {
        words.push("--no-pci".into());
    }
    words.extend_from_slice(extra);
    Ok(words)
}

/// A NIC gets huge pages if they can be had. Without an IOMMU it must, since only they stay at one physical address.
fn takes_huge_pages(device: &Device, memory: u64) -> Result<bool, OpenError> {
    let Ok(nic) = Function::find(&device.name) else { return Ok(false) };
    let Err(error) = huge_pages::check(memory) else { return Ok(true) };

    if !nic.is_behind_vfio() {
        let message = format!("{} is behind no IOMMU, and so needs huge pages: {error}", nic.address);
        return Err(OpenError { message, ..error });
    }
    // Somebody has reserved some, and expects them to be used.
    if huge_pages::free_bytes() > 0 {
        log(Level::Warning, &format!("doing without huge pages: {error}"));
    }
    Ok(false)
}

/// Starts the EAL, or returns an errno. It works once for each load of the library.
///
/// It changes the calling thread's affinity, so that must not be one of the program's threads.
pub fn start(arguments: &[String], is_virtual: bool) -> Result<(), i32> {
    log(Level::Debug, &arguments.join(" "));
    let words: Vec<_> = arguments.iter().map(|word| CString::new(word.as_str()).unwrap_or_default()).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();

    // Only a NIC's driver needs the clock's exact rate.
    let short_sleeps = is_virtual;
    // SAFETY: there are that many strings, which it copies.
    let status = unsafe { dpdk_sys::weft_eal_start(pointers.len() as i32, pointers.as_ptr(), short_sleeps) };
    if status < 0 { Err(-status) } else { Ok(()) }
}

/// Closes the ports and gives back all that DPDK has taken, however far it got. Returns whether that was done.
///
/// With `threads_first` DPDK's threads end before the ports close. With `keep_memory` its mappings leak, so that
/// pointers to mbufs stay valid.
///
/// # Safety
///
/// Nothing may use DPDK from now on.
pub unsafe fn stop(threads_first: bool, keep_memory: bool) -> bool {
    // SAFETY: promised by the caller.
    let status = unsafe { dpdk_sys::weft_eal_stop(threads_first, keep_memory) };
    if status == -libc::ETIMEDOUT {
        log(Level::Error, "a thread of DPDK's does not end, so the port stays taken; restart the program to free it");
    }

    drop(recent_output());
    status == 0
}

/// Whether DPDK was linked with the driver that a device of this name needs.
pub fn has_driver(name: &str) -> bool {
    env!("WEFT_DPDK_DRIVERS").split(',').any(|driver| name.starts_with(driver))
}

/// The linked driver that serves the PCI device with these ids.
pub fn pci_driver((vendor, device): (u16, u16)) -> Option<&'static str> {
    let ending = format!("={vendor:04x}:{device:04x}");
    env!("WEFT_DPDK_PCI_IDS").split(',').find_map(|entry| entry.strip_suffix(&ending))
}

/// DPDK's version, such as `DPDK 22.11.1`.
pub fn version() -> String {
    // SAFETY: it returns a constant string.
    unsafe { CStr::from_ptr(dpdk_sys::rte_version()) }.to_string_lossy().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_of_huge_page_that_is_not_reserved_is_not_given_as_the_cause_of_a_failure() {
        let cause = "EAL: Requested device 0000:03:00.4 cannot be used";
        let output = format!("EAL: No free 1048576 kB hugepages reported on node 0\n{cause}\n");
        // SAFETY: the text has that length.
        unsafe { on_output(output.as_ptr().cast(), output.len()) };
        assert_eq!(recent_output(), cause);
    }
}
