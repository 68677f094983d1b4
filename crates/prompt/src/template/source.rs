//! Changes to a template's text that make it mean here what it means to `transformers`.

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

/// Jinja reads any line ending as a newline, and `generation` blocks only mark text for training.
pub(super) fn adapt(text: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut adapted = String::with_capacity(text.len());
    let (mut copied, mut opens_block) = (0, false);
    for token in tokenize(&text, false, syntax.clone()) {
        let (token, span) = token?;
        let replacement = match token {
            Token::Ident("generation") if opens_block => Some("with"),
            Token::Ident("endgeneration") if opens_block => Some("endwith"),
            _ => None,
        };
        if let Some(replacement) = replacement {
            adapted.extend([&text[copied..span.start_offset as usize], replacement]);
            copied = span.end_offset as usize;
        }
        opens_block = matches!(token, Token::BlockStart);
    }
    Ok(adapted + &text[copied..])
}
