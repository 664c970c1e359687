//! The list of devices: `weft0`, and then the system's own.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::Ordering;

use weft_verbs_abi::driver::verbs_device;
use weft_verbs_abi::*;

use crate::loader::system;
use crate::process::Process;
use crate::{Result, plugin};

pub const NAME: &CStr = c"weft0";

struct Constant(verbs_device);

// SAFETY: nothing writes to it, and its pointers are null.
unsafe impl Sync for Constant {}

static DEVICE: Constant = Constant(new_device());

pub const fn new_device() -> verbs_device {
    let device = ibv_device {
        _unused: [0; 2],
        node_type: IBV_NODE_RNIC,
        transport_type: IBV_TRANSPORT_IWARP,
        name: text(NAME.to_bytes()),
        dev_name: text(NAME.to_bytes()),
        dev_path: text(b"/sys/class/infiniband_verbs/weft0"),
        ibdev_path: text(b"/sys/class/infiniband/weft0"),
    };
    verbs_device { device, ops: ptr::null(), _unused1: [0; 3], sysfs: ptr::null(), _unused2: 0 }
}

pub const fn text<const N: usize>(bytes: &[u8]) -> [c_char; N] {
    let (mut text, mut index) = ([0; N], 0);
    while index < bytes.len() {
        text[index] = bytes[index] as c_char;
        index += 1;
    }
    text
}

pub fn ours() -> *mut ibv_device {
    (&raw const DEVICE.0.device).cast_mut()
}

/// The list ends in a null, behind which the system's list is kept until both are freed.
pub fn list(count: Option<&mut c_int>) -> Result<*mut *mut ibv_device> {
    Process::current()?;
    let (mut devices, mut others) = (vec![ours()], 0);
    // SAFETY: that is the function's type, and it returns null or a list of that length.
    let theirs = unsafe {
        let list = system::<unsafe extern "C" fn(&mut c_int) -> *mut *mut ibv_device>("ibv_get_device_list\0");
        let theirs = list.map_or(ptr::null_mut(), |list| list(&mut others));
        devices.extend(crate::boundary::array(theirs, others as usize).unwrap_or_default());
        theirs
    };
    if let Some(count) = count {
        *count = devices.len() as c_int;
    }
    devices.extend([ptr::null_mut(), theirs.cast()]);
    Ok(Box::into_raw(devices.into_boxed_slice()).cast())
}

pub fn free_list(list: *mut *mut ibv_device) -> Result<()> {
    crate::require(!list.is_null(), "a null list")?;
    // SAFETY: `list` made it. A program may have reordered the devices, but not moved the null.
    unsafe {
        let count = (0..).take_while(|&index| !list.add(index).read().is_null()).count();
        let list = Box::from_raw(ptr::slice_from_raw_parts_mut(list, count + 2));
        let free = system::<unsafe extern "C" fn(*mut ibv_device)>("ibv_free_device_list\0");
        free.filter(|_| !list[count + 1].is_null()).inspect(|free| free(list[count + 1]));
    }
    Ok(())
}

/// In network order.
pub fn guid(_: *mut ibv_device) -> Result<u64> {
    Ok(Process::current()?.device.settings().guid().to_be())
}

/// A pointer that tells whose device a call is for.
pub trait Subject: Copy {
    /// # Safety
    ///
    /// The pointer must be null or valid.
    unsafe fn is_foreign(self) -> bool;
}

impl Subject for *mut ibv_device {
    unsafe fn is_foreign(self) -> bool {
        !self.is_null() && self != ours() && self != plugin::DEVICE.load(Ordering::Acquire)
    }
}

/// Every object begins with a pointer to its context, and a context with one to its device.
pub trait Child {
    type Parent;
}

impl<C: Child> Subject for *mut C
where
    *mut C::Parent: Subject,
{
    unsafe fn is_foreign(self) -> bool {
        // SAFETY: the caller's promise.
        !self.is_null() && unsafe { self.cast::<*mut C::Parent>().read().is_foreign() }
    }
}

macro_rules! children {
    ($parent:ty: $($child:ty),+) => {$(
        impl Child for $child {
            type Parent = $parent;
        }
    )+};
}

children!(ibv_device: ibv_context);
children!(ibv_context: ibv_pd, ibv_mr, ibv_mw, ibv_comp_channel, ibv_cq, ibv_srq, ibv_qp);
