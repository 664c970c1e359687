//! The objects that programs hold: a C structure, with our own state behind it.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use weft_engine::Device;

use crate::boundary::{Argument, present};
use crate::process::Process;
use crate::{Error, Result};

pub trait Object {
    /// What programs see.
    type Public;
}

/// Programs name the object by a pointer to `C`.
///
/// # Safety
///
/// The object's `Public` must begin with a `C`.
pub unsafe trait Is<C>: Object {}

/// `object!(State: Public, as Prefix...)`.
macro_rules! object {
    ($state:ty: $public:ty $(, as $prefix:ty)*) => {
        impl $crate::handle::Object for $state {
            type Public = $public;
        }
        // SAFETY: it is the type itself.
        unsafe impl $crate::handle::Is<$public> for $state {}
        // SAFETY: each use of the macro names only the types that its structure begins with.
        $(unsafe impl $crate::handle::Is<$prefix> for $state {})*
    };
}

pub(crate) use object;

#[repr(C)]
pub struct Handle<T: Object> {
    public: UnsafeCell<T::Public>,
    process: &'static Process,
    /// How many other objects depend on it.
    users: AtomicUsize,
    state: T,
}

impl<T: Object> Handle<T> {
    pub fn new(process: &'static Process, public: T::Public, state: T) -> Self {
        Self { public: UnsafeCell::new(public), process, users: AtomicUsize::new(0), state }
    }
}

/// A live object. As in C, the program must not use one that it has destroyed.
pub struct Ref<T: Object>(NonNull<Handle<T>>);

// SAFETY: the state is `Sync`, and the public part is shared on the terms that libibverbs sets.
unsafe impl<T: Object + Sync> Send for Ref<T> {}
// SAFETY: as above.
unsafe impl<T: Object + Sync> Sync for Ref<T> {}

impl<T: Object> Copy for Ref<T> {}

impl<T: Object> Clone for Ref<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Object> PartialEq for Ref<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T: Object> Ref<T> {
    pub fn new(process: &'static Process, public: T::Public, state: T) -> Self {
        Self(NonNull::from(Box::leak(Box::new(Handle::new(process, public, state)))))
    }

    #[inline]
    fn handle(&self) -> &Handle<T> {
        // SAFETY: the object is live.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn process(self) -> &'static Process {
        self.handle().process
    }

    #[inline]
    pub fn device(self) -> &'static std::sync::Arc<Device> {
        &self.process().device
    }

    #[inline]
    pub fn as_ptr<C>(self) -> *mut C
    where
        T: Is<C>,
    {
        self.0.as_ptr().cast()
    }

    /// Reads or writes members of the C structure.
    #[inline]
    pub fn public<R>(self, access: impl FnOnce(&mut T::Public) -> R) -> R {
        // SAFETY: a program leaves a member alone during the call that sets it.
        access(unsafe { &mut *self.handle().public.get() })
    }

    /// Keeps the object from being destroyed.
    pub fn hold(self) -> Held<T> {
        self.handle().users.fetch_add(1, Ordering::Relaxed);
        Held(self)
    }

    pub fn check_unused(self) -> Result<()> {
        if self.handle().users.load(Ordering::Acquire) == 0 { Ok(()) } else { Err(Error(libc::EBUSY)) }
    }

    /// Ends an object that [`Self::new`] made, unless it is held.
    pub fn destroy(self) -> Result<()> {
        self.check_unused()?;
        // SAFETY: it came from a `Box`, and the program has given it up.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        Ok(())
    }
}

impl<T: Object> Deref for Ref<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.handle().state
    }
}

impl<T: Is<C>, C> From<Ref<T>> for *mut C {
    fn from(object: Ref<T>) -> Self {
        object.as_ptr()
    }
}

impl<T: Is<C>, C> Argument<*mut C> for Option<Ref<T>> {
    #[inline]
    unsafe fn from_c(raw: *mut C) -> Result<Self> {
        match NonNull::new(raw.cast()).map(Ref::<T>) {
            Some(object) if object.process().is_inherited() => Err(Process::refuse_inherited()),
            object => Ok(object),
        }
    }
}

impl<T: Is<C>, C> Argument<*mut C> for Ref<T> {
    #[inline]
    unsafe fn from_c(raw: *mut C) -> Result<Self> {
        // SAFETY: the caller's promise.
        present(unsafe { Option::from_c(raw) }?)
    }
}

/// An object that another depends on.
pub struct Held<T: Object>(Ref<T>);

impl<T: Object> Deref for Held<T> {
    type Target = Ref<T>;

    #[inline]
    fn deref(&self) -> &Ref<T> {
        &self.0
    }
}

impl<T: Object> Drop for Held<T> {
    fn drop(&mut self) {
        self.0.handle().users.fetch_sub(1, Ordering::Release);
    }
}
