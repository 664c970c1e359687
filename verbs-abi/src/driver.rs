//! libibverbs' private interface to provider plug-ins, as it stands from rdma-core 36 to 56.
//!
//! No installed header describes it, so only the system tests of the plug-in check these layouts.

use crate::*;

/// The symbol version of everything here. Releases 34 and 35 use it too, with a shorter table of operations.
pub const VERSION: &std::ffi::CStr = c"IBVERBS_PRIVATE_34";

/// `verbs_qp.comp_mask`: the queue pair has the `ibv_wr_*` functions.
pub const VERBS_QP_EX: u32 = 1 << 1;

/// Other vendors' libraries read `ops` to tell whether a device is theirs, and libibverbs follows `sysfs` unchecked.
#[repr(C)]
pub struct verbs_device {
    pub device: ibv_device,
    pub ops: *const verbs_device_ops,
    pub _unused1: [u64; 3],
    pub sysfs: *const c_void,
    pub _unused2: u64,
}

#[repr(C)]
pub struct verbs_sysfs_dev {
    _unused1: [usize; 4],
    _unused2: u32,
    _unused3: [c_char; 64],
    _unused4: libc::dev_t,
    pub ibdev_name: [c_char; 64],
}

#[repr(C)]
pub struct verbs_device_ops {
    pub name: *const c_char,
    pub match_min_abi_version: u32,
    pub match_max_abi_version: u32,
    pub _unused: [usize; 2],
    pub match_device: extern "C" fn(&verbs_sysfs_dev) -> bool,
    pub alloc_context: extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut verbs_context,
    pub import_context: usize,
    pub alloc_device: extern "C" fn(&verbs_sysfs_dev) -> *mut verbs_device,
    pub uninit_device: extern "C" fn(*mut verbs_device),
}

// SAFETY: the table is constant, and `name` points to a constant string.
unsafe impl Sync for verbs_device_ops {}

/// Function pointers, indexed by [`Op`]. libibverbs answers a null one with `EOPNOTSUPP`.
pub type verbs_context_ops = [*const (); 76];

/// Positions in [`verbs_context_ops`] of the operations that libibverbs calls from its exported functions.
#[derive(Clone, Copy)]
pub enum Op {
    AllocPd = 5,
    AsyncEvent = 7,
    CreateCq = 15,
    CreateCqEx = 16,
    CreateQp = 19,
    CreateSrq = 22,
    DeallocPd = 26,
    DeregMr = 28,
    DestroyCq = 31,
    DestroyQp = 34,
    DestroySrq = 36,
    FreeContext = 39,
    ModifyQp = 47,
    ModifySrq = 49,
    QueryDeviceEx = 58,
    QueryPort = 60,
    QueryQp = 61,
    QueryQpDataInOrder = 62,
    QuerySrq = 64,
    RegMr = 68,
    ReregMr = 70,
    ResizeCq = 71,
}
