//! Finding a model, with a hub that lives in memory.

use std::error::Error;
use std::fs;
use std::path::Path;

use futures_util::FutureExt;
use parking_lot::Mutex;
use warmlane_core::EngineKind::Vllm;
use warmlane_prompt::{BUILTIN_MODEL, Download, Hub, LoadError, Tokenizer, async_trait, locate};

use crate::support::{Body, byte_level, folder};

const MODEL: &str = "owner/model";

/// Serves files by name, where `None` stands for a failure, and notes each URL and bearer.
#[derive(Default)]
struct Remote {
    files: Vec<(&'static str, Option<String>)>,
    asked: Mutex<Vec<(String, Option<String>)>>,
}

impl Remote {
    fn with_model() -> Self {
        let tokenizer = ("tokenizer.json", Some(byte_level(&[], &[]).to_string()));
        Self {
            files: vec![tokenizer, ("chat_template.jinja", Some("remote".into()))],
            ..Self::default()
        }
    }
}

#[async_trait]
impl Download for Remote {
    async fn get(
        &self,
        url: &str,
        bearer: Option<&str>,
        _: usize,
    ) -> Result<Option<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        self.asked.lock().push((url.into(), bearer.map(String::from)));
        let file = self.files.iter().rfind(|(name, _)| url.ends_with(&format!("/{name}")));
        Ok(file
            .map(|(_, body)| body.clone().ok_or("status 503"))
            .transpose()?
            .map(String::into_bytes))
    }
}

