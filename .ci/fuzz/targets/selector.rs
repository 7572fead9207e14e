#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| lockstep_protocol::fuzzing::selector(bytes));
