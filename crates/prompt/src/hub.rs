//! Finds a model's files: built in, in a folder, in the local hub cache, or on the hub.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use async_trait::async_trait;

use crate::files::{CONFIG, Files, MAX_FILE_BYTES, NAMES, TOKENIZER};
use crate::{BUILTIN_MODEL, LoadError, Tokenizer};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_REVISION: &str = "main";

/// The folder for our own downloads, inside the hub cache. The standard layout files a model by its
/// commit, which a plain download does not tell.
const DOWNLOADS: &str = "warmlane";

/// An HTTP client, supplied by the caller.
#[async_trait]
pub trait Download: Send + Sync {
    /// The body at `url`, or `None` for a 404. It follows redirects, sends `bearer` to no other
    /// host than that of `url`, and fails on a body over `max_bytes`.
    ///
    /// # Errors
    ///
    /// Fails on any other status, and if the body does not arrive whole.
    async fn get(
        &self,
        url: &str,
        bearer: Option<&str>,
        max_bytes: usize,
    ) -> Result<Option<Vec<u8>>, Box<dyn Error + Send + Sync>>;
}

/// Where the Hugging Face hub and its local cache are.
#[derive(Clone)]
pub struct Hub {
    cache: Option<PathBuf>,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    revision: String,
}

impl Hub {
    /// Reads `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`, `HF_TOKEN_PATH` and
    /// `HF_HUB_OFFLINE`, with the defaults of the hub's own client. Like that client, it falls back
    /// on the older `HUGGINGFACE_HUB_CACHE` and `TRANSFORMERS_OFFLINE`.
    pub fn from_env() -> Self {
        Self::from_vars(|name| env::var(name).ok())
    }

    /// As [`from_env`](Self::from_env), with each variable's value taken from `lookup`.
    pub fn from_vars(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let var = |name| lookup(name).filter(|value| !value.trim().is_empty());
        let user_home = var("HOME").or_else(|| var("USERPROFILE")).map(PathBuf::from);
        let path = |name| {
            let path = PathBuf::from(var(name)?);
            match (path.strip_prefix("~"), &user_home) {
                (Ok(rest), Some(home)) => Some(home.join(rest)),
                _ => Some(path),
            }
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let token_file = path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")));
        let token = var("HF_TOKEN").or_else(|| fs::read_to_string(token_file?).ok());
        let endpoint = var("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let offline = var("HF_HUB_OFFLINE").or_else(|| var("TRANSFORMERS_OFFLINE"));
        let offline = offline.unwrap_or_default().to_ascii_lowercase();
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        Self {
            cache: cache.or_else(|| Some(home?.join("hub"))),
            endpoint: endpoint.trim().trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: matches!(offline.trim(), "1" | "on" | "true" | "yes"),
            revision: DEFAULT_REVISION.into(),
        }
    }

    /// Reads models at a branch, tag or commit instead of `main`, as an engine's `--revision` does.
    #[must_use]
    pub fn with_revision(mut self, revision: impl Into<String>) -> Self {
        self.revision = revision.into();
        self
    }

    /// The revision as one segment of a URL or a path. The hub has some such as `refs/pr/1`.
    fn escaped_revision(&self) -> String {
        self.revision.replace('/', "%2F")
    }

    /// The snapshot of the revision that the hub's own client left for `repo`.
    fn snapshot(&self, repo: &str) -> Option<PathBuf> {
        let repo = self.cache.as_ref()?.join(format!("models--{repo}"));
        let reference = fs::read_to_string(repo.join("refs").join(&self.revision));
        let commit = reference.as_deref().unwrap_or(&self.revision).trim();
        let is_commit = !commit.is_empty() && commit.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_commit.then(|| repo.join("snapshots").join(commit))
    }

    /// Where a download of `repo` at the revision is kept.
    fn download_folder(&self, repo: &str) -> Option<PathBuf> {
        let downloads = self.cache.as_ref()?.join(DOWNLOADS);
        Some(match self.revision.as_str() {
            DEFAULT_REVISION => downloads.join(repo),
            _ => downloads.join(format!("{repo}@{}", self.escaped_revision())),
        })
    }

    async fn fetch(&self, model: &str, download: &dyn Download) -> Result<Files, LoadError> {
        let mut files = Files::default();
        for file in NAMES {
            let url =
                format!("{}/{model}/resolve/{}/{file}", self.endpoint, self.escaped_revision());
            match download.get(&url, self.token.as_deref(), MAX_FILE_BYTES).await {
                Ok(Some(bytes)) => files.insert(file, bytes),
                Ok(None) if file != TOKENIZER => {}
                Ok(None) => return Err(LoadError::NoTokenizer(format!("{model} on the hub"))),
                Err(cause) => return Err(LoadError::Download { model: model.into(), file, cause }),
            }
        }
        Ok(files)
    }
}

/// Leaves the token out.
impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cache, offline, revision, .. } = self;
        f.debug_struct("Hub")
            .field("cache", cache)
            .field("offline", offline)
            .field("revision", revision)
            .finish_non_exhaustive()
    }
}

