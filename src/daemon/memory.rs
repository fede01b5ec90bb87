//! Keeping an idle daemon small. glibc keeps what a run has freed, in an arena for each thread,
//! and the next run may be hours away.

/// Call before there are other threads.
pub fn share_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number in the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}

pub(super) fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks each arena as `free` does.
    unsafe {
        libc::malloc_trim(0);
    }
}
