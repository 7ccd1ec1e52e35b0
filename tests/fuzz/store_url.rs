#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| zklock::fuzzing::store_url(input));
