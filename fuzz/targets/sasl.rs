#![no_main]

use spool::fuzzing::SASL;

libfuzzer_sys::fuzz_target!(init: SASL.write_seeds(), |input: &[u8]| (SASL.run)(input));
