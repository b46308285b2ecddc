//! Requests from before tagged fields, written out by hand.

use std::error::Error;
use std::io::Read;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat()
}

pub fn frame(key: i16, version: i16, body: &[&[u8]]) -> Vec<u8> {
    let request =
        [&key.to_be_bytes()[..], &version.to_be_bytes(), &[0; 4], &string("spool"), &body.concat()].concat();
    [&(request.len() as i32).to_be_bytes(), &request[..]].concat()
}

/// Reads one reply, less its size.
pub fn receive<'a>(socket: &mut impl Read, reply: &'a mut Vec<u8>) -> Result<&'a [u8]> {
    let mut size = [0; 4];
    socket.read_exact(&mut size)?;
    reply.resize(u32::from_be_bytes(size).min(1 << 20) as usize, 0);
    socket.read_exact(reply)?;
    Ok(reply)
}
