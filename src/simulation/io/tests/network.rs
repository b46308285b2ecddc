//! TCP between simulated machines, and the poller.

use std::io::{ErrorKind, Read, Write};

use super::*;
use crate::io::net::{self, SocketAddr, TcpListener, TcpStream};
use crate::io::{Poller, thread};
use crate::simulation::io::{Machine, Process, network, now, this_machine};

fn address(machine: Machine) -> SocketAddr {
    SocketAddr::new(machine.ip(), 9092)
}

fn here() -> Machine {
    this_machine().unwrap()
}

/// A server on a machine of its own, and a connection to it.
fn connect_to(serve: impl FnOnce(TcpStream) + 'static) -> (Machine, Process<()>, TcpStream) {
    let machine = Machine::new("server", 1);
    let process = machine.spawn("main", || {
        let listener = TcpListener::bind("server:9092").unwrap();
        serve(listener.accept().unwrap().0);
    });
    thread::sleep(MS);
    (machine, process, TcpStream::connect(address(machine)).unwrap())
}

fn echo(socket: TcpStream) {
    let _ = std::io::copy(&mut &socket, &mut &socket);
}

/// Sends a byte, and waits a minute for it to come back.
fn ping(mut socket: &TcpStream) -> Result<(), ErrorKind> {
    socket.set_read_timeout(Some(60 * SECOND)).unwrap();
    socket.write_all(b"p").and_then(|()| socket.read_exact(&mut [0])).map_err(|error| error.kind())
}

fn dial(machine: Machine) -> Result<(), ErrorKind> {
    TcpStream::connect_timeout(&address(machine), SECOND).map(drop).map_err(|error| error.kind())
}

#[test]
fn bytes_arrive_whole_and_in_order_and_then_the_end() {
    for_each_seed(|| {
        let bytes: Vec<_> = (0..10_000u32).flat_map(u32::to_be_bytes).collect();
        let sent = bytes.clone();
        let (_, _, mut socket) =
            connect_to(move |mut socket| sent.chunks(999).for_each(|part| socket.write_all(part).unwrap()));
        let mut received = Vec::new();
        socket.read_to_end(&mut received).unwrap();
        assert!(received == bytes);
    });
}

#[test]
fn a_cut_delays_bytes_and_loses_none() {
    for_each_seed(|| {
        let (server, _, mut socket) = connect_to(echo);
        network::cut(server, here());
        assert_eq!((ping(&socket), dial(server)), (Err(ErrorKind::WouldBlock), Err(ErrorKind::TimedOut)));
        network::heal(server, here());
        assert_eq!(socket.read(&mut [0; 2]).unwrap(), 1);
        assert_eq!((ping(&socket), network::dials(here(), server)), (Ok(()), 2));
    });
}

#[test]
fn a_latency_holds_for_its_direction() {
    for_each_seed(|| {
        let (server, _, socket) = connect_to(echo);
        network::set_latency(here(), server, 2 * SECOND, 2 * SECOND);
        assert_eq!((ping(&socket), now().as_secs()), (Ok(()), 2));
    });
}

#[test]
fn a_killed_process_sends_nothing_more_and_its_kernel_closes_its_sockets() {
    for_each_seed(|| {
        let (server, process, mut socket) = connect_to(|socket| {
            let _destructor = OnDrop(|| drop((&socket).write_all(b" after")));
            (&socket).write_all(b"before").unwrap();
            thread::park();
        });
        thread::sleep(SECOND);
        process.kill();
        let mut received = String::new();
        socket.read_to_string(&mut received).unwrap();
        assert_eq!((&*received, dial(server)), ("before", Err(ErrorKind::ConnectionRefused)));
    });
}

#[test]
fn a_machine_without_power_is_silent_and_then_resets_its_old_connections() {
    for_each_seed(|| {
        let (server, _, socket) = connect_to(echo);
        server.cut_power();
        assert_eq!((ping(&socket), dial(server)), (Err(ErrorKind::WouldBlock), Err(ErrorKind::TimedOut)));
        server.power_on();
        assert_eq!(ping(&socket), Err(ErrorKind::ConnectionReset));
    });
}

#[test]
fn a_silence_limit_outlasts_a_frozen_peer_and_not_a_cut() {
    for_each_seed(|| {
        let (server, process, socket) = connect_to(echo);
        net::set_silence_limit(&socket, 3 * SECOND).unwrap();
        process.freeze();
        assert_eq!((ping(&socket), dial(server)), (Err(ErrorKind::WouldBlock), Ok(())));
        network::cut(here(), server);
        let cut_at = now();
        assert_eq!(ping(&socket), Err(ErrorKind::TimedOut));
        assert!((2 * SECOND..5 * SECOND).contains(&(now() - cut_at)));
    });
}

#[test]
fn a_reset_reaches_both_ends() {
    for_each_seed(|| {
        let (server, process, socket) = connect_to(echo);
        network::reset_connections(here(), server);
        assert!(ping(&socket) == Err(ErrorKind::ConnectionReset) && process.wait(SECOND));
    });
}

#[test]
fn a_port_has_one_listener_until_that_is_closed() {
    for_each_seed(|| {
        let listener = TcpListener::bind("operator:9092").unwrap();
        assert_eq!(TcpListener::bind("0.0.0.0:9092").unwrap_err().kind(), ErrorKind::AddrInUse);
        drop(listener);
        assert_eq!(TcpListener::bind("0.0.0.0:9092").unwrap().local_addr().unwrap().port(), 9092);
    });
}

#[test]
fn the_poller_reports_each_edge_once() {
    for_each_seed(|| {
        let (_, process, mut socket) = connect_to(|mut socket| {
            thread::sleep(10 * SECOND);
            socket.write_all(b"!").unwrap();
            echo(socket);
        });
        let mut poller = Poller::new().unwrap();
        poller.watch_socket(&socket, 7).unwrap();
        let mut next = |limit| {
            poller.sleep(limit);
            poller.ready().map(|it| (it.token, it.readable, it.writable, it.hung_up)).collect::<Vec<_>>()
        };
        assert_eq!((next(SECOND), next(SECOND)), (vec![(7, false, true, false)], vec![]));
        assert_eq!((next(60 * SECOND), next(SECOND)), (vec![(7, true, true, false)], vec![]));
        socket.read_exact(&mut [0]).unwrap();
        process.kill();
        assert_eq!(next(SECOND), [(7, true, true, true)]);
    });
}

#[test]
fn a_full_window_refuses_bytes_until_the_peer_reads() {
    for_each_seed(|| {
        let (_, _, mut socket) = connect_to(|mut socket| {
            thread::sleep(10 * SECOND);
            socket.read_exact(&mut [0; 100]).unwrap();
            thread::park();
        });
        socket.set_nonblocking(true).unwrap();
        let (bytes, mut poller) = (vec![0; 5 << 20], Poller::new().unwrap());
        assert!(socket.write(&bytes).unwrap() < bytes.len());
        assert_eq!(socket.write(&bytes).unwrap_err().kind(), ErrorKind::WouldBlock);
        poller.watch_socket(&socket, 7).unwrap();
        while !poller.ready().any(|ready| ready.writable) {
            poller.sleep(60 * SECOND);
        }
        assert!(now().as_secs() == 10 && socket.write(&bytes).unwrap() <= 100);
    });
}
