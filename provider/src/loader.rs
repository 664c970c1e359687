//! The dynamic loader: finding the system's libibverbs, and standing in for it when a program calls `dlopen`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{MaybeUninit, transmute, transmute_copy};
use std::sync::atomic::{AtomicPtr, Ordering};

type Open = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;

/// Looks something up once, with no lock that a fork could leave held.
fn remember(cell: &AtomicPtr<c_void>, find: impl FnOnce() -> *mut c_void) -> *mut c_void {
    if cell.load(Ordering::Acquire).is_null() {
        cell.store(find(), Ordering::Release);
    }
    cell.load(Ordering::Acquire)
}

extern "C" fn next_dlopen() -> Open {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: the C library, which comes after this one, defines it with this type.
    unsafe { transmute(remember(&NEXT, || libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr()))) }
}

/// A function of the system's libibverbs.
///
/// # Safety
///
/// `name` must end in a NUL, and `F` must be a pointer to a function of its type.
pub unsafe fn system<F>(name: &str) -> Option<F> {
    static LIBRARY: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: the caller's promises. The library is loaded, because this one needs it.
    unsafe {
        let library = remember(&LIBRARY, || next_dlopen()(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY));
        transmute_copy(&libc::dlsym(library, name.as_ptr().cast()))
    }
}

/// The path by which this library was loaded.
pub fn own_path() -> &'static CStr {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds, and the library is never unloaded.
    unsafe {
        match libc::dladdr(own_path as *const c_void, info.as_mut_ptr()) {
            0 => c"libweft.so",
            _ => CStr::from_ptr(info.assume_init().dli_fname),
        }
    }
}

/// Jumps to the real `dlopen`, which must see the program's return address: it searches the caller's `RUNPATH`.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    unsafe extern "C" fn substitute(path: *const c_char) -> *const c_char {
        // SAFETY: `dlopen` takes a string or null.
        let text = if path.is_null() { c"" } else { unsafe { CStr::from_ptr(path) } };
        let name = text.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        if name.starts_with(b"libibverbs.so") || name.starts_with(b"librdmacm.so") { own_path().as_ptr() } else { path }
    }

    std::arch::naked_asm!(
        "push rsi",
        "call {substitute}",
        "push rax",
        "push rax",
        "call {next_dlopen}",
        "pop rdi",
        "pop rdi",
        "pop rsi",
        "jmp rax",
        substitute = sym substitute,
        next_dlopen = sym next_dlopen,
    )
}
