#![no_main]

use spool::fuzzing::SEGMENT;

libfuzzer_sys::fuzz_target!(init: SEGMENT.write_seeds(), |input: &[u8]| (SEGMENT.run)(input));
