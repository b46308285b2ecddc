#![no_main]

use spool::fuzzing::REQUEST;

libfuzzer_sys::fuzz_target!(init: REQUEST.sow(), |input: &[u8]| (REQUEST.run)(input));