/// A tokenizer that has been found, ready to [`load`](Self::load). Displays as where it is from.
#[derive(Clone)]
pub struct Source(Place);

#[derive(Clone)]
enum Place {
    Builtin,
    Folder(PathBuf),
    Downloaded { files: Files, keep_in: Option<PathBuf> },
}

impl Source {
    /// Builds the tokenizer. This blocks, for up to a few seconds with a large vocabulary.
    ///
    /// A download is stored for the next start here, once it has proved usable.
    ///
    /// # Errors
    ///
    /// Fails if one of the model's files is unreadable or malformed.
    pub fn load(&self) -> Result<Tokenizer, LoadError> {
        match &self.0 {
            Place::Builtin => Ok(Tokenizer::builtin()),
            Place::Folder(dir) => Tokenizer::from_dir(dir),
            Place::Downloaded { files, keep_in } => {
                let tokenizer = Tokenizer::from_files(files)?;
                if let Some(dir) = keep_in
                    && let Err(error) = files.write(dir)
                {
                    tracing::warn!(
                        ?dir, %error,
                        "cannot store the tokenizer, so each start will download it; set HF_HUB_CACHE to a writable folder"
                    );
                }
                Ok(tokenizer)
            }
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::Builtin => f.write_str("the built-in tokenizer"),
            Place::Folder(dir) => dir.display().fmt(f),
            Place::Downloaded { .. } => f.write_str("the hub"),
        }
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({self})")
    }
}

/// Finds the tokenizer of the model `name`: [`BUILTIN_MODEL`], a folder (or the `tokenizer.json` in
/// it), or a hub id. The hub is asked only for what its local cache lacks.
///
/// # Errors
///
/// Fails if the name or the revision is malformed, if the model has no `tokenizer.json`, or if a
/// download is needed and is forbidden or fails.
pub async fn locate(name: &str, hub: &Hub, download: &dyn Download) -> Result<Source, LoadError> {
    let folder = |dir: &Path| Ok(Source(Place::Folder(dir.to_owned())));
    let has = |dir: &Path, file| dir.join(file).is_file();
    let path = Path::new(name);
    if name == BUILTIN_MODEL {
        return Ok(Source(Place::Builtin));
    } else if path.is_dir() {
        return folder(path);
    } else if path.is_file() && path.ends_with(TOKENIZER) {
        return folder(&Path::new(".").join(path).with_file_name(""));
    } else if !is_hub_id(name) {
        return Err(LoadError::BadName(name.to_owned()));
    } else if !is_revision(&hub.revision) {
        return Err(LoadError::BadRevision(hub.revision.clone()));
    }

    let repo = name.replace('/', "--");
    let snapshot = hub.snapshot(&repo).filter(|dir| has(dir, TOKENIZER));
    let ours = hub.download_folder(&repo);
    // A snapshot holds only the files that someone asked for, so it may lack the template.
    let complete = snapshot.as_deref().filter(|dir| has(dir, CONFIG));
    if let Some(dir) = complete.or(ours.as_deref().filter(|dir| has(dir, TOKENIZER))) {
        folder(dir)
    } else if hub.offline {
        folder(&snapshot.ok_or_else(|| LoadError::Offline(name.to_owned()))?)
    } else {
        Ok(Source(Place::Downloaded { files: hub.fetch(name, download).await?, keep_in: ours }))
    }
}

/// The hub's own rule for `model` or `owner/model`. A name may come from a worker, and this keeps
/// it inside both the cache's folder and the hub's URL.
fn is_hub_id(name: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_part = |part: &str| {
        part.len() <= 96
            && part.starts_with(is_word)
            && part.ends_with(is_word)
            && part.chars().all(|c| is_word(c) || c == '-' || c == '.')
    };
    name.splitn(2, '/').all(is_part) && !name.contains("--") && !name.contains("..")
}

/// A revision may come from a worker too, and must stay inside the same folder and URL.
fn is_revision(revision: &str) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "_-.+".contains(c))
    };
    revision.len() <= 128 && revision.split('/').all(is_part)
}
