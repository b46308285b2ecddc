//! TCP sockets, and the calls on them that the standard library lacks.

use std::io;
pub use std::net::*;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};
pub use rustix::net::{SendFlags, send};

#[inline]
pub fn recv(socket: impl AsFd, into: &mut [u8]) -> io::Result<usize> {
    Ok(net::recv(socket, into, RecvFlags::empty())?.0)
}

/// Appends to `into`, within its capacity.
#[inline]
pub fn recv_spare(socket: impl AsFd, into: &mut Vec<u8>) -> io::Result<usize> {
    Ok(net::recv(socket, rustix::buffer::spare_capacity(into), RecvFlags::empty())?.0)
}

/// The window scale depends on the receive buffer, so its size is needed before the handshake.
fn open(address: SocketAddr, receive_buffer: Option<usize>) -> io::Result<OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket =
        net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    set_receive_buffer(&socket, receive_buffer).map(|()| socket)
}

pub fn set_receive_buffer(socket: impl AsFd, bytes: Option<usize>) -> io::Result<()> {
    Ok(bytes.map_or(Ok(()), |bytes| sockopt::set_socket_recv_buffer_size(socket, bytes))?)
}

/// A non-blocking socket that refuses connections until [`listen`]. Accepted sockets inherit its options.
pub fn bind(
    address: SocketAddr,
    send_buffer: Option<usize>,
    receive_buffer: Option<usize>,
) -> io::Result<TcpListener> {
    let socket = open(address, receive_buffer)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    send_buffer.map_or(Ok(()), |bytes| sockopt::set_socket_send_buffer_size(&socket, bytes))?;
    net::bind(&socket, &address)?;
    Ok(socket.into())
}

pub fn listen(socket: &TcpListener, backlog: i32) -> io::Result<()> {
    Ok(net::listen(socket, backlog)?)
}

/// Also wakes a poller that watches the listener. From then on `accept` fails with `InvalidInput`.
pub fn stop_listening(socket: &TcpListener) {
    let _ = net::shutdown(socket, net::Shutdown::Both);
}

/// A non-blocking socket that becomes writable once it is connected.
pub fn begin_to_connect(address: SocketAddr, receive_buffer: Option<usize>) -> io::Result<TcpStream> {
    let socket = open(address, receive_buffer)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

/// Has the connection fail once the peer's kernel has been silent for `limit`. An idle one is probed.
pub fn set_silence_limit(socket: &TcpStream, limit: Duration) -> io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, limit)?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(1))?;
    Ok(sockopt::set_tcp_user_timeout(socket, limit.as_millis() as u32)?)
}

/// Lets any thread wake a poller, which waits for its edges and never reads it.
pub struct EventFd(OwnedFd);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn notify(&self) {
        // Only a count near 2^64 makes this fail.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
