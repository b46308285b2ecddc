//! gzip: whole members, and nothing after them.

use std::io::{self, Read};

use flate2::bufread::GzDecoder;

/// Java's decoder calls itself once for each empty member, until its stack overflows. Clients write one member.
const MAX_MEMBERS: usize = 1024;

pub struct Members<'a> {
    decoder: GzDecoder<&'a [u8]>,
    begun: usize,
}

impl<'a> Members<'a> {
    pub fn new(data: &'a [u8]) -> Self {
        Self { decoder: GzDecoder::new(data), begun: 1 }
    }
}

impl Read for Members<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        loop {
            let (len, rest) = (self.decoder.read(buf)?, *self.decoder.get_ref());
            if len > 0 || buf.is_empty() || rest.is_empty() {
                return Ok(len);
            }
            if self.begun == MAX_MEMBERS {
                return Err(io::Error::other(format!(
                    "it has more than {MAX_MEMBERS} gzip members; write one"
                )));
            }
            self.begun += 1;
            self.decoder.reset(rest);
        }
    }
}
