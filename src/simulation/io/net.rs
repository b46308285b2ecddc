//! The standard library's sockets and the calls of `io::net`, over a real descriptor or a simulated one.

use std::io::{self, ErrorKind, Read, Write};
pub use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;

use super::clock::nanos;
use super::scheduler::deadline_in;
use super::tcp::{Fd, Mode};
use super::{Machine, is_simulated};
use crate::io::real::net as real;
pub use crate::io::real::net::SendFlags;

#[derive(Debug)]
enum Descriptor<Real> {
    Real(Real),
    Simulated(Fd),
}

use Descriptor::{Real, Simulated};

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        if let Simulated(fd) = self {
            fd.close();
        }
    }
}

impl<T: AsFd> AsFd for Descriptor<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Real(real) => real.as_fd(),
            Simulated(fd) => fd.borrowed(),
        }
    }
}

/// Repeats `call` for as long as the socket's mode lets it wait.
fn blocking<T>(
    fd: Fd,
    timeout: fn(Mode) -> Option<Duration>,
    mut call: impl FnMut() -> Result<T, Errno>,
) -> Result<T, Errno> {
    let mode = fd.with_mode(|mode| *mode);
    let deadline_ns = timeout(mode).map(deadline_in);
    loop {
        match call() {
            Err(Errno::AGAIN) if !mode.is_nonblocking && fd.wait(deadline_ns) => {}
            outcome => return outcome,
        }
    }
}

fn read(fd: Fd, into: &mut [u8], is_peek: bool) -> io::Result<usize> {
    let most = into.len();
    let call = || fd.recv(most, is_peek, |bytes| into[..bytes.len()].copy_from_slice(bytes));
    Ok(blocking(fd, |mode| mode.read_timeout, call)?)
}

pub fn recv(socket: impl AsFd, into: &mut [u8]) -> io::Result<usize> {
    match Fd::of(&socket) {
        None => real::recv(socket, into),
        Some(fd) => read(fd, into, false),
    }
}

pub fn recv_spare(socket: impl AsFd, into: &mut Vec<u8>) -> io::Result<usize> {
    let Some(fd) = Fd::of(&socket) else { return real::recv_spare(socket, into) };
    let most = into.capacity() - into.len();
    Ok(blocking(fd, |mode| mode.read_timeout, || fd.recv(most, false, |bytes| into.extend(bytes)))?)
}

pub fn send(socket: impl AsFd, bytes: &[u8], flags: SendFlags) -> Result<usize, Errno> {
    match Fd::of(&socket) {
        None => real::send(socket, bytes, flags),
        Some(fd) => blocking(fd, |mode| mode.write_timeout, || fd.send(bytes)),
    }
}

pub fn set_receive_buffer(socket: impl AsFd, bytes: Option<usize>) -> io::Result<()> {
    if Fd::of(&socket).is_some() { Ok(()) } else { real::set_receive_buffer(socket, bytes) }
}

pub fn bind(
    address: SocketAddr,
    send_buffer: Option<usize>,
    receive_buffer: Option<usize>,
) -> io::Result<TcpListener> {
    if !is_simulated() {
        return real::bind(address, send_buffer, receive_buffer).map(|socket| TcpListener(Real(socket)));
    }
    let fd = Fd::bind(address)?;
    fd.with_mode(|mode| mode.is_nonblocking = true);
    Ok(TcpListener(Simulated(fd)))
}

pub fn listen(socket: &TcpListener, backlog: i32) -> io::Result<()> {
    match &socket.0 {
        Real(socket) => real::listen(socket, backlog)?,
        Simulated(fd) => fd.listen(),
    }
    Ok(())
}

pub fn stop_listening(socket: &TcpListener) {
    match &socket.0 {
        Real(socket) => real::stop_listening(socket),
        Simulated(fd) => fd.stop_listening(),
    }
}

pub fn begin_to_connect(address: SocketAddr, receive_buffer: Option<usize>) -> io::Result<TcpStream> {
    if !is_simulated() {
        return real::begin_to_connect(address, receive_buffer).map(TcpStream::from);
    }
    let socket = TcpStream(Simulated(Fd::dial(address)?));
    socket.set_nonblocking(true).map(|()| socket)
}

pub fn set_silence_limit(socket: &TcpStream, limit: Duration) -> io::Result<()> {
    match &socket.0 {
        Real(socket) => real::set_silence_limit(socket, limit)?,
        Simulated(fd) => fd.set_silence_limit(nanos(limit)),
    }
    Ok(())
}

/// In a simulation the only names are those of its machines.
pub trait ToSocketAddrs {
    fn to_socket_addrs(&self) -> io::Result<std::vec::IntoIter<SocketAddr>>;
}

