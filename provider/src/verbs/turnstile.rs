//! A lock that is taken in one C call and given up in another.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::lock;

#[derive(Default)]
struct Inner<T> {
    is_taken: bool,
    waiting: u32,
    value: T,
}

#[derive(Default)]
pub struct Turnstile<T> {
    inner: Mutex<Inner<T>>,
    freed: Condvar,
}

impl<T> Turnstile<T> {
    pub fn enter(&self) {
        let mut inner = lock(&self.inner);
        inner.waiting += 1;
        inner = self.freed.wait_while(inner, |inner| inner.is_taken).unwrap_or_else(PoisonError::into_inner);
        (inner.is_taken, inner.waiting) = (true, inner.waiting - 1);
    }

    pub fn with<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        access(&mut lock(&self.inner).value)
    }

    pub fn leave(&self) {
        let mut inner = lock(&self.inner);
        inner.is_taken = false;
        // A notification is a system call even if nobody waits.
        if inner.waiting > 0 {
            self.freed.notify_one();
        }
    }
}
