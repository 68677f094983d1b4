//! Where the NATS servers are, and how to be let in.

use std::fmt;
use std::path::PathBuf;

use async_nats::{ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;

const MAX_SUBJECT_BYTES: usize = 128;

/// The settings of a [`Link`](crate::Link). Neither its `Debug` nor any error shows a secret.
#[derive(Clone)]
pub struct NatsConfig {
    /// Without their credentials.
    pub(super) servers: Vec<ServerAddr>,
    pub(super) subject: String,
    login: Option<Login>,
    authority: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, PartialEq)]
enum Login {
    Password(String, String),
    Token(String),
    File(PathBuf),
}

/// Why a [`NatsConfig`] was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// A URL cannot be read.
    #[error(
        "each URL must be nats://HOST[:PORT] or tls://HOST[:PORT], with commas between them and \
         any USER:PASSWORD@ or TOKEN@ percent-encoded"
    )]
    Url,
    /// Different credentials were given in two places.
    #[error("credentials are given twice; keep one of the URL's, the token and the file")]
    TwoLogins,
    /// The subject cannot be used.
    #[error(
        "the subject must be words of letters, digits, - and _ with dots between them, and at \
         most {MAX_SUBJECT_BYTES} bytes"
    )]
    Subject,
}

impl NatsConfig {
    /// The subject that replicas meet under, unless they are given another.
    pub const DEFAULT_SUBJECT: &'static str = "warmlane";

    /// The servers of one cluster: `nats://HOST:PORT`, or `tls://HOST:PORT` to insist on TLS, with
    /// commas between them. `USER:PASSWORD@` or `TOKEN@` before a host holds for all.
    ///
    /// # Errors
    /// If a URL has another form, or if two URLs give different credentials.
    pub fn new(urls: &str) -> Result<Self, ConfigError> {
        let subject = Self::DEFAULT_SUBJECT.to_owned();
        let mut config =
            Self { servers: Vec::new(), subject, login: None, authority: None, identity: None };
        for url in urls.split(',') {
            let (server, login) = split_login(url.trim()).ok_or(ConfigError::Url)?;
            config.servers.push(server);
            config = login.into_iter().try_fold(config, Self::with_login)?;
        }
        Ok(config)
    }

    /// Uses only subjects beneath `subject`. Replicas with different ones do not meet.
    ///
    /// # Errors
    /// If `subject` is over 128 bytes, or is not words of letters, digits, `-` and `_` with dots
    /// between them.
    pub fn with_subject(mut self, subject: &str) -> Result<Self, ConfigError> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(plain);
        if subject.len() > MAX_SUBJECT_BYTES || !subject.split('.').all(is_word) {
            return Err(ConfigError::Subject);
        }
        subject.clone_into(&mut self.subject);
        Ok(self)
    }

    /// Logs in with a token.
    ///
    /// # Errors
    /// If other credentials were given already.
    pub fn with_token(self, token: impl Into<String>) -> Result<Self, ConfigError> {
        self.with_login(Login::Token(token.into()))
    }

    /// Logs in with a `.creds` file, which is read again for each connection.
    ///
    /// # Errors
    /// If other credentials were given already.
    pub fn with_credentials_file(self, path: impl Into<PathBuf>) -> Result<Self, ConfigError> {
        self.with_login(Login::File(path.into()))
    }

    /// Insists on TLS, and trusts the certificates in this PEM file in place of the system's.
    #[must_use]
    pub fn with_authority(self, path: impl Into<PathBuf>) -> Self {
        Self { authority: Some(path.into()), ..self }
    }

    /// Insists on TLS, and shows the server the certificate in these PEM files.
    #[must_use]
    pub fn with_identity(self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { identity: Some((certificate.into(), key.into())), ..self }
    }

    fn with_login(mut self, login: Login) -> Result<Self, ConfigError> {
        let same = *self.login.get_or_insert_with(|| login.clone()) == login;
        if same { Ok(self) } else { Err(ConfigError::TwoLogins) }
    }

    pub(super) fn addresses(&self) -> String {
        self.servers.iter().map(ServerAddr::as_url_str).collect::<Vec<_>>().join(",")
    }

    pub(super) async fn options(&self) -> Result<ConnectOptions, String> {
        let mut options = match self.login.clone() {
            None => ConnectOptions::new(),
            Some(Login::Password(user, word)) => ConnectOptions::with_user_and_password(user, word),
            Some(Login::Token(token)) => ConnectOptions::with_token(token),
            Some(Login::File(path)) => ConnectOptions::with_credentials_file(&path)
                .await
                .map_err(|error| format!("cannot use {}: {error}", path.display()))?,
        };
        if let Some(path) = self.authority.clone() {
            options = options.add_root_certificates(path);
        }
        if let Some((certificate, key)) = self.identity.clone() {
            options = options.add_client_certificate(certificate, key);
        }
        Ok(options)
    }
}

/// Parts a URL from its credentials, so that the client has none in what it may log.
fn split_login(url: &str) -> Option<(ServerAddr, Option<Login>)> {
    let (scheme, rest) = url.split_once("://")?;
    let (login, address) = rest.rsplit_once('@').map_or((None, rest), |(l, a)| (Some(l), a));
    let address = address.strip_suffix('/').unwrap_or(address);
    if !matches!(scheme, "nats" | "tls") || address.contains(['/', '?', '#']) {
        return None;
    }
    let server: ServerAddr = format!("{scheme}://{address}").parse().ok()?;
    let text = |encoded| Some(percent_decode_str(encoded).decode_utf8().ok()?.into_owned());
    let login = match login.map(|login| login.split_once(':').ok_or(login)) {
        Some(Ok((user, password))) => Some(Login::Password(text(user)?, text(password)?)),
        Some(Err(token)) => Some(Login::Token(text(token)?)),
        None => None,
    };
    (!server.host().is_empty()).then_some((server, login))
}

impl fmt::Debug for NatsConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NatsConfig")
            .field("servers", &self.addresses())
            .field("subject", &self.subject)
            .finish_non_exhaustive()
    }
}
