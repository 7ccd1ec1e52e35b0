#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| zklock::fuzzing::first_replies(input));
