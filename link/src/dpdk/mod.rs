//! DPDK ports. They are driven by `libweft-pmd.so`, which is loaded only when one is opened, so that no other program
//! gets DPDK's constructors.

mod device;
pub mod pci;

use std::any::TypeId;
use std::ffi::{CStr, CString, OsStr};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::{self, MaybeUninit};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

pub use device::{Device, KernelInterface};

use crate::OpenError;
use crate::steering::Port;

pub const LIBRARY: &str = "libweft-pmd.so";

#[derive(Clone, Debug)]
pub struct Options {
    /// A PCI address or a virtual device, with any arguments.
    pub device: String,
    pub mtu: u16,
    /// The most queues to use.
    pub queues: usize,
    pub offloads: Offloads,
    /// More arguments for the EAL.
    pub eal: Vec<String>,
}

/// Which of a port's checksum and segmentation offloads to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offloads {
    Off,
    /// Those that its driver's source gives no cause to doubt.
    #[default]
    Safe,
    All,
}

/// Hears DPDK's log lines.
pub type Log = fn(&str);

/// What the library offers. It is Rust on both sides, so both must come from one build.
pub struct Driver {
    pub open: fn(&Options, Log) -> Result<Port, OpenError>,
    /// Whether this build has a driver of the name, such as `net_cxgbe`.
    pub has_driver: fn(&str) -> bool,
    pub version: fn() -> String,
    /// About how many bytes DPDK will map for a port.
    pub memory: fn(&Options) -> u64,
}

/// Differs between builds that may lay the shared types out differently.
pub fn fingerprint() -> u64 {
    let mut hasher = DefaultHasher::new();
    TypeId::of::<Driver>().hash(&mut hasher);
    hasher.finish()
}

pub fn open(options: &Options) -> Result<Port, OpenError> {
    Device::parse(&options.device).check(options.mtu)?;
    (load()?.open)(options, |line| tracing::debug!("DPDK: {line}"))
}

pub fn load() -> Result<&'static Driver, OpenError> {
    let refuse = |cause: String| OpenError { errno: libc::ELIBACC, message: format!("{cause}; install weft again") };
    let path = find_library(LIBRARY).map_err(|error| refuse(error.message))?;
    let name = CString::new(path.clone().into_os_string().into_vec()).unwrap_or_default();
    // SAFETY: the strings end in a NUL, and the symbol has this signature in every release.
    let entry = unsafe {
        let library = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE);
        let entry = if library.is_null() { library } else { libc::dlsym(library, c"weft_pmd_driver".as_ptr()) };
        if entry.is_null() {
            return Err(refuse(CStr::from_ptr(libc::dlerror()).to_string_lossy().into()));
        }
        mem::transmute::<*mut libc::c_void, extern "C" fn(u64) -> Option<&'static Driver>>(entry)
    };
    entry(fingerprint()).ok_or_else(|| refuse(format!("{} is from another build", path.display())))
}

/// Finds one of weft's files: beside the running code, or under its prefix in `lib/weft`, `lib64/weft` or
/// `lib/TRIPLET/weft`.
pub fn find_library(name: &str) -> Result<PathBuf, OpenError> {
    let own = own_file().unwrap_or_default();
    let beside = own.parent().unwrap_or(&own);
    let prefix = beside.parent().unwrap_or(beside);
    let triplets = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten().map(|entry| entry.path());
    let installed = [prefix.join("lib"), prefix.join("lib64")].into_iter().chain(triplets).map(|lib| lib.join("weft"));
    let mut places = [beside.to_owned()].into_iter().chain(installed).map(|place| place.join(name));
    places.find(|path| path.is_file()).ok_or_else(|| OpenError {
        errno: libc::ENOENT,
        message: format!("{name} is in neither {} nor {}", beside.display(), prefix.join("lib/weft").display()),
    })
}

/// The library or program that this code is in.
fn own_file() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds.
    let name = unsafe {
        (libc::dladdr(own_file as *const _, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))
    };
    // For a program, the loader knows only the name that it was started by.
    let library = name.map(|name| Path::new(OsStr::from_bytes(name.to_bytes())));
    library.filter(|path| path.extension() == Some("so".as_ref())).map_or(env::current_exe(), fs::canonicalize).ok()
}
