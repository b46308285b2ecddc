//! The tests' allocator: the broker's own, with a count for each OS thread by which a leak shows.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;

use mimalloc::MiMalloc;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    static BYTES_HELD: Cell<isize> = const { Cell::new(0) };
}

/// What this OS thread has allocated, less what it has freed.
pub fn bytes_held() -> isize {
    BYTES_HELD.get()
}

fn count(change: isize) {
    BYTES_HELD.set(BYTES_HELD.get().wrapping_add(change));
}

struct Counting;

// SAFETY: each call goes on to mimalloc as it came, and the count allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { MiMalloc.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as above.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, address: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: as above.
        unsafe { MiMalloc.realloc(address, layout, size) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { MiMalloc.dealloc(address, layout) }
    }
}
