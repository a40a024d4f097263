//! One buffer written by several threads, each in its own parts.

use std::marker::PhantomData;
use std::slice;

use bytemuck::Pod;

pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing this only hands out parts that do not overlap, which is like sending each.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), length: items.len(), borrow: PhantomData }
    }

    #[inline(always)]
    pub fn as_bytes(&self) -> Disjoint<'a, u8>
    where
        T: Pod,
    {
        Disjoint {
            start: self.start.cast(),
            length: self.length * size_of::<T>(),
            borrow: PhantomData,
        }
    }

    /// For prefetching.
    #[inline(always)]
    pub fn address(&self, offset: usize) -> usize {
        self.start.wrapping_add(offset).addr()
    }

    /// Panics if the part is out of bounds.
    ///
    /// # Safety
    ///
    /// No other part that overlaps this one may be in use while it is.
    #[inline(always)]
    pub unsafe fn part(&self, offset: usize, length: usize) -> &'a mut [T] {
        assert!(offset <= self.length && length <= self.length - offset);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.start.add(offset), length) }
    }
}
