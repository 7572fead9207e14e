//! A library that the benchmarks preload into a broker, so that each of its syncs takes `SYNC_DELAY_MS` longer.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

/// `RTLD_NEXT`, which finds the C library's own function.
const NEXT: isize = -1;

unsafe extern "C" {
    fn dlsym(handle: isize, name: *const c_char) -> extern "C" fn(c_int) -> c_int;
}

fn delayed(name: &CStr, file: c_int) -> c_int {
    let millis = std::env::var("SYNC_DELAY_MS").ok().and_then(|millis| millis.parse().ok());
    std::thread::sleep(Duration::from_millis(millis.unwrap_or(0)));
    // SAFETY: the C library has both functions, with this signature.
    unsafe { dlsym(NEXT, name.as_ptr())(file) }
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    delayed(c"fsync", file)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    delayed(c"fdatasync", file)
}
