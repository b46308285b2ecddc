#![no_main]

use spool::fuzzing::REQUEST;

libfuzzer_sys::fuzz_target!(init: REQUEST.write_seeds(), |input: &[u8]| (REQUEST.run)(input));
