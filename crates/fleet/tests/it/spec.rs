use warmlane_fleet::WorkerSpec;

#[test]
fn a_url_means_what_its_writer_meant() {
    for (written, meant) in [
        ("localhost:8000", "http://localhost:8000"),
        (" HTTP://GPU-1:8000/v1/ ", "http://gpu-1:8000"),
        ("https://example.test/llm/v1", "https://example.test:443/llm"),
        ("[::1]:8000/", "http://[::1]:8000"),
        ("dns+http://pods:8000", "http://pods:8000"),
    ] {
        assert_eq!(written.parse::<WorkerSpec>().unwrap().address.to_string(), meant);
    }
}

#[test]
fn a_mistake_is_named() {
    for (written, cause) in [
        ("", "host is not valid"),
        ("tcp://a:1", "must begin with http"),
        ("a:70000", "port must be"),
        ("a:1/x y", "its path"),
        ("a:1,decode", "expected key=value"),
        ("a:1,role=both", "not one of: aggregated, prefill, decode"),
        ("a:1,events=ipc:///x", "tcp://HOST:PORT"),
        ("a:1,block-size=0", "whole number from 1"),
        ("a:1,name=a\u{7}b", "control characters"),
        ("a:1,colour=red", "the keys are name, role"),
    ] {
        let error = written.parse::<WorkerSpec>().unwrap_err().to_string();
        assert!(error.contains(cause), "{written}: {error}");
    }
}
