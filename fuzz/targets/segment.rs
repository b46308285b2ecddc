#![no_main]

use spool::fuzzing::SEGMENT;

libfuzzer_sys::fuzz_target!(init: SEGMENT.sow(), |input: &[u8]| (SEGMENT.run)(input));
