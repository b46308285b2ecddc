#![no_main]

use spool::fuzzing::BATCH;

libfuzzer_sys::fuzz_target!(init: BATCH.write_seeds(), |input: &[u8]| (BATCH.run)(input));
