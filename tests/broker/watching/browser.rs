//! The page in Chromium, driven through WebDriver. With `SPOOL_SCREENSHOT=FILE` it leaves a picture.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

struct Browser {
    /// It leads a process group, with the browser in it.
    driver: Child,
    port: u16,
    session: String,
    home: TempDir,
}

impl Browser {
    fn start() -> Self {
        let home = TempDir::new().unwrap();
        let (output, mut command) = (home.path().join("output"), Command::new("chromedriver"));
        command.arg("--port=0").env("HOME", home.path()).env("TMPDIR", home.path()).process_group(0);
        let driver = command.stdout(File::create(&output).unwrap()).spawn();
        let driver = driver.expect("chromedriver is needed; Debian has it in the package chromium-driver");
        let mut browser = Self { driver, port: 0, session: String::new(), home };
        wait_until("chromedriver names its port", || {
            let said = fs::read_to_string(&output).unwrap();
            let port = said.split_once("successfully on port ").and_then(|(_, rest)| rest.split_once('.'));
            port.map(|(port, _)| browser.port = port.parse().unwrap()).is_some()
        });
        let flags = "headless disable-gpu disable-quic disable-dev-shm-usage no-first-run no-proxy-server \
                     disable-background-networking disable-component-update disable-sync window-size=1400,1400";
        let mut flags: Vec<_> = flags.split(' ').map(|flag| format!("--{flag}")).collect();
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*".into());
        flags.push(format!("--user-data-dir={}", browser.home.path().join("profile").display()));
        if geteuid().is_root() {
            flags.push("--no-sandbox".into());
        }
        let wanted = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = browser.call("POST", "", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    #[track_caller]
    fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let (session, body) = (&self.session, body.to_string());
        let request = format!(
            "{method} /session{session}{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let reply = exchange(([127, 0, 0, 1], self.port).into(), request.as_bytes()).unwrap();
        assert_eq!(reply.status, 200, "{path}: {}", reply.body);
        serde_json::from_str::<Value>(&reply.body).unwrap()["value"].take()
    }

    #[track_caller]
    fn run(&self, script: &str) -> Value {
        self.call("POST", "/execute/sync", json!({"script": script, "args": []}))
    }

    fn text(&self, id: &str) -> String {
        self.run(&format!("return document.getElementById('{id}').textContent")).as_str().unwrap().to_owned()
    }

    fn rows(&self, id: &str) -> Vec<Vec<String>> {
        let rows = format!("[...document.getElementById('{id}').rows]");
        serde_json::from_value(
            self.run(&format!("return {rows}.map(r => [...r.cells].map(c => c.textContent))")),
        )
        .unwrap()
    }

    #[track_caller]
    fn await_row(&self, id: &str, start: &[&str]) {
        wait_until(&format!("{id} has a row that starts with {start:?}"), || {
            self.rows(id).iter().any(|row| row.get(..start.len()).is_some_and(|cells| cells == start))
        });
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}

#[test]
#[ignore = "needs chromium and chromedriver"]
fn the_page_follows_a_cluster_and_shows_names_as_text() {
    let mut cluster = Cluster::start(&[]);
    let orders = cluster.create("orders", &[&[1, 2, 3], &[1, 3, 2]], &[]);
    cluster.create("lone", &[&[3]], &[]);
    let mut producer = cluster.client(1);
    producer.fill(&orders, 0, 12, 100);
    let name = (0..).map(|number| format!("{HOSTILE}{number}")).find(|name| {
        coordinator(cluster.node(1).address(), 0, name).stream.peer_addr().unwrap()
            == cluster.node(1).address()
    });
    let name = name.unwrap();
    assert_eq!(persist(|| commit(&mut producer, &commit_request(&name, &orders, &[(0, 0, "")]))[0]), 0);
    join_and_commit(&mut producer, &name, HOSTILE, &orders, 5);

    let (browser, address) = (Browser::start(), cluster.node(1).metrics_address());
    browser.call("POST", "/url", json!({"url": format!("http://{address}/")}));
    browser.await_row("partitions", &["orders-0", "in sync", "1", "123", "12", "12"]);
    let [group, client] = [&name, HOSTILE].map(|text| text.replace('\n', "↵"));
    browser.await_row("groups", &[&group, "Stable", "1", &client, "orders", "7"]);
    wait_until("the page shows a load", || {
        producer.fill(&orders, 1, 20, 1000);
        let is_drawn =
            browser.run("return document.querySelector('#latency path').getAttribute('d').includes('L')");
        is_drawn == true && browser.text("written").ends_with("B/s") && browser.text("written") != "0 B/s"
    });
    let produce = browser.rows("apis").into_iter().find(|row| row[0] == "Produce").unwrap();
    assert!(produce[2..5].iter().all(|percentile| percentile.ends_with('s')), "{produce:?}");
    assert!(
        browser
            .rows("cores")
            .iter()
            .map(|row| (&*row[0], row[2].ends_with('%')))
            .eq([("0", true), ("1", true)])
    );
    wait_until("the node is ready", || browser.text("status") == "ready");

    cluster.kill(3);
    browser.await_row("partitions", &["orders-0", "under-replicated", "1"]);
    assert_eq!(browser.rows("partitions")[0][..3], ["lone-0", "offline", "none"]);
    let outside =
        "return [...new Set([...document.querySelectorAll('.replica.bad')].map(it => it.textContent))]";
    assert_eq!(browser.run(outside), json!(["3"]));
    if let Some(path) = std::env::var_os("SPOOL_SCREENSHOT") {
        let picture = browser.call("GET", "/screenshot", json!({}));
        fs::write(path, BASE64_STANDARD.decode(picture.as_str().unwrap()).unwrap()).unwrap();
    }
    let filter =
        browser.call("POST", "/element", json!({"using": "css selector", "value": "#partitions-filter"}));
    let filter = filter.as_object().unwrap().values().next().unwrap().as_str().unwrap();
    browser.call("POST", &format!("/element/{filter}/value"), json!({"text": "ORDERS-1"}));
    assert!(browser.rows("partitions").iter().map(|row| &row[0]).eq(["orders-1"]));

    // No name became an element, nothing else was loaded, and there was no error or breach of the policy.
    let found = "return [document.title, document.querySelectorAll('img, script').length]";
    assert_eq!(browser.run(found), json!(["spool node 1", 1]));
    let loaded = "return [...new Set(performance.getEntriesByType('resource').map(it => it.name))].sort()";
    assert_eq!(
        browser.run(loaded),
        json!(["live", "tables"].map(|name| format!("http://{address}/{name}.json")))
    );
    assert_eq!(browser.call("POST", "/se/log", json!({"type": "browser"})), json!([]));
    let markup = "try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; }";
    assert_eq!(browser.run(markup), "TypeError", "the policy lets no text become markup");

    cluster.kill(1);
    wait_until("the page says that the node is gone", || browser.text("status") == "no answer");
}
