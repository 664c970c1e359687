//! The second way in: loaded as `libweft-rdmav34.so`, the library registers with the system's libibverbs as a provider.

use std::ffi::CStr;
use std::mem::offset_of;
use std::sync::atomic::{AtomicPtr, Ordering};

use weft_verbs_abi::driver::*;
use weft_verbs_abi::*;

use crate::boundary::{Argument, Convention, Entry, OrErrno, OrNull, OrZero, guard};
use crate::handle::Ref;
use crate::loader::{own_path, system};
use crate::verbs::{self, Context, context, cq, extended_cq, query};
use crate::{Error, UNSUPPORTED};

/// The device as libibverbs knows it.
pub static DEVICE: AtomicPtr<ibv_device> = AtomicPtr::new(std::ptr::null_mut());

static DRIVER: verbs_device_ops = verbs_device_ops {
    name: c"weft".as_ptr(),
    match_min_abi_version: 0,
    match_max_abi_version: u32::MAX,
    _unused: [0; 2],
    match_device,
    alloc_context,
    import_context: 0,
    alloc_device,
    uninit_device,
};

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = register;

extern "C" fn register() {
    if own_path().to_bytes().ends_with(b"-rdmav34.so") {
        // SAFETY: that is its type. A release with another private interface has no such function.
        let register = unsafe { system::<extern "C" fn(&'static verbs_device_ops)>("verbs_register_driver_34\0") };
        register.inspect(|register| register(&DRIVER));
    }
}

extern "C" fn match_device(found: &verbs_sysfs_dev) -> bool {
    // SAFETY: libibverbs ends the name with a NUL.
    verbs::NAME == unsafe { CStr::from_ptr(found.ibdev_name.as_ptr()) }
}

extern "C" fn alloc_device(_: &verbs_sysfs_dev) -> *mut verbs_device {
    let device = Box::into_raw(Box::new(verbs::new_device()));
    DEVICE.store(device.cast(), Ordering::Release);
    device
}

extern "C" fn uninit_device(device: *mut verbs_device) {
    // SAFETY: it came from `alloc_device`, and libibverbs has finished with it.
    drop(unsafe { Box::from_raw(device) });
}

extern "C" fn alloc_context(device: *mut ibv_device, command_fd: c_int, _: *mut c_void) -> *mut verbs_context {
    type Allocate = unsafe extern "C" fn(*mut ibv_device, c_int, usize, usize, u32) -> *mut verbs_context;
    type SetOperations = unsafe extern "C" fn(*mut verbs_context, &verbs_context_ops);
    // SAFETY: those are the types of libibverbs' functions, and the first gives that many zeroed bytes.
    OrNull::run(|| unsafe {
        let allocate = system::<Allocate>("_verbs_init_and_alloc_context\0").ok_or(UNSUPPORTED)?;
        let set_operations = system::<SetOperations>("verbs_set_ops\0").ok_or(UNSUPPORTED)?;
        let (process, state) = Context::prepare()?;
        let memory = allocate(device, command_fd, context::SIZE, 0, 0);
        if memory.is_null() {
            return Err(Error(libc::ENOMEM));
        }
        set_operations(memory, &operations());
        Context::install(memory, process, state).map(|_| memory)
    })
}

unsafe extern "C" fn free_context(raw: *mut ibv_context) {
    // SAFETY: libibverbs passes a context of ours. It would close the descriptor, which is the event queue's.
    let _ = guard(|| unsafe {
        let context = Ref::<Context>::from_c(raw)?;
        context.public(|public| public.async_fd = -1);
        let release = system::<unsafe extern "C" fn(*mut ibv_context)>("verbs_uninit_context\0").ok_or(UNSUPPORTED)?;
        release(raw.byte_sub(offset_of!(verbs_context, context)));
        context::close(context)
    });
}

/// What libibverbs calls from its exported functions. [`Context::install`] adds what its inline ones call.
fn operations() -> verbs_context_ops {
    macro_rules! entry {
        ($function:expr, $style:ident, ($($raw:ty),*) -> $answer:ty) => {{
            let entry: Option<unsafe extern "C" fn($($raw),*) -> $answer> = $function.entry($style);
            entry.map_or(std::ptr::null(), |entry| entry as *const ())
        }};
    }
    // libibverbs fills in the program's own pointer afterwards.
    let create_cq = |context, size, channel, vector| cq::create(context, size, std::ptr::null_mut(), channel, vector);
    let event_was_read = |context: Ref<Context>, _: *mut ibv_async_event| Ok(_ = context.next_event());
    type C = *mut ibv_context;
    let mut table = [std::ptr::null(); _];
    for (operation, function) in [
        (Op::AllocPd, verbs::ibv_alloc_pd as *const ()),
        (Op::AsyncEvent, entry!(event_was_read, OrZero, (C, *mut ibv_async_event) -> ())),
        (Op::CreateCq, entry!(create_cq, OrNull, (C, c_int, *mut ibv_comp_channel, c_int) -> *mut ibv_cq)),
        (Op::CreateCqEx, entry!(extended_cq::create, OrNull, (C, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex)),
        (Op::CreateQp, verbs::ibv_create_qp as _),
        (Op::CreateSrq, verbs::ibv_create_srq as _),
        (Op::DeallocPd, verbs::ibv_dealloc_pd as _),
        (Op::DeregMr, verbs::ibv_dereg_mr as _),
        (Op::DestroyCq, verbs::ibv_destroy_cq as _),
        (Op::DestroyQp, verbs::ibv_destroy_qp as _),
        (Op::DestroySrq, verbs::ibv_destroy_srq as _),
        (Op::FreeContext, free_context as _),
        (Op::ModifyQp, verbs::ibv_modify_qp as _),
        (Op::ModifySrq, verbs::ibv_modify_srq as _),
        (
            Op::QueryDeviceEx,
            entry!(query::device_ex, OrErrno, (C, *const u32, *mut ibv_device_attr_ex, usize) -> c_int),
        ),
        (Op::QueryPort, verbs::ibv_query_port as _),
        (Op::QueryQp, verbs::ibv_query_qp as _),
        (Op::QueryQpDataInOrder, verbs::ibv_query_qp_data_in_order as _),
        (Op::QuerySrq, verbs::ibv_query_srq as _),
        (Op::RegMr, verbs::ibv_reg_mr_iova2 as _),
        (Op::ReregMr, verbs::ibv_rereg_mr as _),
        (Op::ResizeCq, verbs::ibv_resize_cq as _),
    ] {
        table[operation as usize] = function;
    }
    table
}
