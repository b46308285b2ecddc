//! The HTTP listener, against clients that are wrong, slow or many.

use super::*;

#[test]
fn a_wrong_request_is_told_what_is_wrong() {
    let broker = Broker::start(&[]);
    let with_headers = |headers: String| format!("GET /healthz HTTP/1.1\r\n{headers}\r\n").into_bytes();
    let post = [&b"POST /metrics HTTP/1.1\r\nContent-Length: 50000\r\n\r\n"[..], &[0; 50_000]].concat();
    for (request, status) in [
        (b"GET /healthz?verbose HTTP/1.0\n\n".to_vec(), 200),
        (request_for("/../etc/passwd"), 404),
        (request_for("/%3Cscript%3E"), 404),
        (request_for("/<script>"), 400),
        (post, 405),
        (b"GET /metrics HTTP/9.9\r\n\r\n".to_vec(), 400),
        (b"\x16\x03\x01\x02\x00\x01".to_vec(), 400),
        (framed(b"\0\x12\0\0\0\0\0\x01\xff\xff"), 400),
        (with_headers("no colon\r\n".into()), 400),
        (with_headers(format!("Cookie: {}\r\n", "x".repeat(15_000))), 200),
        (with_headers(format!("Cookie: {}\r\n", "x".repeat(17_000))), 431),
        (with_headers("A: b\r\n".repeat(101)), 431),
        (b"\r\n".repeat(10_000), 431),
    ] {
        let reply = exchange(broker.metrics_address(), &request).unwrap();
        assert_eq!(reply.status, status, "{:.60}: {}", request.escape_ascii().to_string(), reply.body);
        assert!(
            reply.head.contains("text/plain") && reply.head.contains("nosniff") && !reply.body.contains('<')
        );
    }
    let head = exchange(broker.metrics_address(), b"HEAD /metrics HTTP/1.1\r\n\r\n").unwrap();
    assert!(head.status == 200 && head.body.is_empty() && !head.head.contains("Length: 0"));

    let mut random = Random(7);
    for _ in 0..300 {
        let mut request = request_for("/metrics");
        let place = random.below(request.len());
        request[place] = random.number() as u8;
        request.truncate(request.len() - random.below(3));
        connect(broker.metrics_address()).unwrap().write_all(&request).unwrap();
    }
    wait_until("it serves on", || exchange(broker.metrics_address(), &request_for("/metrics")).is_ok());
}

#[test]
fn without_a_host_it_listens_in_both_address_families() {
    let broker = Broker::start(&["spool.metrics.listener=:0"]);
    for host in if has_ipv6() { &["127.0.0.1", "::1"][..] } else { &["127.0.0.1"] } {
        let address = SocketAddr::new(host.parse().unwrap(), broker.metrics_address().port());
        assert_eq!(exchange(address, &request_for("/healthz")).unwrap().body, "ok\n");
    }
}

#[test]
fn a_client_that_closes_its_sending_side_gets_its_reply() {
    let broker = Broker::start(&[]);
    let mut stream = connect(broker.metrics_address()).unwrap();
    stream.write_all(&request_for("/metrics")).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(read_reply(&stream).unwrap().body.contains("spool_ready 1"));
}

#[test]
fn silent_clients_hold_up_nobody_and_are_closed() {
    let broker = Broker::start(&[]);
    let before = Scrape::of(&broker).sum("process_open_fds");
    let mut silent: Vec<_> = (0..400).map(|_| connect(broker.metrics_address()).unwrap()).collect();
    silent.iter_mut().step_by(2).for_each(|stream| drop(stream.write_all(b"GET /metr")));
    assert_eq!(get(&broker, "/healthz").status, 200);
    assert!(Scrape::of(&broker).sum("process_open_fds") <= before + 128.0);

    let mut piecemeal = connect(broker.metrics_address()).unwrap();
    piecemeal.set_nodelay(true).unwrap();
    request_for("/readyz").chunks(1).for_each(|byte| piecemeal.write_all(byte).unwrap());
    assert_eq!(read_reply(&piecemeal).unwrap().body, "ok\n");
    for stream in &silent {
        assert!(read_reply(stream).is_err_and(|error| !timed_out(&error)));
    }
}

#[test]
fn clients_that_do_not_read_hold_up_nobody_and_hold_little_memory() {
    let (broker, mut client, _) = start_for_groups(&[]);
    let topic = client.create(&"t".repeat(249), 100, &[]);
    let all: Vec<_> = (0..100).map(|index| (index, 0, "")).collect();
    for group in 0..200 {
        commit(&mut client, &commit_request(&format!("{group:0255}"), &topic, &all));
    }
    // No socket's buffers take so much. A scrape that leaves out a slow shard may be smaller.
    let stall = |_| {
        let mut stalled = None;
        wait_until("a reply is over 20 MiB", || {
            let (mut stream, mut head) = (connect(broker.metrics_address()).unwrap(), [0; 1024]);
            stream.write_all(&request_for("/metrics")).unwrap();
            let seen = stream.peek(&mut head).unwrap();
            stalled = Some(stream);
            content_length(&String::from_utf8_lossy(&head[..seen])).is_some_and(|length| length > 20 << 20)
        });
        stalled.unwrap()
    };
    let stalled: Vec<_> = (0..5).map(stall).collect();
    assert_eq!(get(&broker, "/healthz").status, 200);
    let is_whole =
        |stream| read_reply(stream).is_ok_and(|reply| content_length(&reply.head) == Some(reply.body.len()));
    assert!(is_whole(&stalled[4]) && !is_whole(&stalled[0]));
}
