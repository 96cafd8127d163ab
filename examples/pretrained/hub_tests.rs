//! The examples' download, from a server on the loopback interface.

mod hub;
#[path = "../../tests/suite/support.rs"]
#[expect(dead_code, reason = "the suite uses the rest")]
mod support;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use support::{in_own_process, is_own_process};

const CONTENT: &str = "the weights";

/// Starts a hub that has one file under every name, and answers the first requests only. Gives its address and the requests.
fn serve(answers: usize) -> (String, Receiver<String>) {
    let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut unanswered = Vec::new();
        for (count, mut stream) in listener.incoming().map(Result::unwrap).enumerate() {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let request = Vec::from_iter(lines).join("\n").to_lowercase();
            let body = if request.starts_with("get") { CONTENT } else { "" };
            sender.send(request).unwrap();
            if count >= answers {
                unanswered.push(stream);
                continue;
            }
            let (commit, len) = ("c".repeat(40), CONTENT.len());
            let headers =
                format!("etag: \"abc\"\r\nx-repo-commit: {commit}\r\ncontent-length: {len}\r\nconnection: close");
            write!(stream, "HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}").unwrap();
        }
    });
    (address, requests)
}

/// Runs `body` with an empty cache, a token of its own, and no proxy unless the variables name one.
fn with_variables(variables: &[(&str, &str)], body: impl FnOnce()) {
    let home = tempfile::tempdir().unwrap();
    let home = home.path().to_str().unwrap();
    let mut all = vec![("HF_HOME", home), ("HF_HUB_CACHE", home), ("HF_TOKEN", "secret")];
    all.extend(["HF_HUB_DISABLE_IMPLICIT_TOKEN", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"].map(|name| (name, "")));
    in_own_process(&[&all, variables].concat(), body);
}

fn fetch() {
    assert_eq!(std::fs::read_to_string(hub::file("owner/net", "model.safetensors").unwrap()).unwrap(), CONTENT);
}

#[test]
fn a_file_is_downloaded_once_from_the_endpoint_with_the_token() {
    let (address, requests) = serve(usize::MAX);
    with_variables(&[("HF_ENDPOINT", &address)], || (0..2).for_each(|_| fetch()));
    if !is_own_process() {
        let requests = Vec::from_iter(requests.try_iter());
        assert_eq!(requests.len(), 2, "{requests:?}");
        for (request, method) in requests.iter().zip(["head", "get"]) {
            assert!(request.starts_with(&format!("{method} /owner/net/resolve/main/model.safetensors ")), "{request}");
            assert!(request.contains("authorization: bearer secret"), "{request}");
        }
    }
}

#[test]
fn a_download_goes_through_the_proxy() {
    let ((endpoint, direct), (proxy, proxied)) = (serve(usize::MAX), serve(usize::MAX));
    with_variables(&[("HF_ENDPOINT", &endpoint), ("HTTP_PROXY", &proxy)], fetch);
    if !is_own_process() {
        assert_eq!(direct.try_iter().count(), 0);
        assert!(proxied.try_iter().any(|request| request.starts_with(&format!("get {endpoint}/owner/net/"))));
    }
}

#[test]
fn a_hub_that_stops_answering_is_an_error() {
    for answers in [0, 1] {
        let (address, _requests) = serve(answers);
        with_variables(&[("HF_ENDPOINT", &address), ("HF_HUB_DOWNLOAD_TIMEOUT", "1")], || {
            let error = hub::file("owner/net", "model.safetensors").unwrap_err();
            assert!(error.to_string().contains("nothing has come for 1 s"), "{error}");
        });
    }
}