fn hub(vars: &[(&str, &str)]) -> Hub {
    Hub::from_vars(|name| vars.iter().find(|var| var.0 == name).map(|var| var.1.to_owned()))
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn load(name: &str, hub: &Hub, remote: &Remote) -> Result<Tokenizer, LoadError> {
    locate(name, hub, remote).now_or_never().unwrap()?.load()
}

/// Tells the models apart, as each template prints one word.
fn origin(name: &str, hub: &Hub, remote: &Remote) -> String {
    Body::saying("").text(&load(name, hub, remote).unwrap(), Vllm).unwrap()
}

#[test]
fn the_builtin_model_and_paths_need_no_hub() {
    let dir =
        folder(&[("tokenizer.json", &byte_level(&[], &[])), ("chat_template.jinja", &"local")]);
    let remote = Remote::default();
    assert!(origin(BUILTIN_MODEL, &hub(&[]), &remote).starts_with("<|im_start|>"));
    assert_eq!(origin(text(dir.path()), &hub(&[]), &remote), "local");
    assert_eq!(origin(text(&dir.path().join("tokenizer.json")), &hub(&[]), &remote), "local");
    assert!(remote.asked.lock().is_empty());
}

#[test]
fn the_local_cache_is_found_through_each_variable() {
    let repo = ".cache/huggingface/hub/models--owner--model";
    let home = folder(&[
        (&format!("{repo}/refs/main"), &"abc123\n"),
        (&format!("{repo}/snapshots/abc123/tokenizer.json"), &byte_level(&[], &[])),
        (
            &format!("{repo}/snapshots/abc123/tokenizer_config.json"),
            &r#"{"chat_template": "cached"}"#,
        ),
    ]);
    let (home, remote) = (text(home.path()), Remote::default());
    let (caches, ours) = (format!("{home}/.cache"), format!("{home}/.cache/huggingface"));
    for vars in [
        [("HOME", home), ("HF_HOME", "")],
        [("HOME", home), ("HF_HOME", "~/.cache/huggingface")],
        [("HOME", "/absent"), ("XDG_CACHE_HOME", &caches)],
        [("XDG_CACHE_HOME", "/absent"), ("HF_HOME", &ours)],
        [("HF_HOME", "/absent"), ("HF_HUB_CACHE", &format!("{ours}/hub"))],
    ] {
        assert_eq!(origin(MODEL, &hub(&vars), &remote), "cached", "{vars:?}");
    }

    // Without its configuration a snapshot may have lost the template.
    fs::remove_file(format!("{home}/{repo}/snapshots/abc123/tokenizer_config.json")).unwrap();
    assert!(load(MODEL, &hub(&[("HOME", home), ("HF_HUB_OFFLINE", "1")]), &remote).is_ok());
    assert_eq!(origin(MODEL, &hub(&[("HOME", home)]), &Remote::with_model()), "remote");
}

#[test]
fn a_download_goes_to_the_endpoint_and_serves_the_next_start() {
    let home = folder(&[("token", &"stored\n")]);
    let vars = [
        ("HF_HOME", text(home.path())),
        ("HF_ENDPOINT", "http://mirror.test/"),
        ("HF_TOKEN", "SECRET"),
    ];
    let offline = hub(&[vars[0], ("HF_HUB_OFFLINE", "True")]);
    let remote = Remote::with_model();
    assert!(matches!(load(MODEL, &offline, &remote), Err(LoadError::Offline(_))));
    assert!(remote.asked.lock().is_empty());

    assert_eq!(origin(MODEL, &hub(&vars), &remote), "remote");
    let url = "http://mirror.test/owner/model/resolve/main/tokenizer.json";
    assert_eq!(remote.asked.lock()[0], (url.into(), Some("SECRET".into())));
    assert!(!format!("{:?}", hub(&vars)).contains("SECRET"));
    assert_eq!(origin(MODEL, &offline, &Remote::default()), "remote");

    origin("other", &hub(&vars[..2]), &remote);
    assert_eq!(remote.asked.lock().last().unwrap().1.as_deref(), Some("stored"));
}

#[test]
fn a_failed_download_leaves_nothing_behind() {
    let cache = folder(&[]);
    let hub = hub(&[("HF_HUB_CACHE", text(cache.path()))]);
    for (file, fault) in [
        (("chat_template.jinja", None), "chat_template.jinja of owner/model"),
        (("tokenizer.json", Some("<html>Sign in</html>".into())), "cannot use tokenizer.json"),
    ] {
        let mut remote = Remote::with_model();
        remote.files.push(file);
        let error = load(MODEL, &hub, &remote).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
    assert!(matches!(load(MODEL, &hub, &Remote::default()), Err(LoadError::NoTokenizer(_))));
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
}

#[test]
fn a_cache_that_cannot_be_written_does_not_lose_the_download() {
    let dir = folder(&[("file", &"")]);
    let hub = hub(&[("HF_HUB_CACHE", text(&dir.path().join("file")))]);
    assert_eq!(origin(MODEL, &hub, &Remote::with_model()), "remote");
}

#[test]
fn a_name_cannot_leave_the_cache_or_bend_the_url() {
    let (remote, long) = (Remote::with_model(), "a".repeat(97));
    for name in [
        "",
        "../absent",
        "a/../b",
        "a/b/c",
        "/absent/model",
        "a/",
        "a\\b",
        "a/b?c",
        "a/b#c",
        "a/%2e%2e",
        "a--b",
        "a/.b",
        "a b",
        "a\nb",
        "a\0b",
        "C:b",
        "é",
        &long,
    ] {
        assert!(matches!(load(name, &hub(&[]), &remote), Err(LoadError::BadName(_))), "{name:?}");
    }
    assert!(remote.asked.lock().is_empty());
    assert!(load("Owner_1/Model-3.1-8B", &hub(&[]), &remote).is_ok());
}

#[test]
fn a_revision_has_its_own_snapshot_and_its_own_download() {
    let repo = "models--owner--model";
    let cache = folder(&[
        (&format!("{repo}/refs/v1"), &"abc123"),
        (&format!("{repo}/snapshots/abc123/tokenizer.json"), &byte_level(&[], &[])),
        (&format!("{repo}/snapshots/abc123/tokenizer_config.json"), &r#"{"chat_template": "v1"}"#),
    ]);
    let at =
        |revision| hub(&[("HUGGINGFACE_HUB_CACHE", text(cache.path()))]).with_revision(revision);
    let remote = Remote::with_model();
    assert_eq!([at("v1"), at("abc123")].map(|hub| origin(MODEL, &hub, &remote)), ["v1", "v1"]);
    assert!(remote.asked.lock().is_empty());

    assert_eq!(origin(MODEL, &at("refs/pr/1"), &remote), "remote");
    assert!(
        remote.asked.lock()[0].0.ends_with("/owner/model/resolve/refs%2Fpr%2F1/tokenizer.json")
    );
    let empty = Remote::default();
    assert_eq!(origin(MODEL, &at("refs/pr/1"), &empty), "remote");
    assert!(matches!(load(MODEL, &at("main"), &empty), Err(LoadError::NoTokenizer(_))));
    for revision in ["", "../v1", "/v1", "a?b"] {
        assert!(matches!(load(MODEL, &at(revision), &empty), Err(LoadError::BadRevision(_))));
    }
}

#[test]
fn the_token_may_be_in_any_file_and_either_variable_forbids_downloads() {
    let (dir, remote) = (folder(&[("elsewhere", &"secret\n")]), Remote::with_model());
    load(MODEL, &hub(&[("HF_TOKEN_PATH", text(&dir.path().join("elsewhere")))]), &remote).unwrap();
    assert_eq!(remote.asked.lock()[0].1.as_deref(), Some("secret"));
    let offline = load(MODEL, &hub(&[("TRANSFORMERS_OFFLINE", "1")]), &remote);
    assert!(matches!(offline, Err(LoadError::Offline(_))));
}
