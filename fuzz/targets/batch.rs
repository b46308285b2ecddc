#![no_main]

use spool::fuzzing::BATCH;

libfuzzer_sys::fuzz_target!(init: BATCH.sow(), |input: &[u8]| (BATCH.run)(input));
