#![no_main]

use spool::fuzzing::PEER;

libfuzzer_sys::fuzz_target!(init: PEER.write_seeds(), |input: &[u8]| (PEER.run)(input));
