//! The files of a model that decide its prompts.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;
use std::{fs, str};

use crate::LoadError;

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const CONFIG: &str = "tokenizer_config.json";
pub(crate) const MODEL_CONFIG: &str = "config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const NAMED_TEMPLATES: &str = "additional_chat_templates";

/// What to ask a hub for. Only the first must exist.
pub(crate) const NAMES: [&str; 7] = [
    TOKENIZER,
    CONFIG,
    MODEL_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    PROCESSOR_TEMPLATE,
    "additional_chat_templates/tool_use.jinja",
];

/// Four times the largest `tokenizer.json` in common use.
pub(crate) const MAX_FILE_BYTES: usize = 128 << 20;

/// Contents by file name.
#[derive(Clone, Default)]
pub(crate) struct Files(BTreeMap<String, Vec<u8>>);

impl Files {
    pub(crate) fn read(dir: &Path) -> Result<Self, LoadError> {
        fs::metadata(dir).map_err(|cause| LoadError::Read { path: dir.to_owned(), cause })?;
        let named = fs::read_dir(dir.join(NAMED_TEMPLATES)).into_iter().flatten().flatten();
        let named = named.map(|file| format!("{NAMED_TEMPLATES}/{}", file.file_name().display()));
        let mut files = Self::default();
        for name in NAMES.map(String::from).into_iter().chain(named) {
            let path = dir.join(&name);
            if path.is_file() {
                files.insert(&name, read(&path).map_err(|cause| LoadError::Read { path, cause })?);
            }
        }
        if !files.0.contains_key(TOKENIZER) {
            return Err(LoadError::NoTokenizer(dir.display().to_string()));
        }
        Ok(files)
    }

    /// Makes `dir` with all the files in it, or not at all.
    pub(crate) fn write(&self, dir: &Path) -> io::Result<()> {
        let parent = dir.parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(parent)?;
        let staging = tempfile::tempdir_in(parent)?;
        let staged = staging.path().join("model");
        fs::create_dir_all(staged.join(NAMED_TEMPLATES))?;
        for (name, bytes) in &self.0 {
            let mut file = fs::File::create(staged.join(name))?;
            io::Write::write_all(&mut file, bytes)?;
            file.sync_all()?;
        }
        // Another process may have stored the same model meanwhile.
        match fs::rename(staged, dir) {
            Err(_) if dir.join(TOKENIZER).is_file() => Ok(()),
            outcome => outcome,
        }
    }

    pub(crate) fn insert(&mut self, name: &str, bytes: Vec<u8>) {
        self.0.insert(name.to_owned(), bytes);
    }

    /// A file's text, without a byte-order mark.
    pub(crate) fn text(&self, name: &str) -> Result<Option<&str>, LoadError> {
        let Some(bytes) = self.0.get(name) else { return Ok(None) };
        let text = str::from_utf8(bytes)
            .map_err(|error| LoadError::content(name, format!("it is not UTF-8 ({error})")))?;
        Ok(Some(text.strip_prefix('\u{feff}').unwrap_or(text)))
    }

    pub(crate) fn tokenizer(&self) -> Result<&str, LoadError> {
        self.text(TOKENIZER)?.ok_or_else(|| LoadError::NoTokenizer("the model".into()))
    }

    /// Each additional template's name and file name.
    pub(crate) fn named_templates(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.keys().filter_map(|file| {
            let name = file.strip_prefix(NAMED_TEMPLATES)?.strip_prefix('/')?;
            Some((name.strip_suffix(".jinja")?, file.as_str()))
        })
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = fs::File::open(path)?;
    if file.metadata()?.len() > MAX_FILE_BYTES as u64 {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than 128 MiB"));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
