#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| zklock::fuzzing::connect_string(input));