impl ToSocketAddrs for (&str, u16) {
    fn to_socket_addrs(&self) -> io::Result<std::vec::IntoIter<SocketAddr>> {
        if !is_simulated() {
            return real::ToSocketAddrs::to_socket_addrs(self);
        }
        let (host, port) = *self;
        let ip = match host {
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            _ => host.parse().ok().or_else(|| Machine::all().find(|it| it.name() == host).map(Machine::ip)),
        };
        let ip = ip.ok_or_else(|| io::Error::other("failed to lookup address information"))?;
        Ok(vec![SocketAddr::new(ip, port)].into_iter())
    }
}

impl ToSocketAddrs for str {
    fn to_socket_addrs(&self) -> io::Result<std::vec::IntoIter<SocketAddr>> {
        if !is_simulated() {
            return real::ToSocketAddrs::to_socket_addrs(self);
        }
        let (host, port) = self.rsplit_once(':').ok_or(ErrorKind::InvalidInput)?;
        (host, port.parse().map_err(|_| ErrorKind::InvalidInput)?).to_socket_addrs()
    }
}

#[derive(Debug)]
pub struct TcpListener(Descriptor<real::TcpListener>);

impl TcpListener {
    pub fn bind(address: &str) -> io::Result<Self> {
        if !is_simulated() {
            return real::TcpListener::bind(address).map(|socket| Self(Real(socket)));
        }
        let fd = Fd::bind(address.to_socket_addrs()?.next().expect("a name has an address"))?;
        fd.listen();
        Ok(Self(Simulated(fd)))
    }

    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        match &self.0 {
            Real(socket) => socket.accept().map(|(socket, peer)| (socket.into(), peer)),
            Simulated(fd) => {
                let accepted = blocking(*fd, |_| None, || fd.accept())?;
                Ok((TcpStream(Simulated(accepted)), accepted.remote_address()))
            }
        }
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Real(socket) => socket.local_addr(),
            Simulated(fd) => Ok(fd.local_address()),
        }
    }
}

impl AsFd for TcpListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Debug)]
pub struct TcpStream(Descriptor<real::TcpStream>);

impl From<real::TcpStream> for TcpStream {
    fn from(socket: real::TcpStream) -> Self {
        Self(Real(socket))
    }
}

impl TcpStream {
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        Self::connect_timeout(&address, Duration::from_secs(120))
    }

    pub fn connect_timeout(address: &SocketAddr, limit: Duration) -> io::Result<Self> {
        if !is_simulated() {
            return real::TcpStream::connect_timeout(address, limit).map(Self::from);
        }
        let (fd, deadline_ns) = (Fd::dial(*address)?, deadline_in(limit));
        let socket = Self(Simulated(fd));
        loop {
            match fd.check_connected() {
                Ok(()) => return Ok(socket),
                Err(Errno::AGAIN) if fd.wait(Some(deadline_ns)) => {}
                Err(Errno::AGAIN) => return Err(ErrorKind::TimedOut.into()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn either<T>(
        &self,
        real: impl FnOnce(&real::TcpStream) -> io::Result<T>,
        simulated: impl FnOnce(Fd) -> T,
    ) -> io::Result<T> {
        match &self.0 {
            Real(socket) => real(socket),
            Simulated(fd) => Ok(simulated(*fd)),
        }
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.either(real::TcpStream::local_addr, Fd::local_address)
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.either(real::TcpStream::peer_addr, Fd::remote_address)
    }

    pub fn set_nodelay(&self, is_on: bool) -> io::Result<()> {
        self.either(|socket| socket.set_nodelay(is_on), drop)
    }

    pub fn set_nonblocking(&self, is_on: bool) -> io::Result<()> {
        self.either(|socket| socket.set_nonblocking(is_on), |fd| fd.with_mode(|it| it.is_nonblocking = is_on))
    }

    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        self.either(real::TcpStream::read_timeout, |fd| fd.with_mode(|mode| mode.read_timeout))
    }

    pub fn set_read_timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        self.either(|socket| socket.set_read_timeout(limit), |fd| fd.with_mode(|it| it.read_timeout = limit))
    }

    pub fn set_write_timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        self.either(
            |socket| socket.set_write_timeout(limit),
            |fd| fd.with_mode(|it| it.write_timeout = limit),
        )
    }

    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.either(|socket| socket.shutdown(how), |fd| fd.shut_down(how != Shutdown::Write))
    }

    pub fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Real(socket) => socket.peek(into),
            Simulated(fd) => read(*fd, into, true),
        }
    }
}

impl AsFd for TcpStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for TcpStream {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Read for &TcpStream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        recv(*self, into)
    }
}

impl Read for TcpStream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

impl Write for &TcpStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(*self, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for TcpStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct EventFd(Descriptor<real::EventFd>);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(if is_simulated() { Simulated(Fd::event()) } else { Real(real::EventFd::new()?) }))
    }

    pub fn notify(&self) {
        match &self.0 {
            Real(event) => event.notify(),
            Simulated(fd) => fd.set(),
        }
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
